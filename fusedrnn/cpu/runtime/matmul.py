"""The large matrix products outside the time loop: [M, K] @ [K, N].

The threads together pack a *part* of the right matrix, as much as the shared cache holds. Then each takes
*blocks* of the result as it comes free. A *slab* is the stretch of K that the microkernel sums in one call,
and a *run* is as many panels as a core's own cache holds while the block's rows pass over them.
Each sum has one order, whichever thread computes it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.bfloat16 import pair_row, pairs_in
from fusedrnn.cpu.runtime.compilation import device_function, subroutine
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.memory import LINE, floats
from fusedrnn.cpu.runtime.packing import Matrix, pack_panel, pack_strips
from fusedrnn.cpu.runtime.pointers import Bools, Floats, at, given
from fusedrnn.cpu.runtime.product import (
    DEPTH,
    PANEL,
    ROWS,
    STRIP,
    dot_products,
    multiplies_bfloat16,
    multiply_strip,
    multiply_tile,
)
from fusedrnn.cpu.runtime.threads import ThreadGroup, barrier, next_task, own_range
from fusedrnn.cpu.runtime.vectors import LANES, fill_zeros, load, store

_PART_FLOATS = 1 << 20  # the largest part, which must fit the shared cache
_RUN_FLOATS = 1 << 15  # the largest run, which must fit a core's second-level cache
_BLOCK_ROWS = 8 * STRIP
_FEW_ROWS = 128  # with no more rows than this, a packed panel is used too little to be worth sharing
_UNPACKED_ROWS = 16  # with no more rows than this, dot products with the weights as they lie are faster
_BLOCKS_PER_THREAD = 4
_WORK_PER_THREAD = 200_000  # multiply-adds that repay waking one more thread


class Blocking(NamedTuple):
    """How one product is cut up."""

    transposed: int  # whether the left matrix is stored transposed, and so is packed into strips
    slab: int  # the depth of a slab
    packed_slab: int  # its depth once packed, which is half of that in bfloat16
    run: int  # panels in a run
    strip_stride: int
    # The rest are zero for a product of few rows, where each thread packs for itself.
    slabs: int = 0  # slabs in a part
    panels: int = 0  # panels across a part
    block_panels: int = 0  # panels across a block


class Buffers(NamedTuple):
    out: Floats  # [M, N]
    base: Floats  # [M, N] or None  what the product is added to, which may be `out`
    base_stride: int
    row_mask: Bools  # [M] or None  a row that is False here is set to zero and not computed
    packed: Floats  # scratch, [slabs, panels, packed_slab, PANEL] for a part, or else a run for each thread
    strips: Floats  # scratch, [threads, _BLOCK_ROWS / STRIP, strip_stride]  a block of the left matrix


@device_function
def _rows_in_tile(row_mask: Bools, row: int, bottom: int) -> int:
    """How many rows from `row` on the next tile takes. Zero means that `row` itself is masked out."""
    rows = 0
    while rows < min(ROWS, bottom - row) and (not given(row_mask) or row_mask[row + rows]):
        rows += 1
    return rows


@subroutine
def _multiply_slab(
    plan: Blocking,
    buffers: Buffers,
    left: Matrix,
    strips: Floats,
    top: int,
    k: int,
    panels: Floats,
    columns: tuple[int, int],
    N: int,
) -> None:
    """Add the slab that starts at depth `k` to the block that starts at row `top` and has these `columns`.

    `panels` holds that slab of those columns of the right matrix, packed.
    """
    bottom, depth = min(top + _BLOCK_ROWS, left.width), min(plan.slab, left.depth - k)
    add = k > 0 or given(buffers.base)
    block, stride = at(left.data, top * left.width_stride + k), left.width_stride
    if plan.transposed:
        pack_strips(left, top, bottom - top, k, depth, strips, plan.strip_stride)
    elif left.paired:
        for row in range(bottom - top):
            pair_row(at(block, row * stride), depth, at(strips, row * (plan.strip_stride // STRIP)))
        block, stride = strips, plan.strip_stride // STRIP
    paired, depth = left.paired != 0, pairs_in(depth) if left.paired else depth
    for start in range(columns[0], columns[1], plan.run * PANEL):
        stop, row = min(start + plan.run * PANEL, columns[1]), top
        while row < bottom:
            rows = _rows_in_tile(buffers.row_mask, row, bottom)
            if rows == 0:
                if k == 0:
                    fill_zeros(at(buffers.out, row * N), (start, stop))
                row += 1
                continue
            if k == 0 and given(buffers.base):
                for r in range(row, row + rows):
                    for j in range(start, stop, LANES):
                        base = load(buffers.base, r * buffers.base_stride + j, stop - j)
                        store(buffers.out, r * N + j, stop - j, base)
            strip = at(strips, (row - top) // STRIP * plan.strip_stride + (row - top) % STRIP)
            source = at(block, (row - top) * stride)
            for column in range(start, stop, PANEL):
                panel = at(panels, (column - columns[0]) * plan.packed_slab)
                out, width = at(buffers.out, row * N + column), stop - column
                if plan.transposed:
                    multiply_strip(paired, rows, width, strip, 0, panel, depth, out, N, add, panel, 0)
                else:
                    multiply_tile(paired, rows, width, source, stride, panel, depth, out, N, add, panel, 0)
            row += rows


@device_function
def _multiply_many_rows(
    group: ThreadGroup, plan: Blocking, buffers: Buffers, left: Matrix, right: Matrix, strips: Floats
) -> None:
    """For each part of the right matrix: pack it together, and then take its blocks one by one."""
    K, N, blocks_down = right.depth, right.width, (left.width + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    for start in range(0, N, plan.panels * PANEL):
        stop = min(N, start + plan.panels * PANEL)
        panels = (stop - start + PANEL - 1) // PANEL
        for first_k in range(0, K, plan.slabs * plan.slab):
            slabs = min(plan.slabs, (K - first_k + plan.slab - 1) // plan.slab)
            for index in range(*own_range(group, slabs * panels)):
                k = first_k + index // panels * plan.slab
                target = at(buffers.packed, index * plan.packed_slab * PANEL)
                pack_panel(right, start + index % panels * PANEL, k, min(plan.slab, K - k), target)
            barrier(group)
            while True:
                block_column, block_row = divmod(next_task(group), blocks_down)
                panel = block_column * plan.block_panels
                if panel >= panels:
                    break
                columns = start + panel * PANEL, min(stop, start + (panel + plan.block_panels) * PANEL)
                for slab in range(slabs):
                    packed = at(buffers.packed, (slab * panels + panel) * plan.packed_slab * PANEL)
                    k = first_k + slab * plan.slab
                    top = block_row * _BLOCK_ROWS
                    _multiply_slab(plan, buffers, left, strips, top, k, packed, columns, N)
            barrier(group)


@device_function
def _multiply_few_rows(
    group: ThreadGroup, plan: Blocking, buffers: Buffers, left: Matrix, right: Matrix, strips: Floats
) -> None:
    """A thread takes one run of columns at a time, and uses each slab of it as soon as it has packed it."""
    K, N = right.depth, right.width
    packed = at(buffers.packed, group.rank * plan.run * plan.packed_slab * PANEL)
    while True:
        start = next_task(group) * plan.run * PANEL
        if start >= N:
            break
        stop = min(N, start + plan.run * PANEL)
        for k in range(0, K, plan.slab):
            for column in range(start, stop, PANEL):
                target = at(packed, (column - start) * plan.packed_slab)
                pack_panel(right, column, k, min(plan.slab, K - k), target)
            for top in range(0, left.width, _BLOCK_ROWS):
                _multiply_slab(plan, buffers, left, strips, top, k, packed, (start, stop), N)


@Kernel
def _matmul(group: ThreadGroup, plan: Blocking, buffers: Buffers, left: Matrix, right: Matrix) -> None:
    """Both operands have K as their depth, so `left.width` is M and `right.width` is N."""
    strips = at(buffers.strips, group.rank * (_BLOCK_ROWS // STRIP) * plan.strip_stride)
    along_depth = right.depth_stride == 1 and not plan.transposed
    if left.width <= _UNPACKED_ROWS and along_depth and not (given(buffers.base) or given(buffers.row_mask)):
        start, stop = own_range(group, right.width)
        weights, out = at(right.data, start * right.width_stride), at(buffers.out, start)
        rows = left.data, left.width_stride
        dot_products(
            left.width, stop - start, *rows, weights, right.width_stride, left.depth, out, right.width
        )
    elif plan.slabs:
        _multiply_many_rows(group, plan, buffers, left, right, strips)
    else:
        _multiply_few_rows(group, plan, buffers, left, right, strips)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _even_size(total: int, limit: int) -> int:
    """The size, `limit` at most, that cuts `total` into the fewest and most equal slices."""
    return _ceil_div(total, _ceil_div(total, max(1, limit)))


@functools.lru_cache(256)
def _plan(M: int, K: int, N: int, transposed: bool, threads: int, paired: bool) -> Blocking:
    per_float = 2 if paired else 1
    K = _ceil_div(K, per_float)
    slab = _even_size(K, DEPTH * 3 // 2 if transposed else DEPTH * 3)
    # The last vector that is stored in a strip, or in a row of pairs, overhangs it.
    strip_stride = slab * STRIP + LINE if transposed else (slab + LINE) * STRIP
    all_panels, longest_run = _ceil_div(N, PANEL), _RUN_FLOATS // (slab * PANEL)
    if M <= _FEW_ROWS:
        # A transposed left matrix is packed again for every run, so it gets only one run for each thread.
        runs = threads if transposed else threads * _BLOCKS_PER_THREAD
        run = _even_size(all_panels, min(longest_run, _ceil_div(all_panels, runs)))
        return Blocking(transposed, slab * per_float, slab, run, strip_stride)
    panels = _even_size(all_panels, _PART_FLOATS // (min(K, 2 * slab) * PANEL))
    slabs = _even_size(_ceil_div(K, slab), _PART_FLOATS // (panels * slab * PANEL))
    blocks = threads * (2 if transposed else _BLOCKS_PER_THREAD)  # each block packs its transposed rows again
    block_panels = _even_size(panels, panels * _ceil_div(M, _BLOCK_ROWS) // blocks)
    run = _even_size(block_panels, longest_run)
    return Blocking(transposed, slab * per_float, slab, run, strip_stride, slabs, panels, block_panels)


def matmul(
    left: Tensor,
    right: Tensor,
    live_rows: Tensor | None = None,
    live_depth: Tensor | None = None,
    bfloat16: bool = False,
) -> Tensor:
    """A `records.scan.Matmul` of float32 tensors. With `bfloat16` it may round the operands to that."""
    out, row_mask, depth_indices = floats(len(left), right.shape[1]), None, None
    if live_depth is not None:
        # Packing can pick places along K only if each place is a contiguous row, in both operands.
        depth_indices, left, right = live_depth.nonzero().view(-1), _row_major(left.T).T, _row_major(right)
    elif live_rows is not None:
        row_mask, left = live_rows.contiguous(), _row_major(left)
    multiply_into(left, right, None, out, row_mask, depth_indices, bfloat16)
    return out


def multiply_into(
    left: Tensor,
    right: Tensor,
    base: Tensor | None,
    out: Tensor,
    row_mask: Tensor | None = None,
    depth_indices: Tensor | None = None,
    bfloat16: bool = False,
) -> None:
    """`out = left @ right + base`. `base` is None, or if K is not 0 it may be one row or `out`."""
    (M, K), N = left.shape, right.shape[1]
    K = K if depth_indices is None else len(depth_indices)
    if 0 in (M, K, N):
        out.zero_()
        return
    left, right = (x if x.stride(0) == 1 else _row_major(x) for x in (left, right))
    (row_stride, left_depth_stride), (right_depth_stride, column_stride) = left.stride(), right.stride()
    threads = max(1, min(max(M, 8) * K * N // _WORK_PER_THREAD, torch.get_num_threads()))
    transposed = depth_indices is not None or left_depth_stride != 1
    paired = bfloat16 and multiplies_bfloat16()
    plan = _plan(M, K, N, transposed, threads, paired)
    packed_panels = plan.slabs * plan.panels if plan.slabs else threads * plan.run
    buffers = Buffers(
        out=out,
        base=None if base is None else base.contiguous(),
        base_stride=N if base is out else 0,
        row_mask=row_mask,
        packed=packed_panels * plan.packed_slab * PANEL,
        strips=threads * _BLOCK_ROWS // STRIP * plan.strip_stride,
    )
    operands = (
        Matrix(left, K, M, left_depth_stride, row_stride, depth_indices, paired),
        Matrix(right, K, N, right_depth_stride, column_stride, depth_indices, paired),
    )
    _matmul(plan, buffers, *operands, threads=threads)


def _row_major(matrix: Tensor) -> Tensor:
    """The matrix with a last stride of 1, which `contiguous` does not ensure for an axis of size 1."""
    return matrix if matrix.stride(1) == 1 else floats(*matrix.shape).copy_(matrix)
