"""A step that mixes rows, has a side effect or cannot compile still gives its loop's result."""

import collections
import copy
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.compare import assert_matches
from tests.scan import cells, oracle
from tests.scan.checks import KERNELS, assert_refused, falling_back, problem_of, scan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Each takes the state, the input and a matrix. With B = H, no shape gives the mixing away.
MIXING = {
    "input_mean": lambda h, x, w: h + x - x.mean(0),
    "state_mean": lambda h, x, w: h - h.mean(0, keepdim=True) + x,
    "total": lambda h, x, w: h + x / x.square().sum(),
    "matrix_on_the_left": lambda h, x, w: w @ h + x,
    "matrix_left_of_the_input": lambda h, x, w: h + w @ x,
    "state_times_input": lambda h, x, w: h @ x,
    "state_as_a_weight": lambda h, x, w: F.linear(x, h),
    "transpose": lambda h, x, w: h.t() + x,
    "row_sums_along_the_width": lambda h, x, w: h.sum(1) + x,
    "column_along_the_width": lambda h, x, w: h + x[:, 0],
    "first_row": lambda h, x, w: h[:1] + x,
    "flip": lambda h, x, w: h + x.flip(0),
    "roll": lambda h, x, w: h.roll(1, 0) + x,
    "softmax": lambda h, x, w: h + x.softmax(0),
    "cumsum": lambda h, x, w: h + x.cumsum(0),
    "norm_of_both_axes": lambda h, x, w: F.layer_norm(h + x, h.shape),
    "reshape": lambda h, x, w: (h + x).view(2, 8).t().reshape(4, 4),
    "indexing": lambda h, x, w: h + x[torch.tensor([1, 0, 3, 2])],
}


def mixing_problem(name):
    w = torch.randn(4, 4, requires_grad=True)

    def step(h, x):
        h = torch.tanh(MIXING[name](h, x, w))
        return h, h

    return problem_of(step, {"w": w}, T=4, B=4, H=4)


@pytest.mark.parametrize("name", MIXING)
def test_step_that_mixes_rows(name):
    oracle.assert_matches_loop(scan, mixing_problem(name))


@pytest.mark.parametrize("backend", KERNELS)
def test_named_back_end_refuses_a_step_that_mixes_rows(backend):
    assert_refused(backend, mixing_problem("state_mean"))


def test_backward_that_mixes_rows():
    class Centred(torch.autograd.Function):
        forward = staticmethod(lambda ctx, v: v.tanh())
        backward = staticmethod(lambda ctx, gradient: gradient - gradient.mean(0))

    oracle.assert_matches_loop(scan, problem_of(lambda h, x: (Centred.apply(h + x), h)))
    oracle.assert_matches_loop(scan, problem_of(lambda h, x: (h.sin() + Centred.apply(x), h)))


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)

    def forward(self, h, x):
        h = torch.tanh(h + self.norm(x))
        return h, h


class CountsInPython(nn.Module):
    steps = 0

    def forward(self, h, x):
        self.steps += 1
        h = torch.tanh(h + x / self.steps)
        return h, h


class CountsInABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, h, x):
        self.steps.add_(1)
        h = torch.tanh(h + x * self.steps.clone())
        return h, h


class KeepsItsOwnState(nn.Module):
    def __init__(self):
        super().__init__()
        self.trace = torch.zeros(3, 5)

    def forward(self, h, x):
        self.trace = 0.5 * self.trace + h.detach()
        h = torch.tanh(self.trace + h + x)
        return h, h


@pytest.mark.parametrize("kind", [Normalised, CountsInPython, CountsInABuffer, KeepsItsOwnState])
def test_side_effect_happens_once_a_step(kind):
    ours = problem_of(kind())
    theirs = ours._replace(step=copy.deepcopy(ours.step))
    for _ in range(2):
        assert_matches(oracle.run(scan, ours), oracle.run(oracle.loop, theirs))
        assert_matches(ours.step.state_dict(), theirs.step.state_dict())
        assert getattr(ours.step, "steps", None) == getattr(theirs.step, "steps", None)


def test_counter_in_a_closure_counts_the_steps():
    steps = 0

    def step(h, x):
        nonlocal steps
        steps += 1
        return h + x, h

    scan(*problem_of(step, T=4)[:3])
    assert steps == 4


def counter_in_a_class():
    class Counter:
        steps = 0

    def count():
        Counter.steps += 1
        return Counter.steps

    return count


def counter_in_a_nested_object():
    settings = types.SimpleNamespace(totals={"steps": 0})

    def count():
        settings.totals["steps"] += 1
        return settings.totals["steps"]

    return count


def counter_in_a_slot():
    class Counter:
        __slots__ = ("steps",)

    def count():
        counter.steps += 1
        return counter.steps

    counter = Counter()
    counter.steps = 0
    return count


def counter_on_the_function():
    def count():
        count.steps += 1
        return count.steps

    count.steps = 0
    return count


def counter_behind(decorator):
    class Counter:
        steps = 0

        @decorator
        def count(*_):
            Counter.steps += 1
            return Counter.steps

    counter = Counter()
    return (lambda: counter.count) if decorator is property else (lambda: counter.count())


def counter_in_a_nested_function():
    def count():
        def advance():
            settings.totals["steps"] += 1
            return settings.totals["steps"]

        return advance()

    settings = types.SimpleNamespace(totals={"steps": 0})
    return count


def counter_in(container, add):
    return lambda: add(container) or len(container) % 7


