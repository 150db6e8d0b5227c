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

_SIZE, _FLOATS = types.int64, types.CPointer(types.float32)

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


def _emit_microkernel(b: Any, name: str, kind: Any, paired: Any = cgutils.false_bit) -> Any:
    table = b.module.globals.get(_TABLE_SYMBOL) or ir.GlobalVariable(b.module, I64, _TABLE_SYMBOL)
    index = b.add(I64(_ENTRIES.index((name, False))), b.zext(paired, I64))
    return b.inttoptr(b.load(b.gep(table, [index])), kind.as_pointer())


def _tile(name: str) -> Any:
    @intrinsic
    def tile(
        _: Any,
        paired: Any,
        rows: Any,
        columns: Any,
        left: Any,
        left_stride: Any,
        panel: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        add: Any,
        upcoming: Any,
        prefetch_stride: Any,
    ) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            b.call(_emit_microkernel(b, name, TILE_TYPE, paired=args[0]), args[1:])

        operands = _SIZE, _SIZE, _FLOATS, _SIZE, _FLOATS, _SIZE
        return types.void(types.boolean, *operands, _FLOATS, _SIZE, _SIZE, _FLOATS, _SIZE), emit

    return tile


# `multiply_tile` sets out[:rows, :columns] = left[:rows, :depth] @ panel[:depth], plus what was there if
# `add`, for up to ROWS rows and the first PANEL of the columns. Meanwhile it prefetches
# `upcoming[k * prefetch_stride]` for k < depth, so that a later tile need not wait for memory.
# If `paired`, both operands hold pairs of bfloat16, and `depth` counts those.
multiply_tile = _tile("tile")
# `multiply_strip` is the same with `left` inside a strip of [depth, STRIP]. It ignores `left_stride`.
multiply_strip = _tile("strip")


@intrinsic
def dot_products(
    _: Any,
    rows: Any,
    columns: Any,
    left: Any,
    left_stride: Any,
    weights: Any,
    weight_stride: Any,
    depth: Any,
    out: Any,
    out_stride: Any,
) -> Any:
    """out[:rows, :columns] = left[:rows, :depth] @ weights[:columns, :depth].T, with nothing packed."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        b.call(_emit_microkernel(b, "dots", DOTS_TYPE), args)

    return types.void(_SIZE, _SIZE, _FLOATS, _SIZE, _FLOATS, _SIZE, _SIZE, _FLOATS, _SIZE), emit
