"""Which columns of which buffers a loop reads and writes."""

from collections.abc import Iterable
from typing import NamedTuple

from fusedrnn.records.loops import Load, Loop, Pass, Product, Store


class Axis(NamedTuple):
    """An axis of a pass, as a tile holds it."""

    dimension: int  # of the tile
    size: int
    stride: int
    block: int  # the places that the tile has room for

    @property
    def whole(self) -> bool:
        """Whether the tile has the same places in every strip and chunk."""
        return 1 < self.size <= self.block


class Span(NamedTuple):
    """Some adjacent columns of a buffer or, with `axes`, those among them that a tile holds."""

    buffer: int
    start: int
    width: int
    axes: tuple[Axis, ...] | None = None

    @property
    def elements(self) -> "Span":
        """Equal for spans whose tiles have the same elements in the same order, along any dimensions."""
        axes = self.axes and tuple(x._replace(dimension=0) if x.whole else x for x in self.axes)
        return self._replace(axes=axes)

    def overlaps(self, others: Iterable["Span"]) -> bool:
        beside = (other for other in others if other.buffer == self.buffer)
        return any(-other.width < other.start - self.start < self.width for other in beside)


def span_of(access: Load | Store, work: Pass) -> Span:
    return Span(access.buffer, access.start, len(work.span(access)))


def loaded(*passes: Pass) -> list[Span]:
    """The spans that the passes load, in order, each once."""
    spans = (span_of(value, work) for work in passes for value in work.values if isinstance(value, Load))
    return list(dict.fromkeys(spans))


def stored(*passes: Pass, mode: str | None = None) -> list[Span]:
    """The spans that the passes write, in any mode or in the given one."""
    spans = (span_of(store, work) for work in passes for store in work.stores if mode in (None, store.mode))
    return list(dict.fromkeys(spans))


def products_of(loop: Loop) -> list[Product]:
    return [product for stage in loop.stages for product in stage.products]


def written_buffers(loop: Loop) -> set[int]:
    return {span.buffer for span in stored(*loop.passes)} | {each.result for each in products_of(loop)}
