"""Finds heads: parts of a loop that never meet, and that do the same work on different columns.

The kernel is then printed for the first head only, and the grid's third axis runs it for all of them at once.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fusedrnn.kernels.scan.spans import Span, span_of, written_buffers
from fusedrnn.records.loops import Load, Loop, Pass, Product, Stage, Store

_MOST_HEADS = 32  # each head needs an SM of its own

Work = list[tuple[int, Pass | Product]]  # each with the number of its stage


class Head(NamedTuple):
    """What a head uses in place of the first head's memory."""

    buffers: dict[int, tuple[int, int]]  # for a buffer: this head's buffer, and how far its columns are moved
    matrices: dict[int, int]
    further: dict[Span, int]  # how much further each span is moved, since one buffer may hold several values


class Heads(NamedTuple):
    first: Loop  # the first head's work, or the whole loop if it has no heads
    others: tuple[Head, ...] = ()


def fold_heads(loop: Loop, dtypes: Mapping[int, torch.dtype]) -> Heads:
    """`dtypes` are those of the given buffers. Heads share their code, so theirs must agree."""
    first, *rest = _separate_parts(loop) or [[]]
    others = [head for part in rest if (head := _as_head(loop, first, part)) is not None]
    if not 0 < len(others) == len(rest) < _MOST_HEADS:
        return Heads(loop)
    moves = ((buffer, own) for head in others for buffer, (own, _) in head.buffers.items())
    if any(dtypes.get(buffer) != dtypes.get(own) for buffer, own in moves):
        return Heads(loop)
    stages = (
        Stage(
            tuple(item for at, item in first if at == number and isinstance(item, Pass)),
            tuple(item for at, item in first if at == number and isinstance(item, Product)),
        )
        for number in range(len(loop.stages))
    )
    return Heads(Loop(loop.buffers, tuple(stages)), tuple(others))


def _separate_parts(loop: Loop) -> list[Work]:
    """The loop's work in as many parts as possible, such that none touches what another writes."""
    work: Work = [
        (at, item) for at, stage in enumerate(loop.stages) for item in stage.passes + stage.products
    ]
    written = written_buffers(loop)
    parts: list[tuple[set[int], set[Span]]] = []  # places in `work`, and the written memory that they touch
    for place, (_, item) in enumerate(work):
        spans = {span for span in _spans(loop, item) if span.buffer in written}
        met = [part for part in parts if any(span.overlaps(part[1]) for span in spans)]
        joined = {place}.union(*(part[0] for part in met)), spans.union(*(part[1] for part in met))
        parts = [part for part in parts if part not in met] + [joined]
    return [[work[place] for place in places] for places in sorted(sorted(part[0]) for part in parts)]


def _as_head(loop: Loop, first: Work, part: Work) -> Head | None:
    """How `part` follows from `first`, if it is the same work with buffers swapped and columns moved."""
    if [(at, _outline(item)) for at, item in first] != [(at, _outline(item)) for at, item in part]:
        return None
    head = Head({}, {}, {})
    for (_, model), (_, item) in zip(first, part, strict=True):
        for span, own in zip(_spans(loop, model), _spans(loop, item), strict=True):
            buffer, shift = head.buffers.setdefault(span.buffer, (own.buffer, own.start - span.start))
            further = head.further.setdefault(span, own.start - span.start - shift)
            moved = Span(buffer, span.start + shift + further, span.width)
            if own != moved or loop.buffers[buffer] != loop.buffers[span.buffer]:
                return None
        if isinstance(model, Product) and isinstance(item, Product):
            if head.matrices.setdefault(model.matrix, item.matrix) != item.matrix:
                return None
    # Spans that move by different amounts must lie apart in both heads.
    for (a, by_a), (b, by_b) in itertools.combinations(head.further.items(), 2):
        if by_a != by_b and (a.overlaps([b]) or a.overlaps([b._replace(start=b.start + by_b - by_a)])):
            return None
    # Two buffers of the first head may stand for the same one only where nothing is written.
    targets = [own for own, _ in head.buffers.values() if own in written_buffers(loop)]
    sources = [buffer for buffer in head.buffers if buffer in written_buffers(loop)]
    return head if len(set(targets)) == len(targets) == len(sources) else None


def _outline(item: Pass | Product) -> str:
    """What an item does, apart from where. This is text, in which 0.0 and -0.0 differ."""
    if isinstance(item, Product):
        return "product"
    steps = [
        dataclasses.replace(each, buffer=0, start=0) if isinstance(each, Load | Store) else each
        for each in (*item.values, *item.stores)
    ]
    return repr((item.width, steps))


def _spans(loop: Loop, item: Pass | Product) -> list[Span]:
    """The span of each of an item's accesses."""
    if isinstance(item, Product):
        return [Span(index, 0, loop.buffers[index].width) for index in (item.operand, item.result)]
    return [span_of(x, item) for x in (*item.values, *item.stores) if isinstance(x, Load | Store)]
