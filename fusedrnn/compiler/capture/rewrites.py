"""Calls that are recorded as simpler ones. Each function here takes the recorder and the call's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import reached_from
from fusedrnn.compiler.capture.signatures import tensors_in

_INDEX_DTYPES = torch.int32, torch.int64


def _broadcast(recorder: Any, *tensors: Tensor) -> Any:
    """In a single call, each result would seem to depend on all the arguments."""
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return tuple(recorder.run_or_note(Tensor.expand, (x, shape), {}) for x in tensors)


def _indexed(recorder: Any, input: Tensor, key: Any) -> Any:
    """Indices that are the same at all steps become lists. Their values are then part of the record."""

    def listed(index: Any) -> Any:
        if not isinstance(index, Tensor) or index.dtype not in _INDEX_DTYPES or recorder.varies(index):
            return index
        if recorder.is_symbolic:
            recorder.refuse(
                "a compiled or exported program has no values for a tensor of indices: use a list"
            )
        return recorder.run_or_note(Tensor.tolist, (index,), {})

    if type(key) is tuple and tensors_in(key) and _needs_state(recorder, input):
        key = tuple(map(listed, key))
    return recorder.run_or_note(Tensor.__getitem__, (input, key), {})


def _selected(recorder: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    if not _needs_state(recorder, input):
        return recorder.run_or_note(torch.index_select, (input, dim, index), {})
    positions = torch.arange(input.shape[dim], device=input.device)
    checked = recorder.run_or_note(torch.index_select, (positions, 0, index), {})  # a negative index raises
    return _indexed(recorder, input, (*[slice(None)] * (dim % input.dim()), checked))


def _gathered(recorder: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    """One element along the last axis, as `Categorical.log_prob` takes, is a sum under a mask."""

    def call(function: Any, *args: Any) -> Any:
        return recorder.run_or_note(function, args, {})

    takes_one = dim in (-1, input.dim() - 1) and index.shape == (*input.shape[:-1], 1)
    if not (takes_one and input.is_floating_point() and _needs_state(recorder, input)):
        return call(torch.gather, input, dim, index)
    positions = torch.arange(input.shape[-1], device=input.device)
    checked = call(torch.gather, positions.expand(input.shape), -1, index)  # this raises for a bad index
    return call(Tensor.sum, call(torch.where, call(torch.eq, checked, positions), input, 0), -1, True)


def _needs_state(recorder: Any, tensor: Tensor) -> bool:
    """Other work can run before the loop, where any op will do."""
    return getattr(tensor, "number", None) in reached_from(range(recorder.state_count), recorder.calls)


REWRITES: dict[Any, Callable[..., Any]] = {
    torch.broadcast_tensors: _broadcast,
    Tensor.__getitem__: _indexed,
    **dict.fromkeys([torch.index_select, Tensor.index_select], _selected),
    **dict.fromkeys([torch.gather, Tensor.gather], _gathered),
}
