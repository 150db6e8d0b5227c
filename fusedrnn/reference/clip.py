"""Kaldi's clipper: the identity going forward, and a limit on each row's gradient going back."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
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
    largest = torch.maximum(gradient.amax(-1, keepdim=True), -gradient.amin(-1, keepdim=True))
    largest = largest.clamp(min=1e-30)
    return largest * torch.linalg.vector_norm(gradient / largest, dim=-1, keepdim=True)


class Clipper(NamedTuple):
    """A row is the last axis. `boundary` and `counted` are bool [..., 1]; `counts` is int64 [3]."""

    threshold: float
    by_element: bool
    zeroing_threshold: float = math.inf
    boundary: Tensor | None = None
    counted: Tensor | None = None
    counts: Tensor | None = None

    def limited(self, gradient: Tensor, *inputs: Tensor) -> Tensor:
        """The clipped gradient of `inputs`. Differentiating it raises."""
        if self.by_element or gradient.numel() == 0:
            clipped = clip_elements(gradient, self.threshold)
        else:
            norm = row_norms(gradient)
            over, zeroed = norm >= self.threshold, norm > self.zeroing_threshold
            zeroed = torch.zeros_like(over) if self.boundary is None else self.boundary & zeroed
            factor = torch.where(zeroed, 0, torch.where(over, self.threshold / norm, 1))
            clipped = (gradient * factor).to(gradient.dtype)
            batched = torch_compat.transforms_active() or torch_compat.is_legacy_batched(gradient)
            if self.counts is not None and self.counted is not None and not batched:
                self.counts.add_(
                    torch.stack([(x & self.counted).sum() for x in (over, zeroed, self.counted)])
                )
        return without_derivative(clipped, *inputs)


def without_derivative(clipped: Tensor, *inputs: Tensor) -> Tensor:
    return NoDerivative.apply(_NO_DERIVATIVE, clipped, *inputs) if torch.is_grad_enabled() else clipped


class JointClipFunction(torch.autograd.Function):
    """`apply(*clipper, *inputs)` limits the gradients of tensors [B, ...] as one row for each of the B."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(x.clone() for x in arguments[len(Clipper._fields) :])

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, output: Any) -> None:
        *ctx.limits, boundary, counted, ctx.counts = arguments[: len(Clipper._fields)]
        ctx.save_for_backward(boundary, counted, *arguments[len(Clipper._fields) :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        boundary, counted, *inputs = ctx.saved_tensors
        filled = [
            torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True)
        ]
        # `flatten` would raise under `is_grads_batched`.
        rows = [x.reshape(len(x), math.prod(x.shape[1:])) for x in filled]
        clipper = Clipper._make([*ctx.limits, boundary, counted, ctx.counts])
        joined = clipper.limited(torch.cat(rows, 1), *inputs)
        parts = joined.split([row.shape[1] for row in rows], 1)
        found = [None if x is None else part.reshape(x.shape) for x, part in zip(grads, parts, strict=True)]
        return *[None] * len(Clipper._fields), *found
