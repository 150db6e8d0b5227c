"""`NaturalGradient`, which makes a model's backward pass give preconditioned gradients."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.rnn import GRU, RNN
from fusedrnn.ops.library import storing_program
from fusedrnn.ops.limits import GradScale, check_grad_scale, check_limit, loss_scale
from fusedrnn.ops.max_change import check_rate
from fusedrnn.optim.groups import join
from fusedrnn.optim.natural_rules import Affine, LinearFunction, RecurrentLayer, SharedOptions
from fusedrnn.optim.preconditioner import Estimate, Preconditioner


class NaturalGradient:
    """Kaldi's online natural gradient, for a model's `nn.Linear` and recurrent layers, until `remove()`.

    Only the gradients of those layers' parameters change, and any optimizer may follow. Each call of a
    layer is one minibatch to its estimates, and one with rows that are not finite leaves them unchanged.
    All that is inside a `Recurrent` keeps its ordinary gradients, with a warning.

    Args:
        rank_in, rank_out: of the estimates of a component's inputs and of its outputs' gradients. Each is
            capped at half the width.
        rank_peephole: by default 8 in a layer with `clip_mode` "split" or "value", and otherwise 20.
        update_period: calls between two refreshes of an affine component's estimates, after the tenth.
        num_samples_history: about how many rows those estimates remember.
        alpha: how far each estimate is smoothed towards the identity.
        max_change_per_sample: scale an affine component's gradient, so that `lr` times the mean over its
            rows of |input| |gradient| is at most this.
        lr: for that limit; a number, or a callable that is read during forward.
        grad_scale: the loss scale, or a callable that gives it.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        rank_in: int = 20,
        rank_out: int = 80,
        rank_peephole: int | None = None,
        update_period: int = 4,
        num_samples_history: float = 2000,
        alpha: float = 4.0,
        max_change_per_sample: float | None = None,
        lr: float | Callable[[], float] | None = None,
        grad_scale: GradScale = None,
    ) -> None:
        counts = {"rank_in": rank_in, "rank_out": rank_out, "update_period": update_period}
        if rank_peephole is not None:
            counts["rank_peephole"] = rank_peephole
        for name, value in counts.items():
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        check_limit("num_samples_history", num_samples_history, optional=False)
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be finite and not negative, got {alpha!r}")
        check_limit("max_change_per_sample", max_change_per_sample)
        if max_change_per_sample is not None and lr is None:
            raise ValueError(
                "max_change_per_sample needs lr: the optimizer's rate, or a callable that gives it"
            )
        if not callable(lr):
            check_limit("lr", lr)
        check_grad_scale(grad_scale)
        self.max_change_per_sample, self.lr, self.grad_scale = max_change_per_sample, lr, grad_scale

        self._options = SharedOptions(
            rank_in, rank_out, rank_peephole, update_period, num_samples_history, alpha
        )
        self._preconditioners: dict[str, Preconditioner] = {}
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._modules = _layers_of(model)
        for path, module in self._modules.items():
            self._attach(path, module)

    def _attach(self, path: str, module: Any) -> None:
        self._hooks.append(module.register_forward_pre_hook(self._read_settings))
        if isinstance(module, nn.Linear):
            affine = Affine(
                self._options, 1, module.in_features, module.out_features, module.bias is not None
            )
            self._preconditioners |= affine.preconditioners(join(path, ""))
            hook = functools.partial(_take_over, affine)
            self._hooks.append(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
            return
        suffixes = [f"_l{k}" for k in range(module.num_layers)] if isinstance(module, nn.RNNBase) else [""]
        module._rules = [RecurrentLayer(self._options, module, suffix) for suffix in suffixes]
        for suffix, layer in zip(suffixes, module._rules, strict=True):
            self._preconditioners |= layer.preconditioners(join(path, suffix and f"{suffix[1:]}."))

    @torch_compat.disable_dynamo
    def _read_settings(self, module: nn.Module, _arguments: tuple[object, ...]) -> None:
        """A forward pre-hook: read the loss scale and the rate that this call's backward pass will use."""
        if not torch.is_grad_enabled():
            return
        options, limit = self._options, self.max_change_per_sample
        options.row_limit = None
        if limit is not None or self.grad_scale is not None:
            device = next(module.parameters()).device
            options.loss_scale = loss_scale("max_change_per_sample", self.grad_scale, device)
        if limit is not None:
            lr = check_rate(self.lr() if callable(self.lr) else self.lr)  # type: ignore[arg-type]
            options.row_limit = limit / lr if lr else None

    def remove(self) -> None:
        """Give the model its ordinary gradients back."""
        for hook in self._hooks:
            hook.remove()
        for module in self._modules.values():
            vars(module).pop("_rules", None)
        self._hooks, self._modules = [], {}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """For each preconditioner, its number of calls and, after the first, its estimate."""
        return {
            name: {"calls": each.calls} | (vars(each.estimate) if each.estimate else {})
            for name, each in self._preconditioners.items()
        }

    def load_state_dict(self, state_dict: dict[str, dict[str, Any]]) -> None:
        """Take the state of a model of the same sizes and ranks. Any other raises, and changes nothing."""
        # Version 0.2 kept no estimates for a GRU or an RNN, so those start afresh.
        for path, module in self._modules.items():
            own = [name for name in self._preconditioners if name.startswith(join(path, "l"))]
            if isinstance(module, GRU | RNN) and state_dict.keys().isdisjoint(own):
                state_dict = state_dict | {name: {"calls": 0} for name in own}
        if differing := sorted(state_dict.keys() ^ self._preconditioners.keys()):
            raise ValueError(f"the state is of another model: only one of the two has {differing[0]}")
        for name, each in self._preconditioners.items():
            if state_dict[name]["calls"] and (shape := tuple(state_dict[name]["basis"].shape)) != each.shape:
                raise ValueError(f"the state is of other sizes or ranks: {name} is {shape}, not {each.shape}")
        for name, each in self._preconditioners.items():
            saved = dict(state_dict[name])
            each.calls = saved.pop("calls")
            each.estimate = Estimate(**saved) if each.calls else None


def _layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The model's linear and fused recurrent layers, by path.

    A subclass of `nn.Linear` with a `forward` of its own may compute anything, so it is left out.
    """
    uncovered = {
        path or type(module).__name__: module
        for path, module in model.named_modules()
        if isinstance(module, Recurrent)
    }
    # A hook on a linear layer inside a cell would stop it compiling, and take each step for a minibatch.
    left_out = {part for module in uncovered.values() for part in module.modules()}
    layers = {}
    for path, module in model.named_modules():
        if module in left_out or not (hasattr(module, "_rules") or type(module).forward is nn.Linear.forward):
            continue
        name = path or type(module).__name__
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError(f"{name} has no sizes yet: run the model once before NaturalGradient")
        owners = [getattr(hook, "__self__", None) for hook in torch_compat.forward_pre_hooks(module)]
        if any(isinstance(owner, NaturalGradient) for owner in owners):
            raise ValueError(f"{name} already has a NaturalGradient: remove() that one first")
        layers[path] = module
    if not layers:
        hint = (
            f"NaturalGradient does not cover {', '.join(uncovered)}" if uncovered else "see fusedrnn.convert"
        )
        raise ValueError(f"the model has no nn.Linear and no fusedrnn LSTM, GRU or RNN: {hint}")
    if uncovered:
        message = f"NaturalGradient leaves ordinary gradients in {', '.join(uncovered)}"
        warnings.warn(f"{message}: it does not cover Recurrent", stacklevel=3)
    return layers


@torch_compat.disable_dynamo
def _take_over(
    affine: Affine, module: nn.Linear, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
) -> Tensor:
    """A forward hook that reroutes the layer's backward pass through `affine`. Pickled models name it."""
    if storing_program() or not (output.requires_grad and any(x.requires_grad for x in module.parameters())):
        return output
    input = args[0] if args else kwargs["input"]
    return LinearFunction.apply(input, module.weight, module.bias, (output,), affine)
