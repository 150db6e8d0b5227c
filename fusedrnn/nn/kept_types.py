"""The classes that `convert` gives by default, under which a module stays an instance of its old class.

Pickled models name `LSTM` and `blank`.
"""

import functools
import types
from typing import Any

from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.nn import bypass, lstm
from fusedrnn.nn.embedding import Embedding
from fusedrnn.nn.embedding_bag import EmbeddingBag
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.rnn import GRU, RNN
from fusedrnn.nn.stack import Input, Stack, run_outside_dynamo
from fusedrnn.ops.scan.flags import GradWindow, Lengths
from fusedrnn.records.calls import State


class LSTM(lstm.LSTM, nn.LSTM):
    """A `fusedrnn.LSTM` that is an `nn.LSTM` too, and so makes `torch.compile` break its graph."""

    def forward(
        self,
        input: Input,
        hx: State | None = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        grad_window: GradWindow = None,
    ) -> tuple[Input, State]:
        run = Stack._run if torch_compat.dynamo_is_tracing_rnns() else run_outside_dynamo
        return run(self, input, hx, lengths, reset, grad_window)


# For each stock class, our class that derives from it.
DERIVED: dict[type, Any] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
}


def stock_base(kind: type) -> Any:
    """The key of `DERIVED` that a class derives from, or None."""
    return next((base for base in kind.__mro__ if base in DERIVED), None)


@functools.cache
def kept(kind: Any) -> Any:
    """The class for a module of class `kind`.

    For a user's subclass it has the user's methods on top, ours below them, and the stock class below ours.
    """
    if kind in DERIVED:
        return DERIVED[kind]

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Pickle cannot find this class by its name, so it is told how to make it again."""
        return blank, (kind,), self.__getstate__()

    body = {"__module__": __name__, "__doc__": kind.__doc__, "__reduce_ex__": __reduce_ex__, "_kept": kind}
    stock = stock_base(kind)
    bases: tuple[type, ...] = kind, DERIVED[stock]
    if kind.forward is not stock.forward:
        body["forward"] = bypass.checked_forward(kind.forward)
        bases = kind, bypass.NotesCalls, DERIVED[stock]
    if issubclass(stock, nn.RNNBase):
        body["permute_hidden"] = bypass.checked_permute_hidden(kind, stock)
    return types.new_class(kind.__name__, bases, exec_body=lambda namespace: namespace.update(body))


def original(kind: type) -> Any:
    """The user's subclass from which `kept` made this class, or None if it did not make it."""
    return vars(kind).get("_kept")


def blank(kind: type) -> Any:
    """A converted module with no attributes yet, for pickle to fill."""
    return object.__new__(kept(kind))
