"""Refuses the call of a converted subclass that computes its result without our `forward`.

Such a subclass may name its base, as in `nn.LSTM.forward(self, input)`, or use its weights itself. The
options would then do nothing. Only a call can show this, since any branch of the subclass's code may do it.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fusedrnn import torch_compat
from fusedrnn.ops import options


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.module: nn.Module | None = None  # whose `forward` has started, and has not yet reached ours


_waiting = _Waiting()


class NotesCalls:
    """The base between the user's class and ours, through which `super().forward` passes."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _waiting.module is self:
            _waiting.module = None
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def checked_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The subclass's `forward`, which now raises if it never reaches ours while an option is in force."""

    @functools.wraps(forward)
    def checked(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _waiting.module is self or not _options_in_force(self):
            return forward(self, *args, **kwargs)
        outer, _waiting.module = _waiting.module, self
        try:
            result = forward(self, *args, **kwargs)
            missed = _waiting.module is self
        finally:
            _waiting.module = outer
        if missed:
            # A subclass may answer an empty sequence with zeros and the state that it was given.
            given = {id(x) for x in torch_compat.find_tensors((args, kwargs))}
            made = [x for x in torch_compat.find_tensors(result) if id(x) not in given]
            if any(torch.compiler.is_compiling() or x.any() for x in made):
                raise _refusal(self)
        return result

    return checked


def checked_permute_hidden(kind: Any, stock: Any) -> Callable[..., Any]:
    """A stock layer's `forward` ends by calling this method, which so sees it run from any other method."""

    def permute_hidden(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _options_in_force(self) and sys._getframe(1).f_code is stock.forward.__code__:
            raise _refusal(self)
        return kind.permute_hidden(self, *args, **kwargs)

    return permute_hidden


def _options_in_force(module: nn.Module) -> list[str]:
    used = options.of(module, module.training, natural_gradient=getattr(module, "_rules", None))
    return [x for x in used if torch.is_grad_enabled() or options.OPTIONS[x].changes_output != "never"]


def _refusal(module: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"{' and '.join(_options_in_force(module))} cannot reach {type(module).__name__}, which computes its "
        "result without super().forward: call that, or convert it without the option"
    )
