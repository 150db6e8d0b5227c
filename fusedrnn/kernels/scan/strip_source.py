"""Prints a loop that has strips. A program carries one strip through all the steps, with no grid barrier.

load the carries, the sums over time and the loop's constants that fit in registers
for each stretch:
    copy the carries to their kept buffers or, in backward, back from them and replay the stretch
    for each step:  load its inputs, and run its passes
store the carries and the sums
"""

import functools
import math
from collections.abc import Sequence

from fusedrnn.kernels.scan.axes_source import AxesPrinter
from fusedrnn.kernels.scan.source import PLAIN
from fusedrnn.kernels.scan.spans import Span
from fusedrnn.kernels.scan.strips import SLICES, Strips
from fusedrnn.records.loops import STRETCH, Load, Pass, Stage


class StripPrinter(AxesPrinter):
    @property
    def strips(self) -> Strips:
        assert self.schedule.strips is not None
        return self.schedule.strips

    @functools.cached_property
    def in_registers(self) -> list[Span]:
        """The pieces of the carries and of the sums over time that every pass sees whole, and alike."""
        views = {
            (self.view(access, work), bool(self.chunked(work)))
            for work in self.schedule.loop.passes
            for access in work.accesses
        }
        stores = (self.view(store, work) for work in self.schedule.loop.passes for store in work.stores)
        return [
            span
            for span in dict.fromkeys(stores)
            if self.kind(span) in ("carry", "sequence")
            and not span.overlaps(x for x, chunked in views if chunked or self._differ(span, x))
        ]

    def _differ(self, span: Span, other: Span) -> bool:
        return span.elements != other.elements if self.kind(span) == "carry" else span != other

    def _name_pointers(self) -> None:
        """Point each name at this strip's copy of its buffer."""
        blocks, given = self.tiles.STRIP, self.schedule.given
        counts, (starts, _) = self.strips.counts(blocks), self.strips.own_memory(blocks)
        for axis, block in enumerate(blocks):
            self.line(f"strip{axis} = tl.program_id(0) // {math.prod(counts[axis + 1 :])} % {counts[axis]}")
            self.line(f"first{1 + axis} = strip{axis} * {block}")
        for index, buffer in enumerate(self.schedule.loop.buffers):
            copy = "0"
            for axis in self.strips.copied[index]:
                copy = f"({copy} * {counts[axis]} + strip{axis})"
            slices = "T" if buffer.kind == "step" else SLICES.get(buffer.kind, 1)
            place = given.index(index) if index in given else len(given)
            offset = f"B * {starts.get(index, 0)} + B * {slices} * {buffer.width} * {copy}"
            self.line(f"b{index}_ptr = buffers[{place}] + ({offset})")

    def _all_steps(self) -> None:
        loop = self.schedule.loop
        self.name_tile_rows("first_row")
        self.line("taken = tl.zeros((), tl.int32)")
        self._load_registers()
        self.line(f"stretches = tl.cdiv(T, {STRETCH})")
        with self.block(f"for number in tl.range(stretches, {PLAIN})"):
            self.line("stretch = time_of(number, stretches, reverse)")
            self.line(f"count = tl.minimum(T - stretch * {STRETCH}, {STRETCH}).to(tl.int32)")
            if loop.replay:
                self.line("step = tl.full((), 1, tl.int32)")  # an odd step writes the carries' first half
                self._step(self.strips.keeping)
                self.barrier()  # the last stretch has finished with the replayed buffers
                self._stretch(loop.replay, "0", "1 - reverse")
                self.barrier()
            else:
                self.line("step = taken")
                self._step(self.strips.keeping)
            self._stretch(loop.stages, "taken", "reverse")
            self.line("taken += count")
        self.line("step = T - 1")
        for span in self.in_registers:
            if span.buffer in self.schedule.given:
                super().store(span, "", self.totals.get(span) or self.known[span])

    def _load_registers(self) -> None:
        for span in self.in_registers:
            first = self.load_source(span, "", "rows") if span.buffer in self.schedule.given else None
            variables = self.known if self.kind(span) == "carry" else self.totals
            variables[span] = self.assign(first or f"tl.zeros({self.shape(span)}, tl.float32)", "held")
        self._load_inputs(self.schedule.loop.passes, "shared", "sequence")
        self.barrier()  # every warp must read the first values before one writes over them

    def _load_inputs(self, passes: Sequence[Pass], *kinds: str) -> None:
        """Start these loads together, so that they share one trip to memory."""
        for work in (work for work in passes if not self.chunked(work)):
            for span in (self.view(value, work) for value in work.values if isinstance(value, Load)):
                if self.kind(span) in kinds and span.buffer not in self.schedule.written:
                    self.load(span, "")

    def _stretch(self, stages: Sequence[Stage], first_step: str, reverse: str) -> None:
        passes = [work for stage in stages for work in stage.passes]
        with self.block(f"for turn in tl.range(count, {PLAIN})"):
            self.line(f"t = stretch * {STRETCH} + time_of(turn, count, {reverse})")
            self.line(f"step = {first_step} + tl.cast(turn, tl.int32)")
            self._load_inputs(passes, "step")
            self._step(passes)

    def _step(self, passes: Sequence[Pass]) -> None:
        """Print the passes, and give the carries their new values."""
        self.carried, before = {}, dict(self.known)
        for work in passes:
            self.print_shaped(work)
        for span in self.in_registers:
            if value := self._held(span, self.carried):
                self.line(f"{before[span]} = tl.broadcast_to({value}, {self.shape(span)})")
        self.known = before
        # The next step uses the same memory again, if anything but a replayed value has gone through it.
        reused = {store.buffer for work in passes for store in work.stores}
        loads = (x for x in self._ever_loaded if x.buffer in reused and x not in self.in_registers)
        stores = (x for x in self.carried if x not in self.in_registers)
        if any(self.kind(span) != "replayed" for span in (*loads, *stores)):
            self.barrier()

    def store(self, span: Span, columns: str | None, value: str) -> None:
        if span.overlaps(self.in_registers):
            self.carried[span] = value
        else:
            super().store(span, columns, value)
