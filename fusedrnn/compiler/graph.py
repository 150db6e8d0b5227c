"""A compiled step, with its derivative. As text, it is the argument of the op that an exported program holds.

The expressions load from three roles of buffer. "input" k is `inputs[k]`, at this step. The gradients may
also load "grad_state" k, the gradient of new state k, and "grad_output" k.
"""

import json
from collections.abc import Iterator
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
    graph = Graph(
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
    if not all(_size_checks(graph)):
        raise RuntimeError("this compiled cell is damaged: its sizes do not agree")
    return graph


def _size_checks(graph: Graph) -> Iterator[bool]:
    """Kernels trust a graph's offsets and widths, so all of these must hold."""
    states = [x.width for x in graph.inputs[: len(graph.new_states)] if x.kind == "state"]
    matrices = {k: x.width for k, x in enumerate(graph.inputs) if x.kind in ("matrix", "constant matrix")}
    widths = {("input", k): x.width for k, x in enumerate(graph.inputs) if k not in matrices}
    widths |= {("grad_state", k): width for k, width in enumerate(states)}
    widths |= {("grad_output", k): ex.width_of(row) for k, row in enumerate(graph.outputs)}

    def fits(matrix: Matrix, operand: Row, width: int) -> bool:
        last = matrix.offset + (matrix.depth - 1) * matrix.depth_stride + (width - 1) * matrix.width_stride
        inside = min(matrix) >= 0 and last < matrices.get(matrix.input, 0)
        return inside and (matrix.depth, matrix.width) == (ex.width_of(operand), width)

    yield [*map(ex.width_of, graph.new_states)] == [*map(ex.width_of, graph.grad_states)] == states
    yield all(x.kind != "state" for x in graph.inputs[len(states) :])
    yield from (fits(matrix, operand, ex.width_of(grad)) for matrix, operand, grad in graph.matrix_gradients)
    for x in graph.expressions():
        operands = [operand.width for operand in x.operands]
        yield x.width > 0
        if x.op == "load":
            yield not operands and 0 <= x.data[1] <= widths.get(x.data[0], 0) - x.width
        elif x.op == "product":
            yield fits(x.data, x.operands, x.width)
        elif x.op == "slice":
            yield [y.op for y in x.operands] == ["product"] and 0 <= x.data <= operands[0] - x.width
        elif x.op in PRIMITIVES:
            yield operands == [x.width] * PRIMITIVES[x.op]
        else:
            yield operands == [1] if x.op == "broadcast" else x.width == 1


def _data(op: str, data: Any) -> Any:
    """An expression's `data`. Code is generated from a graph, so only numbers and known ops get through."""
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
