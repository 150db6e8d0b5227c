"""The memory of a loop that has strips. A program runs one strip, and never waits for another.

So programs may not write to the same place. Where they would, each place along those strip axes has a copy
of the buffer. That is so for a private buffer that lacks an axis, and for a sum across strips, whose copies
are added up after the kernel in a fixed order.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fusedrnn.kernels.runtime.tiling import cdiv, round_up
from fusedrnn.kernels.scan.spans import span_of
from fusedrnn.records.loops import PRIVATE, STRETCH, Load, Loop, Pass, Store

SLICES = {"carry": 2, "replayed": STRETCH}  # the [B, width] slices in a buffer of this kind, if not one


class Strips:
    """A method's `blocks` are a strip's sizes. `given` lists the buffers that get a tensor."""

    def __init__(self, loop: Loop, given: Sequence[int]) -> None:
        self.loop, self.given, self.sizes = loop, given, loop.strips or ()
        self.copied = [self._copied_along(index) for index in range(len(loop.buffers))]
        self.summed = {k for k in given if self.copied[k] and loop.buffers[k].kind not in PRIVATE}
        # These passes fill the kept buffers, or in backward read them. A step's stores cover a carry.
        self.keeping = [
            _copying(work, store, *((kept, carry) if loop.replay else (carry, kept)))
            for carry, kept in loop.kept
            for work, store in self._stores_to(carry)
        ]

    def _stores_to(self, index: int) -> list[tuple[Pass, Store]]:
        return [(work, store) for work in self.loop.passes for store in work.stores if store.buffer == index]

    def _copied_along(self, index: int) -> list[int]:
        buffer, stores, axes = self.loop.buffers[index], self._stores_to(index), range(len(self.sizes))
        if buffer.kind in PRIVATE:
            return [axis for axis in axes if not buffer.strip_strides[axis]]
        for (work, store), (other_work, other) in itertools.combinations(stores, 2):
            alike = (work.shape, store.start, store.strides) == (other_work.shape, other.start, other.strides)
            meet = span_of(store, work).overlaps([span_of(other, other_work)])
            if "add" in (store.mode, other.mode) and meet and not alike:
                return list(axes)  # two passes may give one column to different strips
        return [axis for axis in axes if any(x.shape[axis] > 1 and not y.strides[axis] for x, y in stores)]

    def counts(self, blocks: Sequence[int]) -> list[int]:
        """The strips along each axis."""
        return [cdiv(size, block) for size, block in zip(self.sizes, blocks, strict=True)]

    def copies(self, index: int, blocks: Sequence[int]) -> int:
        return math.prod(self.counts(blocks)[axis] for axis in self.copied[index])

    def own_memory(self, blocks: Sequence[int]) -> tuple[dict[int, int], int]:
        """Where each buffer that gets no tensor starts, and where the last ends, in units of B floats."""
        starts, end = {}, 0
        for index, buffer in enumerate(self.loop.buffers):
            if index not in self.given:
                starts[index] = end
                end += round_up(self.copies(index, blocks) * SLICES.get(buffer.kind, 1) * buffer.width, 16)
        return starts, end

    @contextlib.contextmanager
    def memory(self, tensors: Sequence[Tensor], rows: int, blocks: Sequence[int]) -> Iterator[list[Tensor]]:
        """Yields the kernel's buffers. Afterwards the given tensors have the results of their copies."""
        buffers = []
        for index, tensor in zip(self.given, tensors, strict=True):
            shape = self.copies(index, blocks), *tensor.shape
            if index in self.summed and (shape[0] > 1 or tensor.dtype != torch.float32):
                buffers.append(tensor.new_zeros(shape, dtype=torch.float32))
            else:
                buffers.append(tensor.expand(shape).contiguous() if shape[0] > 1 else tensor)
        own = tensors[0].new_empty(max(1, rows * self.own_memory(blocks)[1]), dtype=torch.float32)
        yield [*buffers, own]
        for index, tensor, copies in zip(self.given, tensors, buffers, strict=True):
            if copies is not tensor and self.loop.buffers[index].kind == "sequence":
                tensor += copies.sum(0)
            elif copies is not tensor:
                tensor.copy_(copies.sum(0) if index in self.summed else copies[0])


def _copying(work: Pass, store: Store, source: int, target: int) -> Pass:
    """The pass that copies a store's columns from one buffer to another."""
    shape = tuple(size if stride else 1 for size, stride in zip(work.shape, store.strides, strict=True))
    load = Load(source, store.start, store.strides)
    return Pass(shape, (load,), (Store(0, target, store.start, "set", store.strides),))
