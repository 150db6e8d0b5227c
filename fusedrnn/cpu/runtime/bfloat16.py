"""Pairs of bfloat16, each pair in the 32 bits of one float.

A product in bfloat16 pairs each two neighbours along its depth. Its operands then have the layout of a
float32 product of half the depth, and its sums are still float32.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.machine_code import FEATURES
from fusedrnn.cpu.runtime.pointers import Floats
from fusedrnn.cpu.runtime.vectors import (
    INDICES,
    LANES,
    VECTOR,
    binary,
    emit_call,
    emit_even_and_odd,
    load,
    store,
)

_IN_HARDWARE = LANES == 16 and "+avx512bf16" in FEATURES.split(",")
_HALF, _HIGH_HALF = INDICES([16] * LANES), INDICES([-(1 << 16)] * LANES)


def emit_add_pair_products(b: Any, x: Any, y: Any, sums: Any) -> Any:
    """`sums + x.low * y.low + x.high * y.high`. Tests on other processors spell the instruction out."""
    x, y = b.bitcast(x, INDICES), b.bitcast(y, INDICES)
    if _IN_HARDWARE:
        kind = ir.FunctionType(VECTOR, [VECTOR, INDICES, INDICES])
        instruction = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
        return b.call(instruction, [sums, x, y])
    for halves in ([b.and_(each, _HIGH_HALF) for each in (x, y)], [b.shl(each, _HALF) for each in (x, y)]):
        sums = emit_call(b, "fmuladd", *(b.bitcast(half, VECTOR) for half in halves), sums)
    return sums


def _emit_rounded(b: Any, x: Any) -> Any:
    """Bits whose high half is the nearest bfloat16, with ties to even. A NaN stays a NaN."""
    bits = b.bitcast(x, INDICES)
    odd = b.and_(b.lshr(bits, _HALF), INDICES([1] * LANES))
    rounded = b.add(bits, b.add(odd, INDICES([0x7FFF] * LANES)))
    return b.select(b.fcmp_unordered("uno", x, x), INDICES([0x7FC00000] * LANES), rounded)


def _emit_pair(b: Any, low: Any, high: Any) -> Any:
    halves = b.lshr(_emit_rounded(b, low), _HALF), b.and_(_emit_rounded(b, high), _HIGH_HALF)
    return b.bitcast(b.or_(*halves), VECTOR)


def _emit_pair_neighbours(b: Any, first: Any, second: Any) -> Any:
    return _emit_pair(b, *emit_even_and_odd(b, first, second))


pair = binary(_emit_pair)  # lane by lane, from two rows
_pair_neighbours = binary(_emit_pair_neighbours)


@device_function
def pairs_in(depth: int) -> int:
    """An odd depth is padded with a zero."""
    return (depth + 1) // 2


@device_function
def pair_row(row: Floats, depth: int, target: Floats) -> None:
    """This writes whole vectors, so `target` needs room to overhang."""
    for k in range(0, depth, 2 * LANES):
        first, second = load(row, k, depth - k), load(row, k + LANES, depth - k - LANES)
        store(target, k // 2, LANES, _pair_neighbours(first, second))
