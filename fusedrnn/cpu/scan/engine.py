"""The time loop of every compiled cell, forward and backward. It knows no cell, so Numba compiles it once.

    pack this thread's columns of each matrix;  barrier
    for t in time order:
        for each stage:
            the stage's row work, on this thread's own rows
            if it has products:  row barrier;  this thread's columns of each;  row barrier

A row barrier costs nothing where each thread owns whole rows for the products too. Row work is always
divided by rows, so a sum along a row needs no barrier.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.packing import Matrix
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at, given
from fusedrnn.cpu.runtime.recurrence import (
    WeightSlice,
    own_columns,
    pack_weights,
    partition,
    row_barrier,
    step_product,
    weight_slice,
)
from fusedrnn.cpu.runtime.threads import ThreadGroup, barrier
from fusedrnn.cpu.runtime.vectors import LANES, load, splat, store
from fusedrnn.cpu.scan.row_work import STAGE_TYPE

# The engine reads a table of int64. It has each stage's function and number of products, then the fields of
# each product, and then those of each carry that the engine itself fills and copies out. A field that names
# memory is an index into `addresses`, so one table serves many calls.
STAGE_FIELDS, PRODUCT_FIELDS, CARRY_FIELDS = 2, 11, 4
_MATRIX, _DEPTH, _WIDTH, _DEPTH_STRIDE, _WIDTH_STRIDE, _PACKED = range(6)
_OPERAND, _OPERAND_STRIDE, _RESULT, _RESULT_STRIDE, _RESULT_STEP_STRIDE = range(6, PRODUCT_FIELDS)
_CARRY, _INITIAL, _FINAL, _CARRY_WIDTH = range(CARRY_FIELDS)


class EngineArgs(NamedTuple):
    addresses: Longs  # it starts with those of the loop's buffers
    earlier_steps: int  # of earlier calls. An odd step reads the weights backwards, so as to find them cached
    table: Longs
    stages: int
    products: int
    carries: int
    T: int
    B: int
    reverse: int
    widest: int  # the columns of the widest product
    weights: int  # the elements of all the matrices
    paired: int  # whether the matrices are packed as bfloat16
    null: Longs  # None


@intrinsic
def _call_stage(
    _: Any, function: Any, addresses: Any, t: Any, next_t: Any, half: Any, B: Any, first: Any, stop: Any
) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.call(b.inttoptr(args[0], STAGE_TYPE.as_pointer()), args[1:])

    return types.void(types.int64, addresses, *[types.int64] * 6), emit


@intrinsic
def _floats_at(_: Any, address: Any) -> Any:
    pointer = ir.FloatType().as_pointer()
    return types.CPointer(types.float32)(types.int64), lambda c, b, s, args: b.inttoptr(args[0], pointer)


@device_function
def _matrix(args: EngineArgs, product: Longs) -> Matrix:
    data, depth, width = _floats_at(args.addresses[product[_MATRIX]]), product[_DEPTH], product[_WIDTH]
    return Matrix(
        data, depth, width, 1, product[_DEPTH_STRIDE], product[_WIDTH_STRIDE], args.null, args.paired
    )


@device_function
def _copy_rows(source: Floats, target: Floats, rows: tuple[int, int], width: int) -> None:
    """A null `source` stands for zeros."""
    stop = rows[1] * width
    for j in range(rows[0] * width, stop, LANES):
        store(target, j, stop - j, load(source, j, stop - j) if given(source) else splat(0))


@Kernel
def engine(group: ThreadGroup, args: EngineArgs) -> None:
    table, addresses, T, B = args.table, args.addresses, args.T, args.B
    first_product = at(table, args.stages * STAGE_FIELDS)
    first_carry = at(first_product, args.products * PRODUCT_FIELDS)
    own = partition(group, B, args.widest, args.weights)
    product_rows, count = (own.row_start, own.row_stop), own.row_stop - own.row_start
    first_row = own.row_start + count * own.slice_index // own.num_slices
    stop_row = own.row_start + count * (own.slice_index + 1) // own.num_slices
    for index in range(args.carries):
        carry = at(first_carry, index * CARRY_FIELDS)
        initial, target = _floats_at(addresses[carry[_INITIAL]]), _floats_at(addresses[carry[_CARRY]])
        _copy_rows(initial, target, (first_row, stop_row), carry[_CARRY_WIDTH])
    for index in range(args.products):
        product = at(first_product, index * PRODUCT_FIELDS)
        packed = _floats_at(addresses[product[_PACKED]])
        pack_weights(group, own, _matrix(args, product), own_columns(own, product[_WIDTH]), packed)
    barrier(group)

    for step in range(T):
        t, product = T - 1 - step if args.reverse else step, first_product
        for stage in range(args.stages):
            function, count = table[stage * STAGE_FIELDS], table[stage * STAGE_FIELDS + 1]
            _call_stage(
                function, addresses, t, t - 1 if args.reverse else t + 1, step % 2, B, first_row, stop_row
            )
            if count == 0:
                continue
            row_barrier(group, own)
            for _ in range(count):
                matrix, columns = _matrix(args, product), own_columns(own, product[_WIDTH])
                padded = weight_slice(own, matrix, columns, _floats_at(addresses[product[_PACKED]]))
                # A result's rows have no padding, so the product must stop at its last column.
                exact = WeightSlice(matrix, padded.packed, padded.start, columns[1])
                operand = _floats_at(addresses[product[_OPERAND]])
                result = at(_floats_at(addresses[product[_RESULT]]), t * product[_RESULT_STEP_STRIDE])
                step_product(
                    operand,
                    product[_OPERAND_STRIDE],
                    product_rows,
                    exact,
                    result,
                    product[_RESULT_STRIDE],
                    args.earlier_steps + step,
                )
                product = at(product, PRODUCT_FIELDS)
            row_barrier(group, own)

    for index in range(args.carries):
        carry = at(first_carry, index * CARRY_FIELDS)
        last = at(_floats_at(addresses[carry[_CARRY]]), T % 2 * B * carry[_CARRY_WIDTH])
        _copy_rows(last, _floats_at(addresses[carry[_FINAL]]), (first_row, stop_row), carry[_CARRY_WIDTH])
