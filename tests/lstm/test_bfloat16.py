"""Products in bfloat16 on a CPU. A processor that has none multiplies in float32."""

import copy

import pytest
import torch
from torch import nn

import fusedrnn
from fusedrnn.cpu.runtime import tiles
from fusedrnn.cpu.runtime.matmul import matmul
from tests.helpers.backends import poisoned_memory, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import results
from tests.lstm.test_matmul import operands


def rounded(x):
    return (x.bfloat16() if tiles.TILE.bfloat16 else x).double()


@pytest.mark.parametrize(
    "shape", [(17, 1, 1), (103, 301, 17), (131, 75, 70), (205, 1701, 41), (19, 870, 600)]
)
def test_products_round_their_operands_and_nothing_else(shape):
    terms = torch.rand(shape[1]) < 0.7
    for left, right in operands(*shape):
        with poisoned_memory():
            assert_matches(matmul(left, right, bfloat16=True), rounded(left) @ rounded(right))
            got = matmul(left.where(terms, torch.nan), right, live_depth=terms, bfloat16=True)
        assert_matches(got, rounded(left.where(terms, 0)) @ rounded(right))


def test_rounding_keeps_what_is_not_finite():
    nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # adding to its bits would overflow
    left = torch.tensor([nan, torch.inf, -torch.inf, 1 + 2**-8, 1 + 3 * 2**-8]).repeat(4).view(-1, 1)
    got = matmul(left, torch.ones(1, 1), bfloat16=True)
    torch.testing.assert_close(got.double(), rounded(left), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("H", "B"), [(45, 9), (801, 150)])
@pytest.mark.parametrize("kind", ["LSTM", "Recurrent"])
def test_a_step_rounds_the_state_and_the_weights(kind, H, B):
    """Rows of one step leave a float32 cell that shows the product exactly. The larger one has two slabs."""
    cell, input, hx = nn.LSTMCell(3, H), torch.zeros(3, B, 3), (torch.randn(B, H), torch.randn(B, H))
    module = fusedrnn.Recurrent(cell)
    if kind == "LSTM":
        module = fusedrnn.LSTM(3, H)
        module.load_state_dict({f"{name}_l0": x for name, x in cell.state_dict().items()})
    with running_on("cpu"), torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        _, (_, got) = module(input, tuple(x[None] for x in hx) if kind == "LSTM" else hx, lengths=[1] * B)
    exact = copy.deepcopy(cell).double()
    exact.weight_hh.data = rounded(cell.weight_hh.data)
    assert_matches(got.view(B, H), exact(input[0].double(), (rounded(hx[0]), hx[1].double()))[1])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gradients_under_autocast(kind):
    module = getattr(fusedrnn, kind)(
        21, 37, 2, bidirectional=True, **({"proj_size": 19} if kind == "LSTM" else {})
    )
    input, lengths = torch.randn(7, 11, 21), torch.randint(8, (11,))
    with running_on("reference"):
        expected = results(copy.deepcopy(module).double(), input, lengths=lengths)
    with running_on("cpu"), torch.autocast("cpu", torch.bfloat16):
        assert_matches(results(module, input, lengths=lengths), expected, torch.bfloat16)
