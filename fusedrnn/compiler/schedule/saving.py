"""Chooses what the forward loop saves. Backward works all else out again.

Forward saves the state that each step read, and each sum. It also saves either the result of each product
or the activations of those, whichever is smaller.

A state that is larger than a step's inputs and outputs is not saved for all steps. Backward then replays
forward for a stretch of steps at a time, and it is the replay that saves, into memory that stays cached.
"""

from typing import NamedTuple, cast

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Load, Row, Source
from fusedrnn.compiler.graph import Graph, whole
from fusedrnn.compiler.schedule.before import as_step_input
from fusedrnn.records.loops import CHEAP

# The activations have a buffer of their own, which then has the layout of a product and can take its memory.
# So do single numbers, such as a norm's sums, which would put the vectors beside them across cache lines.
ACTIVATIONS, _VALUES, _NUMBERS = (Source("saved", number) for number in range(3))
_COSTLY = ex.Slice | ex.Sum | ex.Reduce


class Saved(NamedTuple):
    rows: dict[Source, Row]  # what forward writes to each buffer
    before: frozenset[Source]  # the products of the inputs that backward reads too
    loads: dict[Expr, Expr]  # for a value of forward's, what backward reads in its place
    operands: dict[Row, Load]  # where the operand of each matrix's gradient is
    only_for_products: frozenset[Source]  # these buffers may have the products' dtype


def least_memory(graph: Graph, before: dict[Source, int]) -> Saved:
    """`before` has the width of each product of an input."""

    def size(saved: Saved) -> int:
        return sum(map(ex.width_of, saved.rows.values())) + sum(before[source] for source in saved.before)

    return min((_saving(graph, activations) for activations in (True, False)), key=size)


def for_replay(graph: Graph, before: dict[Source, int]) -> Saved:
    """Saves all that is not cheap. Each value has a buffer of its own, since each may have other axes."""
    roots = [piece for row in graph.backward_rows() for piece in row]
    gradients = ex.derived_from(roots, lambda x: graph.result_of(x) is not None)
    sources, loads = dict[Expr, Source](), dict[Expr, Expr]()

    def note(expr: Expr) -> Expr | None:
        costly = isinstance(expr, _COSTLY) or (isinstance(expr, ex.Apply) and expr.op not in CHEAP)
        held, start = expr, 0
        if isinstance(expr, Load) and graph.kind_loaded(expr) == "state":
            held, start = ex.load(expr.source, 0, graph.inputs[expr.source.number].width), expr.start
        elif expr in gradients or not costly:
            return None
        loads[expr] = ex.load(sources.setdefault(held, Source("saved", len(sources))), start, expr.width)
        return expr

    graph.with_backward(ex.rewriter(note))
    rows: dict[Source, Row] = {source: (held,) for held, source in sources.items()}
    operands = {row: cast(Load, row[0]) for _, row, _ in graph.matrix_gradients}  # each is a step's input
    return Saved(rows, frozenset(before), loads, operands, frozenset())


def _saving(graph: Graph, activations: bool) -> Saved:
    roots = [piece for row in graph.backward_rows() for piece in row]
    gradients = ex.derived_from(roots, lambda x: graph.result_of(x) is not None)
    needed: dict[Expr, tuple[Expr, int]] = {}  # each value, with what holds it and its start in that
    before: set[Source] = set()

    def note(expr: Expr) -> Expr | None:
        if expr in gradients:
            return None
        if isinstance(expr, Load) and graph.kind_loaded(expr) == "state":
            needed[expr] = ex.load(expr.source, 0, graph.inputs[expr.source.number].width), expr.start
        elif isinstance(expr, Load) and expr.source.role == "before":
            before.add(expr.source)
        elif isinstance(expr, ex.Slice) and not activations:
            needed[expr] = ex.Slice(expr.operands, expr.operands[0].width, 0), expr.start
        elif isinstance(expr, _COSTLY) or (activations and _activated_column(expr) is not None):
            needed[expr] = expr, 0
        else:
            return None
        return expr

    visit = ex.rewriter(note)
    for root in roots:
        visit(root)

    columns = {held: _activated_column(held) for held, _ in needed.values()}
    rows = {
        ACTIVATIONS: tuple(
            sorted((x for x in columns if columns[x] is not None), key=lambda x: columns[x] or 0)
        ),
        _VALUES: tuple(x for x in columns if columns[x] is None and x.width > 1),
        _NUMBERS: tuple(x for x in columns if columns[x] is None and x.width == 1),
    }
    places = {
        x: ex.load(source, start, x.width) for source, row in rows.items() for start, x in ex.placed(row)
    }
    loads = {x: ex.select(places[held], start, x.width) for x, (held, start) in needed.items()}

    operands, own = dict[Row, Load](), set[Source]()
    for _, row, _ in graph.matrix_gradients:
        if found := operands.get(row) or as_step_input(graph, row) or (len(row) == 1 and places.get(row[0])):
            operands[row] = found
        else:
            source = Source("saved", len(rows))
            rows[source], operands[row] = row, whole(source, row)
            own.add(source)
    rows = {source: row for source, row in rows.items() if row}
    return Saved(rows, frozenset(before), loads, operands, frozenset(own))


def _activated_column(expr: Expr) -> int | None:
    """For a costly function of a product, with only cheap work between the two: the product's column."""
    if not isinstance(expr, ex.Apply) or expr.op in CHEAP:
        return None
    seen, pending = set(), list(expr.operands)
    while pending:
        part = pending.pop()
        if isinstance(part, ex.Slice) or (isinstance(part, Load) and part.source.role == "before"):
            return part.start
        if isinstance(part, ex.Apply) and part.op in CHEAP and part not in seen:
            seen.add(part)
            pending += part.operands
    return None
