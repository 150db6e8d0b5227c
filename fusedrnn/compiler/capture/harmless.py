"""Which code is known to have no side effect: modules that need no watching, and functions written in C."""

import _thread
import collections
import functools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fusedrnn import torch_compat

# Apart from the calls of PyTorch that they make, these change only state of their own, and put it back.
_TRUSTED = re.compile(
    r"(fusedrnn|einops|sympy|mpmath|inspect|typing|typing_extensions|torch\.(_\w+|nn\.functional|nn\.parameter"
    r"|functional|overrides|autograd|amp|fx|export|utils\._device))(\.|$)"
)
# A module's call is trusted, but not the part of it that calls hooks.
_MODULE_METHODS = ("forward", "_wrapped_call_impl", "_call_impl", "__getattr__")


@functools.lru_cache(maxsize=4096)
def trust_in(module: str | None, function: str) -> Literal["whole", "itself", "as its caller", "none"]:
    """How far a Python function is trusted.

    "whole" covers the library code that it calls, and "itself" does not, since the user chose that code.
    The rest of PyTorch and of Python's library, which has logs and queues too, is trusted "as its caller".
    """
    module = module or ""
    if (module, function) == ("torch.distributions.kl", "kl_divergence"):  # it only remembers its look-up
        return "itself"
    if module == "fusedrnn.ops.scan.step":
        return "itself"
    if module.startswith("torch.nn.modules.") and function in _MODULE_METHODS:
        return "itself"
    if module.startswith("torch.nn.modules.") and function == "__setattr__":  # the assignment was watched
        return "whole"
    if _TRUSTED.match(module):
        return "whole"
    package = module.partition(".")[0]
    return "as its caller" if package == "torch" or package in sys.stdlib_module_names else "none"


@functools.lru_cache(maxsize=4096)
def is_extension(function: Any) -> bool:
    """Whether a function that a `TorchFunctionMode` is given is neither PyTorch's own nor ours."""
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith(torch_compat.MODULE_OF_OPS):
        return module.split(".")[2] not in ("aten", "prims", "profiler", "fusedrnn")
    return module.partition(".")[0] not in ("torch", "fusedrnn")


_CONTAINERS = (list, dict, set, collections.deque)
# No method changes one of these. A tensor's methods are for the recorder to judge.
VALUES = (Tensor, int, float, complex, str, bytes, tuple, frozenset, range, slice, NoneType, np.generic)
_CONSTANTS = (*VALUES, torch.dtype, torch.device, np.dtype, re.Pattern, re.Match, MappingProxyType)

_MODULES = frozenset(
    "builtins math cmath operator _operator itertools functools _functools collections types weakref _abc "
    f"torch {torch_compat.MODULES_IN_C}".split()
)
_NUMPY = re.compile(r"numpy($|\.(?!random))")
_NEVER = frozenset(
    "print open input exec eval breakpoint locals methodcaller call tofile dump fromfile Generator".split()
)
_READERS = frozenset(
    "get items keys values index count copy union intersection difference issubset issuperset mro __len__ "
    "__getitem__ __contains__ __iter__ __reversed__ __getattribute__ __reduce_ex__ __eq__ __hash__".split()
)
_WRITERS = frozenset(  # in those modules and among an array's methods. Each changes its first argument
    "setattr delattr setitem delitem next iadd isub imul itruediv iconcat ior iand ixor copyto put putmask "
    "fill sort partition resize itemset setflags setfield byteswap __setitem__ __iadd__ __imul__".split()
)
_CALLERS = frozenset("map filter reduce iter sorted min max".split())  # each may call one of its arguments
_LOCKS = (_thread.LockType, _thread.RLock)
MEMOIZED = type(functools.cache(len))


