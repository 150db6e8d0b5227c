"""A graph as JSON, which is the argument of the op that an exported program holds.

An expression is its place in the list of all of them. Code is generated from a graph and kernels trust its
sizes, so only numbers and known ops are read back, and every size is checked.
"""

import json
from collections.abc import Iterator
from typing import Any

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import AtenOp, Expr, Matrix, Row, Source
from fusedrnn.compiler.graph import CustomFunction, Gradient, Graph, Input, MatrixGradient, Step
from fusedrnn.compiler.indexing import Index
from fusedrnn.compiler.lower.elementwise import ELEMENTWISE
from fusedrnn.records.loops import PRIMITIVES

FORMAT = 2  # format 1 lacks `step`. A new format must go on reading the old ones
_OPERAND = "operand"  # among the arguments of an `AtenOp`


def to_text(graph: Graph) -> str:
    assert graph.step is not None and not graph.tallies, "only our own layers count clips in their graphs"
    rows = [*graph.step.results, *(each.outputs + each.backward for each in graph.step.functions)]
    exprs = ex.in_order([*graph.expressions(), *(piece for row in rows for piece in row)])
    places = {expr: place for place, expr in enumerate(exprs)} | {Expr: _OPERAND}
    expressions = [_entry(expr) for expr in exprs]
    content = {"format": FORMAT, "expressions": expressions, **graph._asdict()}
    return json.dumps(content, default=places.__getitem__, separators=(",", ":"))


def _entry(expr: Expr) -> tuple[Any, ...]:
    if isinstance(expr, ex.Apply):
        return expr.op, expr.operands, expr.width, None
    details = expr.details()
    data = details[0] if len(details) == 1 else details
    return type(expr).__name__.lower(), expr.operands, expr.width, data


def from_text(text: str) -> Graph:
    content = json.loads(text)
    if content["format"] not in (1, FORMAT):
        raise RuntimeError(f"this compiled cell has format {content['format']!r}: upgrade fusedrnn to run it")
    expressions: list[Expr] = []

    def row(places: list[int]) -> Row:
        return tuple(expressions[place] for place in places)

    for name, operands, width, data in content["expressions"]:
        expressions.append(_expression(name, row(operands), int(width), data))
    step = None
    if "step" in content:
        results, functions = content["step"]
        custom = (
            CustomFunction(row(outputs), row(backward), clips) for outputs, backward, clips, _ in functions
        )
        step = Step(tuple(map(row, results)), tuple(custom))
    graph = Graph(
        inputs=tuple(Input(kind, int(width)) for kind, width in content["inputs"]),
        new_states=tuple(map(row, content["new_states"])),
        outputs=tuple(map(row, content["outputs"])),
        differentiable=tuple(content["differentiable"]),
        grad_states=tuple(map(row, content["grad_states"])),
        gradients=tuple(Gradient(k, int(start), int(n), row(g)) for k, start, n, g in content["gradients"]),
        matrix_gradients=tuple(
            MatrixGradient(Matrix(*map(int, matrix)), row(operand), row(grad))
            for matrix, operand, grad in content["matrix_gradients"]
        ),
        tallies=(),
        step=step,
    )
    if not all(_size_checks(graph)):
        raise RuntimeError("this compiled cell is damaged: its sizes do not agree")
    return graph


def _expression(name: str, operands: Row, width: int, data: Any) -> Expr:
    match name:
        case "load":
            (role, number), start = data
            return ex.Load(operands, width, Source(role, int(number)), int(start))
        case "constant":
            return ex.Constant(operands, width, float(data))
        case "broadcast":
            return ex.Broadcast(operands, width)
        case "sum":
            return ex.Sum(operands, width)
        case "view":
            return ex.View(operands, width, _index(*data))
        case "reduce" if data[1] in ("sum", "max"):
            return ex.Reduce(operands, width, _index(*data[0]), data[1])
        case "product":
            return ex.Product(operands, width, Matrix(*map(int, data)))
        case "slice":
            return ex.Slice(operands, width, int(data))
        case "function":
            return ex.Function(operands, width, int(data))
        case "detach":
            return ex.Detach(operands, width, bool(data))
        case "aten" if data[0] in ELEMENTWISE:
            args = tuple(Expr if arg == _OPERAND else arg for arg in data[1])
            return ex.Aten(operands, width, AtenOp(data[0], args, tuple(map(tuple, data[2]))))
        case _ if name in PRIMITIVES:
            return ex.Apply(operands, width, name)
    raise RuntimeError(f"this compiled cell has the unknown op {name!r}")


def _index(start: int, shape: list[int], strides: list[int]) -> Index:
    return Index(int(start), tuple(map(int, shape)), tuple(map(int, strides)))


def _size_checks(graph: Graph) -> Iterator[bool]:
    """All of these hold in a sound graph. `step` needs none, since only PyTorch runs it."""
    states = [x.width for x in graph.inputs[: len(graph.new_states)] if x.kind == "state"]
    matrices = {k: x.width for k, x in enumerate(graph.inputs) if x.kind in ("matrix", "constant matrix")}
    widths = {Source("input", k): x.width for k, x in enumerate(graph.inputs) if k not in matrices}
    widths |= {Source("grad_state", k): width for k, width in enumerate(states)}
    widths |= {Source("grad_output", k): ex.width_of(row) for k, row in enumerate(graph.outputs)}

    def fits(matrix: Matrix, operand: Row, width: int) -> bool:
        last = matrix.offset + (matrix.depth - 1) * matrix.depth_stride + (width - 1) * matrix.width_stride
        inside = min(matrix) >= 0 and last < matrices.get(matrix.input, 0)
        return inside and (matrix.depth, matrix.width) == (ex.width_of(operand), width)

    def lists(index: Index, count: int, among: int) -> bool:
        simplest = index == Index.of(index.start, index.axes)
        return simplest and index.is_sound() and index.size == count and index.stop <= among

    yield [*map(ex.width_of, graph.new_states)] == [*map(ex.width_of, graph.grad_states)] == states
    yield all(x.kind != "state" for x in graph.inputs[len(states) :])
    yield from (fits(matrix, operand, ex.width_of(grad)) for matrix, operand, grad in graph.matrix_gradients)
    for x in graph.expressions():
        operands = [operand.width for operand in x.operands]
        yield x.width > 0
        match x:
            case ex.Load(source=Source(role=ex.POSITIONS)):
                yield not operands and 0 <= x.start <= x.source.number - x.width
            case ex.View():
                yield lists(x.index, x.width, sum(operands))
            case ex.Reduce():
                yield lists(x.index, sum(operands), x.width)
                yield x.op == "sum" or x.index.distinct == x.width
            case ex.Load():
                yield not operands and 0 <= x.start <= widths.get(x.source, 0) - x.width
            case ex.Product():
                yield fits(x.matrix, x.operands, x.width)
            case ex.Slice():
                of_product = len(operands) == 1 and bool(ex.product_under(x))
                yield of_product and 0 <= x.start <= operands[0] - x.width
            case ex.Apply():
                yield operands == [x.width] * PRIMITIVES[x.op]
            case ex.Broadcast():
                yield operands == [1]
            case _:
                yield isinstance(x, ex.Sum | ex.Constant) and x.width == 1
