"""The fourth proof's cases for bags, Adagrad, the limits inside the graph and the cross-entropy."""

import functools

import torch

from fusedrnn.functional import clip_gradient, max_change, rnnt_joint_loss
from tests.cross_entropy import cases as cross_entropy
from tests.embedding import bags
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.optim import twins
from tests.rnnt import cases as rnnt


def bag(mode):
    """One id's run crosses a tile of the sorted scatter, and the table is two blocks of columns wide."""
    arguments = bags.make(mode, width=132) | {"padding_idx": 2, "sparse": mode == "mean"}
    arguments["input"] = torch.cat([arguments["input"], torch.full((70,), 4)])
    if mode == "weighted":
        arguments["per_sample_weights"] = torch.randn(arguments["input"].shape)
    bags.assert_like_pytorch("triton", arguments)


def adagrad():
    dense, table = params = twins.parameters((70, 61), (9, 4))
    optimizer, twin = twins.build("adagrad", params, global_max_change=0.5), twins.Twin("adagrad", params)
    for _ in range(2):
        dense.grad, table.grad = torch.randn_like(dense), twins.sparse_gradient(table, [1, 4, 1])
        with running_on("triton"):
            optimizer.step()
        twin.step(overall=0.5)
    assert_matches(twins.snapshot(optimizer), twins.snapshot(twin.optimizer))


def limit(function):
    leaves = [torch.zeros(shape, requires_grad=True) for shape in ((5, 1100), (70, 17))]
    upstream, found = [torch.randn_like(leaf) for leaf in leaves], []
    for backend in ("triton", "reference"):
        with running_on(backend):
            found.append(dict(enumerate(torch.autograd.grad(function(leaves), leaves, upstream))))
    assert_matches(*found)


def leaky_joiner():
    inputs, options = rnnt.make("joint"), {"activation": "leaky_relu"}
    got = rnnt.results(rnnt_joint_loss, *inputs, "triton", **options)
    assert_matches(got, rnnt.exact(rnnt_joint_loss, *inputs, **options))


def decoder(dtype, smoothed=False):
    options = cross_entropy.smoothed_and_weighted(1100) if smoothed else {}
    cross_entropy.assert_like_pytorch("triton", *cross_entropy.make(5, 8, 1100, dtype), **options)


case = functools.partial
CASES = {f"family: bag, {mode}": case(bag, mode) for mode in bags.MODES} | {
    "family: Adagrad": adagrad,
    "family: max_change": case(limit, lambda leaves: max_change(leaves, 1.0, 0.1)),
    "family: clip by norm": case(limit, lambda leaves: [clip_gradient(x, 4.0) for x in leaves]),
    "family: clip by value": case(limit, lambda leaves: [clip_gradient(x, 1.0, "value") for x in leaves]),
    "family: leaky joiner": leaky_joiner,
    "family: cross-entropy float32": case(decoder, torch.float32),
    "family: cross-entropy float16": case(decoder, torch.float16),
    "family: cross-entropy, smoothed and weighted": case(decoder, torch.float32, smoothed=True),
}
