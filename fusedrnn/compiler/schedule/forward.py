"""The forward loop of a graph."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler import masks
from fusedrnn.compiler.expressions import Expr, Source
from fusedrnn.compiler.graph import Graph
from fusedrnn.compiler.schedule import saving
from fusedrnn.compiler.schedule.before import Before, with_products_before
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

    @property
    def only_for_products(self) -> frozenset[Source]:
        return self.saved.only_for_products

    @functools.cached_property
    def kept(self) -> list[Source]:
        """The buffers that backward needs, in the order in which a call returns them."""
        return sorted([*self.saved.rows, *self.saved.before])


def schedule_forward(
    graph: Graph, variant: Variant, choose_saved: saving.Strategy = saving.least_memory
) -> Forward:
    if not variant.keep:
        graph = graph._replace(grad_states=(), gradients=(), matrix_gradients=(), tallies=())
    graph, before = with_products_before(graph) if variant.hoist else (graph, ())
    widths = {Source("before", k): each.matrix.width for k, each in enumerate(before)}
    saved = choose_saved(graph, widths)

    outputs = {Source("output", k): row for k, row in enumerate(graph.outputs)}
    widths |= {source: ex.width_of(row) for source, row in (outputs | saved.rows).items()}
    buffers = {source: Buffer("step", width) for source, width in widths.items()}
    buffers[masks.MASKS] = Buffer("step", len(masks.MASKS_BY_FLAGS[0]))
    for index, (kind, width) in enumerate(graph.inputs):
        if kind == "state":
            buffers[Source("carry", index)] = Buffer("carry", width)
        elif kind in ("step", "sequence", "shared"):
            buffers[Source("input", index)] = Buffer(kind, width)

    masking = masks.Masking(variant.masked)

    def read_state(expr: Expr) -> Expr | None:
        if not isinstance(expr, ex.Load) or graph.kind_loaded(expr) != "state":
            return None
        return masking.where(
            masks.READS, ex.load(Source("carry", expr.source.number), expr.start, expr.width)
        )

    loop, value = LoopBuilder(buffers.__getitem__), ex.rewriter(read_state)
    for target, row in saved.rows.items():
        # Where a step has no gradient, that zero must not meet a NaN in a product.
        loop.write(target, tuple(masking.where(masks.LEARNS, value(piece)) for piece in row))
    for index, row in enumerate(graph.new_states):
        loop.write(Source("carry", index), masking.carried(index, tuple(map(value, row))))
    for target, row in outputs.items():
        loop.write(target, tuple(masking.where(masks.ACTIVE, value(piece)) for piece in row))
    return Forward(graph, buffers, before, saved, loop.build())
