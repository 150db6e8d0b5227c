"""What the loss does not reach has no gradient, and sends no NaN back, as in a loop under autograd.

A result is a new state or an output, and goes by its place among those.
"""

from collections.abc import Iterable
from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Row
from fusedrnn.compiler.graph import Graph

Results = frozenset[int]

_LINEAR = frozenset(["add", "sub", "neg", "where"])


class Reach(NamedTuple):
    inputs: frozenset[int]  # those that get a gradient, the first states included
    dead: Results  # these have a gradient at no step
    idle: Results  # these may lack one at some steps


class Origins:
    """For each part of a graph's derivative, the results from whose gradients it is computed."""

    def __init__(self, graph: Graph) -> None:
        self.every = frozenset(range(len(graph.new_states) + len(graph.outputs)))
        self._of: dict[Expr, Results] = {}
        for expr in ex.in_order(piece for row in graph.backward_rows() for piece in row):
            own = [] if (result := graph.result_of(expr)) is None else [result]
            self._of[expr] = frozenset(own).union(*(self._of[x] for x in expr.operands))

    def __getitem__(self, expr: Expr) -> Results:
        return self._of[expr]

    def of_row(self, row: Row) -> Results:
        """A custom Function may return a gradient that it has not computed from any."""
        return frozenset().union(*(self[x] or self.every for x in row if not ex.is_constant(x, 0)))


def reach(graph: Graph, given: Results, stretches: Iterable[int], skips: bool) -> Reach:
    """Follow the gradients of the `given` results back.

    Args:
        stretches: the numbers of steps between one cut and the next, in the order in which backward runs.
        skips: a row may skip any of the steps, and the cuts with them.
    """
    origins, count = Origins(graph), len(graph.new_states)
    passes_to = [origins.of_row(row) for row in graph.grad_states]
    last, outputs = frozenset(k for k in given if k < count), frozenset(k for k in given if k >= count)
    states, ever, is_cut = last, frozenset[int](), False
    for index, steps in enumerate(stretches):
        if index:
            states, is_cut = states if skips else frozenset(), True
        for _ in range(steps):
            ever |= states | outputs
            earlier = frozenset(k for k in range(count) if passes_to[k] & (states | outputs))
            earlier |= states if skips else frozenset()
            if earlier == states:
                break
            states = earlier
    terms = [(each.input, each.row) for each in graph.gradients]
    terms += [(each.matrix.input, each.grad) for each in graph.matrix_gradients]
    inputs = states | {input for input, row in terms if origins.of_row(row) & ever}
    always = outputs | {k for k in last if not is_cut and passes_to[k] & (outputs | {k})}
    for _ in range(count + 1):  # the same loop then serves any number of steps
        ever |= given | {k for k in range(count) if passes_to[k] & ever}
    return Reach(inputs, dead=origins.every - ever, idle=ever - always)


def without_unreached(graph: Graph, dead: Results, idle: Results) -> Graph:
    """A zero in place of a missing gradient would make NaN of 0 * inf. So dead gradients are left out, and
    a product with an idle one is zero wherever that is."""
    origins = Origins(graph)

    def replace(expr: Expr) -> Expr | None:
        if not origins[expr]:
            return expr
        if isinstance(expr, ex.Load):
            return ex.constant(0, expr.width) if origins[expr] <= dead else expr
        operands = tuple(map(pruned, expr.operands))
        pairs = zip(expr.operands, operands, strict=True)
        zero = [ex.is_constant(new, 0) and bool(origins[old]) for old, new in pairs]
        op = expr.op if isinstance(expr, ex.Apply) else None
        if op in ("mul", "div"):
            side = 0 if op == "div" or origins[expr.operands[0]] else 1
            gradient, factor = expr.operands[side], expr.operands[1 - side]
            if zero[side] or (op == "mul" and any(zero)):
                return ex.constant(0, expr.width)
            may_be_infinite = not (origins[factor] or isinstance(ex.scalar_of(factor), ex.Constant))
            if may_be_infinite and origins[gradient] <= idle | dead:
                return ex.where(operands[side], expr.rebuilt(operands), 0)
        elif (op is None or op in _LINEAR) and ex.is_zero(operands[1:] if op == "where" else operands):
            return ex.constant(0, expr.width)
        return expr.rebuilt(operands)

    pruned = ex.rewriter(replace)
    graph = graph._replace(
        gradients=tuple(each for each in graph.gradients if origins.of_row(each.row) - dead),
        matrix_gradients=tuple(each for each in graph.matrix_gradients if origins.of_row(each.grad) - dead),
    )
    return graph.with_backward(pruned)
