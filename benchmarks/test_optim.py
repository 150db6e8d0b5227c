"""A dense step on 30M parameters, against torch's optimizers."""

import math

import pytest
import torch

import fusedrnn

# Roughly the AWD-LSTM: a table and three layers.
SHAPES = [(25_000, 400), (4600, 400), (4600, 1150), (4600, 1150), (4600, 1150), (1600, 1150), (1600, 400)]
SHAPES += [(4600,)] * 4 + [(1600,)] * 2 + [(25_000,)]
SIZE = f"{sum(map(math.prod, SHAPES)) / 1e6:.0f}M parameters"


def model(device):
    torch.manual_seed(0)
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in SHAPES]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def clipped(optimizer, limit):
    def step():
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit)
        optimizer.step()

    return step


def test_momentum_with_both_limits(race, device):
    ours, plain, fused = model(device), model(device), model(device)
    # Only the global limit binds at first, and then a first step equals one on clipped gradients.
    optimizer = fusedrnn.optim.SGD(ours, lr=0.1, momentum=0.9, max_change=400.0, global_max_change=100.0)
    peers = {
        "clip_grad_norm_ and SGD": clipped(torch.optim.SGD(plain, lr=0.1, momentum=0.9), 1000.0),
        "clip_grad_norm_ and fused SGD": clipped(torch.optim.SGD(fused, 0.1, 0.9, fused=True), 1000.0),
    }
    for step in (optimizer.step, *peers.values()):
        step()
    torch.testing.assert_close((ours, ours), (plain, fused), rtol=0, atol=2e-4)
    race(f"momentum step on {SIZE}, both limits", optimizer.step, peers)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_without_limits(race, device, name):
    ours, fused = model(device), model(device)
    optimizer, peer = getattr(fusedrnn.optim, name)(ours), getattr(torch.optim, name)(fused, fused=True)
    optimizer.step()
    peer.step()
    torch.testing.assert_close(ours, fused)
    race(f"{name} step on {SIZE}", optimizer.step, {f"fused {name}": peer.step})
