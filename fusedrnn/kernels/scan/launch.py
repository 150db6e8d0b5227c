"""Runs a loop on a GPU: one launch to set it up, and one for all its steps."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from fusedrnn.kernels.runtime.barrier import COUNTER_STRIDE
from fusedrnn.kernels.runtime.device import INTERPRETED, Like, on_device, uses_tf32
from fusedrnn.kernels.runtime.launch import aligned, launch, launch_scan
from fusedrnn.kernels.runtime.plan_choice import on_best_plan
from fusedrnn.kernels.runtime.tiling import Plan
from fusedrnn.kernels.runtime.workspace import Packing, Workspace
from fusedrnn.kernels.scan.plan import Shape
from fusedrnn.kernels.scan.problem import Problem, kernel_of
from fusedrnn.kernels.scan.schedule import Schedule
from fusedrnn.kernels.scan.tiles import LOCAL
from fusedrnn.records.loops import Loop

_schedules: dict[tuple[Any, ...], Schedule] = {}


def run_loop(
    loop: Loop,
    tensors: Sequence[Tensor | None],
    matrices: Sequence[Tensor],
    steps: int,
    rows: int,
    reverse: bool,
    dtype: torch.dtype,
    like: Like = "matmul",
) -> None:
    """The same as `fusedrnn.reference.scan_loop.run_loop`."""
    originals = [tensor for tensor in tensors if tensor is not None]
    dtypes = [tensor.dtype for tensor in originals]
    schedule = schedule_of(loop, dtypes)
    given, heads = [aligned(tensor) for tensor in originals], 1 + len(schedule.heads.others)
    scalars = steps, rows, int(reverse)

    def run_plan(plan: Plan) -> None:
        if schedule.strips:
            with schedule.strips.memory(given, rows, plan.tiles.STRIP) as buffers:
                run_kernel(plan, tuple(buffers))
        else:
            floats = max(1, heads * rows * schedule.row_lengths["scratch"])
            run_kernel(plan, (*given, given[0].new_empty(floats, dtype=torch.float32)))

    def run_kernel(plan: Plan, buffers: tuple[Tensor, ...]) -> None:
        kernel = kernel_of(schedule, plan.tiles)
        if schedule.products:
            buffers += _set_up(schedule, plan, rows, [matrices[index] for index in schedule.matrices])
        if schedule.products and plan.tiles.MODE != LOCAL:
            launch_scan(kernel, plan, heads, steps, buffers, scalars)
        else:  # no program waits for another, so they need not all be on the card at once
            grid = plan.group_size, plan.groups, heads
            launch(kernel, grid, buffers, (*scalars, 0, steps, 0), plan.tiles, plan.warps, plan.stages)

    # The interpreter's NumPy would warn of what happens in a tile's padding, such as 0 / 0.
    with on_device(given[0]), numpy.errstate(all="ignore") if INTERPRETED else contextlib.nullcontext():
        on_best_plan(run_plan, problem_of(loop, dtypes, rows, dtype, like), given[0].device)
    for index, original, copy in zip(schedule.given, originals, given, strict=True):
        if copy is not original and index in schedule.written:
            original.copy_(copy)


def schedule_of(loop: Loop, dtypes: Sequence[torch.dtype]) -> Schedule:
    """`dtypes` are those of the given tensors."""
    key = loop.digest, *dtypes
    if key not in _schedules:
        _schedules[key] = Schedule(loop, dtypes)
    return _schedules[key]


def problem_of(
    loop: Loop, dtypes: Sequence[torch.dtype], rows: int, dtype: torch.dtype, like: Like = "matmul"
) -> Problem:
    """`dtypes` are those of the given tensors. Make their device current, since TF32 depends on it."""
    schedule = schedule_of(loop, dtypes)
    if strips := schedule.strips:
        pairs = zip(strips.given, dtypes, strict=True)
        dtypes = [torch.float32 if k in strips.summed else dtype for k, dtype in pairs]
    for_products = (dtype, torch.int64, *[dtype] * len(schedule.matrices)) if schedule.products else ()
    shape = Shape(schedule, rows, dtype.itemsize, uses_tf32(dtype, like))
    return Problem(shape, (*dtypes, torch.float32, *for_products))


def _set_up(schedule: Schedule, plan: Plan, rows: int, matrices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The zeroed operands and counters, and each matrix as [its columns, its padded depth]."""
    layouts = tuple((*matrix.shape, matrix.stride(0) == 1) for matrix in matrices)
    workspace = _workspace(schedule, plan, rows, layouts, matrices[0].dtype)
    packed, zeroed = workspace.set_up([x.T if x.stride(0) == 1 else x for x in matrices])
    return zeroed["operands"], zeroed["counters"], *packed


@functools.lru_cache(maxsize=1024)
def _workspace(
    schedule: Schedule, plan: Plan, rows: int, layouts: tuple[tuple[Any, ...], ...], dtype: torch.dtype
) -> Workspace:
    """A layout is a matrix's depth, its width, and whether it is stored with its depth innermost."""
    heads = 1 + len(schedule.heads.others)
    tiles_by_depth = {each.depth: plan.tiles.PRODUCTS[each.number] for each in schedule.products}
    packings = []
    for depth, width, depth_innermost in layouts:
        padded, tf32 = tiles_by_depth[depth].DEPTH, tiles_by_depth[depth].TF32
        if depth_innermost:
            packings.append(Packing(1, width, depth, width, padded, width, TRANSPOSED=False, TF32=tf32))
        else:
            packings.append(Packing(1, depth, width, padded, width, depth, TRANSPOSED=True, TF32=tf32))
    zeroed: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "operands": ((heads, rows, 2, schedule.row_lengths["operand"]), dtype),
        "counters": ((heads, plan.groups, COUNTER_STRIDE.value), torch.int64),
    }
    return Workspace(1, packings, zeroed)
