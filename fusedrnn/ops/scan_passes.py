"""A compiled cell's forward and backward pass: a loop on the back end, and the large products around it."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.compiler import graph as graphs
from fusedrnn.compiler.expressions import Matrix, Source
from fusedrnn.compiler.loops import NUMBERS, BoundLoop
from fusedrnn.compiler.schedule import CLIPPED, LIMIT, MASKS, Columns, Schedule, Variant, best_schedule
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.scan import CLEAR, JOINT, NO_CLIP, SKIP, ScanOptions

_INFERENCE_FLOATS = 1 << 21  # on a CPU, what the products of the inputs may take at once where none is kept
_LEAST_INFERENCE_STEPS = 32  # each stretch of steps packs the weights again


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
        return _schedule(
            self.graph, Variant(masked, self.options.clip_mode if keep else NO_CLIP, keep, unused)
        )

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


def forward(call: GraphCall, backend: ModuleType, keep: bool) -> list[Tensor]:
    """The last states [B, width] and the outputs [T, B, width], in float32; then what backward needs."""
    schedule, T = call.schedule(keep), call.steps
    tensors, count = _inputs(call, schedule), len(schedule.graph.new_states)
    outputs = [("output", index) for index in range(len(schedule.graph.outputs))]
    for source in (*outputs, *schedule.saved):
        if source[0] != "before":
            tensors[source] = call.empty(schedule, source, T)

    stretch = T
    if not keep and schedule.before and call.inputs[0].is_cpu:
        floats_per_step = call.rows * sum(matrix.width for _, matrix in schedule.before)
        stretch = max(_LEAST_INFERENCE_STEPS, _INFERENCE_FLOATS // floats_per_step)
    states = [tensors["input", index] for index in range(count)]
    for start in range(0, T, stretch)[:: -1 if call.options.reverse else 1]:
        steps = min(stretch, T - start)
        part = _steps(tensors, schedule, start, steps) if steps < T else tensors
        for index, (columns, matrix) in enumerate(schedule.before):
            result = backend.matmul(_rows(part, columns, call.dtype), _view(tensors, matrix)[None])
            part["before", index] = result.view(steps, call.rows, matrix.width)
        states = _run(call, backend, schedule.forward, part, states, steps, call.options.reverse)
    return [*states, *(tensors[source] for source in (*outputs, *schedule.saved))]


def backward(
    call: GraphCall,
    backend: ModuleType,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The clip's counts [3], and then the gradient of each input that is wanted."""
    graph, (start, stop, reverse, *_) = parse(call.graph), call.options
    count, steps, like = len(graph.new_states), stop - start, call.inputs[0]
    zeros = functools.partial(like.new_zeros, dtype=torch.float32)
    # A state also gets a gradient from the next step, unless that step does not read it.
    unused = tuple(k for k, grad in enumerate(grads) if grad is None and not graph.passes_gradient_to(k))
    schedule = call.schedule(keep=True, unused=unused)
    assert schedule.backward is not None
    tensors = _inputs(call, schedule) | dict(zip(schedule.saved, saved, strict=True))
    for index, upstream in enumerate(grads[count:]):
        if upstream is not None:
            tensors["grad_output", index] = _dense(upstream, torch.float32).view(call.steps, call.rows, -1)
    if steps < call.steps:
        tensors = _steps(tensors, schedule, start, steps)
    for source, buffer in schedule.buffers.items():
        if source[0] == "gradient" or (source == CLIPPED and call.options.clip_mode == JOINT):
            each_step = buffer.kind == "step"
            tensors[source] = (
                call.empty(schedule, source, steps) if each_step else zeros(call.rows, buffer.width)
            )
    if call.options.clip_mode != NO_CLIP:
        limit = min(call.options.clip_threshold, torch.finfo(torch.float32).max)
        tensors[LIMIT] = like.new_full((1,), limit, dtype=torch.float32)

    # A state's gradient crosses the steps outside the window only in rows that skip them all.
    early, late = (0, start), (stop, call.steps)
    last = [zeros(call.rows, graph.inputs[k].width) if x is None else x for k, x in enumerate(grads[:count])]
    grad_states = _across(call, last, *(early if reverse else late))
    if steps:
        grad_states = _run(call, backend, schedule.backward, tensors, grad_states, steps, not reverse)
    found = dict(enumerate(_across(call, grad_states, *(late if reverse else early))))
    if steps:
        _add_terms(call, backend, schedule, tensors, wanted, found)

    gradients = []
    for index, input in enumerate(call.inputs):
        if wanted[index]:
            grad = found.get(index)
            if grad is not None and graph.inputs[index].kind == "step" and steps < call.steps:
                grad = F.pad(grad, (0, 0, 0, 0, start, call.steps - stop))
            gradients.append(
                input.new_zeros(input.shape) if grad is None else _dense(grad, input.dtype).view(input.shape)
            )
    return [_counts(call, tensors), *gradients]


