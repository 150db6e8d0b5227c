"""The equations of the LSTM, the GRU and the RNN.

The kernels are compiled from these, the reference loops over them, and ONNX gets them as a loop's body.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.records.calls import CELL_CLIPPER, STATE_CLIPPER, Parameters, ScanCall, joined
from fusedrnn.records.scan import JOINT, SKIP
from fusedrnn.reference import scan
from fusedrnn.reference.scan import Clip


class Cell(NamedTuple):
    """All that is the same at every step of one layer and direction."""

    mode: str
    weights: Parameters
    state_mask: Tensor | None = None  # [B, R]
    decay: float = 1.0
    clip_mode: int = JOINT  # an LSTM places its clip by this


class Advance(NamedTuple):
    states: Sequence[Tensor]
    output: Tensor
    observed: Sequence[Tensor]  # the masked state; then an LSTM's o * tanh(c), and its cell before and after
    gates: Sequence[Tensor] = ()  # an LSTM's i, f, g, o and tanh(c)


def _no_clip(_: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors


def advance(
    cell: Cell,
    states: Sequence[Tensor],
    from_input: Tensor,
    clip: Clip = _no_clip,
    probe: Tensor | None = None,
) -> Advance:
    """One step. `from_input` is the input's product with `weight_ih`, and its bias."""
    state, weights = states[0], cell.weights
    masked = state if cell.state_mask is None else state * cell.state_mask
    from_state = F.linear(masked, weights.weight_hh, weights.bias_hh)
    if cell.mode == "LSTM":
        return _lstm(cell, masked, states[1], from_input + from_state, clip, probe)
    if cell.mode == "GRU":
        input_reset, input_update, input_new = from_input.chunk(3, 1)
        from_state = from_state if probe is None else from_state + probe
        state_reset, state_update, state_new = from_state.chunk(3, 1)
        reset, update = torch.sigmoid(input_reset + state_reset), torch.sigmoid(input_update + state_update)
        new = torch.tanh(input_new + reset * state_new)
        output = new + update * (state - new)
    else:
        output = (torch.relu if cell.mode == "RNN_RELU" else torch.tanh)(from_input + from_state)
    return Advance(clip(0, [output]), output, [masked])


def _lstm(
    cell: Cell, masked: Tensor, old_c: Tensor, gates: Tensor, clip: Clip, probe: Tensor | None
) -> Advance:
    (i, f, g, o), weights, peephole = gates.chunk(4, 1), cell.weights, cell.weights.peephole
    if peephole is not None:
        i, f = i + peephole[0] * old_c, f + peephole[1] * old_c
    i, f, g = torch.sigmoid(i), torch.sigmoid(f), torch.tanh(g)
    c = f * old_c + i * g
    if cell.clip_mode != JOINT:
        (c,) = clip(CELL_CLIPPER, [c])
    o, tanh_c = torch.sigmoid(o if peephole is None else o + peephole[2] * c), torch.tanh(c)
    output = hidden = o * tanh_c
    if weights.weight_hr is not None:
        output = F.linear(hidden, weights.weight_hr, weights.bias_hr)
        output = output if probe is None else output + probe

    r = output[:, : masked.shape[1]]
    states = clip(CELL_CLIPPER, [r, c]) if cell.clip_mode == JOINT else [*clip(STATE_CLIPPER, [r]), c]
    states = states if cell.decay == 1 else [cell.decay * x for x in states]
    return Advance(states, output, [masked, hidden, old_c, c], [i, f, g, o, tanh_c])


def step(
    cell: Cell, states: Sequence[Tensor], inputs: Sequence[Tensor], clip: Clip = _no_clip
) -> list[Tensor]:
    """With `cell` bound, this is a `scan.FlatStep`.

    Any further inputs are probes: zeros whose gradients show that of a product in each row. The first is
    added to the input's product, and a second to a GRU's recurrent product or to an LSTM's projection. A
    step with probes also outputs what it has `observed`.
    """
    input, *probes = inputs
    from_input = F.linear(input, cell.weights.weight_ih, cell.weights.bias_ih)
    if not probes:
        done = advance(cell, states, from_input, clip)
        return [*done.states, done.output]
    done = advance(cell, states, from_input + probes[0], clip, *probes[1:])
    return [*done.states, done.output, *(x.detach() for x in done.observed)]


def stack_step(cells: Sequence[Cell], states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """One step through all the layers of a stack. With `cells` bound, this is a `scan.FlatStep`.

    `states` has each layer's state and then, for an LSTM, each layer's cell. A second input [B, 1] is not
    zero in the rows that are reset.
    """
    output, *reset = inputs
    states = [torch.where(reset[0] != 0, 0, state) for state in states] if reset else list(states)
    for index, cell in enumerate(cells):
        *states[index :: len(cells)], output = step(cell, states[index :: len(cells)], [output])
    return [*states, output]


def layer(call: ScanCall, counts: Tensor | None) -> list[Tensor]:
    """The results of a layer's call, in float32 or wider. `counts` is int64 [D, 2, 3]."""
    assert call.layer is not None
    wide, device = torch.promote_types(call.dtype, torch.float32), call.inputs[0].device
    runs = []
    for d, each in enumerate(call._replace(inputs=[x.to(wide) for x in call.inputs]).by_direction()):
        states, input, probes, state_mask, (weights,) = call.layer.take(each.inputs)
        flags, options = None if each.flags is None else each.flags[0], each.options
        if flags is not None:  # a NaN in the padding would reach the weights' gradients
            input = input.masked_fill((flags & SKIP != 0).unsqueeze(2), 0)
        own_mask = None if state_mask is None else state_mask[0]
        cell = Cell(call.layer.mode, weights, own_mask, options.decay, options.clip_mode)
        with torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
            arguments = [x[0] for x in states], [input, *(x[0] for x in probes)], flags, options
            own_counts = None if counts is None else counts[d]
            results = scan.scan(functools.partial(step, cell), *arguments, own_counts, places_clip=True)
        runs.append([torch.stack([x]) if k < len(states) else x for k, x in enumerate(results)])
    return joined(runs, len(states), len(runs[0]) - len(states))
