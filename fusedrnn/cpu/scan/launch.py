"""Runs a compiled cell's `Loop` on the engine."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.kernel import Prepared
from fusedrnn.cpu.runtime.memory import GAP, LINE, floats
from fusedrnn.cpu.runtime.recurrence import Packing, packed_size, packing_for, whole_lines
from fusedrnn.cpu.scan.engine import NOTES, EngineArgs, engine
from fusedrnn.cpu.scan.row_work import VISIT_FIELDS, RowWork, compile_row_work, stride_of
from fusedrnn.records.loops import Carry, Columns, Direction, Loop
from fusedrnn.records.scan import Windows

_WORK_PER_THREAD = 50_000  # multiply-adds in a step that repay one more thread
_WORK_PER_VALUE = 2  # what a column of a pass's value costs, in a product's multiply-adds
_FLOAT_BYTES = 4
_MOST_COPIED_FLOATS = 1 << 17  # each range of rows has its own copy of scratch buffers up to this size
_MOST_KEPT_FLOATS = 1 << 14  # scratch up to this size is kept, since allocating it would slow so small a call


class Place(NamedTuple):
    """A place in one of the tensors that a launch is given."""

    tensor: int
    offset: int = 0  # in floats
    stride: int = 0  # between its rows, if they are not adjacent


class MatrixPlace(NamedTuple):
    place: Place
    depth: int
    width: int
    depth_stride: int
    width_stride: int  # one of the two strides is 1


class Ends(NamedTuple):
    """The tensors [B, width] from which a carry in scratch memory is filled, and to which it is copied."""

    buffer: int
    initial: Place | None  # None for zeros
    final: Place


class Shape(NamedTuple):
    """All that a launch depends on, apart from its loop and its places."""

    steps: int
    rows: int
    reverse: bool  # of the first direction
    packing: Packing
    most_threads: int
    directions: int = 1  # a second runs the other way
    masks: int | None = None  # the buffer whose first column is 0 where a row has ended
    windows: Windows | None = None  # no gradient crosses between these. They need `masks`


# A launch adds these two to the tensors that it is given.
_SCRATCH, _NULL = -2, Place(-1)

_row_work: dict[tuple[str, tuple[int, ...]], RowWork] = {}  # by the loop's digest and its buffers' strides


class Launch:
    """A call of the engine, with all but the tensors' addresses worked out. It keeps none of them.

    A buffer whose place is None gets scratch memory. Where a row has ended, the loop must pass its carries
    on, write zeros to its step buffers and add nothing to its sums, since the engine does that in its place.
    """

    def __init__(
        self,
        loop: Loop,
        buffers: Sequence[Place | None],
        matrices: Sequence[MatrixPlace],
        ends: Sequence[Ends],
        shape: Shape,
    ) -> None:
        windows = shape.windows or Windows(0, shape.steps, 1)
        rows, passes = windows.number * shape.rows, [work for stage in loop.stages for work in stage.passes]
        products = [product for stage in loop.stages for product in stage.products]
        weights = sum(matrices[each.matrix].depth * matrices[each.matrix].width for each in products)
        # A step of fewer than four rows takes as long as one of four: its time goes in reading the weights.
        work = max(rows, 4) * weights + rows * sum(x.width * len(x.values) for x in passes) * _WORK_PER_VALUE
        self._threads = min(shape.directions * max(1, work // _WORK_PER_THREAD), shape.most_threads)
        self._scratch_floats = self._steps_taken = 0
        self._spare_scratch: dict[str, Tensor] = {}  # a call takes it out, so no two threads share it

        strides, places = list[int](), list[Place]()
        for place, buffer in zip(buffers, loop.buffers, strict=True):
            strides.append((place and place.stride) or stride_of(buffer))
            copies = {"carry": 2, "step": shape.steps}.get(buffer.kind, 1)
            places.append(place or self._scratch(copies * rows * strides[-1]))
        # Small buffers would put the threads' rows too close together, so each range of rows has a copy.
        is_copied = self._threads > 1 and rows >= 8 and self._scratch_floats <= _MOST_COPIED_FLOATS
        own_floats, gap = (self._scratch_floats + GAP, GAP) if is_copied else (0, LINE)
        self._scratch_floats = max(self._scratch_floats, self._threads * own_floats)

        def index_of(place: Place | None) -> int:
            places.append(place or _NULL)
            return len(places) - 1

        key = loop.digest, tuple(strides)
        code = _row_work.get(key) or _row_work.setdefault(key, compile_row_work(loop, strides))
        self._table = array.array("q")
        for address, stage in zip(code.addresses, loop.stages, strict=True):
            self._table.extend((address, len(stage.products)))
        for product in products:
            place, depth, width, *matrix_strides = matrices[product.matrix]
            packed = self._scratch(packed_size(depth, width, self._threads)) if shape.packing.ahead else None
            self._table.extend((index_of(place), depth, width, *matrix_strides, index_of(packed)))
            for index in (product.operand, product.result):
                self._table.extend((index, strides[index]))
        for carry, initial, final in ends:
            self._table.extend((carry, index_of(initial), index_of(final), strides[carry]))
        written = {x.buffer for work in passes for x in work.stores if loop.buffers[x.buffer].kind == "step"}
        for index in written:
            self._table.extend((index, loop.buffers[index].width, strides[index]))

        masks, own = index_of(None) if shape.masks is None else shape.masks, index_of(Place(_SCRATCH))
        count = len(places) + 1  # with that of the visits
        visits_floats = whole_lines(2 * (count + VISIT_FIELDS * rows)) + gap  # an int64 takes two floats
        self._arguments = EngineArgs(
            addresses=0,
            reverse=shape.reverse,
            earlier_steps=0,
            table=self._table.buffer_info()[0],
            stages=len(loop.stages),
            products=len(products),
            carries=len(ends),
            written=len(written),
            masks=masks,
            masks_stride=0 if shape.masks is None else strides[shape.masks],
            visits=index_of(self._scratch(self._threads * visits_floats)),
            visits_stride=visits_floats // 2,
            address_count=count,
            own=own,
            own_bytes=own_floats * _FLOAT_BYTES,
            T=shape.steps,
            B=shape.rows,
            origin=windows.origin,
            length=windows.length,
            windows=windows.number,
            widest=max((matrix.width for matrix in matrices), default=1),
            weights=weights,
            paired=shape.packing.paired,
            notes=0,
        )
        self._places = [(place.tensor, place.offset * _FLOAT_BYTES) for place in places]
        # From one direction to the next, the first two arguments move by these amounts.
        self._moves = {0: len(places) * self._table.itemsize, 1: -1 if shape.reverse else 1}

    def _scratch(self, size: int) -> Place:
        place = Place(_SCRATCH, self._scratch_floats)
        self._scratch_floats += whole_lines(size)
        return place

    def __call__(self, *directions: Sequence[int]) -> None:
        """Takes the addresses of each direction's tensors, which must hold all the places as float32."""
        scratch = self._spare_scratch.pop("kept", None)
        scratch = floats(len(directions) * self._scratch_floats) if scratch is None else scratch
        addresses, own_scratch = array.array("q"), scratch.data_ptr()
        for tensors in directions:
            starts = [*tensors, own_scratch, 0]
            addresses.extend([starts[tensor] + offset for tensor, offset in self._places])
            own_scratch += self._scratch_floats * _FLOAT_BYTES
        values = [addresses.buffer_info()[0], self._arguments.reverse, self._steps_taken]
        values += self._arguments[3:]
        engine.start(values, self._threads, len(directions), self._moves)
        self._steps_taken += self._arguments.length
        if self._scratch_floats <= _MOST_KEPT_FLOATS:
            self._spare_scratch["kept"] = scratch

    def kept(self, tensors: Sequence[int]) -> tuple[Any, Callable[[int], Prepared]]:
        """For many calls of one direction on matrices that never change, which only the first then packs.

        Returns the array of the buffers' addresses, which the caller may change between calls, and a function
        that prepares a call of any number of steps. Every step buffer must have a place.
        """
        scratch, notes = floats(self._scratch_floats), array.array("q", [0] * NOTES)
        starts = [*tensors, scratch.data_ptr(), 0]
        addresses = array.array("q", [starts[tensor] + offset for tensor, offset in self._places])
        places = {"addresses": addresses.buffer_info()[0], "notes": notes.buffer_info()[0]}
        arguments = self._arguments._replace(**places)

        def prepare(steps: int) -> Prepared:
            run, kept_alive = engine.prepare([*arguments._replace(T=steps, length=steps)], self._threads)
            return Prepared(run, (kept_alive, self, scratch, notes, addresses))

        return addresses, prepare


