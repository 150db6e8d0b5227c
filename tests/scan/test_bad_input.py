"""A mistake raises before any kernel runs, and says what was wrong."""

import re
import traceback

import pytest
import torch
from torch import nn

import fusedrnn
from tests.helpers.backends import backends_that_run
from tests.scan.checks import scan
from tests.scan.forms import Membrane

T, B, H = 7, 3, 5


@pytest.fixture(autouse=True, params=["auto", "reference"])
def _no_kernel_runs(request):
    with fusedrnn.use_backend(request.param), backends_that_run() as ran:
        yield
    assert "cpu" not in ran


def assert_raises_with(call, *parts):
    """A part is text, or a shape, which may be written with any brackets."""
    with pytest.raises((TypeError, ValueError)) as error:
        call()
    for part in parts:
        assert (part if isinstance(part, str) else ", ".join(map(str, part))) in str(error.value)


BAD_STEPS = {
    "wider": (lambda h, x: (torch.cat([h, x], 1), h), (B, H), (B, 2 * H)),
    "narrower": (lambda h, x: (h[:, :1], h), (B, H), (B, 1)),
    "fewer_rows": (lambda h, x: (h[:1], h), (B, H), (1, H)),
    "dtype": (lambda h, x: (h.double(), h), "float32", "float64"),
    "form": (lambda h, x: ((h, x), h), "state"),
    "no_output": (lambda h, x: h + x, "state"),
}


@pytest.mark.parametrize("name", BAD_STEPS)
def test_step_that_changes_its_state(name):
    step, *parts = BAD_STEPS[name]
    assert_raises_with(lambda: scan(step, torch.zeros(B, H), torch.zeros(T, B, H)), *parts)


@pytest.mark.parametrize("shape", [(T - 1, B, H), (T, B + 1, H), (T, 1, H)])
def test_inputs_that_disagree(shape):
    inputs = torch.zeros(T, B, H), torch.zeros(shape)
    assert_raises_with(lambda: scan(lambda h, x: (h + sum(x), h), inputs[0][0], inputs), (T, B, H), shape)


@pytest.mark.parametrize("shape", [(B + 1, H), (1, H), (1, B, H)])
def test_hx_with_the_wrong_rows(shape):
    layer = fusedrnn.Recurrent(nn.GRUCell(4, H))
    assert_raises_with(lambda: layer(torch.zeros(T, B, 4), torch.zeros(shape)), shape, str(B))


def test_hx_with_the_wrong_width():
    with pytest.raises((RuntimeError, ValueError), match=f"{H + 1}.*{H}|{H}.*{H + 1}"):
        fusedrnn.Recurrent(nn.GRUCell(4, H))(torch.zeros(T, B, 4), torch.zeros(B, H + 1))


def test_cell_that_cannot_take_none_asks_for_hx():
    assert_raises_with(lambda: fusedrnn.Recurrent(nn.Bilinear(4, H, H))(torch.zeros(T, B, 4)), "hx")


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [1, 2]},
        {"lengths": [1, 2, T + 1]},
        {"lengths": [1.0, 2.0, 3.0]},
        {"reset": torch.zeros(B, T, dtype=torch.bool)},
        {"reset": [[0] * B] * T},
        {"grad_window": (3, 2)},
        {"bptt_steps": 0},
        {"clip_threshold": -1.0},
        {"clip_mode": "split", "clip_threshold": 1.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_option(options):
    state, inputs = torch.zeros(B, H), torch.zeros(T, B, H)
    assert_raises_with(lambda: scan(lambda h, x: (h + x, h), state, inputs, **options), next(iter(options)))


def test_exception_in_the_step_comes_with_its_own_line():
    def step(h, x):
        return h @ torch.zeros(H + 1, H), h

    with pytest.raises(RuntimeError, match=re.escape(f"{H + 1}x{H}")) as error:
        scan(step, torch.zeros(B, H), torch.zeros(T, B, H))
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.tb)]
    assert (__file__, step.__code__.co_firstlineno + 1) in places


STATE = {"cell": Membrane(torch.zeros(B, H), [torch.zeros(B, dtype=torch.int64), None])}
CHANGES = {
    "shape": (lambda v, n: Membrane(v[:, :2], [n, None]), "['cell'].v", (B, H), (B, 2)),
    "dtype": (lambda v, n: Membrane(v, [n / 2, None]), "['cell'].rest[0]", "int64", "float32"),
    "none_filled": (lambda v, n: Membrane(v, [n, n]), "['cell'].rest[1]", "from None to Tensor"),
    "shorter": (lambda v, n: Membrane(v, [n]), "['cell'].rest", "list(Tensor, None) to list(Tensor)"),
    "dict": (lambda v, n: {"v": v}, "['cell']", "Membrane(v=Tensor, rest=", "dict(v=Tensor)"),
    "number": (lambda v, n: Membrane(v, [1, None]), "['cell'].rest[0]", "int"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_step_that_changes_a_leaf_of_its_state(name):
    change, *parts = CHANGES[name]

    def step(state, x):
        return {"cell": change(state["cell"].v, state["cell"].rest[0])}, None

    assert_raises_with(lambda: scan(step, STATE, None, length=T), *parts)


BAD_SIZES = {
    "times": (
        torch.zeros(B),
        {"x": torch.zeros(T, B), "t": torch.zeros(9)},
        {},
        "['x'] is [7, 3]",
        "['t'] is [9]",
    ),
    "length": (torch.zeros(B), torch.zeros(T), {"length": 4}, "length is 4", "[7]"),
    "no_length": (torch.zeros(B), None, {}, "length=T"),
    "negative_length": (torch.zeros(B), None, {"length": -1}, "length", "-1"),
    "no_time": (torch.zeros(B), (torch.zeros(T), torch.zeros(())), {}, "inputs[1] is []"),
    "rows": (
        (torch.zeros(B), torch.zeros(2, H)),
        torch.zeros(T),
        {},
        "state[0] is [3]",
        "state[1] is [2, 5]",
    ),
    "scalar_in_a_batch": ((torch.zeros(B), torch.zeros(())), torch.zeros(T, B), {}, "state[1] is []"),
}


@pytest.mark.parametrize("name", BAD_SIZES)
def test_sizes_that_disagree(name):
    state, inputs, options, *parts = BAD_SIZES[name]
    assert_raises_with(lambda: scan(lambda h, x: (h, None), state, inputs, **options), *parts)
