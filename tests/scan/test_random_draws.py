"""Draws inside a compiled step have the loop's distribution, and backward sees those of its forward."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import KERNELS, problem_of, scan

# A draw in the shape of h, its mean and its variance.
DRAWS = {
    "dropout": (lambda h: F.dropout(torch.ones_like(h), 0.2), 1.0, 0.25),
    "randn_like": (torch.randn_like, 0.0, 1.0),
    "rand": (lambda h: torch.rand(h.shape, device=h.device), 0.5, 1 / 12),
    "bernoulli_": (lambda h: torch.empty_like(h).bernoulli_(0.3), 0.3, 0.21),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_fresh_for_each_step_row_unit_and_use(name):
    draw, mean, variance = DRAWS[name]

    def step(h, x):
        first, second = draw(h), draw(h)
        return torch.tanh(h * first + second + x), (first, second)

    with running_on("cpu"):
        calls = [torch.stack(scan(*problem_of(step, T=20, B=20, H=20)[:3])[1]) for _ in range(2)]
    z = (torch.stack(calls) - mean) / variance**0.5  # 32,000 values: each bound is over five deviations
    assert z.mean().abs() < 0.03 and (z.var() - 1).abs() < 0.05
    for axis in range(z.dim()):
        assert (z * z.roll(1, axis)).mean().abs() < 0.05, f"axis {axis} repeats"


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("options", [{}, {"reverse": True, "grad_window": (1, 4), "bptt_steps": 2}])
def test_backward_uses_the_masks_that_forward_drew(options, backend):
    def step(h, x):
        dropped = F.dropout(h + 5, 0.5)
        return torch.tanh(0.1 * dropped + x), dropped

    def step_given_masks(h, x, keep):
        dropped = 2 * keep * (h + 5)
        return torch.tanh(0.1 * dropped + x), dropped

    with running_on(backend) as device:
        problem = problem_of(step, T=5)
        got = oracle.run(lambda f, h, x: scan(f, h.to(device), x.to(device), **options), problem)
    keep = got["outputs[0]"].cpu() != 0

    def replay(_, h, x):
        return oracle.loop(lambda h, pair: step_given_masks(h, *pair), h, (x, keep), **options)

    assert keep.any() and not keep.all()
    assert_matches(got, oracle.run(replay, problem))


def test_mask_on_a_weight_is_fresh_at_each_step():
    weight = torch.ones(5, 5)

    def step(h, x):
        return h, (h * 0 + 1) @ F.dropout(weight, 0.5)

    _, outputs = scan(*problem_of(step, T=6)[:3])
    assert torch.equal(outputs[:, 0], outputs[:, 1])
    assert len(outputs[:, 0].unique(dim=0)) > 1


def test_seed_repeats_a_call_whether_or_not_it_compiles():
    problem = problem_of(lambda h, x: (torch.cos(h - x * torch.randn_like(h)), h))
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        with running_on("cpu"):
            results.append(oracle.run(scan, problem) | {"next draw": torch.rand(3)})
    assert_matches(*results)


def test_draw_that_depends_on_the_state_follows_the_state():
    def step(h, x):
        h = 1 - torch.bernoulli(h)
        return h, h

    _, outputs = scan(step, torch.zeros(2, 3), torch.zeros(4, 2, 3))
    assert outputs.mean((1, 2)).tolist() == [1, 0, 1, 0]
