"""What a scan over time needs, whatever its cell: a partition of each step, and the recurrent product.

A scan calls `partition` and `pack_weights` once, and then `step_product` and `row_barrier` at each step.
"""

from __future__ import annotations

from typing import NamedTuple

from fusedrnn.cpu.runtime.bfloat16 import pair_row, pairs_in
from fusedrnn.cpu.runtime.compilation import device_function, subroutine
from fusedrnn.cpu.runtime.memory import LINE
from fusedrnn.cpu.runtime.packing import Matrix, pack_panel
from fusedrnn.cpu.runtime.pointers import Floats, at, given
from fusedrnn.cpu.runtime.product import DEPTH, PANEL, ROWS, dot_products, multiplies_bfloat16, multiply_tile
from fusedrnn.cpu.runtime.threads import ThreadGroup, barrier
from fusedrnn.cpu.runtime.vectors import stack_floats

_WEIGHTS_PER_ROW = 200_000  # a thread that reads all the weights needs a row of work for each this many
_UNCACHED_WEIGHTS = 1 << 20  # above this, a thread's weights may not stay in cache, and it prefetches them
_ROW_BLOCK = 144 // ROWS * ROWS  # rows that one pass over the weights serves
_L2_FLOATS = 1 << 16  # what a block of rows and one panel may take of the second-level cache
_SPARE_FLOATS = _L2_FLOATS + _ROW_BLOCK * LINE
_COLUMNS_IN_ORDER = 64  # a run of weights that is long enough for the processor to prefetch
_UNPACKED_STEPS = 2  # with no more steps than this, packing all the weights first costs more than it saves


class Partition(NamedTuple):
    """What one thread owns for the whole sequence: a range of rows, and one slice of their columns."""

    row_start: int
    row_stop: int
    slice_index: int
    num_slices: int  # the threads that have these same rows
    range_index: int
    num_ranges: int


