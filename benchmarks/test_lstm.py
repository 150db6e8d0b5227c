"""The LSTM beside `nn.LSTM`, and beside a PyTorch loop for what that cannot express."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedrnn
from benchmarks.lstm_loop import clipped_loop

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
SHAPES = {  # T, B, and nn.LSTM's arguments
    "speech": (200, 8, {"input_size": 80, "hidden_size": 250}),
    "ptb": (35, 20, {"input_size": 650, "hidden_size": 650}),
    "kaldi": (40, 32, {"input_size": 40, "hidden_size": 1024, "proj_size": 256}),
    "awd": (70, 80, {"input_size": 400, "hidden_size": 1150}),
    "narrow": (100, 32, {"input_size": 64, "hidden_size": 64}),
    "stream": (200, 1, {"input_size": 80, "hidden_size": 256}),
    "one-step": (1, 1, {"input_size": 80, "hidden_size": 256}),
}
CLIPPED = {"peephole": True, "clip_threshold": 30.0}


def build(shape, device, options=None, **extra):
    T, B, arguments = SHAPES[shape]
    stock = nn.LSTM(**arguments, **extra, device=device)
    ours = fusedrnn.LSTM(**arguments, **extra, **(options or {}), device=device)
    ours.load_state_dict(stock.state_dict(), strict=False)
    return ours, stock, torch.randn(T, B, stock.input_size, device=device, requires_grad=True)


def training(module, input, forward=None, **options):
    """Forward and backward, returning the output and the recurrent weights' gradient."""
    leaf = input.data if isinstance(input, PackedSequence) else input

    def step():
        module.zero_grad()
        leaf.grad = None
        output = (forward or module)(input, **options)[0]
        output = output.data if isinstance(output, PackedSequence) else output
        output.sum().mul(0.1).backward()
        return output.detach(), module.weight_hh_l0.grad

    return step


def inference(module, input):
    @torch.no_grad()
    def step():
        return (module(input)[0],)

    return step


def agreed(ours, peers):
    for peer in peers.values():
        for got, expected in zip(ours(), peer(), strict=True):
            assert (got - expected).abs().max() <= 1e-2 * expected.abs().max()
    return ours, peers


def backend(module, input, **options):
    return fusedrnn.explain(module, input, **options).split()[2]


@pytest.mark.parametrize("mode", [training, inference])
@pytest.mark.parametrize("shape", SHAPES)
def test_plain(race, device, shape, mode):
    ours, stock, input = build(shape, device)
    rounds = {"awd": 5, "one-step": 500}.get(shape, 15)
    race(
        *agreed(mode(ours, input), {"nn.LSTM": mode(stock, input)}),
        rounds=rounds,
        backend=backend(ours, input),
    )


@pytest.mark.parametrize("shape", ["speech", "ptb", "kaldi"])
def test_peepholes_and_clip(race, device, shape):
    ours, stock, input = build(shape, device, CLIPPED)
    twin = copy.deepcopy(ours)
    peers = {
        "plain nn.LSTM": training(stock, input),
        "loop": training(twin, input, lambda x: clipped_loop(twin, x)),
    }
    race(*agreed(training(ours, input), peers), backend=backend(ours, input))


def test_packed(race, device):
    ours, stock, input = build("speech", device, bidirectional=True)
    packed = pack_padded_sequence(input.detach(), torch.linspace(200, 100, 8).long())
    packed.data.requires_grad_()
    race(*agreed(training(ours, packed), {"nn.LSTM": training(stock, packed)}), backend=backend(ours, packed))


@pytest.mark.parametrize("shape", ["speech", "kaldi"])
def test_grad_window(race, device, shape):
    ours, _, input = build(shape, device, CLIPPED)
    half, whole = training(ours, input, grad_window=(len(input) // 2, None)), training(ours, input)
    torch.testing.assert_close(half()[0], whole()[0])
    race(half, {"ours without it": whole}, backend=backend(ours, input))
