"""The LSTM beside `nn.LSTM`, and beside a PyTorch loop for what that cannot express."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedrnn
from benchmarks.lstm_loop import clipped_loop
from benchmarks.machine import ON_GPU
from tests.helpers.compare import assert_matches


class Shape(NamedTuple):
    T: int
    B: int
    widths: tuple  # of the input, and then the cells of each module
    arguments: dict = {}

    def __str__(self):
        layers, projection = self.arguments.get("num_layers"), self.arguments.get("proj_size")
        cells = f"{layers} × " * bool(layers) + "-".join(map(str, self.widths[1:]))
        extras = f" projected to {projection}" * bool(projection) + ", bidirectional" * (
            "bidirectional" in self.arguments
        )
        return f"T {self.T}, B {self.B}, input {self.widths[0]}, H {cells}{extras}"


SHAPES = {
    "speech": Shape(200, 8, (80, 250)),
    "ptb": Shape(35, 20, (650, 650)),
    "kaldi": Shape(40, 100 if ON_GPU else 32, (40, 1024), {"proj_size": 256}),
    "awd": Shape(70, 80, (400, 1150, 1150, 400) if ON_GPU else (400, 1150)),
    "narrow": Shape(100, 32, (64, 64)),
    "stream": Shape(200, 1, (80, 256)),
    "one-step": Shape(1, 1, (80, 256)),
}
if ON_GPU:
    SHAPES["encoder"] = Shape(500, 32, (80, 250), {"num_layers": 3, "bidirectional": True})
INFERRED = ["stream", "one-step"] if ON_GPU else SHAPES  # on a GPU, each takes seconds to compile
HEADLINES = {"kaldi", "awd", "encoder"}
CLIPPED = {"peephole": True, "clip_threshold": 30.0}


class Stack(nn.ModuleList):
    def forward(self, input, **options):
        for module in self:
            input = module(input, **options)[0]
        return input.data if isinstance(input, PackedSequence) else input


def build(shape, device, precision, **options):
    like = {"device": device, "dtype": getattr(torch, precision, torch.float32)}
    sizes = list(zip(shape.widths, shape.widths[1:], strict=False))
    stock = Stack(nn.LSTM(*pair, **shape.arguments, **like) for pair in sizes)
    ours = Stack(fusedrnn.LSTM(*pair, **shape.arguments, **options, **like) for pair in sizes)
    ours.load_state_dict(stock.state_dict(), strict=False)
    return ours, stock, torch.randn(shape.T, shape.B, shape.widths[0], **like, requires_grad=True)


def training(stack, input, forward=None, **options):
    """Forward and backward, returning the output and the gradients of the input and the first weights."""
    leaves = [input.data if isinstance(input, PackedSequence) else input, *stack.parameters()]
    forward, upstream = forward or stack, None

    def step():
        nonlocal upstream
        output = forward(input, **options)
        if upstream is None:
            upstream = torch.full_like(output, 0.1)
        return output.detach(), *torch.autograd.grad(output, leaves, upstream)[:3]

    return step


def inference(stack, input):
    stack.eval()

    @torch.no_grad()
    def step():
        return (stack(input),)

    return step


def agree(got, expected):
    assert_matches(dict(enumerate(got)), dict(enumerate(expected)), tolerance=3e-2 if ON_GPU else 1e-3)


def beside(name, step, others=None):
    """The arguments of `race` for a stock peer, which on a GPU is timed in a CUDA graph too."""
    return {"peers": {name: step} | (others or {}), "agree": agree, "graphed": name if ON_GPU else None}


def facts(stack, input, precision, passes=3):
    """Backward has two products for each of forward's. Only the matrix products count as arithmetic."""
    rows = len(input.data) if isinstance(input, PackedSequence) else input.shape[0] * input.shape[1]
    weights = sum(weight.numel() for name, weight in stack.named_parameters() if "weight" in name)
    choices = set()
    with torch.set_grad_enabled(passes > 1):
        for module in stack:
            choices.update(fusedrnn.explain(module, input).choices)
            input = module(input)[0]
    return {
        "backend": "+".join(sorted({choice.name for choice in choices})),
        "reasons": sorted({choice.reason for choice in choices}),
        "precision": precision,
        "flops": 2 * passes * rows * weights,
    }


