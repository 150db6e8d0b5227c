"""The register tile under every CPU matrix product."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedrnn.cpu.memory import LINE
from fusedrnn.cpu.team import Floats, device_function
from fusedrnn.cpu.tiles import TILE
from fusedrnn.cpu.vectors import (
    I64,
    LANES,
    VECTOR,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_prefetch,
    load,
    stack_floats,
    store,
)

VECTORS, ROWS = TILE.vectors, TILE.rows
PANEL = LANES * VECTORS  # columns in a tile
DEPTH = 256  # rows of a panel that stay in the first-level cache while tiles pass over them
STRIP = -1  # in place of a row stride: the left operand is a strip
_SUMS_IN_FLIGHT = 8  # two multiply-add units, each with a latency of four cycles
_UNROLL = 4
_TILE_FLOATS = ROWS * PANEL


def _emit_tile(b: Any, rows: int, vectors: int, args: Any) -> None:
    left, row_stride, depth_stride, panel, depth, out, out_stride, accumulate, ahead, pace = args
    places = [(r, v) for r in range(rows) for v in range(vectors)]
    # Too few rows would wait on their own sums, so they keep several, for alternate k.
    chains = min(_UNROLL, -(-_SUMS_IN_FLIGHT // len(places)))
    sums = [{p: cgutils.alloca_once_value(b, VECTOR(None)) for p in places} for _ in range(chains)]
    lefts = [b.gep(left, [b.mul(I64(r), row_stride)]) for r in range(rows)]
    outs = {(r, v): emit_address(b, out, b.add(b.mul(I64(r), out_stride), I64(v * LANES))) for r, v in places}
    for (_, v), address in outs.items():
        if v * LANES % LINE == 0:
            emit_prefetch(b, b.bitcast(address, out.type))
        if v == vectors - 1:  # a row need not start on a line
            emit_prefetch(b, b.gep(b.bitcast(address, out.type), [I64(LANES - 1)]))

    def step(k: Any, chain: dict[tuple[int, int], Any]) -> None:
        row = b.gep(panel, [b.mul(k, I64(PANEL))])
        weights = [b.load(emit_address(b, row, I64(v * LANES)), align=4) for v in range(vectors)]
        for r in range(rows):
            x = emit_broadcast(b, b.load(b.gep(lefts[r], [b.mul(k, depth_stride)])))
            for v, weight in enumerate(weights):
                b.store(emit_call(b, "fmuladd", x, weight, b.load(chain[r, v])), chain[r, v])

    whole = b.and_(depth, I64(-_UNROLL))
    with cgutils.for_range_slice(b, I64(0), whole, I64(_UNROLL)) as (first, _):
        emit_prefetch(b, b.gep(ahead, [b.mul(first, pace)]), level=2)
        for offset in range(_UNROLL):
            step(b.add(first, I64(offset)), sums[offset % chains])
    with cgutils.for_range_slice(b, whole, depth, I64(1)) as (k, _):
        step(k, sums[0])

    for chain in sums[1:]:
        for p in places:
            b.store(b.fadd(b.load(sums[0][p]), b.load(chain[p])), sums[0][p])
    with b.if_then(accumulate):
        for p in places:
            b.store(b.fadd(b.load(sums[0][p]), b.load(outs[p], align=4)), sums[0][p])
    for p in places:
        b.store(b.load(sums[0][p]), outs[p], align=4)


def _tile_function(module: Any, rows: int, vectors: int, strip: bool, kinds: list[Any]) -> Any:
    """A function of its own for each tile, so that nothing around it competes for registers."""
    name = f"fusedrnn_tile_{rows}x{vectors}x{LANES}{'_strip' * strip}"
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), kinds), name)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        b = ir.IRBuilder(function.append_basic_block())
        left, stride, *rest = function.args
        _emit_tile(b, rows, vectors, [left, *((I64(1), I64(ROWS)) if strip else (stride, I64(1))), *rest])
        b.ret_void()
    return function


def _tile(strip: bool, vectors: int) -> Any:
    @intrinsic
    def tile(
        _: Any,
        rows: Any,
        left: Any,
        left_stride: Any,
        panel: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        add: Any,
        ahead: Any,
        pace: Any,
    ) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            for count in [ROWS] if strip or vectors < VECTORS else range(1, ROWS + 1):
                with b.if_then(b.icmp_signed("==", args[0], I64(count))):
                    b.call(
                        _tile_function(b.module, count, vectors, strip, [x.type for x in args[1:]]), args[1:]
                    )

        size = types.int64
        return types.void(size, left, size, panel, size, out, size, types.boolean, ahead, size), emit

    return tile


# out[:rows, :PANEL] = left[:rows, :depth] @ panel[:depth], plus what was there if `add`.
# Meanwhile it fetches `ahead[k * pace]` for each k < depth, so that a later tile need not wait for memory.
multiply_tile = _tile(False, VECTORS)
# The same for exactly ROWS rows, with `left` a strip of [depth, ROWS] and its stride ignored.
multiply_strip = _tile(True, VECTORS)
# Both again, for exactly ROWS rows and the first half of a panel.
_half_tile, _half_strip = _tile(False, VECTORS // 2), _tile(True, VECTORS // 2)


@device_function
def multiply_edge(
    rows: int,
    left: Floats,
    stride: int,
    panel: Floats,
    depth: int,
    out: Floats,
    out_stride: int,
    add: bool,
    columns: int,
) -> None:
    """A tile of which only `rows` and `columns` may be written."""
    sums, half = stack_floats(_TILE_FLOATS), columns <= PANEL // 2
    if stride == STRIP and half:
        _half_strip(ROWS, left, stride, panel, depth, sums, PANEL, False, panel, 0)
    elif stride == STRIP:
        multiply_strip(ROWS, left, stride, panel, depth, sums, PANEL, False, panel, 0)
    elif rows == ROWS and half:
        _half_tile(ROWS, left, stride, panel, depth, sums, PANEL, False, panel, 0)
    else:
        multiply_tile(rows, left, stride, panel, depth, sums, PANEL, False, panel, 0)
    for row in range(rows):
        for j in range(0, columns, LANES):
            value = load(sums, row * PANEL + j, LANES)
            if add:
                value += load(out, row * out_stride + j, columns - j)
            store(out, row * out_stride + j, columns - j, value)
