"""Emits one `Pass` as a nest of loops in LLVM's IR, with vectors along one of its axes.

That axis is taken in blocks of a few vectors. Each value is computed in the outermost loop that determines
it, and a sum stays in registers for as long as its column stays the same.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime import vectors
from fusedrnn.cpu.runtime.vectors import I32, I64, INDICES, LANES, vector_constant
from fusedrnn.cpu.scan.primitives import EMITTERS
from fusedrnn.records.loops import Apply, Load, Pass, Store

Access = Load | Store

MOST_VECTORS = 4  # in a block. Their sums do not wait for each other, and they share the work on scalars
_MOST_VALUES, _MOST_IF_PLAIN = 64, 8  # a pass with more has blocks of one vector, to keep its code small


def _cost_along(work: Pass, axis: int) -> float:
    """Roughly the instructions for each element, with vectors along this axis."""
    size = work.shape[axis]
    one_by_one = sum(access.strides[axis] > 1 for access in work.accesses) * min(size, LANES)
    across_lanes = sum(not store.strides[axis] for store in work.stores) * LANES / 2
    return ((len(work.values) + one_by_one) * -(-size // LANES) + across_lanes) / size


@dataclass
class Nest:
    b: Any
    work: Pass
    pointer_of: Callable[[Access], Any]  # gives the row that an access starts from
    prefetch: Callable[[Access, Any], None] | None = None  # is told the column of each vector
    gradients: Container[int] = ()  # buffers. What comes from these is never compared, and may round less

    def __post_init__(self) -> None:
        work = self.work
        self.pointers = {access: self.pointer_of(access) for access in work.accesses}
        axes = [axis for axis, size in enumerate(work.shape) if size > 1]
        self.lanes = lanes = min(reversed(axes), key=functools.partial(_cost_along, work), default=0)
        most_values = _MOST_IF_PLAIN if work.plain else _MOST_VALUES
        self.block = LANES * (1 if len(work.values) > most_values else MOST_VECTORS)
        # The axes that are summed go innermost. With no sums, the blocks do, which reads memory in order.
        sums = [sum(not store.strides[axis] for store in work.stores) for axis in range(len(work.shape))]
        others = sorted((axis for axis in axes if axis != lanes), key=sums.__getitem__)
        blocks_first = work.shape[lanes] <= self.block or (any(sums[k] for k in others) and not sums[lanes])
        self.order = [lanes, *others] if blocks_first else [*others, lanes]

        self.depths: list[int] = []  # for each value, the number of loops that it must lie inside
        self.is_gradient: list[bool] = []
        for value in work.values:
            if isinstance(value, Apply):
                self.depths.append(max(self.depths[k] for k in value.operands))
                self.is_gradient.append(any(self.is_gradient[k] for k in value.operands))
            else:
                self.depths.append(self._depth(value) if isinstance(value, Load) else 0)
                self.is_gradient.append(isinstance(value, Load) and value.buffer in self.gradients)

        # The state of the loops that are open. A value has a vector for each of the block's, or one for all.
        self.places: dict[int, Any] = {}  # along each axis
        self.counts: list[int] = []  # of the lanes in use, in each vector of the block
        self.values: dict[int, list[Any]] = {}
        self.totals: dict[Store, list[Any]] = {}  # the variables in which a store's terms are combined

    def _depth(self, access: Access) -> int:
        return max((depth + 1 for depth, axis in enumerate(self.order) if access.strides[axis]), default=0)

    def emit(self, depth: int = 0) -> None:
        """What lies inside the first `depth` loops."""
        b, innermost = self.b, depth == len(self.order)
        for number in (number for number, own in enumerate(self.depths) if own == depth):
            self.values[number] = self._computed(number)
        totals = [x for x in self.work.stores if x.mode != "set" and self._depth(x) == depth]
        for store in totals:
            # A sum across the lanes has a second total only so that a loop's turns need not wait in line.
            count = len(self.counts) if store.strides[self.lanes] else 1 + (not innermost)
            neutral = vector_constant(-math.inf if store.mode == "max" else -0.0)  # adding -0 costs nothing
            self.totals[store] = [cgutils.alloca_once_value(b, neutral) for _ in range(count)]
        if innermost:
            for store in self.work.stores:
                self._take(store)
        elif (axis := self.order[depth]) != self.lanes:
            with cgutils.for_range(b, I64(self.work.shape[axis])) as loop:
                self.places[axis] = loop.index
                self.emit(depth + 1)
        else:
            size = self.work.shape[axis]
            if whole := size - size % self.block if size > self.block else 0:
                with cgutils.for_range_slice(b, I64(0), I64(whole), I64(self.block)) as (first, _):
                    self.places[axis], self.counts = first, [LANES] * (self.block // LANES)
                    self.emit(depth + 1)
            if rest := [min(LANES, size - first) for first in range(whole, size, LANES)]:
                self.places[axis], self.counts = I64(whole), rest
                self.emit(depth + 1)
        self.places = {axis: self.places[axis] for axis in self.order[:depth]}
        for store in totals:
            self._finish(store)

    def _vector_of(self, number: int, k: int) -> Any:
        return self.values[number][k % len(self.values[number])]

    def _computed(self, number: int) -> list[Any]:
        value = self.work.values[number]
        if not isinstance(value, Apply):
            return self._load(value) if isinstance(value, Load) else [vector_constant(value.value)]
        block = range(max(len(self.values[operand]) for operand in value.operands))
        if value.op == "add" and self.is_gradient[number]:
            other, last = sorted(value.operands, key=lambda operand: bool(self._factors(operand)))
            return [self._plus(self._vector_of(other, k), last, k) for k in block]
        return [EMITTERS[value.op](self.b, *(self._vector_of(x, k) for x in value.operands)) for k in block]

    def _factors(self, number: int) -> tuple[int, ...]:
        value = self.work.values[number]
        return value.operands if isinstance(value, Apply) and value.op == "mul" else ()

    def _plus(self, total: Any, number: int, k: int) -> Any:
        """`total` plus vector k of a value. If that is a product, it is not rounded first."""
        if factors := self._factors(number):
            return vectors.emit_call(self.b, "fmuladd", *(self._vector_of(x, k) for x in factors), total)
        return self.b.fadd(total, self._vector_of(number, k))

    def _combined(self, store: Store, x: Any, y: Any) -> Any:
        return EMITTERS["maximum" if store.mode == "max" else "add"](self.b, x, y)

    def _take(self, store: Store) -> None:
        """Write a block of a store's value, or combine it with the terms before."""
        if store.mode == "set":
            return self._store(store, [self._vector_of(store.value, k) for k in range(len(self.counts))])
        for k, (variable, count) in enumerate(zip(itertools.cycle(self.totals[store]), self.counts)):
            before = self.b.load(variable)
            if store.mode == "max" or self.work.plain:
                after = self._combined(store, before, self._vector_of(store.value, k))
            else:
                after = self._plus(before, store.value, k)
            if count < LANES and not store.strides[self.lanes]:
                in_use = ir.VectorType(ir.IntType(1), LANES)([lane < count for lane in range(LANES)])
                after = self.b.select(in_use, after, before)
            self.b.store(after, variable)

    def _finish(self, store: Store) -> None:
        """Write the terms that have been combined. Loops further out may bring more for the same columns."""
        b, combine = self.b, functools.partial(self._combined, store)
        results = [b.load(variable) for variable in self.totals[store]]
        if not store.strides[self.lanes]:
            total, step = functools.reduce(combine, results), LANES
            while step := step // 2:
                swapped = b.shuffle_vector(total, total, INDICES([lane ^ step for lane in range(LANES)]))
                total = combine(total, swapped)
            results = [total]
        earlier = [place for axis, place in self.places.items() if not store.strides[axis]]
        if store.mode == "add":
            results = [*map(combine, self._load(store), results)]
        elif earlier:
            is_first = b.icmp_signed("==", functools.reduce(b.or_, earlier), I64(0))
            pairs = zip(self._load(store), results, strict=True)
            results = [b.select(is_first, new, combine(old, new)) for old, new in pairs]
        self._store(store, results)

    def _address(self, access: Access, lane: int = 0, whole: bool = False) -> Any:
        """That of one lane of the block, or with `whole` that of the vector which starts there."""
        b, pointer = self.b, self.pointers[access]
        column = I64(access.start + lane * access.strides[self.lanes])
        for axis, place in self.places.items():
            column = b.add(column, b.mul(place, I64(access.strides[axis])))
        if whole and self.prefetch:
            self.prefetch(access, column)
        return vectors.emit_address(b, pointer, column) if whole else b.gep(pointer, [column])

    def _load(self, access: Access) -> list[Any]:
        b, stride, counts = self.b, access.strides[self.lanes], list(enumerate(self.counts))
        if not stride:
            return [vectors.emit_broadcast(b, b.load(self._address(access)))]
        if stride == 1:
            return [vectors.emit_load(b, self._address(access, k * LANES, True), I64(n)) for k, n in counts]
        block = [vector_constant(0)] * len(counts)
        for k, lane in (divmod(place, LANES) for place in range(sum(self.counts))):
            block[k] = b.insert_element(block[k], b.load(self._address(access, k * LANES + lane)), I32(lane))
        return block

    def _store(self, store: Store, block: list[Any]) -> None:
        b, stride = self.b, store.strides[self.lanes]
        if stride == 1:
            for k, count in enumerate(self.counts):
                vectors.emit_store(b, self._address(store, k * LANES, True), I64(count), block[k])
            return
        for k, lane in (divmod(place, LANES) for place in range(sum(self.counts) if stride else 1)):
            b.store(b.extract_element(block[k], I32(lane)), self._address(store, k * LANES + lane))
