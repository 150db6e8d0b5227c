"""Prints passes that have shapes and strides, for a program that owns whole rows or strips of them.

Every tile has the same dimensions: the rows, then a pass's axes, then ones. A pass that is too large for one
tile loops over chunks. A value stays in registers for a later pass that sees its columns through the same
sizes and strides. Any other goes through memory, behind a barrier among the program's warps.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from fusedrnn.kernels.runtime.tiling import power_of_two
from fusedrnn.kernels.scan.primitives import SOURCE
from fusedrnn.kernels.scan.schedule import Phase
from fusedrnn.kernels.scan.source import PLAIN, KernelPrinter
from fusedrnn.kernels.scan.spans import Axis, Span, span_of
from fusedrnn.records.loops import PRIVATE, Load, Pass, Store

# For each mode of a store: the value of no terms, the function that reduces an axis, and the primitive that
# joins two chunks.
_SUM = "0.0", "tl.sum({}, {}, keep_dims=True)", "add"
_REDUCTIONS = {"set": _SUM, "add": _SUM, "sum": _SUM, "max": ('float("-inf")', "largest({}, {})", "maximum")}


class AxesPrinter(KernelPrinter):
    @functools.cached_property
    def rank(self) -> int:
        return 1 + max(len(work.shape) for work in self.schedule.loop.passes)

    def axes(self, work: Pass) -> list[Axis]:
        """A pass's axes, with no strides. The strip has its part of a tile, and then the innermost axes."""
        blocks, room = {}, self.tiles.PASS_COLUMNS
        strip = dict(enumerate(self.tiles.STRIP))
        for number in *strip, *reversed(range(len(strip), len(work.shape))):
            blocks[number] = min(power_of_two(work.shape[number]), strip.get(number, max(room, 1)))
            room //= blocks[number]
        return [Axis(1 + number, size, 0, blocks[number]) for number, size in enumerate(work.shape)]

    def chunked(self, work: Pass) -> list[Axis]:
        return [axis for axis in self.axes(work)[len(self.tiles.STRIP) :] if axis.block < axis.size]

    def view(self, access: Load | Store, work: Pass) -> Span:
        """A strip axis of size 1 stays in a store that all strips share, so that only the first makes it."""
        span = span_of(access, work)
        common = isinstance(access, Store) and self.kind(span) not in PRIVATE
        axes = (
            axis._replace(stride=stride)
            for axis, stride in zip(self.axes(work), access.strides, strict=True)
            if (stride if axis.size > 1 else common and axis.dimension <= len(self.tiles.STRIP))
        )
        return span._replace(axes=tuple(axes))

    def shape(self, span: Span) -> tuple[int, ...]:
        blocks = {axis.dimension: axis.block for axis in span.axes or ()}
        return self.tiles.PASS_ROWS, *(blocks.get(dimension, 1) for dimension in range(1, self.rank))

    def name_tile_rows(self, first: str) -> None:
        self.line(f"rows = {first} + {self._range(0, self.tiles.PASS_ROWS)}")
        self.line("present = rows < B")

    def _range(self, dimension: int, count: int) -> str:
        index = ", ".join(":" if each == dimension else "None" for each in range(self.rank))
        return f"tl.arange(0, {count})[{index}]"

    def _places(self, axis: Axis) -> str:
        places = self._range(axis.dimension, axis.block)
        return places if axis.whole else f"(first{axis.dimension} + {places})"

    def _inside(self, axes: Sequence[Axis]) -> list[str]:
        return [f"({self._places(axis)} < {axis.size})" for axis in axes]

    def _address(self, span: Span, row: str, columns: str | None) -> tuple[str, str]:
        if span.axes is None:  # a product's result
            return super()._address(span, row, columns)
        buffer, present = self.schedule.loop.buffers[span.buffer], "present"
        if buffer.kind == "shared":
            row, present = self._range(0, 1), f"({self._range(0, 1)} < 1)"
        length = self.schedule.row_lengths.get(buffer.kind, buffer.width)
        offsets = " + ".join([*(f"{self._places(x)} * {x.stride}" for x in span.axes), str(span.start)])
        mask = " & ".join([present, *self._inside(span.axes)])
        return f"b{span.buffer}_ptr + {row} * {length} + ({offsets})", mask

    def _held(self, span: Span, variables: dict[Span, str]) -> str | None:
        """A variable that has the span's value along other dimensions is reshaped."""
        if span in variables:
            return variables[span]
        for other, name in variables.items():
            if other.elements == span.elements:
                return self.assign(
                    f"tl.reshape(tl.broadcast_to({name}, {self.shape(other)}), {self.shape(span)})"
                )
        return None

    def fetch(self, span: Span) -> str:
        """The variable with a span's value, from registers if they have it."""
        if name := self._held(span, self.known):
            self.known[span] = name
        else:
            self.wait_for_warps([span], [])
        return self.load(span, "")

    def _passes_on_rows(self, phase: Phase) -> None:
        self.name_tile_rows("first_row + turn")
        for work in phase.passes:
            self.print_shaped(work)

    def print_shaped(self, work: Pass) -> None:
        """Stores that reduce along different chunked axes need different loops, so each gets its own."""
        chunked, groups = self.chunked(work), dict[tuple[Axis, ...], list[Store]]()
        for store in work.stores:
            reduced = tuple(axis for axis in chunked if not store.strides[axis.dimension - 1])
            groups.setdefault(reduced, []).append(store)
        # All that is the same in every chunk comes before the loops, and so do the barriers.
        loads = [self.view(value, work) for value in work.values if isinstance(value, Load)]
        for span in loads:
            if {axis.dimension for axis in chunked}.isdisjoint(axis.dimension for axis in span.axes or ()):
                self.fetch(span)
        if chunked:
            stores = [self.view(store, work) for store in work.stores]
            self.wait_for_warps([span for span in loads if span not in self.known], stores)
        others = groups.pop((), []) if len(groups) > 1 else []
        for reduced, members in groups.items():
            with self._chunks([axis for axis in chunked if axis not in reduced]):
                self._print_stores(work, members, reduced, others)
            others = []

    def _print_stores(
        self, work: Pass, stores: Sequence[Store], reduced: Sequence[Axis], others: Sequence[Store]
    ) -> None:
        """`stores` gather their terms over the chunks of `reduced`, and `others` are made in each chunk."""
        totals = {
            x: self.assign(f"tl.full({self.shape(self.view(x, work))}, {_REDUCTIONS[x.mode][0]}, tl.float32)")
            for x in (stores if reduced else ())
        }
        with self._chunks(reduced):
            names = self.print_values(work, lambda load: self.fetch(self.view(load, work)), self.rank)
            for store in *stores, *others:
                name = self._reduced(store, work, names[store.value])
                if total := totals.get(store):
                    self.line(f"{total} = {SOURCE[_REDUCTIONS[store.mode][2]].format(total, name)}")
                else:
                    self._write(store, work, name)
        for store, total in totals.items():
            self._write(store, work, total)

    @contextlib.contextmanager
    def _chunks(self, axes: Sequence[Axis]) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for x in axes:
                header = f"for first{x.dimension} in tl.range(0, {x.size}, {x.block}, {PLAIN})"
                loops.enter_context(self.block(header))
            yield

    def _reduced(self, store: Store, work: Pass, name: str) -> str:
        """The mask leaves out the padding, and spreads a value that is the same along an axis."""
        nothing, reduction, _ = _REDUCTIONS[store.mode]
        axes = [x for x in self.axes(work) if x.size > 1 and not store.strides[x.dimension - 1]]
        if axes:
            name = self.assign(f"tl.where({' & '.join(self._inside(axes))}, {name}, {nothing})")
        for axis in reversed(axes):
            name = self.assign(reduction.format(name, axis.dimension))
        return name

    def _write(self, store: Store, work: Pass, name: str) -> None:
        span = self.view(store, work)
        if span in self.totals:
            self.line(f"{self.totals[span]} += {name}")
            return
        if store.mode == "add":
            name = self.assign(f"{self.fetch(span)} + {name}")
        self.wait_for_warps([], [span])
        self.store(span, "", name)