@device_function
def partition(group: ThreadGroup, rows: int, width: int, weights: int) -> Partition:
    """Divide a state of [rows, width] among the threads, for a step that reads `weights` weights.

    Dividing by rows is best if each thread gets enough rows to repay reading all the weights at every
    step, since the threads then share no cache line and need no barrier. Otherwise the columns are divided,
    as finely as whole cache lines allow, so that each thread keeps its slice of the weights in its own cache.
    """
    num_slices = 1
    if rows < group.size * max(4, weights // _WEIGHTS_PER_ROW):
        for count in range(2, min(group.size, (width + LINE - 1) // LINE) + 1):
            if group.size % count == 0:
                num_slices = count
    row_range, slice_index = divmod(group.rank, num_slices)
    num_ranges = group.size // num_slices
    each, longer = divmod(rows, num_ranges)  # the first ranges have one more row
    row_start = each * row_range + min(row_range, longer)
    row_stop = row_start + each + (row_range < longer)
    return Partition(row_start, row_stop, slice_index, num_slices, row_range, num_ranges)


@device_function
def own_columns(own: Partition, width: int) -> tuple[int, int]:
    """The start and stop of this thread's slice of `width` columns. Slices start on a cache line."""
    lines = (width + LINE - 1) // LINE
    start = lines * own.slice_index // own.num_slices * LINE
    stop = lines * (own.slice_index + 1) // own.num_slices * LINE
    return start, min(width, stop)


@device_function
def row_barrier(group: ThreadGroup, own: Partition) -> None:
    """Wait until other threads have written their slices of this thread's rows. Whole rows need no wait."""
    if own.num_slices > 1:
        barrier(group)


class WeightSlice(NamedTuple):
    """A thread's columns of a weight matrix."""

    matrix: Matrix
    packed: Floats  # or None, to read the matrix as it lies, or else to pack each panel when it is needed
    start: int
    stop: int


def whole_lines(width: int) -> int:
    """`width` floats, rounded up to whole cache lines."""
    return -(-width // LINE) * LINE


def row_stride(width: int) -> int:
    """A stride for scratch rows: an odd number of cache lines, so that the rows use different cache sets."""
    return whole_lines(width) | LINE


class Packing(NamedTuple):
    ahead: bool  # whether the weights are packed before the first step
    paired: bool  # whether they are packed as bfloat16


def packing_for(steps: int, bfloat16: bool) -> Packing:
    ahead = steps > _UNPACKED_STEPS
    return Packing(ahead, ahead and bfloat16 and multiplies_bfloat16())


def packed_size(depth: int, width: int, threads: int) -> int:
    """The floats that `pack_weights` needs. Each thread's slice may end in a panel that it does not fill."""
    return depth * (whole_lines(width) + threads * PANEL)


@device_function
def _packed_depth(matrix: Matrix) -> int:
    return pairs_in(matrix.depth) if matrix.paired else matrix.depth


@device_function
def weight_slice(own: Partition, matrix: Matrix, columns: tuple[int, int], packed: Floats) -> WeightSlice:
    """This thread's columns of the matrix, and their place in `packed`."""
    start, stop = columns
    if given(packed):
        packed = at(packed, (start + own.slice_index * PANEL) * _packed_depth(matrix))
    return WeightSlice(matrix, packed, start, stop)


@device_function
def pack_weights(own: Partition, matrix: Matrix, columns: tuple[int, int], packed: Floats) -> None:
    """Pack this thread's columns of the matrix into `packed`. Call `barrier` before using the result.

    Threads that have the same columns, for different rows, share one copy and each pack some of its panels.
    """
    weights = weight_slice(own, matrix, columns, packed)
    if given(packed):
        for column in range(own.range_index * PANEL, weights.stop - weights.start, own.num_ranges * PANEL):
            target = at(weights.packed, column * _packed_depth(matrix))
            pack_panel(matrix, weights.start + column, 0, matrix.depth, target)


@subroutine
def step_product(
    left: Floats,
    left_stride: int,
    rows: tuple[int, int],
    weights: WeightSlice,
    out: Floats,
    out_stride: int,
    step: int,
) -> None:
    """`out[rows, weights.start : weights.stop] = left[rows] @ weights`."""
    for top in range(rows[0], rows[1], _ROW_BLOCK):
        height = min(_ROW_BLOCK, rows[1] - top)
        block, target = at(left, top * left_stride), at(out, top * out_stride)
        if not given(weights.packed) and weights.matrix.depth_stride == 1:
            _multiply_in_place(block, left_stride, height, weights, target, out_stride, step)
        else:
            _multiply_panels(block, left_stride, height, weights, target, out_stride, step)


@device_function
def _multiply_in_place(
    left: Floats, left_stride: int, height: int, weights: WeightSlice, out: Floats, out_stride: int, step: int
) -> None:
    """Dot products with the weights as PyTorch stores them. Odd steps start on those still cached."""
    matrix = weights.matrix
    pieces = (weights.stop - weights.start + _COLUMNS_IN_ORDER - 1) // _COLUMNS_IN_ORDER
    for index in range(pieces):
        column = weights.start + _COLUMNS_IN_ORDER * (pieces - 1 - index if step & 1 else index)
        count = min(_COLUMNS_IN_ORDER, weights.stop - column)
        source = at(matrix.data, column * matrix.width_stride)
        target = at(out, column)
        dot_products(
            height, count, left, left_stride, source, matrix.width_stride, matrix.depth, target, out_stride
        )


@device_function
def _multiply_panels(
    left: Floats, left_stride: int, height: int, weights: WeightSlice, out: Floats, out_stride: int, step: int
) -> None:
    """The depth is cut into slabs that fit the cache.

    The rows are cut into tiles of even height, since a thin last tile would be slow.
    """
    spare = stack_floats(_SPARE_FLOATS)  # for a panel that is packed on demand, or for the left rows as pairs
    matrix, packed = weights.matrix, given(weights.packed)
    K, paired = _packed_depth(matrix), matrix.paired != 0
    panels = (weights.stop - weights.start + PANEL - 1) // PANEL
    tiles = (height + ROWS - 1) // ROWS
    tile_height, taller_tiles = divmod(height, tiles)
    max_depth = _L2_FLOATS // (height + PANEL) if packed else DEPTH
    slabs = (K + max_depth - 1) // max_depth
    # Between them, the tiles of one panel prefetch the whole of the next.
    uncached = packed and panels * PANEL * K > _UNCACHED_WEIGHTS
    prefetch_stride = (PANEL + tiles - 1) // tiles if uncached else 0
    # Odd steps take the panels in reverse, and so start on those that the last step left in the cache.
    first_offset, advance = 0, PANEL
    if step & 1 and slabs == 1:
        first_offset, advance = (panels - 1) * PANEL, -PANEL
    for slab in range(slabs):
        k = K * slab // slabs
        depth = K * (slab + 1) // slabs - k
        block, stride = at(left, k), left_stride
        if paired:
            block, stride = spare, depth + LINE
            for row in range(height):
                count = min(2 * depth, matrix.depth - 2 * k)
                pair_row(at(left, row * left_stride + 2 * k), count, at(spare, row * stride))
        for index in range(panels):
            offset = first_offset + index * advance
            column, panel = weights.start + offset, at(weights.packed, offset * K + k * PANEL)
            if not packed:
                panel = spare
                pack_panel(matrix, column, k, depth, spare)
            row, upcoming, columns = 0, at(panel, advance * K), weights.stop - column
            for tile in range(tiles):
                count = tile_height + (tile < taller_tiles)
                source, target = at(block, row * stride), at(out, row * out_stride + column)
                multiply_tile(
                    paired,
                    count,
                    columns,
                    source,
                    stride,
                    panel,
                    depth,
                    target,
                    out_stride,
                    k > 0,
                    upcoming,
                    prefetch_stride,
                )
                row, upcoming = row + count, at(upcoming, prefetch_stride * depth)
