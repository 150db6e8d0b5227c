"""The backward loop of a graph, and the sums and products that finish its gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusedrnn.compiler import clip, masks
from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Load, Matrix, Row, Source
from fusedrnn.compiler.graph import Graph
from fusedrnn.compiler.schedule.before import product_after
from fusedrnn.compiler.schedule.forward import Forward, write_step
from fusedrnn.compiler.schedule.loops import BoundLoop, LoopBuilder
from fusedrnn.compiler.schedule.unreached import Origins, Results, without_unreached
from fusedrnn.records.loops import Buffer
from fusedrnn.records.scan import NO_CLIP, VALUE

_TINY = 2.0**-100  # a smaller gradient would soon be a denormal, and those are slow on many CPUs


class BackwardVariant(NamedTuple):
    masked: bool
    state_clip: int  # the mode of a clip on the whole state, for a step that places none itself
    dead: Results = frozenset()  # these two are as in `unreached.Reach`
    idle: Results = frozenset()


class Term(NamedTuple):
    """One term of the gradient of `target`: `value`, times the matrix if there is one, summed to fit."""

    target: Load
    value: Source
    matrix: Matrix | None


class MatrixTerm(NamedTuple):
    """One term of a matrix's gradient: `operand.T @ grad`."""

    matrix: Matrix
    operand: Load
    grad: Source
    idle: bool  # a row whose `grad` is all zero may have had no gradient, and then its operand must not count


@dataclass(frozen=True, eq=False)
class Backward:
    graph: Graph
    buffers: dict[Source, Buffer]
    loop: BoundLoop
    terms: list[Term]
    matrix_terms: list[MatrixTerm]
    only_for_products: frozenset[Source]  # these buffers may have the products' dtype


def schedule_backward(forward: Forward, variant: BackwardVariant) -> Backward:
    graph = without_unreached(forward.graph, variant.dead, variant.idle)
    masking = masks.Masking(variant.masked)
    origins = Origins(graph)
    idle = [origins.of_row(each.grad) <= variant.idle for each in graph.matrix_gradients]
    if variant.state_clip != NO_CLIP:
        graph = clip.with_state_clipped(graph, by_element=variant.state_clip == VALUE)
    buffers = forward.buffers | {clip.LIMITS: Buffer("shared", 2)}
    buffers |= {Source("grad_output", k): buffers[Source("output", k)] for k in range(len(graph.outputs))}

    def read(expr: Expr) -> Expr | None:
        if isinstance(expr, Load) and expr.source.role == "grad_state":
            return ex.load(Source("carry", expr.source.number), expr.start, expr.width)
        return forward.saved.loads.get(expr)

    loop, value = LoopBuilder(buffers.__getitem__, forward.graph.has_axes()), ex.rewriter(read)
    kept = {Source("replay", x.number): x for x in buffers if x.role == "kept"}
    stored: dict[tuple[Row, bool], Source] = {}

    def learnt(row: Row, value: Callable[[Expr], Expr] = value) -> Row:
        return tuple(x if ex.is_constant(x, 0) else masking.where(masks.LEARNS, value(x)) for x in row)

    def store(row: Row, each_step: bool, value: Callable[[Expr], Expr] = value) -> Source:
        """Have the loop write a gradient at each step, or else add it up over the steps."""
        if (row, each_step) not in stored:
            target = stored[row, each_step] = Source("gradient", len(stored))
            buffers[target] = Buffer("step" if each_step else "sequence", ex.width_of(row))
            loop.write(target, learnt(row, value), "set" if each_step else "add")
        return stored[row, each_step]

    if forward.replayed:
        buffers |= {carry: buffers[Source("carry", carry.number)] for carry in kept}
        replayed = write_step(loop, graph, forward.saved.rows, masks.Masking(forward.masked), "replay")
        # A gradient that needs none from later steps is cheapest here, where the new state is at hand.
        for each in graph.gradients:
            roles = {x.source.role for x in ex.in_order(each.row) if isinstance(x, Load)}
            if "grad_state" not in roles and not product_after(graph, each):
                store(each.row, graph.inputs[each.input].kind == "step", replayed)
        loop.end_replay()
    for index, row in enumerate(graph.grad_states):
        grads = [masking.where(masks.PASSES, value(piece)) for piece in row]
        flushed = tuple(ex.where(ex.apply("abs", grad) < _TINY, 0, grad) for grad in grads)
        loop.write(Source("carry", index), masking.carried(Source("carry", index), flushed))
    for clipper, row in graph.tallies:
        buffers[Source("tally", clipper)] = Buffer("sequence", 2)
        loop.write(Source("tally", clipper), learnt(row), "add")

    terms = []
    for gradient in graph.gradients:
        input, start, width, row = gradient
        each_step, target = graph.inputs[input].kind == "step", ex.load(Source("input", input), start, width)
        if product := product_after(graph, gradient):
            terms.append(Term(target, store(product.operands, each_step), product.matrix))
        else:
            terms.append(Term(target, store(row, each_step), None))
    matrix_terms = [
        MatrixTerm(matrix, forward.saved.operands[operand], store(grad, each_step=True), is_idle)
        for (matrix, operand, grad), is_idle in zip(graph.matrix_gradients, idle, strict=True)
    ]
    for_products = {source for (_, each_step), source in stored.items() if each_step}
    for_products -= {term.value for term in terms if term.matrix is None}
    bound = loop.build(forward.loop.loop.strips is not None, kept)
    for_products |= forward.saved.only_for_products
    return Backward(graph, buffers, bound, terms, matrix_terms, frozenset(for_products))