@functools.lru_cache(maxsize=256)
def _launch(
    loop: Loop, strides: tuple[int, ...], layouts: tuple[tuple[int, ...], ...], shape: Shape
) -> Launch:
    """For the addresses that `run_loops` lists: two for each buffer, and then one for each matrix."""
    given = {k for k, buffer in enumerate(loop.buffers) if buffer.kind in ("shared", "sequence", "step")}
    places = [Place(2 * k, stride=stride) if k in given else None for k, stride in enumerate(strides)]
    matrices = [MatrixPlace(Place(2 * len(places) + k), *layout) for k, layout in enumerate(layouts)]
    ends = [Ends(k, Place(2 * k), Place(2 * k + 1)) for k, x in enumerate(loop.buffers) if x.kind == "carry"]
    return Launch(loop, places, matrices, ends, shape)


def run_loops(
    loop: Loop,
    directions: Sequence[Direction],
    steps: int,
    rows: int,
    masks: int | None,
    windows: Windows | None,
    bfloat16: bool,
) -> None:
    """Run all directions in one launch, on float32 tensors. With `bfloat16` products may round to that.

    `masks` and `windows` are as in `Shape`. With windows, a sum over the steps has each window's rows.
    """
    matrices = [[x if 1 in x.stride() else x.contiguous() for x in each.matrices] for each in directions]
    addresses = [
        [address for x in each.tensors for address in addresses_of(x)] + [*map(_address, own)]
        for each, own in zip(directions, matrices, strict=True)
    ]
    first = directions[0]
    strides = tuple([x.tensor.shape[-1] if isinstance(x, Columns) else 0 for x in first.tensors])
    layouts = tuple([(*x.shape, *x.stride()) for x in matrices[0]])
    packing = packing_for(windows.length if windows else steps, bfloat16)
    threads = torch.get_num_threads()
    shape = Shape(steps, rows, first.reverse, packing, threads, len(directions), masks, windows)
    _launch(loop, strides, layouts, shape)(*addresses)


def addresses_of(given: Tensor | Carry | Columns | None) -> tuple[int, int]:
    if isinstance(given, Carry):
        return _address(given.initial), _address(given.final)
    if isinstance(given, Columns):
        return _address(given.tensor) + given.start * _FLOAT_BYTES, 0
    return _address(given), 0


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        raise TypeError("the CPU's scan needs float32 tensors on the CPU")
    return tensor.data_ptr()
