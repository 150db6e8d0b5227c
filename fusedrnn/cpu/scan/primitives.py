"""LLVM's IR for each of `records.loops.PRIMITIVES`, on a vector register. `b` is the IR builder.

No product is fused with a sum here. A cell such as the sLSTM subtracts a value from its own maximum, and
relies on getting exactly zero. Backward also computes forward's values again, and must get the same bits.
"""

import math
from collections.abc import Callable
from typing import Any

from fusedrnn.cpu.runtime.vectors import (
    INDICES,
    LANES,
    VECTOR,
    emit_call,
    emit_exp,
    emit_expm1,
    emit_polynomial,
    emit_sigmoid,
    emit_tanh,
)
from fusedrnn.cpu.runtime.vectors import vector_constant as constant


def _if(b: Any, x: Any, relation: str, limit: float, chosen: Any, otherwise: Any) -> Any:
    return b.select(b.fcmp_ordered(relation, x, constant(limit)), chosen, otherwise)


def _log(b: Any, x: Any) -> Any:
    # With x = 2^power * m, and m within a factor sqrt(2) of 1, log m = 2 artanh((m - 1) / (m + 1)).
    bits = b.bitcast(_if(b, x, "<", 2.0**-126, b.fmul(x, constant(2.0**24)), x), INDICES)
    root_of_half, shift = INDICES([0x3F3504F3] * LANES), INDICES([23] * LANES)
    exponent = b.ashr(b.sub(bits, root_of_half), shift)
    m = b.bitcast(b.sub(bits, b.shl(exponent, shift)), VECTOR)
    power = b.fsub(b.sitofp(exponent, VECTOR), _if(b, x, "<", 2.0**-126, constant(24), constant(0)))
    z = b.fdiv(b.fsub(m, constant(1)), b.fadd(m, constant(1)))
    series = b.fmul(z, emit_polynomial(b, b.fmul(z, z), [2 / k for k in (1, 3, 5, 7, 9)]))
    finite = _if(b, x, "<", math.inf, emit_call(b, "fmuladd", power, constant(math.log(2)), series), x)
    return _if(b, x, ">", 0, finite, _if(b, x, "==", 0, constant(-math.inf), constant(math.nan)))


def _log1p(b: Any, x: Any) -> Any:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    rounded = b.fadd(x, constant(1))
    correction = b.fdiv(b.fsub(x, b.fsub(rounded, constant(1))), rounded)
    is_number = b.fcmp_ordered("ord", correction, correction)
    return b.fadd(_log(b, rounded), b.select(is_number, correction, constant(0)))


def _erf(b: Any, x: Any) -> Any:
    """Taylor's series near zero, and Abramowitz and Stegun's formula 7.1.26 elsewhere."""
    size, square = emit_call(b, "fabs", x), b.fmul(x, x)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7)]
    t = b.fdiv(constant(1), emit_polynomial(b, size, [1, 0.3275911]))
    tail = emit_polynomial(b, t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    far = emit_call(b, "copysign", b.fsub(constant(1), b.fmul(tail, emit_exp(b, b.fneg(square)))), x)
    return _if(b, size, "<", 0.6, b.fmul(x, emit_polynomial(b, square, taylor)), far)


def _extremum(relation: str) -> Callable[..., Any]:
    def emit(b: Any, x: Any, y: Any) -> Any:
        return b.select(b.or_(b.fcmp_ordered(relation, x, y), b.fcmp_unordered("uno", x, x)), x, y)

    return emit


def _comparison(relation: str) -> Callable[..., Any]:
    def emit(b: Any, x: Any, y: Any) -> Any:
        compare = b.fcmp_unordered if relation == "!=" else b.fcmp_ordered
        return b.select(compare(relation, x, y), constant(1), constant(0))

    return emit


def _intrinsic(name: str) -> Callable[..., Any]:
    return lambda b, *operands: emit_call(b, name, *operands)


EMITTERS: dict[str, Callable[..., Any]] = {
    "neg": lambda b, x: b.fneg(x),
    "add": lambda b, x, y: b.fadd(x, y),
    "sub": lambda b, x, y: b.fsub(x, y),
    "mul": lambda b, x, y: b.fmul(x, y),
    "div": lambda b, x, y: b.fdiv(x, y),
    "abs": _intrinsic("fabs"),
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "round": _intrinsic("nearbyint"),
    "exp": emit_exp,
    "expm1": lambda b, x: _if(b, x, ">", 20, emit_exp(b, x), emit_expm1(b, x)),
    "log": _log,
    "log1p": _log1p,
    "sigmoid": emit_sigmoid,
    "tanh": emit_tanh,
    "erf": _erf,
    # These five call the C library for each lane, and so are several times slower than the rest.
    "sin": _intrinsic("sin"),
    "cos": _intrinsic("cos"),
    "atan": _intrinsic("atan"),
    "pow": _intrinsic("pow"),
    "fmod": lambda b, x, y: b.frem(x, y),
    "maximum": _extremum(">"),
    "minimum": _extremum("<"),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "where": lambda b, condition, x, y: b.select(b.fcmp_unordered("!=", condition, constant(0)), x, y),
}
