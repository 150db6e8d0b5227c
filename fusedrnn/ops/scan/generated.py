"""The kernel that runs any step: a generated loop on the back end, and the large products around it."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.compiler.clip import LIMITS
from fusedrnn.compiler.expressions import Source
from fusedrnn.compiler.schedule.backward import Backward
from fusedrnn.compiler.schedule.forward import Forward
from fusedrnn.compiler.schedule.saving import ACTIVATIONS
from fusedrnn.ops.scan import graphs, loops, pieces
from fusedrnn.ops.scan.buffers import Buffers, dense, dtype_of
from fusedrnn.ops.scan.gradients import input_gradients, matrix_gradients
from fusedrnn.records.calls import ScanCall, joined
from fusedrnn.records.scan import NO_CLIP, SKIP


def forward(call: ScanCall, keep: bool) -> list[Tensor]:
    """Steps outside the window run as inference does, and keep nothing."""
    start, stop, *_ = call.options
    if not keep or stop - start == call.steps:
        return _forward(call, keep)
    counts = graphs.result_counts(call.step)
    if start == stop:
        return pieces.infer(_forward, call) + empty_results(call, keep)[sum(counts) :]
    return joined([pieces.around_window(_forward, each) for each in call.by_direction()], *counts)


def _forward(call: ScanCall, keep: bool) -> list[Tensor]:
    schedule, matmul = graphs.forward_schedule(call, keep), loops.matmul_of(call)
    directions = [Buffers(each, schedule, 0, call.steps) for each in call.by_direction()]
    spent = _written_over(schedule) if loops.on_cpu(call) else {}
    for tensors in directions:
        for number, (operand, matrix) in enumerate(schedule.before):
            weights = matrix.view_of(tensors[Source("input", matrix.input)])
            product = matmul(tensors.operand(operand), weights, tensors.tokens_without(SKIP))
            tensors[Source("before", number)] = product.view(call.steps, call.rows, matrix.width)
        for source in schedule.written:
            tensors[source] = tensors[spent[source]] if source in spent else tensors.empty(source)
    outputs = _empty_outputs(directions[0], len(directions))
    initial = call.inputs[: len(schedule.graph.new_states)]
    states = loops.run_loop(directions, initial, outputs)
    if call.layer and any(x.dtype is not torch.float32 for x in initial):
        states = [last.to(first.dtype) for last, first in zip(states, initial, strict=True)]
    kept = [tensors[source] for tensors in directions for source in schedule.kept]
    return [*states, *outputs.values(), *kept]


def empty_results(call: ScanCall, keep: bool) -> list[Tensor]:
    schedule, (start, stop, *_) = graphs.forward_schedule(call, keep), call.options
    D, states = call.layer.directions if call.layer else 1, []
    for given, (_, width) in zip(
        call.inputs[: len(schedule.graph.new_states)], schedule.graph.inputs, strict=False
    ):
        shape, dtype = (given.shape, given.dtype) if call.layer else ((call.rows, width), torch.float32)
        states.append(given.new_empty(shape, dtype=dtype))
    outputs = _empty_outputs(Buffers(call, schedule, 0, call.steps), D)
    window = Buffers(call, schedule, start, stop)
    return [*states, *outputs.values(), *(window.empty(source) for source in schedule.kept * D)]


def _empty_outputs(tensors: Buffers, directions: int) -> dict[Source, Tensor]:
    sources = [Source("output", number) for number in range(len(tensors.schedule.graph.outputs))]
    return {source: tensors.empty(source, directions) for source in sources}


def empty_gradients(call: ScanCall, wanted: Sequence[bool]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, want in zip(call.inputs, wanted, strict=True) if want]


def by_input(call: ScanCall, found: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return list(found)


def backward(
    call: ScanCall,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
    last: bool,
) -> list[Tensor]:
    """`last` says that no other backward pass will read what was saved."""
    forward, (start, stop, *_) = graphs.forward_schedule(call, keep=True), call.options
    schedule = graphs.backward_schedule(call, forward, graphs.reach_of(call, grads))
    directions = [Buffers(each, schedule, start, stop) for each in call.by_direction()]
    count, D, windows = len(forward.graph.new_states), len(directions), loops.windows_of(call, schedule.loop)
    spent = _written_over(schedule) if last and loops.on_cpu(call) else {}
    for d, tensors in enumerate(directions):
        # A hook on saved tensors may give them back with other strides.
        own = [x.contiguous() for x in saved[d * len(forward.kept) : (d + 1) * len(forward.kept)]]
        tensors.update(zip(forward.kept, own, strict=True))
        _add_gradient_buffers(tensors, spent, call.rows * (windows.number if windows else 1))

    grad_states, found = _across(directions, grads[:count], entering=True), dict[int, Tensor]()
    if start < stop:
        grad_outputs = {}
        for number, grad in enumerate(grads[count:]):
            if grad is not None:
                source = Source("grad_output", number)
                shape = call.steps, call.rows, D * schedule.buffers[source].width
                dtype = dtype_of(call, schedule, source)
                in_window = directions[0].in_window(grad.reshape(shape))
                grad_outputs[source] = dense(in_window, dtype, (stop - start, *shape[1:]))
        grad_states = loops.run_loop(directions, grad_states, grad_outputs, backward=True, windows=windows)
        found = _other_gradients(call, directions, wanted)
    grad_states = _across(directions, grad_states, entering=False)
    found |= {index: grad for index, grad in enumerate(grad_states) if grad is not None}

    gradients = [
        dense(found[index], input.dtype, input.shape) if index in found else input.new_zeros(input.shape)
        for index, input in enumerate(call.inputs)
        if wanted[index]
    ]
    return [_counts(call, directions), *gradients]


def _add_gradient_buffers(tensors: Buffers, spent: dict[Source, Source], rows: int) -> None:
    like, options = tensors.call.inputs[0], tensors.call.options
    for source, buffer in tensors.schedule.buffers.items():
        if source in spent:
            tensors[source] = tensors[spent[source]]
            torch.autograd.graph.increment_version(tensors[source])  # if this pass fails, a second must raise
        elif source.role == "gradient" and buffer.kind == "step":
            tensors[source] = tensors.empty(source)
        elif source.role in ("gradient", "tally"):
            tensors[source] = like.new_zeros(rows, buffer.width, dtype=torch.float32)
    if options.clip_mode != NO_CLIP:
        tensors[LIMITS] = like.new_full((2,), _as_float32(options.clip_threshold), dtype=torch.float32)
        if options.zeroing_threshold < math.inf:
            tensors[LIMITS][1].fill_(_as_float32(options.zeroing_threshold))


def _as_float32(limit: float) -> float:
    return limit if limit <= torch.finfo(torch.float32).max else math.inf


@functools.lru_cache(maxsize=256)
def _written_over(schedule: Forward | Backward) -> dict[Source, Source]:
    """For a buffer that the loop writes, one that it has finished with. The memory is then in the cache."""
    loop, sources = schedule.loop.loop, schedule.loop.sources
    if isinstance(schedule, Forward):
        pairs = [(ACTIVATIONS, x) for x in sources if x and x.role == "before" and x not in schedule.kept]
    else:
        read_later = {term.operand.source for term in schedule.matrix_terms}
        gradients = [x for x in sources if x and x.role == "gradient"]
        pairs = [] if ACTIVATIONS in read_later else [(x, ACTIVATIONS) for x in gradients]
    for written, read in pairs if loop.plain else ():
        has_both = written in sources and read in sources
        if has_both and loop.may_overwrite(sources.index(read), sources.index(written)):
            return {written: read}
    return {}


def _other_gradients(call: ScanCall, directions: list[Buffers], wanted: Sequence[bool]) -> dict[int, Tensor]:
    """Those of all the inputs but the states, by their places in the whole call."""
    inputs, (start, stop, *_) = directions[0].schedule.graph.inputs, call.options
    parameters = len(call.layer.parameters) if call.layer else 0
    terms: dict[int, list[Tensor]] = defaultdict(list)
    for d, tensors in enumerate(directions):
        places = [k + d * parameters * (k >= len(inputs) - parameters) for k in range(len(inputs))]
        own = [wanted[place] for place in places]
        matmul, live = loops.matmul_of(call), tensors.tokens_without()
        found = input_gradients(tensors, matmul, live, own) | matrix_gradients(tensors, matmul, live, own)
        for index, grad in found.items():
            if inputs[index].kind == "step" and stop - start < call.steps:
                grad = F.pad(grad, (0, 0, 0, 0, start, call.steps - stop))
            terms[places[index]].append(grad)
    # Two directions read the same input, and each has probes of its own.
    return {
        k: each[0] if len(each) == 1 else torch.add(*each) if call.inputs[k].dim() == 3 else torch.stack(each)
        for k, each in terms.items()
    }


def _across(
    directions: list[Buffers], grads: Sequence[Tensor | None], entering: bool
) -> Sequence[Tensor | None]:
    """The states' gradients cross the steps on one side of the window only in rows that skip them all."""
    call, start, stop = directions[0].call, directions[0].start, directions[0].stop
    if stop - start == call.steps or all(grad is None for grad in grads):
        return grads
    crosses = []
    for tensors in directions:
        flags = tensors.call.flags
        flags = call.inputs[0].new_zeros(call.steps, call.rows, dtype=torch.uint8) if flags is None else flags
        side = slice(start) if tensors.call.options.reverse == entering else slice(stop, None)
        crosses.append((flags.view(call.steps, call.rows)[side] & SKIP != 0).all(0))
    mask = torch.stack(crosses).unsqueeze(2)
    return [x if x is None else torch.where(mask, x.reshape(*mask.shape[:2], -1), 0) for x in grads]


def _counts(call: ScanCall, directions: list[Buffers]) -> Tensor:
    """For each direction and clipper: the rows that were clipped, zeroed and processed."""
    if not call.options.counts_clips():
        return call.inputs[0].new_empty(0, dtype=torch.int64)
    counts = call.inputs[0].new_zeros(call.counts_shape(), dtype=torch.int64)
    for d, tensors in enumerate(directions):
        live = tensors.tokens_without()
        for source in (source for source in tensors.schedule.buffers if source.role == "tally"):
            own = counts.view(len(directions), -1, 3)[d, source.number]
            own[:2] = tensors[source].sum(0, dtype=torch.int64)
            own[2].fill_((tensors.stop - tensors.start) * call.rows if live is None else live.sum())
    return counts
