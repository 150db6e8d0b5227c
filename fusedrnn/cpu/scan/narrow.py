"""Runs a `Loop` whose rows are too narrow to fill a vector, such as a filter's, with vectors across rows.

A *block* is LANES rows, or one of those that are left. It takes a few steps at a time, with its carries in
local variables, which LLVM turns into registers. There a column's rows are adjacent.
"""

from __future__ import annotations

import array
from dataclasses import replace
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.machine_code import Library, object_file, optimized
from fusedrnn.cpu.runtime.pointers import Longs
from fusedrnn.cpu.runtime.threads import ThreadGroup, own_range
from fusedrnn.cpu.runtime.vectors import I64, LANES
from fusedrnn.cpu.scan.engine import call_stage
from fusedrnn.cpu.scan.launch import addresses_of
from fusedrnn.cpu.scan.passes import Access, Nest
from fusedrnn.cpu.scan.row_work import STAGE_TYPE
from fusedrnn.records.loops import PRIVATE, Carry, Direction, Load, Loop, Pass, Store
from fusedrnn.records.scan import MASKED_BY

# The blocks take turns of so few steps that the processor overlaps two blocks' work, and reads memory nearly
# in order. The fewer they are, the longer a turn may be.
_STEPS_IN_A_ROUND, _SHORTEST_TURN = 16, 4
_TOKENS_PER_THREAD = 1 << 17  # that repay one more thread

_code: dict[tuple[str, int, int | None], Library] = {}  # by the loop's digest, a block's rows, and `masks`


@Kernel
def narrow(group: ThreadGroup, code: int, table: Longs, time: Longs, first: int, count: int, B: int) -> None:
    start, stop = own_range(group, count)
    call_stage(code, table, time, first + start, first + stop, B)


def run_narrow(loop: Loop, direction: Direction, steps: int, rows: int, masks: int | None) -> None:
    """For the buffer `masks` this takes the flags, uint8 [T, B]. As floats they would outweigh the rest."""
    table = array.array("q")
    for index, x in enumerate(direction.tensors):
        if isinstance(x, Carry):
            x = x.final.zero_() if x.initial is None else x.final.copy_(x.initial)
        table.append(x.data_ptr() if index == masks else addresses_of(x)[0])  # type: ignore[union-attr]
    for size, first, count in ((LANES, 0, rows // LANES), (1, rows - rows % LANES, rows % LANES)):
        if threads := min(count, 1 + steps * count * size // _TOKENS_PER_THREAD):
            key, turn = (loop.digest, size, masks), max(_STEPS_IN_A_ROUND // count, _SHORTEST_TURN)
            order = (steps - 1, -1) if direction.reverse else (0, 1)
            time = array.array("q", (steps, turn, *order))
            code = _code.get(key) or _code.setdefault(key, _compile(loop, size, masks))
            pointers = code.address("blocks"), table.buffer_info()[0], time.buffer_info()[0]
            narrow.start([*pointers, first, count, rows], threads)


def _compile(loop: Loop, rows: int, masks: int | None) -> Library:
    """`blocks(table, time, first, stop, B)`. `time` has T, the steps of a turn, the first t, and 1 or -1."""
    b = ir.IRBuilder(ir.Function(ir.Module(), STAGE_TYPE, "blocks").append_basic_block())
    table, time, first, stop, B = b.function.args
    steps, turn, origin, direction = (b.load(b.gep(time, [I64(k)])) for k in range(4))
    buffers, number = dict(enumerate(loop.buffers)), ir.FloatType()
    starts = {k: b.inttoptr(b.load(b.gep(table, [I64(k)])), number.as_pointer()) for k in buffers}
    widths = {k: 0 if x.kind == "shared" else x.width for k, x in buffers.items()}  # from row to row
    # A step reads the variables in `read`. It writes scratch there too, but its new carries to `carries`.
    local = [k for k, x in buffers.items() if x.kind in PRIVATE or k == masks]
    read = {k: b.alloca(number, rows * widths[k]) for k in local}
    carries = {k: b.alloca(number, rows * widths[k]) for k in local if buffers[k].kind == "carry"}

    def run(work: Pass, loaded: dict[int, Any], stored: dict[int, Any]) -> None:
        """Emit a pass, a column at a time. `loaded` and `stored` have variables that stand in for buffers."""

        def variable(access: Access) -> Any:
            return (loaded if isinstance(access, Load) else stored).get(access.buffer)

        def pointer(access: Access) -> Any:
            place = token if buffers[access.buffer].kind == "step" else row
            offset = b.mul(place, I64(widths[access.buffer]))
            return variable(access) or b.gep(starts[access.buffer], [offset])

        def across_rows(column: int, access: Access) -> Access:
            start = access.start + column * access.strides[0]
            start, stride = (start * rows, 1) if variable(access) else (start, widths[access.buffer])
            if isinstance(access, Store) and access.mode == "sum":
                access = replace(access, mode="add" if column else "set")
            if rows == 1:  # any stride will do, and these give scalar code where 1 would give a masked vector
                stride = 0 if isinstance(access, Load) else 2
            return replace(access, start=start, strides=(stride,))

        for column in range(work.width):
            Nest(b, replace(work.with_accesses(partial(across_rows, column)), shape=(rows,)), pointer).emit()

    copies = [Pass((widths[k],), (Load(k, 0, (1,)),), (Store(0, k, 0, "set", (1,)),)) for k in carries]
    with (
        cgutils.for_range_slice(b, I64(0), steps, turn) as (taken, _),
        cgutils.for_range(b, stop, first) as block,
    ):
        row, end = b.mul(block.index, I64(rows)), b.add(taken, turn)
        for work in copies:
            run(work, {}, read)
        with cgutils.for_range(b, b.select(b.icmp_signed("<", end, steps), end, steps), taken) as step:
            token = b.add(b.mul(b.add(origin, b.mul(step.index, direction)), B), row)
            if masks is not None:
                _emit_masks(b, b.add(b.ptrtoint(starts[masks], I64), token), read[masks], rows)
            for work in loop.passes:
                run(work, read, read | carries)
            for work in copies:
                run(work, carries, read)
        for work in copies:
            run(work, read, {})
    b.ret_void()
    return Library(object_file(optimized(b.module)))


def _emit_masks(b: Any, address: Any, masks: Any, rows: int) -> None:
    """Set a block's masks from its flags at this address."""
    flags, floats = ir.VectorType(ir.IntType(8), rows), ir.VectorType(ir.FloatType(), rows)
    given = b.load(b.inttoptr(address, flags.as_pointer()), align=1)
    for column, bits in enumerate(MASKED_BY):
        mask = b.uitofp(b.icmp_signed("==", b.and_(given, flags([bits] * rows)), flags(None)), floats)
        b.store(mask, b.bitcast(b.gep(masks, [I64(column * rows)]), floats.as_pointer()), align=4)