def _add_terms(
    call: GraphCall,
    backend: ModuleType,
    schedule: Schedule,
    tensors: dict[Source, Tensor],
    wanted: Sequence[bool],
    found: dict[int, Tensor],
) -> None:
    """Finish the gradients that the loop has left in its buffers. No two of them may share memory."""
    inputs, handed_out = schedule.graph.inputs, set()
    for ((_, index), start, width), source, matrix in schedule.terms:
        if not wanted[index]:
            continue
        term = tensors[source]
        if matrix is not None:
            rows = _rows(tensors, Columns(source, 0, matrix.depth), call.dtype)
            term = backend.matmul(rows, _view(tensors, matrix)[None]).view(*term.shape[:2], matrix.width)
        term = term.sum(-1, keepdim=True) if term.shape[-1] > width else term
        term = term.sum(0) if inputs[index].kind == "shared" else term
        if width < inputs[index].width:
            term = F.pad(term, (start, inputs[index].width - start - width))
        if index in found:
            term = found[index] + term
        elif term is tensors[source] and source in handed_out:
            term = term.clone()
        found[index] = term
        handed_out.add(source)

    for matrix, operand, source in schedule.matrix_terms:
        if not wanted[matrix.input]:
            continue
        left, right = (
            _rows(tensors, operand, call.dtype),
            _rows(tensors, Columns(source, 0, matrix.width), call.dtype),
        )
        if matrix.depth_stride < matrix.width_stride:  # compute it in the order in which it is stored
            left, right, matrix = right, left, matrix.transposed()
        term, size = backend.matmul(left.mT, right)[0], inputs[matrix.input].width
        if (
            matrix.input not in found
            and matrix == Matrix(matrix.input, 0, size // matrix.width, matrix.width, matrix.width, 1)
            and term.numel() == size
        ):
            found[matrix.input] = term
        else:
            if matrix.input not in found:
                found[matrix.input] = term.new_zeros(size, dtype=torch.float32)
            _strided(found[matrix.input], matrix).add_(term)


def _inputs(call: GraphCall, schedule: Schedule) -> dict[Source, Tensor]:
    """The inputs and the masks, as a back end takes them. `view` checks the sizes, which kernels trust."""
    tensors, device = {}, call.inputs[0].device
    leading = {"state": (call.rows,), "sequence": (call.rows,), "step": (call.steps, call.rows)}
    for index, ((kind, width), tensor) in enumerate(zip(schedule.graph.inputs, call.inputs, strict=True)):
        if tensor.device != device:
            raise RuntimeError(f"a scan's tensors must be on one device, got {device} and {tensor.device}")
        tensor = _dense(tensor, call.dtype_of(schedule, ("input", index)))
        tensors["input", index] = tensor.view(*leading.get(kind, ()), width)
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


def _across(call: GraphCall, grads: Sequence[Tensor], start: int, stop: int) -> Sequence[Tensor]:
    if start == stop:
        return grads
    if call.flags is None:
        return [torch.zeros_like(grad) for grad in grads]
    skips_all = (call.flags[start:stop] & SKIP != 0).all(0).unsqueeze(1)
    return [torch.where(skips_all, grad, 0) for grad in grads]


def _counts(call: GraphCall, tensors: dict[Source, Tensor]) -> Tensor:
    """The rows that were clipped, zeroed and processed. As in the LSTM, clipping by value counts nothing."""
    like, (start, stop, *_) = call.inputs[0], call.options
    if call.options.clip_mode != JOINT:
        return like.new_empty(0, dtype=torch.int64)
    processed = like.new_full((), (stop - start) * call.rows, dtype=torch.int64)
    if call.flags is not None:
        processed = (call.flags[start:stop] & SKIP == 0).sum()
    return torch.stack([tensors[CLIPPED].sum(dtype=torch.int64), torch.zeros_like(processed), processed])


def _run(
    call: GraphCall,
    backend: ModuleType,
    bound: BoundLoop,
    tensors: dict[Source, Tensor],
    carried: Sequence[Tensor],
    steps: int,
    reverse: bool,
) -> list[Tensor]:
    """Run a loop from these states, or these gradients of them, and return those that it ends with."""
    carries = [torch.stack((_dense(first, torch.float32),) * 2) for first in carried]
    given = tensors | {("carry", index): carry for index, carry in enumerate(carries)}
    if bound.numbers:
        given[NUMBERS] = _numbers(bound.numbers, call.inputs[0].device)
    buffers = [None if source is None else given[source] for source in bound.sources]
    matrices = [_view(tensors, matrix) for matrix in bound.matrices]
    backend.run_loop(bound.loop, buffers, matrices, steps, call.rows, reverse, call.dtype)
    return [carry[steps % 2].clone() for carry in carries]


@functools.lru_cache(maxsize=1024)
def _numbers(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    """A number beyond float32's range becomes infinite, as it does in PyTorch's ops."""
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(device, torch.float32)


def _steps(tensors: dict[Source, Tensor], schedule: Schedule, start: int, steps: int) -> dict[Source, Tensor]:
    """The same buffers, for a stretch of the steps."""
    timed = {source for source, buffer in schedule.buffers.items() if buffer.kind == "step"}
    return {source: x[start : start + steps] if source in timed else x for source, x in tensors.items()}


def _rows(tensors: dict[Source, Tensor], columns: Columns, dtype: torch.dtype) -> Tensor:
    """[1, steps * B, width], as an operand of `matmul`."""
    tensor = tensors[columns.source]
    rows = tensor.view(1, -1, tensor.shape[-1])
    if columns.width < tensor.shape[-1]:
        rows = rows.narrow(2, columns.start, columns.width)
    return rows if rows.dtype == dtype else rows.to(dtype)


def _view(tensors: dict[Source, Tensor], matrix: Matrix) -> Tensor:
    return _strided(tensors["input", matrix.input], matrix)


def _strided(tensor: Tensor, matrix: Matrix) -> Tensor:
    strides = matrix.depth_stride, matrix.width_stride
    return tensor.as_strided((matrix.depth, matrix.width), strides, tensor.storage_offset() + matrix.offset)


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
