"""`clip_gradient` and `max_change`, beside what one would write with PyTorch's hooks and utilities."""

import pytest
import torch

import fusedrnn


@pytest.mark.parametrize("copy", [True, False])
def test_clip_gradient(race, device, copy):
    input, upstream = torch.randn(2, 4000, 512, device=device)
    input.requires_grad_()

    def ours():
        return torch.autograd.grad(fusedrnn.functional.clip_gradient(input, 22.0, copy=copy), input, upstream)

    def hooked(on_copy=False):
        output = input.clone() if on_copy else input.view_as(input)
        output.register_hook(lambda grad: grad * (22.0 / grad.norm(dim=1, keepdim=True)).clamp_(max=1))
        return torch.autograd.grad(output, input, upstream)

    torch.testing.assert_close(ours(), hooked())
    # Only a hook on a copy lets its result be changed in place, as ours does by default.
    peers = {"a hook": hooked} | ({"a hook on a copy": lambda: hooked(on_copy=True)} if copy else {})
    race("clip_gradient, 4,000 rows of 512" + ("" if copy else ", copy=False"), ours, peers)


def test_max_change(race, device):
    layer, input = torch.nn.Linear(1024, 1024, device=device), torch.randn(100, 1024, device=device)
    weights = list(layer.parameters())

    def step(limited):
        layer.zero_grad()
        torch.nn.functional.linear(input, *limited).backward(input)
        return [weight.grad for weight in weights]

    def ours():
        return step(fusedrnn.functional.max_change(weights, 0.75, lr=0.1))

    def clipped():
        gradients = step(weights)
        torch.nn.utils.clip_grad_norm_(weights, 7.5)
        return gradients

    torch.testing.assert_close(ours(), clipped())
    race("max_change round a 1024 × 1024 layer, B 100", ours, {"clip_grad_norm_": clipped})
