"""Reverse-mode differentiation of a lowered step. The rules for element-wise ops are in `derivatives`."""

import functools
import itertools
import operator
from collections import defaultdict
from typing import Any

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.derivatives import derivative
from fusedrnn.compiler.elementwise import ELEMENTWISE
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.expressions import Expr, Row
from fusedrnn.compiler.graph import Gradient, Graph, MatrixGradient
from fusedrnn.compiler.lower import Lowering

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
        self.terms: dict[Any, Terms] = defaultdict(list)  # of each input, product and custom Function
        self.gradients: list[Gradient] = []
        self.matrix_gradients: list[MatrixGradient] = []

        self.order = ex.in_order(piece for row in step.results for piece in row)
        self.needs_grad, self.waits = set[Expr](), set[Expr]()  # `waits`: its gradient is needed in the loop
        for expr in self.order:
            input = (
                expr.data[0][1] if expr.op == "load" else expr.data.input if expr.op == "product" else None
            )
            if input in step.inputs.differentiable or (
                expr.op != "detach" and self.needs_grad & {*expr.operands}
            ):
                self.needs_grad.add(expr)
            is_state = expr.op == "load" and self.inputs[expr.data[0][1]].kind == "state"
            if is_state or expr.op in ("sum", "slice") or self.waits & {*expr.operands}:
                self.waits.add(expr)

    def _in_primitives(self, expr: Expr) -> Expr | None:
        if expr.op == "detach":
            return self.value(expr.operands[0])
        if expr.op == "aten":
            operands = [self.value(operand) for operand in expr.operands]
            return ex.broadcast(expr.data.call(ELEMENTWISE[expr.data.name], operands), expr.width)
        if expr.op == "slice" and expr.operands[0].op == "function":
            return self.value(ex.take(expr.operands[0].data.outputs, expr.data, expr.width)[0])
        return None

    def values(self, row: Row) -> Row:
        return tuple(map(self.value, row))

    def graph(self) -> Graph:
        count, results = self.step.record.states, self.step.results
        for index, row in enumerate(results):
            source = ("grad_state", index) if index < count else ("grad_output", index - count)
            self.add_row(row, (ex.load(source, 0, ex.width_of(row)),))
        for expr in reversed(self.order):
            if expr in self.terms:
                self.through_row(expr, _summed(self.terms[expr], expr.width))
            for (start, _), grad in self.grads[expr].items():
                self.through(expr, start, grad)

        for index, input in enumerate(self.inputs):
            if input.kind != "state" and index in self.terms:
                self.gradients.append(
                    Gradient(index, 0, input.width, _summed(self.terms[index], input.width))
                )
        return Graph(
            inputs=tuple(self.inputs),
            new_states=tuple(map(self.values, results[:count])),
            outputs=tuple(map(self.values, results[count:])),
            differentiable=tuple(sorted(self.step.inputs.differentiable)),
            grad_states=tuple(_summed(self.terms[k], self.inputs[k].width) for k in range(count)),
            gradients=tuple(self.gradients),
            matrix_gradients=tuple(self.matrix_gradients),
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
        if expr.op == "load":
            (_, input), first = expr.data
            if grad.width <= expr.width:
                self.terms[input].append((first + start, grad))
            else:
                self.gradients.append(Gradient(input, first, 1, (grad,)))
        elif expr.op == "slice":
            self.terms[expr.operands[0]].append((expr.data + start, grad))
        elif expr.op == "sum":
            self.add(expr.operands[0], 0, ex.broadcast(grad, expr.operands[0].width))
        elif expr.op == "broadcast":
            self.add(expr.operands[0], 0, ex.total(grad) if expr.operands[0] in self.waits else grad)
        else:
            operands = tuple(
                ex.select(x, start, min(grad.width, x.width)) for x in self.values(expr.operands)
            )
            try:
                grads = derivative(expr.data, operands, grad, [x in self.needs_grad for x in expr.operands])
            except Unsupported as failure:
                raise failure.at(self.step.lines.get(expr.data.name)) from None
            for operand, each in zip(expr.operands, grads, strict=True):
                if each is not None:
                    self.add(operand, start, ex.broadcast(each, grad.width))

    def through_row(self, expr: Expr, grad: Row) -> None:
        """Likewise for a product or a custom Function, which needs the whole of its gradient at once."""
        if expr.op == "function":
            self.add_row(expr.operands, self.values(expr.data.backward(grad)))
            return
        matrix, (first, *others) = expr.data, expr.operands
        if matrix.input in self.step.inputs.differentiable:
            self.matrix_gradients.append(MatrixGradient(matrix, self.values(expr.operands), grad))
        grad_operand = (ex.product(grad, matrix.transposed()),)
        if not others and first.op == "load" and self.inputs[first.data[0][1]].kind == "step":
            if first in self.needs_grad:  # as a term of its own, this product can leave the loop
                self.gradients.append(Gradient(first.data[0][1], first.data[1], first.width, grad_operand))
        else:
            self.add_row(expr.operands, grad_operand)


def _summed(terms: Terms, width: int) -> Row:
    cuts = sorted({0, width, *(start for start, _ in terms), *(start + x.width for start, x in terms)})
    row = []
    for low, high in itertools.pairwise(cuts):
        parts = [
            ex.select(x, low - start, high - low) for start, x in terms if start <= low < start + x.width
        ]
        row.append(functools.reduce(operator.add, parts, ex.constant(0, high - low)))
    return tuple(row)
