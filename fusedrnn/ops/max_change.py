"""Max-change inside the graph: an identity whose backward scales several gradients by one factor."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusedrnn.ops.library import register
from fusedrnn.ops.limits import GradScale, check_grad_scale, check_limit, loss_scale
from fusedrnn.reference.max_change import limited

Rate = float | Callable[[], float]


def max_change(
    tensors: Tensor | Iterable[Tensor], max_change: float | None, lr: Rate, *, grad_scale: GradScale = None
) -> Tensor | tuple[Tensor, ...]:
    """The same tensors, whose gradients are scaled together so that lr x their norm <= `max_change`.

    Returns a tuple, or a tensor for a tensor. `lr` is a number, or a callable that is read now.
    Gradients that are not finite pass unchanged, so that a `GradScaler` sees them.
    """
    check_limit("max_change", max_change)
    check_grad_scale(grad_scale)
    rate = check_rate(lr() if callable(lr) else lr)
    results = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    places = [place for place, tensor in enumerate(results) if tensor.requires_grad]
    if max_change is not None and places and torch.is_grad_enabled():
        inputs = [results[place] for place in places]
        limit = max_change * loss_scale("max_change", grad_scale, inputs[0].device)
        limit = limit / rate if rate else math.inf
        # Export would drop the Function. The op has to copy its inputs, so it serves only in graphs.
        outputs = (
            _op(limit, inputs) if torch.compiler.is_compiling() else MaxChangeFunction.apply(limit, *inputs)
        )
        for place, output in zip(places, outputs, strict=True):
            results[place] = output
    return results[0] if isinstance(tensors, Tensor) else tuple(results)


def check_rate(lr: float) -> float:
    rate = float(lr)
    if not 0 <= rate < math.inf:
        raise ValueError(f"lr must be finite and not negative, got {lr!r}")
    return rate


class MaxChangeFunction(torch.autograd.Function):
    """`apply(limit, *tensors)`, where `limit` bounds the norm of all the gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(limit: float, *tensors: Tensor) -> tuple[Tensor, ...]:
        # These are not views, which autograd would refuse once `max_norm` has renormalised rows in place.
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.limit = inputs[0]
        ctx.set_materialize_grads(False)  # an unused parameter keeps a gradient of None

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *limited(grads, ctx.limit)


def _copies(limit: float, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


_op = register(
    "max_change",
    _copies,
    _copies,
    setup_context=MaxChangeFunction.setup_context,
    backward=lambda ctx, grads: (None, limited(grads, ctx.limit)),
)
