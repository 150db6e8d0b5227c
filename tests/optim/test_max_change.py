"""The in-graph max-change."""

import copy
import math

import pytest
import torch
from torch import nn

from fusedrnn import optim
from fusedrnn.nn.embedding import Embedding
from fusedrnn.nn.max_change import MaxChange
from fusedrnn.ops.max_change import max_change
from tests.helpers.compare import assert_matches


def gradients(scale, limit=1.0, lr=0.5, **options):
    """Of tensors whose own gradients are 3 and 4 times `scale`, and of one that is not used."""
    tensors = [torch.ones(1, requires_grad=True) for _ in range(3)]
    first, second, _, constant = max_change([*tensors, torch.ones(1)], limit, lr, **options)
    assert first.data_ptr() == tensors[0].data_ptr() and not constant.requires_grad
    (scale * (3 * first + 4 * second)).backward()
    assert tensors[2].grad is None
    return [tensor.grad.item() for tensor in tensors[:2]]


def test_scales_the_gradients_together():
    assert gradients(1.0) == pytest.approx([1.2, 1.6])
    assert gradients(1e30) == pytest.approx([1.2, 1.6])
    assert gradients(1.0, lr=lambda: 1.0) == pytest.approx([0.6, 0.8])
    assert gradients(0.25) == [0.75, 1.0]
    assert gradients(0.0) == [0.0, 0.0]
    assert gradients(1.0, lr=0.0) == gradients(1.0, limit=None) == [3.0, 4.0]
    assert gradients(math.inf) == [math.inf, math.inf]


def test_a_loss_scale_multiplies_the_limit():
    with torch.autocast("cpu", torch.float16):
        assert gradients(8.0, grad_scale=lambda: 8.0) == pytest.approx([9.6, 12.8])
        with pytest.raises(RuntimeError, match="grad_scale"):
            gradients(8.0)


def small_model():
    return nn.Sequential(Embedding(7, 3, sparse=True, max_norm=1.0), nn.LSTM(3, 2))


def test_under_plain_sgd_it_is_the_optimizers_limit():
    plain = small_model()
    wrapped = nn.Sequential(*(MaxChange(layer, 0.01, lr=0.5) for layer in copy.deepcopy(plain)))
    ours = optim.SGD(
        [{"params": layer.parameters(), "component": str(layer)} for layer in plain], 0.5, max_change=0.01
    )
    for model, optimizer in ((plain, ours), (wrapped, torch.optim.SGD(wrapped.parameters(), 0.5))):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.tensor([1, 5, 1, 2]))[0].sum().backward()
            optimizer.step()
    assert set(ours.max_change_stats().limited.values()) == {3}
    assert wrapped[0].module.weight.grad.is_sparse
    assert_matches(wrapped.state_dict(), plain.state_dict())


def test_state_dicts_load_both_ways():
    def layers():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    for wrap in (lambda m: MaxChange(m, 1.0, 0.1), lambda m: nn.Sequential(MaxChange(m[0], 1.0, 0.1), m[1])):
        for source, target in ((layers(), wrap(layers())), (wrap(layers()), layers())):
            source(torch.randn(4, 2))
            target.load_state_dict(source.state_dict())
            assert list(target.state_dict()) == list(source.state_dict())
            assert_matches(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("way", ["compile", "export"])
def test_graphs_keep_the_limit(way):
    model, input = MaxChange(nn.Linear(3, 2), 0.05, 0.5), torch.randn(4, 3)
    expected = torch.autograd.grad(model(input).sum(), list(model.parameters()))
    if way == "compile":
        graph = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(model, (input,)).module()
    torch.testing.assert_close(torch.autograd.grad(graph(input).sum(), list(graph.parameters())), expected)
    assert nn.utils.get_total_norm(expected).item() == pytest.approx(0.1)


def test_opcheck():
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 3), (2,))]
    torch.library.opcheck(torch.ops.fusedrnn.max_change.default, (0.1, tensors))


def test_torch_func_limits_each_sample():
    def loss(weight, sample):
        return max_change(weight, 1.0, 1.0) @ sample

    samples = torch.tensor([[3.0, 4.0], [0.3, 0.4]])
    got = torch.vmap(torch.func.grad(loss), (None, 0))(torch.ones(2), samples)
    assert_matches(got, torch.tensor([[0.6, 0.8], [0.3, 0.4]]))


def test_a_second_derivative_raises_when_it_is_taken():
    weight = torch.tensor([3.0, 4.0], requires_grad=True)
    (grad,) = torch.autograd.grad(max_change(weight, 1.0, 1.0).square().sum(), weight, create_graph=True)
    assert_matches(grad, torch.tensor([0.6, 0.8]))
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("limit", "lr", "message"), [(0, 0.1, "max_change"), (1.0, -0.1, "lr"), (1.0, math.nan, "lr")]
)
def test_bad_settings(limit, lr, message):
    with pytest.raises(ValueError, match=message):
        MaxChange(nn.Linear(1, 1), limit, lr)
    with pytest.raises(ValueError, match=message):
        max_change([torch.ones(1)], limit, lambda: lr)
