"""Emits one `Pass` as a nest of loops in LLVM's IR, with vectors along one of its axes.

That axis is taken in blocks of a few vectors. Each value is computed in the outermost loop that determines
it, and a sum stays in registers for as long as its column stays the same.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.vectors import (
    I32,
    I64,
    INDICES,
    LANES,
    VECTOR,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_store,
    vector_constant,
)
from fusedrnn.cpu.scan.primitives import EMITTERS
from fusedrnn.records.loops import Apply, Load, Pass, Store

Access = Load | Store
Vectors = list[
    Any
]  # one for each vector of a block, or one in all for a value that is the same in every lane

MOST_VECTORS = 4  # in a block. Their sums do not wait for each other, and they share the work on scalars
_MOST_VALUES = 64  # a pass with more has blocks of one vector, to keep its code small


def emit_pass(
    b: Any,
    work: Pass,
    pointer_of: Callable[[Access], Any],
    prefetch: Callable[[Access, Any], None] | None = None,
    gradients: Container[int] = (),
) -> None:
    """`pointer_of` gives the row that an access starts from. `prefetch` is told each vector's column.

    What is computed from the buffers `gradients` is never compared with a saved value, so it may round less.
    """
    _Nest(b, work, pointer_of, prefetch, gradients).emit(0, {}, [], {})


def _cost_along(work: Pass, axis: int) -> float:
    """Roughly the instructions for each element, with vectors along this axis."""
    size = work.shape[axis]
    one_by_one = sum(access.strides[axis] > 1 for access in work.accesses) * min(size, LANES)
    across_lanes = sum(not store.strides[axis] for store in work.stores) * LANES / 2
    return ((len(work.values) + one_by_one) * -(-size // LANES) + across_lanes) / size


def _fused_sums(work: Pass, gradients: Container[int]) -> dict[int, tuple[int, int]]:
    """For each sum of a gradient that has a product for a term: that product, and the other term."""
    derived, fused = set[int](), {}
    for number, value in enumerate(work.values):
        if isinstance(value, Load) and value.buffer in gradients:
            derived.add(number)
        elif isinstance(value, Apply) and derived.intersection(value.operands):
            derived.add(number)
            for first, second in itertools.permutations(value.operands if value.op == "add" else (), 2):
                if getattr(work.values[first], "op", None) == "mul":
                    fused[number] = first, second
    return fused


class _Nest:
    def __init__(
        self,
        b: Any,
        work: Pass,
        pointer_of: Callable[[Access], Any],
        prefetch: Any,
        gradients: Container[int],
    ) -> None:
        self.b, self.work, self.prefetch = b, work, prefetch
        self.pointers = {access: pointer_of(access) for access in work.accesses}
        axes = [axis for axis, size in enumerate(work.shape) if size > 1]
        self.lanes = lanes = min(reversed(axes), key=functools.partial(_cost_along, work), default=0)
        self.block = LANES * (1 if work.plain or len(work.values) > _MOST_VALUES else MOST_VECTORS)

        def sums_along(axis: int) -> int:
            return sum(not store.strides[axis] for store in work.stores)

        # The axes that are summed go innermost. With no sums, the blocks do, which reads memory in order.
        others = sorted((axis for axis in axes if axis != lanes), key=sums_along)
        blocks_first = work.shape[lanes] <= self.block or (
            any(map(sums_along, others)) and not sums_along(lanes)
        )
        self.order = [lanes, *others] if blocks_first else [*others, lanes]
        self.depths: list[int] = []  # for each value, the number of loops that it must lie inside
        for value in work.values:
            inherited = [self.depths[k] for k in value.operands] if isinstance(value, Apply) else []
            self.depths.append(self._depth(value) if isinstance(value, Load) else max(inherited, default=0))
        self.fused = _fused_sums(work, gradients)
        self.totals: dict[Store, list[Any]] = {}  # the variables in which a store's terms are combined

    def _depth(self, access: Access) -> int:
        return max((depth + 1 for depth, axis in enumerate(self.order) if access.strides[axis]), default=0)

    def emit(self, depth: int, places: dict[int, Any], counts: list[int], known: dict[int, Vectors]) -> None:
        """What lies inside the first `depth` loops. `counts` has the lanes in use in each vector."""
        b, values = self.b, dict(known)
        for number, value in enumerate(self.work.values):
            if self.depths[number] != depth:
                continue
            if isinstance(value, Load):
                values[number] = self._load(value, places, counts)
            elif number in self.fused:
                product, other = self.fused[number]
                each = range(max(len(values[product]), len(values[other])))
                values[number] = [
                    self._plus(values[other][k % len(values[other])], product, values, k) for k in each
                ]
            elif isinstance(value, Apply):
                operands = [values[k] for k in value.operands]
                each = range(max(map(len, operands)))
                values[number] = [EMITTERS[value.op](b, *(x[k % len(x)] for x in operands)) for k in each]
            else:
                values[number] = [vector_constant(value.value)]
        totals = [x for x in self.work.stores if x.mode != "set" and self._depth(x) == depth]
        vectors = len(counts) or -(-min(self.block, self.work.shape[self.lanes]) // LANES)
        for store in totals:
            # A sum across the lanes needs several totals only to keep a loop's turns from waiting for each other.
            count = vectors if store.strides[self.lanes] else min(vectors, 1 + (depth < len(self.order)))
            self.totals[store] = [cgutils.alloca_once_value(b, _neutral(store)) for _ in range(count)]

        if depth == len(self.order):
            for store in self.work.stores:
                self._take(store, values, places, counts)
        elif (axis := self.order[depth]) != self.lanes:
            with cgutils.for_range(b, I64(self.work.shape[axis])) as loop:
                self.emit(depth + 1, places | {axis: loop.index}, counts, values)
        else:
            size = self.work.shape[axis]
            whole = size - size % self.block if size > self.block else 0
            if whole:
                with cgutils.for_range_slice(b, I64(0), I64(whole), I64(self.block)) as (first, _):
                    self.emit(depth + 1, places | {axis: first}, [LANES] * (self.block // LANES), values)
            if rest := [min(LANES, size - first) for first in range(whole, size, LANES)]:
                self.emit(depth + 1, places | {axis: I64(whole)}, rest, values)

        for store in totals:
            self._finish(store, places, counts)

    def _take(
        self, store: Store, values: dict[int, Vectors], places: dict[int, Any], counts: list[int]
    ) -> None:
        """Write a block of a store's value, or combine it with the terms before."""
        b = self.b
        results = [values[store.value][k % len(values[store.value])] for k in range(len(counts))]
        if store.mode == "set":
            self._store(store, places, counts, results)
            return
        for k, (variable, count) in enumerate(zip(itertools.cycle(self.totals[store]), counts)):
            before = b.load(variable)
            if store.mode == "max" or self.work.plain:
                after = _combined(b, store, before, results[k])
            else:
                after = self._plus(before, store.value, values, k)
            if count < LANES and not store.strides[self.lanes]:
                after = b.select(
                    ir.VectorType(ir.IntType(1), LANES)([k < count for k in range(LANES)]), after, before
                )
            b.store(after, variable)

    def _plus(self, total: Any, number: int, values: dict[int, Vectors], k: int) -> Any:
        """`total` plus vector k of a value. The products in it are not rounded before they are added."""
        value = self.work.values[number]
        if isinstance(value, Apply) and self.depths[number] == len(self.order):
            if value.op == "mul":
                return emit_call(
                    self.b, "fmuladd", *(values[x][k % len(values[x])] for x in value.operands), total
                )
            if value.op == "add" and all(
                getattr(self.work.values[x], "op", None) == "mul" for x in value.operands
            ):
                return self._plus(
                    self._plus(total, value.operands[0], values, k), value.operands[1], values, k
                )
        return self.b.fadd(total, values[number][k % len(values[number])])

    def _finish(self, store: Store, places: dict[int, Any], counts: list[int]) -> None:
        """Write the terms that have been combined. Loops further out may bring more for the same columns."""
        b, combine = self.b, functools.partial(_combined, self.b, store)
        results = [b.load(variable) for variable in self.totals[store]]
        if not store.strides[self.lanes]:
            total, step = functools.reduce(combine, results), LANES
            while step := step // 2:
                total = combine(
                    total, b.shuffle_vector(total, total, INDICES([k ^ step for k in range(LANES)]))
                )
            results = [total]
        outer = [place for axis, place in places.items() if not store.strides[axis]]
        if store.mode == "add" or outer:
            joined = [*map(combine, self._load(store, places, counts), results)]
            is_first = b.icmp_signed(
                "==", functools.reduce(b.or_, outer, I64(int(store.mode == "add"))), I64(0)
            )
            results = [b.select(is_first, x, y) for x, y in zip(results, joined, strict=True)]
        self._store(store, places, counts, results)

    def _column(self, access: Access, places: dict[int, Any], lane: int = 0) -> Any:
        column = I64(access.start + lane * access.strides[self.lanes])
        for axis, place in places.items():
            column = self.b.add(column, self.b.mul(place, I64(access.strides[axis])))
        return column

    def _element(self, access: Access, places: dict[int, Any], lane: int = 0) -> Any:
        return self.b.gep(self.pointers[access], [self._column(access, places, lane)])

    def _vector(self, access: Access, places: dict[int, Any], lane: int) -> Any:
        column = self._column(access, places, lane)
        if self.prefetch:
            self.prefetch(access, column)
        return emit_address(self.b, self.pointers[access], column)

    def _load(self, access: Access, places: dict[int, Any], counts: Sequence[int]) -> Vectors:
        b, stride = self.b, access.strides[self.lanes]
        if not stride:
            return [emit_broadcast(b, b.load(self._element(access, places)))]
        if stride == 1:
            return [
                emit_load(b, self._vector(access, places, k * LANES), I64(n)) for k, n in enumerate(counts)
            ]
        vectors = [VECTOR(None)] * len(counts)
        for lane in range(sum(counts)):
            element = b.load(self._element(access, places, lane))
            vectors[lane // LANES] = b.insert_element(vectors[lane // LANES], element, I32(lane % LANES))
        return vectors

    def _store(self, store: Store, places: dict[int, Any], counts: Sequence[int], vectors: Vectors) -> None:
        b, stride = self.b, store.strides[self.lanes]
        if stride == 1:
            for k, count in enumerate(counts):
                emit_store(b, self._vector(store, places, k * LANES), I64(count), vectors[k])
            return
        for lane in range(sum(counts) if stride else 1):
            b.store(
                b.extract_element(vectors[lane // LANES], I32(lane % LANES)),
                self._element(store, places, lane),
            )


def _neutral(store: Store) -> Any:
    return vector_constant(-math.inf if store.mode == "max" else -0.0)  # LLVM leaves out an addition of -0


def _combined(b: Any, store: Store, x: Any, y: Any) -> Any:
    return EMITTERS["maximum" if store.mode == "max" else "add"](b, x, y)
