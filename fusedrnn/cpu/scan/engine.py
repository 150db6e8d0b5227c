"""The time loop of every recurrence, forward and backward. It knows no cell, so Numba compiles it once.

    pack this thread's columns of each matrix;  barrier
    for t in time order:
        list the rows that have not ended
        for each stage:
            the stage's row work, on this thread's own rows
            if it has products:  row barrier;  this thread's columns of each;  row barrier

A row barrier costs nothing where each thread owns whole rows for the products too. Row work is always
divided by rows, so a sum along a row needs no barrier.

Windows of time that no gradient crosses run side by side: row b of window w is the loop's row w * B + b.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import boolean, types
from numba.extending import intrinsic

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.packing import Matrix
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at, floats_at, given, longs_at
from fusedrnn.cpu.runtime.recurrence import (
    Partition,
    own_columns,
    pack_weights,
    partition,
    row_barrier,
    step_product,
    weight_slice,
)
from fusedrnn.cpu.runtime.threads import ThreadGroup, barrier
from fusedrnn.cpu.runtime.vectors import LANES, load, splat, store
from fusedrnn.cpu.scan.row_work import ROW, SEQUENCE, SLOT, STAGE_TYPE, TO_NEXT_TOKEN, TOKEN, VISIT_FIELDS

# The engine reads a table of int64. It has each stage's function and number of products, and then the fields
# of each product, of each carry, and of each step buffer that the loop writes. A field that names memory is
# an index into `addresses`, so one table serves many calls.
STAGE_FIELDS, PRODUCT_FIELDS, CARRY_FIELDS, WRITTEN_FIELDS = 2, 10, 4, 3
_MATRIX, _DEPTH, _WIDTH, _DEPTH_STRIDE, _WIDTH_STRIDE, _PACKED = range(6)
_OPERAND, _OPERAND_STRIDE, _RESULT, _RESULT_STRIDE = range(6, PRODUCT_FIELDS)
_CARRY, _INITIAL, _FINAL, _CARRY_WIDTH = range(CARRY_FIELDS)
_WRITTEN, _WRITTEN_WIDTH, _WRITTEN_STRIDE = range(WRITTEN_FIELDS)
# Calls that keep their packed weights note how many threads packed them, and how many steps they have taken.
NOTES = 2
_PACKED_BY, _STEPS_TAKEN = range(NOTES)


class EngineArgs(NamedTuple):
    addresses: Longs  # it starts with those of the loop's buffers
    reverse: int
    earlier_steps: int  # of earlier calls. An odd step reads the weights backwards, so as to find them cached
    table: Longs
    stages: int
    products: int
    carries: int
    written: int
    masks: int  # the index of their address, which may be null. A row has ended where its first mask is 0
    masks_stride: int
    visits: int  # the index of the address of [threads, visits_stride]: a thread's addresses and its visits
    visits_stride: int
    address_count: int
    own: int  # the index of the address at which the buffers in scratch memory start
    own_bytes: int  # from one range's copy of those buffers to the next one's, or 0 if they share one
    T: int
    B: int
    origin: int  # the time at which the first window starts, which may be before 0
    length: int  # of each window
    windows: int
    widest: int  # the columns of the widest product
    weights: int  # the elements of all the matrices
    paired: int  # whether the matrices are packed as bfloat16
    notes: Longs  # [NOTES]  zeros at first; or null, if the weights may have changed since the last call


@intrinsic
def call_stage(_: Any, function: Any, addresses: Any, visits: Any, count: Any, half: Any, rows: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.call(b.inttoptr(args[0], STAGE_TYPE.as_pointer()), args[1:])

    return types.void(types.int64, addresses, visits, *[types.int64] * 3), emit


@device_function
def _matrix(args: EngineArgs, product: Longs) -> Matrix:
    data, depth, width = floats_at(args.addresses[product[_MATRIX]]), product[_DEPTH], product[_WIDTH]
    depth_stride, width_stride = product[_DEPTH_STRIDE], product[_WIDTH_STRIDE]
    return Matrix(data, depth, width, depth_stride, width_stride, longs_at(0), args.paired)


@device_function
def _copy(source: Floats, offset: int, target: Floats, width: int) -> None:
    """A null `source` stands for zeros."""
    for j in range(0, width, LANES):
        store(target, j, width - j, load(source, offset + j, width - j) if given(source) else splat(0))


@device_function
def _nth_row(args: EngineArgs, own: Partition, index: int) -> int:
    """Where rows may end, the ranges take them in turn, which evens out a batch that is sorted by length."""
    if args.addresses[args.masks]:
        return own.range_index + index * own.num_ranges
    return own.row_start + index


@device_function
def _end_window(args: EngineArgs, b: int, latest: bool) -> int:
    """The window that has row b's earliest or latest step."""
    masks = floats_at(args.addresses[args.masks])
    for index in range(args.T if args.windows > 1 else 0):
        t = args.T - 1 - index if latest else index
        if masks[(t * args.B + b) * args.masks_stride] != 0:
            return (t - args.origin) // args.length
    return 0


