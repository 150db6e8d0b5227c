"""The gradient of `clip_gradient`. A row is still in cache when it is scaled, so memory is read once."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.memory import LINE, on_huge_pages
from fusedrnn.cpu.runtime.pointers import Floats, at
from fusedrnn.cpu.runtime.threads import ThreadGroup, own_range
from fusedrnn.cpu.runtime.vectors import LANES, clamp, load, prefetch, splat, store, sum_lanes

_ELEMENTS_PER_THREAD = 32768
_FLOATS_AHEAD = 512
_TINY_THRESHOLD = 1e-12  # below this, squares that underflow float32 could decide whether a row is clipped


@device_function
def _norm(row: Floats, out: Floats, size: int, threshold: float) -> float:
    """A row's norm. Meanwhile `out`, where the row will be written, is fetched into the cache."""
    sums = splat(0.0)
    for j in range(0, size, 2 * LINE):
        squares = splat(0.0)  # these are summed apart, so that few additions wait for the one before
        for k in range(0, 2 * LINE, LANES):
            value = load(row, j + k, size - j - k)
            squares += value * value
        for k in range(0, 2 * LINE, LINE):
            prefetch(row, j + k + _FLOATS_AHEAD)
            prefetch(out, j + k)
        sums += squares
    square = 1.0 * sum_lanes(sums)
    if square == math.inf or threshold < _TINY_THRESHOLD:
        square = 0.0
        for j in range(size):
            square += (1.0 * row[j]) ** 2  # in float64
    return math.sqrt(square)


@Kernel
def _clip(
    group: ThreadGroup, grad: Floats, result: Floats, count: int, size: int, threshold: float, by_element: int
) -> None:
    """`count` is the number of elements, and `size` that of a row."""
    if by_element:
        first, last = own_range(group, (count + LANES - 1) // LANES)
        for j in range(first * LANES, last * LANES, LANES):
            store(result, j, count - j, clamp(load(grad, j, count - j), threshold))
        return
    for n in range(*own_range(group, count // size)):
        row, out = at(grad, n * size), at(result, n * size)
        norm = _norm(row, out, size, threshold)
        factor = splat(threshold / norm if threshold <= norm < math.inf else 1.0)
        for j in range(0, size, LANES):
            store(out, j, size - j, load(row, j, size - j) * factor)


def clipped(grad: Tensor, threshold: float, by_element: bool) -> Tensor:
    """The clipped gradient, for a contiguous matrix that is not empty."""
    if grad.dtype is not torch.float32:
        return clipped(grad.float(), threshold, by_element).to(grad.dtype)
    if not grad.is_cpu:
        raise TypeError(f"the CPU's clip needs a tensor on the CPU, got {grad.type()}")
    result, count = on_huge_pages(torch.empty_like(grad)), grad.numel()
    arguments = [grad.data_ptr(), result.data_ptr(), count, grad.shape[1], threshold, by_element]
    _clip.start(arguments, threads=1 + count // _ELEMENTS_PER_THREAD)
    return result
