"""Kaldi's clipper: the identity going forward, and a limit on each row's gradient going back."""

from typing import Any

import torch
from torch import Tensor

from fusedrnn.reference.no_derivative import NoDerivative

_NO_DERIVATIVE = (
    "a clipped gradient is not the derivative of any function, so it has no second derivative: "
    "switch clipping and zeroing off to take one"
)


def clip_elements(gradient: Tensor, threshold: float) -> Tensor:
    threshold = min(threshold, torch.finfo(gradient.dtype).max)
    return torch.where(gradient.isfinite(), gradient.clamp(-threshold, threshold), gradient)


def row_norms(gradient: Tensor) -> Tensor:
    """NaN for a row that is not finite. Dividing by the largest entry keeps the squares in range."""
    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    largest = torch.maximum(gradient.amax(-1, keepdim=True), -gradient.amin(-1, keepdim=True)).clamp(
        min=1e-30
    )
    return largest * torch.linalg.vector_norm(gradient / largest, dim=-1, keepdim=True)


class ClipGradientFunction(torch.autograd.Function):
    """A row is the last axis. `boundary` and `counted` are bool [..., 1]; `counts` is int64 [3]."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        input: Tensor,
        threshold: float,
        by_element: bool,
        zeroing_threshold: float,
        boundary: Tensor | None,
        counted: Tensor | None,
        counts: Tensor | None,
    ) -> Tensor:
        return input.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        input, ctx.threshold, ctx.by_element, ctx.zeroing_threshold, boundary, counted, ctx.counts = inputs
        ctx.save_for_backward(input, boundary, counted)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, boundary, counted = ctx.saved_tensors
        if ctx.by_element or gradient.numel() == 0:
            clipped = clip_elements(gradient, ctx.threshold)
        else:
            norm = row_norms(gradient)
            over = norm >= ctx.threshold
            zeroed = torch.zeros_like(over) if boundary is None else boundary & (norm > ctx.zeroing_threshold)
            factor = torch.where(zeroed, 0, torch.where(over, ctx.threshold / norm, 1))
            clipped = (gradient * factor).to(gradient.dtype)
            if ctx.counts is not None:
                ctx.counts.add_(torch.stack([(rows & counted).sum() for rows in (over, zeroed, counted)]))
        if torch.is_grad_enabled():
            clipped = NoDerivative.apply(_NO_DERIVATIVE, clipped, input)
        return clipped, None, None, None, None, None, None
