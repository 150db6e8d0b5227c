"""Cells of other packages compile with no line of theirs changed, and equal their loops."""

import functools

import pytest
import torch

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.cells import Problem
from tests.scan.checks import falling_back, scan
from tests.scan.public_cells import CELLS, package

T, B, H = 12, 3, 6


def results(run, name, device="cpu"):
    """With the tensors that a neuron keeps, and the gradients through those."""
    torch.manual_seed(0)
    module, step, state = CELLS[name](H, functools.partial(torch.zeros, B, H, device=device))
    x, parameters = (
        (2 * torch.randn(T, B, H)).to(device).requires_grad_(),
        module.to(device).named_parameters(),
    )
    last, outputs = run(step, state, x)
    assert outputs.std() > 0.01, "no neuron fired"
    kept = {name: getattr(module, name) for name in ("mem", "syn", "spk", "reset") if hasattr(module, name)}
    found = oracle.named("last state", last) | {"outputs": outputs} | kept
    return oracle.with_gradients(found, {"x": x, **dict(parameters)})


@pytest.mark.parametrize(
    ("backend", "name"), [*(("cpu", name) for name in CELLS), ("triton", "snnTorch's RLeaky")]
)
def test_cell_compiles_and_equals_its_loop(backend, name):
    expected = results(oracle.plain_loop, name)
    with running_on(backend) as device:
        assert_matches(results(scan, name, device), expected)


@pytest.mark.parametrize("kind", ["snnTorch", "Norse"])
def test_recurrent_takes_a_cell_that_returns_its_output(kind):
    x = 2 * torch.randn(T, B, H)
    if kind == "Norse":
        cell, hx = package("norse.torch").LIFRecurrentCell(H, H), None
    else:
        cell, hx = package("snntorch").Leaky(0.9), torch.zeros(B, H)
    with running_on("cpu"):
        spikes, last = fusedrnn.Recurrent(cell, returns_output=True)(x, hx)
    expected_last, expected = oracle.plain_loop(lambda state, x: cell(x, state)[::-1], hx, x)
    assert spikes.any() and torch.equal(spikes, expected) and type(last) is type(expected_last)
    assert_matches(oracle.named("last", last), oracle.named("last", expected_last))


def test_neuron_that_hides_its_state_runs_as_a_loop():
    def problem():
        neuron = package("snntorch").Leaky(0.9, init_hidden=True)
        return Problem(lambda count, x: (count + neuron(x), neuron.mem), torch.zeros(B, H), x, {})

    x = (2 * torch.randn(T, B, H)).requires_grad_()
    expected = oracle.run(oracle.loop, problem())
    with falling_back() as warned:
        assert_matches(oracle.run(scan, problem()), expected)
    assert "reads the attribute mem" in warned[0]
