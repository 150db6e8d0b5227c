"""Triton kernels for bags of embeddings. `fusedrnn.ops.embedding_bag_passes` says what each computes.

The host asserts that the ids are in range, but asynchronously, so the kernels treat a bad id as padding.
"""

# Triton reads the annotations of a kernel's arguments, so they have none.
# mypy: allow-untyped-defs
import triton
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.embedding import ROWS, column_block
from fusedrnn.kernels.runtime.device import on_device


@triton.jit
def _load_ids(ids_ptr, positions, stop, num_rows, padding):
    """The ids at these positions, and which of them count."""
    ids = tl.load(ids_ptr + positions, mask=positions < stop, other=-1)
    return ids, (ids >= 0) & (ids < num_rows) & (ids != padding)


@triton.jit(do_not_specialize=["num_rows", "padding"])
def bag_reduce_kernel(
    weight_ptr,  # [V, D], of any strides
    ids_ptr,  # [N] int64
    bounds_ptr,  # [B + 1] int64, from 0 to N
    scales_ptr,  # [N] float32, or None
    output_ptr,  # [B, D]
    bags_ptr,  # [N] int64, which holds -1
    sizes_ptr,  # [B] int64
    winners_ptr,  # [B, D] int64 for a maximum, or else None
    num_rows,
    width,
    row_stride,
    column_stride,
    padding,
    MEAN: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Program (b, j) owns BLOCK_D columns of bag b. Its first block of columns also writes the integers."""
    bag, leads = tl.program_id(0).to(tl.int64), tl.program_id(1) == 0
    columns = tl.program_id(1).to(tl.int64) * BLOCK_D + tl.arange(0, BLOCK_D)
    weight_ptr += columns * column_stride
    start, stop = tl.load(bounds_ptr + bag), tl.load(bounds_ptr + bag + 1)
    size = tl.zeros((), tl.int64)
    if winners_ptr is None:
        sums = tl.zeros((ROWS, BLOCK_D), tl.float32)
        while start < stop:
            positions = start + tl.arange(0, ROWS)
            ids, counts = _load_ids(ids_ptr, positions, stop, num_rows, padding)
            mask = counts[:, None] & (columns < width)[None, :]
            rows = tl.load(weight_ptr[None, :] + ids[:, None] * row_stride, mask=mask, other=0).to(tl.float32)
            if scales_ptr is not None:
                rows *= tl.load(scales_ptr + positions, mask=counts, other=0)[:, None]
            sums += rows
            size += tl.sum(counts.to(tl.int64))
            tl.store(bags_ptr + positions, bag, mask=counts & leads)
            start += ROWS
        result = tl.sum(sums, axis=0)
        if MEAN:
            result /= tl.maximum(size, 1).to(tl.float32)
    else:
        # The ids are taken one by one, so that the first of equal elements wins.
        result, winners = tl.zeros((BLOCK_D,), tl.float32), tl.full((BLOCK_D,), -1, tl.int64)
        while start < stop:
            place, counted = _load_ids(ids_ptr, start, stop, num_rows, padding)
            row = tl.load(weight_ptr + place * row_stride, mask=counted & (columns < width), other=0)
            wins = counted & ((size == 0) | (row.to(tl.float32) > result))
            result, winners = tl.where(wins, row.to(tl.float32), result), tl.where(wins, start, winners)
            size += counted.to(tl.int64)
            tl.store(bags_ptr + start, bag, mask=counted & leads)
            start += 1
        tl.store(winners_ptr + bag * width + columns, winners, mask=columns < width)
    tl.store(output_ptr + bag * width + columns, result.to(output_ptr.dtype.element_ty), mask=columns < width)
    tl.store(sizes_ptr + bag, size, mask=leads)


@triton.jit(do_not_specialize=["count", "num_rows"])
def bag_sample_weights_kernel(
    weight_ptr,  # [V, D], of any strides
    ids_ptr,  # [N] int64
    bags_ptr,  # [N] int64
    grad_ptr,  # [B, D]
    result_ptr,  # [N] float32
    count,  # N
    num_rows,
    width,
    row_stride,
    column_stride,
    BLOCK_D: tl.constexpr,
):
    """A program owns ROWS of the ids."""
    positions = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    ids, counts = _load_ids(ids_ptr, positions, count, num_rows, -1)
    bags = tl.load(bags_ptr + positions, mask=counts, other=-1)[:, None]
    sums = tl.zeros((ROWS, BLOCK_D), tl.float32)
    start = 0
    while start < width:
        columns = start + tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
        mask = (bags >= 0) & (columns < width)
        rows = tl.load(weight_ptr + ids[:, None] * row_stride + columns * column_stride, mask=mask, other=0)
        sums += rows.to(tl.float32) * tl.load(grad_ptr + bags * width + columns, mask=mask, other=0).to(
            tl.float32
        )
        start += BLOCK_D
    tl.store(result_ptr + positions, tl.sum(sums, axis=1), mask=positions < count)


def reduce_bags(
    weight: Tensor,
    ids: Tensor,
    bounds: Tensor,
    scales: Tensor | None,
    mode: str,
    padding_idx: int,
    output: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
) -> None:
    block = column_block(weight.shape[1])
    tensors = weight, ids, bounds, scales, output, bags, sizes, winners if mode == "max" else None
    with on_device(weight):
        bag_reduce_kernel[len(output), max(1, triton.cdiv(weight.shape[1], block))](
            *tensors, *weight.shape, *weight.stride(), padding_idx, MEAN=mode == "mean", BLOCK_D=block
        )


def sample_weight_gradients(weight: Tensor, ids: Tensor, bags: Tensor, grad: Tensor, result: Tensor) -> None:
    sizes = len(ids), *weight.shape, *weight.stride()
    with on_device(weight):
        bag_sample_weights_kernel[(triton.cdiv(len(ids), ROWS.value),)](
            weight, ids, bags, grad, result, *sizes, BLOCK_D=column_block(weight.shape[1])
        )
