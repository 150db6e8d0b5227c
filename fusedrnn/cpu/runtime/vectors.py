"""A vector register as a Numba type, so that kernels do not depend on the auto-vectoriser.

A `Vector` holds LANES floats and has `+ - * /`, also with a scalar on either side. Nothing here
assumes finite values.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.pointers import Floats
from fusedrnn.cpu.runtime.tiles import TILE

Vector: TypeAlias = Any
LANES = TILE.lanes
I32, I64 = ir.IntType(32), ir.IntType(64)
VECTOR, INDICES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


_vector = _VectorType()


# The functions named `emit` run at compile time. They write instructions through `b`, LLVM's IR builder.


def emit_broadcast(b: Any, scalar: Any) -> Any:
    first = b.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return b.shuffle_vector(first, first, INDICES(None))


def emit_call(b: Any, name: str, *args: Any) -> Any:
    kind = ir.FunctionType(VECTOR, [VECTOR] * len(args))
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}.v{LANES}f32"), args)


def emit_address(b: Any, pointer: Any, offset: Any) -> Any:
    return b.bitcast(b.gep(pointer, [offset]), VECTOR.as_pointer())


def emit_prefetch(b: Any, pointer: Any, level: int = 1) -> None:
    """Prefetch into this level of the cache."""
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    b.call(function, [pointer, I32(0), I32(4 - level), I32(1)])  # 0: for a read; the locality; 1: as data


def vector_constant(value: float) -> Any:
    return VECTOR([value] * LANES)


def _emit_masked(b: Any, name: str, result: Any, before: list[Any], count: Any, after: list[Any]) -> Any:
    """LLVM's masked load or store of the first `count` lanes. `before` and `after` are its other operands."""
    count = b.trunc(b.select(b.icmp_signed("<", count, I64(0)), I64(0), count), I32)
    mask = b.icmp_signed("<", INDICES(list(range(LANES))), emit_broadcast(b, count))
    args = [*before, I32(4), mask, *after]
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.masked.{name}.v{LANES}f32.p0"), args)


def _is_whole(count: Any) -> bool:
    return isinstance(count, ir.Constant) and count.constant >= LANES


def emit_load(b: Any, address: Any, count: Any) -> Any:
    if _is_whole(count):
        return b.load(address, align=4)
    result = cgutils.alloca_once(b, VECTOR)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(address, align=4), result)
        with part:
            b.store(_emit_masked(b, "load", VECTOR, [address], count, [vector_constant(0)]), result)
    return b.load(result)


def emit_store(b: Any, address: Any, count: Any, value: Any) -> None:
    if _is_whole(count):
        b.store(value, address, align=4)
        return
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(value, address, align=4)
        with part:
            _emit_masked(b, "store", ir.VoidType(), [value, address], count, [])


def emit_polynomial(b: Any, x: Any, coefficients: Sequence[float]) -> Any:
    """The coefficients start with the constant term."""
    terms = [vector_constant(coefficient) for coefficient in reversed(coefficients)]
    return functools.reduce(lambda value, term: emit_call(b, "fmuladd", value, x, term), terms)


# A minimax fit of (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2. It gives exp(r) - 1 to a relative 1.4e-8.
_EXP_TAIL = 0.499999982, 0.166665436, 0.0416671999, 0.00836652068, 0.00138825216


def _emit_reduced(b: Any, x: Any) -> tuple[Any, Any]:
    """(s, r) with exp(x) = s * exp(r): s a power of two, and |r| at most log(2) / 2."""
    for relation, limit in (("<", -88), (">", 89)):  # beyond these, s is zero or infinite
        x = b.select(b.fcmp_ordered(relation, x, vector_constant(limit)), vector_constant(limit), x)
    # Adding 1.5 * 2^23 rounds to an integer, which then sits in the low bits, with the exponent's bias.
    rounder = vector_constant(1.5 * 2**23 + 127)
    shifted = emit_call(b, "fmuladd", x, vector_constant(1 / math.log(2)), rounder)
    power = b.fsub(shifted, rounder)
    # rest = x - power * log 2, with log 2 in two parts. The first has few bits, so its product is exact.
    high = 355 / 512
    rest = emit_call(b, "fmuladd", power, vector_constant(-high), x)
    rest = emit_call(b, "fmuladd", power, vector_constant(high - math.log(2)), rest)
    return b.bitcast(b.shl(b.bitcast(shifted, INDICES), INDICES([23] * LANES)), VECTOR), rest


def emit_exp(b: Any, x: Any) -> Any:
    scale, rest = _emit_reduced(b, x)
    return b.fmul(scale, emit_polynomial(b, rest, [1, 1, *_EXP_TAIL]))


def emit_expm1(b: Any, x: Any) -> Any:
    """Only for an x whose exponential is finite."""
    scale, rest = _emit_reduced(b, x)
    part = emit_call(b, "fmuladd", emit_polynomial(b, rest, _EXP_TAIL), b.fmul(rest, rest), rest)
    return emit_call(b, "fmuladd", scale, part, b.fsub(scale, vector_constant(1)))


def emit_sigmoid(b: Any, x: Any) -> Any:
    return b.fdiv(vector_constant(1), b.fadd(vector_constant(1), emit_exp(b, b.fneg(x))))


def emit_tanh(b: Any, x: Any) -> Any:
    expm1 = emit_expm1(b, b.fmul(emit_call(b, "fabs", x), vector_constant(-2)))
    return emit_call(b, "copysign", b.fdiv(expm1, b.fadd(expm1, vector_constant(2))), x)


