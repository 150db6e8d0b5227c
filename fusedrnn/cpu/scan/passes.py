"""Emits one `Pass` as a nest of loops in LLVM's IR, with vectors along one of its axes.

That axis is taken in blocks of a few vectors. Each value is computed in the outermost loop that determines
it, and a sum stays in registers for as long as its column stays the same.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime import vectors
from fusedrnn.cpu.runtime.vectors import I32, I64, LANES, VECTOR, emit_folded, vector_constant
from fusedrnn.cpu.scan.primitives import EMITTERS
from fusedrnn.records.loops import CHEAP, Apply, Load, Pass, Store

Access = Load | Store

MOST_VECTORS = 4  # in a block. Their sums do not wait for each other, and they share the work on scalars
_MOST_VALUES, _MOST_IF_PLAIN = 64, 8  # a pass with more has blocks of one vector, to keep its code small
_MOST_UNFOLDED = 256  # vectors that wait on the stack for their lanes to be combined


def _cost_along(work: Pass, axis: int) -> float:
    """Roughly the instructions for each element, with vectors along this axis."""
    size = work.shape[axis]
    one_by_one = sum(access.strides[axis] > 1 for access in work.accesses) * min(size, LANES)
    across_lanes = sum(not store.strides[axis] for store in work.stores) * LANES / 2
    return ((len(work.values) + one_by_one) * -(-size // LANES) + across_lanes) / size


def _axes_of(access: Access) -> set[int]:
    return {axis for axis, stride in enumerate(access.strides) if stride}


@dataclass
class Nest:
    b: Any
    work: Pass
    pointer_of: Callable[[Access], Any]  # gives the row that an access starts from
    prefetch: Callable[[Access, Any], None] | None = None  # is told the column of each vector
    gradients: Container[int] = ()  # buffers. What comes from these is never compared, and may round less
    # For a sum, the places along the summed axes over which it is the caller that loops.
    outer_places: Callable[[Store], list[Any]] = lambda _: []
    descends: bool = False  # whether the innermost loop, unless it is along the lanes, begins at its end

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

        # A bare sum of products would wait for its own additions, so it keeps totals for two turns at a time.
        inner = self.order[-1]
        is_bare = len(work.values) <= 3 and inner != lanes and sums[inner] == len(work.stores)
        self.unrolled = 2 if is_bare and work.shape[inner] % 2 == 0 else 1

        self.axes: list[set[int]] = []  # for each value, those along which it varies
        self.is_gradient: list[bool] = []
        for value in work.values:
            operands = value.operands if isinstance(value, Apply) else ()
            own = _axes_of(value) if isinstance(value, Load) else set()
            self.axes.append(own.union(*(self.axes[k] for k in operands)))
            is_loaded = isinstance(value, Load) and value.buffer in self.gradients
            self.is_gradient.append(is_loaded or any(self.is_gradient[k] for k in operands))

        # The state of the loops that are open. A value has a vector for each of the block's, or one for all.
        self.places: dict[int, Any] = {}  # along each axis
        self.turn = 0  # which of the innermost loop's unrolled turns
        self.counts: list[int] = []  # of the lanes in use, in each vector of the block
        self.values: dict[tuple[int, int], Any] = {}
        self.totals: dict[Store, list[Any]] = {}  # the variables in which a store's terms are combined
        self.unfolded: dict[Store, Any] = {}  # an array with a total for each turn of a loop

    def _depth(self, axes: set[int]) -> int:
        """The number of loops inside which something lies that varies along these axes."""
        return max((depth + 1 for depth, axis in enumerate(self.order) if axis in axes), default=0)

    def emit(self, depth: int = 0) -> None:
        """What lies inside the first `depth` loops."""
        b, innermost = self.b, depth == len(self.order)
        totals = [x for x in self.work.stores if x.mode != "set" and self._depth(_axes_of(x)) == depth]
        for store in totals:
            # A sum across the lanes has several totals only so that a loop's turns need not wait in line.
            count = len(self.counts) if store.strides[self.lanes] else 1 if innermost else MOST_VECTORS
            count *= self.unrolled if store.strides[self.lanes] and not innermost else 1
            neutral = vector_constant(-math.inf if store.mode == "max" else -0.0)  # adding -0 costs nothing
            self.totals[store] = [cgutils.alloca_once_value(b, neutral) for _ in range(count)]
        numbers = [number for number, axes in enumerate(self.axes) if self._depth(axes) == depth]
        block = range(len(self.counts) if self.lanes in self.places else 1)
        # Costly work on the block's vectors is interleaved, to hide its latency. Cheap work finishes one
        # vector before it begins the next, which needs the fewest registers.
        values = (self.work.values[number] for number in numbers)
        is_cheap = all(value.op in CHEAP for value in values if isinstance(value, Apply))
        for together in [[k] for k in block] if is_cheap else [block]:
            for number, k in itertools.product(numbers, together):
                if k == 0 or self.lanes in self.axes[number]:
                    self.values[number, k] = self._computed(number, k)
            for store, k in itertools.product(self.work.stores if innermost else (), together):
                self._take(store, k)
        if not innermost:
            self._loop(depth)
        for store in totals:
            self._finish(store, depth)

    def _loop(self, depth: int) -> None:
        b, axis = self.b, self.order[depth]
        size = self.work.shape[axis]
        if axis != self.lanes:
            folded = [x for x in self.work.stores if self._is_folded_later(x, depth)]
            self.unfolded |= {store: cgutils.alloca_once(b, VECTOR, size) for store in folded}
            turns = self.unrolled if axis == self.order[-1] else 1
            with cgutils.for_range_slice(b, I64(0), I64(size), I64(turns)) as (first, _):
                for turn in range(turns):
                    self.places[axis], self.turn = b.add(first, I64(turn)), turn
                    if self.descends and axis == self.order[-1]:
                        self.places[axis] = b.sub(I64(size - 1), self.places[axis])
                    self.emit(depth + 1)
            for store in folded:
                self._fold(store, axis)
        else:
            if whole := size - size % self.block if size > self.block else 0:
                with cgutils.for_range_slice(b, I64(0), I64(whole), I64(self.block)) as (first, _):
                    self.places[axis], self.counts = first, [LANES] * (self.block // LANES)
                    self.emit(depth + 1)
            if rest := [min(LANES, size - first) for first in range(whole, size, LANES)]:
                self.places[axis], self.counts = I64(whole), rest
                self.emit(depth + 1)
        del self.places[axis]

    def _vector_of(self, number: int, k: int) -> Any:
        return self.values[number, k if self.lanes in self.axes[number] else 0]

    def _computed(self, number: int, k: int) -> Any:
        value = self.work.values[number]
        if not isinstance(value, Apply):
            return self._load(value, k) if isinstance(value, Load) else vector_constant(value.value)
        if value.op == "add" and self.is_gradient[number]:
            other, last = sorted(value.operands, key=lambda operand: bool(self._factors(operand)))
            return self._plus(self._vector_of(other, k), last, k)
        return EMITTERS[value.op](self.b, *(self._vector_of(x, k) for x in value.operands))

    def _factors(self, number: int) -> tuple[int, ...]:
        value = self.work.values[number]
        return value.operands if isinstance(value, Apply) and value.op == "mul" else ()

    def _plus(self, total: Any, number: int, k: int) -> Any:
        """`total` plus vector k of a value. If that is a product, it is not rounded first."""
        if factors := self._factors(number):
            return vectors.emit_call(self.b, "fmuladd", *(self._vector_of(x, k) for x in factors), total)
        return self.b.fadd(total, self._vector_of(number, k))

    def _terms_and_factor(self, store: Store) -> tuple[int, int | None]:
        """The value that a store adds up. A gradient's factor that all its terms share is applied last."""
        # An infinite factor would make NaN of the zero in a lane that has no terms.
        has_idle_lanes = self.work.shape[self.lanes] % LANES and not store.strides[self.lanes]
        if self.is_gradient[store.value] and store.mode != "max" and not has_idle_lanes:
            for terms, factor in itertools.permutations(self._factors(store.value), 2):
                if self.axes[factor] <= _axes_of(store):
                    return terms, factor
        return store.value, None

    def _combined(self, store: Store, x: Any, y: Any) -> Any:
        return EMITTERS["maximum" if store.mode == "max" else "add"](self.b, x, y)

    def _take(self, store: Store, k: int) -> None:
        """Write vector k of a store's value, or combine it with the terms before."""
        if store.mode == "set":
            return self._store(store, k, self._vector_of(store.value, k))
        variable = self.totals[store][(self.turn * len(self.counts) + k) % len(self.totals[store])]
        before, (terms, _) = self.b.load(variable), self._terms_and_factor(store)
        if store.mode == "max" or self.work.plain:
            after = self._combined(store, before, self._vector_of(terms, k))
        else:
            after = self._plus(before, terms, k)
        if self.counts[k] < LANES and not store.strides[self.lanes]:
            in_use = ir.VectorType(ir.IntType(1), LANES)([lane < self.counts[k] for lane in range(LANES)])
            after = self.b.select(in_use, after, before)
        self.b.store(after, variable)

    def _finish(self, store: Store, depth: int) -> None:
        """Write the terms that have been combined."""
        b, combine = self.b, functools.partial(self._combined, store)
        results = [b.load(variable) for variable in self.totals[store]]
        count = len(self.counts) if store.strides[self.lanes] else 1
        for k in range(count):
            total = functools.reduce(combine, results[k::count])
            if (factor := self._terms_and_factor(store)[1]) is not None:
                total = b.fmul(total, self._vector_of(factor, k))
            if store in self.unfolded:
                b.store(total, b.gep(self.unfolded[store], [self.places[self.order[depth - 1]]]))
            else:
                self._write(
                    store, k, total if store.strides[self.lanes] else emit_folded(b, [total], combine)
                )

    def _is_folded_later(self, store: Store, depth: int) -> bool:
        """Whether each turn of this loop gives the next column a sum across the lanes."""
        size, stride = self.work.shape[self.order[depth]], store.strides[self.order[depth]]
        ends_here = store.mode != "set" and self._depth(_axes_of(store)) == depth + 1
        fits = stride == 1 and size % LANES == 0 and size <= _MOST_UNFOLDED
        return ends_here and fits and not store.strides[self.lanes]

    def _fold(self, store: Store, axis: int) -> None:
        """LANES sums across the lanes share their shuffles, and fill a vector that lies along this axis."""
        b, totals, along = self.b, self.unfolded[store], copy.copy(self)
        with cgutils.for_range_slice(b, I64(0), I64(self.work.shape[axis]), I64(LANES)) as (first, _):
            rows = [b.load(b.gep(totals, [b.add(first, I64(k))])) for k in range(LANES)]
            along.lanes, along.counts, along.places = axis, [LANES], self.places | {axis: first}
            along._write(store, 0, emit_folded(b, rows, functools.partial(self._combined, store)))

    def _write(self, store: Store, k: int, total: Any) -> None:
        """Loops further out may have brought earlier terms for the same columns."""
        earlier = [place for axis, place in self.places.items() if not store.strides[axis]]
        earlier += self.outer_places(store)
        if store.mode == "add":
            total = self._combined(store, self._load(store, k), total)
        elif earlier:
            is_first = self.b.icmp_signed("==", functools.reduce(self.b.or_, earlier), I64(0))
            total = self.b.select(is_first, total, self._combined(store, self._load(store, k), total))
        self._store(store, k, total)

    def _address(self, access: Access, lane: int = 0, whole: bool = False) -> Any:
        """That of one lane of the block, or with `whole` that of the vector which starts there."""
        b, pointer = self.b, self.pointers[access]
        column = I64(access.start + lane * access.strides[self.lanes])
        for axis, place in self.places.items():
            column = b.add(column, b.mul(place, I64(access.strides[axis])))
        if whole and self.prefetch:
            self.prefetch(access, column)
        return vectors.emit_address(b, pointer, column) if whole else b.gep(pointer, [column])

    def _load(self, access: Access, k: int) -> Any:
        b, stride, first = self.b, access.strides[self.lanes], k * LANES
        if not stride:
            return vectors.emit_broadcast(b, b.load(self._address(access)))
        if stride == 1:
            return vectors.emit_load(b, self._address(access, first, True), I64(self.counts[k]))
        vector = vector_constant(0)
        for lane in range(self.counts[k]):
            vector = b.insert_element(vector, b.load(self._address(access, first + lane)), I32(lane))
        return vector

    def _store(self, store: Store, k: int, vector: Any) -> None:
        b, stride, first = self.b, store.strides[self.lanes], k * LANES
        if stride == 1:
            return vectors.emit_store(b, self._address(store, first, True), I64(self.counts[k]), vector)
        for lane in range(self.counts[k] if stride else 1):
            b.store(b.extract_element(vector, I32(lane)), self._address(store, first + lane))
