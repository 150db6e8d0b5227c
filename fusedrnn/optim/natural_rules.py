"""How a linear layer and a recurrent layer compute preconditioned gradients.

A weight's gradient is `grad_output.T @ input`, over N rows. Natural gradient multiplies each of the two by
the inverse of its estimated covariance first. Pickled models name the classes here, and their attributes.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.ops.rnn.probes import Rows
from fusedrnn.optim.preconditioner import Preconditioner, norms
from fusedrnn.records.calls import GATES


@dataclasses.dataclass
class SharedOptions:
    """What the layers of one `NaturalGradient` share."""

    rank_in: int
    rank_out: int
    rank_peephole: int | None
    period: int
    history: float
    alpha: float
    loss_scale: float = 1.0  # this and the next are set again during each forward pass
    row_limit: float | None = None  # max_change_per_sample / lr


def _usable(*stacks: Tensor) -> bool:
    """Whether an estimate may see these rows, which it may not if they are empty or their squares overflow.

    The caller then returns the plain gradient, so that a loss scaler or the optimizer sees the overflow.
    """
    return stacks[0].shape[1] > 0 and bool(torch.cat([norms(x) for x in stacks]).square().isfinite().all())


def _at_least_float32(rows: Tensor) -> Tensor:
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


class Affine:
    """A weight and its bias in each of D directions, with the outputs cut into `parts` components.

    The parts read the same input, so their estimates of it would be equal, and they share one.
    """

    def __init__(
        self, options: SharedOptions, D: int, inputs: int, outputs: int, bias: bool, parts: int = 1
    ) -> None:
        self.options, self.bias, self.parts = options, bias, parts
        schedule, width = (options.period, options.history, options.alpha), outputs // parts
        self.input = Preconditioner(D, inputs + bias, min(options.rank_in, (inputs + 1) // 2), *schedule)
        self.output = Preconditioner(D * parts, width, min(options.rank_out, (width + 1) // 2), *schedule)

    def gradients(self, inputs: list[Tensor], grad: Tensor) -> list[Tensor | None]:
        """For rows [D, N, .]: the gradient of the weight on each of `inputs`, and then of the bias."""
        options, (D, N, width) = self.options, grad.shape
        x = _at_least_float32(torch.cat([*inputs, grad.new_ones(D, N, int(self.bias))], 2))
        g = _at_least_float32(grad).unflatten(2, (self.parts, -1)).transpose(1, 2).flatten(0, 1)
        factor: Tensor | float = 1
        if _usable(x, g):
            # The estimates are of the unscaled gradient, so that they outlast a change of scale.
            x, g = self.input(x), self.output(g if options.loss_scale == 1 else g / options.loss_scale)
            factor = options.loss_scale
            if options.row_limit is not None:
                bound = g.norm(dim=2).unflatten(0, (D, self.parts)) @ x.norm(dim=2, keepdim=True)
                factor = factor * (options.row_limit * N / bound).clamp(max=1).unsqueeze(3)
        whole = (g.unflatten(0, (D, self.parts)).mT @ x.unsqueeze(1)).mul_(factor).view(D, width, -1)
        *weights, bias = whole.split([*(part.shape[2] for part in inputs), int(self.bias)], 2)
        grad_bias = bias[..., 0].contiguous() if self.bias else None
        return [*(weight.contiguous() for weight in weights), grad_bias]

    def preconditioners(self, name: str) -> dict[str, Preconditioner]:
        return {f"{name}input": self.input, f"{name}output": self.output}


class LinearFunction(torch.autograd.Function):
    """Takes over the backward pass of an `nn.Linear` that has already computed its output."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, output: tuple[Tensor], affine: Affine
    ) -> Tensor:
        ctx.affine = affine
        ctx.save_for_backward(input, weight)
        # The output comes in a tuple to hide it from autograd, which forbids in-place changes to a result
        # that is also an argument.
        return output[0].detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            grad_input = grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None
            rows = input.reshape(1, -1, input.shape[-1])
            found = ctx.affine.gradients([rows], grad.reshape(1, -1, grad.shape[-1]))
        return grad_input, *(None if each is None else each[0] for each in found), None, None