def emit_even_and_odd(b: Any, first: Any, second: Any) -> list[Any]:
    """The even lanes of two vectors that lie end to end, and their odd lanes."""
    return [b.shuffle_vector(first, second, INDICES([*range(k, 2 * LANES, 2)])) for k in (0, 1)]


def _emit_exchange(b: Any, upper: Any, lower: Any, size: int) -> list[Any]:
    """Two rows, with the off-diagonal blocks of this size swapped, as in one round of a transposition."""
    from_upper = [i - size + LANES if i & size else i for i in range(LANES)]
    return [b.shuffle_vector(upper, lower, INDICES([i + shift for i in from_upper])) for shift in (0, size)]


def emit_folded(b: Any, rows: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
    """A vector whose lane k combines all the lanes of row k, in a fixed order. There is one row, or LANES."""
    size = LANES
    while size := size // 2:
        pairs = zip(rows, rows[size:] or rows, strict=False)
        rows = [combine(*_emit_exchange(b, *pair, size)) for pair in pairs]
    return rows[0]


def _emit_across_lanes(b: Any, value: Any, combine: Callable[..., Any]) -> Any:
    """Combine all the lanes into a scalar."""
    return b.extract_element(emit_folded(b, [value], functools.partial(combine, b)), I32(0))


def emit_sum_lanes(b: Any, value: Any) -> Any:
    return _emit_across_lanes(b, value, ir.IRBuilder.fadd)


def _emit_maximum(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_clamp(b: Any, x: Any, limit: Any) -> Any:
    size = emit_call(b, "fabs", x)
    over = b.and_(b.fcmp_ordered(">", size, limit), b.fcmp_ordered("<", size, vector_constant(math.inf)))
    return b.select(over, emit_call(b, "copysign", limit, x), x)


def _emit_flush(b: Any, x: Any) -> Any:
    is_tiny = b.fcmp_ordered("<", emit_call(b, "fabs", x), vector_constant(2.0**-100))
    return b.select(is_tiny, vector_constant(0), x)


def _as_vectors(context: Any, b: Any, signature: Any, args: Any) -> list[Any]:
    return [
        arg if kind == _vector else emit_broadcast(b, context.cast(b, arg, kind, types.float32))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, b, signature, args: emit(b, *_as_vectors(context, b, signature, args))


def _unary(emit: Callable[..., Any], result: Any = _vector) -> Any:
    return intrinsic(lambda _, x: (result(x), _lowering(emit)))


def binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, x, y: (_vector(x, y), _lowering(emit)))


def _define_operator(functions: tuple[Any, ...], instruction: str) -> None:
    lowering = _lowering(lambda b, x, y: getattr(b, instruction)(x, y, flags=["contract"]))
    for function in functions:
        type_callable(function)(lambda _: lambda x, y: _vector if _vector in (x, y) else None)
        for pair in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(function, *pair)(lowering)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")

splat = _unary(lambda b, x: x)  # a scalar in every lane
sqrt = _unary(lambda b, x: emit_call(b, "sqrt", x))
exp = _unary(emit_exp)  # zero below -87.7, where it would be a denormal, and infinite above 88.3
tanh = _unary(emit_tanh)
flush_tiny = _unary(_emit_flush)  # zeroes values that are close to denormals, which are slow on many CPUs
maximum = binary(_emit_maximum)  # gives y if either is NaN
clamp = binary(_emit_clamp)  # clamp(x, limit) is within [-limit, limit], unless x is not finite
sum_lanes = _unary(emit_sum_lanes, types.float32)
max_lanes = _unary(lambda b, x: _emit_across_lanes(b, x, _emit_maximum), types.float32)  # may miss a NaN


@intrinsic
def load(_: Any, pointer: Any, offset: Any, count: Any) -> Any:
    """`pointer[offset:]`, of which only the first `count` lanes are read. The others are zero."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return emit_load(b, emit_address(b, args[0], args[1]), args[2])

    return _vector(pointer, types.int64, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes of `value`, or all of them, to `pointer[offset:]`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        emit_store(b, emit_address(b, args[0], args[1]), args[2], args[3])

    return types.void(pointer, types.int64, types.int64, _vector), emit


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Start to fetch `pointer[offset]` into the cache. Any address is safe."""
    return types.void(pointer, types.int64), lambda c, b, s, args: emit_prefetch(b, b.gep(args[0], [args[1]]))


@intrinsic
def transpose_block(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copy LANES x LANES floats, transposed."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        rows = [b.load(emit_address(b, args[0], b.mul(args[1], I64(i))), align=4) for i in range(LANES)]
        step = LANES
        while step := step // 2:
            pairs = (_emit_exchange(b, rows[i & ~step], rows[i | step], step) for i in range(LANES))
            rows = [pair[bool(i & step)] for i, pair in enumerate(pairs)]
        for i, row in enumerate(rows):
            b.store(row, emit_address(b, args[2], b.mul(args[3], I64(i))), align=4)

    return types.void(source, types.int64, target, types.int64), emit


@device_function
def fill_zeros(pointer: Floats, columns: tuple[int, int]) -> None:
    for j in range(columns[0], columns[1], LANES):
        store(pointer, j, columns[1] - j, splat(0))


def _stack(kind: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def allocate(_: Any, count: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
            # Numba's `alloca_once` would zero the array, and LLVM takes many seconds to optimise that away.
            with b.goto_entry_block():
                pointer = b.alloca(context.get_value_type(kind), size=I64(count.literal_value))
            pointer.align = 64
            return pointer

        return types.CPointer(kind)(count), emit

    return allocate


# `stack_floats(count)` is scratch that lasts until its caller returns. The count must be a constant.
stack_floats, stack_longs = _stack(types.float32), _stack(types.int64)
