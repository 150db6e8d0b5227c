"""What `explain` and `convert` say about a whole model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fusedrnn


class Masked(nn.LSTM):
    def forward(self, input, lengths):
        return super().forward(input, lengths=lengths)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
        self.lstm, self.masked = fusedrnn.LSTM(8, 8, 2, peephole=True), fusedrnn.convert(Masked(8, 8))
        self.stack = fusedrnn.Recurrent.stack(nn.GRUCell, 8, 4, bidirectional=True)
        self.stock, self.cell, self.spare = nn.GRU(8, 8), nn.GRUCell(8, 8), fusedrnn.GRU(8, 8)

    def forward(self, input, *, lengths):
        x, _ = self.lstm(self.lstm(self.norm(input))[0])
        x, _ = self.stack(self.masked(x, lengths)[0])
        return self.cell(self.stock(x)[0][-1])


def test_each_recurrent_layer_is_listed_and_nothing_changes():
    model, input = Model(), torch.randn(5, 3, 8)
    before, kinds = copy.deepcopy(model.state_dict()), [type(each) for each in model.modules()]
    seed = torch.get_rng_state()
    explanation = fusedrnn.explain(model, input, lengths=[5, 2, 3])
    lstm = fusedrnn.explain(model.lstm, input).choices
    (masked,) = fusedrnn.explain(model.masked, input, lengths=[5, 2, 3]).choices
    assert explanation.splitlines() == [
        f"lstm, layer 0: {lstm[0]}",
        f"lstm, layer 1: {lstm[1]}",
        f"masked: {masked}",
        "stack.l0: cpu (the step compiled)",
        "stack.l0_reverse: cpu (the step compiled)",
        "stock: native (it is a stock layer: see fusedrnn.convert)",
        "cell: native (it is a stock cell: fusedrnn.Recurrent would fuse a loop over it)",
        "spare: not called",
    ]
    assert "lengths" in masked.reason
    assert dict(zip(explanation.names, explanation.choices, strict=True))["masked"] == masked
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(seed, torch.get_rng_state()) and kinds == [type(each) for each in model.modules()]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: parametrizations.weight_norm(fusedrnn.GRU(8, 8), "weight_hh_l0"), (5, 3, 8)),
        (lambda: fusedrnn.convert(nn.LSTM(8, 8)), (5, 3, 8)),
        (lambda: fusedrnn.LSTMP(8, 8, 4), (5, 3, 8)),
        (lambda: fusedrnn.LSTMCell(8, 8), (3, 8)),
    ],
)
def test_a_layer_has_the_same_choice_in_a_model(make, shape):
    layer, input = make(), torch.randn(shape)
    assert fusedrnn.explain(nn.Sequential(layer), input).choices == fusedrnn.explain(layer, input).choices


def test_a_call_that_fails_leaves_the_classes_as_they_were():
    model = Model()
    with pytest.raises(TypeError, match="lengths"):
        fusedrnn.explain(model, torch.randn(5, 3, 8))
    assert type(model.lstm) is fusedrnn.LSTM
    with pytest.raises(TypeError, match="the arguments of a call"):
        fusedrnn.explain(model)


def test_a_model_with_no_recurrent_layer_is_pointed_to_recurrent():
    model = nn.Linear(2, 2)
    explanation = fusedrnn.explain(model, torch.ones(2))
    assert "fusedrnn.Recurrent" in explanation and explanation.choices == ()
    with pytest.warns(UserWarning, match="nothing to swap.*fusedrnn.Recurrent"):
        fusedrnn.convert(model)


@pytest.mark.filterwarnings("error")
def test_converting_twice_is_quiet():
    assert isinstance(fusedrnn.convert(fusedrnn.convert(nn.GRU(2, 2))), fusedrnn.GRU)
