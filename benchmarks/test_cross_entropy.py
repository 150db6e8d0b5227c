"""A language model's decoder and loss, forward and backward."""

import pytest
import torch
from torch.nn import functional as F

from fusedrnn.functional import linear_cross_entropy
from tests.helpers.compare import assert_matches

VOCABULARY = 33_278


def plain(input, weight, target, linear_bias):
    return F.cross_entropy(F.linear(input, weight, linear_bias), target)


def pytorchs_own(*arguments, **keywords):
    """Without `options` it is the plain one. An older torch lacks it, and the row then leaves it out."""
    return F.linear_cross_entropy(*arguments, **keywords, options=torch.nn.LinearCrossEntropyOptions())


@pytest.mark.parametrize(("rows", "width"), [(1120, 64), (700, 400)])
def test_decoder_loss(race, device, rows, width):
    layer, input = torch.nn.Linear(width, VOCABULARY, device=device), torch.randn(rows, width, device=device)
    target, leaves = (
        torch.randint(VOCABULARY, (rows,), device=device),
        [input.requires_grad_(), *layer.parameters()],
    )

    def side(function):
        def step():
            loss = function(input, layer.weight, target, linear_bias=layer.bias)
            return dict(enumerate([loss.detach(), *torch.autograd.grad(loss, leaves)]))

        return step

    race(
        f"decoder and cross-entropy, {rows:,} rows of {width}, V {VOCABULARY:,}",
        side(linear_cross_entropy),
        {"linear and cross_entropy": side(plain), "torch's linear_cross_entropy": side(pytorchs_own)},
        agree=assert_matches,
        flops=6 * rows * width * VOCABULARY,
    )