class RecurrentLayer:
    """Computes the parameters' gradients for the layer of `module` whose parameters' names end in `suffix`.

    It is a `probes.GradientRule`. The input and the state are one input to the gates, but in a GRU: there
    the reset gate stands between the two products, so each is a component of its own.
    """

    recurrent: Affine | None = None  # a GRU's

    def __init__(self, options: SharedOptions, module: Any, suffix: str) -> None:
        def weight(name: str) -> Any:
            return getattr(module, name + suffix, None)

        self.options = options
        mode = getattr(module, "mode", "LSTM")
        self.split = split = mode == "LSTM" and getattr(module, "clip_mode", "joint") != "joint"
        D, H = 2 if getattr(module, "bidirectional", False) else 1, module.hidden_size
        inputs, states = weight("weight_ih").shape[1], weight("weight_hh").shape[1]
        bias, gates = isinstance(module.bias, Tensor) or bool(module.bias), GATES[mode] * H
        self.gates = Affine(options, D, inputs + states * (mode != "GRU"), gates, bias, 4 if split else 1)
        self.recurrent = Affine(options, D, states, gates, bias) if mode == "GRU" else None
        self.projection = self.peephole = None
        if weight("weight_hr") is not None:
            self.projection = Affine(options, D, H, len(weight("weight_hr")), weight("bias_hr") is not None)
        if weight("peephole") is not None:
            if split:  # each of the three peepholes has an estimate, of its gradient in every row
                stack, rank, period, history = 3 * D, 8, 10, 2000
            else:  # the three summed gradients are the rows of one estimate
                stack, rank, period, history = D, 20, 2, 1000
            rank = options.rank_peephole or rank
            self.peephole = Preconditioner(stack, H, rank, period, history, options.alpha)

    @torch_compat.disable_dynamo
    @torch.no_grad()
    def __call__(self, rows: Rows, wanted: Collection[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        (grad_gates, *second), (state, *of_lstm) = rows.grads, rows.observed
        with torch.autocast(grad_gates.device.type, enabled=False):
            if self.recurrent:
                found["weight_ih"], found["bias_ih"] = self.gates.gradients([rows.input], grad_gates)
                found["weight_hh"], found["bias_hh"] = self.recurrent.gradients([state], *second)
            elif any(name.endswith(("_ih", "_hh")) for name in wanted):
                found["weight_ih"], found["weight_hh"], bias = self.gates.gradients(
                    [rows.input, state], grad_gates
                )
                found["bias_ih"], found["bias_hh"] = bias, None if bias is None else bias.clone()
            if self.projection and ("weight_hr" in wanted or "bias_hr" in wanted):
                found["weight_hr"], found["bias_hr"] = self.projection.gradients(of_lstm[:1], *second)
            if self.peephole and "peephole" in wanted:
                (i, f, _, o), (_, read, written) = _at_least_float32(grad_gates).chunk(4, 2), of_lstm
                each = torch.stack([i * read, f * read, o * written], 1)
                each = each.flatten(0, 1) if self.split else each.sum(2)
                if _usable(each):
                    each = self.peephole(each / self.options.loss_scale) * self.options.loss_scale
                found["peephole"] = each.sum(1).unflatten(0, (-1, 3)) if self.split else each
        return found

    def preconditioners(self, name: str) -> dict[str, Preconditioner]:
        found = self.gates.preconditioners(f"{name}gates.")
        if self.recurrent:
            found |= self.recurrent.preconditioners(f"{name}recurrent.")
        if self.projection:
            found |= self.projection.preconditioners(f"{name}projection.")
        return found | ({f"{name}peephole": self.peephole} if self.peephole else {})


# The pickles of versions 0.1 and 0.2 name the classes so.
Options, Layer, LSTMLayer = SharedOptions, RecurrentLayer, RecurrentLayer
