"""Compiles kernels with Numba."""

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from fusedrnn.cpu.runtime import code_cache
from fusedrnn.cpu.runtime.machine_code import Library, drop_unused_functions, object_file

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT has turned it off")

# With NumPy's error model a division has no check for zero, which would stop it vectorising.
# Kernels allocate nothing, so they do without Numba's reference counting (NRT).
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_ENTRY = "fusedrnn_kernel"

# Decorates a function that only kernels call, and that Python cannot.
device_function = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)

_subroutines: dict[str, Any] = {}  # the `numba.cfunc` of each, by its symbol


def subroutine(function: Callable[..., None]) -> Any:
    """Decorates a large device function that returns nothing.

    Numba optimises a device function again inside each of its callers, and inside theirs. This one is called
    by name, and joins its callers only in the kernel's object file.
    """

    @functools.cache
    def symbol_for(argument_types: tuple[Any, ...]) -> str:
        compiled = numba.cfunc(numba.void(*argument_types), **_OPTIONS)(function)
        _subroutines[compiled.native_name] = compiled
        llvm.add_symbol(compiled.native_name, compiled.address)
        return str(compiled.native_name)

    @intrinsic
    def call(_: Any, *argument_types: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            values = cgutils.unpack_tuple(b, args[0])
            kind = ir.FunctionType(context.get_value_type(numba.void), [value.type for value in values])
            b.call(cgutils.get_or_insert_function(b.module, kind, symbol_for(argument_types)), values)

        return numba.void(numba.types.StarArgTuple.from_types(argument_types)), emit

    return call


def _with_subroutines(compiled: Any) -> Any:
    """One module of LLVM's, with the function and all that it calls."""
    module = llvm.parse_assembly(compiled.inspect_llvm())
    while missing := [f.name for f in module.functions if f.is_declaration and f.name in _subroutines]:
        module.link_in(llvm.parse_assembly(_subroutines[missing[0]].inspect_llvm()))
    module.get_function(compiled.native_name).name = _ENTRY
    drop_unused_functions(module, _ENTRY)  # Numba keeps a function beside the wrapper that has inlined it
    return module


class CFunction(NamedTuple):
    """A compiled `void f(void *)`."""

    address: int
    call: Callable[[bytes], None]
    library: Library


def compile_c_function(function: Callable[..., None], name: str, signature: Any) -> CFunction:
    """Numba's own cache is not used: it misses changes in other files, and unpickles whatever it finds."""

    def compile() -> bytes:
        # Numba's many small objects set off collections, each of which walks all that PyTorch has imported.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return object_file(_with_subroutines(numba.cfunc(signature, **_OPTIONS)(function)))
        finally:
            if collecting:
                gc.enable()

    cpu_target.target_context  # noqa: B018  # creating it tells LLVM where Numba's helper functions are
    library = Library(code_cache.cached(name, compile))
    address = library.address(_ENTRY)
    return CFunction(address, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address), library)
