"""A call's tensors, in the forms that the generated loops take."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedrnn.compiler import masks
from fusedrnn.compiler.expressions import Load, Source
from fusedrnn.compiler.schedule.backward import Backward
from fusedrnn.compiler.schedule.forward import Forward
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.records.calls import ScanCall
from fusedrnn.records.loops import STRETCH
from fusedrnn.records.scan import CUT, FROZEN, SKIP


class Buffers(dict[Source, Tensor]):
    """One direction's buffers, for the steps from `start` to `stop`. An input is prepared when first read."""

    def __init__(self, call: ScanCall, schedule: Forward | Backward, start: int, stop: int) -> None:
        self.call, self.schedule, self.start, self.stop = call, schedule, start, stop

    def __missing__(self, source: Source) -> Tensor:
        call = self.call
        if source == masks.MASKS:
            table = constants(masks.MASKS_BY_FLAGS, call.inputs[0].device)
            tensor = torch.nn.functional.embedding(self.in_window(flags_with_cuts(call)).long(), table)
        else:
            (kind, width), tensor = self.schedule.graph.inputs[source.number], call.inputs[source.number]
            if tensor.device != call.inputs[0].device:
                devices = f"{call.inputs[0].device} and {tensor.device}"
                raise RuntimeError(f"a scan's tensors must be on one device, got {devices}")
            rows = (call.rows,) if kind in ("step", "state", "sequence") else ()
            leading = (call.steps, *rows) if kind == "step" else rows
            tensor = dense(tensor, dtype_of(call, self.schedule, source), (*leading, width))
            tensor = self.in_window(tensor) if kind == "step" else tensor
        self[source] = tensor
        return tensor

    def in_place(self, source: Source) -> Tensor:
        """A step's input with any strides for T and B, if each row is dense. Any other buffer is as usual."""
        call = self.call
        if source.role == "input" and self.schedule.graph.inputs[source.number].kind == "step":
            x, width = call.inputs[source.number], self.schedule.graph.inputs[source.number].width
            if x.dtype is torch.float32 and x.shape[:2] == (call.steps, call.rows) and not x.is_contiguous():
                if (row := x[0, 0]).is_contiguous() and row.numel() == width:
                    return self.in_window(x)
        return self[source]

    def in_window(self, tensor: Tensor) -> Tensor:
        return tensor if self.stop - self.start == tensor.shape[0] else tensor[self.start : self.stop]

    def empty(self, source: Source, copies: int = 1) -> Tensor:
        """A step buffer or a kept one, or several side by side."""
        buffer, steps = self.schedule.buffers[source], self.stop - self.start
        slices = (steps + STRETCH - 1) // STRETCH if buffer.kind == "kept" else steps
        shape = slices, self.call.rows, copies * buffer.width
        dtype = dtype_of(self.call, self.schedule, source)
        return on_huge_pages(self.call.inputs[0].new_empty(*shape, dtype=dtype))

    def operand(self, columns: Load) -> Tensor:
        """[steps * B, width], as an operand of `matmul`."""
        tensor = self[columns.source]
        rows = tensor.view(-1, tensor.shape[-1])
        if columns.width < tensor.shape[-1]:
            rows = rows.narrow(1, columns.start, columns.width)
        return rows if rows.dtype == self.call.dtype else rows.to(self.call.dtype)

    def tokens_without(self, flags: int = SKIP | FROZEN) -> Tensor | None:
        """bool [steps * B], or None if the call has no flags. By default these tokens have a gradient."""
        given = self.call.flags
        return (
            None if given is None else (self.in_window(given.view(-1, self.call.rows)) & flags == 0).view(-1)
        )


def dtype_of(call: ScanCall, schedule: Forward | Backward, source: Source) -> torch.dtype:
    """The dtype in which a back end gets a buffer or a matrix."""
    if call.dtype is torch.float32:
        return call.dtype
    if source.role == "input":
        kind, given = schedule.graph.inputs[source.number].kind, call.inputs[source.number].dtype
        narrow = kind.endswith("matrix") or (kind in ("step", "shared") and given == call.dtype)
    elif source.role in ("output", "grad_output"):
        narrow = source.number == 0 and call.layer is not None
    else:
        narrow = source.role == "before" or source in schedule.only_for_products
    return call.dtype if narrow else torch.float32


def dense(tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """`view` checks the number of elements, which kernels trust."""
    tensor = (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
    return tensor if tensor.shape == shape else tensor.view(shape)


def flags_with_cuts(call: ScanCall) -> Tensor:
    T, options, device = call.steps, call.options, call.inputs[0].device
    flags = torch.zeros(T, call.rows, dtype=torch.uint8, device=device) if call.flags is None else call.flags
    flags = dense(flags, torch.uint8, (T, call.rows))
    if options.bptt_steps:
        # A cut lies between the steps n - 1 and n, for each multiple n, in the rows that have a step n.
        t = torch.arange(T, device=device).unsqueeze(1)
        cuts = (flags & SKIP == 0) & (t % options.bptt_steps == 0) & (t > 0)
        flags = flags + CUT * (cuts.roll(-1, 0) if options.reverse else cuts).to(torch.uint8)
    return flags


@functools.lru_cache(maxsize=1024)
def constants(numbers: tuple[float, ...] | tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """A number beyond float32's range becomes infinite, as it does in PyTorch's ops."""
    with torch.inference_mode(False):  # a later call may save it for backward
        return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(device, torch.float32)