def is_harmless(function: Any, arguments: Sequence[Any], may_change: Callable[[Any], bool]) -> bool:
    """Whether a call changes only what it may, leaving aside the Python that it runs, which is watched."""
    kind = type(function)
    if kind is FunctionType or kind is MEMOIZED:
        return kind is FunctionType or is_harmless(function.__wrapped__, arguments, may_change)
    if kind is MethodType:
        return is_harmless(function.__func__, (function.__self__, *arguments), may_change)
    if kind is functools.partial:
        given = (*function.args, *arguments, *function.keywords.values())
        return is_harmless(function.func, given, may_change)
    if kind in (MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType):
        return bool(arguments) and _method(arguments[0], function.__name__, arguments[1:], may_change)
    if kind is BuiltinFunctionType or kind is MethodWrapperType:
        owner = function.__self__
        if owner is None or isinstance(owner, ModuleType) or getattr(function, "__module__", None):
            return _function(function.__module__ or "builtins", function.__name__, arguments, may_change)
        return _method(owner, function.__name__, arguments, may_change)
    if isinstance(function, type):
        return _method(function, function.__name__, arguments, may_change)
    if kind is np.ufunc:  # what follows its inputs is `out`
        return _spares_arrays(arguments[function.nin :], may_change)
    if kind is operator.itemgetter:
        return _function("operator", "getitem", arguments, may_change)
    if type(kind.__call__) is FunctionType or kind in (operator.attrgetter, weakref.ref):
        return True
    is_numpy = kind.__name__ == "_ArrayFunctionDispatcher"
    return is_numpy and _function("numpy", function.__name__, arguments, may_change)


def _function(module: str, name: str, arguments: Sequence[Any], may_change: Callable[[Any], bool]) -> bool:
    if name in _NEVER or (name in _WRITERS and not (arguments and may_change(arguments[0]))):
        return False
    if name == "getitem" and arguments and isinstance(arguments[0], collections.defaultdict):
        return may_change(arguments[0])
    if module not in _MODULES:
        return bool(_NUMPY.match(module)) and _spares_arrays(arguments[1:], may_change)
    calls_arguments = module == "itertools" or name in _CALLERS
    return not calls_arguments or _are_harmless(arguments, may_change)


def _are_harmless(arguments: Sequence[Any], may_change: Callable[[Any], bool]) -> bool:
    """Of the functions among these arguments, which C code is about to call."""
    called = (x for x in arguments if callable(x) and not hasattr(type(x), "__iter__"))
    return all(is_harmless(x, (), may_change) for x in called)


def _method(owner: Any, name: str, arguments: Sequence[Any], may_change: Callable[[Any], bool]) -> bool:
    if isinstance(owner, _CONSTANTS):
        return name != "set_"  # PyTorch does not show this method of a tensor to the recorder
    if isinstance(owner, type):  # it is judged by the class, written in C, that makes its instances
        bases = (base for base in owner.__mro__ if type(vars(base).get("__new__")) is BuiltinFunctionType)
        return _function(next(bases).__module__, name, arguments, may_change)
    if isinstance(owner, np.ndarray):
        in_place = name in _WRITERS or name in _NEVER
        return (not in_place or may_change(owner)) and _spares_arrays(arguments, may_change)
    if isinstance(owner, np.ufunc):
        return name != "at" and _spares_arrays(arguments[1:], may_change)
    if isinstance(owner, _LOCKS):  # a `with` releases its lock even if the step is stopped
        return name in ("__enter__", "__exit__")
    if name in _READERS and (isinstance(owner, _CONTAINERS) or name.startswith("__")):
        return not isinstance(owner, collections.defaultdict) or name != "__getitem__" or may_change(owner)
    return may_change(owner) and (name != "sort" or _are_harmless(arguments, may_change))


def _spares_arrays(arguments: Sequence[Any], may_change: Callable[[Any], bool]) -> bool:
    """Any of these arguments of NumPy's might be its `out`."""
    arrays = (x for each in arguments for x in (each if type(each) is tuple else (each,)))
    return all(may_change(x) for x in arrays if isinstance(x, np.ndarray))