@pytest.mark.parametrize("name", SHAPES)
def test_training(race, device, precision, name):
    ours, stock, input = build(SHAPES[name], device, precision)
    race(
        f"LSTM, {SHAPES[name]}",
        training(ours, input),
        **beside("nn.LSTM", training(stock, input)),
        **facts(ours, input, precision),
        headline=name in HEADLINES,
    )


if ON_GPU:  # on a CPU every row runs through `auto`

    @pytest.mark.auto
    @pytest.mark.parametrize("name", ["encoder", "kaldi", "awd", "speech", "ptb"])
    def test_auto(race, device, name):
        ours, stock, input = build(SHAPES[name], device, "float16")
        sides = training(ours, input), {"nn.LSTM": training(stock, input)}
        race(f"LSTM, {SHAPES[name]}, through auto", *sides, agree=agree, **facts(ours, input, "float16"))


@pytest.mark.parametrize("name", INFERRED)
def test_inference(race, device, precision, name):
    ours, stock, input = build(SHAPES[name], device, precision)
    race(
        f"LSTM, {SHAPES[name]}, inference",
        inference(ours, input),
        **beside("nn.LSTM", inference(stock, input)),
        **facts(ours, input, precision, 1),
    )


@pytest.mark.parametrize("name", ["speech", "ptb", "kaldi"])
def test_peepholes_and_clip(race, device, precision, name):
    ours, stock, input = build(SHAPES[name], device, precision, **CLIPPED)
    twin = copy.deepcopy(ours)

    def loop(input):
        (layer,) = twin
        weights = (
            layer.weight_ih_l0,
            layer.weight_hh_l0,
            layer.bias_ih_l0 + layer.bias_hh_l0,
            layer.peephole_l0,
        )
        return clipped_loop(
            input, None, layer.clip_threshold, *weights, getattr(layer, "weight_hr_l0", None)
        )[0]

    race(
        f"LSTM, {SHAPES[name]}, peepholes and clip",
        training(ours, input),
        **beside("plain nn.LSTM", training(stock, input), {"a PyTorch loop": training(twin, input, loop)}),
        **facts(ours, input, precision),
    )


def test_packed(race, device, precision):
    shape = SHAPES["speech"]._replace(arguments={"bidirectional": True})
    ours, stock, input = build(shape, device, precision)
    packed = pack_padded_sequence(input.detach(), torch.linspace(shape.T, shape.T // 2, shape.B).long())
    packed.data.requires_grad_()
    sides = training(ours, packed), {"nn.LSTM": training(stock, packed)}
    race(
        f"LSTM, {shape}, packed",
        *sides,
        agree=agree,
        **facts(ours, packed, precision),
    )


@pytest.mark.parametrize("name", ["speech", "kaldi"])
def test_grad_window(race, device, precision, name):
    ours, _, input = build(SHAPES[name], device, precision, **CLIPPED)
    half, whole = training(ours, input, grad_window=(len(input) // 2, None)), training(ours, input)
    torch.testing.assert_close(half()[0], whole()[0])
    work = f"LSTM, {SHAPES[name]}, peepholes and clip, grad_window over half"
    race(work, half, {"ours without it": whole}, **facts(ours, input, precision, 2))


def test_cell(race, device):
    stock, ours = nn.LSTMCell(80, 256, device=device), fusedrnn.LSTMCell(80, 256, device=device)
    ours.load_state_dict(stock.state_dict())
    input, *hx = (torch.randn(8, width, device=device) for width in (80, 256, 256))
    with torch.no_grad():
        sides = (lambda: ours(input, hx)), {"nn.LSTMCell": lambda: stock(input, hx)}
        (choice,) = fusedrnn.explain(ours, input).choices
        race("LSTMCell, B 8, input 80, H 256, inference", *sides, agree=agree, backend=choice.name)
