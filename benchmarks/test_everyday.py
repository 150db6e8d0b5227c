"""Calls on a CPU that are unlike a training batch: streaming, ragged input, 16 bits, and random shapes."""

import copy
import functools
import importlib.util
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fusedrnn
from benchmarks import results_file, sweep
from benchmarks.machine import ON_GPU
from benchmarks.test_lstm import SHAPES, Stack, agree, build, inference, training
from tests.helpers.compare import assert_matches

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's figures")

STREAM_STEPS, LONG_STREAM_STEPS = 50, 200
LOOP = "a PyTorch loop"
STREAMED = {
    "LSTM, input 80, H 256": lambda: nn.LSTM(80, 256),
    "LSTM, input 80, H 1024 projected to 256": lambda: nn.LSTM(80, 1024, proj_size=256),
    "GRU, input 80, H 256": lambda: nn.GRU(80, 256),
}


class SummingCell(nn.GRUCell):
    """A running sum along the state does not compile."""

    def forward(self, input, hx=None):
        return super().forward(input, hx).cumsum(1) / self.hidden_size


CELLS = {
    "layer-norm LSTM": lambda: fusedrnn.cells.LayerNormLSTMCell(128, 128),
    "nn.GRUCell": lambda: nn.GRUCell(128, 128),
    "a cell that does not compile": lambda: SummingCell(128, 128),
}


def streaming(module, frames):
    @torch.no_grad()
    def run():
        state = None
        for frame in frames:
            output, state = module(frame, state)
        return (output,)

    return run


def through_stream(layer, frames):
    stream = fusedrnn.Stream(layer)

    def run():
        stream.state = None
        for frame in frames:
            output = stream(frame)
        return (output,)

    return run


