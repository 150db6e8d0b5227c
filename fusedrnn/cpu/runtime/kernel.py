"""`@Kernel`: calls a compiled function on a group of threads.

OpenMP gives its threads a single pointer. So a launch packs its arguments into a C struct, and each
thread starts in `_thread_main`, which unpacks the struct and calls the kernel.
"""

import array
import functools
import inspect
import struct
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from numba import types

from fusedrnn.cpu.runtime.compilation import CFunction, compile_c_function, subroutine
from fusedrnn.cpu.runtime.memory import LINE, floats, keep_freed_memory
from fusedrnn.cpu.runtime.pointers import at
from fusedrnn.cpu.runtime.product import load_microkernels
from fusedrnn.cpu.runtime.threads import COUNTERS, ThreadGroup, call_address, openmp


class _ArgumentType(NamedTuple):
    numba_type: Any
    struct_code: str
    dtype: torch.dtype | None = None  # of the tensor behind a pointer


_BY_ANNOTATION = {
    "Floats": _ArgumentType(types.CPointer(types.float32), "P", torch.float32),
    "Doubles": _ArgumentType(types.CPointer(types.float64), "P", torch.float64),
    "Longs": _ArgumentType(types.CPointer(types.int64), "P", torch.int64),
    "Bools": _ArgumentType(types.CPointer(types.uint8), "P", torch.bool),
    "int": _ArgumentType(types.int64, "q"),
    "float": _ArgumentType(types.float64, "d"),
}

# Each call's struct starts with this header. The first line of `_thread_main` names its six fields.
_HEADER_FORMAT = "qqqqqP"
_HEADER_TYPE = types.Tuple([*[types.int64] * 5, types.CPointer(types.int64)])
_NO_OPENMP_ADDRESSES = (0, 0, 0)

_FLOAT_BYTES = 4


def _thread_main(calls: Any) -> None:
    """What each thread runs. `calls` is an array of (header, arguments), one for each call of the batch.

    This is a template: `Kernel.compiled` copies it for every kernel, with that kernel as `_body`.
    """
    get_thread_num, get_num_threads, sched_yield, most_threads, num_calls, counters = calls[0][0]
    thread, num_threads = 0, 1
    if get_num_threads:
        thread = numba.int64(call_address(get_thread_num))
        num_threads = min(most_threads, numba.int64(call_address(get_num_threads)))
    if thread >= num_threads:
        return
    num_groups = num_calls if num_threads % num_calls == 0 else 1
    group_size = num_threads // num_groups
    group_index, rank = divmod(thread, group_size)
    for call in range(group_index, num_calls, num_groups):
        group = ThreadGroup(rank, group_size, at(counters, call * COUNTERS), sched_yield)
        _, arguments = calls[call]
        _body(group, *arguments)  # type: ignore[name-defined]  # noqa: F821


class Prepared(NamedTuple):
    """A launch whose arguments are packed. It may be run again and again, by one thread at a time."""

    run: Callable[[], None]
    kept_alive: tuple[Any, ...]  # what `run` knows only by its address


class Kernel:
    """Decorates `def kernel(group: ThreadGroup, ...) -> None`, which every thread of a group then runs.

    Each further argument is annotated `Floats`, `Doubles`, `Longs`, `Bools`, `int`, `float`, or a NamedTuple
    of those, in a module that has `from __future__ import annotations`. Call the result with those
    arguments and `threads`, the most threads that the work can use. It compiles on the first call.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._format = ""  # for `struct`: a code for each argument, with the NamedTuples flattened
        self._dtypes: dict[int, torch.dtype] = {}  # of the pointer arguments, by their place in `_format`
        _group, *annotations, _result = inspect.get_annotations(body).values()
        self._arguments_type = types.Tuple([self._declare(annotation) for annotation in annotations])
        self._struct = struct.Struct(_HEADER_FORMAT + self._format)

    def _declare(self, annotation: str) -> Any:
        """Add an argument to the struct, and return its Numba type."""
        if kind := _BY_ANNOTATION.get(annotation):
            if kind.dtype is not None:
                self._dtypes[len(self._format)] = kind.dtype
            self._format += kind.struct_code
            return kind.numba_type
        record = self._body.__globals__[annotation]
        fields = [getattr(field, "__forward_arg__", field) for field in record.__annotations__.values()]
        return types.BaseTuple.from_types([self._declare(field) for field in fields], record)

    @functools.cached_property
    def compiled(self) -> CFunction:
        load_microkernels(paired=False)
        keep_freed_memory()
        main = FunctionType(_thread_main.__code__, globals() | {"_body": subroutine(self._body)})
        name = f"{self._body.__module__.removeprefix('fusedrnn.cpu.')}.{self._body.__name__}"
        signature = types.void(types.CPointer(types.Tuple([_HEADER_TYPE, self._arguments_type])))
        return compile_c_function(main, name, signature)

    def __call__(self, *args: Any, threads: int) -> None:
        values = list[Any]()
        for arg in args:
            values += arg if isinstance(arg, tuple) else (arg,)

        # Replace each pointer argument by its address.
        scratch_offsets, scratch_size = {}, 0  # in floats; one allocation holds all the scratch buffers
        for index, dtype in self._dtypes.items():
            value = values[index]
            if value is None:
                values[index] = 0
            elif type(value) is int:
                scratch_offsets[index] = scratch_size
                scratch_size += -(-value // LINE) * LINE
            elif value.dtype != dtype or not value.is_cpu:
                raise TypeError(f"{self._body.__name__} needs {dtype} on the CPU, got {value.type()}")
            else:
                values[index] = value.data_ptr()
        if scratch_offsets:
            scratch = floats(scratch_size)
            for index, offset in scratch_offsets.items():
                values[index] = scratch.data_ptr() + _FLOAT_BYTES * offset
        self.start(values, threads)

    def start(
        self, values: list[Any], threads: int, calls: int = 1, batch_strides: dict[int, int] | None = None
    ) -> None:
        """Run on flat arguments, with addresses for pointers. Nothing is checked."""
        prepared = self.prepare(values, threads, calls, batch_strides)
        prepared.run()

    def prepare(
        self, values: list[Any], threads: int, calls: int = 1, batch_strides: dict[int, int] | None = None
    ) -> Prepared:
        """A batch of independent calls, such as two directions, whose values move by `batch_strides`.

        If the threads divide evenly, each call has its own group. Otherwise one group runs the calls in turn.
        """
        threads = min(threads, torch.get_num_threads())
        runtime = openmp() if threads > 1 else None
        counters = array.array("q", bytes(8 * COUNTERS * calls))
        addresses = runtime.addresses if runtime else _NO_OPENMP_ADDRESSES
        header = *addresses, threads, calls, counters.buffer_info()[0]
        packed = self._struct.pack(*header, *values)
        for _ in range(1, calls):
            for index, stride in (batch_strides or {}).items():
                values[index] += stride
            packed += self._struct.pack(*header, *values)
        # If two threads make the first call, the later one replaces `self.compiled`, which frees its code.
        compiled = self.compiled
        entry: Any = (runtime.parallel, compiled.address) if runtime else (compiled.call,)
        return Prepared(functools.partial(*entry, packed), (counters, compiled))
