"""Expressions on pieces of a row. Cutting and joining tensors becomes offsets here, and costs nothing.

An expression has `width` columns. A `Row` is several, side by side. Equal expressions are one object, so
nothing is computed twice. `Aten`, `Detach` and `Function` exist only until a step is differentiated.

A value with several axes is flat too. A `View` reads columns by strides, and a `Reduce` sends them so.
Each is the other's derivative. `Broadcast` and `Sum` are what the two come to where there is one axis.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import Tensor

from fusedrnn.compiler.indexing import Index


class Source(NamedTuple):
    """A buffer. `graph` and `schedule` list the roles."""

    role: str
    number: int = 0  # among the buffers with this role


POSITIONS = "positions"  # the role of a constant buffer that holds 0, 1, 2... Its number is its width


class Matrix(NamedTuple):
    """A view of one of the scan's inputs, which is contiguous: [depth, width], with these strides."""

    input: int
    offset: int
    depth: int
    width: int
    depth_stride: int
    width_stride: int

    def view_of(self, tensor: Tensor) -> Tensor:
        strides = self.depth_stride, self.width_stride
        return tensor.as_strided((self.depth, self.width), strides, tensor.storage_offset() + self.offset)

    def transposed(self) -> Matrix:
        return Matrix(self.input, self.offset, self.width, self.depth, self.width_stride, self.depth_stride)


class AtenOp(NamedTuple):
    """A call of one of PyTorch's element-wise ops. Operands take the places in `args` that hold `Expr`."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        remaining = iter(operands)
        return function(*(next(remaining) if arg is Expr else arg for arg in self.args), **dict(self.kwargs))


_made: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_making = threading.Lock()  # a weak dict's `setdefault` is not atomic


class _OnePerValue(type):
    def __call__(cls, *values: Any) -> Any:
        with _making:
            return _made.setdefault((cls, *values), super().__call__(*values))


@dataclass(frozen=True, eq=False, repr=False)
class Expr(metaclass=_OnePerValue):
    operands: Row
    width: int

    def details(self) -> tuple[Any, ...]:
        """The fields that a subclass adds."""
        return tuple(getattr(self, field.name) for field in fields(self)[2:])

    def rebuilt(self, operands: Row) -> Expr:
        """The same kind of expression, of other operands."""
        return type(self)(operands, self.width, *self.details())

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


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    source: Source
    start: int


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Expr):
    """A number, in one column."""

    value: float


class Broadcast(Expr):
    """Its operand's one column, repeated."""

    def rebuilt(self, operands: Row) -> Expr:
        return broadcast(operands[0], self.width)


class Sum(Expr):
    """One column: the sum of its operand's."""


@dataclass(frozen=True, eq=False, repr=False)
class View(Expr):
    """The columns that the index lists, of its operands joined."""

    index: Index

    def rebuilt(self, operands: Row) -> Expr:
        return view(operands, self.index)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Expr):
    """Each column of its operands, joined, goes to the column that the index lists for it.

    A column is the sum or the maximum of those that it gets. Only in a sum may it get none.
    """

    index: Index
    op: str  # "sum" or "max"


@dataclass(frozen=True, eq=False, repr=False)
class Product(Expr):
    """Its operands, joined, times a matrix. Only a `Slice` reads it."""

    matrix: Matrix


@dataclass(frozen=True, eq=False, repr=False)
class Function(Expr):
    """A function with a gradient of its own. Only a `Slice` reads it."""

    number: int  # its place among the step's `graph.CustomFunction`s


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Expr):
    start: int


class Elementwise(Expr):
    """Each column comes from the same column of the operands, which have its width."""

    def rebuilt(self, operands: Row) -> Expr:
        return elementwise(type(self), operands, *self.details())

    def __post_init__(self) -> None:
        self.parts: dict[tuple[int, int], Expr]  # what `select` has returned
        object.__setattr__(self, "parts", {})


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Elementwise):
    op: str  # one of `records.loops.PRIMITIVES`

    def rebuilt(self, operands: Row) -> Expr:
        return apply(self.op, *operands)


@dataclass(frozen=True, eq=False, repr=False)
class Aten(Elementwise):
    """One of PyTorch's element-wise ops, whose derivative PyTorch will give."""

    op: AtenOp


@dataclass(frozen=True, eq=False, repr=False)
class Detach(Elementwise):
    """Its operand, without a gradient."""

    cancels: bool  # the gradient is left out only because it comes to zero, so a second derivative needs it


def load(source: Source, start: int, width: int) -> Load:
    return Load((), width, source, start)


def constant(value: float, width: int = 1) -> Expr:
    return broadcast(Constant((), 1, float(value)), width)


def broadcast(expr: Expr, width: int) -> Expr:
    return expr if expr.width == width else Broadcast((scalar_of(expr),), width)


def scalar_of(expr: Expr) -> Expr:
    """What a broadcast repeats. Any other expression is returned as it is."""
    return expr.operands[0] if isinstance(expr, Broadcast) else expr


