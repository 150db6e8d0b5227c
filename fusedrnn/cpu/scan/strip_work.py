"""Compiles a `Loop` that has strips to one function, which takes a strip through all its steps.

    void strip(int64 *addresses, float *memory, int64 steps, int64 reverse, int64 row, int64 number)

`addresses` has FIELDS for each buffer: its address; for a carry, that of the tensor in which it ends; and for
a step buffer or a kept one, its strides along time and along the rows.
`memory` is the thread's own, and holds the strip's part of each private buffer.

A strip has a few vectors' worth of one strip axis, the *lane axis*, and one place along each other.
In `memory` the lane axis is the innermost, so a sum along any other axis is plain additions of vectors.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.machine_code import Library, object_file, optimized
from fusedrnn.cpu.runtime.memory import LINE
from fusedrnn.cpu.runtime.recurrence import row_stride
from fusedrnn.cpu.runtime.vectors import I64, LANES, emit_prefetch
from fusedrnn.cpu.scan.passes import MOST_VECTORS, Access, Nest
from fusedrnn.records.loops import PRIVATE, STRETCH, Constant, Load, Loop, Pass, Stage, Store

_FLOATS = ir.FloatType().as_pointer()
STRIP_TYPE = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), _FLOATS, *[I64] * 4])
FIELDS = 4

_STATE_FLOATS = 1 << 12  # of a strip's widest carry, which then takes half of the first-level cache
_STEPS_AHEAD = 4  # a strip's share of a step is too short for the processor to prefetch
_MOST_PREFETCHED = 256
_OUTSIDE = -1  # in place of a buffer: the tensor at the other end of a carry's copy
_Passes = list[tuple[Pass, Pass]]  # each as the loop has it, and as a strip has it


class StripWork(NamedTuple):
    address: int
    strips: int  # in a row
    floats: int  # of `memory`
    summed: frozenset[int]  # the buffers in which several strips add to one column
    narrow: frozenset[int]  # the step buffers that it writes whose rows take only a few cache lines
    apart: int  # a row's strips fall into this many equal runs, of which no two add to one column
    library: Library


def compile_strip_work(loop: Loop) -> StripWork:
    sizes, lane_axis = loop.strips or (), _lane_axis(loop)
    extents = [1] * len(sizes)
    if lane_axis is not None:
        vectors = _STATE_FLOATS * math.prod(sizes) // (loop.widest_carry.width * LANES)
        extents[lane_axis] = min(min(max(vectors, 1), MOST_VECTORS) * LANES, sizes[lane_axis])
    counts = [-(-size // extent) for size, extent in zip(sizes, extents, strict=True)]

    module = ir.Module()
    b = ir.IRBuilder(ir.Function(module, STRIP_TYPE, "strip").append_basic_block())
    number = b.function.args[-1]
    firsts = [
        b.mul(b.urem(b.udiv(number, I64(math.prod(counts[axis + 1 :]))), I64(counts[axis])), I64(extent))
        for axis, extent in enumerate(extents)
    ]
    if lane_axis is not None and (rest := sizes[lane_axis] % extents[lane_axis]):  # a narrower last strip
        with b.if_then(b.icmp_signed("==", firsts[lane_axis], I64(sizes[lane_axis] - rest))):
            _Strip(b, loop, lane_axis, rest, firsts).emit()
            b.ret_void()
    floats = _Strip(b, loop, lane_axis, math.prod(extents), firsts).emit()
    b.ret_void()
    library = Library(object_file(optimized(module)))
    crossing = [x for work in loop.passes for x in work.stores if _crosses_strips(loop, x)]
    summed = frozenset(x.buffer for x in crossing)
    written = {x.buffer for work in loop.passes for x in work.stores if loop.buffers[x.buffer].kind == "step"}
    narrow = frozenset(k for k in written if loop.buffers[k].width <= 4 * LINE)
    apart = math.prod(counts[: min((x.strides.index(0) for x in crossing), default=len(counts))])
    return StripWork(library.address("strip"), math.prod(counts), floats, summed, narrow, apart, library)


def _lane_axis(loop: Loop) -> int | None:
    """A strip axis that fills half a vector at least, and along which no step buffer's columns lie apart."""
    timed = [x for work in loop.passes for x in work.accesses if loop.buffers[x.buffer].kind == "step"]
    axes = [k for k, size in enumerate(loop.strips or ()) if 2 * size >= LANES]
    return next((axis for axis in reversed(axes) if all(x.strides[axis] <= 1 for x in timed)), None)


