"""Expressions on pieces of a row. Cutting and joining tensors becomes offsets here, and costs nothing.

An expression has `width` columns. A `Row` is several, side by side. The kinds, by `op`:

    load       columns of a buffer, from `data = (source, start)`
    constant   the number `data`, in one column
    broadcast  its operand's one column, repeated
    sum        one column: the sum of its operand's
    product    its operands, joined, times the `Matrix` in `data`. Only a `slice` reads it.
    slice      columns of its operand, from `data` on
    any of `loop_types.PRIMITIVES`, on operands of its own width

Until the step is differentiated there are three more:

    aten       PyTorch's element-wise op in `data`, whose derivative PyTorch will give
    detach     its operand, without a gradient
    function   a custom Function of its operands, described by `data`. Only a `slice` reads it.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Source = tuple[str, int]  # a buffer's role, such as "input", and its number among those with that role


class Matrix(NamedTuple):
    """A view of one of the scan's inputs, which is contiguous: [depth, width], with these strides."""

    input: int
    offset: int
    depth: int
    width: int
    depth_stride: int
    width_stride: int

    def transposed(self) -> Matrix:
        return Matrix(self.input, self.offset, self.width, self.depth, self.width_stride, self.depth_stride)


class AtenOp(NamedTuple):
    """The `data` of an "aten" expression. Its operands take the places in `args` that hold `Expr`."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        remaining = iter(operands)
        return function(*(next(remaining) if arg is Expr else arg for arg in self.args), **dict(self.kwargs))


class Expr:
    """Equal expressions are one object, so that nothing is computed twice. Make them with `make`."""

    def __init__(self, op: str, operands: tuple[Expr, ...], width: int, data: Any) -> None:
        self.op, self.operands, self.width, self.data = op, operands, width, data
        self.parts: dict[tuple[int, int], Expr] = {}  # what `select` has returned

    def __add__(self, other: Expr | float) -> Expr:
        return apply("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Expr | float) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Expr | float) -> Expr:
        return apply("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


Row = tuple[Expr, ...]

_made: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_making = threading.Lock()  # a weak dict's `setdefault` is not atomic


def make(op: str, operands: Sequence[Expr], width: int, data: Any = None) -> Expr:
    key = op, tuple(map(id, operands)), width, data
    with _making:
        return _made.setdefault(key, Expr(op, tuple(operands), width, data))


def load(source: Source, start: int, width: int) -> Expr:
    return make("load", (), width, (source, start))


def constant(value: float, width: int = 1) -> Expr:
    return broadcast(make("constant", (), 1, float(value)), width)


def broadcast(expr: Expr, width: int) -> Expr:
    return expr if expr.width == width else make("broadcast", (expr,), width)


def scalar_of(expr: Expr) -> Expr:
    """What a broadcast repeats. Any other expression is returned as it is."""
    return expr.operands[0] if expr.op == "broadcast" else expr


def is_constant(expr: Expr, value: float) -> bool:
    return scalar_of(expr).op == "constant" and scalar_of(expr).data == value


def apply(op: str, *operands: Expr | float, data: Any = None) -> Expr:
    """An element-wise op. Numbers and single columns are broadcast, and work on them alone is done once."""
    exprs = [x if isinstance(x, Expr) else constant(x) for x in operands]
    width = max(x.width for x in exprs)
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if neutral is not None and is_constant(exprs[1], neutral):
        return broadcast(exprs[0], width)
    if neutral is not None and op in ("add", "mul") and is_constant(exprs[0], neutral):
        return broadcast(exprs[1], width)
    if all(scalar_of(x).width == 1 for x in exprs):
        return broadcast(make(op, [scalar_of(x) for x in exprs], 1, data), width)
    return make(op, [broadcast(x, width) for x in exprs], width, data)


def where(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    return apply("where", condition, chosen, otherwise)


def total(expr: Expr) -> Expr:
    return expr if expr.width == 1 else make("sum", (expr,), 1)


def product(operand: Row, matrix: Matrix) -> Expr:
    return make("slice", (make("product", operand, matrix.width, matrix),), matrix.width, 0)


def select(expr: Expr, start: int, width: int) -> Expr:
    """Some of an expression's columns, computed from those same columns of what it reads."""
    if width == expr.width:
        return expr
    if expr.op == "load":
        return load(expr.data[0], expr.data[1] + start, width)
    if expr.op == "slice":
        return make("slice", expr.operands, width, expr.data + start)
    if expr.op == "broadcast":
        return broadcast(expr.operands[0], width)
    if (start, width) not in expr.parts:
        operands = [select(operand, start, width) for operand in expr.operands]
        expr.parts[start, width] = apply(expr.op, *operands, data=expr.data)
    return expr.parts[start, width]


def width_of(row: Row) -> int:
    return sum(piece.width for piece in row)


def placed(row: Row) -> Iterator[tuple[int, Expr]]:
    """Each piece, with the column at which it starts."""
    return zip(itertools.accumulate((piece.width for piece in row), initial=0), row, strict=False)


def take(row: Row, start: int, width: int) -> Row:
    taken = []
    for first, piece in placed(row):
        low, high = max(start, first), min(start + width, first + piece.width)
        if low < high:
            taken.append(select(piece, low - first, high - low))
    return tuple(taken)


def combine(function: Callable[..., Expr], *rows: Row) -> Row:
    """Apply a function to rows of one width, piece by piece, cutting each wherever another has a cut."""
    cuts = sorted({start for row in rows for start, _ in placed(row)} | {width_of(rows[0])})
    spans = ((start, stop - start) for start, stop in itertools.pairwise(cuts))
    return tuple(function(*(take(row, *span)[0] for row in rows)) for span in spans)


def in_order(roots: Iterable[Expr]) -> list[Expr]:
    """These expressions and all that they are made of, each after its operands."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            for operand in expr.operands:
                visit(operand)
            found[expr] = None

    for root in roots:
        visit(root)
    return list(found)


def rewriter(replace: Callable[[Expr], Expr | None]) -> Callable[[Expr], Expr]:
    """A function that rebuilds an expression, with `replace(part)` for each part where that is not None."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = replace(expr) or rebuilt(expr, [rewrite(operand) for operand in expr.operands])
        return done[expr]

    return rewrite


def rebuilt(expr: Expr, operands: Sequence[Expr]) -> Expr:
    if expr.op == "broadcast":
        return broadcast(operands[0], expr.width)
    if expr.op in ("load", "constant", "sum", "product", "slice", "function"):
        return make(expr.op, operands, expr.width, expr.data)
    return apply(expr.op, *operands, data=expr.data)
