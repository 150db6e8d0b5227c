"""`revert`, on a model whose code gives a layer keywords that the stock layer lacks."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fusedrnn
from tests.helpers.compare import assert_matches


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.layers = fusedrnn.LSTM(4, 4), nn.ModuleList([fusedrnn.GRU(4, 4), fusedrnn.RNN(4, 4)])


class Direct(Base):
    @torch.no_grad()
    def forward(self, input, lengths):
        return self.lstm(input, lengths=lengths)[0]


class Looping(Base):
    def forward(self, input, resets):
        for _, (layer, reset) in enumerate(zip(self.layers, resets, strict=True)):
            input, _ = layer(input, reset=reset)


class Indexing(Base):
    def forward(self, input):
        return [self.layers[i].forward(input, grad_window=(1, None)) for i in range(2)]


class Subclass(nn.LSTM):
    def forward(self, input, lengths):
        return super().forward(input, lengths=lengths)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Direct, "0.lstm, since Direct.forward passes it lengths=.*pack_padded_sequence"),
        (Looping, "0.layers.0, since Looping.forward passes it reset=.*once for each sequence"),
        (Indexing, "0.layers.0, .* grad_window=.*leave it out"),
        (lambda: fusedrnn.convert(Subclass(4, 4)), "0, since Subclass.forward passes it lengths="),
    ],
)
def test_it_raises_with_the_remedy_and_changes_nothing(make, message):
    model = nn.Sequential(make())
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=f"cannot revert {message}"):
        fusedrnn.revert(model)
    assert [type(module) for module in model.modules()] == kinds


def test_it_warns_if_only_some_calls_would_fail():
    class Streaming(Direct):
        def step(self, frame):
            return self.lstm(frame)[0]

    with pytest.warns(UserWarning, match="lstm can fail after revert.*pack_padded_sequence"):
        assert type(fusedrnn.revert(Streaming()).lstm) is nn.LSTM


def test_it_warns_if_there_is_no_source():
    exec(
        "class Typed(Base):\n def forward(self, x, n): return self.lstm(x, lengths=n)",
        scope := {"Base": Base},
    )
    with pytest.warns(UserWarning, match="Typed.forward may pass it lengths="):
        fusedrnn.revert(scope["Typed"]())


@pytest.mark.filterwarnings("error:a call of")
def test_the_keyword_of_another_module_is_no_obstacle():
    class Pooling(nn.ModuleDict):
        def forward(self, input, lengths):
            return self["pool"](self["lstm"](input)[0], lengths=lengths)

    model = Pooling({"lstm": fusedrnn.LSTM(4, 4), "pool": Packing(4, 4)})
    assert type(fusedrnn.revert(model).lstm) is nn.LSTM


class Packing(nn.LSTM):
    def forward(self, input, lengths):
        packed = pack_padded_sequence(input, lengths=lengths, enforce_sorted=False)
        return pad_packed_sequence(super().forward(packed)[0])


@pytest.mark.filterwarnings("error:a call of")
def test_a_subclass_may_have_lengths_of_its_own():
    model, input = Direct(), torch.randn(5, 2, 4)
    model.lstm = Packing(4, 4)
    expected = fusedrnn.convert(model)(input, [3, 5])
    assert_matches(fusedrnn.revert(model)(input, [3, 5]), expected)


@pytest.mark.filterwarnings("error:a call of", "ignore:.*deprecated")
def test_the_remedy_leads_to_a_quantized_model():
    class Packed(Base):
        def forward(self, input, lengths):
            packed, _ = self.lstm(pack_padded_sequence(input, lengths=lengths, enforce_sorted=False))
            return pad_packed_sequence(packed, total_length=len(input))[0]

    model, input = Packed(), torch.randn(5, 2, 4)
    expected = model.lstm(input, lengths=[3, 4])[0]
    quantized = torch.ao.quantization.quantize_dynamic(fusedrnn.revert(model), {nn.LSTM})
    assert isinstance(quantized.lstm, torch.ao.nn.quantized.dynamic.LSTM)
    assert_matches(quantized(input, [3, 4]), expected, tolerance=0.1)  # the weights have 8 bits
