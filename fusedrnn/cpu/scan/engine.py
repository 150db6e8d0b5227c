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

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.packing import Matrix
from fusedrnn.cpu.runtime.pointers import Longs, at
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
from fusedrnn.cpu.scan.row_work import STAGE_TYPE

# The engine reads one table of int64. It has each stage's function and number of products, then these
# fields for each product, and then each buffer's address.
STAGE_FIELDS, PRODUCT_FIELDS = 2, 11
_MATRIX, _DEPTH, _WIDTH, _DEPTH_STRIDE, _WIDTH_STRIDE, _PACKED = range(6)
_OPERAND, _OPERAND_STRIDE, _RESULT, _RESULT_STRIDE, _RESULT_STEP_STRIDE = range(6, PRODUCT_FIELDS)


@intrinsic
def _call_stage(
    _: Any, function: Any, addresses: Any, t: Any, half: Any, B: Any, first: Any, stop: Any
) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.call(b.inttoptr(args[0], STAGE_TYPE.as_pointer()), args[1:])

    return types.void(types.int64, addresses, *[types.int64] * 5), emit


@intrinsic
def _floats_at(_: Any, address: Any) -> Any:
    pointer = ir.FloatType().as_pointer()
    return types.CPointer(types.float32)(types.int64), lambda c, b, s, args: b.inttoptr(args[0], pointer)


@device_function
def _matrix(product: Longs, null: Longs) -> Matrix:
    data, depth, width = _floats_at(product[_MATRIX]), product[_DEPTH], product[_WIDTH]
    return Matrix(data, depth, width, 1, product[_DEPTH_STRIDE], product[_WIDTH_STRIDE], null)


@Kernel
def engine(
    group: ThreadGroup,
    table: Longs,
    stages: int,
    products: int,
    T: int,
    B: int,
    reverse: int,
    widest: int,  # the columns of the widest product
    weights: int,  # the elements of all the matrices
    null: Longs,  # None
) -> None:
    first_product = at(table, stages * STAGE_FIELDS)
    addresses = at(first_product, products * PRODUCT_FIELDS)
    own = partition(group, B, widest, weights)
    rows = own.row_stop - own.row_start
    first_row = own.row_start + rows * own.slice_index // own.num_slices
    stop_row = own.row_start + rows * (own.slice_index + 1) // own.num_slices
    for index in range(products):
        product = at(first_product, index * PRODUCT_FIELDS)
        columns = own_columns(own, product[_WIDTH])
        pack_weights(group, own, _matrix(product, null), columns, _floats_at(product[_PACKED]))
    barrier(group)

    for step in range(T):
        t, product = T - 1 - step if reverse else step, first_product
        for stage in range(stages):
            function, count = table[stage * STAGE_FIELDS], table[stage * STAGE_FIELDS + 1]
            _call_stage(function, addresses, t, step % 2, B, first_row, stop_row)
            if count == 0:
                continue
            row_barrier(group, own)
            for _ in range(count):
                matrix, columns = _matrix(product, null), own_columns(own, product[_WIDTH])
                padded = weight_slice(own, matrix, columns, _floats_at(product[_PACKED]))
                # A result's rows have no padding, so the product must stop at its last column.
                exact = WeightSlice(matrix, padded.packed, padded.start, columns[1])
                operand = _floats_at(product[_OPERAND])
                result = at(_floats_at(product[_RESULT]), t * product[_RESULT_STEP_STRIDE])
                own_rows = own.row_start, own.row_stop
                step_product(
                    operand, product[_OPERAND_STRIDE], own_rows, exact, result, product[_RESULT_STRIDE], step
                )
                product = at(product, PRODUCT_FIELDS)
            row_barrier(group, own)
