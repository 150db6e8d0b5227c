"""Packing: copies of a product's operands, in the order in which the microkernel reads them.

As in BLIS, a right operand becomes panels of [depth, PANEL], where depth is the axis that the product sums
over. A left operand is read in place, unless it is transposed: then it becomes strips of [depth, STRIP].
For a product in bfloat16, each two rows of a panel or a strip become one row of pairs.
"""

from __future__ import annotations

from typing import NamedTuple

from fusedrnn.cpu.runtime.bfloat16 import pair
from fusedrnn.cpu.runtime.compilation import device_function, subroutine
from fusedrnn.cpu.runtime.memory import LINE
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at, given
from fusedrnn.cpu.runtime.product import PANEL, STRIP
from fusedrnn.cpu.runtime.vectors import (
    LANES,
    load,
    prefetch,
    stack_floats,
    store,
    transpose_block,
)

_ROWS_AHEAD = 16  # how far ahead a copy prefetches, since the hardware does not follow so long a stride
_VECTORS_PER_LINE = LINE // LANES
_STAGED_ROWS = 64  # rows of a panel that are packed as float32 at a time, on their way to pairs
_STAGED_FLOATS = _STAGED_ROWS * PANEL


class Matrix(NamedTuple):
    """An operand of [depth, width]. One of its two strides is 1."""

    data: Floats
    depth: int
    width: int
    depth_stride: int
    width_stride: int
    depth_indices: Longs = None  # [depth]  the rows of `data` to use, or None for the first `depth` of them
    paired: int = 0  # whether it is packed as pairs of bfloat16


@device_function
def _row_offset(matrix: Matrix, k: int) -> int:
    """Where row k starts in `matrix.data`. A prefetch may ask for a row past the end."""
    if given(matrix.depth_indices):
        return matrix.depth_indices[min(k, matrix.depth - 1)] * matrix.depth_stride
    return k * matrix.depth_stride


@subroutine
def pack_panel(matrix: Matrix, column: int, first: int, depth: int, target: Floats) -> None:
    """Write `depth` rows, from row `first` on, of the panel that starts at `column`."""
    staged, rows = stack_floats(_STAGED_FLOATS), _STAGED_ROWS if matrix.paired else depth
    for start in range(0, depth, max(rows, 1)):
        count = min(rows, depth - start)
        _pack_floats(matrix, column, first + start, count, staged if matrix.paired else target)
        if not matrix.paired:
            return
        for k in range(0, count, 2):
            second_row_lanes = LANES if k + 1 < count else 0
            for j in range(0, PANEL, LANES):
                low = load(staged, k * PANEL + j, LANES)
                high = load(staged, (k + 1) * PANEL + j, second_row_lanes)
                store(target, (start + k) // 2 * PANEL + j, LANES, pair(low, high))


@device_function
def _pack_floats(matrix: Matrix, column: int, first: int, depth: int, target: Floats) -> None:
    stride, columns = matrix.width_stride, matrix.width - column
    if stride == 1:
        for k in range(depth):
            row, later = _row_offset(matrix, first + k), _row_offset(matrix, first + k + _ROWS_AHEAD)
            for j in range(0, PANEL, LANES):
                prefetch(matrix.data, later + column + j + LANES - 1)
                store(target, k * PANEL + j, LANES, load(matrix.data, row + column + j, columns - j))
        return

    # The matrix is stored by columns. Transpose it in square blocks, and its edges element by element.
    for j in range(0, PANEL, LANES):
        source, out = at(matrix.data, (column + j) * stride + first), at(target, j)
        whole = depth - depth % LANES if columns - j >= LANES else 0
        for k in range(0, whole, LANES):
            # The blocks that lie along one cache line share the work of prefetching the next panel's lines.
            for lane in range(k // LANES % _VECTORS_PER_LINE, LANES, _VECTORS_PER_LINE):
                prefetch(source, (PANEL + lane) * stride + k)
            transpose_block(at(source, k), stride, at(out, k * PANEL), PANEL)
        for k in range(whole, depth):
            for lane in range(LANES):
                out[k * PANEL + lane] = source[lane * stride + k] if lane < columns - j else 0


@device_function
def pack_strips(
    matrix: Matrix, top: int, rows: int, first: int, depth: int, target: Floats, stride: int
) -> None:
    """Write `left[top : top + rows, first : first + depth]` as strips that lie `stride` floats apart.

    `matrix` is the transpose of `left`, and its rows are contiguous.
    """
    together = 2 if matrix.paired else 1
    for k in range(0, depth, together):
        source, following = _row_offset(matrix, first + k) + top, _row_offset(matrix, first + k + 1) + top
        for ahead in range(_ROWS_AHEAD // 2, _ROWS_AHEAD // 2 + together):
            later = _row_offset(matrix, first + k + ahead) + top
            for row in range(0, rows + LINE, LINE):
                prefetch(matrix.data, later + row)
        out = at(target, k // together * STRIP)
        for strip in range((rows + STRIP - 1) // STRIP):
            for r in range(0, STRIP, LANES):
                row = strip * STRIP + r
                values = load(matrix.data, source + row, rows - row)
                if matrix.paired:
                    second = load(matrix.data, following + row, rows - row if k + 1 < depth else 0)
                    values = pair(values, second)
                store(out, strip * stride + r, LANES, values)
