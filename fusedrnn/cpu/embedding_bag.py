"""Bags of embeddings on the CPU. `fusedrnn.ops.embedding_bag_passes` says what each launcher computes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.cpu.embedding import ELEMENTS_PER_THREAD
from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at, given
from fusedrnn.cpu.runtime.threads import ThreadGroup, next_task, own_range
from fusedrnn.cpu.runtime.vectors import LANES, fill_zeros, load, prefetch, splat, store, sum_lanes

_IDS_AHEAD = 8  # how far ahead a kernel prefetches, since the hardware cannot foresee the order of the rows
_TASKS_PER_THREAD = 16  # bags differ in length, so threads take stretches of them as they come free


class _Rows(NamedTuple):
    """The row of the n-th id starts at `data[places[n] * stride]`."""

    data: Floats
    places: Longs
    num_ids: int
    width: int
    stride: int


def _rows_of(weight: Tensor, ids: Tensor) -> _Rows:
    """The kernels read float32 rows without gaps. Of any other table, only the ids' rows are copied."""
    if weight.dtype != torch.float32 or weight.stride(1) != 1:
        used, ids = ids.unique(return_inverse=True)
        weight = weight.index_select(0, used).float().contiguous()
    return _Rows(weight, ids, len(ids), weight.shape[1], weight.stride(0))


@device_function
def _row(rows: _Rows, position: int) -> Floats:
    """A position past the end, which a prefetch may ask for, gives the last row."""
    return at(rows.data, rows.places[min(position, rows.num_ids - 1)] * rows.stride)


@Kernel
def _reduce_bags(
    group: ThreadGroup,
    rows: _Rows,
    ids: Longs,  # [N]
    bounds: Longs,  # [B + 1]
    scales: Floats,  # [N] or None
    num_bags: int,
    padding: int,
    mean: int,
    output: Floats,  # [B, D]
    bags: Longs,  # [N]
    sizes: Longs,  # [B]
    winners: Longs,  # [B, D] for a maximum, or else None
) -> None:
    width, stretch = rows.width, 1 + num_bags // (_TASKS_PER_THREAD * group.size)
    while True:
        first = next_task(group) * stretch
        if first >= num_bags:
            break
        for bag in range(first, min(first + stretch, num_bags)):
            out, won, size = at(output, bag * width), at(winners, bag * width), 0
            fill_zeros(out, (0, width))
            for position in range(bounds[bag], bounds[bag + 1]):
                if ids[position] == padding:
                    continue
                row, ahead = _row(rows, position), _row(rows, position + _IDS_AHEAD)
                bags[position] = bag
                size += 1
                if given(winners):
                    for column in range(0, width, LANES):
                        prefetch(ahead, column)
                    for column in range(width):
                        wins = (size == 1) | (row[column] > out[column])
                        out[column] = row[column] if wins else out[column]
                        won[column] = position if wins else won[column]
                else:
                    scale = splat(scales[position] if given(scales) else 1.0)
                    for column in range(0, width, LANES):
                        prefetch(ahead, column)
                        left = width - column
                        store(out, column, left, load(out, column, left) + scale * load(row, column, left))
            sizes[bag] = size
            if mean and size:
                for column in range(0, width, LANES):
                    store(out, column, width - column, load(out, column, width - column) / size)
            if given(winners) and not size:
                for column in range(width):
                    won[column] = -1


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
    wide = output if output.dtype == torch.float32 else torch.empty_like(output, dtype=torch.float32)
    inputs = _rows_of(weight, ids), ids, bounds, scales, len(output), padding_idx, mode == "mean"
    _reduce_bags(
        *inputs, wide, bags, sizes, winners if mode == "max" else None, threads=_threads(weight, ids)
    )
    if wide is not output:
        output.copy_(wide)


@Kernel
def _sample_weight_gradients(
    group: ThreadGroup, rows: _Rows, bags: Longs, grad: Floats, result: Floats
) -> None:
    for position in range(*own_range(group, rows.num_ids)):
        total = splat(0.0)
        if bags[position] >= 0:
            row, ahead = _row(rows, position), _row(rows, position + _IDS_AHEAD)
            for column in range(0, rows.width, LANES):
                prefetch(ahead, column)
                left = rows.width - column
                total += load(row, column, left) * load(grad, bags[position] * rows.width + column, left)
        result[position] = sum_lanes(total)


def sample_weight_gradients(weight: Tensor, ids: Tensor, bags: Tensor, grad: Tensor, result: Tensor) -> None:
    _sample_weight_gradients(_rows_of(weight, ids), bags, grad.float(), result, threads=_threads(weight, ids))


def _threads(weight: Tensor, ids: Tensor) -> int:
    return 1 + len(ids) * weight.shape[1] // ELEMENTS_PER_THREAD
