"""The graph that a call's step stands for, and its schedules. Each is worked out once.

A user's step is recorded at every call, in case it has changed, and comes here as the text of its graph.
Those of our own layers cannot change, so they come by name, and one graph serves every T and B.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler import graph_text
from fusedrnn.compiler.fixed_step import compile_fixed
from fusedrnn.compiler.graph import Graph
from fusedrnn.compiler.schedule import unreached
from fusedrnn.compiler.schedule.backward import Backward, BackwardVariant, schedule_backward
from fusedrnn.compiler.schedule.forward import Forward, Variant, schedule_forward
from fusedrnn.ops.clip import placed_clip_op
from fusedrnn.records.calls import GATES, Layer, Parameters, ScanCall, layer_from
from fusedrnn.records.scan import NO_CLIP, VALUE
from fusedrnn.reference import rnn as reference

parse = functools.lru_cache(maxsize=256)(graph_text.from_text)


class _SizedLayer(NamedTuple):
    """All that the graph of one direction depends on."""

    layer: Layer
    inputs: int
    H: int
    R: int
    outputs: int
    clip_mode: int = NO_CLIP
    zeroes: bool = False
    decay: float = 1.0


def forward_schedule(call: ScanCall, keep: bool) -> Forward:
    layer, options, masked = call.layer, call.options, call.flags is not None
    if layer is None:
        return _forward_schedule(call.step, masked, keep)
    first = layer.take(call.inputs).parameters[0]
    (gates, R), inputs = map(int, first.weight_hh.shape), int(first.weight_ih.shape[1])
    sizes = inputs, gates // GATES[layer.mode], R, R if first.weight_hr is None else int(len(first.weight_hr))
    zeroes = masked and options.zeroing_threshold < math.inf
    sized = _SizedLayer(layer._replace(directions=1), *sizes, options.clip_mode, zeroes, options.decay)
    return _forward_schedule(sized, masked, keep)


@functools.lru_cache(maxsize=256)
def _forward_schedule(step: str | _SizedLayer, masked: bool, keep: bool) -> Forward:
    return schedule_forward(parse(step) if isinstance(step, str) else _compile(step), Variant(masked, keep))


def backward_schedule(call: ScanCall, forward: Forward, reach: unreached.Reach | None) -> Backward:
    """With no `reach`, every result has a gradient."""
    masked = call.flags is not None or call.options.bptt_steps > 0
    variant = BackwardVariant(masked, NO_CLIP if call.layer else call.options.clip_mode)
    variant = variant._replace(dead=reach.dead, idle=reach.idle) if reach else variant
    return _backward_schedule(forward, variant)


_backward_schedule = functools.lru_cache(maxsize=256)(schedule_backward)


def result_counts(step: str) -> tuple[int, int]:
    """The numbers of states and of outputs."""
    if (layer := layer_from(step)) is None:
        return len(parse(step).new_states), len(parse(step).outputs)
    states, observed = (2, 4) if layer.mode == "LSTM" else (1, 1)
    return states, 1 + observed * bool(layer.probes)


def timed_inputs(step: str) -> list[int]:
    """The places of the inputs that have an axis for time."""
    if (layer := layer_from(step)) is None:
        return [index for index, input in enumerate(parse(step).inputs) if input.kind == "step"]
    states, _ = result_counts(step)
    return list(range(states, states + 1 + layer.probes))


def reach_of(call: ScanCall, grads: Sequence[Tensor | None]) -> unreached.Reach:
    """What the results that have these gradients depend on."""
    given = frozenset([index for index, grad in enumerate(grads) if grad is not None])
    if all(type(x) is int for x in (call.steps, call.options.start, call.options.stop)):
        return _reach(call.step, given, call.steps, *call.options[:4], call.flags is not None)
    # A compiled graph serves every T, so it follows all that any number of steps reach.
    steps = len(grads) + 1
    return _reach(call.step, given, steps, 0, steps, False, 1 if call.options.bptt_steps else 0, True)


@functools.lru_cache(maxsize=4096)
def _reach(
    step: str,
    given: frozenset[int],
    T: int,
    start: int,
    stop: int,
    reverse: bool,
    bptt_steps: int,
    skips: bool,
) -> unreached.Reach:
    layer = layer_from(step)
    # What a layer's results depend on does not change with its sizes.
    graph = parse(step) if layer is None else _compile(_SizedLayer(layer._replace(directions=1), 3, 5, 5, 5))
    cuts = range(start - start % bptt_steps + bptt_steps, stop, bptt_steps) if bptt_steps else ()
    stretches = [last - first for first, last in itertools.pairwise([start, *cuts, stop])]
    # Steps outside the window stop the gradient as a cut does.
    stretches = [0] * (start > 0) + stretches + [0] * (stop < T)
    if layer is None or layer.directions == 1:
        return unreached.reach(graph, given, stretches if reverse else stretches[::-1], skips)
    onward, back = (unreached.reach(graph, given, each, skips) for each in (stretches[::-1], stretches))
    each = len(layer.parameters)
    inputs = {k for k in onward.inputs | back.inputs if k < len(graph.inputs) - each} | onward.inputs
    inputs |= {k + each for k in back.inputs if k >= len(graph.inputs) - each}
    dead = onward.dead & back.dead
    idle = (onward.dead | back.dead | onward.idle | back.idle) - dead
    return unreached.Reach(frozenset(inputs), dead, idle)


@functools.lru_cache(maxsize=256)
def _compile(sized: _SizedLayer) -> Graph:
    layer, H, R, gates = sized.layer, sized.H, sized.R, GATES[sized.layer.mode] * sized.H
    projection = (sized.outputs, H), (sized.outputs,)
    shapes = Parameters._make([(gates, sized.inputs), (gates, R), (gates,), (gates,), *projection, (3, H)])
    states = [R, H] if layer.mode == "LSTM" else [H]
    probes = [gates, sized.outputs if layer.mode == "LSTM" else gates][: layer.probes]

    def clip(clipper: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if sized.clip_mode == NO_CLIP:
            return tensors
        joined = torch.cat(list(tensors), 1)
        row = placed_clip_op(joined, sized.clip_mode == VALUE, None, clipper, sized.zeroes)
        return row.split([x.shape[1] for x in tensors], 1)

    def step(*tensors: Tensor) -> list[Tensor]:
        states, input, probes, state_mask, (weights,) = layer.take(tensors)
        cell = reference.Cell(layer.mode, weights, state_mask, sized.decay, sized.clip_mode)
        return reference.step(cell, states, [input, *probes], clip)

    inputs = [("state", [width]) for width in states]
    inputs += [("step", [width]) for width in (sized.inputs, *probes)]
    inputs += [("sequence", [R])] * layer.masked
    for name in layer.parameters:
        inputs.append(("matrix" if "weight" in name else "shared", getattr(shapes, name)))
    return compile_fixed(step, inputs)