@device_function
def _exchange_carries(args: EngineArgs, own: Partition, carries: Longs, at_start: bool) -> None:
    """Fill the carries of this thread's rows before the first step, or copy them out after the last."""
    for index in range(own.slice_index, own.row_stop - own.row_start, own.num_slices):
        row = _nth_row(args, own, index)
        b = row % args.B
        is_end = row // args.B == _end_window(args, b, at_start == (args.reverse != 0))
        for number in range(args.carries):
            carry = at(carries, number * CARRY_FIELDS)
            width, halves = carry[_CARRY_WIDTH], floats_at(args.addresses[carry[_CARRY]])
            if at_start:
                initial = floats_at(args.addresses[carry[_INITIAL]] if is_end else 0)
                _copy(initial, b * width, at(halves, row * width), width)
            elif is_end:
                last = args.length % 2 * args.windows * args.B + row
                _copy(halves, last * width, at(floats_at(args.addresses[carry[_FINAL]]), b * width), width)


@device_function
def _list_visits(
    args: EngineArgs, own: Partition, carries: Longs, step: int, visits: Longs
) -> tuple[int, int]:
    """List this thread's rows for a step. Returns their number, and that of all its range's rows that go on.

    A row that has ended passes its carries on, and gets zeros in the step buffers.
    """
    masks, rows = floats_at(args.addresses[args.masks]), args.windows * args.B
    first_time, count, live = args.origin + (args.length - 1 - step if args.reverse else step), 0, 0
    turn = 0  # the slice that works on this row
    for index in range(own.row_stop - own.row_start):
        row, is_own = _nth_row(args, own, index), turn == own.slice_index
        turn = turn + 1 if turn + 1 < own.num_slices else 0
        window = row // args.B if args.windows > 1 else 0
        t, b = first_time + window * args.length, row - window * args.B
        token, exists = t * args.B + b, 0 <= t < args.T
        if exists and (not given(masks) or masks[token * args.masks_stride] != 0):
            if is_own:
                visit = at(visits, count * VISIT_FIELDS)
                visit[ROW], visit[SEQUENCE], visit[TOKEN], visit[SLOT] = row, b, token, own.row_start + live
                count += 1
            live += 1
        elif is_own:
            for number in range(args.carries):
                carry = at(carries, number * CARRY_FIELDS)
                width, halves = carry[_CARRY_WIDTH], floats_at(args.addresses[carry[_CARRY]])
                read, written = step % 2 * rows + row, (1 - step % 2) * rows + row
                _copy(halves, read * width, at(halves, written * width), width)
            for number in range(args.written if exists else 0):
                buffer = at(carries, args.carries * CARRY_FIELDS + number * WRITTEN_FIELDS)
                target = at(floats_at(args.addresses[buffer[_WRITTEN]]), token * buffer[_WRITTEN_STRIDE])
                _copy(floats_at(0), 0, target, buffer[_WRITTEN_WIDTH])
    following = visits[TOKEN] + (-args.B if args.reverse else args.B)
    for index in range(count - 1, -1, -1):
        visit = at(visits, index * VISIT_FIELDS)
        visit[TO_NEXT_TOKEN], following = following - visit[TOKEN], visit[TOKEN]
    return count, live


@Kernel
def engine(group: ThreadGroup, shared: EngineArgs) -> None:
    table, rows = shared.table, shared.windows * shared.B
    own = partition(group, rows, shared.widest, shared.weights)
    addresses = at(longs_at(shared.addresses[shared.visits]), group.rank * shared.visits_stride)
    for index in range(shared.address_count):
        address = shared.addresses[index]
        is_copied = 0 <= address - shared.addresses[shared.own] < shared.own_bytes
        addresses[index] = address + is_copied * own.range_index * shared.own_bytes
    args, visits = EngineArgs(addresses, *shared[1:]), at(addresses, shared.address_count)
    first_product = at(table, args.stages * STAGE_FIELDS)
    carries = at(first_product, args.products * PRODUCT_FIELDS)
    _exchange_carries(args, own, carries, boolean(1))  # Numba would compile it anew for each literal
    keeps = given(args.notes)
    earlier_steps = args.notes[_STEPS_TAKEN] if keeps else args.earlier_steps
    for index in range(0 if keeps and args.notes[_PACKED_BY] == group.size else args.products):
        product = at(first_product, index * PRODUCT_FIELDS)
        packed = floats_at(addresses[product[_PACKED]])
        pack_weights(own, _matrix(args, product), own_columns(own, product[_WIDTH]), packed)
    barrier(group)
    if keeps and group.rank == 0:
        args.notes[_PACKED_BY], args.notes[_STEPS_TAKEN] = group.size, earlier_steps + args.length

    for step in range(args.length):
        count, live = _list_visits(args, own, carries, step, visits)
        slots, stage_products = (own.row_start, own.row_start + live), first_product
        for stage in range(args.stages):
            call_stage(table[stage * STAGE_FIELDS], addresses, visits, count, step % 2, rows)
            products = table[stage * STAGE_FIELDS + 1]
            if products == 0:
                continue
            row_barrier(group, own)
            for index in range(products):
                turn = products - 1 - index if (earlier_steps + step) & 1 else index
                product = at(stage_products, turn * PRODUCT_FIELDS)
                columns, packed = own_columns(own, product[_WIDTH]), floats_at(addresses[product[_PACKED]])
                step_product(
                    floats_at(addresses[product[_OPERAND]]),
                    product[_OPERAND_STRIDE],
                    slots,
                    weight_slice(own, _matrix(args, product), columns, packed),
                    floats_at(addresses[product[_RESULT]]),
                    product[_RESULT_STRIDE],
                    earlier_steps + step,
                )
            stage_products = at(stage_products, products * PRODUCT_FIELDS)
            row_barrier(group, own)
    _exchange_carries(args, own, carries, boolean(0))
