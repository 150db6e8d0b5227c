"""`convert` and `revert`."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fusedrnn
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches


class Custom(nn.LSTM):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.cell = nn.Embedding(9, 4), nn.LSTM(4, 6, proj_size=4), nn.LSTMCell(4, 4)
        self.custom, self.decoder, self.alias = Custom(4, 4), nn.Linear(4, 9), self.lstm
        self.decoder.weight = self.table.weight
        self.lstm.bias_hh_l0.requires_grad_(False)

    def forward(self, ids):
        self.lstm.flatten_parameters()
        return self.decoder(self.cell(self.custom(self.alias(self.table(ids))[0])[0][-1])[0])


IDS = torch.tensor([[1, 2], [3, 1], [0, 8]])


def trained(model, optimizer, device="cpu"):
    for _ in range(2):
        model(IDS.to(device)).square().sum().backward()  # gradients add up over the two
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return dict(model.named_parameters())


@pytest.mark.parametrize("backend", OURS)
def test_an_existing_optimizer_goes_on_working(backend):
    model = Model()
    stock = copy.deepcopy(model)
    with running_on(backend) as device:
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.5)
        got = trained(fusedrnn.convert(model), optimizer, device)
    assert_matches(got, trained(stock, torch.optim.SGD(stock.parameters(), lr=0.5)))


def test_everything_but_the_classes_stays(caplog):
    model, calls = Model().eval(), []
    model.lstm.register_forward_hook(lambda module, *_: calls.append(isinstance(module, fusedrnn.LSTM)))
    before, attributes, seed = (
        list(model.parameters()),
        [set(vars(m)) for m in model.modules()],
        torch.get_rng_state(),
    )
    with caplog.at_level(logging.INFO, "fusedrnn"):
        assert fusedrnn.convert(model, clip_threshold=3.0) is model
    assert [type(model.table), type(model.cell)] == [fusedrnn.Embedding, fusedrnn.LSTMCell]
    assert isinstance(model.alias, fusedrnn.LSTM) and isinstance(model.custom, fusedrnn.LSTM)
    assert "swapped lstm for fusedrnn.LSTM" in caplog.text and "swapped custom" in caplog.text
    assert "cell is a cell, which has no clip_threshold" in caplog.text
    assert model.lstm.clip_threshold == 3.0 and not model.lstm.training
    assert torch.equal(seed, torch.get_rng_state())
    output = model(IDS)

    assert fusedrnn.revert(model) is model
    torch.testing.assert_close(model(IDS), output)
    assert calls == [True, False] and type(model.lstm) is nn.LSTM
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert [set(vars(m)) for m in model.modules()] == attributes


def test_without_keep_type_an_lstm_compiles_whole_and_a_subclass_stays():
    model, input = Model(), torch.randn(3, 2, 4)
    expected = model.lstm(input)[0]
    with pytest.warns(UserWarning, match="left custom alone"):
        fusedrnn.convert(model, keep_type=False)
    assert [type(model.lstm), type(model.custom)] == [fusedrnn.LSTM, Custom]
    assert_matches(torch.compile(model.lstm, fullgraph=True, backend="eager")(input)[0], expected)
    assert type(fusedrnn.revert(model).lstm) is nn.LSTM


def test_peepholes_warn_and_change_no_result():
    model = Model()
    expected = model(IDS)
    with pytest.warns(UserWarning, match="optimizer"):
        fusedrnn.convert(model, peephole=True)
    assert {"lstm.peephole_l0", "cell.peephole"} < set(model.state_dict())
    torch.testing.assert_close(model(IDS), expected)


@pytest.mark.parametrize(
    ("options", "error"), [({"clip_threshold": 0}, ValueError), ({"dropout": 0.1}, TypeError)]
)
def test_a_bad_option_changes_nothing(options, error):
    model = Model()
    with pytest.raises(error, match=next(iter(options))):
        fusedrnn.convert(model, **options)
    assert type(model.table) is nn.Embedding


@pytest.mark.parametrize(
    ("module", "option"),
    [
        (fusedrnn.LSTM(2, 3, peephole=True), "peephole"),
        (fusedrnn.LSTMCell(2, 3, peephole=True), "peephole"),
        (fusedrnn.LSTM(2, 3, weight_dropout=0.5), "weight_dropout"),
        (fusedrnn.LSTM(2, 3, recurrent_dropout=0.5), "recurrent_dropout"),
        (fusedrnn.Embedding(2, 3, row_dropout=0.5), "row_dropout"),
    ],
)
def test_revert_refuses_what_would_change_the_result(module, option):
    model = nn.Sequential(fusedrnn.LSTM(2, 2), module)
    with pytest.raises(ValueError, match=f"revert 1.*{option}"):
        fusedrnn.revert(model)
    assert type(model[0]) is fusedrnn.LSTM
    if option != "peephole":
        assert type(fusedrnn.revert(model.eval())[1]).__module__.startswith("torch.nn")


def test_a_bare_parametrized_module():
    module, input = parametrizations.weight_norm(nn.LSTM(3, 5), "weight_hh_l0"), torch.randn(4, 2, 3)
    expected = module(input)[0]
    assert isinstance(fusedrnn.convert(module), fusedrnn.LSTM)
    with running_on("cpu"):
        torch.testing.assert_close(module(input)[0], expected)
    parametrize.remove_parametrizations(fusedrnn.revert(module), "weight_hh_l0")
    assert type(module) is nn.LSTM


def test_a_replaced_forward_is_left_alone():
    module = nn.LSTM(3, 5)
    module.forward = module.forward
    with pytest.warns(UserWarning, match="forward method has been replaced"):
        assert type(fusedrnn.convert(module)) is nn.LSTM
