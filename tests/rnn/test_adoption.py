"""What the rest of the library does with `GRU`, `RNN` and `Recurrent`."""

import logging
from unittest import mock

import pytest
import torch
from torch import nn

import fusedrnn
from fusedrnn import optim
from fusedrnn.ops.rnn import choice
from tests.helpers.backends import backends_that_run, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import results


@pytest.mark.parametrize("stock", [nn.GRU(3, 5, batch_first=True), nn.RNN(3, 5, 1, "relu")], ids=str)
def test_convert_and_revert(stock, caplog):
    kind, attributes, input = type(stock), set(vars(stock)), torch.randn(4, 2, 3)
    expected = results(stock, input)
    module = fusedrnn.convert(stock, clip_threshold=1e3, peephole=True)
    assert type(module) is getattr(fusedrnn, kind.__name__) and isinstance(module, kind)
    assert "clip_threshold=1000.0" in repr(module)
    assert f"the model is an nn.{kind.__name__}, which has no peephole" in caplog.text
    with running_on("cpu"):
        assert_matches(results(module, input), expected)
    assert module.clip_stats()["h_l0"].processed == 8
    assert type(fusedrnn.revert(module)) is kind and set(vars(module)) == attributes


class Encoder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input):
        return self.layer(input)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_a_converted_model_can_still_be_scripted(kind):
    model, input = fusedrnn.convert(Encoder(kind(3, 5))), torch.randn(4, 2, 3)
    expected, weight = model(input), model.layer.weight_hh_l0
    with pytest.warns(UserWarning, match=f"replacing fusedrnn.{kind.__name__}"):
        scripted = torch.jit.script(model)
    assert_matches(scripted(input), expected)
    assert scripted.layer.weight_hh_l0 is weight
    with pytest.raises(RuntimeError, match="has no clip_threshold"):
        torch.jit.script(fusedrnn.convert(Encoder(kind(3, 5)), clip_threshold=1.0))


def test_convert_leaves_the_cell_of_a_recurrent(caplog):
    model = nn.Sequential(fusedrnn.Recurrent(nn.LSTMCell(3, 5)))
    with caplog.at_level(logging.INFO, "fusedrnn"):
        assert type(fusedrnn.convert(model)[0].cell) is nn.LSTMCell
    assert "left 0.cell: it is inside a Recurrent" in caplog.text


@pytest.mark.parametrize(("kind", "fewest"), [("GRU", 5), ("RNN", 16)])
def test_auto_leaves_short_calls_to_pytorch_as_explain_says(kind, fewest):
    module, hx = getattr(fusedrnn, kind)(3, 5), torch.zeros(1, 2, 5)
    for steps, backend in ((fewest - 1, "native"), (fewest, "cpu")):
        input = torch.randn(steps, 2, 3)
        with backends_that_run() as ran:
            module(input, hx)
        assert set(ran) == {backend} == {choice.name for choice in fusedrnn.explain(module, input).choices}
    explanation = fusedrnn.explain(module, input[:1], lengths=[1, 1])
    assert explanation == f"layer 0: cpu (PyTorch's own {kind} has no lengths)"


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
@pytest.mark.parametrize("hx", [None, torch.ones(1, 2, 5)], ids=["no state", "state"])
def test_a_repeated_short_call_is_not_described_again(kind, hx):
    module, input = getattr(fusedrnn, kind)(3, 5), torch.randn(1, 2, 3)
    expected = results(module, input, hx)
    with mock.patch.object(choice, "choose", side_effect=AssertionError):
        assert_matches(results(module, input, hx), expected)
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        module(input, torch.ones(1, 3, 5))


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 5)

    def forward(self, input, state):
        return input if state is None else torch.tanh(input + self.mix(state))


def three_layers(**options):
    layers = {"gru": fusedrnn.GRU(3, 5, **options), "rnn": fusedrnn.RNN(5, 5, **options)}
    return nn.ModuleDict(layers | {"own": fusedrnn.Recurrent(Leaky(), **options), "out": nn.Linear(5, 4)})


def gradients(model):
    output = torch.linspace(-1, 1, 24).view(4, 2, 3)
    for name in ("gru", "rnn", "own"):
        output = model[name](output)[0]
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(model.out(output).square().sum(), parameters), strict=True))


@fusedrnn.use_backend("reference")
def test_components_and_report():
    model = three_layers(clip_threshold=1e-6)
    chunks = {group["component"]: group.get("chunks", 1) for group in optim.components(model, per_gate=True)}
    assert chunks == {"gru.gates_l0": 3, "rnn.gates_l0": 1, "own.cell.mix": 1, "out": 1}
    gradients(model)
    rows = [line.split() for line in fusedrnn.report(model).splitlines()[1:]]
    assert [row[3:5] for row in rows] == [["75.0%", "-"]] * 3 + [
        ["-", "-"]
    ]  # no gradient reaches a last state


@pytest.mark.filterwarnings("error:fusedrnn")
def test_natural_gradient_names_what_it_does_not_cover():
    model = three_layers()
    ordinary = gradients(model)
    with pytest.warns(UserWarning, match="ordinary gradients in own"):
        optim.NaturalGradient(model)
    changed = {
        name for name, grad in gradients(model).items() if not torch.allclose(grad, ordinary[name], atol=1e-5)
    }
    assert changed == {name for name in ordinary if not name.startswith("own.")}
    with pytest.raises(ValueError, match="does not cover Recurrent"):
        optim.NaturalGradient(model.own)
