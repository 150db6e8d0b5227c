"""The norms of recent steps, and the manual's way of choosing limits from them."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusedrnn import optim
from tests.helpers.backends import OURS, running_on
from tests.optim.twins import parameters
from tests.test_docs import blocks


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy, on the infinity that we feed
@pytest.mark.parametrize("backend", OURS)
def test_the_norms_are_from_before_the_limits_and_leave_out_skipped_and_absent_steps(backend):
    with running_on(backend) as device:
        often, once, never = parameters((4,), (9,), (1,), device=device)
        named = [("often", often), ("once", once), ("never", never)]
        optimizer = optim.SGD(named, lr=0.5, max_change=0.1, global_max_change=0.1)
        for size in (1.0, 2.0, math.inf, 9.0):
            often.grad = torch.full_like(often, size)
            once.grad = torch.full_like(once, 8.0) if size > 2 else None
            optimizer.step()
    assert optimizer.step_norms() == ({"often": 2, "once": 12, "never": None}, 2)
    assert optimizer.step_norms(1) == ({"often": 9, "once": 12, "never": None}, 15)


def test_only_recent_steps_with_a_limit_count():
    first, second = parameters((1,), (1,))
    optimizer = optim.SGD([("first", first)], lr=1.0)
    first.grad = torch.ones(1)
    optimizer.step()
    assert optimizer.step_norms() == ({"first": None}, None)
    optimizer.param_groups[0]["max_change"] = math.inf
    for size in range(1, 104):
        first.grad.fill_(size)
        optimizer.step()
    optimizer.add_param_group({"params": [("second", second)]})
    assert optimizer.step_norms(0) == ({"first": 4, "second": None}, 4)
    with pytest.raises(ValueError, match="quantile"):
        optimizer.step_norms(90)


def final_loss(kind, lr, choose_limits, bad_batch):
    """Learn a permutation of 50 ids. The bad batch has wrong targets and a huge, finite gradient."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 50))
    answers = torch.randperm(50)
    optimizer = kind(optim.components(model), lr=lr, max_change=math.inf if choose_limits else None)
    for step, ids in enumerate(torch.randint(50, (260, 64)), start=1):
        target, scale = (answers[ids].roll(1), 1e4) if bad_batch and step == 211 else (answers[ids], 1.0)
        optimizer.zero_grad()
        (scale * F.cross_entropy(model(ids), target)).backward()
        optimizer.step()
        if choose_limits and step % 100 == 0:
            choose_limits(optimizer)
    assert optimizer.max_change_stats().skipped == 0
    return F.cross_entropy(model(torch.arange(50)), answers).item()


@pytest.mark.parametrize(("kind", "lr"), [(optim.Adam, 3e-2), (optim.SGD, 1.0)])
def test_the_manuals_limits_cost_nothing_and_survive_a_bad_batch(kind, lr):
    (example,) = [code for _, code in blocks("python") if "def choose_limits" in code]
    exec(example, manual := {})
    unlimited = final_loss(kind, lr, None, bad_batch=False)
    assert unlimited < 0.05
    assert final_loss(kind, lr, manual["choose_limits"], bad_batch=False) < 1.05 * unlimited
    assert final_loss(kind, lr, manual["choose_limits"], bad_batch=True) < 3 * unlimited
    assert final_loss(kind, lr, None, bad_batch=True) > 50 * unlimited
