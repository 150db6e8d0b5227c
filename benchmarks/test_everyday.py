"""Calls on a CPU that are unlike a training batch: streaming, ragged input, 16 bits, and random shapes."""

import copy
import importlib.util
import io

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

STREAM_STEPS = 50
STREAMED = {
    "LSTM, input 80, H 256": lambda: nn.LSTM(80, 256),
    "LSTM, input 80, H 1024 projected to 256": lambda: nn.LSTM(80, 1024, proj_size=256),
    "GRU, input 80, H 256": lambda: nn.GRU(80, 256),
}


def streaming(module, frames):
    @torch.no_grad()
    def run():
        state = None
        for frame in frames:
            output, state = module(frame, state)
        return (output,)

    return run


def onnx_runtime(stock, frames):
    """The stock module, exported with its state as inputs and outputs."""
    import onnxruntime

    zeros = (torch.zeros(1, 1, stock.hidden_size),) * (2 if stock.mode == "LSTM" else 1)
    names, file = ["input", "h", "c"][: 1 + len(zeros)], io.BytesIO()
    example = frames[0], zeros if stock.mode == "LSTM" else zeros[0]
    torch.onnx.export(stock, example, file, input_names=names, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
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
    race(
        work,
        ours,
        peers,
        agree=agree,
        headline=name == next(iter(STREAMED)) and "Streaming an LSTM, one step a call, on one thread",
    )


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
