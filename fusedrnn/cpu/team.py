"""Compiles Numba kernels, and runs them on PyTorch's own OpenMP threads.

Numba's `parallel=True` is no option: it resets torch's thread count, fixes the start method of
multiprocessing, and does not survive a fork.
"""

import ctypes
import functools
import hashlib
import inspect
import os
import struct
import sys
import types as python_types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import filelock
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from fusedrnn.cpu.tiles import TILE

# Annotations for a kernel's pointer arguments. The caller passes a tensor, or None for a null
# pointer; the kernel indexes it flat, with no bounds check.
Floats: TypeAlias = Any
Longs: TypeAlias = Any
Bytes: TypeAlias = Any
_ARGUMENT_TYPES = {
    "Floats": (types.CPointer(types.float32), "P", torch.float32),
    "Longs": (types.CPointer(types.int64), "P", torch.int64),
    "Bytes": (types.CPointer(types.uint8), "P", torch.uint8),
    "int": (types.int64, "q", None),
    "float": (types.float64, "d", None),
}

# With NumPy's error model a division has no check for zero, which would stop it vectorising.
# Kernels allocate nothing, so they need no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
device_function = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


class Team(NamedTuple):
    """A kernel's first argument: which of the threads this one is."""

    member: int
    size: int
    barrier: int  # the address of the runtime's barrier


@intrinsic
def _call(_: Any, address: Any) -> Any:
    """Call a C function by address. Passing it as a number keeps the caller cacheable."""
    pointer = ir.FunctionType(ir.IntType(32), []).as_pointer()
    return types.int32(types.int64), lambda c, b, s, args: b.call(b.inttoptr(args[0], pointer), [])


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer, `offset` elements further on."""
    return pointer(pointer, types.int64), lambda c, b, s, args: b.gep(args[0], [args[1]])


@intrinsic
def given(_: Any, pointer: Any) -> Any:
    """Whether the caller passed a tensor, rather than None."""
    return types.boolean(pointer), lambda c, b, s, args: b.icmp_unsigned("!=", args[0], args[0].type(None))


@device_function
def wait(team: Team) -> None:
    """A barrier. Every member must reach it, so a kernel never returns early or raises."""
    if team.size > 1:
        _call(team.barrier)


@device_function
def share(team: Team, count: int) -> tuple[int, int]:
    """The start and stop of this member's part of `count` items."""
    return count * team.member // team.size, count * (team.member + 1) // team.size


def _entry(calls: Any) -> None:
    """What each thread runs. `_compile` copies it for every kernel, with that kernel as `_body`."""
    get_member, get_size, barrier, count = calls[0][0]
    member, size = (numba.int64(_call(get_member)), numba.int64(_call(get_size))) if barrier else (0, 1)
    teams = count if size % count == 0 else 1
    index, member = divmod(member, size // teams)
    for call in range(index, count, teams):
        _body(Team(member, size // teams, barrier), *calls[call][1])  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _openmp() -> tuple[Any, tuple[int, ...]] | None:
    """`GOMP_parallel` of the runtime that torch has loaded, and the addresses that a team needs."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    runtime = ctypes.CDLL(torch._C.__file__)
    helpers = (runtime.omp_get_thread_num, runtime.omp_get_num_threads, runtime.GOMP_barrier)
    runtime.GOMP_parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    return runtime.GOMP_parallel, tuple(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in helpers)


@functools.cache
def _version() -> str:
    """Numba's cache notices a change in one file only, and kernels call into several."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + repr(TILE).encode()).hexdigest()[:12]


def _compile(body: Callable[..., None], arguments: Any) -> Any:
    entry = python_types.FunctionType(_entry.__code__, globals() | {"_body": device_function(body)})
    entry.__qualname__ = f"{body.__module__.rpartition('.')[2]}_{body.__name__}_{_version()}"
    signature = types.void(types.CPointer(types.Tuple([types.UniTuple(types.int64, 4), arguments])))
    try:
        folder = FunctionCache(entry).cache_path
        # Numba writes its cache unlocked, and the workers of a job all start cold at once.
        with filelock.FileLock(os.path.join(folder, f"{entry.__qualname__}.lock")):
            return numba.cfunc(signature, cache=True, **_OPTIONS)(entry)
    except (RuntimeError, OSError):  # no folder can be written
        return numba.cfunc(signature, **_OPTIONS)(entry)


class Kernel:
    """Decorates `def kernel(team, ...)`, which every thread of a team then runs.

    Each further argument is annotated `Floats`, `Longs`, `Bytes`, `int`, `float`, or a NamedTuple
    of those, in a module that has `from __future__ import annotations`. Call the result with those
    arguments and `threads`, the most that the work can use. It compiles on the first call.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._codes, self._dtypes = "4q", list[torch.dtype | None]()
        names = list(inspect.get_annotations(body).values())[1:-1]
        self._arguments = types.Tuple([self._declare(name) for name in names])

    def _declare(self, name: str) -> Any:
        if name in _ARGUMENT_TYPES:
            numba_type, code, dtype = _ARGUMENT_TYPES[name]
            self._codes += code
            self._dtypes.append(dtype)
            return numba_type
        group = self._body.__globals__[name]
        fields = [getattr(field, "__forward_arg__", field) for field in group.__annotations__.values()]
        return types.BaseTuple.from_types([self._declare(field) for field in fields], group)

    @functools.cached_property
    def compiled(self) -> Any:
        return _compile(self._body, self._arguments)

    def __call__(self, *args: Any, threads: int) -> None:
        self.side_by_side([args], threads=threads)

    def side_by_side(self, calls: list[tuple[Any, ...]], threads: int) -> None:
        """Independent calls, each on its part of the threads if those divide evenly, or else in turn.

        The parts share one barrier, so every call must wait equally often.
        """
        threads = min(threads, torch.get_num_threads())
        parallel, helpers = (threads > 1 and _openmp()) or (None, (0, 0, 0))
        packed = b"".join([struct.pack(self._codes, *helpers, len(calls), *self._values(x)) for x in calls])
        if parallel:
            parallel(self.compiled.address, packed, threads, 0)
        else:
            _SOLO(self.compiled.address)(packed)

    def _values(self, args: tuple[Any, ...]) -> list[Any]:
        values = [value for arg in args for value in (arg if isinstance(arg, tuple) else (arg,))]
        for index, (value, dtype) in enumerate(zip(values, self._dtypes, strict=True)):
            if dtype is None:
                continue
            if value is not None and (value.dtype != dtype or not value.is_cpu):
                raise TypeError(f"{self._body.__name__} needs {dtype} on the CPU, got {value.type()}")
            values[index] = 0 if value is None else value.data_ptr()
        return values


_SOLO = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
