"""The group of threads that runs a kernel: its barrier, and two ways to divide work among the threads.

The threads are PyTorch's own OpenMP threads. Numba's `parallel=True` would not do: it resets PyTorch's
thread count, fixes the start method of multiprocessing, and does not survive a fork.
"""

import ctypes
import functools
import platform
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedrnn import torch_compat
from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.machine_code import Library, object_file, optimized
from fusedrnn.cpu.runtime.pointers import Longs, at


class ThreadGroup(NamedTuple):
    """A kernel's first argument: the threads that work on one call, as one of them sees them."""

    rank: int  # this thread's number, from 0 to size - 1
    size: int
    counters: Longs  # [COUNTERS]  shared by the group, and zero at the start
    sched_yield: int  # the address of that C function


# Places in `ThreadGroup.counters`. The task counter lies two cache lines from the barrier's, because
# processors fetch lines in pairs.
_ARRIVED = 0  # threads that have reached the current barrier
_GENERATION = 1  # barriers that the group has passed
_NEXT_TASK = 16
COUNTERS = 32

_SPINS = 1000  # polls of a barrier before a waiting thread starts to yield its core
_CALLED_FROM_C = 2  # libomp's flag KMP_IDENT_KMPC
_UNKNOWN_SOURCE = ctypes.create_string_buffer(b";unknown;unknown;0;0;;")  # file, function, line and column


class OpenMP(NamedTuple):
    """The functions that we use from the OpenMP runtime that PyTorch has loaded."""

    # `parallel(function, argument)` has each of PyTorch's threads call the C function at that address. It
    # never asks for fewer, because libgomp would end the others, and create them again for PyTorch's next op.
    parallel: Callable[[int, bytes], None]
    addresses: tuple[int, ...]  # of omp_get_thread_num, omp_get_num_threads and sched_yield


@functools.cache
def openmp() -> OpenMP | None:
    """None where PyTorch has no OpenMP runtime that we can reach. Kernels then run on one thread."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        if sys.platform == "win32":
            runtime, sched_yield = ctypes.CDLL("libiomp5md.dll"), ctypes.CDLL("kernel32.dll").SwitchToThread
        else:
            # Linux gives PyTorch a global runtime, such as a preloaded one, before the one that it links.
            process = ctypes.CDLL(None)
            is_global = sys.platform == "linux" and hasattr(process, "GOMP_parallel")
            runtime = process if is_global else ctypes.CDLL(torch_compat.extension_path())
            sched_yield = process.sched_yield
        parallel = _gnu_parallel(runtime) if sys.platform == "linux" else _llvm_parallel(runtime)
        functions = runtime.omp_get_thread_num, runtime.omp_get_num_threads, sched_yield
    except (OSError, AttributeError):  # PyTorch was built with another runtime, such as Microsoft's
        return None
    return OpenMP(parallel, tuple(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


def _gnu_parallel(runtime: ctypes.CDLL) -> Callable[[int, bytes], None]:
    """The entry of GNU's libgomp, which the other runtimes have too on Linux."""
    parallel = runtime["GOMP_parallel"]
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
    return lambda function, argument: parallel(function, argument, torch.get_num_threads(), 0)


def _llvm_parallel(runtime: ctypes.CDLL) -> Callable[[int, bytes], None]:
    """The entry of LLVM's libomp and Intel's libiomp5. It starts a task that takes two thread ids first."""
    module, pointer = ir.Module(), ir.IntType(8).as_pointer()
    kernel = ir.FunctionType(ir.VoidType(), [pointer]).as_pointer()
    task = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, pointer, kernel, pointer]), "task")
    b = ir.IRBuilder(task.append_basic_block())
    b.call(task.args[2], task.args[3:])
    b.ret_void()
    library = Library(object_file(optimized(module)))
    start_of_task = functools.cache(lambda: library.address("task"))  # this keeps the library's code alive

    fork = runtime["__kmpc_fork_call"]
    fork.argtypes = (ctypes.c_char_p, ctypes.c_int32, ctypes.c_void_p)  # the task's arguments are variadic
    ident = struct.pack("iiiiP", 0, _CALLED_FROM_C, 0, 0, ctypes.addressof(_UNKNOWN_SOURCE))
    location = ctypes.create_string_buffer(ident)  # the runtime's `ident_t`, to which it may write

    def parallel(function: int, argument: bytes) -> None:
        torch.get_num_threads()  # on a new thread, this is when PyTorch tells OpenMP its number of threads
        fork(location, 2, start_of_task(), ctypes.c_void_p(function), argument)

    return parallel


@intrinsic
def call_address(_: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address. A ctypes call would not survive the cache."""
    pointer = ir.FunctionType(ir.IntType(32), []).as_pointer()
    return types.int32(types.int64), lambda c, b, s, args: b.call(b.inttoptr(args[0], pointer), [])


@intrinsic
def _atomic_increment(_: Any, counter: Any) -> Any:
    """Add one to the counter, and return its old value."""
    one = ir.IntType(64)(1)
    return types.int64(counter), lambda c, b, s, args: b.atomic_rmw("add", args[0], one, "acq_rel")


@intrinsic
def _poll(_: Any, counter: Any) -> Any:
    """Read a counter that another thread will change."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        if platform.machine() == "x86_64":  # `pause` leaves the core to its other hardware thread
            kind = ir.FunctionType(ir.VoidType(), [])
            b.call(cgutils.get_or_insert_function(b.module, kind, "llvm.x86.sse2.pause"), [])
        return b.load_atomic(args[0], "acquire", 8)

    return types.int64(counter), emit


@device_function
def barrier(group: ThreadGroup) -> None:
    """Wait for the whole group. Every thread must get here, so a kernel never returns early or raises.

    OpenMP's own barrier makes a system call each time, and cannot be limited to some of its threads.
    """
    counters = group.counters
    generation = counters[_GENERATION]
    if group.size == 1 or _atomic_increment(at(counters, _ARRIVED)) == group.size - 1:
        # The last thread to arrive resets the counters, and then releases the others.
        counters[_ARRIVED] = counters[_NEXT_TASK] = 0
        _atomic_increment(at(counters, _GENERATION))
    spins = 0
    while group.size > 1 and _poll(at(counters, _GENERATION)) == generation:
        spins += 1
        if spins > _SPINS:
            call_address(group.sched_yield)


@device_function
def next_task(group: ThreadGroup) -> int:
    """Dynamic scheduling: the first of 0, 1, 2... that no thread has been given since the last barrier.

    Work that is handed out this way keeps every core busy, even where some cores are slower.
    """
    return _atomic_increment(at(group.counters, _NEXT_TASK))


@device_function
def own_range(group: ThreadGroup, count: int) -> tuple[int, int]:
    """Static scheduling: the start and stop of this thread's equal slice of `count` items."""
    return count * group.rank // group.size, count * (group.rank + 1) // group.size