def is_constant(expr: Expr, value: float) -> bool:
    scalar = scalar_of(expr)
    return isinstance(scalar, Constant) and scalar.value == value


def is_zero(row: Row) -> bool:
    return all(is_constant(piece, 0) for piece in row)


def elementwise(kind: type[Expr], operands: Sequence[Expr], *details: Any) -> Expr:
    """Single columns are broadcast, and work on them alone is done once."""
    width = max(x.width for x in operands)
    if all(scalar_of(x).width == 1 for x in operands):
        return broadcast(kind(tuple(map(scalar_of, operands)), 1, *details), width)
    return kind(tuple(broadcast(x, width) for x in operands), width, *details)


def apply(op: str, *operands: Expr | float) -> Expr:
    exprs = [x if isinstance(x, Expr) else constant(x) for x in operands]
    width = max(x.width for x in exprs)
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if neutral is not None and is_constant(exprs[1], neutral):
        return broadcast(exprs[0], width)
    if neutral is not None and op in ("add", "mul") and is_constant(exprs[0], neutral):
        return broadcast(exprs[1], width)
    return elementwise(Apply, exprs, op)


def where(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    return apply("where", condition, chosen, otherwise)


def total(expr: Expr) -> Expr:
    return expr if expr.width == 1 else Sum((expr,), 1)


def view(row: Row, index: Index) -> Expr:
    """A `View`, or a simpler expression that has the same columns."""
    for first, piece in placed(row):
        if first <= index.start and index.stop <= first + piece.width:
            row, index = (piece,), index._replace(start=index.start - first)
            break
    else:
        return View(row, index.size, index)
    if index.is_run and index.size == piece.width:
        return piece
    if scalar_of(piece).width == 1:
        return broadcast(scalar_of(piece), index.size)
    if index.distinct == 1 < index.size:
        return broadcast(select(piece, index.start, 1), index.size)
    if isinstance(piece, View) and (direct := index.through(piece.index)):
        return view(piece.operands, direct)
    if index.is_run and not isinstance(piece, View | Reduce):
        return select(piece, index.start, index.size)
    return View(row, index.size, index)


def reduce(op: str, row: Row, index: Index, width: int) -> Expr:
    """A `Reduce`, unless each column gets exactly one."""
    permutes = index.size == index.distinct == width
    return view(row, index.inverse()) if permutes else Reduce(row, width, index, op)


def product(operand: Row, matrix: Matrix) -> Expr:
    return Slice((Product(operand, matrix.width, matrix),), matrix.width, 0)


def product_under(expr: Expr) -> Product | None:
    """The product of which this is a slice, if it is one."""
    whole = expr.operands[0] if isinstance(expr, Slice) else None
    return whole if isinstance(whole, Product) else None


def select(expr: Expr, start: int, width: int) -> Expr:
    """Some of an expression's columns, computed from those same columns of what it reads."""
    if width == expr.width:
        return expr
    if isinstance(expr, Load):
        return load(expr.source, expr.start + start, width)
    if isinstance(expr, Slice):
        return Slice(expr.operands, width, expr.start + start)
    if isinstance(expr, View | Reduce):
        return view((expr,), Index.of(start, [(width, 1)]))
    if not isinstance(expr, Elementwise):
        return broadcast(expr.operands[0], width)
    if (start, width) not in expr.parts:
        expr.parts[start, width] = expr.rebuilt(tuple(select(x, start, width) for x in expr.operands))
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


def in_order(roots: Iterable[Expr], leaves: type[Expr] = Load) -> list[Expr]:
    """These expressions and all that they are made of, down to `leaves`, each after its operands."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found:
            for operand in () if isinstance(expr, leaves) else expr.operands:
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
            done[expr] = replace(expr) or expr.rebuilt(tuple(map(rewrite, expr.operands)))
        return done[expr]

    return rewrite


def derived_from(roots: Iterable[Expr], is_origin: Callable[[Expr], bool]) -> set[Expr]:
    """The parts of these expressions that are an origin, or that are computed from one."""
    found: set[Expr] = set()
    for expr in in_order(roots):
        if is_origin(expr) or not found.isdisjoint(expr.operands):
            found.add(expr)
    return found


def substituted(row: Row, source: Source, values: Row) -> Row:
    """`row` with the columns of `values` in place of its loads of `source`. It may gain pieces."""
    done: dict[Expr, Row] = {}

    def pieces(exprs: Row) -> Row:
        return tuple(piece for expr in exprs for piece in done[expr])

    for expr in in_order(row):
        if isinstance(expr, Load) and expr.source == source:
            done[expr] = take(values, expr.start, expr.width)
        elif isinstance(expr, Sum):
            done[expr] = (sum(map(total, pieces(expr.operands)), constant(0)),)
        elif isinstance(expr, Elementwise):
            done[expr] = combine(
                lambda *operands, old=expr: old.rebuilt(operands), *map(done.__getitem__, expr.operands)
            )
        else:
            done[expr] = (expr.rebuilt(pieces(expr.operands)),)
    return pieces(row)
