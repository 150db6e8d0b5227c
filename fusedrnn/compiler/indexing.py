"""How an expression with several axes finds its columns in another: by a start, a shape and strides.

Every expression is a flat run of columns. Its axes exist only in the indices that read it. A *cut* is a place
where one axis ends and the next begins, given as the number of columns that one step of the outer axis spans.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Index(NamedTuple):
    """Lists columns as `as_strided` lists elements. No column comes twice, except by a stride of 0."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(start: int, axes: Iterable[tuple[int, int]]) -> Index:
        """From each axis's size and stride. It has the fewest axes, so equal lists are equal indices."""
        merged: list[tuple[int, int]] = []
        for size, stride in axes:
            if merged and merged[-1][1] == size * stride:
                merged[-1] = merged[-1][0] * size, stride
            elif size > 1:
                merged.append((size, stride))
        return Index(start, tuple(size for size, _ in merged), tuple(stride for _, stride in merged))

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """How many different columns it lists."""
        return math.prod(size for size, stride in self.axes if stride)

    @property
    def stop(self) -> int:
        """One past the last of its columns."""
        return self.start + sum((size - 1) * stride for size, stride in self.axes) + 1

    @property
    def repeats(self) -> bool:
        return 0 in self.strides

    @property
    def is_run(self) -> bool:
        """Whether it lists neighbouring columns, in order."""
        return self.strides in ((), (1,))

    @property
    def cuts(self) -> frozenset[int]:
        return frozenset(dense_strides(self.shape)) - {1}

    def is_sound(self) -> bool:
        """Whether each axis steps over all that the finer ones reach, so that none overlap."""
        reach = 0
        for stride, size in sorted((stride, size) for size, stride in self.axes if stride):
            if stride <= reach:
                return False
            reach += (size - 1) * stride
        return self.start >= 0 and min(self.shape, default=1) > 0

    def columns(self, device: torch.device) -> Tensor:
        every = torch.arange(self.stop, device=device)
        return every.as_strided(self.shape, self.strides, self.start).flatten()

    def strides_along(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Its strides for a shape that has all of its cuts, and perhaps more."""
        own, steps = list(zip(dense_strides(self.shape), self.strides, strict=True)), dense_strides(shape)
        return tuple(next((step // cut * stride for cut, stride in own if cut <= step), 0) for step in steps)

    def inverse(self) -> Index:
        """Of an index that only puts columns in another order."""
        axes = zip(self.strides, self.shape, dense_strides(self.shape), strict=True)
        return Index.of(0, ((size, step) for _, size, step in sorted(axes, reverse=True)))

    def through(self, inner: Index) -> Index | None:
        """One index that picks what this picks from the list of `inner`, if there is such an index."""
        steps = dense_strides(inner.shape)
        first = [self.start // step % size for step, size in zip(steps, inner.shape, strict=True)]
        last, axes = list(first), []
        for size, stride in self.axes:
            if not stride:
                axes.append((size, 0))
                continue
            cuts = [size * stride, *(step for step in steps if stride < step < size * stride), stride]
            for outer, step in itertools.pairwise(cuts):
                axis = next(k for k, each in enumerate(steps) if each <= step)
                if outer % step or step % steps[axis]:
                    return None
                last[axis] += (outer // step - 1) * (step // steps[axis])
                axes.append((outer // step, step // steps[axis] * inner.strides[axis]))
        if any(place >= size for place, size in zip(last, inner.shape, strict=True)):
            return None
        return Index.of(inner.start + sum(k * x for k, x in zip(first, inner.strides, strict=True)), axes)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def nest(cuts: Iterable[int]) -> bool:
    """Whether one shape has all these cuts. None has those of both [2, 3] and [3, 2]."""
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(cuts)))


def shape_with(cuts: Iterable[int], width: int) -> tuple[int, ...]:
    steps = [width, *sorted(cuts, reverse=True), 1]
    return tuple(outer // inner for outer, inner in itertools.pairwise(steps))