def counter_in_an_array():
    steps = np.zeros(1)
    return lambda: float(np.add(steps, 1, out=steps)[0])


# Each makes a function that gives another number at each call.
SOURCES = {
    "class_attribute": counter_in_a_class,
    "nested_object": counter_in_a_nested_object,
    "slot": counter_in_a_slot,
    "function_attribute": counter_on_the_function,
    "property": lambda: counter_behind(property),
    "staticmethod": lambda: counter_behind(staticmethod),
    "classmethod": lambda: counter_behind(classmethod),
    "nested_function": counter_in_a_nested_function,
    "default_argument": lambda: lambda seen=[]: seen.append(0) or len(seen),
    "set": lambda: counter_in(set(), lambda seen: seen.add(len(seen))),
    "long_dict": lambda: counter_in(dict.fromkeys(range(300)), lambda seen: seen.setdefault(len(seen))),
    "array": counter_in_an_array,
    "iterator": lambda: itertools.count(1).__next__,
    "generator": lambda: (n / 2 for n in range(99)).__next__,
    "random_instance": lambda: random.Random(0).random,
    "random_module": lambda: random.seed(0) or (lambda: random.random()),
    "numpy_random": lambda: np.random.seed(0) or (lambda: np.random.rand()),
    "torch_item": lambda: torch.manual_seed(0) and (lambda: torch.rand(1).item()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_number_that_differs_at_each_step(name):
    problem, results = problem_of(None), []
    for run in (scan, oracle.loop):
        number = SOURCES[name]()
        step = functools.partial(lambda number, h, x: (torch.tanh(h + number() * x), h), number)
        results.append(oracle.run(run, problem._replace(step=step)))
    assert_matches(*results)


def test_deque_collects_each_state():
    seen = collections.deque()
    _, outputs = scan(*problem_of(lambda h, x: (seen.append(h) or h + x, h))[:3])
    assert len(seen) == len(outputs)
    assert_matches(torch.stack(list(seen)), outputs)


def test_backward_hook_of_a_module_acts_at_each_step():
    linear = nn.Linear(5, 5)
    linear.register_full_backward_hook(lambda module, to_input, from_output: (-to_input[0],))
    oracle.assert_matches_loop(scan, problem_of(lambda h, x: (torch.tanh(linear(h) + x), h)))


@pytest.mark.parametrize("by_hook", [False, True])
def test_list_collects_each_state(by_hook):
    seen, squash = [], nn.Tanh()

    def step(h, x):
        h = squash(h + x)
        if not by_hook:
            seen.append(h)
        return h, h

    if by_hook:
        squash.register_forward_hook(lambda module, args, h: seen.append(h))
    problem = problem_of(step)
    for _ in range(2):
        seen.clear()
        _, outputs = scan(*problem[:3])
        assert_matches(torch.stack(seen), outputs)


def test_hook_on_a_gradient_acts_at_each_step():
    def step(h, x):
        h = torch.tanh(h + x)
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return h, h

    oracle.assert_matches_loop(scan, problem_of(step))


READS_DATA = {
    "branch": lambda h, x: h + x if x[0, 0] > 0 else h - x,
    "item": lambda h, x: h + x.max().item(),
    "tolist": lambda h, x: h + x.tolist()[0][0],
    "numpy": lambda h, x: h + torch.from_numpy(x.detach().numpy() ** 2),
    "equal": lambda h, x: h + x if torch.equal(x[:1, :1].abs(), x[:1, :1]) else h - x,
}


@pytest.mark.parametrize("name", READS_DATA)
def test_step_that_reads_data_in_python(name):
    problem = problem_of(lambda h, x: (READS_DATA[name](h, x).tanh(), h), T=8)
    oracle.assert_matches_loop(scan, problem)


def test_branch_on_data_warns_once_with_its_line():
    def step(h, x):
        return h.tanh() + x if h.sum() > 0 else x, h

    with falling_back() as texts:
        for _ in range(2):
            oracle.assert_matches_loop(scan, problem_of(step))
    assert "test_fallback.py" in texts[0] and str(step.__code__.co_firstlineno + 1) in texts[0]


def gated(h: torch.Tensor, x: torch.Tensor, rate: float) -> torch.Tensor:
    return rate * torch.sigmoid(x) * h + x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_inside_the_step():
    function, linear = torch.jit.script(gated), torch.jit.script(nn.Linear(5, 5))
    for rate in (0.5, 0.9):
        problem = problem_of(
            lambda h, x, rate=rate: (function(linear(h), x, rate).tanh(), h), dict(linear.named_parameters())
        )
        oracle.assert_matches_loop(scan, problem)


def test_float64_keeps_its_precision():
    problem = cells.build("gru", dtype=torch.float64)
    assert_matches(oracle.run(scan, problem), oracle.run(oracle.loop, problem), torch.float64)
    assert_refused("cpu", problem)


def test_float64_inside_a_float32_step_keeps_its_precision():
    oracle.assert_matches_loop(scan, problem_of(lambda h, x: (((h.double() + 1e6) - 1e6).float() + x, h)))


def test_torch_func_grad():
    step, state, inputs, _ = cells.build("gru")
    got, expected = (
        torch.func.grad(lambda x, run=run: run(step, state, x)[1].square().sum())(inputs)
        for run in (scan, oracle.loop)
    )
    assert_matches(got, expected)


def test_cell_that_is_too_large_falls_back():
    def step(h, x):
        for _ in range(1200):
            h = h.sin() + 1e-3
        return h + x, h

    with falling_back():
        oracle.assert_matches_loop(scan, problem_of(step))
