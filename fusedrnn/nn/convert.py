"""Swaps a model's stock modules for ours, and back.

Only a module's class changes. So its parameters, hooks and mode stay, and so does every reference to it.
"""

import logging
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fusedrnn.nn.embedding import Embedding
from fusedrnn.nn.embedding_bag import EmbeddingBag
from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.rnn import GRU, RNN
from fusedrnn.nn.stack import Stack
from fusedrnn.ops import options
from fusedrnn.ops.options import DEFAULTS, OPTIONS

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("fusedrnn")
_OURS: dict[type, Any] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.RNN: RNN,
    nn.LSTMCell: LSTMCell,
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
}
_STOCK = {ours: stock for stock, ours in _OURS.items()}


def convert(model: Model, **lstm_options: Any) -> Model:
    """Make each stock LSTM, GRU, RNN, LSTMCell, Embedding and EmbeddingBag ours, in place. Returns `model`.

    `lstm_options` are the keyword-only arguments of `fusedrnn.LSTM`, and each module takes those that it has.
    The logger "fusedrnn" says, at level INFO, what was swapped and what was left.
    """
    if unknown := lstm_options.keys() - set(LSTM._option_names):
        raise TypeError(
            f"convert has no option {', '.join(sorted(unknown))}; it has {', '.join(LSTM._option_names)}"
        )
    options.in_use(lstm_options)  # a bad value must raise before anything changes
    parameters = len(list(model.parameters()))

    compiled = {part for each in model.modules() if isinstance(each, Recurrent) for part in each.modules()}
    for name, module, kind in list(_swappable(model, _OURS)):
        if module in compiled:
            level = logging.WARNING if lstm_options else logging.INFO  # the options do not reach it
            _log.log(level, "left %s: it is inside a Recurrent, which compiles the stock module", name)
            continue
        taken = _OURS[kind]._option_names
        _change_class(module, _OURS[kind])
        vars(module).update({option: lstm_options.get(option, DEFAULTS[option]) for option in taken})
        if isinstance(module, Stack | LSTMCell):
            module._add_extras()
            if ignored := lstm_options.keys() - set(taken):
                what = "a cell" if kind is nn.LSTMCell else f"an nn.{kind.__name__}"
                _log.warning("%s is %s, which has no %s", name, what, " or ".join(sorted(ignored)))
        _log.info("swapped %s for fusedrnn.%s", name, kind.__name__)

    if len(list(model.parameters())) > parameters:
        message = (
            "peephole=True added parameters: create the optimizer and DistributedDataParallel after convert"
        )
        warnings.warn(message, stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, for tools that know only stock modules, such as quantization.

    Options that act only on gradients are dropped. One that would change the forward result raises,
    and then nothing changes.
    """
    found = list(_swappable(model, _STOCK))
    for name, module, _ in found:
        for option in options.of(module, module.training):
            if (changes_output := OPTIONS[option].changes_output) != "never":
                when = " in training mode" if changes_output == "in training" else ""
                raise ValueError(f"cannot revert {name}{when}: the stock module has no {option}")

    for name, module, kind in found:
        for option in kind._option_names:
            delattr(module, option)
        for extra in ("_clip_counts", "_rules"):
            vars(module).pop(extra, None)
        _change_class(module, _STOCK[kind])
        _log.info("swapped %s for nn.%s", name, kind.__name__)
    return model


def _swappable(model: nn.Module, swaps: dict[type, type]) -> Iterator[tuple[str, nn.Module, Any]]:
    """The name, module and class of each one to swap. Logs those like them that must stay."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        name, kind = name or "the model", parametrize.type_before_parametrizations(module)
        if kind in swaps and "forward" not in vars(module):
            yield name, module, kind
        elif kind in swaps:
            _log.info("left %s: its forward method has been replaced", name)
        elif kind in swaps.values():
            _log.info("left %s: it needs no swap", name)
        elif isinstance(module, tuple(swaps)):
            _log.info("left %s: %s is a subclass, which may have behaviour of its own", name, kind.__name__)
        elif isinstance(module, LSTMP | Recurrent):
            _log.info("left %s: %s has no twin", name, kind.__name__)


def _change_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):  # torch made it a subclass of its own, which holds the properties
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind
