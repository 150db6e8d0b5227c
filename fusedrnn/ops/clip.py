"""Gradient clipping outside the cell, and the settings and counts of the clipping inside it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import scan
from fusedrnn.ops.library import register
from fusedrnn.ops.limits import GradScale, check_grad_scale, check_limit, loss_scale
from fusedrnn.reference import clip as reference
from fusedrnn.reference.clip import ClipGradientFunction


def _scale(name: str, grad_scale: GradScale, device: torch.device, differentiable: bool) -> float:
    """A program exported with no gradients in sight may be trained later, so it keeps a given scale."""
    needed = differentiable or (torch.compiler.is_exporting() and grad_scale is not None)
    return loss_scale(name, grad_scale, device) if needed else 1.0


class ClipCounts(NamedTuple):
    """Rows (one sequence at one step) that a clipper has seen in backward passes."""

    clipped: int
    zeroed: int
    processed: int

    @property
    def proportion(self) -> float:
        return self.clipped / self.processed if self.processed else 0.0


class Clipping(NamedTuple):
    """The clipping arguments of a layer, as the user gave them."""

    threshold: float | None
    mode: str
    grad_scale: GradScale
    zeroing_threshold: float | None = None

    @property
    def enabled(self) -> bool:
        return self.threshold is not None or self.zeroing_threshold is not None

    def check(self) -> None:
        check_limit("clip_threshold", self.threshold)
        check_limit("zeroing_threshold", self.zeroing_threshold)
        check_grad_scale(self.grad_scale)
        if self.mode not in scan.CLIP_MODES[1:]:
            raise ValueError(f"clip_mode must be 'joint', 'split' or 'value', got {self.mode!r}")
        if self.mode == "value" and self.zeroing_threshold is not None:
            raise ValueError("zeroing_threshold tests a norm, so it cannot go with clip_mode='value'")

    def apply_to(self, options: scan.Options, device: torch.device, differentiable: bool) -> scan.Options:
        if not self.enabled:
            return options
        name = "zeroing_threshold" if self.threshold is None else "clip_threshold"
        scale = _scale(name, self.grad_scale, device, differentiable)
        return options._replace(
            clip_mode=scan.CLIP_MODES.index(self.mode),
            clip_threshold=scale * (self.threshold or math.inf),
            zeroing_threshold=scale * (self.zeroing_threshold or math.inf),
        )

    def by_clipper(self, counts: list[list[int]], suffix: str = "") -> dict[str, ClipCounts]:
        if not self.enabled:
            return {}
        names = ["cr"] if self.mode == "joint" else ["c", "r"]
        return {name + suffix: ClipCounts(*counts[index]) for index, name in enumerate(names)}


def check_clip_arguments(threshold: float | None, mode: str, grad_scale: GradScale) -> None:
    check_limit("threshold", threshold)
    check_grad_scale(grad_scale)
    if mode not in ("norm", "value"):
        raise ValueError(f"mode must be 'norm' or 'value', got {mode!r}")


def clip_gradient(
    input: Tensor, threshold: float | None, mode: str = "norm", *, grad_scale: GradScale = None
) -> Tensor:
    """Return `input` unchanged, and clip its gradient on the way back.

    With "norm" each row (the last axis) is scaled down to a norm of at most `threshold`; with
    "value" each element is clamped. A gradient that is not finite stays so.
    """
    check_clip_arguments(threshold, mode, grad_scale)
    differentiable = torch.is_grad_enabled() and input.requires_grad
    if threshold is None or not (differentiable or torch.compiler.is_exporting()):
        return input
    arguments = (
        input,
        threshold * _scale("threshold", grad_scale, input.device, differentiable),
        mode == "value",
    )
    return (
        clip_gradient_op(*arguments) if torch.compiler.is_compiling() else reference.clip_gradient(*arguments)
    )


def _identity(input: Tensor, threshold: float, by_element: bool) -> Tensor:
    return input.clone()


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ClipGradientFunction.setup_context(ctx, (*inputs, math.inf, None, None, None), output)


clip_gradient_op = register(
    "clip_gradient",
    _identity,
    _identity,
    setup_context=_setup_context,
    backward=lambda ctx, gradient: ClipGradientFunction.backward(ctx, gradient)[:3],
)
