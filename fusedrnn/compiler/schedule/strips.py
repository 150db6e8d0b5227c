"""Finds the axes that a loop's recurrence never crosses, such as heads and channels, and marks them in it.

Each axis of the widest carry is a candidate. It is followed from buffer to pass and from pass to buffer. It
fails where a pass sums along it into memory that the loop reads again, or reads such memory out of step.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusedrnn.records.loops import PRIVATE, Buffer, Load, Loop, Pass, Stage, Store

_REPEATED_SHARE = 0.25  # of the widest carry. Every strip repeats the passes that lack the axis


def cut_into_strips(loop: Loop) -> Loop:
    """Where no axis at all is crossed, as in Mamba, the one with the most sums along it stays whole."""
    cut = _cut(loop)
    sizes, widest = cut.strips or (), cut.widest_carry
    if len(sizes) < 2 or math.prod(sizes) < widest.width:
        return cut

    def columns_summed(axis: int) -> int:
        return sum(
            math.prod(size for size, stride in zip(work.shape, store.strides, strict=True) if stride)
            for work in cut.passes
            for store in work.stores
            if work.shape[axis] > 1 and not store.strides[axis]
        )

    return _cut(loop, whole=widest.strip_strides[max(reversed(range(len(sizes))), key=columns_summed)])


def _cut(loop: Loop, whole: int = 0) -> Loop:
    """`whole` is the stride, in the widest carry, of an axis that is not to be cut."""
    passes, buffers, sizes, width = loop.passes, list(loop.buffers), list[int](), loop.widest_carry.width
    widest = [k for k, buffer in enumerate(buffers) if (buffer.kind, buffer.width) == ("carry", width)]
    accesses = [(work.shape, x.strides) for work in passes for x in work.accesses if x.buffer in widest]
    axes = [axis for each in accesses for axis in zip(*each, strict=True) if axis[1]]
    cuts = {1, width, *(stride for _, stride in axes), *(size * stride for size, stride in axes)}
    for outer, stride in itertools.pairwise(sorted(cuts, reverse=True)):
        may_cut = stride != whole and outer % stride == 0
        if may_cut and (found := _follow(passes, buffers, widest, stride, outer // stride, len(sizes))):
            (passes, strides), sizes = found, [*sizes, outer // stride]
            for k in (k for k, buffer in enumerate(buffers) if buffer.kind in PRIVATE):
                buffers[k] = replace(buffers[k], strip_strides=(*buffers[k].strip_strides, strides.get(k, 0)))
    parted = (_parted(work, buffers, len(sizes)) for work in passes)
    replay, stages = (
        tuple(Stage(tuple(x for _ in stage.passes for x in next(parted)), ()) for stage in each)
        for each in (loop.replay, loop.stages)
    )
    return Loop(tuple(buffers), stages, tuple(sizes), loop.kept, replay)


def _follow(
    passes: list[Pass], buffers: Sequence[Buffer], widest: list[int], stride: int, size: int, place: int
) -> tuple[list[Pass], dict[int, int]] | None:
    """The passes with the axis at this place, and its stride in private buffers. None if it is crossed."""
    private = {k for k, buffer in enumerate(buffers) if buffer.kind in PRIVATE}
    strides, moved = dict[int, int](), dict[int, Pass]()
    for carry in widest:
        pending = [] if carry in strides else [carry]
        strides.setdefault(carry, stride)
        while pending:
            buffer = pending.pop()
            for number, work in enumerate(passes):
                access = next((x for x in work.accesses if x.buffer == buffer), None)
                if access is None or number in moved:
                    continue
                if (found := _with_axis_at(place, work, access, strides[buffer], size)) is None:
                    return None
                moved[number] = found
                for other in found.accesses:
                    if other.buffer in private and other.buffer not in strides and other.strides[place]:
                        strides[other.buffer] = other.strides[place]
                        pending.append(other.buffer)

    for number, work in enumerate(passes):
        if number not in moved:
            repeated = any(store.buffer in private for store in work.stores)
            if repeated and work.width > _REPEATED_SHARE * buffers[widest[0]].width:
                return None
            # Work that the recurrence never meets, such as a skip connection's gradient, may be cut anywhere.
            free = private.isdisjoint(access.buffer for access in work.accesses)
            moved[number] = _with_any_axis_at(place, work, size if free else 1)
            continue
        for access in (x for x in moved[number].accesses if x.buffer in private):
            if access.strides[place] != strides.get(access.buffer, 0):
                return None
            if not _stays_in_strip(moved[number], access, place, buffers[access.buffer].width):
                return None
    return [moved[number] for number in range(len(passes))], strides


def _axes(work: Pass) -> list[tuple[int, int, int]]:
    """A pass's axes as they are, in the form that `Pass.rearranged` takes."""
    return [(size, axis, 1) for axis, size in enumerate(work.shape)]


def _split(work: Pass, axis: int, size: int, inner: int, place: int) -> Pass:
    """Take a part of this size out of an axis, leaving `inner` inside it, and move it to this place."""
    axes = _axes(work)
    around = [(work.shape[axis] // (size * inner), axis, size * inner), (inner, axis, 1)]
    others = [*axes[place:axis], *(each for each in around if each[0] > 1), *axes[axis + 1 :]]
    return work.rearranged([*axes[:place], (size, axis, inner), *others])


def _with_axis_at(place: int, work: Pass, access: Load | Store, stride: int, size: int) -> Pass | None:
    """The pass with an axis at this place along which `access` takes `size` steps of `stride`."""
    for axis in range(place, len(work.shape)):
        own = access.strides[axis]
        if own and stride % own == 0 and work.shape[axis] % (size * stride // own) == 0:
            return _split(work, axis, size, stride // own, place)
    return None


def _with_any_axis_at(place: int, work: Pass, size: int) -> Pass:
    """The pass with an axis of this size at this place, or else with one of size 1."""
    for axis in range(place, len(work.shape)):
        if size > 1 and work.shape[axis] % size == 0:
            return _split(work, axis, size, work.shape[axis] // size, place)
    return work.rearranged([*_axes(work)[:place], (1, 0, 0), *_axes(work)[place:]])


def _stays_in_strip(work: Pass, access: Load | Store, place: int, width: int) -> bool:
    """Whether the place along this axis alone decides which strip owns a column that is accessed."""
    stride, span = access.strides[place], access.strides[place] * work.shape[place]
    if not stride:
        return isinstance(access, Load)
    others = (each for axis, each in enumerate(zip(work.shape, access.strides, strict=True)) if axis != place)
    reach = access.start % span + sum((size - 1) * (step % span) for size, step in others)
    return width % span == 0 and reach < stride


def _parted(work: Pass, buffers: Sequence[Buffer], strip_axes: int) -> Iterator[Pass]:
    """A pass that lacks a strip axis writes either what each strip needs, or what only one may write."""
    if 1 not in work.shape[:strip_axes]:
        yield work
        return
    for private in (True, False):
        if stores := tuple(x for x in work.stores if (buffers[x.buffer].kind in PRIVATE) == private):
            yield replace(work, stores=stores)
