"""The indexing that every generated kernel needs."""

import triton
import triton.language as tl


@triton.jit
def time_of(step: tl.tensor, T: tl.tensor, reverse: tl.tensor) -> tl.tensor:
    return tl.where(reverse != 0, T - 1 - step, step).to(tl.int64)


@triton.jit
def weight_rows(
    matrix_ptr: tl.tensor,  # [PIECES * PIECE_WIDTH, DEPTH]
    index: tl.tensor,
    PIECE_WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """The start of each row of a slice's weights, with the pieces of each column side by side.

    The pieces are padded to a power of two, and the columns to whole slices. The padding repeats real rows.
    """
    ROWS: tl.constexpr = PRODUCT.WEIGHT_ROWS
    PADDED_PIECES: tl.constexpr = ROWS // BLOCK_H
    place = tl.arange(0, ROWS)
    piece = tl.minimum(place % PADDED_PIECES, PIECES - 1)
    column = tl.minimum(index * BLOCK_H + place // PADDED_PIECES, PIECE_WIDTH - 1)
    return matrix_ptr + (piece * PIECE_WIDTH + column).to(tl.int64) * PRODUCT.DEPTH


@triton.jit
def even_and_odd_columns(tile: tl.tensor) -> tl.tuple:
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    return tl.split(tl.reshape(tile, (ROWS, COLUMNS // 2, 2)))
