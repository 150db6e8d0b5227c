"""How kernels call the microkernels. They call them by name, so that no kernel compiles them again."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedrnn.cpu.runtime import code_cache, microkernels
from fusedrnn.cpu.runtime.machine_code import Library, object_file
from fusedrnn.cpu.runtime.microkernels import DOTS_NAME, DOTS_TYPE, TILE_TYPE, tile_name
from fusedrnn.cpu.runtime.microkernels import PANEL as PANEL
from fusedrnn.cpu.runtime.microkernels import ROWS as ROWS
from fusedrnn.cpu.runtime.microkernels import STRIP as STRIP
from fusedrnn.cpu.runtime.microkernels import VECTORS as VECTORS

DEPTH = 256  # rows of a panel that fit the first-level cache

_SIZE, _FLOATS = types.int64, types.CPointer(types.float32)
_libraries: list[Library] = []  # two threads may each load one, and a kernel may link to either


@functools.cache
def load_microkernels() -> None:
    """Call this before a kernel is compiled or loaded."""
    code = code_cache.cached("microkernels", lambda: object_file(str(microkernels.module()), optimize=True))
    _libraries.append(library := Library(code))
    tiles = (tile_name(strip, paired) for strip in (False, True) for paired in (False, True))
    for name in (*tiles, DOTS_NAME):
        llvm.add_symbol(name, library.address(name))


def _tile(strip: bool) -> Any:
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
            names = tile_name(strip, True), tile_name(strip, False)
            functions = (cgutils.get_or_insert_function(b.module, TILE_TYPE, name) for name in names)
            b.call(b.select(args[0], *functions), args[1:])

        operands = _SIZE, _SIZE, _FLOATS, _SIZE, _FLOATS, _SIZE
        return types.void(types.boolean, *operands, _FLOATS, _SIZE, _SIZE, _FLOATS, _SIZE), emit

    return tile


# `multiply_tile` sets out[:rows, :columns] = left[:rows, :depth] @ panel[:depth], plus what was there if
# `add`, for up to ROWS rows and the first PANEL of the columns. Meanwhile it prefetches
# `upcoming[k * prefetch_stride]` for k < depth, so that a later tile need not wait for memory.
# If `paired`, both operands hold pairs of bfloat16, and `depth` counts those.
multiply_tile = _tile(strip=False)
# `multiply_strip` is the same with `left` inside a strip of [depth, STRIP]. It ignores `left_stride`.
multiply_strip = _tile(strip=True)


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
        b.call(cgutils.get_or_insert_function(b.module, DOTS_TYPE, DOTS_NAME), args)

    return types.void(_SIZE, _SIZE, _FLOATS, _SIZE, _FLOATS, _SIZE, _SIZE, _FLOATS, _SIZE), emit
