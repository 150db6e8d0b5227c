"""The element-wise ops that compile: one entry for each ATen op, in terms of `records.loops.PRIMITIVES`.

An entry takes the op's own arguments, with expressions for its tensors. The entries named `*_backward` are
ATen ops too, which PyTorch's derivatives call. To add an op, add it here and to the test of this table.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from fusedrnn.compiler.expressions import Expr, apply, constant, where
from fusedrnn.records.loops import PRIMITIVES

exp, expm1, log, log1p, sqrt, sigmoid, tanh, erf, absolute, floor, maximum, minimum, eq, ne = (
    functools.partial(apply, name)
    for name in "exp expm1 log log1p sqrt sigmoid tanh erf abs floor maximum minimum eq ne".split()
)

# A least-squares fit of log(erfc(x) / t) + x^2 by a polynomial in t = 1 / (1 + x / 2), highest power first.
# From x = 0.5 to 10.4, where erfc underflows, its error is below 3e-7.
_ERFC_FIT = (
    -0.224651787,
    0.889844177,
    -1.21372009,
    0.522852001,
    -0.11957614,
    0.414796779,
    0.995757417,
    -1.26532315,
)


def _divide(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode != "floor":
        return ELEMENTWISE["trunc"](x / y) if rounding_mode else apply("div", x, y)
    rest = apply("fmod", x, y)  # the rounded quotient may be whole where the true one falls short
    return where(eq(y, 0), x / y, apply("round", (x - rest) / y) - ne(rest, 0) * ne(rest < 0, y < 0))


def _remainder(x: Any, y: Any) -> Expr:
    rest = apply("fmod", x, y)
    return where(ne(rest, 0) * ne(rest < 0, y < 0), rest + y, rest)


def _atan2(y: Expr, x: Expr) -> Expr:
    """Adding the reciprocal gives -0.0 its sign."""
    angle = apply("atan", where(eq(absolute(y), absolute(x)), ne(y, 0), absolute(y / x)))
    angle = where(x + 1 / x < 0, math.pi - angle, angle)
    return where(y + 1 / y < 0, -angle, angle)


def _power(x: Any, exponent: Any) -> Expr:
    if isinstance(exponent, Expr) or exponent not in (-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 2, 3, 4):
        return apply("pow", x, exponent)
    if exponent <= 0:
        return 1 / _power(x, -exponent) if exponent else constant(1)
    whole = math.prod([x] * int(exponent), start=constant(1))
    return whole * sqrt(x) if exponent % 1 else whole


def _clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _lerp(start: Expr, end: Expr, weight: Any) -> Expr:
    """As in PyTorch, a weight of 0 or 1 gives that end exactly."""
    return where(absolute(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _erfc(x: Expr) -> Expr:
    """This keeps its relative accuracy in the tail, where `1 - erf(x)` rounds to zero."""
    t = 1 / (1 + 0.5 * absolute(x))
    fit = functools.reduce(lambda value, term: value * t + term, map(constant, _ERFC_FIT))
    return where(x < 0.5, 1 - erf(x), t * exp(fit - x * x))


def _gelu_parts(x: Expr, approximate: str) -> tuple[Expr, Expr]:
    """The normal distribution's function and its density, or their approximations."""
    if approximate == "none":
        return 0.5 * (1 + erf(x * math.sqrt(0.5))), exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    inner = tanh(scale * (x + cubic * x * x * x))
    return 0.5 * (1 + inner), 0.5 * (1 - inner * inner) * scale * (1 + 3 * cubic * x * x)


def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    distribution, density = _gelu_parts(x, approximate)
    return grad * (distribution + x * density)


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = tanh(_softplus(x))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


def _elu_backward(
    grad: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr
) -> Expr:
    negative = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return grad * where(x <= 0, negative * input_scale, scale)


def _either(x: Expr, y: Expr) -> Expr:
    return maximum(ne(x, 0), ne(y, 0))


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(apply, name) for name in PRIMITIVES},
    # Arithmetic.
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "div": _divide,
    "pow": _power,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": _remainder,
    "atan2": _atan2,
    "xlogy": lambda x, y: where(eq(x, 0) * eq(y, y), 0, x * log(y)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "lerp": _lerp,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": lambda x, y: maximum(x, y) + log1p(exp(where(eq(x, y), 0, -absolute(x - y)))),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "erfc": _erfc,
    # Rounding, comparing and choosing.
    "round": lambda x, decimals=0: apply("round", x * 10.0**decimals) / 10.0**decimals,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: where(x < 0, -floor(-x), floor(x)),
    "sign": lambda x: (x > 0) - (x < 0),
    "sgn": lambda x: (x > 0) - (x < 0),
    "heaviside": lambda x, at_zero: where(eq(x, 0), at_zero, x > 0),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": lambda x: ne(x, x),
    "isinf": lambda x: eq(absolute(x), math.inf),
    "nan_to_num": lambda x, nan, high, low: where(
        eq(absolute(x), math.inf), where(x > 0, high, low), where(ne(x, x), nan, x)
    ),
    "logical_not": lambda x: eq(x, 0),
    "logical_and": lambda x, y: ne(x, 0) * ne(y, 0),
    "logical_or": _either,
    "logical_xor": lambda x, y: ne(ne(x, 0), ne(y, 0)),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    # Activations, each with its derivative.
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "relu": lambda x: maximum(x, 0),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardtanh_backward": lambda grad, x, low, high: where(_either(x <= low, x >= high), 0, grad),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda grad, x: where(absolute(x) < 3, grad / 6, 0),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)),
    "log_sigmoid_forward": lambda x: minimum(x, 0) - log1p(exp(-absolute(x))),
    "log_sigmoid_backward": lambda grad, x, buffer: grad * sigmoid(-x),
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": lambda x, approximate="none": x * _gelu_parts(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "mish": lambda x: x * tanh(_softplus(x)),
    "mish_backward": _mish_backward,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "elu_backward": _elu_backward,
}

# On tensors of bool, these ops mean those.
ON_BOOLS = {
    "add": "logical_or",
    "bitwise_not": "logical_not",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
}

# The ops that fill a tensor with one number, and how to find that number among their arguments.
FILLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys("zero zeros zeros_like new_zeros empty empty_like new_empty".split(), lambda *_: 0),
    "_efficientzerotensor": lambda *_: 0,
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_: 1),
    **dict.fromkeys(["fill", "full", "full_like", "new_full", "scalar_tensor"], lambda *args: args[-1]),
}
