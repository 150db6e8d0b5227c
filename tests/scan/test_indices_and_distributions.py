"""Indices along a row, and `torch.distributions`, which takes such indices and broadcasts its arguments."""

import functools

import pytest
import torch
from torch import distributions as dist

from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import KERNELS, falling_back, problem_of, scan


def on_backend(backend, step):
    problem = problem_of(step)
    with running_on(backend) as device:
        moved = {name: getattr(problem, name).detach().to(device) for name in ("state", "inputs")}
        got = oracle.run(scan, problem._replace(**{name: x.requires_grad_() for name, x in moved.items()}))
    assert_matches(got, oracle.run(oracle.loop, problem))


@pytest.mark.parametrize("backend", KERNELS)
def test_constant_indices(backend):
    def step(h, x):
        order = torch.tensor([4, 0, 0, 2, 1], device=h.device)
        h = torch.tanh(h[:, [1, 2, -1, 0, 1]] + h[..., order.int()] * x[:, order] - h.index_select(1, order))
        return h, (h[:, order.view(5, 1)], h.gather(1, x.argmax(1, keepdim=True)))

    on_backend(backend, step)


def test_index_that_is_changed_acts_at_the_next_call():
    order = torch.arange(5)
    problem = problem_of(lambda h, x: (torch.tanh(h[:, order] + x), h))
    for _ in range(2):
        with running_on("cpu"):
            oracle.assert_matches_loop(scan, problem)
        order.copy_(order.roll(1))


@pytest.mark.parametrize(
    "pick",
    [
        lambda h, x: h[:, [5]],
        lambda h, x: h.index_select(1, torch.tensor([-1])),
        lambda h, x: h.gather(1, x.argmax(1, keepdim=True) + 5),
        lambda h, x: h.gather(1, x.argmax(1, keepdim=True) - 5),
    ],
)
def test_index_that_is_out_of_range_raises(pick):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        scan(*problem_of(lambda h, x: (h + x, pick(h, x)))[:3])


def test_index_that_mixes_rows_runs_as_a_loop():
    with falling_back():
        oracle.assert_matches_loop(scan, problem_of(lambda h, x: (h[[1, 2, 0], :] + x, h)))


def test_nan_to_num_gives_the_largest_number_of_the_steps_dtype():
    with running_on("cpu"):
        last, _ = scan(
            lambda h, x: ((h / x).nan_to_num(), None), torch.ones(2, 3).half(), torch.zeros(4, 2, 3).half()
        )
    assert last.eq(torch.finfo(torch.float16).max).all()


def unchecked(kind):
    return functools.partial(kind, validate_args=False)


# For each: the distribution that a tensor gives, and a value in its support.
DISTRIBUTIONS = {
    "normal": (lambda h: unchecked(dist.Normal)(h, h.exp()), torch.sin),
    "unit normal": (lambda h: unchecked(dist.Independent)(unchecked(dist.Normal)(h, 1.0), 1), torch.sin),
    "laplace": (lambda h: unchecked(dist.Laplace)(h, h.exp()), torch.sin),
    "bernoulli": (lambda h: unchecked(dist.Bernoulli)(logits=h), lambda x: (x > 0).float()),
    "poisson": (lambda h: unchecked(dist.Poisson)(h.exp()), lambda x: x.detach().abs().round()),
    "categorical": (lambda h: unchecked(dist.Categorical)(logits=h), lambda x: x.argmax(1)),
}


@pytest.mark.parametrize(
    ("backend", "name"), [*(("cpu", name) for name in DISTRIBUTIONS), ("triton", "categorical")]
)
def test_log_prob_and_kl_divergence(backend, name, monkeypatch):
    def step(h, x):
        return torch.tanh(h + x), (make(h).log_prob(value(x)), dist.kl_divergence(make(h), make(x)))

    make, value = DISTRIBUTIONS[name]
    monkeypatch.setattr(dist.kl, "_KL_MEMOIZE", {})  # the first use of a pair must compile too
    on_backend(backend, step)


@pytest.mark.parametrize("backend", KERNELS)
def test_rsample_draws_anew_at_each_step_and_has_a_gradient(backend):
    def step(h, x):
        return h + x, unchecked(dist.Normal)(h, log_scale.exp() * (1 + h * h)).rsample()

    with running_on(backend) as device:
        log_scale = torch.zeros((), device=device, requires_grad=True)
        _, draws = scan(step, torch.ones(8, 32, device=device), torch.zeros(8, 8, 32, device=device))
        (gradient,) = torch.autograd.grad(draws.sum(), log_scale)
    assert abs(draws.mean() - 1) < 0.2 and abs(draws.std(0).mean() - 2) < 0.2
    assert_matches(gradient, (draws - 1).sum(), tolerance=1e-3)
