import math

import pytest
import torch

from fusedrnn import optim
from tests.helpers.compare import assert_matches
from tests.optim.twins import parameters, sparse_gradient


@pytest.mark.parametrize("rows", [[3, 1, 3, 3], [0, 2], []], ids=["repeated", "sorted", "none"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("clip_grad_norm_", (0.5,)),
        ("clip_grad_norm_", (100.0, 1)),
        ("clip_grad_norm_", (torch.tensor(0.5), math.inf)),
        ("clip_grad_value_", (0.5,)),
    ],
)
def test_equals_torch_on_the_dense_gradients(rows, name, arguments):
    ours, stock = parameters((3,), (5, 2), (1,)), parameters((3,), (5, 2), (1,))
    ours[0].grad, ours[1].grad = torch.randn(3), sparse_gradient(ours[1], rows)
    stock[0].grad, stock[1].grad = ours[0].grad.clone(), ours[1].grad.to_dense()
    norm = getattr(optim, name)(iter(ours), *arguments)
    expected = getattr(torch.nn.utils, name)(stock, *arguments)
    assert ours[1].grad.is_sparse and ours[2].grad is None
    assert_matches(
        {"norm": norm, "dense": ours[0].grad, "sparse": ours[1].grad.to_dense()},
        {"norm": expected, "dense": stock[0].grad, "sparse": stock[1].grad},
    )


def test_one_tensor_and_no_gradients():
    (table,) = parameters((5, 2))
    assert optim.clip_grad_norm_(table, 1.0) == 0
    optim.clip_grad_value_(table, 1.0)
    table.grad = sparse_gradient(table, [1]) * 100
    optim.clip_grad_norm_(table, 1.0)
    assert table.grad.to_dense().norm().item() == pytest.approx(1.0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("clip", [optim.clip_grad_norm_, optim.clip_grad_value_])
def test_what_is_not_finite_stays_so(value, clip):
    dense, table = params = parameters((2,), (5, 2))
    dense.grad, table.grad = torch.tensor([value, 9.0]), sparse_gradient(table, [1]) * value
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(table, 1.0, error_if_nonfinite=True)
    clip(params, 1.0)
    assert not dense.grad[0].isfinite() and not table.grad._values().isfinite().any()


@pytest.mark.parametrize("limit", [0, -1.0, math.nan, None])
def test_a_limit_must_be_positive(limit):
    with pytest.raises(ValueError, match="max_norm must be a positive"):
        optim.clip_grad_norm_(parameters((2,)), limit)
    with pytest.raises(ValueError, match="clip_value must be a positive"):
        optim.clip_grad_value_(parameters((2,)), limit)
