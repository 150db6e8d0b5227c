"""Random cells whose values have several axes. Their options and padding are a `RandomCell`'s."""

import math
import random

import torch

from tests.scan.random_cells import RandomCell

SIZES = (1, 2, 2, 3, 4, 6, 9, 17)
UNARY = ["{a}.tanh()", "F.relu({a})", "F.softplus({a})", "-{a} / 2", "{a}.detach()", "Squash.apply({a})"]
BINARY = [
    "{a} + {b}",
    "{a} * {b}",
    "{a} * {b}.sigmoid()",
    "torch.maximum({a}, {b})",
    "{a}.tanh().exp() * {b}",
]
# `masked` has -inf in some places, but never all along an axis. Ties come from `relu` and coarse numbers.
REDUCTIONS = [
    "{a}.sum({axis}, True)",
    "{a}.mean({axis}, True)",
    "{a}.amax({axis}, True)",
    "{a}.amin({axis}, True)",
    "{masked}.max({axis}, True).values",
    "{a}.min({axis}, True).values",
    "{a}.argmax({axis}, True) * {a}.mean({axis}, True) / 8",
    "{masked}.logsumexp({axis}, True)",
    "{a}.norm(2, {axis}, True)",
    "{a}.norm(torch.inf, {axis}, True)",
]
ALONG = [
    "{masked}.softmax({axis})",
    "{a}.log_softmax({axis})",
    "{a} - {a}.mean({axis}, True)",
    "{a}.roll(1, {axis})",
]


class RandomMatrixCell(RandomCell):
    """Every value is [B, a, b, c], where an axis may have a size of 1."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        pick = self.random.choice
        self.coarse = self.random.random() < 0.4
        self.T, self.B, self.sizes = pick([1, 2, 5, 18]), pick([1, 2, 3]), [pick(SIZES) for _ in range(3)]
        self.sizes[0] = pick([1, 2, 3])
        if self.random.random() < 0.3:
            self.T = self.B = pick([2, 3])
            self.sizes = [self.B] * 3
        self.lines, self.closed_over = [], {}
        states = {"s0": tuple(self.sizes)} | pick([{}, {}, {"s1": self.shape()}])
        inputs = {f"x{n}": self.shape() for n in range(pick([1, 2, 3]))}
        self.values = inputs | states
        self.state = tuple(self.tensor(self.B, *shape) for shape in states.values())
        self.inputs = tuple(self.tensor(self.T, self.B, *shape) for shape in inputs.values())

        moves = [self.binary, self.reduction] * 3
        moves += [self.unary, self.along, self.permute, self.reshape, self.cut, self.product, self.by_weight]
        for _ in range(self.random.randint(2, 8)):
            pick(moves)()
        written = [
            self.define(f"(0.7 * {name} + {self.fitted(self.recent(), shape)}).tanh()", shape)
            for name, shape in states.items()
        ]
        self.reduction()
        self.finish(states, inputs, written, [[*self.values][-1], self.recent()][: pick([1, 2])])

    def shape(self):
        return tuple(self.random.choice([size, size, 1]) for size in self.sizes)

    def define(self, source, shape):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        self.values[name] = tuple(shape)
        return name

    def recent(self):
        return self.random.choice([*self.values][-3:])

    def closed(self, *shape):
        name = f"w{len(self.closed_over)}"
        self.closed_over[name] = self.tensor(*shape)
        return name

    def fitted(self, name, shape):
        """The value, averaged along the axes where it would not broadcast to this shape."""
        axes = [
            1 + k
            for k, (own, size) in enumerate(zip(self.values[name], shape, strict=True))
            if own not in (1, size)
        ]
        return f"{name}.mean({axes}, True)" if axes else name

    def unary(self):
        a = self.recent()
        self.define(self.random.choice(UNARY).format(a=a), self.values[a])

    def binary(self):
        a, b, pick = self.recent(), self.random.choice([*self.values]), self.random.choice
        shape = [own if own > 1 else other for own, other in zip(self.values[a], self.values[b], strict=True)]
        if self.random.random() < 0.3:
            own = [pick([size, size, 1]) for size in self.values[a]]
            b, shape = self.closed(*pick([[], [self.B]]), *own), self.values[a]
        else:
            b = self.fitted(b, shape)
        self.define(pick(BINARY).format(a=a, b=b), shape)

    def _along(self, forms, keeps_size):
        a, axis = self.recent(), self.random.randrange(3)
        shape = list(self.values[a])
        mask = f"torch.arange({shape[axis]}, device={a}.device).view(-1{', 1' * (2 - axis)}) % 3 == 1"
        source = self.random.choice(forms).format(
            a=a, axis=1 + axis, masked=f"{a}.masked_fill({mask}, -torch.inf)"
        )
        shape[axis] = shape[axis] if keeps_size else 1
        self.define(source, shape)

    def reduction(self):
        self._along(REDUCTIONS, keeps_size=False)

    def along(self):
        self._along(ALONG, keeps_size=True)

    def permute(self):
        a, order = self.recent(), self.random.sample(range(3), 3)
        self.define(
            f"{a}.permute(0, {', '.join(str(1 + k) for k in order)})", [self.values[a][k] for k in order]
        )

    def reshape(self):
        a = self.recent()
        shape = self.random.sample(self.values[a], 3)
        self.define(f"{a}.reshape(-1, {', '.join(map(str, shape))})", shape)

    def cut(self):
        a, axis, step = self.recent(), self.random.randrange(3), self.random.choice([1, 1, 2])
        shape = list(self.values[a])
        start = self.random.randrange(shape[axis])
        shape[axis] = math.ceil((shape[axis] - start) / step)
        self.define(f"{a}[{':, ' * (1 + axis)}{start}::{step}]", shape)

    def product(self):
        a, b = self.recent(), self.random.choice([*self.values])
        (heads, rows, depth), columns = self.values[a], self.values[b][1]
        other = f"{self.fitted(b, (heads, columns, depth))}.expand(-1, {heads}, {columns}, {depth})"
        source = self.random.choice([f"{a} @ {other}.mT", f"torch.einsum('bhjk,bhik->bhij', {other}, {a})"])
        self.define(f"{source} / {depth}", (heads, rows, columns))

    def by_weight(self):
        a, width = self.recent(), self.random.choice(SIZES)
        *others, depth = self.values[a]
        self.define(f"{a} @ {self.closed(depth, width)} / {depth}", (*others, width))
