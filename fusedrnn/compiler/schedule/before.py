"""A product of a step's input is computed for all steps at once, before the loop."""

from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Load, Matrix, Row, Source
from fusedrnn.compiler.graph import Graph


class Before(NamedTuple):
    operand: Load
    matrix: Matrix


def as_step_input(graph: Graph, row: Row) -> Load | None:
    """The load of a step's input, if that is all the row is."""
    first = row[0]
    return first if len(row) == 1 and isinstance(first, Load) and graph.kind_loaded(first) == "step" else None


def with_products_before(graph: Graph) -> tuple[Graph, tuple[Before, ...]]:
    """The graph with a load of "before" k in place of each slice of product k, and those products."""
    found: dict[Before, int] = {}

    def replace(expr: Expr) -> Expr | None:
        product = ex.product_under(expr)
        operand = product and as_step_input(graph, product.operands)
        if not (isinstance(expr, ex.Slice) and product and operand):
            return None
        number = found.setdefault(Before(operand, product.matrix), len(found))
        return ex.load(Source("before", number), expr.start, expr.width)

    rewrite = ex.rewriter(replace)
    return graph.with_forward(rewrite).with_backward(rewrite), tuple(found)
