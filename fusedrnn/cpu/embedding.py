"""The embedding's gradient: sums over runs of equal, sorted ids."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at, given
from fusedrnn.cpu.runtime.threads import ThreadGroup, own_range
from fusedrnn.cpu.runtime.vectors import LANES, fill_zeros, load, prefetch, splat, stack_longs, store

ELEMENTS_PER_THREAD = 32768
_ROWS_AHEAD = 4  # how far ahead a sum prefetches, since the hardware cannot foresee the order of the rows
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_MANY_IDS = 32768  # for this many ids or more, PyTorch uses a radix sort too, and on all threads


@Kernel
def _sort(
    group: ThreadGroup, ids: Longs, count: int, passes: int, sorted_ids: Longs, order: Longs, spare: Longs
) -> None:
    """A stable radix sort, on one thread. Ids that have more digits than `passes` stay out of order."""
    starts = stack_longs(_DIGITS)
    # Each pass moves the order to the other buffer, and the last pass must leave it in `order`.
    source, target = (spare, order) if passes % 2 else (order, spare)
    for n in range(count):
        source[n] = n
    for shift in range(0, passes * _DIGIT_BITS, _DIGIT_BITS):
        for digit in range(_DIGITS):
            starts[digit] = 0
        for n in range(count):
            starts[(ids[n] >> shift) & (_DIGITS - 1)] += 1
        end = 0
        for digit in range(_DIGITS):
            starts[digit], end = end, end + starts[digit]
        for n in range(count):
            digit = (ids[source[n]] >> shift) & (_DIGITS - 1)
            target[starts[digit]] = source[n]
            starts[digit] += 1
        source, target = target, source
    for n in range(count):
        sorted_ids[n] = ids[order[n]]


def sort_ids(ids: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """`ids.sort(stable=True)`, for ids from 0 to below `num_rows`."""
    if len(ids) >= _MANY_IDS:
        return ids.sort(stable=True)
    sorted_ids, order, spare = (ids.new_empty(ids.shape) for _ in range(3))
    passes = -(-num_rows.bit_length() // _DIGIT_BITS)
    _sort(ids.contiguous(), len(ids), passes, sorted_ids, order, spare, threads=1)
    return sorted_ids, order


@Kernel
def _sum_runs(
    group: ThreadGroup,
    sums: Floats,
    grad: Floats,
    slots: Longs,
    order: Longs,
    bags: Longs,
    scales: Floats,
    winners: Longs,
    count: int,
    width: int,
    skip: int,
    mean: int,
) -> None:
    """A thread owns the runs that start in its range, so the thread count never changes a sum's order."""
    start, stop = own_range(group, count)
    while 0 < start < stop and slots[start] == slots[start - 1]:
        start += 1
    while start < stop:
        slot, end = slots[start], start + 1
        while end < count and slots[end] == slot:
            end += 1
        if slot == skip:
            start = end
            continue
        target = at(sums, slot * width)
        for position in range(start, end):
            use, later = order[position], order[min(position + _ROWS_AHEAD, count - 1)]
            row, ahead = (bags[use], bags[later]) if given(bags) else (use, later)
            source = at(grad, row * width)
            if given(winners):
                won = at(winners, row * width)
                if position == start:
                    fill_zeros(target, (0, width))
                for column in range(width if row >= 0 else 0):
                    if won[column] == use:
                        target[column] += source[column]
                continue
            scale = splat(scales[use] if given(scales) else 1.0)
            for column in range(0, width, LANES):
                prefetch(grad, ahead * width + column)
                value = scale * load(source, column, width - column) if row >= 0 else splat(0.0)
                if position > start:
                    value += load(target, column, width - column)
                if mean and position == end - 1:
                    value /= end - start
                store(target, column, width - column, value)
        start = end


def sum_runs(
    sums: Tensor,
    grad: Tensor,
    slots: Tensor,
    order: Tensor,
    skip: int,
    mean: bool,
    bags: Tensor | None = None,
    scales: Tensor | None = None,
    winners: Tensor | None = None,
) -> None:
    """Set `sums[s]` to the sum, or the mean, of `grad[order[n]]` over the n with `slots[n] == s`.

    `slots` is sorted and within `sums`. Rows that it does not name, and row `skip`, are left alone.
    With `bags`, the term of a use u = `order[n]` is `grad[bags[u]]`, or zero if its bag is -1. It is times
    `scales[u]`, and with `winners`, which takes no mean, it has only the columns where that names u.
    """
    if sums.dtype != torch.float32:
        rows, slots = slots.unique_consecutive(return_inverse=True)
        wide = grad.new_empty(len(rows), grad.shape[1], dtype=torch.float32)
        sum_runs(wide, grad.float(), slots, order, -1, mean, bags, scales, winners)
        sums[rows[rows != skip]] = wide[rows != skip].to(sums.dtype)
        return
    count, width = len(slots), grad.shape[1]
    threads = 1 + count * width // ELEMENTS_PER_THREAD
    _sum_runs(sums, grad, slots, order, bags, scales, winners, count, width, skip, mean, threads=threads)
