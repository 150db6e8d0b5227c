"""Max-change for one module, under any optimizer."""

from typing import Any

import torch
from torch import nn

from fusedrnn import torch_compat
from fusedrnn.ops.limits import GradScale, check_grad_scale, check_limit
from fusedrnn.ops.max_change import Rate, check_rate, has_backward, max_change


class MaxChange(nn.Module):
    """Scales each call's gradients of `module`'s parameters together: lr x their norm <= `max_change`.

    `lr` is a number or a callable. This bounds the step only under plain SGD with one call a step;
    otherwise use `fusedrnn.optim`. The keys of a `state_dict` stay as they were without the wrapper.
    """

    def __init__(
        self, module: nn.Module, max_change: float | None, lr: Rate, *, grad_scale: GradScale = None
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, got {type(module).__name__}")
        check_limit("max_change", max_change)
        check_grad_scale(grad_scale)
        if not callable(lr):
            check_rate(lr)
        self.module = module
        self.max_change = max_change
        self.lr = lr
        self.grad_scale = grad_scale
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not has_backward():
            return self.module(*args, **kwargs)
        params = dict(self.module.named_parameters())
        limited = max_change(list(params.values()), self.max_change, self.lr, grad_scale=self.grad_scale)
        replacements = dict(zip(params, limited, strict=True))
        if torch.jit.is_tracing():  # `functional_call` does just this, but refuses to be traced
            with torch_compat.using_parameters(self.module, replacements, tie_weights=True):
                return self.module(*args, **kwargs)
        return torch.func.functional_call(self.module, replacements, args, kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        # torch goes on to look for the child's keys in this dictionary, which is its own copy.
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}module.{key.removeprefix(prefix)}": value for key, value in own.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def extra_repr(self) -> str:
        return f"max_change={self.max_change}, lr={self.lr}"
