"""How kernels call the microkernels. They call them by address, so that no kernel compiles them again."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedrnn.cpu.runtime import code_cache, microkernels
from fusedrnn.cpu.runtime.machine_code import Library, object_file, optimized
from fusedrnn.cpu.runtime.microkernels import DOTS_TYPE, TILE_TYPE
from fusedrnn.cpu.runtime.microkernels import PANEL as PANEL
from fusedrnn.cpu.runtime.microkernels import ROWS as ROWS
from fusedrnn.cpu.runtime.microkernels import STRIP as STRIP
from fusedrnn.cpu.runtime.microkernels import VECTORS as VECTORS
from fusedrnn.cpu.runtime.tiles import TILE
from fusedrnn.cpu.runtime.vectors import I64

DEPTH = 256  # rows of a panel that fit the first-level cache

# Kernels read the microkernels' addresses from this table, since those for bfloat16 are loaded on demand.
_ENTRIES = [("tile", False), ("tile", True), ("strip", False), ("strip", True), ("dots", False)]
_TABLE_SYMBOL, _table = "fusedrnn_microkernels", (ctypes.c_void_p * len(_ENTRIES))()
llvm.add_symbol(_TABLE_SYMBOL, ctypes.addressof(_table))
_libraries: list[Library] = []  # two threads may each load one, and a running kernel may be inside either


@functools.cache
def load_microkernels(paired: bool) -> None:
    name = "microkernels_bfloat16" if paired else "microkernels"
    library = Library(code_cache.cached(name, lambda: object_file(optimized(microkernels.module(paired)))))
    _libraries.append(library)
    for index, (function, for_pairs) in enumerate(_ENTRIES):
        if for_pairs == paired:
            _table[index] = library.address(function)


def multiplies_bfloat16() -> bool:
    """Whether the processor can. A launcher may pass `paired` to a kernel only if this has said so."""
    if TILE.bfloat16:
        load_microkernels(paired=True)
    return TILE.bfloat16


def _microkernel(name: str, kind: ir.FunctionType) -> Any:
    """A function for kernels to call. If it has a twin for bfloat16, a first argument chooses that."""
    parameters = [types.boolean] if (name, True) in _ENTRIES else []
    parameters += [types.int64 if each == I64 else types.CPointer(types.float32) for each in kind.args]

    @intrinsic
    def call(_: Any, *given: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            casts = zip(cgutils.unpack_tuple(b, args[0]), given, parameters, strict=True)
            values, index = [context.cast(b, *each) for each in casts], I64(_ENTRIES.index((name, False)))
            if (name, True) in _ENTRIES:
                index = b.add(index, b.zext(values.pop(0), I64))
            table = b.module.globals.get(_TABLE_SYMBOL) or ir.GlobalVariable(b.module, I64, _TABLE_SYMBOL)
            b.call(b.inttoptr(b.load(b.gep(table, [index])), kind.as_pointer()), values)

        return types.void(types.StarArgTuple.from_types(given)), emit

    return call


# (paired, rows, columns, left, left_stride, panel, depth, out, out_stride, add, upcoming, prefetch_stride)
# `multiply_tile` sets out[:rows, :columns] = left[:rows, :depth] @ panel[:depth], plus what was there if
# `add`, for up to ROWS rows and the first PANEL of the columns. Meanwhile it prefetches
# `upcoming[k * prefetch_stride]` for k < depth, so that a later tile need not wait for memory.
# If `paired`, both operands hold pairs of bfloat16, and `depth` counts those.
multiply_tile = _microkernel("tile", TILE_TYPE)
# `multiply_strip` is the same with `left` inside a strip of [depth, STRIP]. It ignores `left_stride`.
multiply_strip = _microkernel("strip", TILE_TYPE)

# (rows, columns, left, left_stride, weights, weight_stride, depth, out, out_stride)
# out[:rows, :columns] = left[:rows, :depth] @ weights[:columns, :depth].T, with nothing packed.
dot_products = _microkernel("dots", DOTS_TYPE)
