"""A product of a step's input is computed for all steps at once, before the loop."""

from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Load, Matrix, Row, Source
from fusedrnn.compiler.graph import Gradient, Graph


class Before(NamedTuple):
    operand: Load
    matrix: Matrix


def as_step_input(graph: Graph, row: Row) -> Load | None:
    """The load of a step's input, if that is all the row is."""
    first = row[0]
    return first if len(row) == 1 and isinstance(first, Load) and graph.kind_loaded(first) == "step" else None


def product_after(graph: Graph, gradient: Gradient) -> ex.Product | None:
    """The product that a gradient is, if that can be computed for all steps at once, after the loop."""
    row, each_step = gradient.row, graph.inputs[gradient.input].kind == "step"
    product = ex.product_under(row[0]) if each_step and len(row) == 1 else None
    return product if product is not None and product.width == row[0].width else None


def multiplies_in_loop(graph: Graph) -> bool:
    """Whether a product is left for either loop, in a graph whose products of inputs have been taken out."""
    products = [product_after(graph, each) for each in graph.gradients]
    rest = (x._replace(row=p.operands) if p else x for x, p in zip(graph.gradients, products, strict=True))
    if not all(as_step_input(graph, each.operand) for each in graph.matrix_gradients):
        return True
    return any(isinstance(x, ex.Product) for x in graph._replace(gradients=tuple(rest)).expressions())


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
