"""The innermost loops of every CPU matrix product, each of which sums a block of the result in registers.

They are written in LLVM's IR, so that their unrolling and their use of registers are exactly these. They are
compiled once, into a library of their own. `product` says what each does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.bfloat16 import emit_add_pair_products
from fusedrnn.cpu.runtime.memory import LINE
from fusedrnn.cpu.runtime.tiles import TILE
from fusedrnn.cpu.runtime.vectors import (
    I64,
    LANES,
    VECTOR,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_even_and_odd,
    emit_load,
    emit_prefetch,
    emit_store,
)

VECTORS, ROWS = TILE.vectors, TILE.rows
PANEL = LANES * VECTORS  # columns in a tile
STRIP = ROWS * max(1, LANES // ROWS)  # rows of a transposed left operand that are packed side by side
_SUMS_IN_FLIGHT = 8  # two multiply-add units, each with a latency of four cycles
_UNROLL = 4
_DOT_COLUMNS, _DOT_ROWS = 4, VECTORS  # the block of dot products that the registers hold

_FLOATS = ir.FloatType().as_pointer()
TILE_TYPE = ir.FunctionType(
    ir.VoidType(), [I64, I64, _FLOATS, I64, _FLOATS, I64, _FLOATS, I64, I64, _FLOATS, I64]
)
DOTS_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64, _FLOATS, I64, _FLOATS, I64, I64, _FLOATS, I64])


def module(paired: bool) -> ir.Module:
    """The functions `tile` and `strip`, for float32 or for pairs of bfloat16; and for float32, `dots`."""
    library = ir.Module()
    _define(library, "tile", TILE_TYPE, _emit_any_tile, False, paired)
    _define(library, "strip", TILE_TYPE, _emit_any_tile, True, paired)
    if not paired:
        _define(library, "dots", DOTS_TYPE, _emit_any_dots)
    return library


def _define(library: ir.Module, name: str, kind: Any, emit: Callable[..., None], *options: Any) -> Any:
    """A function that is never inlined, so that its caller does not compete for its registers."""
    function = ir.Function(library, kind, name)
    function.attributes.add("noinline")
    b = ir.IRBuilder(function.append_basic_block())
    emit(b, *options)
    b.ret_void()
    return function


def _emit_multiply_add(b: Any, x: Any, y: Any, sums: Any) -> Any:
    return emit_call(b, "fmuladd", x, y, sums)


def _emit_any_tile(b: Any, strip: bool, paired: bool) -> None:
    """Call the first shape of tile that fits.

    Short tiles come in one width only, which keeps compiling quick. A strip is padded to full height, so it
    needs none.
    """
    rows, columns, *_ = b.function.args
    short = [] if strip else [(height, VECTORS) for height in range(1, ROWS)]
    for height, vectors in short + [(ROWS, vectors) for vectors in range(1, VECTORS + 1)]:
        name = f"{b.function.name}_{height}x{vectors}"
        tile = _define(b.module, name, TILE_TYPE, _emit_tile, height, vectors, strip, paired)
        if height < ROWS:
            fits = b.icmp_signed("==", rows, I64(height))
        else:
            is_widest = vectors == VECTORS
            fits = cgutils.true_bit if is_widest else b.icmp_signed("<=", columns, I64(vectors * LANES))
        with b.if_then(fits):
            b.call(tile, b.function.args)
            b.ret_void()


def _emit_tile(b: Any, height: int, vectors: int, strip: bool, paired: bool) -> None:
    """The code for a tile of `height` rows and `vectors` registers across."""
    rows, columns, left, left_stride, panel, depth, out, out_stride, add, *prefetch = b.function.args
    upcoming, prefetch_stride = prefetch
    multiply_add = emit_add_pair_products if paired else _emit_multiply_add
    row_stride, depth_stride = (I64(1), I64(STRIP)) if strip else (left_stride, I64(1))
    places = [(r, v) for r in range(height) for v in range(vectors)]
    # In a small tile each multiply-add would wait for the one before it. So such a tile keeps several sets
    # of accumulators, which take the values of k in turn.
    chains = min(_UNROLL, -(-_SUMS_IN_FLIGHT // len(places)))
    sums = [{p: cgutils.alloca_once_value(b, VECTOR(None)) for p in places} for _ in range(chains)]
    lefts = [b.gep(left, [b.mul(I64(r), row_stride)]) for r in range(height)]
    outs = [b.gep(out, [b.mul(I64(r), out_stride)]) for r in range(height)]
    for row in outs:
        for column in (*range(0, vectors * LANES, LINE), vectors * LANES - 1):
            emit_prefetch(b, b.gep(row, [I64(column)]))

    def step(k: Any, chain: dict[tuple[int, int], Any]) -> None:
        row = b.gep(panel, [b.mul(k, I64(PANEL))])
        weights = [b.load(emit_address(b, row, I64(v * LANES)), align=4) for v in range(vectors)]
        for r in range(height):
            x = emit_broadcast(b, b.load(b.gep(lefts[r], [b.mul(k, depth_stride)])))
            for v, weight in enumerate(weights):
                b.store(multiply_add(b, x, weight, b.load(chain[r, v])), chain[r, v])

    unrolled = b.and_(depth, I64(-_UNROLL))
    with cgutils.for_range_slice(b, I64(0), unrolled, I64(_UNROLL)) as (first, _):
        emit_prefetch(b, b.gep(upcoming, [b.mul(first, prefetch_stride)]), level=2)
        for offset in range(_UNROLL):
            step(b.add(first, I64(offset)), sums[offset % chains])
    with cgutils.for_range_slice(b, unrolled, depth, I64(1)) as (k, _):
        step(k, sums[0])

    for chain in sums[1:]:
        for p in places:
            b.store(b.fadd(b.load(sums[0][p]), b.load(chain[p])), sums[0][p])
    for r, row in enumerate(outs):
        # A tile of full height is no wider than `columns` needs, so only its last vector can be partial.
        # A shorter tile always has the full width, so any of its vectors can be.
        counts = [
            I64(LANES) if height == ROWS and v < vectors - 1 else b.sub(columns, I64(v * LANES))
            for v in range(vectors)
        ]
        with b.if_then(b.icmp_signed(">", rows, I64(r)) if strip else cgutils.true_bit, likely=True):
            with b.if_then(b.icmp_signed("!=", add, I64(0))):
                for v, count in enumerate(counts):
                    before = emit_load(b, emit_address(b, row, I64(v * LANES)), count)
                    b.store(b.fadd(b.load(sums[0][r, v]), before), sums[0][r, v])
            for v, count in enumerate(counts):
                emit_store(b, emit_address(b, row, I64(v * LANES)), count, b.load(sums[0][r, v]))


def _emit_any_dots(b: Any) -> None:
    """Pass over the weights once, and bring each few of their rows to all the rows of `left`."""
    rows, columns, left, left_stride, weights, weight_stride, depth, out, out_stride = b.function.args
    heights = range(1, _DOT_ROWS + 1)
    blocks = {
        height: _define(b.module, f"dots_{height}", DOTS_TYPE, _emit_dots, height) for height in heights
    }
    with (
        cgutils.for_range_slice(b, I64(0), columns, I64(_DOT_COLUMNS)) as (column, _),
        cgutils.for_range_slice(b, I64(0), rows, I64(_DOT_ROWS)) as (row, _),
    ):
        height, width = _emit_least(b, b.sub(rows, row), _DOT_ROWS), b.sub(columns, column)
        source = b.gep(left, [b.mul(row, left_stride)])
        matrix = b.gep(weights, [b.mul(column, weight_stride)])
        target = b.gep(out, [b.add(b.mul(row, out_stride), column)])
        arguments = [height, width, source, left_stride, matrix, weight_stride, depth, target, out_stride]
        for each, block in blocks.items():
            with b.if_then(b.icmp_signed("==", height, I64(each))):
                b.call(block, arguments)


def _emit_least(b: Any, value: Any, limit: int) -> Any:
    return b.select(b.icmp_signed("<", value, I64(limit)), value, I64(limit))


def _emit_dots(b: Any, height: int) -> None:
    """The code for `height` rows and up to _DOT_COLUMNS columns. Its vectors lie along the depth."""
    _, columns, left, left_stride, weights, weight_stride, depth, out, out_stride = b.function.args
    # Past the last column, the last row of the weights is read again, and its result is dropped.
    places = [_emit_least(b, b.sub(columns, I64(1)), column) for column in range(_DOT_COLUMNS)]
    weight_rows = [b.gep(weights, [b.mul(place, weight_stride)]) for place in places]
    lefts = [b.gep(left, [b.mul(I64(r), left_stride)]) for r in range(height)]
    sums = [[cgutils.alloca_once_value(b, VECTOR(None)) for _ in places] for _ in lefts]
    next_block = b.mul(weight_stride, I64(_DOT_COLUMNS))

    def step(k: Any, count: Any) -> None:
        loaded = [emit_load(b, emit_address(b, row, k), count) for row in weight_rows]
        for row in weight_rows:
            emit_prefetch(b, b.gep(row, [b.add(k, next_block)]))
        for row, row_sums in zip(lefts, sums, strict=True):
            x = emit_load(b, emit_address(b, row, k), count)
            for weight, total in zip(loaded, row_sums, strict=True):
                b.store(_emit_multiply_add(b, x, weight, b.load(total)), total)

    whole = b.and_(depth, I64(-LANES))
    with cgutils.for_range_slice(b, I64(0), whole, I64(LANES)) as (k, _):
        step(k, I64(LANES))
    with b.if_then(b.icmp_signed("<", whole, depth)):
        step(whole, b.sub(depth, whole))

    fold = functools.partial(_emit_fold, b)
    for r, row_sums in enumerate(sums):
        first, second, third, fourth = map(b.load, row_sums)
        totals, lanes_for_each = fold(fold(first, second), fold(third, fourth)), LANES // _DOT_COLUMNS
        while lanes_for_each := lanes_for_each // 2:
            totals = fold(totals, totals)
        address = emit_address(b, out, b.mul(I64(r), out_stride))
        emit_store(b, address, _emit_least(b, columns, _DOT_COLUMNS), totals)


def _emit_fold(b: Any, first: Any, second: Any) -> Any:
    """The sums of neighbouring lanes: those of `first` in the low half, and those of `second` in the high."""
    return b.fadd(*emit_even_and_odd(b, first, second))
