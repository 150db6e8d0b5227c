"""Runs a step's Python, and stops it before its first side effect, so that there is never anything to undo.

`tracing` shows each instruction of the step, and of all that the step calls, just before it runs. The
step may change the objects that it has made itself, and call what `harmless` allows. Tracing belongs to a
thread, so what other threads do is neither seen nor disturbed.
"""

import collections
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from fusedrnn import torch_compat
from fusedrnn.compiler.capture import frames, tracing
from fusedrnn.compiler.capture.assignments import MISSING, Assignments, can_stand_in, holds_tensors
from fusedrnn.compiler.capture.harmless import MEMOIZED, VALUES, is_harmless, trust_in
from fusedrnn.compiler.capture.signatures import tensors_in
from fusedrnn.compiler.errors import Unsupported, users_line

_CHANGES_AN_OBJECT = "it changes a Python object, which is a side effect"
_USES_AN_ITERATOR = "it uses an iterator, whose items may differ from step to step"
_SCALARS = (int, float, bool, str)
# These look at no attribute of their arguments, or only at the one that they name.
_READS_NO_MORE = frozenset("isinstance type id super callable len getattr hasattr setattr".split())


def may_be_changed(container: Any) -> Any:
    """Returns a list or dict that was made for the step. A `Watch` that sees this call lets it be changed."""
    return container


