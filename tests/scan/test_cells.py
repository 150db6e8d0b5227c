"""The cells that people write give their loop's outputs and gradients."""

import functools
import inspect
import re

import pytest
import torch

from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import cells, oracle
from tests.scan.checks import KERNELS, assert_compiles_and_matches, assert_refused, falling_back, scan

RESET = torch.tensor([[1, 0, 0], [0, 0, 1], [0, 1, 0], [1, 1, 0], [0, 0, 0]], dtype=torch.bool)
EVERY_OPTION = {
    "lengths": [5, 3, 0],
    "reset": RESET,
    "grad_window": (1, None),
    "bptt_steps": 2,
    "clip_threshold": 1.5,
}
OPTIONS = {
    "reverse": {"reverse": True},
    "lengths": {"lengths": [5, 3, 0]},
    "lengths_reverse": {"lengths": torch.tensor([4, 1, 3]), "reverse": True},
    "reset": {"reset": RESET},
    "reset_reverse": {"reset": RESET, "lengths": [5, 3, 1], "reverse": True},
    "window": {"grad_window": (1, 4)},
    "window_past_a_length": {"grad_window": (2, 4), "lengths": [5, 3, 0]},
    "window_reverse": {"grad_window": (0, 3), "lengths": [5, 2, 0], "reverse": True},
    "window_past_the_end": {"grad_window": (7, 9)},
    "bptt": {"bptt_steps": 2, "lengths": [5, 4, 2]},
    "bptt_reverse": {"bptt_steps": 2, "lengths": [5, 4, 2], "reverse": True},
    "clip_joint": {"clip_threshold": 0.7, "lengths": [5, 3, 0]},
    "clip_value": {"clip_threshold": 0.1, "clip_mode": "value", "grad_scale": 2.0},
    "all": EVERY_OPTION,
    "all_reverse": EVERY_OPTION | {"reverse": True},
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("name", cells.COMPILED)
def test_cell_compiles_and_matches_its_loop(name, backend):
    assert_compiles_and_matches(backend, functools.partial(cells.build, name, T=3))


@pytest.mark.parametrize("name", ["sru", "ea_lstm", "slstm", "slstm_bmm", "ln_gru_haste", "rleaky", "cfc"])
def test_cell_matches_when_all_sizes_coincide(name):
    assert_compiles_and_matches("cpu", functools.partial(cells.build, name, T=4, B=4, I=4, H=4))


@pytest.mark.parametrize("name", ["gru", "sru", "ea_lstm", "slstm", "ctrnn", "cfc"])
def test_cell_matches_when_all_sizes_are_one(name):
    assert_compiles_and_matches("cpu", functools.partial(cells.build, name, T=1, B=1, I=1, H=1))


@pytest.mark.parametrize("name", ["ln_lstm_haste", "slstm", "lem"])
def test_cell_matches_beyond_one_tile(name):
    assert_compiles_and_matches("cpu", functools.partial(cells.build, name, T=4, B=19, I=7, H=69))


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
@pytest.mark.parametrize("options", OPTIONS)
def test_options_match_the_loop(options, backend):
    assert_compiles_and_matches(backend, functools.partial(cells.build, "ea_lstm"), **OPTIONS[options])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", cells.CELLS)
def test_reference_matches_the_loop_in_float64(name, reverse):
    problem = cells.build(name, dtype=torch.float64)
    with running_on("reference"):
        got = oracle.run(scan, problem, **EVERY_OPTION, reverse=reverse)
    assert_matches(got, oracle.run(oracle.loop, problem, **EVERY_OPTION, reverse=reverse), torch.float64)


@pytest.mark.parametrize("name", cells.LOOPED)
def test_other_cell_falls_back_with_one_warning_that_names_the_op_and_line(name):
    problem = cells.build(name)
    with falling_back() as texts:
        oracle.assert_matches_loop(scan, problem)
        oracle.assert_matches_loop(scan, problem, **EVERY_OPTION)
    place = re.search(r"cells\.py\D{1,10}(\d+)", texts[0])
    assert place, texts[0]
    line = inspect.getsource(cells).splitlines()[int(place[1]) - 1]
    assert any(op in texts[0] and op in line for op in ("softmax", "cumsum", "argmax", "scatter")), texts[0]


@pytest.mark.parametrize("backend", KERNELS)
def test_named_back_end_refuses_a_cell_that_needs_the_loop(backend):
    assert_refused(backend, cells.build("on_lstm"))
