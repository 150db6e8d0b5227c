"""One call of a compiled cell, and its tensors in the forms that a back end takes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler import graph as graphs
from fusedrnn.compiler.expressions import Matrix, Source
from fusedrnn.compiler.schedule import MASKS, Columns, Schedule, Variant, best_schedule
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.scan import CLEAR, NO_CLIP, SKIP, ScanOptions

Buffers = dict[Source, Tensor]


class GraphCall(NamedTuple):
    """One call of a compiled cell."""

    graph: str
    inputs: Sequence[Tensor]  # one for each of the graph's, of any shape that has the right elements
    flags: Tensor | None  # [T, B]
    steps: int
    rows: int
    options: ScanOptions
    dtype: torch.dtype  # of the products' operands

    def schedule(self, keep: bool, unused: tuple[int, ...] = ()) -> Schedule:
        masked = self.flags is not None or (keep and self.options.bptt_steps > 0)
        clip_mode = self.options.clip_mode if keep else NO_CLIP
        return _schedule(self.graph, Variant(masked, clip_mode, keep, unused))

    def empty(self, schedule: Schedule, source: Source, steps: int) -> Tensor:
        """A step buffer."""
        shape = steps, self.rows, schedule.buffers[source].width
        return on_huge_pages(self.inputs[0].new_empty(shape, dtype=self.dtype_of(schedule, source)))

    def dtype_of(self, schedule: Schedule, source: Source) -> torch.dtype:
        """The dtype in which a back end gets a buffer or a matrix."""
        if source[0] == "input":
            kind, given = schedule.graph.inputs[source[1]].kind, self.inputs[source[1]].dtype
            narrow = kind.endswith("matrix") or (kind in ("step", "shared") and given == self.dtype)
        else:
            narrow = source[0] == "before" or source in schedule.only_for_products
        return self.dtype if narrow else torch.float32


parse = functools.lru_cache(maxsize=256)(graphs.from_text)


@functools.lru_cache(maxsize=256)
def _schedule(graph: str, variant: Variant) -> Schedule:
    return best_schedule(parse(graph), variant)


def input_buffers(call: GraphCall, schedule: Schedule) -> Buffers:
    """The inputs and the masks, as a back end takes them. `view` checks the sizes, which kernels trust."""
    tensors, device = {}, call.inputs[0].device
    leading = {"state": (call.rows,), "sequence": (call.rows,), "step": (call.steps, call.rows)}
    for index, ((kind, width), tensor) in enumerate(zip(schedule.graph.inputs, call.inputs, strict=True)):
        if tensor.device != device:
            raise RuntimeError(f"a scan's tensors must be on one device, got {device} and {tensor.device}")
        tensor = dense(tensor, call.dtype_of(schedule, ("input", index)))
        shape = *leading.get(kind, ()), width
        tensors["input", index] = tensor if tensor.shape == shape else tensor.view(shape)
    if schedule.masked:
        tensors[MASKS] = _masks(call)
    return tensors


def _masks(call: GraphCall) -> Tensor:
    T, options, device = call.steps, call.options, call.inputs[0].device
    flags = torch.zeros(T, call.rows, dtype=torch.uint8, device=device) if call.flags is None else call.flags
    active, reads = flags.view(T, call.rows) & SKIP == 0, flags & (SKIP | CLEAR) == 0
    passes = reads
    if options.bptt_steps:
        # A cut lies between the steps n - 1 and n, for each multiple n, in the rows that have a step n.
        t = torch.arange(T, device=device).unsqueeze(1)
        cuts = active & (t % options.bptt_steps == 0) & (t > 0)
        passes = reads & ~(cuts.roll(-1, 0) if options.reverse else cuts)
    return torch.stack([active, reads, passes], -1).float()


def for_steps(tensors: Buffers, schedule: Schedule, start: int, steps: int) -> Buffers:
    """The same buffers, for a stretch of the steps."""
    timed = {source for source, buffer in schedule.buffers.items() if buffer.kind == "step"}
    return {source: x[start : start + steps] if source in timed else x for source, x in tensors.items()}


def as_operand(tensors: Buffers, columns: Columns, dtype: torch.dtype) -> Tensor:
    """[1, steps * B, width], as an operand of `matmul`."""
    tensor = tensors[columns.source]
    rows = tensor.view(1, -1, tensor.shape[-1])
    if columns.width < tensor.shape[-1]:
        rows = rows.narrow(2, columns.start, columns.width)
    return rows if rows.dtype == dtype else rows.to(dtype)


def matrix_of(tensors: Buffers, matrix: Matrix) -> Tensor:
    return strided(tensors["input", matrix.input], matrix)


def strided(tensor: Tensor, matrix: Matrix) -> Tensor:
    strides = matrix.depth_stride, matrix.width_stride
    return tensor.as_strided((matrix.depth, matrix.width), strides, tensor.storage_offset() + matrix.offset)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
