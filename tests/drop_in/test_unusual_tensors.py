"""Tensors that no kernel can read by address give the results that plain ones give."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedrnn
from fusedrnn import functional
from tests.helpers.backends import backends_that_run, running_on
from tests.helpers.compare import assert_all_match

pytestmark = pytest.mark.filterwarnings("ignore:fusedrnn is running this scan as a Python loop")


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        outer = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        outer.inner = inner
        return outer

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(Wrapper, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, Wrapper, op(*args, **kwargs))


def zeros(x):
    """As autograd makes them, with no memory. This is a view, and so its address is not even zero."""
    return torch._efficientzerotensor(2, *x.shape)[1]


def negated(x):
    return torch._neg_view(-x)


def plain(x):
    return x.inner if isinstance(x, Wrapper) else torch.zeros(x.shape) + x


def natural(module):
    fusedrnn.optim.NaturalGradient(module)
    return module


class Loss(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.randn(4, 4)), function

    def forward(self, x):
        return self.function(x, self.weight)


IDS = torch.arange(600).view(30, 20) % 4
LATTICES = torch.zeros(5, 1, dtype=torch.int32), torch.full((5,), 2), torch.full((5,), 1)
MODULES = {
    "LSTM": lambda: fusedrnn.LSTM(4, 6, clip_threshold=0.5),
    "natural gradient": lambda: natural(fusedrnn.LSTM(4, 6, peephole=True)),
    "LSTMP": lambda: fusedrnn.LSTMP(4, 6, 3),
    "GRU": lambda: fusedrnn.GRU(4, 6, clip_threshold=0.5),
    "scan": lambda: fusedrnn.Recurrent(nn.GRUCell(4, 6)),
    "embedding": lambda: Loss(lambda x, w: functional.embedding(IDS, x[:4, 0] @ w)),
    "bag": lambda: Loss(lambda x, w: functional.embedding_bag(IDS, x[:4, 0] @ w)),
    "clip": lambda: Loss(lambda x, w: functional.clip_gradient(x @ w, 0.1)),
    "max-change": lambda: Loss(lambda x, w: functional.max_change(x @ w, 0.1, 1.0)),
    "cross-entropy": lambda: Loss(
        lambda x, w: functional.linear_cross_entropy(x, torch.cat([w, torch.randn(30_000, 4)]), IDS[:5, :2])
    ),
    "transducer": lambda: Loss(
        lambda x, w: functional.rnnt_loss((x @ w)[:, :, None].repeat(1, 1, 2, 1), *LATTICES)
    ),
    "joiner": lambda: Loss(lambda x, w: functional.rnnt_joint_loss(x, x, w, w[0], *LATTICES)),
}


@pytest.mark.parametrize("where", ["input", "gradient"])
@pytest.mark.parametrize("kind", [Wrapper, zeros, negated])
@pytest.mark.parametrize("name", MODULES)
def test_both_passes(name, kind, where):
    def results(unusual):
        torch.manual_seed(0)
        module, input = MODULES[name](), torch.randn(5, 2, 4)
        output = tree_leaves(module(unusual(input) if where == "input" else input))[0]
        grad = torch.randn(output.shape)
        grad = unusual(grad) if where == "gradient" else grad
        return [*map(plain, [output.detach(), *torch.autograd.grad(output, list(module.parameters()), grad)])]

    assert_all_match(results(kind), results(lambda x: plain(kind(x))))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "scan"])
def test_wrapped_resets(name):
    module, input, reset = MODULES[name](), torch.randn(5, 2, 4), torch.eye(5, 2).roll(2, 0).bool()
    assert_all_match(plain(module(input, reset=Wrapper(reset))[0].detach()), module(input, reset=reset)[0])


@pytest.mark.parametrize("kind", [Wrapper, zeros, negated])
@torch.no_grad()
def test_the_state_of_a_repeated_step(kind):
    module, input, state = fusedrnn.GRU(4, 6), torch.randn(1, 2, 4), kind(torch.randn(1, 2, 6))
    expected = module(input, plain(state))[0]
    assert_all_match(plain(module(input, state)[0]), expected)


def test_kernels_that_were_asked_for_refuse_a_subclass():
    with fusedrnn.use_backend("cpu"), pytest.raises(fusedrnn.BackendError, match="Wrapper"):
        fusedrnn.LSTM(4, 6)(Wrapper(torch.randn(5, 2, 4)))


@pytest.mark.parametrize("kind", [Wrapper, zeros, negated])
@pytest.mark.parametrize("max_change", [None, 1e6])
def test_an_optimizers_gradient(kind, max_change):
    ours, grad = nn.Parameter(torch.randn(100)), kind(torch.randn(100))
    stock = copy.deepcopy(ours)
    ours.grad, stock.grad = grad, plain(grad)
    fusedrnn.optim.Adam([ours], lr=0.1, weight_decay=0.1, max_change=max_change).step()
    torch.optim.Adam([stock], lr=0.1, weight_decay=0.1).step()
    assert_all_match(ours, stock)


@pytest.mark.parametrize("max_change", [None, 1e6])
def test_parameters_that_overlap_lose_no_step(max_change):
    weight = torch.zeros(300, 200)
    tied = [nn.Parameter(x) for x in (weight, weight.T, weight[100:])]
    for param in tied:
        param.grad = torch.ones_like(param)
    with backends_that_run() as ran:
        fusedrnn.optim.SGD(tied, lr=1.0, max_change=max_change).step()
    assert ran == ["reference"] and weight[:100].eq(-2).all() and weight[100:].eq(-3).all()


def test_parameters_side_by_side_keep_the_kernels():
    params = [nn.Parameter(x) for x in torch.zeros(3, 10)]
    for param in params:
        param.grad = torch.ones(10)
    with running_on("cpu"):
        fusedrnn.optim.SGD(params, lr=1.0).step()
    assert all(param.eq(-1).all() for param in params)


def test_jagged_ids():
    ids = torch.nested.nested_tensor([torch.randint(50, (n,)) for n in (40, 50)], layout=torch.jagged)
    table = fusedrnn.Embedding(50, 4, row_dropout=1e-9)
    table(ids).values().sum().backward()
    assert_all_match(table.weight.grad[:, 0], ids.values().bincount(minlength=50).float())
