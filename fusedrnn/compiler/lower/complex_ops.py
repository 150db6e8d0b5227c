"""The ATen ops that compile for complex64, each as real work on the two parts of its values.

So neither the differentiation nor a back end meets a complex number. The gradients of the two parts are
the two parts of what PyTorch calls the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler.capture.signatures import mapped, tensors_in
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.lower.elements import DETACHED
from fusedrnn.compiler.lower.elementwise import FILLS
from fusedrnn.compiler.lower.rules import COPIES, RULES, Rules

_RANGE = 1e30  # a number that is scaled by a factor from 1 / _RANGE to _RANGE has a square that float32 holds


class Pair(NamedTuple):
    """The labels of a value's two parts."""

    real: Tensor
    imag: Tensor | None = None  # None for a real value, which spares the work on its zeros


def lower_complex(rules: Rules, op: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """The labels of the result of an op that takes or gives a complex value."""
    name, work = op.overloadpacket.__name__.removesuffix("_"), _ComplexRules(rules)
    if output.dtype not in (torch.complex64, torch.float32):
        raise Unsupported(f"has complex work that gives {output.dtype}, and only complex64 compiles")
    if tensors_in(kwargs):
        raise Unsupported(f"gives aten.{name} a tensor by keyword, such as `out`")
    if name in FILLS:
        result = work.pair(FILLS[name](*args))
    elif name in COPIES:
        result = work.by_parts(functools.partial(op, **kwargs), *args)
    elif name in ("sum", "mean"):
        parts = work.filled(work.by_parts(functools.partial(RULES[name], rules, **kwargs), *args))
        result = Pair(*(part.reshape(output.shape) for part in parts))
    elif name in _OPS:
        numbers = {
            key: work.pair(value) for key, value in kwargs.items() if key in ("alpha", "beta", "value")
        }
        result = _OPS[name](work, *map(work.pair, args), **numbers)
    elif name == "pow" and type(args[1]) in (int, float) and args[1] in (1, 2, 3, 4):
        result = functools.reduce(work.mul, [work.pair(args[0])] * int(args[1]))
    else:
        raise Unsupported(f"uses aten.{name}, which is not among the ops that compile for complex numbers")
    if not output.is_complex():
        return result.real
    return torch.stack([part.expand(output.shape) for part in work.filled(result)], -1)


class _ComplexRules:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.elements, self.map = rules, rules.elements, rules.map

    def pair(self, value: Any) -> Pair:
        """That of a number, or of a tensor which an op is about to read."""
        if not isinstance(value, Tensor):
            imag = self.elements.constant(value.imag) if value.imag else None
            return Pair(self.elements.constant(value.real), imag)
        labels = self.elements.labels(value)
        return Pair(*labels.unbind(-1)) if value.is_complex() else Pair(labels)

    def filled(self, z: Pair) -> tuple[Tensor, Tensor]:
        return z.real, self.elements.constant(0).expand(z.real.shape) if z.imag is None else z.imag

    def by_parts(self, function: Callable[..., Tensor], *args: Any) -> Pair:
        """For an op that treats the two parts alike, and whose tensors are all values."""

        def part(index: int) -> Any:
            return mapped(args, lambda x: self.filled(self.pair(x))[index] if isinstance(x, Tensor) else x)

        return Pair(function(*part(0)), function(*part(1)))

    def each(self, name: str, z: Pair, *others: Tensor) -> Pair:
        return Pair(
            self.map(name, z.real, *others), None if z.imag is None else self.map(name, z.imag, *others)
        )

    def conj(self, z: Pair) -> Pair:
        return z if z.imag is None else Pair(z.real, self.map("neg", z.imag))

    def add(self, x: Pair, y: Pair, alpha: Pair | None = None, name: str = "add") -> Pair:
        y = y if alpha is None else self.mul(alpha, y)
        imag = x.imag if y.imag is None else self.map(name, self.filled(x)[1], y.imag)
        return Pair(self.map(name, x.real, y.real), imag)

    def mul(self, x: Pair, y: Pair, times: Callable[[Tensor, Tensor], Tensor] | None = None) -> Pair:
        times = times or functools.partial(self.map, "mul")
        real = times(x.real, y.real)
        terms = [
            times(a, b) for a, b in ((x.real, y.imag), (x.imag, y.real)) if a is not None and b is not None
        ]
        if x.imag is None or y.imag is None:
            return Pair(real, *terms)
        return Pair(self.map("sub", real, times(x.imag, y.imag)), self.map("add", *terms))

    def matmul(self, x: Pair, y: Pair) -> Pair:
        return self.mul(x, y, self.rules.matmul)

    def add_product(self, bias: Pair, x: Pair, y: Pair, **factors: Pair) -> Pair:
        if factors:
            raise Unsupported("scales a complex product by alpha or beta")
        return self.add(self.matmul(x, y), bias)

    def scaled(self, z: Pair) -> tuple[Tensor, Pair, Tensor]:
        """A scale of about z's size, which has no gradient; z / scale; and |z / scale| squared."""
        largest = self.map("maximum", *(self.map("abs", part | DETACHED) for part in self.filled(z)))
        scale = self.map("clamp", largest, 1 / _RANGE, _RANGE) | DETACHED
        unit = self.each("div", z, scale)
        return scale, unit, self.map("add", *(self.map("mul", part, part) for part in self.filled(unit)))

    def div(self, x: Pair, y: Pair) -> Pair:
        if y.imag is None:
            return self.each("div", x, y.real)
        scale, unit, square = self.scaled(y)
        return self.each("div", self.mul(x, self.each("div", self.conj(unit), square)), scale)

    def abs(self, z: Pair) -> Pair:
        scale, _, square = self.scaled(z)
        return Pair(self.map("mul", scale, self.rules.root(square)))

    def rotated(self, size: Tensor, angle: Tensor) -> Pair:
        return self.each("mul", Pair(self.map("cos", angle), self.map("sin", angle)), size)

    def polar(self, size: Pair, angle: Pair) -> Pair:
        """As in PyTorch, the size gets the gradient of its absolute value."""
        magnitude = self.map("abs", size.real)
        zero = self.map("sub", magnitude, magnitude | DETACHED)
        return self.rotated(self.map("add", size.real | DETACHED, zero), angle.real)

    def where(self, condition: Pair, x: Pair, y: Pair) -> Pair:
        parts = zip(self.filled(x), self.filled(y), strict=True)
        return Pair(*(self.map("where", condition.real, *each) for each in parts))


# Each takes a `Pair` for every argument of the op.
_OPS: dict[str, Callable[..., Pair]] = {
    "_to_copy": lambda self, x: x,
    "copy": lambda self, target, x, *_: x,
    "complex": lambda self, real, imag: Pair(real.real, imag.real),
    **dict.fromkeys(["_conj_physical", "conj_physical"], _ComplexRules.conj),
    "neg": lambda self, x: self.each("neg", x),
    "add": _ComplexRules.add,
    "sub": functools.partial(_ComplexRules.add, name="sub"),
    "rsub": lambda self, x, y, alpha=None: self.add(y, x, alpha, "sub"),
    "mul": _ComplexRules.mul,
    "div": _ComplexRules.div,
    "reciprocal": lambda self, x: self.div(self.pair(1), x),
    "addcmul": lambda self, x, y, z, value=None: self.add(x, self.mul(y, z), value),
    "abs": _ComplexRules.abs,
    "exp": lambda self, x: self.rotated(self.map("exp", x.real), x.imag),
    "polar": _ComplexRules.polar,
    "where": _ComplexRules.where,
    "masked_fill": lambda self, x, mask, value: self.where(mask, value, x),
    **dict.fromkeys(["mm", "bmm", "mv"], _ComplexRules.matmul),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], _ComplexRules.add_product),
}
