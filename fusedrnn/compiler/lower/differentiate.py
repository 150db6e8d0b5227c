"""Reverse-mode differentiation of a lowered step. The rules for element-wise ops are in `derivatives`."""

import functools
import itertools
import operator
from collections import defaultdict
from typing import cast

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.expressions import Expr, Row, Source
from fusedrnn.compiler.graph import Gradient, Graph, MatrixGradient, Step, Tally
from fusedrnn.compiler.indexing import Index
from fusedrnn.compiler.lower.derivatives import derivative
from fusedrnn.compiler.lower.elementwise import ELEMENTWISE
from fusedrnn.compiler.lower.lowering import Lowering

Terms = list[tuple[int, Expr]]  # pieces of a gradient, each with its first column. They may overlap


def differentiate(step: Lowering) -> Graph:
    return _Backward(step).graph()


class _Backward:
    def __init__(self, step: Lowering) -> None:
        self.step, self.inputs = step, step.inputs.inputs
        self.value = ex.rewriter(self._in_primitives)
        # The terms of an expression's gradient, by their first column and their width. A single column that
        # is broadcast may get a wider term, whose sum over the columns is left until after the loop.
        self.grads: dict[Expr, dict[tuple[int, int], Expr]] = defaultdict(dict)
        self.terms: dict[int | Expr, Terms] = defaultdict(list)  # of each input, product and custom function
        self.viewed: dict[Expr, dict[Index, Expr]] = defaultdict(dict)  # the gradients of its views
        self.gradients: list[Gradient] = []
        self.matrix_gradients: list[MatrixGradient] = []
        self.tallies: list[Tally] = []

        self.order, self.needs_grad = ex.in_order(piece for row in step.results for piece in row), set[Expr]()
        for expr in self.order:
            passes_on = not isinstance(expr, ex.Detach) and not self.needs_grad.isdisjoint(expr.operands)
            if passes_on or _input_of(expr) in step.inputs.differentiable:
                self.needs_grad.add(expr)
        # The gradients of these are needed inside the loop.
        self.waits = ex.derived_from(
            self.order,
            lambda x: isinstance(x, ex.Sum | ex.Reduce | ex.Slice) or step.inputs.kind_loaded(x) == "state",
        )
        self.before_views = ex.rewriter(self._before_views)

    def _before_views(self, expr: Expr) -> Expr | None:
        """Work on views that have one index becomes a view of that work, which is then not repeated."""
        if not isinstance(expr, ex.Apply):
            return expr
        operands = tuple(map(self.before_views, expr.operands))
        wide = [x for x in operands if ex.scalar_of(x).width > 1]
        views = {(x.index, *(y.width for y in x.operands)) if isinstance(x, ex.View) else () for x in wide}
        if [len(each) for each in views] != [2]:
            return expr.rebuilt(operands)
        narrow = (x.operands[0] if x in wide else ex.scalar_of(x) for x in operands)
        return ex.view((expr.rebuilt(tuple(narrow)),), cast(ex.View, wide[0]).index)

    def _in_primitives(self, expr: Expr) -> Expr | None:
        match expr:
            case ex.Detach():
                return self.value(expr.operands[0])
            case ex.Aten():
                result = expr.op.call(ELEMENTWISE[expr.op.name], self.values(expr.operands))
                return ex.broadcast(result, expr.width)
            case ex.Slice(operands=(ex.Function(number=number),)):
                return self.value(ex.take(self.step.functions[number].outputs, expr.start, expr.width)[0])
        return None

    def values(self, row: Row) -> Row:
        return tuple(map(self.value, row))

    def graph(self) -> Graph:
        count, results = self.step.record.states, self.step.results
        for index, row in enumerate(results):
            source = Source("grad_state", index) if index < count else Source("grad_output", index - count)
            self.add_row(row, (ex.load(source, 0, ex.width_of(row)),))
        for expr in reversed(self.order):
            for view_index, grad in self.viewed[expr].items():
                self.through_viewed(expr, view_index, grad)
            if isinstance(expr, ex.Product) and expr in self.terms:
                self.through_product(expr, _summed(self.terms[expr], expr.width))
            elif isinstance(expr, ex.Function) and expr in self.terms:
                self.through_function(expr, _summed(self.terms[expr], expr.width))
            for (start, _), grad in self.grads[expr].items():
                self.through(expr, start, grad)
            if isinstance(expr, ex.View | ex.Reduce) and expr in self.terms:
                self.through_index(expr, _summed(self.terms[expr], expr.width))

        for index, (kind, width) in enumerate(self.inputs):
            if kind == "state" or index not in self.terms:
                continue
            if all(isinstance(term, ex.Reduce) for _, term in self.terms[index]):
                # If the loop does not add these sums to each other, no strip has to wait for them.
                self.gradients += [Gradient(index, start, x.width, (x,)) for start, x in self.terms[index]]
            else:
                self.gradients.append(Gradient(index, 0, width, _summed(self.terms[index], width)))
        return Graph(
            inputs=tuple(self.inputs),
            new_states=tuple(map(self.values, results[:count])),
            outputs=tuple(map(self.values, results[count:])),
            differentiable=tuple(sorted(self.step.inputs.differentiable)),
            grad_states=tuple(_summed(self.terms[k], self.inputs[k].width) for k in range(count)),
            gradients=tuple(self.gradients),
            matrix_gradients=tuple(self.matrix_gradients),
            tallies=tuple(self.tallies),
            step=Step(tuple(results), tuple(self.step.functions)),
        )

    def add(self, expr: Expr, start: int, grad: Expr) -> None:
        """Add to the gradient of an expression's columns from `start` on."""
        if expr in self.needs_grad and not ex.is_constant(grad, 0):
            before = self.grads[expr].get((start, grad.width))
            self.grads[expr][start, grad.width] = grad if before is None else before + grad

    def add_row(self, row: Row, grad: Row) -> None:
        for first, piece in ex.placed(row):
            for start, part in ex.placed(ex.take(grad, first, piece.width)):
                self.add(piece, start, part)

    def through(self, expr: Expr, start: int, grad: Expr) -> None:
        """Pass a gradient of an expression on to its operands."""
        match expr:
            case ex.Load() if grad.width <= expr.width:
                self.terms[expr.source.number].append((expr.start + start, grad))
            case ex.Load() if self.step.by_axes:  # kept for all steps, it would be as large as the states
                self.through(expr, 0, ex.reduce("sum", (grad,), Index.of(0, [(grad.width, 0)]), 1))
            case ex.Load():
                self.gradients.append(Gradient(expr.source.number, expr.start, 1, (grad,)))
            case ex.View() | ex.Reduce():
                self.terms[expr].append((start, grad if grad.width <= expr.width else ex.total(grad)))
            case ex.Slice():
                self.terms[expr.operands[0]].append((expr.start + start, grad))
            case ex.Sum():
                self.add(expr.operands[0], 0, ex.broadcast(grad, expr.operands[0].width))
            case ex.Broadcast():
                self.add(expr.operands[0], 0, ex.total(grad) if expr.operands[0] in self.waits else grad)
            case ex.Aten():
                operands = tuple(
                    ex.select(x, start, min(grad.width, x.width)) for x in self.values(expr.operands)
                )
                for operand, each in self.derivatives(expr, operands, grad):
                    self.add(operand, start, each)

    def derivatives(self, expr: ex.Aten, values: Row, grad: Expr) -> list[tuple[Expr, Expr]]:
        """Each operand that has a gradient, with that gradient, where the operands have these values."""
        try:
            grads = derivative(expr.op, values, grad, [x in self.needs_grad for x in expr.operands])
        except Unsupported as failure:
            raise failure.at(self.step.lines.get(expr.op.name)) from None
        pairs = zip(expr.operands, grads, strict=True)
        return [(operand, ex.broadcast(each, grad.width)) for operand, each in pairs if each is not None]

    def through_index(self, expr: ex.View | ex.Reduce, grad: Row) -> None:
        row, index = expr.operands, expr.index
        if isinstance(expr, ex.Reduce) and expr.op == "sum":
            self.add_row(row, (ex.view(grad, index),))
        elif isinstance(expr, ex.Reduce):  # as in `amax`, the columns that tie share the gradient
            largest = ex.view((self.value(expr),), index)
            ties = ex.combine(functools.partial(ex.apply, "eq"), self.values(row), (largest,))
            shares = ex.combine(operator.truediv, grad, (ex.reduce("sum", ties, index, expr.width),))
            self.add_row(row, ex.combine(operator.mul, (ex.view(shares, index),), ties))
        else:
            self.add_viewed(row, index, grad)

    def add_viewed(self, row: Row, index: Index, grad: Row) -> None:
        """Add to the gradient of the columns that an index lists."""
        if len(row) > 1 or len(grad) > 1:
            self.add_row(row, (ex.reduce("sum", grad, index, ex.width_of(row)),))
        elif index.is_run:
            self.add(row[0], index.start, grad[0])
        elif row[0] in self.needs_grad and not ex.is_zero(grad):
            before = self.viewed[row[0]].get(index)
            self.viewed[row[0]][index] = grad[0] if before is None else before + grad[0]

    def through_viewed(self, expr: Expr, index: Index, grad: Expr) -> None:
        """Pass on the gradient of a view of an expression.

        Where the view repeats work on the inputs, the sum over the repeats comes last of all. Nothing in the
        loop then needs it, so it may run across strips.
        """
        postponed = index.repeats and expr not in self.waits
        if postponed and isinstance(expr, ex.Aten):
            values = tuple(ex.view((x,), index) for x in self.values(expr.operands))
            for operand, each in self.derivatives(expr, values, grad):
                self.add_viewed((operand,), index, (self.before_views(each),))
        elif isinstance(expr, ex.Broadcast):
            self.through(expr, 0, grad)
        elif isinstance(expr, ex.View) and (direct := index.through(expr.index)):
            self.add_viewed(expr.operands, direct, (grad,))
        elif isinstance(expr, ex.Load):
            self.through(expr, 0, ex.reduce("sum", (grad,), index, expr.width))
        else:
            self.add(expr, 0, ex.reduce("sum", (grad,), index, expr.width))

    def through_function(self, expr: ex.Function, grad: Row) -> None:
        function, own_gradient = self.step.functions[expr.number], Source("grad_function", expr.number)
        self.add_row(expr.operands, ex.substituted(self.values(function.backward), own_gradient, grad))
        for clipper, row in function.tallies:
            self.tallies.append(Tally(clipper, ex.substituted(row, own_gradient, grad)))

    def through_product(self, expr: ex.Product, grad: Row) -> None:
        matrix, (first, *others) = expr.matrix, expr.operands
        if matrix.input in self.step.inputs.differentiable:
            self.matrix_gradients.append(MatrixGradient(matrix, self.values(expr.operands), grad))
        grad_operand = (ex.product(grad, matrix.transposed()),)
        if not others and isinstance(first, ex.Load) and self.step.inputs.kind_loaded(first) == "step":
            if first in self.needs_grad:  # as a term of its own, this product can leave the loop
                self.gradients.append(Gradient(first.source.number, first.start, first.width, grad_operand))
        else:
            self.add_row(expr.operands, grad_operand)


def _input_of(expr: Expr) -> int | None:
    """The input that an expression itself reads."""
    if isinstance(expr, ex.Product):
        return expr.matrix.input
    return expr.source.number if isinstance(expr, ex.Load) and expr.source.role == "input" else None


def _summed(terms: Terms, width: int) -> Row:
    cuts = sorted({0, width, *(start for start, _ in terms), *(start + x.width for start, x in terms)})
    row = []
    for low, high in itertools.pairwise(cuts):
        parts = [
            ex.select(x, low - start, high - low) for start, x in terms if start <= low < start + x.width
        ]
        row.append(functools.reduce(operator.add, parts, ex.constant(0, high - low)))
    return tuple(row)
