"""Runs a compiled cell's `Loop` on the engine."""

import array
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.memory import floats
from fusedrnn.cpu.runtime.recurrence import Packing, packed_size, packing_for, whole_lines
from fusedrnn.cpu.scan.engine import EngineArgs, engine
from fusedrnn.cpu.scan.row_work import RowWork, compile_row_work, stride_of
from fusedrnn.loop_types import Carry, Loop

_WORK_PER_THREAD = 50_000  # multiply-adds in a step that repay one more thread
_WORK_PER_VALUE = 2  # what a column of a pass's value costs, in a product's multiply-adds
_FLOAT_BYTES = 4
_MOST_KEPT_FLOATS = 1 << 14  # scratch up to this size is kept, since allocating it would slow so small a call


class Place(NamedTuple):
    """A place in one of the tensors that a launch is given."""

    tensor: int
    offset: int = 0  # in floats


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


# A launch adds these two to the tensors that it is given.
_SCRATCH, _NULL = -2, Place(-1)

_row_work: dict[str, RowWork] = {}  # by the loop's digest


class Launch:
    """A call of the engine, with all but the tensors' addresses worked out. It keeps none of them.

    A buffer whose place is None gets scratch memory.
    """

    def __init__(
        self,
        loop: Loop,
        buffers: Sequence[Place | None],
        matrices: Sequence[MatrixPlace],
        steps: int,
        rows: int,
        reverse: bool,
        packing: Packing,
        most_threads: int,
        ends: Sequence[Ends],
    ) -> None:
        products = [product for stage in loop.stages for product in stage.products]
        weights = sum(matrices[each.matrix].depth * matrices[each.matrix].width for each in products)
        values = sum(each.width * len(each.values) for stage in loop.stages for each in stage.passes)
        # A step of fewer than four rows takes as long as one of four: its time goes in reading the weights.
        work = max(rows, 4) * weights + rows * values * _WORK_PER_VALUE
        self._threads = min(max(1, work // _WORK_PER_THREAD), most_threads)
        self._scratch_floats = self._steps_taken = 0
        self._spare_scratch: dict[str, Tensor] = {}  # a call takes it out, so no two threads share it

        strides, places = [*map(stride_of, loop.buffers)], list[Place]()
        for place, buffer, stride in zip(buffers, loop.buffers, strides, strict=True):
            copies = {"carry": 2, "step": steps}.get(buffer.kind, 1)
            places.append(place or self._scratch(copies * rows * stride))

        def index_of(place: Place | None) -> int:
            places.append(place or _NULL)
            return len(places) - 1

        code = _row_work.get(loop.digest) or _row_work.setdefault(loop.digest, compile_row_work(loop))
        self._table = array.array("q")
        for address, stage in zip(code.addresses, loop.stages, strict=True):
            self._table.extend((address, len(stage.products)))
        for product in products:
            place, depth, width, *matrix_strides = matrices[product.matrix]
            packed = self._scratch(packed_size(depth, width, self._threads)) if packing.ahead else None
            step_stride = rows * strides[product.result] if loop.buffers[product.result].kind == "step" else 0
            self._table.extend((index_of(place), depth, width, *matrix_strides, index_of(packed)))
            self._table.extend((product.operand, strides[product.operand]))
            self._table.extend((product.result, strides[product.result], step_stride))
        for carry, initial, final in ends:
            self._table.extend((carry, index_of(initial), index_of(final), strides[carry]))

        self._places = [(place.tensor, place.offset * _FLOAT_BYTES) for place in places]
        self._arguments = EngineArgs(
            addresses=0,
            earlier_steps=0,
            table=self._table.buffer_info()[0],
            stages=len(loop.stages),
            products=len(products),
            carries=len(ends),
            T=steps,
            B=rows,
            reverse=reverse,
            widest=max((matrix.width for matrix in matrices), default=1),
            weights=weights,
            paired=packing.paired,
            null=0,
        )

    def _scratch(self, size: int) -> Place:
        place = Place(_SCRATCH, self._scratch_floats)
        self._scratch_floats += whole_lines(size)
        return place

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        """The tensors must be float32 on the CPU, and hold all the places. Nothing is checked."""
        scratch = self._spare_scratch.pop("kept", None)
        scratch = floats(self._scratch_floats) if scratch is None else scratch
        starts = [*map(Tensor.data_ptr, tensors), scratch.data_ptr(), 0]
        addresses = array.array("q", [starts[tensor] + offset for tensor, offset in self._places])
        engine.start([addresses.buffer_info()[0], self._steps_taken, *self._arguments[2:]], self._threads)
        self._steps_taken += self._arguments.T
        if self._scratch_floats <= _MOST_KEPT_FLOATS:
            self._spare_scratch["kept"] = scratch


_launch = functools.lru_cache(maxsize=256)(Launch)


def run_loop(
    loop: Loop,
    tensors: Sequence[Tensor | Carry | None],
    matrices: Sequence[Tensor],
    steps: int,
    rows: int,
    reverse: bool,
    dtype: torch.dtype,
    bfloat16: bool = False,
) -> None:
    """As `reference.scan_loop.run_loop`, on float32 tensors. With `bfloat16` products may round to that."""
    given = [matrix if 1 in matrix.stride() else matrix.contiguous() for matrix in matrices]
    layouts = tuple([MatrixPlace(Place(k), *x.shape, *x.stride()) for k, x in enumerate(given)])

    def place(tensor: Tensor) -> Place:
        given.append(tensor)
        return Place(len(given) - 1)

    places = tuple([place(x) if isinstance(x, Tensor) else None for x in tensors])
    ends = [
        Ends(buffer, None if x.initial is None else place(x.initial), place(x.final))
        for buffer, x in enumerate(tensors)
        if isinstance(x, Carry)
    ]
    if any(tensor.dtype != torch.float32 or not tensor.is_cpu for tensor in given):
        raise TypeError("the CPU's scan needs float32 tensors on the CPU")
    settings = steps, rows, reverse, packing_for(steps, bfloat16), torch.get_num_threads()
    _launch(loop, places, layouts, *settings, tuple(ends))(given)
