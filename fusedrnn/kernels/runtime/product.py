"""The matrix product inside a time loop: a tile of batch rows times one slice of the weights.

`TILES` is a `ProductTiles`. Both matrices are loaded in the shape that the dot takes. A reshape or a
transpose after each load would put block barriers between the loads, and they would run one at a time.
"""

import triton
import triton.language as tl

from fusedrnn.kernels.runtime import tiling
from fusedrnn.kernels.runtime.device import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
_OPERAND_LEFT, _SPLIT_DEPTH = tl.constexpr(tiling.OPERAND_LEFT), tl.constexpr(tiling.SPLIT_DEPTH)


@triton.jit
def as_operand(value: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Round to TF32. Tensor cores would truncate, which shrinks every product a little."""
    if TF32:
        rounded = ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        value = tl.where(value == value, rounded, value)
    return value


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:  # the interpreter's dot is wrong in bfloat16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def parts_of(matrix: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """The matrix itself or, for full float32 on the tensor cores, its rounding to TF32 and what that lost."""
    parts = (matrix,)  # type: tuple
    if TILES.PARTS == 2:
        rounded = as_operand(matrix, True)
        # An infinity goes to the second part. The first meets the other's second, which may be zero.
        rounded = tl.where(tl.abs(rounded) < float("inf"), rounded, 0.0)
        parts = (rounded, matrix - rounded)
    return parts


@triton.jit
def dot_of_parts(left: tl.tuple, right: tl.tuple, sums: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Triton's own "tf32x3" does the same, but it would divide the weights into parts again at every step."""
    if TILES.PARTS == 2:
        # Tensor cores round each addition towards zero, so they start from zero, with the small terms.
        # That zero depends on the sums, or ptxas would start all of a product's dots at once, and spill.
        zeros = tl.where(sums == sums, 0.0, sums)
        small = dot(left[0], right[1], dot(left[1], right[0], zeros, True), True)
        sums += dot(left[0], right[0], small, True)
    else:
        sums = dot(left[0], right[0], sums, TILES.TF32)
    return sums


@triton.jit
def along_batch(values: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Lay a vector [BLOCK_B] along the batch axis of a chunk of the operand."""
    if TILES.FORM == _OPERAND_LEFT:
        spread = values[:, None]
    elif TILES.FORM == _SPLIT_DEPTH:
        spread = values[None, None, :]
    else:
        spread = values[None, :]
    return spread


@triton.jit
def _operand_depths(TILES: tl.constexpr) -> tl.tensor:
    """The indices 0 to CHUNK, along the other axes of a chunk of the operand."""
    SPLITS: tl.constexpr = TILES.DEPTH_SPLITS  # Triton 3.6 cannot take a shape straight from an attribute
    EACH: tl.constexpr = TILES.CHUNK // SPLITS
    if TILES.FORM == _OPERAND_LEFT:
        depths = tl.arange(0, EACH)[None, :]
    elif TILES.FORM == _SPLIT_DEPTH:
        depths = tl.arange(0, SPLITS)[:, None, None] * EACH + tl.arange(0, EACH)[None, :, None]
    else:
        depths = tl.arange(0, EACH)[:, None]
    return depths


@triton.jit
def _load_weights(rows_ptr: tl.tensor, first: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """The parts of the chunk of the weights that starts at the depth `first`."""
    CHUNK: tl.constexpr = TILES.CHUNK
    SPLITS: tl.constexpr = TILES.DEPTH_SPLITS
    EACH: tl.constexpr = CHUNK // SPLITS
    if TILES.FORM == _SPLIT_DEPTH:
        depths = tl.arange(0, SPLITS)[:, None, None] * EACH + tl.arange(0, EACH)[None, None, :]
        weights = tl.load(rows_ptr[None, :, None] + first + depths)
    else:
        weights = tl.load(rows_ptr[:, None] + first + tl.arange(0, CHUNK)[None, :])
    if TILES.FORM == _OPERAND_LEFT:  # the depth must be in the same order as in `_as_left_matrix`
        ROWS: tl.constexpr = TILES.WEIGHT_ROWS
        weights = tl.permute(tl.reshape(weights, (ROWS, 4, 4, CHUNK // 16)), (0, 2, 1, 3))
        weights = tl.trans(tl.reshape(weights, (ROWS, CHUNK)))
    return parts_of(weights, TILES)


@triton.jit
def _as_left_matrix(chunk: tl.tensor) -> tl.tensor:
    """Make a loaded chunk [BLOCK_B, CHUNK] the left matrix of a dot, without moving it between threads.

    A dot does not care in which order its rows and its depth come. So both are renumbered here, such that
    each element is already in the thread and register where the tensor cores want it. The operand then
    bypasses shared memory and its barriers, and later chunks can load while this one is multiplied.

    A row of the chunk is 16 words of 4 bytes. In the load, 4 threads share a row, with 4 adjacent words each,
    and warp w has rows 8w to 8w + 7 of each half of the tile. The tensor cores want those threads' words
    interleaved, and 16 adjacent rows in a warp.
    """
    WARPS: tl.constexpr = chunk.shape[0] // 16
    CHUNK: tl.constexpr = chunk.shape[1]
    chunk = tl.reshape(chunk, (2, WARPS, 8, 4, 4, CHUNK // 16))  # half, warp, row, thread, word, element
    return tl.reshape(tl.permute(chunk, (1, 0, 2, 4, 3, 5)), (16 * WARPS, CHUNK))


@triton.jit
def _restore_row_order(sums: tl.tensor) -> tl.tensor:
    """Undo the renumbering of rows by `_as_left_matrix`."""
    WARPS: tl.constexpr = sums.shape[0] // 16
    COLUMNS: tl.constexpr = sums.shape[1]
    return tl.reshape(
        tl.permute(tl.reshape(sums, (WARPS, 2, 8, COLUMNS)), (1, 0, 2, 3)), (16 * WARPS, COLUMNS)
    )


@triton.jit
def resident_weights(rows_ptr: tl.tensor, TILES: tl.constexpr) -> tl.tuple:
    """The weights in chunks, unless they stream. Loaded before the loops, they stay in shared memory."""
    chunks = ()  # type: tuple
    if TILES.RESIDENT:
        for first in tl.static_range(0, tl.constexpr(TILES.DEPTH), tl.constexpr(TILES.CHUNK)):
            chunks = chunks + (_load_weights(rows_ptr, first, TILES),)
    return chunks


@triton.jit
def load_exchanged(source: tl.tuple, depths: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """An operand that other programs wrote, read past this SM's own cache. Its depth is padded with zeros.

    `source` is the start of each batch row, and whether that row exists.
    """
    rows_ptr, present = source
    return tl.load(
        along_batch(rows_ptr, TILES) + depths, along_batch(present, TILES), 0.0, cache_modifier=".cg"
    )


@triton.jit
def _load_at_once(
    LOAD_OPERAND: tl.constexpr, source: tl.tuple, FIRST: tl.constexpr, STOP: tl.constexpr, TILES: tl.constexpr
) -> tl.tuple:
    """The parts of some chunks of the operand, in one round trip.

    Triton puts a chunk's copy to shared memory right after the op that made the chunk. If that op were the
    load, each copy would hold up the next load. So a `where` that changes nothing follows all the loads.
    """
    loaded = ()  # type: tuple
    for index in tl.static_range(FIRST, STOP):
        loaded = loaded + (LOAD_OPERAND(source, index * TILES.CHUNK + _operand_depths(TILES), TILES),)
    chunks = ()  # type: tuple
    for index in tl.static_range(STOP - FIRST):
        chunks = chunks + (parts_of(tl.where(tl.num_programs(0) > 0, loaded[index], 0.0), TILES),)
    return chunks


@triton.jit
def _sum_last_axis(parts: tl.tensor) -> tl.tensor:
    """Add up the warps' partial sums, [rows, columns, 2, 4 or 8], in one pass through shared memory.

    `tl.sum` takes several passes, and leaves every warp with the whole result to work on.
    """
    ROWS: tl.constexpr = parts.shape[0]
    COLUMNS: tl.constexpr = parts.shape[1]
    COUNT: tl.constexpr = parts.shape[2]
    if COUNT == 2:
        first, second = tl.split(parts)
    else:
        even, odd = tl.split(tl.reshape(parts, (ROWS, COLUMNS, COUNT // 2, 2)))
        first, second = _sum_last_axis(even), _sum_last_axis(odd)
    return first + second


@triton.jit
def product(
    weights: tl.tuple,  # from `resident_weights`
    rows_ptr: tl.tensor,  # [WEIGHT_ROWS] the start of each row of the weights, for when they stream
    LOAD_OPERAND: tl.constexpr,  # LOAD_OPERAND(source, depths, TILES) gives a chunk, as `load_exchanged` does
    source: tl.tuple,
    TILES: tl.constexpr,
) -> tl.tensor:
    """operand @ weights.T, as float32 [BLOCK_B, WEIGHT_ROWS]."""
    BLOCK_B: tl.constexpr = TILES.BLOCK_B
    WEIGHT_ROWS: tl.constexpr = TILES.WEIGHT_ROWS
    SPLITS: tl.constexpr = TILES.DEPTH_SPLITS
    CHUNKS: tl.constexpr = TILES.DEPTH // TILES.CHUNK
    if TILES.FORM == _SPLIT_DEPTH:
        sums = tl.zeros((SPLITS, WEIGHT_ROWS, BLOCK_B), tl.float32)
    elif TILES.FORM == _OPERAND_LEFT:
        sums = tl.zeros((BLOCK_B, WEIGHT_ROWS), tl.float32)
    else:
        sums = tl.zeros((WEIGHT_ROWS, BLOCK_B), tl.float32)
    depths = _operand_depths(TILES)

    if TILES.FORM == _OPERAND_LEFT:
        # Triton cannot pipeline an unrolled loop, so here each dot lags behind its load.
        LAG: tl.constexpr = TILES.LOOKAHEAD - 1
        chunks = ()  # type: tuple
        for index in tl.static_range(CHUNKS + LAG):
            if index < CHUNKS:
                chunks = chunks + (LOAD_OPERAND(source, index * TILES.CHUNK + depths, TILES),)
            if index >= LAG:
                operand = parts_of(_as_left_matrix(chunks[index - LAG]), TILES)
                sums = dot_of_parts(operand, weights[index - LAG], sums, TILES)
                if index % 2 == 1:
                    tl.debug_barrier()  # or ptxas would start so many loads at once that registers spill
    elif TILES.RESIDENT:
        for first in tl.static_range(0, CHUNKS, tl.constexpr(TILES.LOOKAHEAD)):
            chunks = _load_at_once(LOAD_OPERAND, source, first, min(first + TILES.LOOKAHEAD, CHUNKS), TILES)
            for index in tl.static_range(len(chunks)):
                sums = dot_of_parts(weights[first + index], chunks[index], sums, TILES)
    else:
        for first in range(0, TILES.DEPTH, TILES.CHUNK):
            streamed = _load_weights(rows_ptr, first, TILES)
            operand = parts_of(LOAD_OPERAND(source, first + depths, TILES), TILES)
            sums = dot_of_parts(streamed, operand, sums, TILES)

    if TILES.FORM == _SPLIT_DEPTH:
        sums = _sum_last_axis(tl.permute(sums, (2, 1, 0)))
    elif TILES.FORM == _OPERAND_LEFT:
        sums = _restore_row_order(sums)
    else:
        sums = tl.trans(sums)
    return sums


@triton.jit
def out_of_dot_layout(sums: tl.tensor) -> tl.tensor:
    """The same values. Call this on a product that meets several loaded tiles of its own shape.

    Otherwise Triton moves each of those tiles into the product's layout, and each result back, all through
    shared memory. It cannot follow that layout through a split, so it moves the product once instead.
    """
    even, odd = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    return tl.interleave(even, odd)
