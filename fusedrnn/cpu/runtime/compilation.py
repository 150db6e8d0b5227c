"""Compiles kernels with Numba."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from numba.core.registry import cpu_target

from fusedrnn.cpu.runtime import code_cache
from fusedrnn.cpu.runtime.machine_code import Library, object_file

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT has turned it off")

# With NumPy's error model a division has no check for zero, which would stop it vectorising.
# Kernels allocate nothing, so they do without Numba's reference counting (NRT).
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_ENTRY = "fusedrnn_kernel"

# Decorates a function that only kernels call, and that Python cannot.
device_function = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


class CFunction(NamedTuple):
    """A compiled `void f(void *)`."""

    address: int
    call: Callable[[bytes], None]
    library: Library


def compile_c_function(function: Callable[..., None], name: str, signature: Any) -> CFunction:
    """Numba's own cache is not used: it misses changes in other files, and unpickles whatever it finds."""

    def compile() -> bytes:
        compiled = numba.cfunc(signature, **_OPTIONS)(function)
        return object_file(compiled.inspect_llvm().replace(compiled.native_name, _ENTRY), optimize=False)

    cpu_target.target_context  # noqa: B018  # creating it tells LLVM where Numba's helper functions are
    library = Library(code_cache.cached(name, compile))
    address = library.address(_ENTRY)
    return CFunction(address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address), library)
