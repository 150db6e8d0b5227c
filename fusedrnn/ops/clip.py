"""`clip_gradient`: the identity, with a limit on its gradient."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.recorder import Placeholder
from fusedrnn.dispatch import self_check
from fusedrnn.dispatch.backend import choose, launchers
from fusedrnn.ops.library import register, run_directly, storing_program, with_signature
from fusedrnn.ops.limits import GradScale, check_grad_scale, check_limit, threshold_scale
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.plain_tensors import backward_needs_reference, subclass_obstacle
from fusedrnn.reference import clip as reference


class ClipCounts(NamedTuple):
    """Rows (one sequence at one step) that a clipper has seen in backward passes."""

    clipped: int
    zeroed: int
    processed: int

    @property
    def proportion(self) -> float:
        return self.clipped / self.processed if self.processed else 0.0


def check_clip_arguments(threshold: float | None, mode: str, grad_scale: GradScale) -> None:
    check_limit("threshold", threshold)
    check_grad_scale(grad_scale)
    if mode not in ("norm", "value"):
        raise ValueError(f"mode must be 'norm' or 'value', got {mode!r}")


def clip_gradient(
    input: Tensor,
    threshold: float | None,
    mode: str = "norm",
    *,
    grad_scale: GradScale = None,
    copy: bool = True,
) -> Tensor:
    """Return `input` unchanged, and clip its gradient on the way back.

    With "norm" each row (the last axis) is scaled down to a norm of at most `threshold`; with
    "value" each element is clamped. A gradient that is not finite stays so.

    With `copy=False` the result is a view of `input`. Autograd then raises if the result is changed in
    place, or is used after `input` was.
    """
    check_clip_arguments(threshold, mode, grad_scale)
    in_step = type(input) is Placeholder  # `scan` is recording its step
    differentiable = torch.is_grad_enabled() and (in_step or input.requires_grad)
    if threshold is None or not (differentiable or storing_program()) or onnx_export.is_running():
        return input
    scaled = threshold * threshold_scale("threshold", grad_scale, input.device, differentiable)
    if scaled == math.inf and torch.compiler.is_exporting():  # AOTInductor cannot store this number
        return input.clone()
    if in_step:
        return placed_clip_op(input, mode == "value", scaled, None, False)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return clip_gradient_op(input, scaled, mode == "value")  # a registered op may not return a view
    if torch_compat.transforms_active():  # it would not know of a view, and would miss a change in place
        return ClipGradientFunction.apply(input, scaled, mode == "value")
    copy = copy or input.layout != torch.strided or input.is_nested
    return _EagerClipFunction.apply(input, scaled, mode == "value", copy)


def _identity(input: Tensor, threshold: float, by_element: bool) -> Tensor:
    return input.clone()


def _trial(draw: self_check.Draw, size: int, by_element: bool) -> list[Tensor]:
    """The threshold is about as large as a row or an element, so some are clipped and some are not."""
    input = draw.normal(9, size)
    return draw.gradients(
        [ClipGradientFunction.apply(input, 1.0 if by_element else size**0.5, by_element)], [input]
    )


def _clipped(grad: Tensor, threshold: float, by_element: bool, backend: str) -> Tensor:
    if not grad.numel():
        return grad.new_empty(grad.shape)
    if grad.dim() == 2:
        return launchers(backend, "clip").clipped(grad.contiguous(), threshold, by_element)
    rows = grad.contiguous().view(-1, grad.shape[-1] if grad.dim() else 1)
    return launchers(backend, "clip").clipped(rows, threshold, by_element).view(grad.shape)


class ClipGradientFunction(torch.autograd.Function):
    """`apply(input, threshold, by_element)`. Forward copies, so that its result may be changed in place."""

    generate_vmap_rule = True
    forward = staticmethod(with_signature(_identity))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, ctx.threshold, ctx.by_element = inputs
        ctx.save_for_backward(input)
        # The back end is chosen here and not passed in, because saved programs fix the op's schema.
        ctx.backend = choose(
            input.device,
            input.dtype,
            native_obstacle=None,  # PyTorch's own ops are the reference
            kernel_obstacle=subclass_obstacle(input),
            transformed=torch_compat.transforms_active(),
            passes_check=lambda: _passes_check(input, ctx.by_element),
        ).name

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.backend in ("reference", "native") or grad.is_sparse or backward_needs_reference(grad):
            clipped = reference.Clipper(ctx.threshold, ctx.by_element).limited(grad, *ctx.saved_tensors)
        else:
            arguments = grad, ctx.threshold, ctx.by_element, ctx.backend
            clipped = run_directly(_backward_op, _clipped, [grad], *arguments)
        return clipped, None, None


class _EagerClipFunction(torch.autograd.Function):
    """The same in the form that `torch.func` refuses, whose `apply` need not bind its arguments in Python."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, threshold: float, by_element: bool, copy: bool) -> Tensor:
        ClipGradientFunction.setup_context(ctx, (input, threshold, by_element), input)
        # With a view, unlike with `detach`, autograd refuses changes in place to either side.
        return input.clone() if copy else input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ClipGradientFunction.backward(ctx, grad), None


def _passes_check(input: Tensor, by_element: bool) -> bool:
    """The last axis may vary from call to call, so one trial serves all sizes up to a power of two."""
    size = 2 ** min(math.prod(input.shape[-1:]).bit_length(), 11)
    return self_check.check_of("gradient clip", input, _trial, size, by_element)()


clip_gradient_op = register(
    "clip_gradient",
    _identity,
    _identity,
    setup_context=ClipGradientFunction.setup_context,
    backward=ClipGradientFunction.backward,
)
_backward_op = register("clip_gradient_backward", _clipped, lambda grad, *_: grad.new_empty(grad.shape))


def _place(
    input: Tensor, by_element: bool, threshold: float | None, clipper: int | None, zeroes: bool
) -> Tensor:
    return input.clone()


# This op only shows the compiler where a step places a clip: see `Rules.clip`. No backward pass meets it.
placed_clip_op = register("placed_clip", _place, _place)
