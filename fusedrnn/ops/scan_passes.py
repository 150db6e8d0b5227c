"""A compiled cell's forward and backward pass: a loop on the back end, and the large products around it."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.compiler.loops import NUMBERS, BoundLoop
from fusedrnn.compiler.schedule import CLIPPED, LIMIT, Schedule
from fusedrnn.loop_types import Carry
from fusedrnn.ops import scan_trials
from fusedrnn.ops.pieces import piece_steps
from fusedrnn.ops.scan_buffers import (
    Buffers,
    GraphCall,
    as_operand,
    dense,
    for_steps,
    input_buffers,
    matrix_of,
    parse,
)
from fusedrnn.ops.scan_gradients import input_gradients, matrix_gradients
from fusedrnn.scan import JOINT, NO_CLIP, SKIP


def forward(call: GraphCall, backend_name: str, keep: bool) -> list[Tensor]:
    """The last states [B, width] and the outputs [T, B, width], in float32; then what backward needs."""
    schedule, T = call.schedule(keep), call.steps
    backend = scan_trials.trusted(call, backend_name, schedule, schedule.forward)
    tensors, count = input_buffers(call, schedule), len(schedule.graph.new_states)
    outputs = [("output", index) for index in range(len(schedule.graph.outputs))]
    for source in (*outputs, *schedule.saved):
        if source[0] != "before":
            tensors[source] = call.empty(schedule, source, T)

    stretch = T
    if not keep and schedule.before:
        floats_per_step = call.rows * sum(matrix.width for _, matrix in schedule.before)
        weights = sum(input.width for input in schedule.graph.inputs if input.kind.endswith("matrix"))
        stretch = piece_steps(call.inputs[0].device, T, floats_per_step, weights)
    states = [tensors["input", index] for index in range(count)]
    for start in range(0, T, stretch)[:: -1 if call.options.reverse else 1]:
        steps = min(stretch, T - start)
        part = for_steps(tensors, schedule, start, steps) if steps < T else tensors
        for index, (columns, matrix) in enumerate(schedule.before):
            result = backend.matmul(as_operand(part, columns, call.dtype), matrix_of(tensors, matrix)[None])
            part["before", index] = result.view(steps, call.rows, matrix.width)
        states = _run(call, backend, schedule.forward, part, states, steps, call.options.reverse)
    return [*states, *(tensors[source] for source in (*outputs, *schedule.saved))]


def backward(
    call: GraphCall,
    backend_name: str,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The clip's counts [3], and then the gradient of each input that is wanted."""
    graph, (start, stop, reverse, *_) = parse(call.graph), call.options
    count, steps = len(graph.new_states), stop - start
    # A state also gets a gradient from the next step, unless that step does not read it.
    unused = tuple(k for k, grad in enumerate(grads) if grad is None and not graph.passes_gradient_to(k))
    schedule = call.schedule(keep=True, unused=unused)
    backend = scan_trials.trusted(call, backend_name, schedule, schedule.backward)
    tensors = _backward_buffers(call, schedule, grads[count:], saved)

    early, late = (0, start), (stop, call.steps)
    grad_states, found = _across(call, grads[:count], *(early if reverse else late)), dict[int, Tensor]()
    if steps:
        assert schedule.backward is not None
        grad_states = _run(call, backend, schedule.backward, tensors, grad_states, steps, not reverse)
        found |= input_gradients(call, backend, schedule, tensors, wanted)
        found |= matrix_gradients(call, backend, schedule, tensors, wanted)
    grad_states = _across(call, grad_states, *(late if reverse else early))
    found |= {index: grad for index, grad in enumerate(grad_states) if grad is not None}

    gradients = []
    for index, input in enumerate(call.inputs):
        if wanted[index] and index not in found:
            gradients.append(input.new_zeros(input.shape))
        elif wanted[index]:
            grad = dense(found[index], input.dtype)
            if graph.inputs[index].kind == "step" and steps < call.steps:
                grad = F.pad(grad, (0, 0, 0, 0, start, call.steps - stop))
            gradients.append(grad if grad.shape == input.shape else grad.view(input.shape))
    return [_counts(call, tensors), *gradients]


def _backward_buffers(
    call: GraphCall, schedule: Schedule, grad_outputs: Sequence[Tensor | None], saved: Sequence[Tensor]
) -> Buffers:
    """All that the backward loop reads and writes, for the steps inside the window."""
    options, steps = call.options, call.options.stop - call.options.start
    saved = [x.contiguous() for x in saved]  # a hook on saved tensors may give them back with other strides
    tensors = input_buffers(call, schedule) | dict(zip(schedule.saved, saved, strict=True))
    for index, grad in enumerate(grad_outputs):
        if grad is not None:
            shape = call.steps, call.rows, schedule.buffers["grad_output", index].width
            tensors["grad_output", index] = dense(grad, torch.float32).view(shape)
    if steps < call.steps:
        tensors = for_steps(tensors, schedule, options.start, steps)
    for source, buffer in schedule.buffers.items():
        if source[0] == "gradient" and buffer.kind == "step":
            tensors[source] = call.empty(schedule, source, steps)
        elif source[0] == "gradient" or (source == CLIPPED and options.clip_mode == JOINT):
            tensors[source] = _zeros(call, buffer.width)
    if options.clip_mode != NO_CLIP:
        limit = min(options.clip_threshold, torch.finfo(torch.float32).max)
        tensors[LIMIT] = call.inputs[0].new_full((1,), limit, dtype=torch.float32)
    return tensors


def _zeros(call: GraphCall, width: int) -> Tensor:
    return call.inputs[0].new_zeros(call.rows, width, dtype=torch.float32)


def _across(
    call: GraphCall, grads: Sequence[Tensor | None], start: int, stop: int
) -> Sequence[Tensor | None]:
    """The states' gradients cross steps that are outside the window only in rows that skip them all."""
    if start == stop:
        return grads
    if call.flags is None:
        return [None] * len(grads)
    skips_all = (call.flags[start:stop] & SKIP != 0).all(0).unsqueeze(1)
    return [None if grad is None else torch.where(skips_all, grad, 0) for grad in grads]


def _counts(call: GraphCall, tensors: Buffers) -> Tensor:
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
    tensors: Buffers,
    carried: Sequence[Tensor | None],
    steps: int,
    reverse: bool,
) -> list[Tensor]:
    """Run a loop from these states or gradients of them, None being zero. Return those that it ends with."""
    carries: list[Any] = []
    for first, (_, width) in zip(carried, parse(call.graph).inputs, strict=False):
        first = None if first is None else dense(first, torch.float32)
        if getattr(backend, "TAKES_CARRIES", False):
            carries.append(Carry(first, call.inputs[0].new_empty(call.rows, width, dtype=torch.float32)))
        else:
            carries.append(torch.stack((_zeros(call, width) if first is None else first,) * 2))
    given = tensors | {("carry", index): carry for index, carry in enumerate(carries)}
    if bound.numbers:
        given[NUMBERS] = _numbers(bound.numbers, call.inputs[0].device)
    buffers = [None if source is None else given[source] for source in bound.sources]
    matrices = [matrix_of(tensors, matrix) for matrix in bound.matrices]
    backend.run_loop(bound.loop, buffers, matrices, steps, call.rows, reverse, call.dtype)
    return [carry.final if isinstance(carry, Carry) else carry[steps % 2].clone() for carry in carries]


@functools.lru_cache(maxsize=1024)
def _numbers(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    """A number beyond float32's range becomes infinite, as it does in PyTorch's ops."""
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").to(device, torch.float32)
