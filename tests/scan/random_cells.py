"""Random cells, built from the operations that must compile. A seed gives the cell, its sizes and options."""

import random

import torch
import torch.nn.functional as F

from tests.scan.cells import Problem, leaves

# Every value stays finite for finite operands. Kinks are met exactly: see `tensor` below.
UNARY = [
    "torch.tanh({a})",
    "{a}.sigmoid()",
    "(30 * {a}).sigmoid()",
    "F.relu({a})",
    "F.leaky_relu({a}, 0.1)",
    "F.elu({a})",
    "F.gelu({a})",
    "F.gelu({a}, approximate='tanh')",
    "F.silu({a})",
    "F.softplus({a})",
    "F.softplus({a}, beta=2, threshold=1)",
    "F.logsigmoid({a})",
    "F.hardtanh({a})",
    "{a}.abs()",
    "{a}.sin()",
    "{a}.clamp(-0.5, 1)",
    "{a}.clamp(min=0)",
    "{a}.tanh().exp()",
    "({a}.square() + 1).sqrt()",
    "({a} ** 2 + 0.5).rsqrt()",
    "({a}.abs() + 1).log()",
    "{a}.tanh() ** 3",
    "1 - {a}",
    "-{a} / 3",
    "2 / (1 + {a} * {a})",
    "{a}.detach()",
    "{a}.clone().mul_(0.5).add_(1)",
    "{a} + ({a}.tanh() - {a}).detach()",
    "{a} - {a}.mean(-1, keepdim=True)",
    "{a} * torch.rsqrt({a}.pow(2).mean(1, keepdim=True) + 0.1)",
    "F.layer_norm({a}, {a}.shape[1:], eps=0.1)",
    "torch.maximum({a}, {a})",
    "Squash.apply({a})",
]
BINARY = [
    "{a} + {b}",
    "{b} - {a}",
    "torch.sub({a}, {b}, alpha=0.5)",
    "{a} * {b}",
    "{a} / (1 + {b}.abs())",
    "torch.maximum({a}, {b})",
    "torch.minimum({b}, {a})",
    "torch.where({a} > {b}, {a}, 0.5 * {b})",
    "torch.where({b} <= 0, {a}.sin(), {a})",
    "torch.lerp({a}, {a}.tanh(), {b}.sigmoid())",
    "torch.addcmul({a}, {a}.tanh(), {b}, value=0.5)",
    "({a} * 1).add_({b})",
    "Squash.apply({a} * {b}) + {b}",
]
WIDTHS = (1, 2, 3, 4, 5, 7, 17)


class Squash(torch.autograd.Function):
    """Its backward is not its derivative, nor even linear."""

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.tanh() / (1 + ctx.saved_tensors[0].abs())


