"""Launching a kernel with little work on the host, and a scan in any of its launch modes."""

from itertools import repeat
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.runtime.device import INTERPRETED
from fusedrnn.kernels.runtime.tiling import Plan

# In a stepwise scan, the `phase` of the launches before the first step and after the last.
BEFORE_STEPS, AFTER_STEPS = tl.constexpr(-1), tl.constexpr(-2)

_compiled: dict[tuple[Any, ...], Any] = {}


def aligned(tensor: Any) -> Any:
    """Contiguous, and from a 16-byte boundary, as wide loads need. None stays None."""
    if tensor is None:
        return None
    if tensor.data_ptr() % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    buffers: tuple[Tensor | None, ...],
    scalars: tuple[int | float, ...],
    constants: Any,
    warps: int,
    stages: int = 1,
    cooperative: bool = False,
) -> None:
    """Launch `kernel(buffers, *scalars, constants)` on the current device, which holds the buffers.

    Triton works out at every launch which binary the arguments need. This remembers the answer, and so
    has two conditions: every buffer is `aligned`, and every integer is typed and `do_not_specialize`.
    Otherwise a binary that assumes a value of 1, or a multiple of 16, would silently serve any other.
    """
    dtypes = map(getattr, buffers, repeat("dtype"), repeat(None))  # a buffer may be None
    key = kernel.fn, buffers[0].device, constants, warps, stages, cooperative, *dtypes  # type: ignore[union-attr]
    if compiled := _compiled.get(key):
        compiled[grid](buffers, *scalars, constants)
        return
    compiled = kernel[grid](buffers, *scalars, constants, **_options(warps, stages, cooperative))
    if not INTERPRETED:
        _compiled[key] = compiled


def spilled_bytes(
    kernel: Any,
    dtypes: tuple[torch.dtype, ...],
    scalars: tuple[int | float, ...],
    constants: Any,
    warps: int,
    stages: int,
    cooperative: bool,
) -> int:
    """Compile what `launch` would run on buffers of these dtypes, and return a thread's local memory.

    This raises Triton's `OutOfResources` if the kernel does not fit the card.
    """
    buffers = tuple(torch.empty(0, dtype=dtype, device="cpu") for dtype in dtypes)
    options = _options(warps, stages, cooperative)
    compiled = kernel.warmup(buffers, *scalars, constants, grid=(1, 1, 1), **options)
    compiled[1, 1, 1]  # asking for a launcher loads the binary, which is when Triton learns its registers
    return 4 * int(compiled.n_spills)


def _options(warps: int, stages: int, cooperative: bool) -> dict[str, Any]:
    return {
        "num_warps": warps,
        "num_stages": stages,
        "maxnreg": 255,  # left to itself, ptxas spills to save registers that nothing else wants
        "launch_cooperative_grid": cooperative,
    }


def launch_scan(
    kernel: Any, plan: Plan, directions: int, steps: int, buffers: tuple[Any, ...], scalars: tuple[Any, ...]
) -> None:
    """Run `kernel(buffers, *scalars, first_step, last_step, phase, TILES)` over all its steps and phases."""
    tiles, grid = plan.tiles, (plan.group_size, plan.groups, directions)
    if tiles.COOPERATIVE:
        schedule = [(0, steps, 0)]
    else:
        phases = [(step, step + 1, phase) for step in range(steps) for phase in range(tiles.PHASES)]
        schedule = [(0, 0, BEFORE_STEPS.value), *phases, (0, 0, AFTER_STEPS.value)]
    for part in schedule:
        launch(kernel, grid, buffers, scalars + part, tiles, plan.warps, plan.stages, tiles.COOPERATIVE)
