"""A compiled step, with its derivative.

Its expressions load from these roles of buffer:

    input          k is `inputs[k]`, at this step
    grad_state     k is the gradient of new state k
    grad_output    k is the gradient of output k
    grad_function  k is the gradient of all the outputs of custom function k, in that function's backward

A clip also loads `clip.LIMITS` and `masks.MASKS`, and the index of a maximum loads `expressions.POSITIONS`.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Load, Matrix, Row, Source


class Input(NamedTuple):
    """A state or a sequence's input is [B, width], a step's input [T, B, width], and any other [width]."""

    kind: Literal["state", "step", "sequence", "shared", "matrix", "constant matrix"]
    width: int


class Gradient(NamedTuple):
    """One term of the gradient of an input's columns. Where `width` is 1, a wider row is summed."""

    input: int
    start: int
    width: int
    row: Row


class MatrixGradient(NamedTuple):
    """One term of a matrix's gradient: `operand.T @ grad`, over all steps and rows."""

    matrix: Matrix
    operand: Row
    grad: Row


class Tally(NamedTuple):
    """Two columns, which are 1 if a clipper has clipped this row's gradient, and if it has zeroed it."""

    clipper: int
    row: Row


class CustomFunction(NamedTuple):
    outputs: Row
    backward: Row  # the gradient of all its operands
    clips: bool = False  # if so, it has no second derivative
    tallies: tuple[Tally, ...] = ()


class Step(NamedTuple):
    """The step before it is differentiated, in PyTorch's own ops. A second derivative runs this."""

    results: tuple[Row, ...]  # the new states, and then the outputs
    functions: tuple[CustomFunction, ...]


class Graph(NamedTuple):
    inputs: tuple[Input, ...]  # the states come first
    new_states: tuple[Row, ...]
    outputs: tuple[Row, ...]
    differentiable: tuple[int, ...]  # the inputs whose gradients follow
    grad_states: tuple[Row, ...]  # of the states that the step reads
    gradients: tuple[Gradient, ...]
    matrix_gradients: tuple[MatrixGradient, ...]
    tallies: tuple[Tally, ...]
    step: Step | None  # format 1 has none

    def backward_rows(self) -> list[Row]:
        """All that a backward step computes."""
        rows = [
            *self.grad_states,
            *(each.row for each in self.gradients),
            *(each.row for each in self.tallies),
        ]
        return rows + [each.grad for each in self.matrix_gradients]

    def expressions(self) -> list[Expr]:
        rows = [*self.new_states, *self.outputs, *self.backward_rows()]
        rows += [each.operand for each in self.matrix_gradients]
        return ex.in_order(piece for row in rows for piece in row)

    def has_axes(self) -> bool:
        """Whether any of its work is along more than the one axis of a row."""
        return any(isinstance(expr, ex.View | ex.Reduce) for expr in self.expressions())

    def with_forward(self, rewrite: Callable[[Expr], Expr]) -> "Graph":
        """The graph with each piece of its results and of its matrices' operands rewritten."""

        def new(row: Row) -> Row:
            return tuple(map(rewrite, row))

        return self._replace(
            new_states=tuple(map(new, self.new_states)),
            outputs=tuple(map(new, self.outputs)),
            matrix_gradients=tuple(
                each._replace(operand=new(each.operand)) for each in self.matrix_gradients
            ),
        )

    def with_backward(self, rewrite: Callable[[Expr], Expr]) -> "Graph":
        """The graph with each piece of its `backward_rows` rewritten."""

        def new(row: Row) -> Row:
            return tuple(map(rewrite, row))

        return self._replace(
            grad_states=tuple(map(new, self.grad_states)),
            gradients=tuple(each._replace(row=new(each.row)) for each in self.gradients),
            matrix_gradients=tuple(each._replace(grad=new(each.grad)) for each in self.matrix_gradients),
            tallies=tuple(each._replace(row=new(each.row)) for each in self.tallies),
        )

    def result_of(self, expr: Expr) -> int | None:
        """If this loads the gradient of a result, its place among the new states and the outputs."""
        if not isinstance(expr, Load) or expr.source.role not in ("grad_state", "grad_output"):
            return None
        return expr.source.number + (len(self.new_states) if expr.source.role == "grad_output" else 0)

    def kind_loaded(self, expr: Expr) -> str | None:
        """If this loads an input, that input's kind."""
        if isinstance(expr, Load) and expr.source.role == "input":
            return self.inputs[expr.source.number].kind
        return None


def whole(source: Source, row: Row) -> Load:
    """A load of all of a buffer that is as wide as this row."""
    return ex.load(source, 0, ex.width_of(row))
