"""The options of `GRU` and `RNN`, against a loop over PyTorch's own cells that knows nothing of our code."""

import functools
import re

import pytest
import torch
from torch import nn

import fusedrnn
from fusedrnn.ops.scan import graphs
from tests.helpers.backends import OURS, device_of, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import random_state, results, results_on, twins

T, B, H = 6, 3, 5
RESET = torch.tensor([[0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1]]).T.bool()
CELLS = {"GRU": torch.gru_cell, "RNN_TANH": torch.rnn_tanh_cell, "RNN_RELU": torch.rnn_relu_cell}


def limited(grad, threshold, clip_mode):
    if clip_mode == "value":
        return grad.clamp(-threshold, threshold)
    return grad * (threshold / grad.norm()).clamp(max=1)


def row_by_row(
    stock,
    input,
    hx,
    lengths=(T,) * B,
    reset=None,
    grad_window=(0, T),
    bptt_steps=T,
    clip_threshold=None,
    clip_mode="joint",
    grad_scale=1,
):
    """A layer with two directions, one row and one step at a time."""
    output, last = input.new_zeros(T, B, 2, H), hx.clone()
    for row, length in enumerate(lengths):
        for direction, weights in enumerate(stock.all_weights):
            state = hx[direction, row, None]
            for t in reversed(range(length)) if direction else range(length):
                later = t + direction  # the later of the two steps that the state passes between
                if later < length and reset is not None and reset[later, row]:
                    state = torch.zeros_like(state)
                if 0 < later < length and later % bptt_steps == 0:
                    state = state.detach()
                with torch.set_grad_enabled(grad_window[0] <= t < grad_window[1]):
                    state = CELLS[stock.mode](input[t, row, None], state, *weights)
                output[t, row, direction], state = state[0], state.clone()
                if clip_threshold and state.requires_grad:
                    state.register_hook(lambda grad: limited(grad, clip_threshold * grad_scale, clip_mode))
            last[direction, row] = state[0]
    return output.flatten(2), last


CASES = {  # the module's options, and the call's
    "lengths": ({}, {"lengths": [4, 0, 6]}),
    "reset": ({}, {"reset": RESET}),
    "window": ({}, {"grad_window": (2, 5)}),
    "truncation": ({"bptt_steps": 2}, {}),
    "clip": ({"clip_threshold": 0.5}, {}),
    "split clip": ({"clip_threshold": 0.25, "clip_mode": "split", "grad_scale": 2.0}, {}),
    "value clip": ({"clip_threshold": 0.2, "clip_mode": "value"}, {}),
    "all": (
        {"clip_threshold": 0.5, "bptt_steps": 3},
        {"lengths": [5, 2, 6], "reset": RESET, "grad_window": (1, 6)},
    ),
}


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(("kind", "case"), [*(("GRU", case) for case in CASES), ("RNN", "all")])
def test_each_option(kind, case, backend):
    (options, call), extra = CASES[case], {"nonlinearity": "relu"} if kind == "RNN" else {}
    ours, stock = twins(3, H, kind=kind, bidirectional=True, options=options, **extra)
    input, hx = torch.randn(T, B, 3), random_state(ours, B)
    expected = results(stock, input, hx, call=functools.partial(row_by_row, stock), **options, **call)
    for row, length in enumerate(call.get("lengths", ())):
        input[length:, row] = torch.nan
    got, counts = results_on(backend, ours, input, hx, **call)
    assert_matches(got, expected)
    assert list(counts) == (["h_l0", "h_l0_reverse"] if "clip_threshold" in options else [])
    if case in ("clip", "split clip"):
        assert all(0 < each.clipped <= each.processed == T * B for each in counts.values())


@pytest.mark.parametrize(
    ("backend", "option"),
    [
        *((backend, "recurrent_dropout") for backend in OURS),
        *((x, "weight_dropout") for x in (*OURS, "native")),
    ],
)
def test_dropping_everything_that_enters_weight_hh_leaves_the_carry(backend, option):
    ours, stock = twins(3, H, kind="GRU", options={option: 1.0})
    input, hx = torch.randn(3, B, 3), random_state(ours, B)
    assert_matches(results_on(backend, ours.eval(), input, hx)[0], results(stock, input, hx))
    nn.init.zeros_(stock.weight_hh_l0).requires_grad_(False)
    expected = results(stock, input, hx) | {"grad of weight_hh_l0": torch.zeros(3 * H, H)}
    assert_matches(results_on(backend, ours.train(), input, hx)[0], expected)


@pytest.mark.parametrize("backend", (*OURS, "native"))
def test_autocast_gives_its_dtype_and_takes_the_state_back(backend):
    (ours, stock), input = twins(3, H, kind="GRU"), torch.randn(3, B, 3)
    with torch.autocast(device_of(backend), torch.bfloat16):
        got = results_on(backend, ours, input)[0]
        with running_on(backend) as device:
            _, streamed = ours.to(device)(input[2:].to(device), ours(input[:2].to(device))[1])
    assert got["output"].dtype == got["h_n"].dtype == torch.bfloat16
    assert_matches(got, results(stock, input), torch.bfloat16)
    assert_matches(streamed, got["h_n"], torch.bfloat16)


def test_a_size_of_layer_is_compiled_once():
    module = fusedrnn.GRU(3, H, bidirectional=True)
    # What a loss reaches is worked out on a graph of its own, once for all sizes.
    results(fusedrnn.GRU(3, H + 1, bidirectional=True), torch.randn(4, 3, 3), lengths=[1, 4, 2])
    graphs._forward_schedule.cache_clear()
    graphs._compile.cache_clear()
    with running_on("cpu"):
        with torch.inference_mode():
            module(torch.randn(2, 1, 3))
        results(module, torch.randn(4, 3, 3), lengths=[1, 4, 2])
    assert graphs._compile.cache_info().misses == 1


@pytest.mark.parametrize("kind", [fusedrnn.GRU, fusedrnn.RNN])
@pytest.mark.parametrize(
    ("name", "value"),
    [("clip_mode", "norm"), ("clip_threshold", 0), ("bptt_steps", 1.5), ("recurrent_dropout", 1.5)],
)
def test_bad_option(kind, name, value):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(repr(value))}"):
        kind(3, H, **{name: value})
