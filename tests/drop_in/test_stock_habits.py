"""Things that programs do to stock modules, and so do to ours."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import fusedrnn
from tests.drop_in.test_keep_type import IDS, Model
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_all_match

LAYERS = {
    "LSTM": lambda: fusedrnn.LSTM(4, 6, peephole=True),
    "GRU": lambda: fusedrnn.GRU(4, 6, clip_threshold=1.0),
    "Recurrent": lambda: fusedrnn.Recurrent(nn.GRUCell(4, 6)),
}
OTHERS = {
    "LSTMP": lambda: fusedrnn.LSTMP(4, 6, 3),
    "LSTMCell": lambda: fusedrnn.LSTMCell(4, 6, peephole=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_weights_after_functional_call(name):
    module, input = LAYERS[name](), torch.randn(5, 2, 4)
    expected = module(input)[0]
    doubled = torch.func.functional_call(module, {key: 2 * p for key, p in module.named_parameters()}, input)
    assert not torch.allclose(doubled[0], expected)
    assert_all_match(module(input)[0], expected)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_states_can_be_detached_in_place(name, grad):
    module, input = (LAYERS | OTHERS)[name](), torch.randn(5, 2, 4)
    for _ in range(2):  # a repeated call may take a shorter way
        with torch.set_grad_enabled(grad), running_on("cpu"):
            states = module(input[0]) if name == "LSTMCell" else module(input)[1]
        assert not any(state.detach_().requires_grad for state in tree_leaves(states))


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_resets_as_numbers(name, grad):
    module, input, done = LAYERS[name](), torch.randn(5, 2, 4), torch.eye(5, 2).roll(2, 0)
    with torch.set_grad_enabled(grad), running_on("cpu"):
        for numbers in (0.5 * done, -2 * done, 256 * done.long()):
            assert_all_match(module(input, reset=numbers), module(input, reset=done.bool()))


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.cell = nn.EmbeddingBag(9, 4), nn.LSTMCell(4, 4)

    def forward(self, ids):
        return self.cell(self.bag(ids))[0]


@pytest.mark.parametrize("kind", [Model, Tables])
def test_symbolic_trace(kind):
    model = fusedrnn.convert(kind())
    traced = torch.fx.symbolic_trace(model)
    for each in (traced, pickle.loads(pickle.dumps(traced))):
        with running_on("cpu", also=["native"]):
            got = each(IDS[:2])
        assert_all_match(got, model(IDS[:2]))


@pytest.mark.parametrize(("name", "gates"), [("LSTM", 4), ("GRU", 3), ("Recurrent", 3)])
def test_arithmetic_is_counted(name, gates):
    with FlopCounterMode(display=False) as counter:
        LAYERS[name]()(torch.randn(5, 2, 4), torch.zeros(2, 6) if name == "Recurrent" else None)
    assert counter.get_total_flops() == 2 * 5 * 2 * gates * 6 * (4 + 6)


@pytest.mark.parametrize(
    "kind",
    [fusedrnn.LSTM, fusedrnn.LSTMCell, fusedrnn.LSTMP, fusedrnn.Embedding, fusedrnn.EmbeddingBag],
)
def test_torchscript_is_told_what_to_do(kind):
    with pytest.raises(RuntimeError, match=f"cannot compile fusedrnn's {kind.__name__}.*revert"):
        torch.jit.script(nn.Sequential(kind(4, 6)))
