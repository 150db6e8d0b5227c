"""Each of `records.loops.PRIMITIVES` as Triton source, and the functions that Triton lacks.

CUDA's own library has those functions, but the interpreter cannot call it, so no test would see them run.
"""

import triton
import triton.language as tl

SOURCE = {
    "neg": "{} * -1.0",  # Triton's minus sign subtracts from zero, which never gives -0.0
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt_rn({})",
    "exp": "tl.exp({})",
    "expm1": "expm1({})",
    "log": "tl.log({})",
    "log1p": "log1p({})",
    "sigmoid": "sigmoid({})",
    "tanh": "tanh({})",
    "erf": "tl.erf({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "atan": "atan({})",
    "floor": "tl.floor({})",
    "round": "round_to_even({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "pow": "power({}, {})",
    "fmod": "fmod({}, {})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "lt": "({} < {}).to(tl.float32)",
    "le": "({} <= {}).to(tl.float32)",
    "eq": "({} == {}).to(tl.float32)",
    "ne": "({} != {}).to(tl.float32)",
    "where": "tl.where({} != 0, {}, {})",
}

_INFINITY = tl.constexpr(float("inf"))
_NO_FRACTION = tl.constexpr(2.0**23)  # every float32 from here on is a whole number


@triton.jit
def _with_sign_of(magnitude: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x.to(tl.int32, bitcast=True) < 0, magnitude * -1.0, magnitude)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded. With Triton's `/`, 6 / 3 may fall just short of 2, which `floor` would expose."""
    x, y = tl.broadcast(x, y)
    return tl.div_rn(x, y)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The maximum along an axis, which stays. Triton's own passes over a NaN."""
    nans = tl.sum((x != x).to(tl.float32), AXIS, keep_dims=True)
    return tl.where(nans > 0, float("nan"), tl.max(x, AXIS, keep_dims=True))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near zero this takes the series, because the difference would lose its digits to cancellation."""
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * tail))
    return tl.where(tl.abs(x) < 0.5, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for the digits of x that the sum lost."""
    total = 1.0 + x
    return tl.where((total == 1.0) | (x == _INFINITY), x, tl.log(total) * (x / (total - 1.0)))


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    """The series, about the nearest of the angles 0, pi / 4 and pi / 2."""
    size = tl.abs(x)
    steep, middling = size > 2.414213562, size > 0.414213562  # the tangents of 3 pi / 8 and of pi / 8
    angle = tl.where(steep, 1.5707963268, tl.where(middling, 0.7853981634, 0.0))
    rest = tl.where(steep, -1.0 / size, tl.where(middling, (size - 1.0) / (size + 1.0), size))
    square = rest * rest
    tail = 1 / 9 + square * (-1 / 11 + square * (1 / 13 + square * (-1 / 15)))
    series = rest + rest * square * (-1 / 3 + square * (1 / 5 + square * (-1 / 7 + square * tail)))
    return _with_sign_of(angle + series, x)


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """The addition does the rounding, since its result has no room for a fraction."""
    size = tl.abs(x)
    return _with_sign_of(tl.where(size < _NO_FRACTION, (size + _NO_FRACTION) - _NO_FRACTION, size), x)


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Long division, 28 bits at a time, is exact in float64. A GPU's `%` may round the quotient."""
    x, y = tl.broadcast(x, y)
    rest, unit = tl.abs(x).to(tl.float64), tl.abs(y).to(tl.float64) * 2.0**126 * 2.0**126
    for _ in tl.static_range(10):
        rest, unit = tl.where(rest < unit, rest, rest - tl.floor(rest / unit) * unit), unit * 2.0**-28
    return _with_sign_of(rest.to(tl.float32), x)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The logarithm is in float64, because the exponent multiplies its error."""
    x, y = tl.broadcast(x, y)
    size = tl.abs(x)
    result = tl.exp(y.to(tl.float64) * tl.log(size.to(tl.float64))).to(tl.float32)
    result = tl.where((y == 0) | (x == 1) | ((size == 1) & (tl.abs(y) == _INFINITY)), 1.0, result)
    whole = tl.floor(y) == y
    result = tl.where(whole & (tl.floor(y * 0.5) != y * 0.5), _with_sign_of(result, x), result)
    return tl.where((x < 0) & (size != _INFINITY) & ~whole, float("nan"), result)
