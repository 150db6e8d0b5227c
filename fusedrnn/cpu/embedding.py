"""The embedding's gradient: sums over runs of equal, sorted ids."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedrnn.cpu.team import Floats, Kernel, Longs, Team, at, share
from fusedrnn.cpu.vectors import LANES, load, prefetch, store

_ELEMENTS_PER_THREAD = 32768
_ROWS_AHEAD = 4  # the rows come in no order that the hardware could foresee


@Kernel
def _sum_runs(
    team: Team,
    sums: Floats,
    grad: Floats,
    slots: Longs,
    order: Longs,
    count: int,
    width: int,
    skip: int,
    mean: int,
) -> None:
    """A thread owns the runs that start in its share, so the order of a sum never depends on the team."""
    start, stop = share(team, count)
    while 0 < start < stop and slots[start] == slots[start - 1]:
        start += 1
    while start < stop:
        slot, end = slots[start], start + 1
        while end < count and slots[end] == slot:
            end += 1
        target = at(sums, slot * width)
        for position in range(start, end if slot != skip else start):
            source = at(grad, order[position] * width)
            ahead = order[min(position + _ROWS_AHEAD, count - 1)] * width
            for column in range(0, width, LANES):
                prefetch(grad, ahead + column)
                value = load(source, column, width - column)
                if position > start:
                    value += load(target, column, width - column)
                if mean and position == end - 1:
                    value /= end - start
                store(target, column, width - column, value)
        start = end


def sum_runs(sums: Tensor, grad: Tensor, slots: Tensor, order: Tensor, skip: int, mean: bool) -> None:
    """Set `sums[s]` to the sum, or the mean, of `grad[order[n]]` over the n with `slots[n] == s`.

    `slots` is sorted and within `sums`. Rows that it does not name, and row `skip`, are left alone.
    """
    if sums.dtype != torch.float32:
        rows, slots = slots.unique_consecutive(return_inverse=True)
        wide = grad.new_empty(len(rows), grad.shape[1], dtype=torch.float32)
        sum_runs(wide, grad.float(), slots, order, -1, mean)
        sums[rows[rows != skip]] = wide[rows != skip].to(sums.dtype)
        return
    threads = 1 + grad.numel() // _ELEMENTS_PER_THREAD
    _sum_runs(sums, grad, slots, order, len(slots), grad.shape[1], skip, mean, threads=threads)
