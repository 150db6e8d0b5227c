"""On a CPU, a step with narrow rows and no product has vectors across its rows."""

from unittest import mock

import pytest
import torch

from fusedrnn.cpu import scan as cpu
from fusedrnn.cpu.runtime.vectors import LANES
from fusedrnn.cpu.scan import narrow
from tests.helpers.backends import running_on
from tests.scan import oracle
from tests.scan.cells import Problem, leaves
from tests.scan.checks import assert_compiles_and_matches, scan

T, B = 11, 2 * LANES + 3  # neither is a whole number of blocks
OPTIONS = {
    "plain": {},
    "masks": {
        "reverse": True,
        "lengths": [(5 * b) % (T + 1) for b in range(B)],
        "reset": torch.arange(T * B).view(T, B) % 5 == 0,
    },
    "truncation": {"grad_window": (1, 10), "bptt_steps": 3, "clip_threshold": 1.0},
}


@pytest.fixture(autouse=True)
def without_the_engine():
    with mock.patch.object(cpu, "run_loops", side_effect=AssertionError("the engine ran")):
        yield


def returns(g, x, p):
    g = x + 0.9 * g
    return g, g


def biquad(z, x, p):
    b0, b1, b2, a1, a2 = p["shared"][:5] / 3
    y = b0 * x + z[:, 0]
    return torch.stack([b1 * x - a1 * y + z[:, 1], b2 * x - a2 * y], 1), y


def mixing(h, x, p):
    """It reads a few columns of wide tensors, moves columns, and sums them."""
    W = h.shape[1]
    h = torch.tanh(h.roll(1, 1) * p["shared"][3 : 3 + W] + x[:, 6 : 6 + W] * p["own"][:, :1])
    return h - h.mean(1, keepdim=True) / 2, (h * p["own"][:, 2 : 2 + W], h.square().sum(1))


def maker(step, state_row, input_row, rows=B, steps=T):
    def make(dtype, device):
        torch.manual_seed(0)
        given = torch.randn(rows, *state_row), torch.randn(steps, rows, *input_row)
        p = leaves({"shared": torch.randn(10), "own": torch.randn(rows, 9)}, dtype)
        return Problem(lambda h, x: step(h, x, p), *leaves(given, dtype), p)

    return make


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("step", "row"), [(returns, ()), (biquad, (2,))])
def test_filters(step, row, options):
    assert_compiles_and_matches("cpu", maker(step, row, ()), **OPTIONS[options])


@pytest.mark.parametrize("width", range(1, 8))
def test_each_width(width):
    options = OPTIONS[list(OPTIONS)[width % 3]]
    assert_compiles_and_matches("cpu", maker(mixing, (width,), (6 + width,)), **options)


@pytest.mark.parametrize(("rows", "steps"), [(1, 1), (2, 4), (LANES, 5), (2 * LANES - 1, 8)])
def test_any_batch_and_length(rows, steps):
    assert_compiles_and_matches("cpu", maker(biquad, (2,), (), rows, steps), reverse=True)


def test_a_rows_bits_depend_on_neither_its_block_nor_the_threads(request):
    def run(x):
        with running_on("cpu"):
            return scan(lambda g, x: returns(g, x.tanh(), None), torch.zeros(x.shape[1]), x)[1]

    x, threads = torch.randn(T, B), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    with mock.patch.object(narrow, "_TOKENS_PER_THREAD", 1):
        together = run(x)
    assert torch.equal(together, torch.cat([run(row) for row in x.split(1, 1)], 1))


def test_a_nan_stays_in_its_row():
    x = torch.randn(T, B, 3)
    x[2, 1, 0] = torch.nan

    def step(h, x):
        return (h + x).sum(1, keepdim=True) / 4 + x, h

    with running_on("cpu"):
        got = scan(step, torch.zeros(B, 3), x)
    torch.testing.assert_close(got, oracle.loop(step, torch.zeros(B, 3), x), equal_nan=True)
