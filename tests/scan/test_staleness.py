"""A change in anything that a step reads acts at the next call."""

import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedrnn
from fusedrnn.cpu.scan import launch
from tests.helpers.backends import running_on
from tests.scan import oracle
from tests.scan.checks import problem_of, scan

GAIN = 0.5


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(5, 5), torch.tanh
        self.register_buffer("offset", torch.randn(5))
        self.rate, self.repeats, self.settings = 0.3, 1, {"bias": [0.25]}

    def forward(self, h, x):
        new = x + self.offset + self.settings["bias"][0]
        for _ in range(self.repeats):
            new = self.activation(new + self.linear(h))
        h = (1 - self.rate) * h + self.rate * new * GAIN
        return h, h if self.training else -h


def check(step, parameters=(), **sizes):
    parameters = dict(step.named_parameters() if isinstance(step, nn.Module) else parameters)
    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem_of(step, parameters, **sizes))


CHANGES = {
    "training": lambda cell: cell.eval(),
    "float": lambda cell: setattr(cell, "rate", 0.6),
    "float_to_zero": lambda cell: setattr(cell, "rate", 0.0),
    "float_to_one": lambda cell: setattr(cell, "rate", 1.0),
    "float_to_tensor": lambda cell: setattr(cell, "rate", nn.Parameter(torch.rand(5))),
    "integer": lambda cell: setattr(cell, "repeats", 2),
    "number_in_a_container": lambda cell: cell.settings["bias"].insert(0, -1.0),
    "function": lambda cell: setattr(cell, "activation", torch.sin),
    "parameter_replaced": lambda cell: setattr(cell.linear, "weight", nn.Parameter(torch.randn(5, 5))),
    "parameter_removed": lambda cell: setattr(cell.linear, "bias", None),
    "parameter_written": lambda cell: cell.linear.weight.data.mul_(-2),
    "parameter_transposed": lambda cell: setattr(cell.linear.weight, "data", cell.linear.weight.data.t()),
    "parameter_frozen": lambda cell: cell.linear.weight.requires_grad_(False),
    "parametrization": lambda cell: nn.utils.parametrizations.weight_norm(cell.linear),
    "buffer_replaced": lambda cell: setattr(cell, "offset", torch.randn(5)),
    "buffer_reshaped": lambda cell: setattr(cell, "offset", torch.randn(3, 1)),
    "submodule": lambda cell: setattr(cell, "linear", nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 5))),
    "hook": lambda cell: cell.linear.register_forward_hook(lambda module, args, out: out.relu()),
    "pre_hook": lambda cell: cell.linear.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "method": lambda cell: setattr(cell, "forward", types.MethodType(lambda _, h, x: (h.sin() + x, h), cell)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_to_a_module(change):
    cell = Leaky()
    check(cell)
    CHANGES[change](cell)
    check(cell)


def test_numbers_that_were_equal_and_then_differ():
    def step(h, x):
        h = a * h + b * x.tanh() + c
        return h, h

    for numbers in [(0.5, 0.5, 0.5), (0.5, 0.25, 0.5), (1, 1, 0), (2, 3, 1), (0.0, -0.0, 1.5)]:
        a, b, c = numbers
        check(step)


SPELLINGS = {
    "power": lambda h, n: (h.abs() + 0.5) ** n,
    "alpha": lambda h, n: torch.add(h, h.sin(), alpha=n),
    "slope": lambda h, n: F.leaky_relu(h, n),
    "beta": lambda h, n: F.softplus(h, beta=n),
    "bound": lambda h, n: h.clamp(-n, n),
    "eps": lambda h, n: F.layer_norm(h, [5], eps=n),
    "lerp": lambda h, n: torch.lerp(h, h.sin(), n),
    "tensor": lambda h, n: h * torch.tensor(n),
    "full": lambda h, n: h * torch.full_like(h, n),
    "branch": lambda h, n: h.sin() if n > 1 else h.cos(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_number_as_an_argument(spelling):
    def step(h, x):
        h = torch.tanh(SPELLINGS[spelling](h, number) + x)
        return h, h

    for value in (2.0, 1.0, 0.3, 0.7):
        number = value
        check(step)


def test_global(monkeypatch):
    cell = Leaky()
    check(cell)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    check(cell)


def test_closed_over_tensors_that_were_one_and_then_two():
    def step(h, x):
        h = torch.tanh(h @ first + x) @ second
        return h, h

    first = second = torch.randn(5, 5, requires_grad=True)
    check(step, {"first": first})
    second = torch.randn(5, 5, requires_grad=True)
    check(step, {"first": first, "second": second})


def test_parameter_that_comes_to_require_a_gradient():
    cell = Leaky().requires_grad_(False)
    check(cell)
    check(cell.requires_grad_(True))


def test_gradients_after_a_call_without_them():
    cell = Leaky()
    with torch.no_grad():
        check(cell)
    check(cell)


def test_hook_that_is_removed():
    cell = Leaky()
    with cell.linear.register_forward_hook(lambda module, args, out: -out):
        check(cell)
    check(cell)


def test_step_that_uses_the_batch_size_as_a_number():
    def step(h, x):
        h = torch.tanh(h + x) / h.shape[0]
        return h, h

    for B in (3, 2, 1, 5):
        check(step, B=B)


class Surrogate(torch.autograd.Function):
    class_slope = 1.0

    @staticmethod
    def forward(ctx, v, slope):
        ctx.save_for_backward(v)
        ctx.slope = slope
        return v.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.slope * Surrogate.class_slope * ctx.saved_tensors[0].abs()), None


@pytest.mark.parametrize("where", ["argument", "class"])
def test_slope_that_only_a_custom_backward_reads(where, monkeypatch):
    def step(h, x):
        h = Surrogate.apply(h + x, slope)
        return h, h

    slope = 2.0
    check(step)
    if where == "argument":
        slope = 25.0
    else:
        monkeypatch.setattr(Surrogate, "class_slope", 7.0)
    check(step)


def test_custom_functions_that_differ_only_in_backward():
    def step_with(derivative):
        class Through(torch.autograd.Function):
            forward = staticmethod(lambda ctx, v: v.tanh())
            backward = staticmethod(lambda ctx, gradient: derivative(gradient))

        return lambda h, x: (Through.apply(h + x), h)

    check(step_with(torch.neg))
    check(step_with(torch.sin))


def test_steps_that_differ_only_in_no_grad():
    def step(h, x):
        with torch.set_grad_enabled(through_gate):
            gate = h.sigmoid()
        return gate * h + x, h

    through_gate = True
    check(step)
    through_gate = False
    check(step)


def test_two_cells_of_one_class_with_different_code():
    first, second = Leaky(), Leaky()
    second.activation = F.softsign
    for cell in (first, second, first):
        check(cell)


def test_backward_uses_the_numbers_of_its_own_forward():
    cell = Leaky()
    problem = problem_of(cell)

    def gradient(scan):
        total = 0
        for cell.rate in (0.2, 0.9):
            total = total + scan(cell, problem.state, problem.inputs)[1].square().sum()
        cell.rate = 0.5
        return torch.autograd.grad(total, cell.linear.weight)

    with running_on("cpu"):
        torch.testing.assert_close(gradient(scan), gradient(oracle.loop))


def test_new_sizes_and_an_annealed_float_compile_nothing():
    cell = Leaky()
    check(cell)
    with mock.patch.object(launch, "compile_row_work", side_effect=AssertionError("it compiled again")):
        for cell.rate, T, B in [(0.31, 4, 3), (0.123, 7, 3), (0.77, 1, 9), (0.6, 2, 5), (0.9, 3, 1)]:
            check(cell, T=T, B=B)


def test_branch_on_requires_grad():
    problem = problem_of(lambda h, x: (h.sin() + x if x.requires_grad else h.cos() - x, h))
    oracle.assert_matches_loop(scan, problem)
    oracle.assert_matches_loop(scan, problem._replace(inputs=problem.inputs.detach()))


def test_width_of_the_first_state():
    class Repeats(nn.Module):
        def forward(self, x, h):
            return x.repeat(1, self.copies) + (0 if h is None else h)

    layer = fusedrnn.Recurrent(Repeats())
    for layer.cell.copies in (2, 3):
        with running_on("cpu"):
            assert layer(torch.randn(4, 3, 2))[1].shape == (3, 2 * layer.cell.copies)
