"""`explain`, which says what a call would run on."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedrnn.dispatch.backend import Choice
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.stack import Stack
from fusedrnn.ops.rnn import choice
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan.flags import GradWindow, Lengths, checked_lengths


class Explanation(str):
    """A line of text for each layer. Programs read `choices`, which has a `Choice` for each layer."""

    choices: tuple[Choice, ...]


def explain(
    lstm: nn.Module,
    input: Tensor | PackedSequence,
    hx: Any = None,
    *,
    lengths: Lengths = None,
    reset: Tensor | None = None,
    grad_window: GradWindow = None,
) -> Explanation:
    """Say which back end each layer of `lstm` would use for this call, and why.

    `lstm` is any of our recurrent modules. For a `Recurrent` this says whether the cell compiles and, if not,
    which line stops it. That needs `hx` if the cell cannot take None. It does not run `lstm`. On a GPU it may
    run the trials by which `auto` decides.
    """
    if isinstance(lstm, Recurrent):
        return _explanation(
            (scan_choice.choose(lstm._describe(input, hx, lengths, reset, grad_window)).choice,)
        )
    if isinstance(lstm, Stack):
        call = lstm._describe(input, None, lengths, reset, grad_window)
    elif isinstance(lstm, LSTMP) and isinstance(input, Tensor):
        lengths = None if lengths is None else checked_lengths(lengths, input)
        call = lstm._describe(input, None, lengths, grad_window, 0)
    elif isinstance(lstm, LSTMCell) and isinstance(input, Tensor):
        call = lstm._describe(input if input.dim() == 2 else input[None], None)
    else:
        given = f"{type(lstm).__qualname__} and {type(input).__name__}"
        raise TypeError(
            f"explain takes fusedrnn's LSTM, LSTMP, LSTMCell, GRU, RNN or Recurrent with an input for it, "
            f"got {given}"
        )
    return _explanation((choice.choose(call, cell=isinstance(lstm, LSTMCell)),) * len(call.layers))


def _explanation(choices: tuple[Choice, ...]) -> Explanation:
    explanation = Explanation("\n".join(f"layer {layer}: {each}" for layer, each in enumerate(choices)))
    explanation.choices = choices
    return explanation