def onnx_runtime(stock, frames, threads=1):
    """The stock module, exported with its state as inputs and outputs."""
    import onnxruntime

    zeros = (torch.zeros(1, 1, stock.hidden_size),) * (2 if stock.mode == "LSTM" else 1)
    names, file = ["input", "h", "c"][: 1 + len(zeros)], io.BytesIO()
    example = frames[0], zeros if stock.mode == "LSTM" else zeros[0]
    torch.onnx.export(stock, example, file, input_names=names, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session, arrays = onnxruntime.InferenceSession(file.getvalue(), options), [x.numpy() for x in frames]

    def run():
        state = [x.numpy() for x in zeros]
        for frame in arrays:
            output, *state = session.run(None, dict(zip(names, (frame, *state), strict=True)))
        return (torch.from_numpy(output),)

    return run


@pytest.mark.parametrize("name", STREAMED)
def test_streaming(one_thread, race, name):
    stock, frames = STREAMED[name]().eval(), torch.randn(STREAM_STEPS, 1, 1, 80).unbind()
    peers = {f"nn.{stock.mode}": streaming(stock, frames)}
    if importlib.util.find_spec("onnxruntime") and not stock.proj_size:  # ONNX's LSTM has no projection
        peers["ONNX Runtime"] = onnx_runtime(stock, frames)
    ours = streaming(fusedrnn.convert(copy.deepcopy(stock)), frames)
    work = f"{name}, B 1, inference, {STREAM_STEPS} calls of one step on one thread"
    race(work, ours, peers, agree=agree)


@pytest.fixture(params=["one thread", "all threads"])
def threads(request):
    if request.param == "one thread":
        request.getfixturevalue("one_thread")
    return request.param


@pytest.mark.parametrize("name", [name for name in STREAMED if "projected" not in name])
def test_stream(threads, race, name):
    stock, frames = STREAMED[name]().eval(), torch.randn(LONG_STREAM_STEPS, 1, 1, 80).unbind()
    peers = {f"nn.{stock.mode}": streaming(stock, frames)}
    if importlib.util.find_spec("onnxruntime"):
        peers["ONNX Runtime"] = onnx_runtime(stock, frames, torch.get_num_threads())
    ours = through_stream(fusedrnn.convert(copy.deepcopy(stock)), frames)
    work = f"Stream of {name}, B 1, {LONG_STREAM_STEPS} calls of one step on {threads}"
    race(work, ours, peers, agree=agree, headline=stock.mode == "LSTM" and threads == "one thread")


def test_stream_of_a_cell(threads, race):
    cell, frames = CELLS["layer-norm LSTM"](), torch.randn(LONG_STREAM_STEPS, 1, 128).unbind()

    @torch.no_grad()
    def calling_the_cell():
        state = None
        for frame in frames:
            state = cell(frame, state)
        return state[:1]

    work = f"Stream of a layer-norm LSTM, input 128, H 128, B 1, {len(frames)} calls of one step on {threads}"
    race(
        work,
        through_stream(fusedrnn.Recurrent(cell), frames),
        {"calling the cell": calling_the_cell},
        agree=agree,
    )


def plain_loop(cell, input, state):
    outputs = []
    for frame in input:
        state = cell(frame, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs), state


@pytest.mark.parametrize("steps", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("name", CELLS)
def test_short_calls_of_a_cell(one_thread, race, name, steps):
    cell, pieces = CELLS[name](), torch.randn(STREAM_STEPS, steps, 1, 128).unbind()
    work = f"{name}, input 128, H 128, B 1, inference, {STREAM_STEPS} calls of T {steps} on one thread"
    peers = {LOOP: streaming(functools.partial(plain_loop, cell), pieces)}
    with warnings.catch_warnings():
        if "not compile" in name:
            warnings.filterwarnings("ignore", "fusedrnn is running this scan as a Python loop")
        race(work, streaming(fusedrnn.Recurrent(cell), pieces), peers, agree=agree)


@pytest.mark.filterwarnings("ignore:fusedrnn is running this scan as a Python loop")
def test_training_a_step_that_does_not_compile(race):
    cell, input = SummingCell(64, 64), torch.randn(50, 8, 64)

    def step(run):
        return lambda: torch.autograd.grad(run(input, None)[0].square().sum(), list(cell.parameters()))

    sides = step(fusedrnn.Recurrent(cell)), {LOOP: step(functools.partial(plain_loop, cell))}
    race("a cell that does not compile, T 50, B 8, input 64, H 64", *sides, agree=agree)


def test_ragged(race):
    stock, input = Stack([nn.LSTM(64, 128)]), pack_sequence([torch.randn(n, 64) for n in [1500] + [15] * 199])
    sides = inference(fusedrnn.convert(copy.deepcopy(stock)), input), {"nn.LSTM": inference(stock, input)}
    race(
        "LSTM, input 64, H 128, packed: one row of 1,500 steps and 199 of 15, inference", *sides, agree=agree
    )


def test_long_inference(race):
    stock, input = Stack([nn.LSTM(40, 256)]), torch.randn(2000, 16, 40)
    sides = inference(fusedrnn.convert(copy.deepcopy(stock)), input), {"nn.LSTM": inference(stock, input)}
    race("LSTM, T 2000, B 16, input 40, H 256, inference with an output of 33 MB", *sides, agree=agree)


@pytest.mark.parametrize("name", ["awd", "speech"])
def test_autocast(race, device, name):
    def step(stack):
        return training(stack, input, torch.autocast("cpu", torch.bfloat16)(stack))

    def roughly(got, expected):
        assert_matches(dict(enumerate(got)), dict(enumerate(expected)), torch.bfloat16)

    ours, stock, input = build(SHAPES[name], device, "float32")
    race(
        f"LSTM, {SHAPES[name]}, under bfloat16 autocast", step(ours), {"nn.LSTM": step(stock)}, agree=roughly
    )


def test_sweep(request, device):
    """Its figures are the worst and the median ratio, so it has no row."""
    found = sweep.summary(sweep.FIRST_UNSEEN_SEED)
    if request.config.option.results:
        results_file.save(request.config.option.results, device, sweep=found)
