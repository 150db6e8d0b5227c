"""Compiles the passes of a `Loop` to machine code, through llvmlite: one function for each stage.

    void stage(int64 *addresses, int64 t, int64 next_t, int64 half, int64 B, int64 first_row, int64 stop_row)

`addresses` has that of each buffer, and `half` is the half of the carries that this step reads.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.machine_code import Library, object_file, optimized
from fusedrnn.cpu.runtime.recurrence import row_stride
from fusedrnn.cpu.runtime.vectors import (
    I64,
    LANES,
    emit_address,
    emit_broadcast,
    emit_load,
    emit_prefetch,
    emit_store,
    emit_sum_lanes,
    vector_constant,
)
from fusedrnn.cpu.scan.primitives import EMITTERS
from fusedrnn.loop_types import Apply, Buffer, Load, Loop, Pass

_FLOATS = ir.FloatType().as_pointer()
STAGE_TYPE = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), *[I64] * 6])


class RowWork(NamedTuple):
    addresses: list[int]  # of each stage's function
    library: Library


def stride_of(buffer: Buffer) -> int:
    """The floats from one row of a buffer to the next."""
    return row_stride(buffer.width) if buffer.kind in ("scratch", "operand") else buffer.width


def compile_row_work(loop: Loop) -> RowWork:
    module, functions = ir.Module(), dict[Any, Any]()
    for index, stage in enumerate(loop.stages):
        function = ir.Function(module, STAGE_TYPE, f"stage{index}")
        b = ir.IRBuilder(function.append_basic_block())
        _, t, next_t, _, B, first_row, stop_row = function.args
        to_next_step = b.add(b.mul(b.sub(next_t, t), B), b.sub(b.add(first_row, I64(1)), stop_row))
        with cgutils.for_range_slice(b, first_row, stop_row, I64(1)) as (row, _):
            # In a step buffer, this thread's next row lies this many rows on.
            rows_ahead = b.select(b.icmp_signed("<", b.add(row, I64(1)), stop_row), I64(1), to_next_step)
            for each in stage.passes:
                relative, places = _relative(each, loop)
                buffers = (loop.buffers[buffer] for buffer, *_ in places)
                key = relative, tuple(buffer.width if buffer.kind == "step" else 0 for buffer in buffers)
                if key not in functions:
                    functions[key] = _emit_pass(module, f"pass{len(functions)}", *key)
                b.call(
                    functions[key], [*(_emit_pointer(b, loop, row, *place) for place in places), rows_ahead]
                )
        b.ret_void()

    library = Library(object_file(optimized(module)))
    return RowWork([library.address(f"stage{k}") for k in range(len(loop.stages))], library)


def _relative(work: Pass, loop: Loop) -> tuple[Pass, list[tuple[int, bool, int]]]:
    """The pass, addressing from pointers of its own; and each pointer's buffer, direction and column.

    Passes that differ only in where they work, as those of a cell's heads do, then share one function.
    """
    starts: dict[tuple[int, bool], int] = {}

    def moved(access: Any, written: bool) -> Any:
        first = starts.setdefault((access.buffer, written), access.start)
        return replace(
            access, buffer=list(starts).index((access.buffer, written)), start=access.start - first
        )

    values = tuple(moved(value, False) if isinstance(value, Load) else value for value in work.values)
    stores = tuple(moved(store, True) for store in work.stores)
    return Pass(work.width, values, stores), [(*key, start) for key, start in starts.items()]


def _emit_pointer(b: Any, loop: Loop, row: Any, buffer: int, written: bool, column: int) -> Any:
    (addresses, t, _, half, B, *_), kind = b.function.args, loop.buffers[buffer].kind
    if kind == "shared":
        row = I64(0)
    elif kind == "step":
        row = b.add(b.mul(t, B), row)
    elif kind == "carry":
        row = b.add(b.mul(b.xor(half, I64(int(written))), B), row)
    start = b.inttoptr(b.load(b.gep(addresses, [I64(buffer)])), _FLOATS)
    return b.gep(start, [b.add(b.mul(row, I64(stride_of(loop.buffers[buffer]))), I64(column))])


def _emit_pass(module: Any, name: str, work: Pass, step_widths: tuple[int, ...]) -> Any:
    """The function takes pointers, and how many rows ahead to prefetch in those that have `step_widths`.

    A row of a step buffer is too short for the processor to see a pattern in time, and comes from far away.
    """
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [*[_FLOATS] * len(step_widths), I64]), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    b = ir.IRBuilder(function.append_basic_block())

    # What is the same in all columns is computed once, before the loop over them.
    uniform: dict[int, Any] = {}
    for index, value in enumerate(work.values):
        if isinstance(value, Load):
            if value.broadcast:
                uniform[index] = emit_broadcast(
                    b, b.load(b.gep(function.args[value.buffer], [I64(value.start)]))
                )
        elif not isinstance(value, Apply):
            uniform[index] = vector_constant(value.value)
        elif all(operand in uniform for operand in value.operands):
            uniform[index] = EMITTERS[value.op](b, *(uniform[operand] for operand in value.operands))
    sums = {s: cgutils.alloca_once_value(b, vector_constant(0)) for s in work.stores if s.mode == "sum"}

    def columns(first: Any, count: int) -> None:
        def address(access: Any) -> Any:
            pointer, column = function.args[access.buffer], b.add(first, I64(access.start))
            if width := step_widths[access.buffer]:
                emit_prefetch(b, b.gep(pointer, [b.add(column, b.mul(function.args[-1], I64(width)))]))
            return emit_address(b, pointer, column)

        values = dict(uniform)
        for index, value in enumerate(work.values):
            if index not in values and isinstance(value, Load):
                values[index] = emit_load(b, address(value), I64(count))
            elif index not in values and isinstance(value, Apply):
                values[index] = EMITTERS[value.op](b, *(values[operand] for operand in value.operands))
        for store in work.stores:
            result = values[store.value]
            if store.mode == "sum":
                inside = ir.VectorType(ir.IntType(1), LANES)([lane < count for lane in range(LANES)])
                b.store(
                    b.fadd(b.load(sums[store]), b.select(inside, result, vector_constant(0))), sums[store]
                )
                continue
            if store.mode == "add":
                result = b.fadd(emit_load(b, address(store), I64(count)), result)
            emit_store(b, address(store), I64(count), result)

    whole = work.width - work.width % LANES
    if whole:
        with cgutils.for_range_slice(b, I64(0), I64(whole), I64(LANES)) as (first, _):
            columns(first, LANES)
    if whole < work.width:
        columns(I64(whole), work.width - whole)
    for store, lanes in sums.items():
        b.store(emit_sum_lanes(b, b.load(lanes)), b.gep(function.args[store.buffer], [I64(store.start)]))
    b.ret_void()
    return function
