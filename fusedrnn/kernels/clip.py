"""The gradient of `clip_gradient`, in one launch."""

# Triton reads the annotations of a kernel's arguments, so they have none.
# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.runtime.device import on_device

TILE = tl.constexpr(1024)  # elements that a program holds at a time


@triton.jit(do_not_specialize=["count"])
def clip_elements_kernel(grad_ptr, result_ptr, threshold, count):
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    grad = tl.load(grad_ptr + offsets, mask=offsets < count, other=0).to(tl.float32)
    over = (tl.abs(grad) > threshold) & (tl.abs(grad) < float("inf"))
    grad = tl.where(over, tl.where(grad < 0, -threshold, threshold), grad)
    tl.store(result_ptr + offsets, grad.to(result_ptr.dtype.element_ty), mask=offsets < count)


@triton.jit(do_not_specialize=["num_rows"])
def clip_rows_kernel(grad_ptr, result_ptr, threshold, num_rows, size, COLUMNS: tl.constexpr):
    """A program owns TILE / COLUMNS whole rows, and crosses them twice: to measure, and to scale."""
    ROWS: tl.constexpr = TILE // COLUMNS
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # The squares are those of the elements over the largest so far, which keeps them in range.
    largest, squares = tl.full((ROWS, 1), 1e-30, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    start = 0
    while start < size:
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < num_rows) & (columns < size)
        grad = tl.load(grad_ptr + rows * size + columns, mask=inside, other=0).to(tl.float32)
        larger = tl.maximum(largest, tl.max(tl.abs(grad), 1, keep_dims=True))
        shrink, scaled = largest / larger, grad / larger
        largest, squares = larger, squares * shrink * shrink + tl.sum(scaled * scaled, 1, keep_dims=True)
        start += COLUMNS
    ratio = threshold / largest / tl.sqrt(tl.maximum(squares, 1e-30))
    factor = tl.where((ratio < 1) & (squares < float("inf")), ratio, 1.0)  # a row that is not finite has NaN
    start = 0
    while start < size:
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < num_rows) & (columns < size)
        grad = tl.load(grad_ptr + rows * size + columns, mask=inside, other=0).to(tl.float32)
        tl.store(
            result_ptr + rows * size + columns, (grad * factor).to(result_ptr.dtype.element_ty), mask=inside
        )
        start += COLUMNS


def clipped(grad: Tensor, threshold: float, by_element: bool) -> Tensor:
    """The clipped gradient, for a contiguous matrix that is not empty."""
    result, (num_rows, size) = torch.empty_like(grad), grad.shape
    threshold = min(float(threshold), torch.finfo(torch.float32).max)
    with on_device(grad):
        if by_element:
            clip_elements_kernel[(triton.cdiv(grad.numel(), TILE.value),)](
                grad, result, threshold, grad.numel()
            )
        else:
            columns = min(max(triton.next_power_of_2(size), 16), TILE.value)
            grid = (triton.cdiv(num_rows, TILE.value // columns),)
            clip_rows_kernel[grid](grad, result, threshold, num_rows, size, COLUMNS=columns)
    return result
