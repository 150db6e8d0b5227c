"""Alone, a ready-made cell behaves as PyTorch's cells do."""

import collections
import io
import re

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import fusedrnn
from fusedrnn import cells

KINDS = {
    "layer_norm_lstm": lambda **where: cells.LayerNormLSTMCell(4, 6, **where),
    "layer_norm_gru": lambda **where: cells.LayerNormGRUCell(4, 6, **where),
    "slstm": lambda **where: cells.SLSTMCell(4, 6, num_heads=3, **where),
    "zoneout": lambda **where: cells.Zoneout(cells.LayerNormLSTMCell(4, 6, **where), 0.25).eval(),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def test_none_is_a_state_of_zeros(make):
    cell, x = make(), torch.randn(3, 4)
    state = cell(x)
    torch.testing.assert_close(state, cell(x, tree_map(torch.zeros_like, state)), rtol=0, atol=0)


def test_an_unbatched_call_is_one_row_of_a_batch(make):
    cell, x = make(), torch.randn(3, 4)
    torch.testing.assert_close(cell(x[1], cell(x[1])), tree_map(lambda state: state[1], cell(x, cell(x))))


def test_an_empty_batch(make):
    assert tree_leaves(make()(torch.zeros(0, 4)))[0].shape == (0, 6)


def test_runs_under_autocast(make):
    cell, x = make(), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        state = cell(x, cell(x))
    torch.testing.assert_close(state, cell(x, cell(x)), rtol=0, atol=4e-2, check_dtype=False)


@pytest.mark.parametrize(
    "input, state",
    [
        ((2, 3, 4), (3, 6)),
        ((), (6,)),
        ((3, 5), (3, 6)),
        ((3, 4), (1, 6)),  # this and the next two would broadcast
        ((3, 4), (3, 1)),
        ((3, 4), (6,)),
        ((4,), (3, 6)),
        ((3, 4), (1, 3, 6)),
    ],
    ids=str,
)
def test_a_wrong_shape_raises_what_pytorchs_cell_raises(make, input, state):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        nn.GRUCell(4, 6)(torch.zeros(input), torch.zeros(state))
    cell = make()
    hx = tree_map(lambda _: torch.zeros(state), cell(torch.zeros(4)))
    with pytest.raises(stock.type, match="Cell: .* got"):
        cell(torch.zeros(input), hx)


def test_a_state_of_the_wrong_form_raises():
    x, h = torch.zeros(2, 4), torch.zeros(2, 6)
    with pytest.raises(RuntimeError, match="hx must have 4 tensors, got 2"):
        cells.SLSTMCell(4, 6)(x, (h, h))
    with pytest.raises(TypeError, match="hx must be a tuple of 2 tensors"):
        cells.LayerNormLSTMCell(4, 6)(x, h)
    with pytest.raises(TypeError, match="hx must be a tensor"):
        cells.LayerNormGRUCell(4, 6)(x, (h, h))


def test_recurrent_passes_on_the_cells_exception(make):
    with pytest.raises(RuntimeError, match=re.escape("a width of 4, got [3, 5]")):
        fusedrnn.Recurrent(make())(torch.zeros(2, 3, 5))


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: cells.SLSTMCell(4, 6, num_heads=4), ValueError, "num_heads .* got 4"),
        (lambda: cells.SLSTMCell(4, 6, num_heads=0), ValueError, "num_heads .* got 0"),
        (lambda: cells.SLSTMCell(4, 6, num_heads=1.5), TypeError, "num_heads .* got 1.5"),
        (lambda: cells.LayerNormGRUCell(4, 0), ValueError, "hidden_size .* got 0"),
        (lambda: cells.LayerNormGRUCell(-1, 6), ValueError, "input_size .* got -1"),
        (lambda: cells.LayerNormLSTMCell(4, 6, eps=0), ValueError, "eps .* got 0"),
        (lambda: cells.Zoneout(nn.GRUCell(4, 6), 1.5), ValueError, "p must .* got 1.5"),
        (lambda: cells.Zoneout(nn.GRUCell(4, 6), -0.1), ValueError, "p must .* got -0.1"),
        (lambda: cells.Zoneout(nn.GRUCell(4, 6), torch.nan), ValueError, "p must .* got nan"),
        (lambda: cells.Zoneout(torch.add, 0.1), TypeError, "cell must be an nn.Module"),
    ],
)
def test_a_bad_argument_is_named_with_its_value(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_reset_parameters_fills_a_cell_made_on_the_meta_device(make):
    cell = make(device="meta", dtype=torch.float64).to_empty(device="cpu")
    for parameter in cell.parameters():
        parameter.data.fill_(torch.nan)
    torch.manual_seed(1)
    cell.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(cell.state_dict(), make(dtype=torch.float64).state_dict(), rtol=0, atol=0)


def test_a_pickle_loads_with_weights_only(make):
    layer, file, x = fusedrnn.Recurrent(make()), io.BytesIO(), torch.randn(3, 4)
    torch.save(layer, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=True).cell(x), layer.cell(x), rtol=0, atol=0)


def test_repr():
    assert repr(cells.LayerNormLSTMCell(4, 6)) == "LayerNormLSTMCell(4, 6)"
    assert repr(cells.LayerNormGRUCell(4, 6, eps=1e-3)) == "LayerNormGRUCell(4, 6, eps=0.001)"
    assert repr(cells.SLSTMCell(4, 6, 2)) == "SLSTMCell(4, 6, num_heads=2)"
    assert "p=0.1" in repr(cells.Zoneout(nn.GRUCell(4, 6), 0.1))


@pytest.mark.parametrize("training", [True, False])
def test_zoneout_of_zero_keeps_nothing_and_of_one_keeps_all(training):
    cell, x, h = nn.GRUCell(4, 6), torch.randn(3, 4), torch.randn(3, 6)
    assert torch.equal(cells.Zoneout(cell, 0).train(training)(x, h), cell(x, h))
    assert torch.equal(cells.Zoneout(cell, 1).train(training)(x, h), h)


def test_zoneout_keeps_a_named_tuple():
    State = collections.namedtuple("State", "h c")

    class Named(nn.LSTMCell):
        def forward(self, input, hx=None):
            return State(*super().forward(input, hx and (hx.h, hx.c)))

    cell, x = cells.Zoneout(Named(4, 6), 0.5), torch.randn(3, 4)
    assert type(cell(x, cell(x))) is State
