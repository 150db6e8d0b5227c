"""`explain`, which says what a call would run on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn.dispatch.backend import Choice
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.stack import Stack
from fusedrnn.ops.rnn import choice
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan.flags import GradWindow, Lengths, checked_lengths

_OURS = Stack, LSTMP, LSTMCell, Recurrent
_STOCK_LAYER = Choice("native", "it is a stock layer: see fusedrnn.convert")
_STOCK_CELL = Choice("native", "it is a stock cell: fusedrnn.Recurrent would fuse a loop over it")


class Explanation(str):
    """A line of text for each layer. Programs read `choices`, and `names` for the layer of each choice."""

    choices: tuple[Choice, ...]
    names: tuple[str, ...]


def explain(module: nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Say which back end each recurrent layer would use for the call `module(*args, **kwargs)`, and why.

    For a `Recurrent` this says whether the cell compiles and, if not, which line stops it. One of our layers
    is not run. Any other model is run once, to find its layers' inputs, and its buffers and the random
    generators are left as they were. On a GPU this may run the trials by which `auto` decides.
    """
    if not isinstance(module, nn.Module) or not (args or kwargs):
        raise TypeError("explain takes a layer or a model, and then the arguments of a call of it")
    if isinstance(module, _OURS):
        choices = _choices(module, *args, **kwargs)
        return _explanation([(f"layer {index}", each) for index, each in enumerate(choices)])

    layers = _recurrent_layers(module)
    if not layers:
        return _explanation([], "no recurrent layer: fusedrnn.Recurrent fuses a loop over a cell of your own")
    calls = _choices_in_a_run(module, [x for x in layers.values() if isinstance(x, _OURS)], args, kwargs)
    rows: list[tuple[str, Choice]] = []
    for name, layer in layers.items():
        stock = _STOCK_CELL if isinstance(layer, nn.RNNCellBase) else _STOCK_LAYER
        for choices in dict.fromkeys(calls.get(layer, [(stock,)])):  # calls that run alike are listed once
            rows += [(f"{name}, layer {i}" if len(choices) > 1 else name, x) for i, x in enumerate(choices)]
    return _explanation(rows, *(f"{name}: not called" for name, x in layers.items() if calls.get(x) == []))


def _explanation(rows: list[tuple[str, Choice]], *notes: str) -> Explanation:
    explanation = Explanation("\n".join([*(f"{name}: {each}" for name, each in rows), *notes]))
    explanation.names, explanation.choices = tuple(name for name, _ in rows), tuple(each for _, each in rows)
    return explanation


def _choices(
    layer: nn.Module,
    input: Any,
    hx: Any = None,
    *,
    lengths: Lengths = None,
    reset: Tensor | None = None,
    grad_window: GradWindow = None,
    first_frame_time: int = 0,
    all_states: bool = False,  # it makes no difference to the choice
) -> tuple[Choice, ...]:
    """For each layer in one of our modules, the back end of this call."""
    if isinstance(layer, Recurrent):
        return (scan_choice.choose(layer._describe(input, hx, lengths, reset, grad_window)).choice,)
    if isinstance(layer, Stack):
        call = layer._describe(input, None, lengths, reset, grad_window)
    elif isinstance(layer, LSTMP) and isinstance(input, Tensor):
        lengths = None if lengths is None else checked_lengths(lengths, input)
        call = layer._describe(input, None, lengths, grad_window, first_frame_time)
    elif isinstance(layer, LSTMCell) and isinstance(input, Tensor):
        call = layer._describe(input if input.dim() == 2 else input[None], None)
    else:
        raise TypeError(f"explain takes a tensor for {type(layer).__name__}, got {type(input).__name__}")
    return (choice.choose(call, cell=isinstance(layer, LSTMCell)),) * len(call.layers)


def _recurrent_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Our layers and stock ones, by name. What is inside a `Recurrent` is a part of its step."""
    in_a_step = {part for x in model.modules() if isinstance(x, Recurrent) for part in x.cell.modules()}
    return {
        name or "the model": module
        for name, module in model.named_modules()
        if isinstance(module, (*_OURS, nn.RNNBase, nn.RNNCellBase)) and module not in in_a_step
    }


def _choices_in_a_run(
    model: nn.Module, layers: list[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[nn.Module, list[tuple[Choice, ...]]]:
    """For each of these layers, the choices of each call that the model makes of it."""
    if not layers:
        return {}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    gpus = {param.device for param in model.parameters() if param.is_cuda}
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        calls = {layer: stack.enter_context(_listening(layer)) for layer in layers}
        torch.func.functional_call(model, buffers, args, kwargs)
    return calls


@contextlib.contextmanager
def _listening(layer: nn.Module) -> Iterator[list[tuple[Choice, ...]]]:
    """Yields a list that gains the choices of each call of our `forward`.

    A hook would see the arguments of a subclass's `forward`. So for a moment the layer gets another class, in
    which a listener lies between the user's classes and ours.
    """
    kind, calls = type(layer), []
    ours: Any = next(
        base
        for base in kind.__mro__
        if issubclass(base, _OURS)
        and getattr(vars(base).get("forward"), "__module__", "").startswith("fusedrnn.")
    )

    class Listener(ours):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            calls.append(_choices(self, *args, **kwargs))
            return super().forward(*args, **kwargs)

    layer.__class__ = type(kind.__name__, (Listener,) if kind is ours else (kind, Listener), {})
    try:
        yield calls
    finally:
        layer.__class__ = kind
