"""Orders the rows that a step must write into the stages of a `Loop`."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Expr, Matrix, Row, Source
from fusedrnn.compiler.indexing import Index, dense_strides, nest, shape_with
from fusedrnn.compiler.schedule.strips import cut_into_strips
from fusedrnn.records.loops import CHEAP, Apply, Buffer, Constant, Load, Loop, Pass, Product, Stage, Store

NUMBERS = Source("numbers")

_LITERALS = (0.0, 1.0)  # any other number is read at run time, so that annealing it compiles nothing
_MOST_RECOMPUTED = 3  # cheap ops that a later pass does again, rather than have the value kept for it


class BoundLoop(NamedTuple):
    """A loop, with what its caller must give it."""

    loop: Loop
    sources: tuple[Source | None, ...]  # of each buffer, or None for the loop's own memory
    matrices: tuple[Matrix, ...]
    numbers: tuple[float, ...]  # the contents of the buffer NUMBERS


class _Write(NamedTuple):
    value: Expr
    target: Source
    start: int
    mode: Any  # as in a `Store`
    columns: Index | None = None  # where the value's columns go, if this writes a `Reduce`
    earliest: int = 0  # of the stages that may do it


_Stage = tuple[list[list[_Write]], list[tuple[Source, Matrix, Source]]]  # its passes and its products


class LoopBuilder:
    """Call `write` for each row that a step writes, and then `build`."""

    def __init__(self, buffer_of: Callable[[Source], Buffer], has_axes: bool = False) -> None:
        self._buffer_of, self._has_axes = buffer_of, has_axes
        self._scratch: dict[Source, Buffer] = {}
        self._numbers: dict[float, int] = {}
        self._replay: list[_Stage] = []
        self._cuts = functools.cache(self._cuts_of)
        self._start_step()

    def end_replay(self) -> None:
        """What has been written so far is the replay. What follows shares no value with it."""
        self._replay = self._ordered()
        self._start_step()

    def _start_step(self) -> None:
        self._writes: list[_Write] = []
        self._products: list[tuple[int, Source, Matrix, Source]] = []  # the stage, operand, matrix and result
        self._operands: dict[Row, Source] = {}
        self._ready: dict[Source, int] = {}  # the first stage that may read such a buffer
        self._stages: dict[Expr, int] = {}
        # For each costly value, the pass that computes it, and its expression in that pass.
        self._computed: dict[Expr, tuple[list[_Write], Expr]] = {}
        self._kept: dict[Expr, Expr] = {}  # the load that replaces such a value in later stages
        self._flatten = ex.rewriter(self._as_load)
        self._stored, self._viewed = functools.cache(self._store), functools.cache(self._view)

    def write(self, target: Source, row: Row, mode: str = "set") -> int:
        """Returns the stage by which the row is complete."""
        # A sum goes straight to a result, and so may cross strips. A saved one must be a copy of the very
        # sum that the step has used, since backward may compare it with a maximum.
        is_result = target.role in ("output", "gradient")
        writes = []
        for start, piece in ex.placed(row):
            if is_result and (total := _as_sum(piece)):
                writes.append(self._reduction(total, target, start, "sum" if mode == "set" else mode))
            else:
                writes.append(_Write(self._flatten(piece), target, start, mode))
        self._writes += [write for write in writes if mode == "set" or not ex.is_constant(write.value, 0)]
        return max(self._stage(write.value) for write in writes)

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
        if isinstance(expr, ex.View):
            viewed = len(expr.operands) == 1 and self._viewed(self._flatten(expr.operands[0]), expr.index)
            return viewed or ex.view((self._stored(expr.operands),), expr.index)
        if isinstance(expr, ex.Apply) and self._has_axes:
            operands = tuple(map(self._flatten, expr.operands))
            if not nest(self._cuts_in(operands)):
                operands = tuple(self._stored((x,)) if self._cuts(x) else x for x in operands)
            return expr.rebuilt(operands)
        if not isinstance(expr, ex.Sum | ex.Reduce | ex.Product):
            return None
        result = self._new("scratch", expr.width)
        if isinstance(expr, ex.Reduce):
            write = self._reduction(expr, result, 0, expr.op)
            if expr.index.distinct < expr.width:  # the columns that get no term are zeroed a stage before
                write = write._replace(earliest=1 + self.write(result, (ex.constant(0, expr.width),)))
            self._writes.append(write)
            stage = max(self._stage(write.value), write.earliest)
        elif isinstance(expr, ex.Sum):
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

    def _reduction(self, expr: ex.Reduce, target: Source, start: int, mode: str) -> _Write:
        terms = self._flatten(expr.operands[0]) if len(expr.operands) == 1 else None
        if terms is None or not nest(self._cuts(terms) | expr.index.cuts):
            terms = self._stored(expr.operands)
        return _Write(terms, target, start + expr.index.start, mode, expr.index)

    def _store(self, row: Row) -> Expr:
        """Have a row written to scratch memory, and return its load."""
        target = self._new("scratch", ex.width_of(row))
        self._ready[target] = self.write(target, row) + 1
        return ex.load(target, 0, ex.width_of(row))

    def _view(self, expr: Expr, index: Index) -> Expr | None:
        """A view of an expression, as the same work on strided loads. None if it must be stored first."""
        if not isinstance(expr, ex.Apply):
            nested = isinstance(expr, ex.View) and index.through(expr.index) is None
            return None if nested else ex.view((expr,), index)
        if index.repeats and _cost(expr) > _MOST_RECOMPUTED:
            return None
        operands = tuple(found for x in expr.operands if (found := self._viewed(x, index)))
        whole = len(operands) == len(expr.operands) and nest(self._cuts_in(operands))
        return expr.rebuilt(operands) if whole else None

    def _cuts_of(self, expr: Expr) -> frozenset[int]:
        """Those that the shape of a pass must have, for it to compute this expression."""
        return expr.index.cuts if isinstance(expr, ex.View) else self._cuts_in(expr.operands)

    def _cuts_in(self, exprs: Iterable[Expr]) -> frozenset[int]:
        return frozenset[int]().union(*map(self._cuts, exprs)) if self._has_axes else frozenset()

    def _cuts_for(self, writes: list[_Write]) -> frozenset[int]:
        return self._cuts_in(x.value for x in writes).union(*(x.columns.cuts for x in writes if x.columns))

    def _stage(self, expr: Expr) -> int:
        """The first stage in which an expression can be computed."""
        if expr not in self._stages:
            loaded = self._ready.get(expr.source, 0) if isinstance(expr, ex.Load) else 0
            self._stages[expr] = max([loaded, *map(self._stage, expr.operands)])
        return self._stages[expr]

    def _ordered(self) -> list[_Stage]:
        by_stage: dict[int, list[_Write]] = defaultdict(list)
        for write in self._writes:
            by_stage[max(self._stage(write.value), write.earliest)].append(write)
        count = max([*by_stage, *(stage for stage, *_ in self._products)]) + 1
        return [
            (self._passes(by_stage[stage]), [each[1:] for each in self._products if each[0] == stage])
            for stage in range(count)
        ]

    def build(self, by_strips: bool = False, kept: dict[Source, Source] | None = None) -> BoundLoop:
        """`kept` has the kept buffer of each carry that has one."""
        sources: dict[Source, int] = {}
        matrices: dict[Matrix, int] = {}

        def number(source: Source) -> int:
            return sources.setdefault(source, len(sources))

        def as_stage(stage: _Stage) -> Stage:
            work = tuple(_as_pass(writes, self._cuts_for(writes), number) for writes in stage[0])
            products = tuple(
                Product(number(operand), matrices.setdefault(matrix, len(matrices)), number(result))
                for operand, matrix, result in stage[1]
            )
            return Stage(work, products)

        replay, stages = tuple(map(as_stage, self._replay)), tuple(map(as_stage, self._ordered()))
        pairs = tuple((number(carry), number(copies)) for carry, copies in (kept or {}).items())
        own = self._scratch | {NUMBERS: Buffer("shared", len(self._numbers))}
        own |= {source: Buffer("shared", source.number) for source in sources if source.role == ex.POSITIONS}
        buffers = tuple(own.get(source) or self._buffer_of(source) for source in sources)
        internal = [x for x, k in sources.items() if x.role == "replay" or buffers[k].kind == "replayed"]
        given = tuple(None if source in self._scratch or source in internal else source for source in sources)
        loop = Loop(buffers, stages, None, pairs, replay)
        loop = cut_into_strips(loop) if by_strips else loop
        return BoundLoop(loop, given, tuple(matrices), tuple(self._numbers))

    def _passes(self, writes: list[_Write]) -> list[list[_Write]]:
        """Group a stage's writes into passes.

        Writes that share a value go into one pass. Those that do not, such as two heads', stay apart.
        """
        groups: list[tuple[set[Expr], list[_Write]]] = []
        for write in writes:
            parts, members = _column_wise(write.value, self._computed), [write]
            for group in [group for group in groups if group[0] & parts]:
                if nest(self._cuts_for(group[1] + members)):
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


def _as_sum(expr: Expr) -> ex.Reduce | None:
    """The expression as a sum that fills all its columns, if it is one, or is one under a row's mask."""
    if isinstance(expr, ex.Reduce):
        return expr if expr.op == "sum" and expr.index.distinct == expr.width else None
    if not (isinstance(expr, ex.Apply) and expr.op == "where" and ex.is_constant(expr.operands[2], 0)):
        return None
    mask, total = ex.scalar_of(expr.operands[0]), _as_sum(expr.operands[1])
    if mask.width > 1 or total is None:
        return None
    return ex.Reduce(tuple(ex.where(mask, x, 0) for x in total.operands), total.width, total.index, total.op)


def _column_wise(root: Expr, computed: dict[Expr, Any]) -> set[Expr]:
    """The parts of an expression that differ from column to column, down to those that will be kept."""
    found, pending = set(), [root]
    while pending:
        expr = pending.pop()
        if expr not in found and not isinstance(expr, ex.Broadcast | ex.Constant):
            found.add(expr)
            if expr not in computed and not isinstance(expr, ex.View):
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


def _as_pass(writes: list[_Write], cuts: frozenset[int], number: Callable[[Source], int]) -> Pass:
    shape = shape_with(cuts, writes[0].value.width)
    in_order, in_one = dense_strides(shape), (0,) * len(shape)
    places: dict[Expr, int] = {}
    values: list[Load | Apply | Constant] = []
    for expr in ex.in_order((write.value for write in writes), leaves=ex.View):
        if isinstance(expr, ex.Broadcast):
            places[expr] = places[expr.operands[0]]
            continue
        places[expr] = len(values)
        match expr:
            case ex.Load():
                values.append(Load(number(expr.source), expr.start, in_one if expr.width == 1 else in_order))
            case ex.View(operands=(ex.Load(source=source, start=start),), index=index):
                values.append(Load(number(source), start + index.start, index.strides_along(shape)))
            case ex.Constant():
                values.append(Constant(expr.value))
            case ex.Apply():
                values.append(Apply(expr.op, tuple(places[operand] for operand in expr.operands)))
            case _:
                raise AssertionError(f"a pass cannot compute a {type(expr).__name__}")

    def store(write: _Write) -> Store:
        plain = in_one if write.mode == "sum" else in_order
        strides = write.columns.strides_along(shape) if write.columns else plain
        return Store(places[write.value], number(write.target), write.start, write.mode, strides)

    return Pass(shape, tuple(values), tuple(map(store, writes)))
