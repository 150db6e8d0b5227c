"""Compiles the passes of a `Loop` to machine code, through llvmlite: one function for each stage.

    void stage(int64 *addresses, int64 *visits, int64 count, int64 half, int64 rows)

`addresses` has that of each buffer. `visits` has the VISIT_FIELDS of each of the `count` rows that this
thread works on in this step. The step reads this `half` of the carries, each of which has `rows` rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.machine_code import Library, object_file, optimized
from fusedrnn.cpu.runtime.recurrence import row_stride
from fusedrnn.cpu.runtime.vectors import I64, emit_prefetch
from fusedrnn.cpu.scan.passes import Access, Nest
from fusedrnn.records.loops import Buffer, Loop, Pass, Store

_FLOATS = ir.FloatType().as_pointer()
STAGE_TYPE = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64.as_pointer(), *[I64] * 3])

# Where a row is in each kind of buffer. With windows side by side, the loop has more rows than the batch.
VISIT_FIELDS = 5
ROW = 0  # in a carry, in scratch memory, and in a sum over the steps
SEQUENCE = 1  # in the batch
TOKEN = 2  # in a step buffer: t * B plus the row of the batch
SLOT = 3  # in a product's operand and its result, which hold only the rows that have not ended
TO_NEXT_TOKEN = 4  # how far on the token lies that this thread will take next


class RowWork(NamedTuple):
    addresses: list[int]  # of each stage's function
    library: Library


def stride_of(buffer: Buffer) -> int:
    """The floats from one row of a buffer to the next, unless it is a part of a wider tensor."""
    return row_stride(buffer.width) if buffer.kind in ("scratch", "operand") else buffer.width


def compile_row_work(loop: Loop, strides: Sequence[int]) -> RowWork:
    module, functions, fields = ir.Module(), dict[Any, Any](), _row_fields(loop)
    for index, stage in enumerate(loop.stages):
        function = ir.Function(module, STAGE_TYPE, f"stage{index}")
        b = ir.IRBuilder(function.append_basic_block())
        _, visits, count, _, _ = function.args
        with cgutils.for_range(b, count) as visit:
            first = b.gep(visits, [b.mul(visit.index, I64(VISIT_FIELDS))])
            values = [b.load(b.gep(first, [I64(field)])) for field in range(VISIT_FIELDS)]
            for each in stage.passes:
                relative, places = _relative(each, loop)
                key = relative, tuple(strides[k] if fields[k] == TOKEN else 0 for k, *_ in places)
                if key not in functions:
                    functions[key] = _emit_pass(module, f"pass{len(functions)}", *key)
                pointers = (_emit_pointer(b, loop, strides, values[fields[x[0]]], *x) for x in places)
                b.call(functions[key], [*pointers, values[TO_NEXT_TOKEN]])
        b.ret_void()

    library = Library(object_file(optimized(module)))
    return RowWork([library.address(f"stage{k}") for k in range(len(loop.stages))], library)


def _row_fields(loop: Loop) -> list[int]:
    """For each buffer, the field of a visit that gives its row."""
    fields = [{"step": TOKEN, "sequence": SEQUENCE, "operand": SLOT}.get(x.kind, ROW) for x in loop.buffers]
    for stage in loop.stages:
        for product in stage.products:
            fields[product.result] = SLOT
        for store in (store for work in stage.passes for store in work.stores):
            if fields[store.buffer] == SEQUENCE:
                fields[store.buffer] = ROW
    return fields


def _relative(work: Pass, loop: Loop) -> tuple[Pass, list[tuple[int, bool, int]]]:
    """The pass, addressing from pointers of its own; and each pointer's buffer, direction and column.

    Passes that differ only in where they work, as those of a cell's heads do, then share one function.
    """
    starts: dict[tuple[int, bool], int] = {}

    def moved(access: Access) -> Access:
        written = isinstance(access, Store)
        first = starts.setdefault((access.buffer, written), access.start)
        pointer = list(starts).index((access.buffer, written))
        return replace(access, buffer=pointer, start=access.start - first)

    return work.with_accesses(moved), [(*key, start) for key, start in starts.items()]


def _emit_pointer(
    b: Any, loop: Loop, strides: Sequence[int], row: Any, buffer: int, written: bool, column: int
) -> Any:
    (addresses, _, _, half, rows), kind = b.function.args, loop.buffers[buffer].kind
    if kind == "shared":
        row = I64(0)
    elif kind == "carry":
        row = b.add(b.mul(b.xor(half, I64(int(written))), rows), row)
    start = b.inttoptr(b.load(b.gep(addresses, [I64(buffer)])), _FLOATS)
    return b.gep(start, [b.add(b.mul(row, I64(strides[buffer])), I64(column))])


def _emit_pass(module: Any, name: str, work: Pass, step_widths: tuple[int, ...]) -> Any:
    """The function takes pointers, and how many rows ahead to prefetch in those that have `step_widths`.

    A row of a step buffer is too short for the processor to see a pattern in time, and comes from far away.
    """
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [*[_FLOATS] * len(step_widths), I64]), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    b = ir.IRBuilder(function.append_basic_block())

    def prefetch(access: Access, column: Any) -> None:
        if width := step_widths[access.buffer]:
            ahead = b.add(column, b.mul(function.args[-1], I64(width)))
            emit_prefetch(b, b.gep(function.args[access.buffer], [ahead]))

    Nest(b, work, lambda access: function.args[access.buffer], prefetch).emit()
    b.ret_void()
    return function
