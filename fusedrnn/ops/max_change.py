"""Max-change inside the graph: an identity whose backward scales several gradients by one factor."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.dispatch import gpu, self_check
from fusedrnn.dispatch.backend import choose, launchers
from fusedrnn.ops.library import register, storing_program, with_signature, without_autograd
from fusedrnn.ops.limits import (
    GradScale,
    as_argument,
    check_grad_scale,
    check_limit,
    from_argument,
    threshold_scale,
)
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.plain_tensors import backward_needs_reference, being_traced, subclass_obstacle
from fusedrnn.records.optimizer import LIMITED, Limits, Update, UpdateRule
from fusedrnn.reference import max_change as reference

Rate = float | Callable[[], float]

_COPY = UpdateRule(lr=1.0, sign=-1.0, weight_decay=0.0, from_zero=True)  # writes the limited gradient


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
    if max_change is not None and places and has_backward():
        inputs = [results[place] for place in places]
        scale = threshold_scale("max_change", grad_scale, inputs[0].device, torch.is_grad_enabled())
        limit = max_change * scale / rate if rate else math.inf
        # A stored program cannot hold the Function. The op copies its inputs, so it serves only in graphs.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            outputs = _op(as_argument(limit), inputs)
        else:
            outputs = MaxChangeFunction.apply(limit, *inputs)
        for place, output in zip(places, outputs, strict=True):
            results[place] = output
    return results[0] if isinstance(tensors, Tensor) else tuple(results)


def has_backward() -> bool:
    """Whether a backward pass may follow this call, now or in a stored program."""
    return (torch.is_grad_enabled() or storing_program()) and not onnx_export.is_running()


def check_rate(lr: float) -> float:
    rate = float(lr)
    if not 0 <= rate < math.inf:
        raise ValueError(f"lr must be finite and not negative, got {lr!r}")
    return rate


class MaxChangeFunction(torch.autograd.Function):
    """`apply(limit, *tensors)`, where `limit` bounds the norm of all the gradients."""

    generate_vmap_rule = True

    @staticmethod
    @with_signature
    def forward(limit: float, *tensors: Tensor) -> tuple[Tensor, ...]:
        # These are not views, which autograd would refuse once `max_norm` has renormalised rows in place.
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _setup_context(ctx, inputs[0], inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_limited(ctx, grads)


def _setup_context(ctx: Any, limit: float, tensors: Sequence[Tensor]) -> None:
    """The back end is chosen here and not passed in, because saved programs fix the op's schema."""
    first, obstacle = tensors[0], subclass_obstacle(*tensors)
    if any(tensor.device != first.device for tensor in tensors):
        obstacle = "the tensors are on several devices"
    ctx.limit = limit
    ctx.backend = choose(
        first.device,
        functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors]),
        native_obstacle=None,  # PyTorch's own ops are the reference
        kernel_obstacle=obstacle,
        transformed=torch_compat.transforms_active(),
        passes_check=self_check.check_of("max-change", first, _trial),
    ).name
    ctx.set_materialize_grads(False)  # an unused parameter keeps a gradient of None


def _trial(draw: self_check.Draw) -> list[Tensor]:
    tensors = [draw.normal(100, 200), draw.normal(7)]
    return draw.gradients(MaxChangeFunction.apply(50.0, *tensors), tensors)


def _limited(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    given = [grad for grad in grads if grad is not None]
    if ctx.backend in ("reference", "native") or not given or backward_needs_reference(*given):
        return reference.limited(grads, ctx.limit)
    # A CUDA graph cannot hold the upload of the kernels' table, and a compiler cannot trace sparse values.
    if gpu.capturing(given[0].device) or (being_traced() and any(grad.is_sparse for grad in given)):
        return reference.limited(grads, ctx.limit)
    given = [grad.coalesce() if grad.is_sparse else grad for grad in given]
    values = [grad.values() if grad.is_sparse else grad for grad in given]
    results = map(_in_layout_of, given, without_autograd(_scale_op, values, ctx.limit, ctx.backend))
    return [None if grad is None else next(results) for grad in grads]


def _in_layout_of(grad: Tensor, values: Tensor) -> Tensor:
    if not grad.is_sparse:
        return values
    return torch.sparse_coo_tensor(
        grad.indices(), values, grad.shape, is_coalesced=True, check_invariants=False
    )


def _scale(grads: list[Tensor], limit: float, backend: str) -> list[Tensor]:
    """The optimizer's limited step, with all the gradients in one component and new tensors as parameters."""
    sources = [grad.float().contiguous() for grad in grads]
    updates = [Update(_COPY, 0, 1, torch.empty_like(source), source, None) for source in sources]
    counts = sources[0].new_zeros(LIMITED + 1, dtype=torch.int64)
    norms = counts.new_empty(1, dtype=torch.float64)
    launchers(backend, "optimizer_step").step(updates, Limits([limit], math.inf, counts, norms))
    return [update.param.to(grad.dtype) for update, grad in zip(updates, grads, strict=True)]


def _copies(limit: float, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


_op = register(
    "max_change",
    _copies,
    _copies,
    setup_context=lambda ctx, inputs, output: _setup_context(ctx, from_argument(inputs[0]), inputs[1]),
    backward=lambda ctx, grads: (None, _limited(ctx, grads)),
)
_scale_op = register(
    "max_change_backward",
    _scale,
    lambda grads, *_: [grad.new_empty(grad.shape) for grad in grads],
    waits_for_device=True,  # it does not wait, but it too must stay out of CUDA graphs
)
