"""A compiled step, with its derivative. As text, it is the argument of the op that an exported program holds.

The expressions load from three roles of buffer. "input" k is `inputs[k]`, at this step. The gradients may
also load "grad_state" k, the gradient of new state k, and "grad_output" k.
"""

import json
from typing import Any, Literal, NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Matrix, Row
from fusedrnn.loop_types import PRIMITIVES

FORMAT = 1  # exported programs store it. A new one must go on reading the old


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


class Graph(NamedTuple):
    inputs: tuple[Input, ...]  # the states come first
    new_states: tuple[Row, ...]
    outputs: tuple[Row, ...]
    differentiable: tuple[int, ...]  # the inputs whose gradients follow
    grad_states: tuple[Row, ...]  # of the states that the step reads
    gradients: tuple[Gradient, ...]
    matrix_gradients: tuple[MatrixGradient, ...]

    def passes_gradient_to(self, result: int) -> bool:
        """Whether the next step sends a gradient back to this one of the new states and the outputs."""
        return result < len(self.grad_states) and not all(
            ex.is_constant(x, 0) for x in self.grad_states[result]
        )

    def expressions(self) -> list[Expr]:
        rows = [*self.new_states, *self.outputs, *self.grad_states, *(each.row for each in self.gradients)]
        rows += [each.operand + each.grad for each in self.matrix_gradients]
        return ex.in_order(piece for row in rows for piece in row)


def to_text(graph: Graph) -> str:
    """JSON, in which an expression is its place in the list of all of them."""
    places = {expr: place for place, expr in enumerate(graph.expressions())}
    expressions = [(x.op, x.operands, x.width, x.data) for x in places]
    content = {"format": FORMAT, "expressions": expressions, **graph._asdict()}
    return json.dumps(content, default=places.__getitem__, separators=(",", ":"))


def from_text(text: str) -> Graph:
    content = json.loads(text)
    if content["format"] != FORMAT:
        raise RuntimeError(f"this compiled cell has format {content['format']!r}: upgrade fusedrnn to run it")
    expressions: list[Expr] = []

    def row(places: list[int]) -> Row:
        return tuple(expressions[place] for place in places)

    for op, operands, width, data in content["expressions"]:
        expressions.append(ex.make(op, row(operands), int(width), _data(op, data)))
    return Graph(
        inputs=tuple(Input(kind, int(width)) for kind, width in content["inputs"]),
        new_states=tuple(map(row, content["new_states"])),
        outputs=tuple(map(row, content["outputs"])),
        differentiable=tuple(content["differentiable"]),
        grad_states=tuple(map(row, content["grad_states"])),
        gradients=tuple(Gradient(k, int(start), int(n), row(g)) for k, start, n, g in content["gradients"]),
        matrix_gradients=tuple(
            MatrixGradient(_data("product", matrix), row(operand), row(grad))
            for matrix, operand, grad in content["matrix_gradients"]
        ),
    )


def _data(op: str, data: Any) -> Any:
    """Kernels are generated from a graph, so nothing of the text gets through but numbers and known names."""
    if op == "load":
        (role, number), start = data
        return (role, int(number)), int(start)
    if op == "product":
        return Matrix(*map(int, data))
    if op in ("constant", "slice"):
        return float(data) if op == "constant" else int(data)
    if op not in (*PRIMITIVES, "broadcast", "sum"):
        raise RuntimeError(f"this compiled cell has the unknown op {op!r}")
    return None