class Watch:
    """`may_store(new, old)` says whether the tensor `new` may outlive the step, in the place of `old`.

    Given `assignments`, the step may assign any tensor to an attribute, and that goes there.
    """

    def __init__(self, may_store: Callable[[Tensor, Any], bool], assignments: Assignments | None = None):
        self._assigns, self._assignments = assignments is not None, assignments or Assignments()
        self._about_to_run: tuple[int, frames.Instruction]
        self._may_store, self._thread = may_store, threading.get_ident()
        self._failure: Unsupported | None = None
        self._made: dict[int, Any] = {}  # the objects that the step has made, by their `id`
        self._class_called: Any = None
        self._cached_calls: set[tuple[int, int]] = set()  # each frame and place that called a cache
        self._watched: set[FrameType] = set()
        self._collecting = False

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, which may change these arguments. Raises `Unsupported`."""
        if not frames.READABLE:
            raise Unsupported("side effects cannot be ruled out on this build of Python")
        self._made.update((id(x), x) for x in arguments)
        gc.callbacks.append(self._on_collection)
        try:
            return tracing.run(self, function, arguments)
        finally:
            gc.callbacks.remove(self._on_collection)
            self._watched.clear()  # each frame refers to its callers, and so to this object
            if self._failure is not None:  # whatever became of `tracing.Stop`
                raise self._failure from None

    def _on_collection(self, phase: str, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self._collecting = phase == "start"

    def watches(self, frame: FrameType) -> bool:
        code = frame.f_code
        if code is may_be_changed.__code__:
            self._made.update((id(x), x) for x in frames.arguments(frame))
            return False
        if self._class_called is not None and code.co_name == "__init__":
            instance = frames.arguments(frame)[0]
            if type(instance) is self._class_called and not inspect.isfunction(type(instance).__new__):
                self._made[id(instance)], self._class_called = instance, None
        trust = trust_in(frame.f_globals.get("__name__"), code.co_name)
        if trust == "as its caller" and (caller := frame.f_back) is not None and caller not in self._watched:
            if trust_in(caller.f_globals.get("__name__"), caller.f_code.co_name) != "itself":
                return False
        elif trust == "whole" or trust == "itself":
            if code.co_name != "__init__":
                tracing.never_watched[id(code)] = code
            return False
        if code.co_flags & inspect.CO_VARKEYWORDS and not code.co_flags & inspect.CO_GENERATOR:
            keywords = frames.arguments(frame)[-1]
            self._made[id(keywords)] = keywords
        self._watched.add(frame)
        return True

    def allows(self, frame: FrameType, instruction: frames.Instruction, first_slot: int) -> bool:
        kind, name, _, _ = instruction
        if kind == "gets_attribute":  # this is the commonest kind, and it needs only the object's `id`
            owner = frames.last_operand_id(first_slot, instruction)
            if stand_in := self._assignments.read(owner, name):
                frames.substitute(first_slot, instruction, owner, stand_in)
            return True
        self._about_to_run = first_slot, instruction
        operands = frames.operands(first_slot, instruction, self._made)
        try:
            reason = None if kind == "takes" else _CHECKS[kind](self, frame, name, *operands)
        except Exception as error:  # the step must not get it, and perhaps go on
            reason = f"checking it for side effects raised {error!r}"
        for x in operands:
            if _is_iterator(type(x)) and id(x) not in self._made:
                reason = reason or _USES_AN_ITERATOR
        return reason is None or self._lets_pass(frame, reason)

    def allows_return(self, frame: FrameType, result: Any) -> bool:
        """A function that was called through a cache leaves its result there."""
        caller = frame.f_back
        if caller is None or (id(caller), caller.f_lasti) not in self._cached_calls:
            return True
        storable = all(self._may_store(x, None) for x in tensors_in(result))
        return storable or self._lets_pass(frame, "it puts one of its tensors in a cache")

    def _lets_pass(self, frame: FrameType, reason: str) -> bool:
        """A side effect is a failure, unless it belongs to a finalizer or to other code that interrupts."""
        if self._is_interrupted(frame):
            return True
        self._failure = self._failure or Unsupported(reason).at(users_line(frame))
        return False

    def _is_interrupted(self, frame: FrameType) -> bool:
        return self._collecting or any(map(_interrupts, _frames_of_step(frame)))

    def _may_change(self, value: Any) -> bool:
        if isinstance(value, np.ndarray | np.void):  # a new one may be a view of an old one, or of a tensor
            base = value.base
            is_own = base is None or (isinstance(base, np.ndarray) and self._may_change(base))
            return is_own and id(value) in self._made
        if type(value) is dict and id(value) not in self._made:
            return any(getattr(x, "__dict__", None) is value for x in self._made.values())
        is_view = isinstance(value, memoryview | np.flatiter | np.nditer)
        return isinstance(value, VALUES) or (id(value) in self._made and not is_view)

    # One method for each kind of instruction. It returns the reason to stop, if there is one.

    def _calls(self, frame: FrameType, _: Any, function: Any, *arguments: Any) -> str | None:
        if isinstance(function, nn.Module):
            return None
        if isinstance(called := function.func if type(function) is functools.partial else function, type):
            self._class_called = called
        elif type(function.__func__ if type(function) is MethodType else function) is MEMOIZED:
            self._cached_calls.add((id(frame), frame.f_lasti))
        name = getattr(function, "__name__", None)
        if name not in _READS_NO_MORE and not isinstance(function, FunctionType | MethodType):
            self._assignments.exposed.update(map(id, (*arguments, getattr(function, "__self__", None))))
        if (function is getattr or function is hasattr) and len(arguments) > 1:
            if stand_in := self._assignments.read(id(arguments[0]), arguments[1]):
                frames.substitute(*self._about_to_run, id(arguments[0]), stand_in)
        if name in ("setattr", "__setattr__"):
            bound = (function.__self__,) if name == "__setattr__" and hasattr(function, "__self__") else ()
            if len(given := (*bound, *arguments)) == 3:
                is_plain = name == "setattr"  # a class's own `__setattr__` might not take the stand-in
                return self._sets_attribute(frame, given[1], given[2], given[0], is_plain)
        if is_harmless(function, arguments, self._may_change):
            return None
        return f"it calls {name or type(function).__name__}, which may have a side effect or vary"

    def _calls_with_stars(self, frame: FrameType, _: Any, function: Any, args: Any, *kwargs: Any) -> Any:
        given = [*(args if isinstance(args, tuple | list) else ()), *(x for k in kwargs for x in k.values())]
        if any(_is_iterator(type(x)) and id(x) not in self._made for x in given):
            return _USES_AN_ITERATOR
        return self._calls(frame, None, function, *given)

    def _enters(self, frame: FrameType, _: Any, manager: Any) -> str | None:
        return self._calls(frame, None, getattr(type(manager), "__enter__", len), manager)

    def _changes(self, frame: FrameType, _: Any, target: Any, *others: Any) -> str | None:
        return None if self._may_change(target) else _CHANGES_AN_OBJECT

    def _gets_item(self, frame: FrameType, _: Any, container: Any, key: Any) -> str | None:
        self._searches(frame, None, key, container)
        adds_key = isinstance(container, collections.defaultdict) and key not in container
        return self._changes(frame, None, container) if adds_key else None

    def _searches(self, frame: FrameType, _: Any, key: Any, container: Any) -> None:
        if type(key) is str:  # the container may be an object's `__dict__`
            self._assignments.read(id(container), key)

    def _matches(self, frame: FrameType, _: Any, subject: Any, *pattern: Any) -> None:
        self._assignments.exposed.add(id(subject))

    def _sets_item(self, frame: FrameType, _: Any, value: Any, container: Any, *key: Any) -> str | None:
        return None if self._is_derived_weight(frame, value) else self._changes(frame, None, container)

    def _sets_attribute(self, frame: FrameType, name: str, value: Any, owner: Any, plain: bool = True) -> Any:
        is_own = id(owner) in self._made and self._may_change(owner)
        is_own = is_own or (name == "requires_grad" and isinstance(owner, Tensor))  # the recorder judges this
        if is_own or isinstance(owner, FunctionCtx) or self._is_derived_weight(frame, value):
            return None
        old = getattr(owner, "__dict__", {}).get(name, MISSING)
        if old is MISSING and isinstance(owner, nn.Module):
            old = torch_compat.own_member(owner, name, MISSING)
        if (id(owner), name) in self._assignments.targets:
            return self._defers(frame, owner, name, value, old) if plain else _CHANGES_AN_OBJECT
        if value is old or (type(value) is type(old) in _SCALARS and value == old):
            return None
        # A tensor that is the same at all steps may replace one that the step has not read, and never will.
        if isinstance(value, Tensor) and isinstance(old, Tensor):
            holders = sys.getrefcount(old) - 2 - torch_compat.is_held_in_cpp(old)  # two references are ours
            if holders == 1 and self._may_store(value, old):
                self._assignments.is_read_first.setdefault((id(owner), name), False)
                return None
        return self._defers(frame, owner, name, value, old) if plain else _CHANGES_AN_OBJECT

    def _defers(self, frame: FrameType, owner: Any, name: str, value: Any, old: Any) -> str | None:
        """Send an assignment to the owner's stand-in."""
        can_defer = self._assigns and holds_tensors(value) and can_stand_in(owner, name, old)
        if not can_defer or self._is_interrupted(frame):
            return _CHANGES_AN_OBJECT
        stand_in = self._assignments.assign(owner, name, old, users_line(frame))
        frames.substitute(*self._about_to_run, id(owner), stand_in)
        return None

    def _is_derived_weight(self, frame: FrameType, value: Any) -> bool:
        """`weight_norm`, pruning and `parametrize.cached` store a weight that each step would store again."""
        in_pytorch = frame.f_globals.get("__name__", "").startswith("torch.nn.utils.")
        return in_pytorch and isinstance(value, Tensor) and self._may_store(value, None)

    def _sets_global(self, frame: FrameType, name: str) -> str:
        return f"it assigns the global {name}, which is a side effect"

    def _sets_cell(self, frame: FrameType, name: str, *value: Any) -> str | None:
        """A `nonlocal` variable must belong to a function that the step has called."""
        code = frame.f_code
        if name not in code.co_freevars:
            return None
        cell = frames.variables(frame)[code.co_freevars.index(name) - len(code.co_freevars)]
        for each in _frames_of_step(frame):
            if name in each.f_code.co_cellvars and any(x is cell for x in frames.variables(each)):
                return None
        return f"it assigns the variable {name} outside it, which is a side effect"


# The method for each kind of instruction.
_CHECKS = {name.removeprefix("_"): method for name, method in vars(Watch).items()}
_is_iterator: Callable[[type], bool] = functools.lru_cache(1024)(lambda kind: hasattr(kind, "__next__"))


def _frames_of_step(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code is not tracing.run.__code__:
        yield frame
        frame = frame.f_back


def _interrupts(frame: FrameType) -> bool:
    """Whether this is no work of the step's, and must finish: an import, a guard, a signal's handler."""
    if frame.f_globals.get("__name__") in ("importlib._bootstrap", *torch_compat.MODULES_OF_COMPILER):
        return True
    if any(getattr(callback, "__code__", None) is frame.f_code for callback in gc.callbacks):
        return True
    given = (x for each in frames.arguments(frame) for x in (each if type(each) is tuple else (each,)))
    return any(x is frame.f_back for x in given)
