"""Runs a compiled cell's `Loop` on the engine."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.memory import floats
from fusedrnn.cpu.runtime.recurrence import packed_size, whole_lines
from fusedrnn.cpu.scan.engine import engine
from fusedrnn.cpu.scan.row_work import RowWork, compile_row_work, stride_of
from fusedrnn.loop_types import Loop, Product

_WORK_PER_THREAD = 50_000  # multiply-adds in a step that repay one more thread
_WORK_PER_VALUE = 2  # what a column of a pass's value costs, in a product's multiply-adds
_UNPACKED_STEPS = 2  # with no more steps than this, packing all the weights first costs more than it saves
_FLOAT_BYTES = 4


class _Compiled(NamedTuple):
    code: RowWork
    stages: list[int]  # the first part of the engine's table
    products: list[Product]
    strides: list[int]  # of each buffer's rows
    row_work: int  # for one row and step, in multiply-adds


_compiled: dict[str, _Compiled] = {}  # by the loop's digest


def _compile(loop: Loop) -> _Compiled:
    code, stages = compile_row_work(loop), list[int]()
    for address, stage in zip(code.addresses, loop.stages, strict=True):
        stages += address, len(stage.products)
    values = sum(each.width * len(each.values) for stage in loop.stages for each in stage.passes)
    products = [product for stage in loop.stages for product in stage.products]
    return _Compiled(code, stages, products, [*map(stride_of, loop.buffers)], values * _WORK_PER_VALUE)


def run_loop(
    loop: Loop,
    tensors: Sequence[Tensor | None],
    matrices: Sequence[Tensor],
    steps: int,
    rows: int,
    reverse: bool,
    dtype: torch.dtype,
) -> None:
    """As `reference.scan_loop.run_loop`, in float32 only."""
    compiled = _compiled.get(loop.digest) or _compiled.setdefault(loop.digest, _compile(loop))
    if any(x is not None and (x.dtype != torch.float32 or not x.is_cpu) for x in (*tensors, *matrices)):
        raise TypeError("the CPU's scan needs float32 tensors on the CPU")
    matrices = [matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in matrices]
    weights = sum(matrices[product.matrix].numel() for product in compiled.products)
    # A step of fewer than four rows takes as long as one of four, since its time goes in reading the weights.
    work = max(rows, 4) * weights + rows * compiled.row_work
    threads = min(max(1, work // _WORK_PER_THREAD), torch.get_num_threads())

    # One allocation holds the scratch buffers, and then the packed copy of each product's matrix.
    sizes = [rows * stride if x is None else 0 for x, stride in zip(tensors, compiled.strides, strict=True)]
    for product in compiled.products:
        depth, width = matrices[product.matrix].shape
        sizes.append(whole_lines(packed_size(depth, width, threads)) if steps > _UNPACKED_STEPS else 0)
    scratch = floats(sum(sizes))
    addresses, free = [], scratch.data_ptr()
    for size in sizes:
        addresses.append(free if size else 0)
        free += size * _FLOAT_BYTES
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            addresses[index] = tensor.data_ptr()

    table, widest = array.array("q", compiled.stages), 1
    for product, packed in zip(compiled.products, addresses[len(tensors) :], strict=True):
        matrix, stride = matrices[product.matrix], compiled.strides[product.result]
        step_stride = rows * stride if loop.buffers[product.result].kind == "step" else 0
        table.extend((matrix.data_ptr(), *matrix.shape, *matrix.stride(), packed))
        table.extend((addresses[product.operand], compiled.strides[product.operand]))
        table.extend((addresses[product.result], stride, step_stride))
        widest = max(widest, matrix.shape[1])
    table.extend(addresses)
    counts = len(loop.stages), len(compiled.products)
    table_tensor = torch.frombuffer(table, dtype=torch.int64)
    engine(table_tensor, *counts, steps, rows, reverse, widest, weights, None, threads=threads)
