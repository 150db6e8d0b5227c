"""Swaps a model's stock modules for ours, and back.

Only a module's class changes. So its parameters, hooks and mode stay, and so does every reference to it.
"""

import logging
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from fusedrnn.nn import call_sites, kept_types
from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.stack import Stack
from fusedrnn.ops import options
from fusedrnn.ops.options import DEFAULTS, OPTIONS

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("fusedrnn")
_OURS = kept_types.DERIVED | {nn.LSTM: LSTM}
_STOCK = {ours: stock for table in (_OURS, kept_types.DERIVED) for stock, ours in table.items()}
_OPTION_NAMES = tuple(dict.fromkeys(name for kind in _OURS.values() for name in kind._option_names))
_IN_A_CELL = "it is inside a Recurrent, which compiles the stock module"


def convert(model: Model, *, keep_type: bool = True, **lstm_options: Any) -> Model:
    """Make each stock LSTM, GRU, RNN, LSTMCell, Embedding and EmbeddingBag ours, in place. Returns `model`.

    Every module stays an instance of its old class, so users' subclasses are converted too. With
    `keep_type=False` they are not, and an LSTM stops being an `nn.LSTM`, which `torch.compile` refuses.
    `lstm_options` are the keyword-only arguments of our modules, and each module takes those that it has.
    If one that would take an option must be left alone, this raises and changes nothing. It warns of any
    other recurrent layer that it leaves alone, of an option for which the model has no module, and of a
    model with nothing to swap. The logger "fusedrnn" says, at level INFO, what was swapped and left.
    """
    if unknown := lstm_options.keys() - set(_OPTION_NAMES):
        raise TypeError(
            f"convert has no option {', '.join(sorted(unknown))}; it has {', '.join(_OPTION_NAMES)}"
        )
    asked = set(options.in_use(lstm_options))  # a bad value must raise before anything changes
    swaps, parameters = [], len(list(model.parameters()))

    compiled = {part for each in model.modules() if isinstance(each, Recurrent) for part in each.modules()}
    for name, module, kind in _named_kinds(model):
        recurrent, stock = isinstance(module, nn.RNNBase | nn.RNNCellBase), kept_types.stock_base(kind)
        if isinstance(module, (*_STOCK, LSTMP, Recurrent)):
            _log.info("left %s: it needs no swap", name)
        elif not (recurrent or stock):
            continue
        elif reason := _IN_A_CELL if module in compiled else _obstacle(module, kind, keep_type):
            if stock and (lost := sorted(asked & set(_OURS[stock]._option_names))):
                raise ValueError(f"fusedrnn.convert cannot give {name} {' or '.join(lost)}: {reason}")
            _log.info("left %s: %s", name, reason)
            if recurrent and (asked or module not in compiled):
                warnings.warn(f"fusedrnn.convert left {name} alone: {reason}", stacklevel=2)
        else:
            swaps.append((name, module, kept_types.kept(kind) if keep_type else _OURS[kind]))

    if not swaps and not any(isinstance(each, (*_STOCK, LSTMP, Recurrent)) for each in model.modules()):
        warnings.warn(
            "fusedrnn.convert found nothing to swap. If the model loops over a cell, replace that loop with "
            "fusedrnn.Recurrent(cell)",
            stacklevel=2,
        )
    for name, module, ours in swaps:
        _swap(name, module, ours, lstm_options)
    if unused := asked.difference(*(ours._option_names for _, _, ours in swaps)):
        warnings.warn(
            f"fusedrnn.convert swapped no module that has {' or '.join(sorted(unused))}", stacklevel=2
        )
    if len(list(model.parameters())) > parameters:
        message = (
            "peephole=True added parameters: create the optimizer and DistributedDataParallel after convert"
        )
        warnings.warn(message, stacklevel=2)
    return model


def _obstacle(module: nn.Module, kind: type, keep_type: bool) -> str | None:
    """Why a module that derives from one of PyTorch's must stay as it is, if it must."""
    if (stock := kept_types.stock_base(kind)) is None:
        advice = ", but fusedrnn.Recurrent can run it" if isinstance(module, nn.RNNCellBase) else ""
        return f"fusedrnn has no twin of {kind.__name__}{advice}"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if kind is stock:
        return None
    if not keep_type:
        return f"{kind.__name__} is a subclass, which keep_type=False does not convert"
    ours = kept_types.DERIVED[stock]
    added = {*dir(ours), *ours._option_names} - set(dir(stock))
    if shared := sorted(name for name in added if not name.startswith("__") and hasattr(module, name)):
        return f"{kind.__name__} has its own {' and '.join(shared)}, which fusedrnn.{stock.__name__} has too"
    return None


def _swap(name: str, module: nn.Module, ours: Any, given: dict[str, Any]) -> None:
    twin = (kept_types.stock_base(ours) or nn.LSTM).__name__
    _change_class(module, ours)
    vars(module).update({option: given.get(option, DEFAULTS[option]) for option in ours._option_names})
    if isinstance(module, Stack | LSTMCell):
        module._add_extras()
        if ignored := given.keys() & set(LSTM._option_names) - set(ours._option_names):
            what = "a cell" if isinstance(module, LSTMCell) else f"an nn.{twin}"
            _log.warning("%s is %s, which has no %s", name, what, " or ".join(sorted(ignored)))
    _log.info("swapped %s for fusedrnn.%s", name, twin)


def revert(model: Model) -> Model:
    """Undo `convert`, in place, for tools that know only stock modules, such as quantization.

    Options that act only on gradients are dropped. One that would change the forward result raises,
    and then nothing changes. So does a layer that the model's code always calls with `lengths`, `reset` or
    `grad_window`. If only some calls have one, this warns.
    """
    found = []
    for name, module, kind in _named_kinds(model):
        if (kind in _STOCK or kept_types.original(kind)) and "forward" not in vars(module):
            found.append((name, module, kind))
        elif isinstance(module, (*_STOCK, LSTMP, Recurrent)):
            _log.info("left %s: it has no stock twin, or behaviour of its own", name)
    for name, module, _ in found:
        for option in options.of(module, module.training):
            if (changes_output := OPTIONS[option].changes_output) != "never":
                when = " in training mode" if changes_output == "in training" else ""
                raise ValueError(f"cannot revert {name}{when}: the stock module has no {option}")
        if isinstance(module, Stack):
            problem, at_every_call = call_sites.failing_calls(model, module)
            if at_every_call:
                raise ValueError(f"cannot revert {name}, since {problem}")
            if problem:
                warnings.warn(f"a call of {name} can fail after revert, since {problem}", stacklevel=2)

    for name, module, kind in found:
        for option in kind._option_names:
            delattr(module, option)
        for extra in ("_clip_counts", "_replica_counts", "_rules"):
            vars(module).pop(extra, None)
        _change_class(module, kept_types.original(kind) or _STOCK[kind])
        _log.info("swapped %s for the original %s", name, kind.__name__)
    return model


def _named_kinds(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """The name, module and class of each module in the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        yield name or "the model", module, parametrize.type_before_parametrizations(module)


def _change_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):  # torch made it a subclass of its own, which holds the properties
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind
