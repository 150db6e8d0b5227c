"""The equations of the GRU and the RNN. The kernels are compiled from these, and the reference loops them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.reference import scan
from fusedrnn.scan import ScanOptions


class Operands(NamedTuple):
    """The tensors of one layer and direction."""

    state: Tensor  # [B, H]
    input: Tensor  # [T, B, I]
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    state_mask: Tensor | None = None  # [B, H], the draw of `recurrent_dropout`


def _gru(from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    input_reset, input_update, input_new = from_input.chunk(3, 1)
    state_reset, state_update, state_new = from_state.chunk(3, 1)
    reset = torch.sigmoid(input_reset + state_reset)
    update = torch.sigmoid(input_update + state_update)
    new = torch.tanh(input_new + reset * state_new)
    return new + update * (state - new)


# Each cell by PyTorch's name for it, which is a module's `mode`.
_CELLS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "GRU": _gru,
    "RNN_TANH": lambda from_input, from_state, _: torch.tanh(from_input + from_state),
    "RNN_RELU": lambda from_input, from_state, _: torch.relu(from_input + from_state),
}


def step(mode: str, given: Operands, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """With its first two arguments bound, this is a `scan.FlatStep`. The output is the new state."""
    (state,), (input,) = states, inputs
    masked = state if given.state_mask is None else state * given.state_mask
    from_input = F.linear(input, given.weight_ih, given.bias_ih)
    from_state = F.linear(masked, given.weight_hh, given.bias_hh)
    new_state = _CELLS[mode](from_input, from_state, state)
    return [new_state, new_state]


def rnn(
    mode: str, given: Operands, flags: Tensor | None, options: ScanOptions, counts: Tensor | None
) -> list[Tensor]:
    """The last state and the output, in float32 or wider. `flags` is [T, B], and `counts` int64 [3]."""
    wide = torch.promote_types(given.input.dtype, torch.float32)
    given = Operands._make(None if x is None else x.to(wide) for x in given)
    with torch.autocast("cpu" if given.input.is_meta else given.input.device.type, enabled=False):
        cell = functools.partial(step, mode, given)
        return scan.scan(cell, [given.state], [given.input], flags, options, counts)
