"""Checks `lengths`, `reset` and `grad_window`, and turns them into a scan's flags and bounds."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.records import scan

Lengths = Tensor | Sequence[int] | None
GradWindow = tuple[int | None, int | None] | None

_ANY_LENGTH = 2**62


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral | torch.SymInt) and not isinstance(value, bool)


def window_bounds(grad_window: GradWindow, T: int) -> tuple[Any, Any]:
    """(start, stop), cut to the call's T steps. Under torch.compile they may be symbolic."""
    if torch.jit.is_tracing():  # the trace would keep this T, so the op does the cutting
        T = _ANY_LENGTH
    if grad_window is None:
        return 0, T
    is_pair = isinstance(grad_window, tuple | list) and len(grad_window) == 2
    if not is_pair or not all(end is None or is_integer(end) for end in grad_window):
        raise ValueError(f"grad_window must be (start, stop), each an integer or None, got {grad_window!r}")
    start, stop = grad_window[0] or 0, grad_window[1]
    if start < 0 or (stop is not None and stop <= start):
        raise ValueError(f"grad_window must have 0 <= start < stop, got {grad_window!r}")
    return torch.sym_min(start, T), T if stop is None else torch.sym_min(stop, T)


def checked_lengths(lengths: Tensor | Sequence[int], input: Tensor) -> Tensor:
    """int64 [B] on the input's device. Lengths on a GPU are clamped: a check would wait for it."""
    T, B = input.shape[:2]
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    if lengths.numel() and (
        lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool
    ):
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    if lengths.shape != (B,):
        raise ValueError(f"lengths must have shape [{B}], one for each row, got {list(lengths.shape)}")
    lengths = lengths.long()
    if lengths.is_cpu and not torch_compat.transforms_active():
        wrong = (lengths < 0) | (lengths > T)
        if torch.compiler.is_compiling():
            torch_compat.assert_async(~wrong.any(), "lengths must be from 0 to the input's number of steps")
        elif wrong.any():
            raise ValueError(
                f"lengths must be from 0 to the input's {T} steps, got {lengths[wrong].tolist()}"
            )
    return lengths.to(input.device, non_blocking=not input.is_cpu).clamp(0, T)


def check_reset(reset: Tensor, shape: Sequence[int]) -> None:
    """It may hold bools or numbers, of which anything but zero is true."""
    if not isinstance(reset, Tensor):
        raise TypeError(f"reset must be a tensor of bools or numbers, got {type(reset).__name__}")
    if reset.shape != shape:
        raise ValueError(f"reset must have the input's leading shape {list(shape)}, got {list(reset.shape)}")


def step_flags(
    input: Tensor, lengths: Tensor | None, reset: Tensor | None, reverse: list[bool]
) -> Tensor | None:
    """[D, T, B], for checked `lengths` [B] and `reset` [T, B], and whether each direction is reversed."""
    if lengths is None and reset is None:
        return None
    T, B = input.shape[:2]
    if lengths is None:
        skip = input.new_zeros(T, B, dtype=torch.bool)
    else:
        skip = torch.arange(T, device=input.device).unsqueeze(1) >= lengths
    flags = as_flag(skip, scan.SKIP).expand(len(reverse), T, B)
    if reset is not None:
        clear = as_flag(reset.bool().to(input.device, non_blocking=not input.is_cpu) & ~skip, scan.CLEAR)
        # In reverse, the step that would read across the break is the one before it.
        flags = flags | torch.stack([F.pad(clear, (0, 0, 0, 1))[1:] if back else clear for back in reverse])
    return flags.contiguous()


def as_flag(condition: Tensor, bit: int) -> Tensor:
    return condition.to(torch.uint8) * bit
