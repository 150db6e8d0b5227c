"""One step through all the layers of a stack, for inference. Calls of a few steps run it compiled."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.reference import rnn

Layer = Sequence[Any]  # as in `ops.stack_call.Parameters`, with None for those that a layer lacks


def step(
    mode: str, layers: Sequence[Layer], decay: float, states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """With its first three arguments bound, this is a `scan.FlatStep`.

    `states` has each layer's state and then, for an LSTM, each layer's cell. A second input [B, 1] is not
    zero in the rows that are reset.
    """
    output, *reset = inputs
    states = [torch.where(reset[0] != 0, 0, state) for state in states] if reset else states
    new_states, new_cells = [], []
    for index, layer in enumerate(layers):
        if mode == "LSTM":
            weight_ih, _, bias_ih, *_ = layer
            from_input = F.linear(output, weight_ih, bias_ih)
            output, cell = lstm_step(layer, from_input, states[index], states[len(layers) + index])
            new_cells.append(cell)
        else:
            output, _ = rnn.step(
                mode, rnn.Operands(states[index], output, *layer[:4]), [states[index]], [output]
            )
        new_states.append(output[:, : states[index].shape[1]])
    return [*(x if decay == 1 else decay * x for x in (*new_states, *new_cells)), output]


def lstm_step(layer: Layer, from_input: Tensor, state: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """One layer's output and new cell. `from_input` is the input's product with `weight_ih`, and its bias."""
    _, weight_hh, _, bias_hh, weight_hr, bias_hr, peephole = layer
    i, f, g, o = (from_input + F.linear(state, weight_hh, bias_hh)).chunk(4, 1)
    if peephole is not None:
        i, f = i + peephole[0] * cell, f + peephole[1] * cell
    cell = torch.sigmoid(f) * cell + torch.sigmoid(i) * torch.tanh(g)
    hidden = torch.sigmoid(o if peephole is None else o + peephole[2] * cell) * torch.tanh(cell)
    return hidden if weight_hr is None else F.linear(hidden, weight_hr, bias_hr), cell
