"""What a `Stream` must know of each kind of layer: its input, its first state and its step."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.dispatch.backend import use_backend
from fusedrnn.nn import kept_types
from fusedrnn.nn.first_state import NeedsState
from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.recurrent_stack import RecurrentStack
from fusedrnn.nn.rnn import GRU
from fusedrnn.nn.stack import Stack
from fusedrnn.ops.rnn import short
from fusedrnn.ops.scan.nests import Form, flatten
from fusedrnn.reference import rnn as reference
from fusedrnn.reference.scan import FlatStep, where

_OUR_FORWARDS = {kind.forward for kind in (LSTM, kept_types.LSTM, GRU, LSTMP, Recurrent, RecurrentStack)}


def parts(layer: nn.Module) -> list[Any]:
    return list(layer.children()) if isinstance(layer, RecurrentStack) else [layer]


def batch_axis(layer: nn.Module) -> int:
    """Of each tensor of the state."""
    return 0 if isinstance(layer, Recurrent) else 1


def is_batch_first(layer: nn.Module) -> bool:
    return getattr(parts(layer)[0], "batch_first", False)


def check(layer: nn.Module) -> None:
    if not isinstance(layer, (Stack, LSTMP, Recurrent, RecurrentStack)):
        raise TypeError(
            f"Stream takes fusedrnn's LSTM, LSTMP, GRU, RNN or Recurrent, got {type(layer).__name__}: "
            "pass a stock layer through fusedrnn.convert, and wrap a cell in fusedrnn.Recurrent"
        )
    if getattr(layer, "bidirectional", False):
        raise ValueError(
            "a bidirectional layer cannot stream, since its second direction starts at the last frame"
        )
    if any(getattr(each, "reverse", False) or getattr(each, "delay", 0) > 0 for each in parts(layer)):
        raise ValueError("a layer that runs in reverse cannot stream, since it starts at the last frame")


@contextlib.contextmanager
def inference_on(device: torch.device) -> Iterator[None]:
    """The caller's autocast must not change the dtype of a state that outlives it."""
    with torch.no_grad(), torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
        yield


def likely_frame(layer: nn.Module, rows: int) -> Tensor | None:
    """One step of input, or None for a cell that does not tell its width."""
    width, like = getattr(getattr(layer, "cell", layer), "input_size", None), next(layer.parameters(), None)
    return like.detach().new_zeros(rows, width) if isinstance(width, int) and like is not None else None


def first_state(layer: Any, frame: Tensor) -> Any:
    """The state that `hx=None` stands for, or None if no such state is known."""
    if not _is_plain(layer):
        return None
    with inference_on(frame.device), use_backend("reference"):
        if isinstance(layer, (Stack, LSTMP)):
            return torch_compat.map_tensors(torch.zeros_like, layer(_as_input(layer, frame))[1])
        calls = []
        for each in parts(layer):
            try:
                calls.append(each._describe(_as_input(each, frame), None, None, None, None))
            except TypeError:  # the cell cannot take None
                return None
            frame = frame.new_zeros(len(frame), getattr(layer, "hidden_size", 0))
    if not all(call.states and len(call.inputs) == 1 for call in calls):
        return None
    stacked = map(torch.stack, zip(*(call.states for call in calls), strict=True))
    return calls[0].step.state.holding([*stacked] if batch_axis(layer) else calls[0].states)


def restarted(layer: Any, input: Tensor, state: Any, rows: Tensor) -> tuple[Any, Any]:
    """The layer's results if these rows, a bool [B], start from `hx=None` and the others from `state`.

    The keyword `reset` would not do, since a subclass may lack it, or have a first state of its own.
    """
    try:
        started = layer(input, None)
    except NeedsState:
        started = layer(input, torch_compat.map_tensors(torch.zeros_like, state))
    if rows.all():
        return started

    def merged(first: Any, later: Any, axis: int) -> Any:
        tensors, form = flatten("the layer's result", later)
        pairs = zip(form.tensors_of("the layer's result", first), tensors, strict=True)
        chosen = rows.to(input.device).view(*[1] * axis, -1)
        return form.holding([where(chosen, x, y) for x, y in pairs])

    output, new = layer(input, state)
    output = merged(started[0], output, int(not is_batch_first(layer)))
    return output, merged(started[1], new, batch_axis(layer))


def kernel(layer: Any, states: Sequence[Tensor], form: Form, frame: Tensor) -> short.KeptCall | None:
    """One launch for all the layers, which updates `states`. None if the layer itself must be called."""
    if not _is_plain(layer):
        return None
    if isinstance(layer, (Stack, LSTMP)):
        last: Any = 0 if isinstance(layer, LSTMP) else None  # `first_frame_time`, or `grad_window`
        call = layer._describe(frame[None], None, None, None, last)
        cells = [reference.Cell(call.mode, weights, decay=call.decay) for (weights,) in call.layers]
        steps: list[FlatStep] = [functools.partial(reference.step, cell) for cell in cells]
    else:
        steps = [
            functools.partial(_cell_step, each._function(all_states=False), form) for each in parts(layer)
        ]
    slices = [x for state in states for x in (state if batch_axis(layer) else [state])]
    return short.keep(functools.partial(_whole_step, steps, len(slices) // len(states)), slices, frame, layer)


def _is_plain(layer: nn.Module) -> bool:
    """Whether a call of the layer does no more than our `forward` does, with no hook and no override."""
    return all(
        getattr(each.forward, "__func__", None) in _OUR_FORWARDS
        and not any(torch_compat.has_forward_hooks(each))
        for each in (layer, *parts(layer))
    )


def _as_input(layer: Any, frame: Tensor) -> Tensor:
    """Two steps, since a cell's first step may differ from the others."""
    return torch.stack([frame, frame], int(is_batch_first(layer)))


def _cell_step(function: Any, form: Form, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    state, output = function(form.holding(states), *inputs)
    if not isinstance(output, Tensor):
        raise Unsupported("its output is a nest, and a stream's kernel writes a single tensor")
    return [*form.tensors_of("the state", state), output]


def _whole_step(
    steps: Sequence[FlatStep], slots: int, states: Sequence[Tensor], input: Tensor
) -> list[Tensor]:
    """`states` has the `slots` slices of the state's first tensor, then those of its second, and so on.

    A slot is a layer's. In an `LSTMP` it is a frame's, oldest first, and each step moves the frames along.
    """
    by_slot = [states[slot::slots] for slot in range(slots)]
    for step in steps:
        *new, input = step(by_slot.pop(0), [input])
        by_slot.append(new)
    return [*(x for each in zip(*by_slot, strict=True) for x in each), input]
