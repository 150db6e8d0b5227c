"""Turns a graph into a forward and a backward loop, and the products that run before and after them.

Lengths, resets, truncation and the clip become element-wise work here, so no back end has code for them.
Forward saves the state that each step read, and each sum. It also saves either the result of each product
or the activations of those, whichever is smaller. Backward works all else out again.

Beside those of the graph, the loops' buffers have these roles:

    carry      a state, or its gradient, on its way from step to step
    before     the result of a product of an input, for all steps
    output     an output
    saved      what backward needs of forward
    gradient   what the work after the backward loop needs of it
    masks      ACTIVE, READS and PASSES, for each step and row
    limit      the clip's threshold
    clipped    how many steps of each row were clipped
"""

import functools
import math
from typing import NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Matrix, Row, Source, where
from fusedrnn.compiler.graph import Graph
from fusedrnn.compiler.loops import CHEAP, BoundLoop, LoopBuilder
from fusedrnn.loop_types import PRIMITIVES, Buffer
from fusedrnn.scan import NO_CLIP, VALUE

# The columns of the masks: the row has not ended, the step reads its state, the state gets a gradient.
ACTIVE, READS, PASSES = range(3)
MASKS, LIMIT, CLIPPED = ("masks", 0), ("limit", 0), ("clipped", 0)
_VALUES = "saved", 0

_LINEAR = frozenset(["add", "sub", "neg", "where", "sum", "broadcast", "product", "slice"])
_TINY = 2.0**-100  # a smaller gradient would soon be a denormal, and those are slow on many CPUs
_SHRINK = 2.0**-70  # after this factor, the square of any finite number is finite


class Columns(NamedTuple):
    """Some columns of a buffer."""

    source: Source
    start: int
    width: int


class Term(NamedTuple):
    """One term of an input's gradient: `value`, times the matrix if there is one, summed to fit."""

    target: Columns
    value: Source
    matrix: Matrix | None


class MatrixTerm(NamedTuple):
    """One term of a matrix's gradient: `operand.T @ grad`."""

    matrix: Matrix
    operand: Columns
    grad: Source


class Variant(NamedTuple):
    """All that a schedule depends on, apart from its graph."""

    masked: bool
    clip_mode: int
    keep: bool  # whether there is a backward pass
    unused: tuple[int, ...] = ()  # the results that get no gradient. They do not change what forward saves
    hoist: bool = True  # whether a product of an input is computed for all steps at once, before the loop


class Schedule:
    """The work for one graph. With `activations`, forward saves those in place of the products."""

    def __init__(self, graph: Graph, variant: Variant, activations: bool) -> None:
        self.graph, self.masked, self._variant = graph, variant.masked, variant
        self.buffers = {MASKS: Buffer("step", 3), LIMIT: Buffer("shared", 1), CLIPPED: Buffer("sequence", 1)}
        for index, (kind, width) in enumerate(graph.inputs):
            if kind == "state":
                self.buffers["carry", index] = Buffer("carry", width)
            elif kind in ("step", "sequence", "shared"):
                self.buffers["input", index] = Buffer(kind, width)
        for index, row in enumerate(graph.outputs):
            self.buffers["output", index] = self.buffers["grad_output", index] = Buffer(
                "step", ex.width_of(row)
            )

        self.before: list[tuple[Columns, Matrix]] = []  # the operand and the matrix of each "before"
        self.terms: list[Term] = []
        self.matrix_terms: list[MatrixTerm] = []
        self.only_for_products: set[Source] = set()  # these buffers may have the products' dtype
        self._saves_activations = activations
        self._saved_values: dict[Expr, int] = {}  # with their first columns in _VALUES
        self._saved_products: dict[Expr, Source] = {}
        self._saved_operands: dict[Row, Source] = {}
        self.buffers[_VALUES] = Buffer("step", 0)
        self._stored: dict[tuple[Row, bool], Source] = {}
        self._in_forward, self._in_backward = ex.rewriter(self._for_forward), ex.rewriter(self._for_backward)
        self._from_gradients: set[Expr] = set()
        for expr in graph.expressions():
            if self._from_gradients & {*expr.operands} or (expr.op == "load" and expr.data[0][0] != "input"):
                self._from_gradients.add(expr)

        self._pruned = ex.rewriter(self._without_unused)
        self._before_in_backward: set[Source] = set()
        self.backward = self._backward() if variant.keep else None  # this decides what forward must save
        self.forward = self._forward()
        saved = (source for source, buffer in self.buffers.items() if source[0] == "saved" and buffer.width)
        self.saved = sorted([*saved, *self._before_in_backward])

    def _mask(self, column: int, value: Expr, otherwise: Expr | float = 0) -> Expr:
        return where(ex.load(MASKS, column, 1), value, otherwise) if self.masked else value

    def _new(self, role: str, buffer: Buffer) -> Source:
        source = role, sum(name == role for name, _ in self.buffers)
        self.buffers[source] = buffer
        return source

    def _input_columns(self, row: Row) -> Columns | None:
        """The columns of a step's input, if that is all the row is."""
        if len(row) == 1 and row[0].op == "load" and row[0].data[0][0] == "input":
            source, start = row[0].data
            if self.graph.inputs[source[1]].kind == "step":
                return Columns(source, start, row[0].width)
        return None

    def _is_state(self, expr: Expr) -> bool:
        return (
            expr.op == "load" and expr.data[0][0] == "input" and expr.data[0][1] < len(self.graph.new_states)
        )

    # The forward loop.

    def _for_forward(self, expr: Expr) -> Expr | None:
        if self._is_state(expr):
            return self._mask(READS, ex.load(("carry", expr.data[0][1]), expr.data[1], expr.width))
        return self._before(expr)

    def _before(self, expr: Expr) -> Expr | None:
        """A slice of a product of an input is a load of what was computed before the loop."""
        columns = self._input_columns(expr.operands[0].operands) if expr.op == "slice" else None
        if columns is None or not self._variant.hoist:
            return None
        matrix = expr.operands[0].data
        if (columns, matrix) not in self.before:
            self.before.append((columns, matrix))
            self._new("before", Buffer("step", matrix.width))
        return ex.load(("before", self.before.index((columns, matrix))), expr.data, expr.width)

    def _forward(self) -> BoundLoop:
        loop = LoopBuilder(self.buffers.__getitem__)
        for product, target in self._saved_products.items():
            loop.keep(target, self._in_forward(product))
        values = {tuple(self._saved_values): _VALUES} if self._saved_values else {}
        for row, target in (values | self._saved_operands).items():
            # The padding's zero gradient must not meet a NaN in a product. The state is zero there already.
            pieces = ((self._is_state(piece), self._in_forward(piece)) for piece in row)
            loop.write(target, tuple(x if is_state else self._mask(ACTIVE, x) for is_state, x in pieces))
        for index, row in enumerate(self.graph.new_states):
            loop.write(("carry", index), self._carried(index, tuple(map(self._in_forward, row))))
        for index, row in enumerate(self.graph.outputs):
            loop.write(("output", index), tuple(self._mask(ACTIVE, self._in_forward(piece)) for piece in row))
        return loop.build()

    def _carried(self, index: int, row: Row) -> Row:
        """Past a row's end, its state and that state's gradient pass by unchanged."""
        old = ex.load(("carry", index), 0, ex.width_of(row))
        return ex.combine(functools.partial(self._mask, ACTIVE), row, (old,))

    # The backward loop.

    def _saved_value(self, expr: Expr) -> Expr:
        """Have forward save a value, in one buffer with all the others, and load it."""
        if expr not in self._saved_values:
            self._saved_values[expr] = self.buffers[_VALUES].width
            self.buffers[_VALUES] = Buffer("step", self.buffers[_VALUES].width + expr.width)
        return ex.load(_VALUES, self._saved_values[expr], expr.width)

    def _saved_operand(self, row: Row) -> Columns:
        """Where a product's operand is, for all steps. Call this once the backward loop is complete."""
        if len(row) == 1 and row[0] in self._saved_values:
            return Columns(_VALUES, self._saved_values[row[0]], row[0].width)
        if row not in self._saved_operands:
            self._saved_operands[row] = self._new("saved", Buffer("step", ex.width_of(row)))
            self.only_for_products.add(self._saved_operands[row])
        return Columns(self._saved_operands[row], 0, ex.width_of(row))

    def _for_backward(self, expr: Expr) -> Expr | None:
        if expr.op == "load" and expr.data[0][0] == "grad_state":
            return ex.select(self._incoming[expr.data[0][1]], expr.data[1], expr.width)
        if self._is_state(expr):
            source, start = expr.data
            whole = ex.load(source, 0, self.graph.inputs[source[1]].width)
            return ex.select(self._saved_value(whole), start, expr.width)
        if expr in self._from_gradients:
            return None
        if expr.op == "slice" and (before := self._before(expr)):
            self._before_in_backward.add(before.data[0])
            return before
        if expr.op == "slice" and not self._saves_activations:
            product = expr.operands[0]
            if product not in self._saved_products:
                self._saved_products[product] = self._new("saved", Buffer("step", product.width))
            return ex.load(self._saved_products[product], expr.data, expr.width)
        if expr.op in ("slice", "sum") or (self._saves_activations and _is_activation(expr)):
            return self._saved_value(expr)
        return None

    def _gradient(self, expr: Expr) -> Expr:
        expr = self._in_backward(expr)
        return self._pruned(expr) if self._variant.unused else expr

    def _without_unused(self, expr: Expr) -> Expr | None:
        """Leave out the gradient of a result that has none. A zero in its place would make NaN of 0 * inf."""
        if expr.op == "load":
            role, index = expr.data[0]
            result = {"carry": index, "grad_output": len(self.graph.new_states) + index}.get(role)
            unused = result in self._variant.unused
        else:
            operands = expr.operands[1:] if expr.op == "where" else expr.operands
            pruned = [self._pruned(operand) for operand in operands]
            zeros = [ex.is_constant(operand, 0) for operand in pruned]
            vanishes = {"mul": any(zeros), "div": zeros[:1] == [True]}.get(
                expr.op, expr.op in _LINEAR and all(zeros)
            )
            unused = vanishes and pruned != list(operands)
        return ex.constant(0, expr.width) if unused else None

    def _backward(self) -> BoundLoop:
        loop, graph = LoopBuilder(self.buffers.__getitem__), self.graph
        carries = [ex.load(("carry", k), 0, graph.inputs[k].width) for k in range(len(graph.new_states))]
        self._incoming = self._clipped(carries, loop)
        for index, row in enumerate(graph.grad_states):
            grads = [self._mask(PASSES, self._gradient(piece)) for piece in row]
            flushed = tuple(where(ex.apply("abs", grad) < _TINY, 0, grad) for grad in grads)
            loop.write(("carry", index), self._carried(index, flushed))

        for input, start, width, row in graph.gradients:
            each_step, target = graph.inputs[input].kind == "step", Columns(("input", input), start, width)
            product = row[0].operands[0] if len(row) == 1 and row[0].op == "slice" else None
            if each_step and product is not None and product.width == row[0].width:
                self.terms.append(Term(target, self._store(loop, product.operands, each_step), product.data))
            else:
                self.terms.append(Term(target, self._store(loop, row, each_step), None))
        stored = [self._store(loop, each.grad, each_step=True) for each in graph.matrix_gradients]
        for (matrix, operand, _), grad in zip(graph.matrix_gradients, stored, strict=True):
            columns = self._input_columns(operand) or self._saved_operand(operand)
            self.matrix_terms.append(MatrixTerm(matrix, columns, grad))
        self.only_for_products -= {term.value for term in self.terms if term.matrix is None}
        return loop.build()

    def _store(self, loop: LoopBuilder, row: Row, each_step: bool) -> Source:
        """Have the backward loop write a gradient at each step, or else add it up over the steps."""
        if (row, each_step) not in self._stored:
            target = self._new("gradient", Buffer("step" if each_step else "sequence", ex.width_of(row)))
            masked = tuple(self._mask(ACTIVE, self._gradient(piece)) for piece in row)
            loop.write(target, masked, "set" if each_step else "add")
            self._stored[row, each_step] = target
            if each_step:
                self.only_for_products.add(target)
        return self._stored[row, each_step]

    def _clipped(self, grads: list[Expr], loop: LoopBuilder) -> list[Expr]:
        """A gradient that is not finite stays as it is, so that a `GradScaler` sees it."""
        limit = ex.load(LIMIT, 0, 1)
        if self._variant.clip_mode == NO_CLIP or not grads:
            return grads
        if self._variant.clip_mode == VALUE:
            clamped = [ex.apply("minimum", ex.apply("maximum", grad, -limit), limit) for grad in grads]
            return [where(ex.apply("abs", g) < math.inf, x, g) for g, x in zip(grads, clamped, strict=True)]

        def norm(scale: float) -> Expr:
            squares = (ex.total((grad * scale) * (grad * scale)) for grad in grads)
            return ex.apply("sqrt", sum(squares, ex.constant(0)))

        plain, shrunk = norm(1), norm(_SHRINK)
        factor = where(plain < math.inf, limit / plain, limit / shrunk * _SHRINK)
        over = (shrunk < math.inf) * (factor <= 1)
        loop.write(CLIPPED, (self._mask(ACTIVE, over),), "add")
        return [grad * where(over, factor, 1) for grad in grads]


def _is_activation(expr: Expr) -> bool:
    """Whether this is a costly function of a product, with only cheap work between the two."""
    if expr.op not in PRIMITIVES or expr.op in CHEAP:
        return False
    seen, pending = set(), list(expr.operands)
    while pending:
        part = pending.pop()
        if part.op == "slice":
            return True
        if part.op in CHEAP and part not in seen:
            seen.add(part)
            pending += part.operands
    return False


def best_schedule(graph: Graph, variant: Variant) -> Schedule:
    """The one that keeps the least memory for the backward pass."""
    schedules = (Schedule(graph, variant, each) for each in ((True, False) if variant.keep else (False,)))
    return min(
        schedules, key=lambda schedule: sum(schedule.buffers[source].width for source in schedule.saved)
    )
