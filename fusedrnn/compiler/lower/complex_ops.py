"""The ATen ops that compile for complex64, each as real work on the two parts of its values.

So neither the differentiation nor a back end meets a complex number. The gradients of the two parts are
the two parts of what PyTorch calls the gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.capture.signatures import PRODUCTS, mapped, tensors_in
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.lower.elements import DETACHED
from fusedrnn.compiler.lower.elementwise import FILLS
from fusedrnn.compiler.lower.rules import COPIES, RULES, Rules

Pair = Sequence[Tensor]  # the labels of a value's real part and of its imaginary part

_RANGE = 1e30  # a number that is scaled by a factor from 1 / _RANGE to _RANGE has a square that float32 holds


class ComplexRules:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.elements, self.map = rules, rules.elements, rules.map

    def lower(self, op: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        """The labels of the result of an op that takes or gives a complex value."""
        name = op.overloadpacket.__name__.removesuffix("_")
        if output.dtype not in (torch.complex64, torch.float32) or tensors_in(kwargs):
            raise Unsupported(f"has complex work that gives {output.dtype}, or that writes to `out`")
        if name in FILLS:
            result = self.pair(FILLS[name](*args))
        elif name in COPIES or name in ("sum", "mean"):  # these treat the two parts alike
            rule = op if name in COPIES else partial(RULES[name], self.rules)
            result = [rule(*self.part(args, k), **kwargs).reshape(output.shape) for k in range(2)]
        elif name == "pow" and type(args[1]) in (int, float) and args[1] in (1, 2, 3, 4):
            result = reduce(self.mul, [self.pair(args[0])] * int(args[1]))
        elif name in _OPS and kwargs.keys().isdisjoint(["alpha", "beta"] if name in _AFFINE else []):
            factors = [self.pair(kwargs[key]) for key in ("alpha", "value") if key in kwargs]
            pairs = [*map(self.pair, args)]
            result = _OPS[name](self, *(pairs if name in PRODUCTS else self.with_rows(pairs)), *factors)
        else:
            raise Unsupported(f"uses aten.{name} on complex numbers, in a way that does not compile")
        return torch.stack([x.expand(output.shape) for x in result], -1) if output.is_complex() else result[0]

    def pair(self, value: Any) -> Pair:
        """That of a number, or of a tensor which an op is about to read."""
        if not isinstance(value, Tensor):
            return self.elements.constant(value.real), self.elements.constant(value.imag)
        labels = self.elements.labels(value)
        return labels.unbind(-1) if value.is_complex() else (labels, self.pair(0)[0].expand(labels.shape))

    def with_rows(self, pairs: list[Pair]) -> list[Pair]:
        """Give each part the result's rows, which work on zeros or on a [B, H] parameter would lack."""
        parts = torch.broadcast_tensors(*(part for pair in pairs for part in pair))
        layout = self.elements.layout(*parts)
        parts = [self.elements.label(self.elements.row(x, layout), layout, x.shape) for x in parts]
        return [*zip(parts[::2], parts[1::2], strict=True)]

    def part(self, args: Any, index: int) -> Any:
        return mapped(args, lambda x: self.pair(x)[index] if isinstance(x, Tensor) else x)

    def each(self, name: str, *pairs: Pair) -> Pair:
        """An element-wise op on the real parts, and on the imaginary ones."""
        return [self.map(name, *parts) for parts in zip(*pairs, strict=True)]

    def conj(self, z: Pair) -> Pair:
        return z[0], self.map("neg", z[1])

    def add(self, x: Pair, y: Pair, alpha: Pair | None = None, name: str = "add") -> Pair:
        return self.each(name, x, y if alpha is None else self.mul(alpha, y))

    def mul(self, x: Pair, y: Pair, as_matrices: bool = False) -> Pair:
        (a, b), (c, d), times = x, y, self.rules.matmul if as_matrices else partial(self.map, "mul")
        return self.map("sub", times(a, c), times(b, d)), self.map("add", times(a, d), times(b, c))

    def scaled(self, z: Pair) -> tuple[Tensor, Pair, Tensor]:
        """A scale of about z's size, which has no gradient; z / scale; and |z / scale| squared."""
        scale = self.map("clamp", self.map("maximum", *self.each("abs", z)), 1 / _RANGE, _RANGE) | DETACHED
        unit = self.each("div", z, (scale, scale))
        return scale, unit, self.map("add", *self.each("mul", unit, unit))

    def div(self, x: Pair, y: Pair) -> Pair:
        scale, unit, square = self.scaled(y)
        inverse = self.each("div", self.conj(unit), (square, square))
        return self.each("div", self.mul(x, inverse), (scale, scale))

    def abs(self, z: Pair) -> Pair:
        scale, _, square = self.scaled(z)
        return [self.map("mul", scale, self.rules.root(square))]

    def rotated(self, size: Tensor, angle: Tensor) -> Pair:
        return self.each("mul", (self.map("cos", angle), self.map("sin", angle)), (size, size))

    def polar(self, size: Pair, angle: Pair) -> Pair:
        """As in PyTorch, the size gets the gradient of its absolute value."""
        magnitude = self.map("abs", size[0])
        zero = self.map("sub", magnitude, magnitude | DETACHED)
        return self.rotated(self.map("add", size[0] | DETACHED, zero), angle[0])


_AFFINE = ("addmm", "baddbmm", "addmv")
# Each takes a `Pair` for every argument of the op.
_OPS: dict[str, Callable[..., Pair]] = {
    "_to_copy": lambda self, x: x,
    "copy": lambda self, target, x, *_: x,
    "complex": lambda self, real, imag: (real[0], imag[0]),
    **dict.fromkeys(["_conj_physical", "conj_physical"], ComplexRules.conj),
    "neg": lambda self, x: self.each("neg", x),
    "add": ComplexRules.add,
    "sub": partial(ComplexRules.add, name="sub"),
    "rsub": lambda self, x, y, alpha=None: self.add(y, x, alpha, "sub"),
    "mul": ComplexRules.mul,
    "div": ComplexRules.div,
    "reciprocal": lambda self, x: self.div(self.pair(1), x),
    "addcmul": lambda self, x, y, z, value=None: self.add(x, self.mul(y, z), value),
    "abs": ComplexRules.abs,
    "exp": lambda self, x: self.rotated(self.map("exp", x[0]), x[1]),
    "polar": ComplexRules.polar,
    "where": lambda self, mask, x, y: self.each("where", (mask[0], mask[0]), x, y),
    "masked_fill": lambda self, x, mask, value: self.each("where", (mask[0], mask[0]), value, x),
    **dict.fromkeys(["mm", "bmm", "mv"], partial(ComplexRules.mul, as_matrices=True)),
    **dict.fromkeys(_AFFINE, lambda self, bias, x, y: self.add(self.mul(x, y, as_matrices=True), bias)),
}
