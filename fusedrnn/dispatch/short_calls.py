"""Remembers how each plain CPU call was run, so that a repeat need not be described, checked and chosen for.

All that would take longer than a single step does. Nothing is decided here.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.dispatch.backend import requested

# Takes the module and its input, state and reset. It returns the results, or None if the weights do not fit.
Route = Callable[[Any, Any, Any, Any], Any]

_MOST_KEYS = 4096
_routes: dict[Hashable, Route] = {}


def key_of(module: Any, input: Any, hx: Any, reset: Any = None) -> Hashable | None:
    """All that a call's checks and its back end depend on, or None unless it is plain float32 on a CPU.

    `module._short_call_settings` gets the module's sizes and options.
    """
    if torch.compiler.is_compiling():
        return None
    data = input.data if type(input) is PackedSequence else input
    if type(data) is not Tensor or data.dtype is not torch.float32:
        return None
    if not data.is_cpu or torch.is_autocast_enabled("cpu") or not torch_compat.runs_eagerly():
        return None
    if reset is not None and type(reset) is not Tensor:
        return None
    resets = None if reset is None else (reset.shape, reset.dtype)
    shape: Any = data.shape
    if data is not input:  # of packed input, the choice reads the steps, the rows, and whether it is ragged
        sizes = input.batch_sizes.tolist()
        shape = len(sizes), *sizes[:1], sizes[:1] == sizes[-1:], shape[1:]
    modes = requested(), torch.is_grad_enabled(), torch.get_num_threads()
    key = modes, module._short_call_settings(module), shape, resets
    if hx is None:
        return key
    if len(hx) not in (1, 2) or not hx[0].dtype is hx[-1].dtype is torch.float32:
        return None
    return key, len(hx), hx[0].shape, hx[-1].shape


def recall(key: Hashable | None) -> Route | None:
    try:
        return None if key is None else _routes.get(key)
    except TypeError:  # an option such as `grad_scale` may be any callable, even one with no hash
        return None


def remember(key: Hashable | None, route: Route) -> None:
    if key is not None and len(_routes) < _MOST_KEYS:
        with contextlib.suppress(TypeError):
            _routes[key] = route
