"""`convert` keeps types, and its options reach a subclass or raise."""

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
    model = fusedrnn.convert(copy.deepcopy(stock), clip_threshold=1e6)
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
    model, file = fusedrnn.convert(Model(), bptt_steps=2), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for twin in (loaded, copy.deepcopy(model)):
        assert [type(m) for m in twin.modules()] == [type(m) for m in model.modules()]
        assert_all_match(results(twin), results(model))
    for layer in model.layers:
        assert type(layer)(2, 3, bptt_steps=5).bptt_steps == 5


def test_an_lstm_loads_with_weights_only():
    module, file = fusedrnn.convert(nn.LSTM(3, 5)), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    assert type(torch.load(file, weights_only=True)) is type(module)


def test_a_parametrized_subclass():
    module, input = parametrizations.weight_norm(DoublingLSTM(3, 5), "weight_hh_l0"), torch.randn(4, 2, 3)
    expected = module(input)
    with running_on("cpu"):
        assert_all_match(fusedrnn.convert(module)(input), expected)
    assert not isinstance(fusedrnn.revert(module), fusedrnn.LSTM) and isinstance(module, DoublingLSTM)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_under_compile(allow_rnn):
    model = fusedrnn.convert(nn.Sequential(nn.Tanh(), nn.LSTM(3, 5)), clip_threshold=1.0)
    input, graphs = torch.randn(4, 2, 3), []
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn), running_on("cpu"):
        got = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)(input)
    assert_all_match(got, model(input))
    assert any("fusedrnn.scan" in code for code in graphs) == allow_rnn


def test_a_subclass_with_a_name_of_ours_is_left_alone():
    module = DoublingLSTM(3, 5)
    module.weight_dropout = 0.5
    with pytest.warns(UserWarning, match="left the model alone.*its own weight_dropout"):
        fusedrnn.convert(module)
    assert type(module) is DoublingLSTM and module.weight_dropout == 0.5


def test_warnings_name_what_was_left_and_the_option_that_reached_nothing():
    model = nn.ModuleDict({"mine": DoublingLSTM(3, 5), "cell": nn.GRUCell(3, 5), "gru": nn.GRU(3, 5)})
    with pytest.warns(UserWarning) as caught:
        fusedrnn.convert(model, keep_type=False, row_dropout=0.5)
    mine, cell, option = (str(each.message) for each in caught)
    assert "left mine" in mine and "keep_type=False" in mine and "left cell" in cell
    assert option.endswith("no module that has row_dropout")


@pytest.mark.parametrize("stock", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.Embedding, nn.EmbeddingBag])
def test_a_converted_model_is_initialised_by_type(stock):
    model = fusedrnn.convert(nn.Sequential(stock(3, 4, device="meta"))).to_empty(device="cpu")
    assert isinstance(model[0], getattr(fusedrnn, stock.__name__))
    for module in model.modules():
        for weight in module.parameters() if isinstance(module, stock) else ():
            nn.init.constant_(weight, 0.25)
    assert all(weight.eq(0.25).all() for weight in model.parameters())


def with_attributes(module, **attributes):
    vars(module).update(attributes)
    return module


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (with_attributes(DoublingLSTM(3, 5), weight_dropout=0.5), {"bptt_steps": 2}),
        (with_attributes(nn.GRU(3, 5), forward=print), {"bptt_steps": 2}),
        (Scaled(3, 5), {"keep_type": False, "row_dropout": 0.5}),
        (fusedrnn.Recurrent(nn.LSTMCell(3, 5)), {"peephole": True}),
    ],
    ids=["a name of ours", "a replaced forward", "keep_type=False", "inside a Recurrent"],
)
def test_an_option_for_a_module_that_must_be_left_alone_raises(module, options):
    model = nn.Sequential(nn.LSTM(3, 3), module)
    with pytest.raises(ValueError, match=f"cannot give 1.* {list(options)[-1]}"):
        fusedrnn.convert(model, **options)
    assert type(model[0]) is nn.LSTM


class NamesItsBase(nn.LSTM):
    def forward(self, input):
        return nn.LSTM.forward(self, input)[0]


class NamesItsBaseToo(nn.GRU):
    def forward(self, input):
        return super().forward(input)[0] + nn.GRU.forward(self, input)[0]


class ByHand(nn.RNN):
    def forward(self, input):
        return (input @ self.weight_ih_l0.T).cumsum(0)


class CellByHand(nn.LSTMCell):
    def forward(self, input):
        return input @ self.weight_ih.T


class IndexesItsTable(nn.Embedding):
    def forward(self, input):
        return self.weight[input.argmax(-1)]


@pytest.mark.filterwarnings("ignore:peephole=True added")
@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (NamesItsBase, "bptt_steps", 2),
        (NamesItsBaseToo, "clip_threshold", 1.0),
        (ByHand, "weight_dropout", 0.5),
        (CellByHand, "peephole", True),
        (IndexesItsTable, "row_dropout", 0.5),
    ],
)
def test_a_subclass_that_goes_round_our_forward_raises_only_with_an_option(kind, option, value):
    stock, input = kind(3, 5), torch.randn(4, 2, 3)
    assert_all_match(fusedrnn.convert(copy.deepcopy(stock))(input), stock(input))
    module = fusedrnn.convert(copy.deepcopy(stock), **{option: value}).eval()
    if option != "peephole":  # no other option acts in inference
        with torch.no_grad():
            assert_all_match(module(input), stock(input))
    with pytest.raises(RuntimeError, match=f"{option} cannot reach {kind.__name__}"):
        module.train()(input)


class Flexible(nn.GRU):
    """Calls itself, takes an empty sequence, and has a second entry that names its base."""

    def forward(self, input, hx):
        if input.dim() == 2:
            return self(input[:, None], hx)
        if len(input) == 0:
            return input.new_zeros(0, 1, self.hidden_size), hx
        return super().forward(input, self.permute_hidden(hx, None))

    def encode(self, input):
        return nn.GRU.forward(self, input)


def test_each_call_of_a_subclass_is_judged_by_itself():
    module, hx = fusedrnn.convert(Flexible(3, 5), bptt_steps=2), torch.randn(1, 1, 5)
    input = torch.randn(4, 3, requires_grad=True)
    module(input, hx)[1].sum().backward()
    assert input.grad.any(1).tolist() == [False, False, True, True]
    assert module(input[:0], hx)[1] is hx
    with pytest.raises(RuntimeError, match="bptt_steps cannot reach Flexible"):
        module.encode(input)


def test_a_subclass_with_an_option_compiles_whole():
    table = fusedrnn.convert(Scaled(9, 4), row_dropout=1.0)
    torch.compiler.reset()
    assert not torch.compile(table, fullgraph=True, backend="aot_eager")(IDS).any()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_converted_model_is_exported_and_traced():
    model = fusedrnn.convert(Model(), clip_threshold=0.01)
    for program in (torch.export.export(model, (IDS,)).module(), torch.jit.trace(model, IDS)):
        assert_all_match(results(program), results(model))
