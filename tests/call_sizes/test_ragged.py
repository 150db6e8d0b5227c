"""Packed input of very different lengths, which runs in buckets."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fusedrnn
from benchmarks.machine import peak_megabytes
from fusedrnn.ops.scan import buckets
from fusedrnn.ops.scan.layout import layout_of
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import random_state, results, results_on, with_peepholes

LENGTHS = [2, 9, 1, 5, 1, 2, 4]
LAYERS = {
    "LSTM": lambda: fusedrnn.LSTM(3, 8, 2, bidirectional=True, proj_size=5, peephole=True),
    "limits": lambda: fusedrnn.LSTM(3, 8, clip_threshold=0.5, bptt_steps=3, weight_dropout=0.5),
    "GRU": lambda: fusedrnn.GRU(3, 8, bidirectional=True, clip_threshold=0.5),
}


def small_buckets():
    return mock.patch.multiple(buckets, _CALL_TOKENS=0, _STEP_TOKENS={"cpu": 1, "gpu": 1})


def packed(lengths, width):
    return pack_sequence([torch.randn(n, width) for n in lengths], enforce_sorted=False)


def test_only_lengths_that_differ_widely_are_divided():
    def found(lengths):
        return [(x.rows.start, x.steps) for x in buckets.buckets_of(layout_of(packed(lengths, 1), False, ""))]

    assert found([1500] + [15] * 199) == [(0, 1500), (1, 15)]
    assert found([200, 185, 171, 157, 142, 128, 114, 100]) == found([50] * 300) == []
    with small_buckets():
        assert found(LENGTHS) == [(0, 9), (1, 5), (3, 2), (5, 1)]


@pytest.mark.parametrize("grad_window", [None, (3, 7)])
@pytest.mark.parametrize(
    ("backend", "name"), [*(("cpu", name) for name in LAYERS), ("reference", "limits"), ("triton", "limits")]
)
def test_buckets_change_no_result(backend, name, grad_window):
    module, input = with_peepholes(LAYERS[name]()), torch.randn(9, 7, 3)
    options = {"hx": random_state(module, 7), "pack": LENGTHS, "grad_window": grad_window}
    torch.manual_seed(1)
    expected, expected_counts = results_on(backend, module, input, **options)
    torch.manual_seed(1)
    with small_buckets():
        got, counts = results_on(backend, module, input, **options)
    assert_matches(got, expected)
    assert counts == expected_counts


class WithAMaskForEachRow(nn.GRUCell):
    def forward(self, input, state):
        return super().forward(input, state) * self.mask[: len(input)]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, WithAMaskForEachRow])
@pytest.mark.parametrize("has_state", [False, True])
def test_a_cell_of_the_users_own(kind, has_state):
    module, input = fusedrnn.Recurrent(kind(3, 7), reverse=True, clip_threshold=0.5), torch.randn(9, 7, 3)
    module.cell.mask, hx = torch.rand(20, 7), None
    if has_state:
        hx = (torch.randn(7, 7), torch.randn(7, 7)) if kind is nn.LSTMCell else torch.randn(7, 7)
    with running_on("reference"):
        expected = results(copy.deepcopy(module), input, hx, pack=LENGTHS)
    with small_buckets(), running_on("cpu"), mock.patch.object(module, "_run", wraps=module._run) as run:
        assert_matches(results(module, input, hx, pack=LENGTHS), expected)
    assert run.call_count == (1 if kind is WithAMaskForEachRow else 4)


class Around(nn.GRUCell):
    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__(3, 7)
        self.before, self.after = before, after

    def forward(self, input, state):
        return self.after(super().forward(self.before(input), state))


TABLE = torch.linspace(0, 1, 20)[:, None]
# Each cell, and the number of buckets in which it runs.
USES_OF_THE_BATCH = {
    "squeezes": (lambda: Around(after=lambda h: h * h.mean(1, keepdim=True).squeeze().unsqueeze(1)), 1),
    "branches on one row": (lambda: Around(after=lambda h: h if len(h) == 1 else h / 2), 1),
    "divides by the rows": (lambda: Around(lambda x: x.cumsum(1) / len(x)), 1),
    "slices a table": (lambda: Around(lambda x: x * TABLE.exp()[: len(x)]), 1),
    "scales a weight by the rows": (lambda: Around(lambda x: x * (TABLE[5] / len(x))), 1),
    "computes a weight": (lambda: Around(lambda x: x * TABLE[5].exp()), 4),
    "reshapes": (lambda: Around(lambda x: x.view(len(x), 3, 1).cumsum(1).view(len(x), 3)), 4),
}


@pytest.mark.parametrize("use", USES_OF_THE_BATCH)
def test_a_cell_that_depends_on_the_batch_size_gets_the_whole_batch(use):
    make, calls = USES_OF_THE_BATCH[use]
    module, input = fusedrnn.Recurrent(make()), torch.randn(9, 7, 3)
    with running_on("reference"):
        expected = results(copy.deepcopy(module), input, pack=LENGTHS)
    with small_buckets(), running_on("cpu"), mock.patch.object(module, "_run", wraps=module._run) as run:
        assert_matches(results(module, input, pack=LENGTHS), expected)
    assert run.call_count == calls


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (lambda: fusedrnn.cells.Zoneout(nn.GRUCell(3, 7), 0.5), 4),
        (lambda: Around(nn.Dropout(0.5)), 4),
        (lambda: Around(lambda x: x * torch.rand(len(x), 3)), 4),
        (lambda: Around(lambda x: x * torch.rand(3)), 1),
    ],
)
def test_a_draw_that_all_rows_share_keeps_them_together(make, calls):
    module = fusedrnn.Recurrent(make())
    with small_buckets(), running_on("cpu"), mock.patch.object(module, "_run", wraps=module._run) as run:
        module(packed(LENGTHS, 3))
    assert run.call_count == calls


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("training", [False, True])
def test_memory_follows_the_tokens(kind, training):
    stock, input = getattr(nn, kind)(64, 128), packed([500] + [20] * 127, 64)

    def peak(module):
        def step():
            with torch.set_grad_enabled(training):
                loss = module(input)[0].data.sum()
            if training:
                loss.backward()

        return peak_megabytes(step, torch.device("cpu"))

    with running_on("cpu"):
        ours = peak(fusedrnn.convert(copy.deepcopy(stock)))
    assert ours < 1.5 * peak(stock)