def _crosses_strips(loop: Loop, store: Store) -> bool:
    outside = loop.buffers[store.buffer].kind not in PRIVATE
    return outside and store.mode != "set" and 0 in store.strides[: len(loop.strips or ())]


def _replayed_in_place(loop: Loop) -> dict[int, int]:
    """For a carry of the replay, the replayed buffer that is a mere copy of it. The carry can live there."""
    found = {}
    for work, store in ((each, x) for each in loop.passes for x in each.stores):
        value, target = work.values[store.value], loop.buffers[store.buffer]
        if target.kind == "replayed" and isinstance(value, Load) and work.width == target.width:
            is_alike = loop.buffers[value.buffer] == replace(target, kind="carry")
            if is_alike and (value.start, value.strides) == (store.start, store.strides):
                found[value.buffer] = store.buffer
    return found


class _Strip:
    """Emits the code for a strip that has `lanes` places of the lane axis, and starts at `firsts`."""

    def __init__(self, b: Any, loop: Loop, lane_axis: int | None, lanes: int, firsts: Sequence[Any]) -> None:
        self.b, self.loop, self.lane_axis, self.lanes, self.firsts = b, loop, lane_axis, lanes, firsts
        self.sizes = loop.strips or ()
        self.addresses, self.memory, self.steps, reverse, self.row, _ = b.function.args
        self.reverse = b.icmp_signed("!=", reverse, I64(0))
        self.floats = 0
        restored = [carry for carry, _ in loop.kept if loop.replay]
        self.carries = [k for k, x in enumerate(loop.buffers) if x.kind == "carry" and k not in restored]
        self.kinds = {k: buffer.kind for k, buffer in enumerate(loop.buffers)}
        self.own: dict[int, tuple[Any, int]] = {}  # a buffer's start in `memory`, and its copies' stride
        self.in_place = _replayed_in_place(loop)
        for index, buffer in enumerate(loop.buffers):
            if buffer.kind in PRIVATE and index not in self.in_place:
                halves = 2 if buffer.kind == "carry" and not loop.may_overwrite(index, index) else 1
                copies = STRETCH + 2 if buffer.kind == "replayed" else halves
                self._allocate(index, self._in_memory(index, buffer.width), copies)
        self.own |= {carry: self.own[replayed] for carry, replayed in self.in_place.items()}
        self.staged: dict[tuple[Access, tuple[int, ...]], Access] = {}
        self.opening: list[Pass] = []  # these run before the first step, and the next after the last
        self.closing: list[Pass] = []

    def _allocate(self, buffer: int, size: int, copies: int = 1) -> None:
        self.own[buffer] = self.b.gep(self.memory, [I64(self.floats)]), row_stride(size) * (copies > 1)
        self.floats += copies * row_stride(size)

    def _in_memory(self, buffer: int, columns: int) -> int:
        """The distance in `memory` between two of a strip's columns that are this far apart in a buffer."""
        strides = self.loop.buffers[buffer].strip_strides
        for stride, size in sorted(zip(strides, self.sizes, strict=True), reverse=True):
            if stride:
                columns = columns // (stride * size) * stride + columns % stride
        return columns * (self.lanes if self.lane_axis is not None and strides[self.lane_axis] else 1)

    def _local(self, work: Pass) -> Pass:
        """The strip's part of a pass, with each access as it is in `memory` if its columns are there."""
        count, axis = len(self.sizes), self.lane_axis
        own = (min(n, self.lanes) if k == axis else 1 for k, n in enumerate(work.shape[:count]))
        shape = *own, *work.shape[count:]

        def moved(access: Access) -> Access:
            kind = self.kinds.get(access.buffer)
            if kind in PRIVATE:
                along = (int(k == axis and x > 0) for k, x in enumerate(access.strides[:count]))
                strides = *along, *(self._in_memory(access.buffer, x) for x in access.strides[count:])
                return replace(access, start=self._in_memory(access.buffer, access.start), strides=strides)
            if kind in ("shared", "sequence") and axis is not None and access.strides[axis]:
                return self._staged(access, shape, axis)
            return access

        return replace(work.with_accesses(moved), shape=shape)

    def _staged(self, access: Access, shape: tuple[int, ...], lane_axis: int) -> Access:
        """Columns that are the same at all steps move into `memory`, where they lie along the lane axis."""
        if (access, shape) not in self.staged:
            sizes = tuple(size if stride else 1 for size, stride in zip(shape, access.strides, strict=True))
            strides, size = [0] * len(shape), 1
            for axis in (lane_axis, *reversed(range(len(shape)))):
                if sizes[axis] > 1 and not strides[axis]:
                    strides[axis], size = size, size * sizes[axis]
            buffer = len(self.loop.buffers) + len(self.staged)
            self._allocate(buffer, size)
            self.staged[access, shape] = replace(access, buffer=buffer, start=0, strides=tuple(strides))
            first = access if isinstance(access, Load) else Constant(0.0)
            self.opening.append(Pass(sizes, (first,), (Store(0, buffer, 0, "set", tuple(strides)),)))
            if isinstance(access, Store):
                total = Load(buffer, 0, tuple(strides))
                self.closing.append(Pass(sizes, (total,), (replace(access, value=0),)))
        return self.staged[access, shape]

    def _tensor(self, buffer: int, time: Any = None, end: int = 0) -> Any:
        """This row of a buffer's tensor."""
        b, own = self.b, self.loop.buffers[buffer]
        fields = [b.load(b.gep(self.addresses, [I64(FIELDS * buffer + k)])) for k in (end, 2, 3)]
        if time is None:
            offset = I64(0) if own.kind == "shared" else b.mul(self.row, I64(own.width))
        else:
            offset = b.add(b.mul(time, fields[1]), b.mul(self.row, fields[2]))
        return b.gep(b.inttoptr(fields[0], _FLOATS), [offset])

    def _pointer(self, access: Access, t: Any, half: Any, outside: Any = None) -> Any:
        b, kind = self.b, self.kinds.get(access.buffer)
        if access.buffer in self.own:
            (start, size), copy = self.own[access.buffer], I64(0)
            if kind == "replayed" or access.buffer in self.in_place:
                copy = b.add(b.urem(t, I64(STRETCH)), I64(1))  # there is a spare slice at either end
                if kind == "carry" and isinstance(access, Store) and not outside:
                    copy = b.add(copy, b.select(self.reverse, I64(1), I64(-1)))
            elif kind == "carry":
                copy = b.xor(half, I64(int(isinstance(access, Store))))
            return b.gep(start, [b.mul(copy, I64(size))])
        pointer = outside or self._tensor(access.buffer, t if kind == "step" else None)
        for first, stride in zip(self.firsts, access.strides, strict=False):
            pointer = b.gep(pointer, [b.mul(first, I64(stride))])
        return pointer

    def _run(
        self, work: Pass, t: Any = None, half: Any = None, outside: Any = None, descends: bool = False
    ) -> None:
        gradients = self.carries if self.loop.replay else ()
        pointer_of = functools.partial(self._pointer, t=t, half=half, outside=outside)
        Nest(self.b, work, pointer_of, None, gradients, self._crossed, descends).emit()

    def _crossed(self, store: Store) -> list[Any]:
        """Where this strip lies along each axis on which other strips have terms for the same columns."""
        crossed = [first for first, stride in zip(self.firsts, store.strides, strict=False) if not stride]
        return crossed if self.kinds.get(store.buffer) == "step" else []

    def _copy(self, carry: int, tensor: Any, half: Any, inward: bool, t: Any = None) -> None:
        """Copy between a row of a tensor, and the half of a carry that the next step reads."""
        buffer, (source, target) = self.loop.buffers[carry], (_OUTSIDE, carry)[:: 1 if inward else -1]
        strips = [(n if x else 1, 0, x) for n, x in zip(self.sizes, buffer.strip_strides, strict=True)]
        cuts = [1, *sorted(cut for n, _, step in strips if step for cut in (step, n * step)), buffer.width]
        between = [(outer // inner, 0, inner) for inner, outer in zip(cuts[::2], cuts[1::2], strict=True)]
        work = Pass((buffer.width,), (Load(source, 0, (1,)),), (Store(0, target, 0, "set", (1,)),))
        work = self._local(work.rearranged([*strips, *reversed(between)]))
        self._run(work, t, self.b.xor(half, I64(int(inward))), tensor)

    def _prefetch(self, passes: Sequence[Pass], t: Any) -> None:
        lines: dict[tuple[int, tuple[int, ...], int], Access] = {}
        for work, access in ((each, x) for each in passes for x in each.accesses):
            axes = [range(0, n * x, x) for n, x in zip(work.shape, access.strides, strict=True) if x]
            if self.kinds.get(access.buffer) == "step" and math.prod(map(len, axes)) <= _MOST_PREFETCHED:
                for line in {(access.start + sum(steps)) // LINE for steps in itertools.product(*axes)}:
                    lines[access.buffer, access.strides[: len(self.sizes)], line] = access
        for (_, _, line), access in lines.items():
            emit_prefetch(self.b, self.b.gep(self._pointer(access, t, None), [I64(line * LINE)]))

    @contextlib.contextmanager
    def _counting(self, first: Any, count: Any, backwards: Any) -> Iterator[tuple[Any, Any]]:
        """A loop that yields the turns it has taken, and a number from `first` to `first + count - 1`."""
        b = self.b
        with cgutils.for_range(b, count) as loop:
            place = b.select(backwards, b.sub(b.sub(count, I64(1)), loop.index), loop.index)
            yield loop.index, b.add(first, place)

    def _stretch(self, passes: _Passes, first: Any, count: Any, backwards: Any, half: Any) -> None:
        """Run these passes at each of `count` steps."""
        b = self.b
        with self._counting(first, count, backwards) as (taken, t):
            ahead = b.add(t, b.select(backwards, I64(-_STEPS_AHEAD), I64(_STEPS_AHEAD)))
            self._prefetch([local for _, local in passes], ahead)
            # Passes over the whole state go up and down in turn, so each begins with what is still cached.
            wide = [work for work, _ in passes if work.width >= self.loop.widest_carry.width]
            for work, local in passes:
                once = self.loop.buffers[work.stores[0].buffer].kind not in PRIVATE
                lacking = [x for x, size in zip(self.firsts, work.shape, strict=False) if size == 1 and once]
                with contextlib.ExitStack() as conditions:
                    for place in lacking:
                        conditions.enter_context(b.if_then(b.icmp_signed("==", place, I64(0))))
                    self._run(local, t, b.and_(b.add(half, taken), I64(1)), descends=work in wide[1::2])

    def _passes(self, stages: Sequence[Stage]) -> _Passes:
        """A carry that lives in its replayed buffer needs no store to copy it there."""
        passes, saved = (work for stage in stages for work in stage.passes), self.in_place.values()
        needed = (replace(p, stores=tuple(x for x in p.stores if x.buffer not in saved)) for p in passes)
        return [(work, self._local(work)) for work in needed if work.stores]

    def emit(self) -> int:
        """Returns the floats of `memory` that the strip needs."""
        b, loop = self.b, self.loop
        replay, passes = self._passes(loop.replay), self._passes(loop.stages)
        for work in self.opening:
            self._run(work)
        for carry in self.carries:
            self._copy(carry, self._tensor(carry), I64(0), inward=True)
        half = cgutils.alloca_once_value(b, I64(0))
        stretches = b.udiv(b.add(self.steps, I64(STRETCH - 1)), I64(STRETCH))
        with self._counting(I64(0), stretches, self.reverse) as (_, stretch):
            first = b.mul(stretch, I64(STRETCH))
            left = b.sub(self.steps, first)
            count = b.select(b.icmp_signed("<", left, I64(STRETCH)), left, I64(STRETCH))
            for carry, kept in loop.kept:
                read = I64(0) if replay else b.load(half)
                earliest = b.select(self.reverse, first, b.add(first, b.sub(count, I64(1))))  # in a replay
                self._copy(carry, self._tensor(kept, stretch), read, bool(replay), earliest)
            if replay:
                self._stretch(replay, first, count, b.not_(self.reverse), I64(0))
            self._stretch(passes, first, count, self.reverse, b.load(half))
            b.store(b.and_(b.add(b.load(half), count), I64(1)), half)
        for carry in self.carries:
            self._copy(carry, self._tensor(carry, end=1), b.load(half), inward=False)
        for work in self.closing:
            self._run(work)
        return self.floats
