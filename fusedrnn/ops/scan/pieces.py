"""Cuts a call into pieces of time, so that steps with no gradient need little memory beside their output."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.ops.scan import graphs
from fusedrnn.records.calls import ScanCall

Forward = Callable[[ScanCall, bool], list[Tensor]]  # a kernel's

# On a CPU a piece stays in the shared cache. On a GPU it is large enough to hide its launches.
_PIECE_FLOATS = {"cpu": 1 << 19, "gpu": 1 << 26}
_FLOATS_PER_WEIGHT = 4  # each piece packs the weights again, and needs this much work to repay that


def piece_steps(call: ScanCall) -> int:
    """The steps in each piece but the last. The products of the inputs decide it."""
    if (layer := call.layer) is None:
        schedule = graphs.forward_schedule(call, keep=False)
        if not schedule.before:
            return call.steps
        width = sum(matrix.width for _, matrix in schedule.before)
        weights = sum(input.width for input in schedule.graph.inputs if input.kind.endswith("matrix"))
    else:
        weight_ih, weight_hh, *_ = call.inputs[-len(layer.parameters) :]
        width = layer.directions * weight_ih.shape[0]
        weights = layer.directions * (weight_ih.numel() + weight_hh.numel())
    most_floats = max(_PIECE_FLOATS["cpu" if call.inputs[0].is_cpu else "gpu"], _FLOATS_PER_WEIGHT * weights)
    return -(-call.steps // max(1, call.steps * call.rows * width // most_floats))


def infer(forward: Forward, call: ScanCall) -> list[Tensor]:
    """The results of a call that keeps nothing."""
    if piece_steps(call) >= call.steps:
        return forward(call, False)
    return _chained(forward, call, _cut(call, 0, call.steps))


def around_window(forward: Forward, call: ScanCall) -> list[Tensor]:
    """The results of a call of one direction, which keeps only what the steps inside its window need."""
    start, stop, *_ = call.options
    pieces = [*_cut(call, 0, start), (start, stop, True), *_cut(call, stop, call.steps)]
    return _chained(forward, call, pieces)


def _cut(call: ScanCall, start: int, stop: int) -> list[tuple[int, int, bool]]:
    steps = piece_steps(call)
    return [(first, min(first + steps, stop), False) for first in range(start, stop, steps)]


def _chained(forward: Forward, call: ScanCall, pieces: Sequence[tuple[int, int, bool]]) -> list[Tensor]:
    """A piece is its start, its stop and whether it keeps. A second direction takes its mirror image."""
    count, output_count = graphs.result_counts(call.step)
    T = call.steps
    D = call.layer.directions if call.layer else 1
    inputs, outputs, saved = list(call.inputs), list[Tensor](), list[Tensor]()
    timed = graphs.timed_inputs(call.step)
    own = timed[1:] if call.layer else ()  # each direction has its own probes
    inputs[:count] = [x.float() for x in inputs[:count]]  # a state is not rounded between pieces
    for start, stop, keep in reversed(pieces) if call.options.reverse else pieces:
        times = [slice(start, stop), slice(T - stop, T - start)][:D]
        piece = call._replace(
            inputs=[_at(x, times, k in own) if k in timed else x for k, x in enumerate(inputs)],
            flags=None if call.flags is None else _at(call.flags.view(D, T, call.rows), times, True),
            steps=stop - start,
            options=call.options._replace(start=0, stop=stop - start),
        )
        results = forward(piece, keep)
        inputs[:count], parts = results[:count], results[count : count + output_count]
        saved += results[count + output_count :]
        outputs = outputs or [on_huge_pages(x.new_empty(T, *x.shape[1:])) for x in parts]
        for output, part in zip(outputs, parts, strict=True):
            for own_times, target, source in zip(times, output.chunk(D, 2), part.chunk(D, 2), strict=True):
                target[own_times] = source
    pairs = zip(inputs[:count], call.inputs, strict=False)
    states = [x.to(given.dtype) if call.layer else x for x, given in pairs]
    return [*states, *outputs, *saved]


def _at(tensor: Tensor, times: Sequence[slice], by_direction: bool) -> Tensor:
    """Each direction's steps of [T, ...], or of [D, T, ...] if it is `by_direction`."""
    parts = [tensor[d, each] if by_direction else tensor[each] for d, each in enumerate(times)]
    return torch.stack(parts) if len(parts) > 1 else parts[0].unsqueeze(0) if by_direction else parts[0]
