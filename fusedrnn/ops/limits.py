"""Checks on limits and thresholds, and their scaling under a `GradScaler`."""

import math
import numbers
from collections.abc import Callable

import torch

from fusedrnn.ops.library import storing_program

GradScale = float | Callable[[], float] | None


def check_limit(name: str, value: float | None, *, optional: bool = True) -> None:
    """A limit is a positive number or, where it is optional, None for off."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not value > 0:
        hint = " (None switches it off)" if optional else ""
        raise ValueError(f"{name} must be a positive number{hint}, got {value!r}")


def as_argument(limit: float) -> float:
    """A limit as a registered op takes it: zero for infinity, which AOTInductor writes and cannot read."""
    return 0.0 if limit == math.inf else limit


def from_argument(limit: float) -> float:
    """Undoes `as_argument`. Older programs hold infinity itself."""
    return limit or math.inf


def check_grad_scale(grad_scale: GradScale) -> None:
    if not callable(grad_scale):
        check_limit("grad_scale", grad_scale)


def loss_scale(name: str, grad_scale: GradScale, device: torch.device) -> float:
    """The factor by which the limit `name`, which acts during backward, must be multiplied.

    Call it during forward, and only where a backward pass can follow.
    """
    if grad_scale is None:
        if autocast_dtype(device) == torch.float16:
            raise RuntimeError(
                f"{name} under float16 autocast needs grad_scale, or it would act on the scaled gradient: "
                "pass grad_scale=scaler.get_scale, or grad_scale=1.0 if the loss is not scaled"
            )
        return 1.0
    scale = float(grad_scale() if callable(grad_scale) else grad_scale)
    if not 0 < scale < math.inf:
        raise ValueError(f"grad_scale must be positive and finite, got {scale!r}")
    return scale


def threshold_scale(name: str, grad_scale: GradScale, device: torch.device, differentiable: bool) -> float:
    """`loss_scale` where a backward pass can follow, and otherwise 1.

    A program that is stored without gradients may be trained later, so it keeps a scale that was given.
    """
    needed = differentiable or (storing_program() and grad_scale is not None)
    return loss_scale(name, grad_scale, device) if needed else 1.0


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast asks for on this device, or None where it is off."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
