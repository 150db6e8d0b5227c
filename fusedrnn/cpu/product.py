"""The register tile under every CPU matrix product, and the packing of its right-hand matrix."""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedrnn.cpu.team import Floats, at, device_function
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
    prefetch,
    store,
    transpose_block,
)

VECTORS, ROWS = TILE.vectors, TILE.rows
PANEL = LANES * VECTORS  # columns in a tile
DEPTH = 256  # rows of a panel that stay in the first-level cache while tiles pass over them
AHEAD = 8  # rows by which packing fetches ahead, at a stride that the hardware would not follow
_SUMS_IN_FLIGHT = 8  # two multiply-add units, each with a latency of four cycles
_UNROLL = 4


class Matrix(NamedTuple):
    """A right-hand matrix of `depth` rows and `groups * width` columns.

    Packed, it is panels of [depth, PANEL]. The groups (an LSTM's gates) take turns, one vector of
    columns each, and the last vector of each is padded with zeros.
    """

    data: Floats
    depth: int
    width: int
    groups: int
    depth_stride: int
    width_stride: int


def _emit_tile(b: Any, rows: int, vectors: int, args: Any) -> None:
    left, row_stride, depth_stride, panel, depth, out, out_stride, accumulate = args
    places = [(r, v) for r in range(rows) for v in range(vectors)]
    # Too few rows would wait on their own sums, so they keep several, for alternate k.
    chains = min(_UNROLL, -(-_SUMS_IN_FLIGHT // len(places)))
    sums = [{p: cgutils.alloca_once_value(b, VECTOR(None)) for p in places} for _ in range(chains)]
    lefts = [b.gep(left, [b.mul(I64(r), row_stride)]) for r in range(rows)]
    outs = {(r, v): emit_address(b, out, b.add(b.mul(I64(r), out_stride), I64(v * LANES))) for r, v in places}
    for (_, v), address in outs.items():
        if v * LANES % 16 == 0:  # once for each cache line
            emit_prefetch(b, b.bitcast(address, out.type))

    def step(k: Any, chain: dict[tuple[int, int], Any]) -> None:
        row = b.gep(panel, [b.mul(k, I64(PANEL))])
        weights = [b.load(emit_address(b, row, I64(v * LANES)), align=4) for v in range(vectors)]
        for r in range(rows):
            x = emit_broadcast(b, b.load(b.gep(lefts[r], [b.mul(k, depth_stride)])))
            for v, weight in enumerate(weights):
                b.store(emit_call(b, "fmuladd", x, weight, b.load(chain[r, v])), chain[r, v])

    whole = b.and_(depth, I64(-_UNROLL))
    with cgutils.for_range_slice(b, I64(0), whole, I64(_UNROLL)) as (k, _):
        for ahead in range(_UNROLL):
            step(b.add(k, I64(ahead)), sums[ahead % chains])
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


def _tile_function(module: Any, rows: int, vectors: int, packed: bool, kinds: list[Any]) -> Any:
    """A function of its own for each tile, so that nothing around it competes for registers."""
    name = f"fusedrnn_tile_{rows}x{vectors}x{LANES}{'_packed' * packed}"
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), kinds), name)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        b = ir.IRBuilder(function.append_basic_block())
        left, stride, *rest = function.args
        _emit_tile(
            b, rows, vectors, [left, I64(1), I64(ROWS), *rest] if packed else [left, stride, I64(1), *rest]
        )
        b.ret_void()
    return function


def _tile(packed: bool, vectors: int = VECTORS) -> Any:
    @intrinsic
    def tile(
        _: Any, rows: Any, left: Any, stride: Any, panel: Any, depth: Any, out: Any, out_stride: Any, add: Any
    ) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            for count in [ROWS] if packed or vectors < VECTORS else range(1, ROWS + 1):
                with b.if_then(b.icmp_signed("==", args[0], I64(count))):
                    b.call(
                        _tile_function(b.module, count, vectors, packed, [arg.type for arg in args[1:]]),
                        args[1:],
                    )

        size = types.int64
        return types.void(size, left, size, panel, size, out, size, types.boolean), emit

    return tile


# out[:rows, :PANEL] = left[:rows, :depth] @ panel[:depth], plus what was there if `add`.
multiply_tile = _tile(packed=False)
# The same for exactly ROWS rows, with `left` laid out as [depth, ROWS] and its stride ignored.
multiply_packed_tile = _tile(packed=True)
# Both again, for exactly ROWS rows and the first half of a panel.
multiply_half_tile, multiply_packed_half_tile = _tile(False, VECTORS // 2), _tile(True, VECTORS // 2)


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Any:
    """Scratch that lasts until the calling function returns. `count` is a constant."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        pointer = cgutils.alloca_once(b, ir.ArrayType(ir.FloatType(), count.literal_value))
        pointer.align = 64
        return b.bitcast(pointer, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(count), emit


@device_function
def pack_panel(matrix: Matrix, panel: int, first: int, depth: int, target: Floats) -> None:
    """Write `depth` rows of one panel, from row `first` on. One of the strides is 1."""
    for v in range(VECTORS):
        vector, group = divmod(panel * VECTORS + v, matrix.groups)
        columns = min(LANES, matrix.width - vector * LANES)
        column = group * matrix.width + vector * LANES
        source = at(matrix.data, first * matrix.depth_stride + column * matrix.width_stride)
        strip = at(target, v * LANES)
        if matrix.width_stride == 1:
            for k in range(depth):
                prefetch(source, (k + 2 * AHEAD) * matrix.depth_stride + LANES - 1)
                store(strip, k * PANEL, LANES, load(source, k * matrix.depth_stride, columns))
            continue
        whole = depth - depth % LANES if columns == LANES else 0
        for k in range(0, whole, LANES):
            transpose_block(at(source, k), matrix.width_stride, at(strip, k * PANEL), PANEL)
        for k in range(whole, depth):
            for lane in range(LANES):
                strip[k * PANEL + lane] = source[lane * matrix.width_stride + k] if lane < columns else 0
