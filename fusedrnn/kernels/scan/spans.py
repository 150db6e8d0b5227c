"""Which columns of which buffers a loop reads and writes."""

from collections.abc import Iterable
from typing import NamedTuple

from fusedrnn.records.loops import Load, Loop, Pass, Product, Store


class Span(NamedTuple):
    """Some adjacent columns of a buffer."""

    buffer: int
    start: int
    width: int

    def overlaps(self, others: Iterable["Span"]) -> bool:
        return any(
            other.buffer == self.buffer and -other.width < other.start - self.start < self.width
            for other in others
        )


def span_of(access: Load | Store, work: Pass) -> Span:
    one_column = access.broadcast if isinstance(access, Load) else access.mode == "sum"
    return Span(access.buffer, access.start, 1 if one_column else work.width)


def loaded(*passes: Pass) -> list[Span]:
    """The spans that the passes load, in order, each once."""
    spans = (span_of(value, work) for work in passes for value in work.values if isinstance(value, Load))
    return list(dict.fromkeys(spans))


def stored(*passes: Pass, mode: str | None = None) -> list[Span]:
    """The spans that the passes write, in any mode or in the given one."""
    spans = (span_of(store, work) for work in passes for store in work.stores if mode in (None, store.mode))
    return list(dict.fromkeys(spans))


def passes_of(loop: Loop) -> list[Pass]:
    return [work for stage in loop.stages for work in stage.passes]


def products_of(loop: Loop) -> list[Product]:
    return [product for stage in loop.stages for product in stage.products]


def written_buffers(loop: Loop) -> set[int]:
    return {span.buffer for span in stored(*passes_of(loop))} | {each.result for each in products_of(loop)}
