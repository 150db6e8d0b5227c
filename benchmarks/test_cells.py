"""Compiled cells beside their loops, stock layers, our own LSTM and, where it is installed, JAX."""

import functools
import importlib.util

import pytest
import torch
from torch import nn

import fusedrnn
from benchmarks import cell_peers
from benchmarks.machine import ON_GPU
from benchmarks.test_lstm import Shape, Stack, agree, training
from fusedrnn import cells
from fusedrnn.cli.check_cases import RungeKuttaCell, loop_over

SPEECH = Shape(200, 8, (80, 256))
SHAPES = {"speech": SPEECH, "ptb": Shape(35, 20, (650, 650)), "narrow": Shape(100, 32, (64, 64))}
LOOP = "a PyTorch loop"
# Under PyTorch's defaults a step of one's own gets no TF32, and nor does its loop.
own_step = pytest.mark.parametrize("precision", ["float32", "float16"] if ON_GPU else ["float32"])


@pytest.fixture
def like(device, precision):
    return {"device": device, "dtype": getattr(torch, precision, torch.float32)}


def sequence(shape, like):
    return torch.randn(shape.T, shape.B, shape.widths[0], **like, requires_grad=True)


def with_jax(step_of, module, input):
    if ON_GPU or not importlib.util.find_spec("jax"):
        return {}
    return {"jax.lax.scan": cell_peers.jax_training(step_of, 2, module, input, upstream=0.1)}


def plain_lstm(shape, input, like):
    """A yardstick that computes something else, and so returns nothing to compare."""
    step = training(Stack([nn.LSTM(*shape.widths, **like)]), input)
    return {"plain nn.LSTM": lambda: step() and None}


def agree_if_comparable(got, expected):
    if expected is not None:
        agree(got, expected)


def test_lstm_cell(race, like, precision, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "allow_tf32", matmul.allow_tf32))
    matmul.allow_tf32 = precision == "tf32"  # as its peer has it
    ours, input = Stack([fusedrnn.Recurrent(nn.LSTMCell(*SPEECH.widths, **like))]), sequence(SPEECH, like)
    built_in = Stack([fusedrnn.LSTM(*SPEECH.widths, **like)])
    built_in[0].load_state_dict({f"{name}_l0": x for name, x in ours[0].cell.state_dict().items()})
    peers = {"fusedrnn.LSTM": training(built_in, input)} | with_jax(cell_peers.jax_lstm, ours, input)
    with fusedrnn.use_backend("triton" if ON_GPU else "cpu"):
        race(
            f"Recurrent(nn.LSTMCell), {SPEECH}",
            training(ours, input),
            peers,
            agree=agree,
            precision=precision,
        )


@own_step
@pytest.mark.parametrize(
    "name", ["speech", pytest.param("auto", marks=pytest.mark.auto)] if ON_GPU else SHAPES
)
def test_layer_norm_lstm(race, like, precision, name):
    shape = SHAPES.get(name, SPEECH)
    cell, input = cells.LayerNormLSTMCell(*shape.widths, **like), sequence(shape, like)
    with torch.no_grad():  # a fresh cell is chaotic, and two ways to round it would drift apart
        cell.gain_hh.fill_(0.3)
    ours = Stack([fusedrnn.Recurrent(cell)])
    peers = {LOOP: training(ours, input, functools.partial(cell_peers.layer_norm_lstm_loop, cell))}
    peers |= plain_lstm(shape, input, like) | with_jax(cell_peers.jax_layer_norm_lstm, ours, input)
    options = {"agree": agree_if_comparable, "graphed": LOOP if ON_GPU else None, "precision": precision}
    race(
        f"layer-norm LSTM, {shape}" + ", through auto" * (name == "auto"),
        training(ours, input),
        peers,
        **options,
        headline=name == "speech",
    )


@pytest.mark.parametrize("option", ["lengths", "grad_window"])
@pytest.mark.parametrize("kind", ["GRU", "layer-norm LSTM"])
def test_steps_that_are_left_out(race, device, kind, option):
    shape = Shape(200, 16, (80, 256))
    if kind == "GRU":
        layer = fusedrnn.GRU(*shape.widths, device=device)
    else:
        layer = fusedrnn.Recurrent(cells.LayerNormLSTMCell(*shape.widths, device=device))
    input = sequence(shape, {"device": device})
    value, words = {
        "lengths": (torch.linspace(shape.T, 0, shape.B).round().long(), "half of the steps padding"),
        "grad_window": ((3 * shape.T // 4, None), "grad_window over a quarter"),
    }[option]
    race(
        f"{kind}, {shape}, {words}",
        training(layer, input, lambda input: layer(input, **{option: value})[0]),
        {"ours without it": training(layer, input, lambda input: layer(input)[0])},
    )


def test_stack_of_cells(race, device):
    ours = fusedrnn.Recurrent.stack(nn.GRUCell, *SPEECH.widths, 2, bidirectional=True).to(device)
    input = sequence(SPEECH, {"device": device})

    def by_hand(input):
        for forward, reverse in ((ours.l0, ours.l0_reverse), (ours.l1, ours.l1_reverse)):
            input = torch.cat([forward(input)[0], reverse(input)[0]], -1)
        return input

    race(
        f"Recurrent.stack(nn.GRUCell), 2 bidirectional layers, {SPEECH}",
        training(ours, input, lambda input: ours(input)[0]),
        {"the same layers wired by hand": training(ours, input, by_hand)},
        agree=agree,
    )


def test_ode(race, device):
    cell, T, B = RungeKuttaCell(64).to(device), 200, 32
    ours, start = fusedrnn.Recurrent(cell), torch.randn(B, 3, device=device)
    step_sizes = torch.full((T, B, 1), 0.02, device=device, requires_grad=True)
    race(
        f"RK4 of a 3-64-3 network, T {T}, B {B}",
        training(ours, step_sizes, lambda input: ours(input, start)[0]),
        {LOOP: training(ours, step_sizes, lambda input: loop_over(cell, input, start))},
        agree=agree,
        graphed=LOOP if ON_GPU else None,
    )


@own_step
@pytest.mark.parametrize("heads", [1, 4])
def test_slstm(race, like, precision, heads):
    cell, input = cells.SLSTMCell(*SPEECH.widths, heads, **like), sequence(SPEECH, like)
    ours = Stack([fusedrnn.Recurrent(cell)])
    peers = {LOOP: training(ours, input, functools.partial(cell_peers.slstm_loop, cell))}
    options = {"agree": agree_if_comparable, "graphed": LOOP if ON_GPU else None, "precision": precision}
    work = f"sLSTM with {heads} head{'s' * (heads > 1)}, {SPEECH}"
    race(work, training(ours, input), peers | plain_lstm(SPEECH, input, like), **options)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_stock_layer(race, like, precision, kind, name):
    shape = SHAPES[name]
    ours, stock = (Stack([getattr(package, kind)(*shape.widths, **like)]) for package in (fusedrnn, nn))
    ours.load_state_dict(stock.state_dict())
    input = sequence(shape, like)
    (choice,) = fusedrnn.explain(ours[0], input).choices
    fields = {
        "backend": choice.name,
        "precision": precision,
        "headline": (kind, name) == ("GRU", "speech"),
    }
    race(
        f"{kind}, {shape}",
        training(ours, input),
        {f"nn.{kind}": training(stock, input)},
        agree=agree,
        graphed=f"nn.{kind}" if ON_GPU else None,
        **fields,
    )