class RandomCell:
    """Writes the source of a step, so that a failure can show it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        pick = self.random.choice
        self.coarse = self.random.random() < 0.4
        self.T, self.B, self.H = pick([1, 2, 3, 5, 6]), pick([1, 2, 3, 5]), pick(WIDTHS)
        if self.random.random() < 0.3:
            self.T = self.B = self.H = pick([2, 3, 4])
        self.lines, self.closed_over = [], {}
        states = {f"s{n}": self.width() for n in range(pick([1, 1, 2, 3]))}
        inputs = {f"x{n}": self.width() for n in range(pick([1, 1, 2]))}
        self.values = inputs | states
        self.state = tuple(self.tensor(self.B, width) for width in states.values())
        self.inputs = tuple(self.tensor(self.T, self.B, width) for width in inputs.values())

        moves = [self.unary, self.binary, self.product] * 3
        moves += [self.cut, self.join, self.row_sum, self.heads, self.norm, self.write_into_a_slice]
        for _ in range(self.random.randint(2, 9)):
            pick(moves)()
        written = [self.new_state(name, width) for name, width in states.items()]
        outputs = [pick([*written, self.recent()]) for _ in range(pick([1, 1, 2]))]
        self.finish(states, inputs, written, outputs)

    def finish(self, states, inputs, written, outputs):
        """Join the lines into a step, and draw the options and what gets no gradient."""
        pick = self.random.choice
        self.source = "\n    ".join(
            [
                "def step(state, inputs):",
                f"({', '.join(states)},), ({', '.join(inputs)},) = state, inputs",
                *self.lines,
                f"return ({', '.join(written)},), ({', '.join(outputs)},)",
            ]
        )
        self.options = self.draw_options()
        count, share = len(states) + len(inputs) + len(self.closed_over), pick([0, 0, 0.3, 0.7, 1])
        self.frozen = [index for index in range(count) if self.random.random() < share]
        for row, length in enumerate(self.options.get("lengths", [])):
            for x in self.inputs:
                x[length:, row] = torch.nan

    def __str__(self):
        shapes = {name: list(x.shape) for name, x in self.closed_over.items()}
        widths = [[list(x.shape) for x in tensors] for tensors in (self.state, self.inputs)]
        sizes = f"T {self.T}, B {self.B}, state and inputs {widths}, {shapes}"
        return f"{self.source}\n{sizes}\nno gradient for tensors {self.frozen}\n{self.options}"

    def problem(self, dtype, device="cpu"):
        state, inputs, closed_over = leaves((self.state, self.inputs, self.closed_over), dtype, device)
        for index, tensor in enumerate([*state, *inputs, *closed_over.values()]):
            tensor.requires_grad_(index not in self.frozen)
        namespace = {"torch": torch, "F": F, "Squash": Squash, **closed_over}
        exec(self.source, namespace)
        return Problem(namespace["step"], state, inputs, closed_over)

    def draw_options(self):
        T, B, pick = self.T, self.B, self.random.choice
        start = self.random.randrange(T)
        choices = [
            {"reverse": True},
            {"lengths": [self.random.randint(0, T) for _ in range(B)]},
            {"reset": torch.rand(T, B, generator=self.generator) < 0.3},
            {"grad_window": (start, pick([None, self.random.randint(start + 1, T + 1)]))},
            {"bptt_steps": pick([1, 2, 3])},
            {"clip_threshold": pick([0.3, 1.1]), "clip_mode": pick(["joint", "value"])},
        ]
        return {k: v for choice in choices if self.random.random() < 0.4 for k, v in choice.items()}

    def tensor(self, *shape):
        """A coarse cell's numbers are multiples of a half, so ties are common and exact in any dtype."""
        x = torch.randn(shape, generator=self.generator)
        return (2 * x).round() / 2 if self.coarse else x

    def width(self):
        return self.H if self.random.random() < 0.6 else self.random.choice(WIDTHS)

    def parameter(self, *shape, scale=1.0):
        name = f"p{len(self.closed_over)}"
        self.closed_over[name] = scale * self.tensor(*shape)
        return name

    def recent(self):
        names = list(self.values)
        return self.random.choice(names[-2:] if self.random.random() < 0.6 else names)

    def assign(self, expression, width):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        self.values[name] = width
        return name

    def unary(self):
        a = self.recent()
        self.assign(self.random.choice(UNARY).format(a=a), self.values[a])

    def binary(self):
        a = self.recent()
        width = self.values[a]
        if self.random.random() < 0.6:
            b = self.random.choice([name for name, other in self.values.items() if other in (1, width)])
        else:
            b = self.parameter(
                *self.random.choice([(), (1,), (width,), (1, width), (self.B, width), (self.B, 1)])
            )
        self.assign(self.random.choice(BINARY).format(a=a, b=b), width)

    def product(self, width=None):
        a, width = self.recent(), width or self.width() * self.random.choice([1, 1, 2, 3])
        fan_in = self.values[a]
        scale = 0.5 if fan_in < 8 else 0.25
        same = [name for name, x in self.closed_over.items() if x.shape == (fan_in, width)]
        if same and self.random.random() < 0.5:
            return self.assign(f"{a} @ {self.random.choice(same)}", width)
        if self.random.random() < 0.5:
            return self.assign(f"{a} @ {self.parameter(fan_in, width, scale=scale)}", width)
        weight = self.parameter(width, fan_in, scale=scale)
        return self.assign(f"F.linear({a}, {weight}, {self.parameter(width)})", width)

    def cut(self):
        a = self.recent()
        width = self.values[a]
        start = self.random.randrange(width)
        stop = self.random.randint(start + 1, width)
        parts = self.random.choice([n for n in (1, 2, 3) if width % n == 0])
        part = self.random.randrange(parts)
        forms = [
            (f"{a}[:, {start}:{stop}]", stop - start),
            (f"{a}.split([{start}, {width - start}], 1)[1]", width - start),
            (f"{a}.chunk({parts}, -1)[{part}]", width // parts),
            (f"{a}.reshape(-1, {parts}, {width // parts})[:, {part}]", width // parts),
        ]
        self.assign(*self.random.choice(forms))

    def join(self):
        names = [self.recent() for _ in range(self.random.choice([2, 2, 3]))]
        self.assign(f"torch.cat([{', '.join(names)}], -1)", sum(self.values[name] for name in names))

    def row_sum(self):
        forms = ["{}.sum(1, keepdim=True)", "{}.mean(-1).unsqueeze(1)", "{}.var(1, correction=0)[:, None]"]
        self.assign(self.random.choice(forms).format(self.recent()), 1)

    def heads(self):
        a = self.recent()
        width, out = self.values[a], self.random.choice([1, 2, 3])
        heads = self.random.choice([n for n in (1, 2, 3, 4) if width % n == 0])
        weight = self.parameter(heads, width // heads, out, scale=0.5)
        split = f"{a}.reshape(-1, {heads}, {width // heads})"
        forms = [
            f"torch.einsum('bki,kio->bko', {split}, {weight}).flatten(1)",
            f"torch.bmm({split}.transpose(0, 1), {weight}).transpose(0, 1).flatten(1)",
        ]
        self.assign(self.random.choice(forms), heads * out)

    def norm(self):
        a = self.recent()
        width = self.values[a]
        if self.random.random() < 0.5:
            self.assign(f"F.rms_norm({a}, [{width}], {self.parameter(width)}, 0.1)", width)
        else:
            self.assign(
                f"F.layer_norm({a}, [{width}], {self.parameter(width)}, {self.parameter(width)}, 0.1)", width
            )

    def write_into_a_slice(self):
        a = self.recent()
        name = self.assign(f"{a}.clone()", self.values[a])
        self.lines.append(f"{name}[:, {self.random.randrange(self.values[a])}:] *= -0.5")

    def new_state(self, old, width):
        fitting = [name for name, other in self.values.items() if other == width]
        if self.random.random() < 0.15:  # as it is: perhaps an input, another state, or the old one
            return self.random.choice(fitting)
        new = (
            fitting[-1] if fitting[-1].startswith("v") and self.random.random() < 0.6 else self.product(width)
        )
        forms = [f"{new}.tanh()", f"0.5 * {old} + {new}.tanh()", f"{new}.clamp(-1, 1)"]
        return self.assign(self.random.choice(forms), width)
