"""Inputs for `linear_cross_entropy`, and its results beside PyTorch's in float64."""

import torch
from torch.nn import functional as F

from fusedrnn.functional import linear_cross_entropy
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches


def make(rows=7, size=5, vocabulary=11, dtype=torch.float32):
    """The first and the last class are among the targets, and the second row is ignored."""
    floats = [torch.randn(rows, size), torch.randn(vocabulary, size) / size**0.5, torch.randn(vocabulary)]
    target = torch.randint(vocabulary, (rows,))
    target[:3] = torch.tensor([0, -100, vocabulary - 1])[:rows]
    return [x.to(dtype).requires_grad_() for x in floats], target


def smoothed_and_weighted(vocabulary=11):
    return {"label_smoothing": 0.2, "weight": 2 * torch.rand(vocabulary)}


def ours(input, linear_weight, bias, target, **options):
    return linear_cross_entropy(input, linear_weight, target, linear_bias=bias, **options)


def plain(input, linear_weight, bias, target, **options):
    return F.cross_entropy(F.linear(input, linear_weight, bias), target, **options)


def results(function, floats, target, device="cpu", dtype=None, **options):
    floats = [
        x if x is None else x.detach().to(device, dtype).requires_grad_(x.requires_grad) for x in floats
    ]
    if options.get("weight") is not None:
        options["weight"] = options["weight"].to(floats[0])
    loss = function(*floats, target.to(device), **options)
    leaves = [x for x in floats if x is not None and x.requires_grad]
    upstream = torch.linspace(1.5, -0.5, loss.numel()).view(loss.shape).to(loss)
    return {"loss": loss} | dict(enumerate(torch.autograd.grad(loss, leaves, upstream) if leaves else ()))


def assert_like_pytorch(backend, floats, target, **options):
    with running_on(backend) as device:
        got = results(ours, floats, target, device, **options)
    assert {x.dtype for x in got.values()} == {floats[0].dtype}
    assert_matches(got, results(plain, floats, target, dtype=torch.float64, **options), floats[0].dtype)
