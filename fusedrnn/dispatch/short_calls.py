"""Remembers which plain CPU calls `choose` gave to PyTorch's own op, so that a repeat need not ask again.

Describing and checking a call would add a third to the time of a single step. Nothing is decided here.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.dispatch.backend import requested

_MOST_KEYS = 4096
_native_keys: set[Hashable] = set()


def key_of(module: Any, input: Any, hx: Any) -> Hashable | None:
    """All that a call's checks and its back end depend on, or None unless it is plain float32 on a CPU.

    `module._short_call_settings` gets the module's sizes and options.
    """
    if torch.compiler.is_compiling() or type(input) is not Tensor or input.dtype is not torch.float32:
        return None
    if not input.is_cpu or torch.is_autocast_enabled("cpu") or torch_compat.transforms_active():
        return None
    if requested() != "auto":
        return None
    settings = module._short_call_settings(module)
    if hx is None:
        return input.shape, settings
    if len(hx) not in (1, 2) or not hx[0].dtype is hx[-1].dtype is torch.float32:
        return None
    return input.shape, len(hx), hx[0].shape, hx[-1].shape, settings


def went_native(key: Hashable | None) -> bool:
    try:
        return key is not None and key in _native_keys
    except TypeError:  # an option such as `grad_scale` may be any callable, even one with no hash
        return False


def remember(key: Hashable | None) -> None:
    if key is not None and len(_native_keys) < _MOST_KEYS and not torch.jit.is_tracing():
        _native_keys.add(key)
