"""Inputs for `embedding_bag`, and its results beside PyTorch's in float64."""

import torch
from torch.nn import functional as F

from fusedrnn.functional import embedding_bag
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches

MODES = ["sum", "weighted", "mean", "max"]


def make(mode, width=5, dtype=torch.float32):
    """The first, third and last bags are empty, and the fourth has only the id 2."""
    ids = torch.tensor([4, 1, 4, 2, 2, 2, 0, 6, 1, 1, 3, 2, 6, 5, 0, 4, 1])
    arguments = {"input": ids, "weight": torch.randn(8, width).to(dtype), "mode": mode}
    if mode == "weighted":
        arguments |= {"mode": "sum", "per_sample_weights": torch.randn(len(ids)).to(dtype)}
    return arguments | {"offsets": torch.tensor([0, 0, 4, 4, 6, 17])}


def results(function, arguments, device="cpu", dtype=None):
    arguments, leaves = dict(arguments), {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            arguments[name] = leaves[name] = value.detach().clone().to(device, dtype).requires_grad_()
        elif isinstance(value, torch.Tensor):
            arguments[name] = value.to(device)
    output = function(**arguments)
    upstream = torch.arange(output.numel()).cos().view(output.shape).to(output)
    grads = torch.autograd.grad(output, list(leaves.values()), upstream)
    assert grads[0].is_sparse == arguments.get("sparse", False)
    found = {f"grad {name}": grad.to_dense() for name, grad in zip(leaves, grads, strict=True)}
    return {"output": output, "table": leaves["weight"]} | found


def stock(scale_grad_by_freq=False, **arguments):
    """PyTorch's op, except that in torch 2.11 its CPU kernel mixes up the rows' frequencies."""
    if scale_grad_by_freq:
        ids, weight = arguments["input"].flatten(), arguments["weight"]
        uses = ids.bincount(minlength=len(weight)).clamp(min=1)
        weight.register_hook(lambda grad: grad / uses[:, None])
    return F.embedding_bag(**arguments)


def assert_like_pytorch(backend, arguments):
    with running_on(backend) as device:
        got = results(embedding_bag, arguments, device)
    expected = results(stock, arguments | {"sparse": False}, dtype=torch.float64)
    assert {x.dtype for x in got.values()} == {arguments["weight"].dtype}
    assert_matches(got, expected, arguments["weight"].dtype)
