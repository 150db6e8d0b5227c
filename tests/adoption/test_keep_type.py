"""`convert(keep_type=True)`, and the warnings of `convert`."""

import abc
import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_all_match


class Doubling(abc.ABC, nn.RNNBase):
    def forward(self, input):
        return super().forward(2 * input)


class DoublingLSTM(Doubling, nn.LSTM):
    pass


class DoublingGRU(Doubling, nn.GRU):
    pass


class Scaled(nn.Embedding):
    def forward(self, input):
        return 3 * super().forward(input)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = Scaled(9, 4)
        self.layers = nn.ModuleList([nn.LSTM(4, 4), DoublingLSTM(4, 4), DoublingGRU(4, 4)])

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x)[0]
        return x


IDS = torch.tensor([[1, 2], [3, 1], [0, 8]])


def results(model):
    output = model(IDS)
    return [output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))]


def test_subclasses_keep_their_methods_and_reach_the_kernels():
    stock = Model()
    model = fusedrnn.convert(copy.deepcopy(stock), keep_type=True, clip_threshold=1e6)
    assert all(isinstance(a, type(b)) for a, b in zip(model.modules(), stock.modules(), strict=True))
    with running_on("cpu"):
        got = results(model)
    assert_all_match(got, results(stock))
    assert all(layer.clip_stats() for layer in model.layers)

    fusedrnn.revert(model)
    assert [(type(m), set(vars(m))) for m in model.modules()] == [
        (type(m), set(vars(m))) for m in stock.modules()
    ]


def test_they_are_copied_pickled_and_built_again():
    model, file = fusedrnn.convert(Model(), keep_type=True, bptt_steps=2), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for twin in (loaded, copy.deepcopy(model)):
        assert [type(m) for m in twin.modules()] == [type(m) for m in model.modules()]
        assert_all_match(results(twin), results(model))
    for layer in model.layers:
        assert type(layer)(2, 3, bptt_steps=5).bptt_steps == 5


def test_an_lstm_loads_with_weights_only():
    module, file = fusedrnn.convert(nn.LSTM(3, 5), keep_type=True), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    assert type(torch.load(file, weights_only=True)) is type(module)


def test_a_parametrized_subclass():
    module, input = parametrizations.weight_norm(DoublingLSTM(3, 5), "weight_hh_l0"), torch.randn(4, 2, 3)
    expected = module(input)
    with running_on("cpu"):
        assert_all_match(fusedrnn.convert(module, keep_type=True)(input), expected)
    assert not isinstance(fusedrnn.revert(module), fusedrnn.LSTM) and isinstance(module, DoublingLSTM)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_under_compile(allow_rnn):
    model = fusedrnn.convert(nn.Sequential(nn.Tanh(), nn.LSTM(3, 5)), keep_type=True, clip_threshold=1.0)
    input, graphs = torch.randn(4, 2, 3), []
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn), running_on("cpu"):
        got = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)(input)
    assert_all_match(got, model(input))
    assert any("fusedrnn.lstm" in code for code in graphs) == allow_rnn


def test_a_subclass_with_a_name_of_ours_is_left_alone():
    module = DoublingLSTM(3, 5)
    module.weight_dropout = 0.5
    with pytest.warns(UserWarning, match="left the model alone.*its own weight_dropout"):
        fusedrnn.convert(module, keep_type=True)
    assert type(module) is DoublingLSTM and module.weight_dropout == 0.5


def test_warnings_name_what_was_left_and_the_option_that_reached_nothing():
    model = nn.ModuleDict({"mine": DoublingLSTM(3, 5), "cell": nn.GRUCell(3, 5), "gru": nn.GRU(3, 5)})
    with pytest.warns(UserWarning) as caught:
        fusedrnn.convert(model, peephole=True, clip_threshold=1.0)
    mine, cell, option = (str(each.message) for each in caught)
    assert "left mine" in mine and "keep_type=True" in mine and "left cell" in cell
    assert option.endswith("no module that has peephole")
