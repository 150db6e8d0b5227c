"""The forward loop of a graph."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler import masks
from fusedrnn.compiler.expressions import Expr, Row, Source
from fusedrnn.compiler.graph import Graph
from fusedrnn.compiler.schedule import saving
from fusedrnn.compiler.schedule.before import Before, multiplies_in_loop, with_products_before
from fusedrnn.compiler.schedule.loops import BoundLoop, LoopBuilder
from fusedrnn.records.loops import Buffer


class Variant(NamedTuple):
    masked: bool
    keep: bool  # whether there is a backward pass
    hoist: bool = True  # whether a product of an input is computed for all steps at once, before the loop


@dataclass(frozen=True, eq=False)
class Forward:
    graph: Graph  # after the passes that both loops need
    buffers: dict[Source, Buffer]
    before: tuple[Before, ...]
    saved: saving.Saved
    loop: BoundLoop
    masked: bool
    replayed: bool  # whether it is backward's replay that writes `saved.rows`

    @property
    def only_for_products(self) -> frozenset[Source]:
        return self.saved.only_for_products

    @functools.cached_property
    def written(self) -> list[Source]:
        """The buffers that the loop writes for backward."""
        return [x for x in self.buffers if x.role == ("kept" if self.replayed else "saved")]

    @functools.cached_property
    def kept(self) -> list[Source]:
        """The buffers that backward needs, in the order in which a call returns them."""
        return sorted([*self.written, *self.saved.before])


def schedule_forward(graph: Graph, variant: Variant) -> Forward:
    has_axes = graph.has_axes()
    if not variant.keep:
        graph = graph._replace(grad_states=(), gradients=(), matrix_gradients=(), tallies=())
    graph, before = with_products_before(graph) if variant.hoist else (graph, ())
    widths = {Source("before", k): each.matrix.width for k, each in enumerate(before)}
    by_strips = has_axes and not multiplies_in_loop(graph)
    replayed = by_strips and variant.keep and _has_large_state(graph)
    saved = (saving.for_replay if replayed else saving.least_memory)(graph, widths)

    outputs = {Source("output", k): row for k, row in enumerate(graph.outputs)}
    widths |= {source: ex.width_of(row) for source, row in (outputs | saved.rows).items()}
    buffers = {source: Buffer("step", width) for source, width in widths.items()}
    if replayed:
        buffers |= {source: Buffer("replayed", widths[source]) for source in saved.rows}
        buffers |= {Source("kept", k): Buffer("kept", ex.width_of(x)) for k, x in enumerate(graph.new_states)}
    buffers[masks.MASKS] = Buffer("step", len(masks.MASKS_BY_FLAGS[0]))
    for index, (kind, width) in enumerate(graph.inputs):
        if kind == "state":
            buffers[Source("carry", index)] = Buffer("carry", width)
        elif kind in ("step", "sequence", "shared"):
            buffers[Source("input", index)] = Buffer(kind, width)

    loop, masking = LoopBuilder(buffers.__getitem__, has_axes), masks.Masking(variant.masked)
    value = write_step(loop, graph, {} if replayed else saved.rows, masking, "carry")
    for target, row in outputs.items():
        loop.write(target, tuple(masking.where(masks.ACTIVE, value(piece)) for piece in row))
    kept = {Source("carry", x.number): x for x in buffers if x.role == "kept"}
    return Forward(graph, buffers, before, saved, loop.build(by_strips, kept), variant.masked, replayed)


def _has_large_state(graph: Graph) -> bool:
    timed = [*(x.width for x in graph.inputs if x.kind == "step"), *map(ex.width_of, graph.outputs)]
    return max(map(ex.width_of, graph.new_states)) > max(timed, default=0)


def write_step(
    loop: LoopBuilder, graph: Graph, saved: dict[Source, Row], masking: masks.Masking, role: str
) -> Callable[[Expr], Expr]:
    """Have a loop save these rows, and carry the states on in the buffers of this role.

    Returns a function that gives any value of forward as that loop computes it.
    """

    def read_state(expr: Expr) -> Expr | None:
        if not isinstance(expr, ex.Load) or graph.kind_loaded(expr) != "state":
            return None
        return masking.where(masks.READS, ex.load(Source(role, expr.source.number), expr.start, expr.width))

    value = ex.rewriter(read_state)
    for target, row in saved.items():
        # Where a step has no gradient, that zero must not meet a NaN in a product.
        loop.write(target, tuple(masking.where(masks.LEARNS, value(piece)) for piece in row))
    for index, row in enumerate(graph.new_states):
        loop.write(Source(role, index), masking.carried(Source(role, index), tuple(map(value, row))))
    return value
