"""Inference over many steps, which runs in pieces."""

import copy
from unittest import mock

import pytest
import torch

import fusedrnn
from benchmarks.machine import peak_megabytes
from fusedrnn.ops.scan import pieces
from fusedrnn.records.calls import Layer, LayerInputs, Parameters, ScanCall
from fusedrnn.records.scan import ScanOptions
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import map_state, random_case, states_of


@pytest.mark.parametrize(
    ("backend", "kind", "seed"),
    [("cpu", "LSTM", seed) for seed in range(24)]
    + [("cpu", "GRU", seed) for seed in range(4)]
    + [("triton", "LSTM", seed) for seed in range(4)],
)
@torch.no_grad()
def test_pieces_change_no_result(backend, kind, seed):
    module, input, hx, options = random_case(seed, kind=kind, sizes=(3, 21), rows=(2, 7), most_steps=14)

    def run(device):
        torch.manual_seed(1)
        state = None if hx is None else map_state(lambda x: x.to(device), hx)
        output, state = copy.deepcopy(module).to(device)(input.to(device), state, **options)
        return dict(enumerate([output, *states_of(state)]))

    with running_on(backend) as device:
        expected = run(device)
        with (
            mock.patch.object(pieces, "piece_steps", return_value=3),
            mock.patch("fusedrnn.ops.rnn.short.applies", return_value=False),
            mock.patch("fusedrnn.dispatch.short_calls.recall", return_value=None),
        ):
            assert_matches(run(device), expected)


def test_pieces_are_even_and_repay_packing_the_weights():
    def piece_steps(T, inputs):
        """For a layer whose input's product has 1,024 columns."""
        weights = Parameters(torch.empty(1).expand(1024, inputs), torch.empty(1).expand(1024, 0))
        given = LayerInputs([torch.empty(0)], torch.empty(0), (), None, [weights])
        step, options = Layer.of("RNN_TANH", given).text(), ScanOptions(0, T)
        return pieces.piece_steps(ScanCall(step, given.flat(), None, T, 1, options, torch.float32, "cpu"))

    assert piece_steps(10, 1) == 10
    assert piece_steps(10_000, 1) < 2 * piece_steps(100_000, 1) < 4000
    assert piece_steps(10_000, 1 << 14) == 10_000


@pytest.mark.parametrize(("backend", "kind"), [("cpu", "LSTM"), ("triton", "LSTM"), ("triton", "GRU")])
@torch.no_grad()
def test_a_state_is_not_rounded_between_pieces(backend, kind):
    with running_on(backend) as device:
        module = getattr(fusedrnn, kind)(3, 20, bidirectional=True, device=device, dtype=torch.float16)
        input = torch.randn(6, 2, 3, device=device, dtype=torch.float16)
        expected = module(input)
        with mock.patch.object(pieces, "piece_steps", return_value=1):
            torch.testing.assert_close(module(input), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fusedrnn.LSTM(40, 128, peephole=True),
        lambda: fusedrnn.LSTM(40, 64, bidirectional=True, batch_first=True),
        lambda: fusedrnn.GRU(40, 128),
        lambda: fusedrnn.Recurrent(fusedrnn.cells.LayerNormLSTMCell(40, 128)),
    ],
)
@torch.no_grad()
def test_little_is_held_beside_the_output(make):
    module, input = make(), torch.randn(3000, 16, 40)
    input = input.transpose(0, 1).contiguous() if module.batch_first else input
    with running_on("cpu"):
        assert peak_megabytes(lambda: module(input), torch.device("cpu")) < 2 * 3000 * 16 * 128 * 4 / 1e6
