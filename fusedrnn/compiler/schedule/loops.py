"""Orders the rows that a step must write into the stages of a `Loop`."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Matrix, Row, Source
from fusedrnn.records.loops import Apply, Buffer, Constant, Load, Loop, Pass, Product, Stage, Store

NUMBERS = Source("numbers")

_LITERALS = (0.0, 1.0)  # any other number is read at run time, so that annealing it compiles nothing
CHEAP = frozenset(["add", "sub", "mul", "neg", "abs", "where", "maximum", "minimum", "lt", "le", "eq", "ne"])
_MOST_RECOMPUTED = 3  # cheap ops that a later pass does again, rather than have the value kept for it


class BoundLoop(NamedTuple):
    """A loop, with what its caller must give it."""

    loop: Loop
    sources: tuple[Source | None, ...]  # of each buffer, or None for scratch
    matrices: tuple[Matrix, ...]
    numbers: tuple[float, ...]  # the contents of the buffer NUMBERS


class _Write(NamedTuple):
    value: Expr
    target: Source
    start: int
    mode: Any  # as in a `Store`


class LoopBuilder:
    """Call `write` for each row that a step writes, and then `build`."""

    def __init__(self, buffer_of: Callable[[Source], Buffer]) -> None:
        self._buffer_of = buffer_of
        self._scratch: dict[Source, Buffer] = {}
        self._writes: list[_Write] = []
        self._products: list[tuple[int, Source, Matrix, Source]] = []  # the stage, operand, matrix and result
        self._operands: dict[Row, Source] = {}
        self._ready: dict[Source, int] = {}  # the first stage that may read such a buffer
        self._stages: dict[Expr, int] = {}
        # For each costly value, the pass that computes it, and its expression in that pass.
        self._computed: dict[Expr, tuple[list[_Write], Expr]] = {}
        self._kept: dict[Expr, Expr] = {}  # the load that replaces such a value in later stages
        self._numbers: dict[float, int] = {}
        self._flatten = ex.rewriter(self._as_load)

    def write(self, target: Source, row: Row, mode: str = "set") -> int:
        """Returns the stage by which the row is complete."""
        pieces = [(start, self._flatten(piece)) for start, piece in ex.placed(row)]
        for start, piece in pieces:
            if mode == "set" or not ex.is_constant(piece, 0):
                self._writes.append(_Write(piece, target, start, mode))
        return max(self._stage(piece) for _, piece in pieces)

    def _new(self, kind: Any, width: int) -> Source:
        source = Source("scratch", len(self._scratch))
        self._scratch[source] = Buffer(kind, width)
        return source

    def _as_load(self, expr: Expr) -> Expr | None:
        """Schedule a sum or a product, and stand in for it with a load of its result."""
        if isinstance(expr, ex.Constant) and expr.value not in _LITERALS:
            # No NaN equals another, so a dict finds one only if it is the same object.
            number = math.nan if math.isnan(expr.value) else expr.value
            return ex.load(NUMBERS, self._numbers.setdefault(number, len(self._numbers)), 1)
        if isinstance(expr, ex.Slice):
            return ex.select(self._flatten(expr.operands[0]), expr.start, expr.width)
        if not isinstance(expr, ex.Sum | ex.Product):
            return None
        result = self._new("scratch", expr.width)
        if isinstance(expr, ex.Sum):
            terms = self._flatten(expr.operands[0])
            self._writes.append(_Write(terms, result, 0, "sum"))
            stage = self._stage(terms)
        else:
            if expr.operands not in self._operands:
                operand = self._operands[expr.operands] = self._new("operand", expr.matrix.depth)
                self._ready[operand] = self.write(operand, expr.operands)
            operand = self._operands[expr.operands]
            stage = self._ready[operand]
            self._products.append((stage, operand, expr.matrix, result))
        self._ready[result] = stage + 1
        return ex.load(result, 0, expr.width)

    def _stage(self, expr: Expr) -> int:
        """The first stage in which an expression can be computed."""
        if expr not in self._stages:
            loaded = self._ready.get(expr.source, 0) if isinstance(expr, ex.Load) else 0
            self._stages[expr] = max([loaded, *map(self._stage, expr.operands)])
        return self._stages[expr]

    def build(self) -> BoundLoop:
        by_stage: dict[int, list[_Write]] = defaultdict(list)
        for write in self._writes:
            by_stage[self._stage(write.value)].append(write)
        count = max([*by_stage, *(stage for stage, *_ in self._products)]) + 1
        passes = [self._passes(by_stage[stage]) for stage in range(count)]

        sources: dict[Source, int] = {}
        matrices: dict[Matrix, int] = {}

        def number(source: Source) -> int:
            return sources.setdefault(source, len(sources))

        stages = []
        for stage in range(count):
            work = tuple(_as_pass(writes, number) for writes in passes[stage])
            products = tuple(
                Product(number(operand), matrices.setdefault(matrix, len(matrices)), number(result))
                for at, operand, matrix, result in self._products
                if at == stage
            )
            stages.append(Stage(work, products))
        own = self._scratch | {NUMBERS: Buffer("shared", len(self._numbers))}
        loop = Loop(tuple(own.get(source) or self._buffer_of(source) for source in sources), tuple(stages))
        given = tuple(None if source in self._scratch else source for source in sources)
        return BoundLoop(loop, given, tuple(matrices), tuple(self._numbers))

    def _passes(self, writes: list[_Write]) -> list[list[_Write]]:
        """Group a stage's writes into passes.

        Writes that share a value go into one pass. Those that do not, such as two heads', stay apart.
        """
        groups: list[tuple[set[Expr], list[_Write]]] = []
        for write in writes:
            parts, members = _column_wise(write.value, self._computed), [write]
            for group in [group for group in groups if group[0] & parts]:
                groups.remove(group)
                parts, members = parts | group[0], group[1] + members
            groups.append((parts, members))

        rewrite, passes = ex.rewriter(self._reuse), []
        computed = {}
        for parts, members in groups:
            passes.append([write._replace(value=rewrite(write.value)) for write in members])
            for expr in parts - self._computed.keys():
                if expr.width > 1 and _cost(expr) > _MOST_RECOMPUTED:
                    computed[expr] = passes[-1], rewrite(expr)
        self._computed.update(computed)
        return passes

    def _reuse(self, expr: Expr) -> Expr | None:
        """If an earlier stage has computed a costly value, have it keep that value, and load it."""
        if expr in self._computed and expr not in self._kept:
            (earlier_pass, value), target = self._computed[expr], self._new("scratch", expr.width)
            earlier_pass.append(_Write(value, target, 0, "set"))
            self._kept[expr] = ex.load(target, 0, expr.width)
        return self._kept.get(expr)


def _column_wise(root: Expr, computed: dict[Expr, Any]) -> set[Expr]:
    """The parts of an expression that differ from column to column, down to those that will be kept."""
    found, pending = set(), [root]
    while pending:
        expr = pending.pop()
        if expr not in found and not isinstance(expr, ex.Broadcast | ex.Constant):
            found.add(expr)
            if expr not in computed:
                pending += expr.operands
    return found


def _cost(expr: Expr, budget: int = _MOST_RECOMPUTED) -> int:
    """The cheap ops that computing an expression takes. It stops counting once past the budget."""
    if not isinstance(expr, ex.Apply):
        return 0
    cost = 1 if expr.op in CHEAP else budget + 1
    for operand in expr.operands:
        if cost <= budget:
            cost += _cost(operand, budget - cost)
    return cost


def _as_pass(writes: list[_Write], number: Callable[[Source], int]) -> Pass:
    places: dict[Expr, int] = {}
    values: list[Load | Apply | Constant] = []
    for expr in ex.in_order(write.value for write in writes):
        if isinstance(expr, ex.Broadcast):
            places[expr] = places[expr.operands[0]]
            continue
        places[expr] = len(values)
        match expr:
            case ex.Load():
                values.append(Load(number(expr.source), expr.start, broadcast=expr.width == 1))
            case ex.Constant():
                values.append(Constant(expr.value))
            case ex.Apply():
                values.append(Apply(expr.op, tuple(places[operand] for operand in expr.operands)))
    stores = (Store(places[write.value], number(write.target), write.start, write.mode) for write in writes)
    return Pass(writes[0].value.width, tuple(values), tuple(stores))
