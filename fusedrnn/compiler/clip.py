"""Kaldi's clipper, as expressions. A step may place it on any of its values.

A gradient that is not finite stays as it is, so that a `GradScaler` sees it.
"""

import math

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Row, Source, where
from fusedrnn.compiler.graph import Graph, Tally

LIMITS = Source("limits")  # the call's thresholds
CLIP_THRESHOLD, ZEROING_THRESHOLD = ex.load(LIMITS, 0, 1), ex.load(LIMITS, 1, 1)

_SHRINK = 2.0**-70  # after this factor, the square of any finite number is finite


def clipped(grad: Row, limit: Expr, by_element: bool, boundary: Expr | None = None) -> tuple[Row, Row]:
    """The limited gradient, and a `Tally`'s row. Where `boundary` is not 0, a large gradient is zeroed."""
    if by_element:  # as in Kaldi, this counts nothing
        clamped = [ex.apply("minimum", ex.apply("maximum", piece, -limit), limit) for piece in grad]
        finite = [ex.apply("abs", piece) < math.inf for piece in grad]
        return tuple(map(where, finite, clamped, grad)), ()

    def norm(scale: float) -> Expr:
        squares = (ex.total((piece * scale) * (piece * scale)) for piece in grad)
        return ex.apply("sqrt", sum(squares, ex.constant(0)))

    plain, shrunk = norm(1), norm(_SHRINK)

    def over_norm(threshold: Expr) -> Expr:
        return where(plain < math.inf, threshold / plain, threshold / shrunk * _SHRINK)

    over, zeroed = (shrunk < math.inf) * (over_norm(limit) <= 1), ex.constant(0)
    factor = where(over, over_norm(limit), 1)
    if boundary is not None:
        zeroed = boundary * (shrunk < math.inf) * (over_norm(ZEROING_THRESHOLD) < 1)
        factor = where(zeroed, 0, factor)
    return tuple(piece * factor for piece in grad), (over, zeroed)


def with_state_clipped(graph: Graph, by_element: bool) -> Graph:
    """The graph of a step that ends by placing the clip on its whole state."""
    grads = tuple(
        ex.load(Source("grad_state", k), 0, x.width) for k, x in enumerate(graph.inputs) if x.kind == "state"
    )
    limited, tally = clipped(grads, CLIP_THRESHOLD, by_element)

    def replace(expr: Expr) -> Expr | None:
        if isinstance(expr, ex.Load) and expr.source.role == "grad_state":
            return ex.select(limited[expr.source.number], expr.start, expr.width)
        return None

    graph = graph.with_backward(ex.rewriter(replace))
    return graph._replace(tallies=(Tally(0, tally),) if tally else ())
