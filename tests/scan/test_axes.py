"""Steps with a matrix for a state, or with a maximum or a softmax, compile and give their loop's results."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn.ops.scan import loops
from fusedrnn.records.loops import STRETCH
from fusedrnn.reference import scan_loop
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import cells, oracle
from tests.scan.checks import assert_compiles_and_matches, assert_refused, falling_back, problem_of, scan
from tests.scan.matrix_cells import STEPS
from tests.scan.test_cells import EVERY_OPTION, OPTIONS

LONG = 2 * STRETCH + 3  # two whole stretches of replay, and a part of one
LONG_OPTIONS = {
    "lengths": [LONG, STRETCH + 1, 0],
    "reset": torch.arange(3 * LONG).view(LONG, 3) % 20 == 7,
    "grad_window": (2, None),
    "bptt_steps": 11,
}


def sized(name, **sizes):
    return functools.partial(cells.build, STEPS[name], **sizes)


@contextlib.contextmanager
def loops_that_run():
    """Yields a list that gains each `Loop` that is handed to a back end."""
    found, run_loop = [], loops.run_loop

    def recorded(directions, *args, **kwargs):
        found.append(directions[0].schedule.loop.loop)
        return run_loop(directions, *args, **kwargs)

    with mock.patch.object(loops, "run_loop", recorded):
        yield found


@pytest.mark.parametrize("name", STEPS)
def test_step_matches_its_loop_over_several_stretches_and_strips(name):
    assert_compiles_and_matches("cpu", sized(name, T=LONG, I=7, H=83))


@pytest.mark.parametrize("name", STEPS)
def test_step_matches_its_loop_with_each_option(name):
    for options in OPTIONS.values():
        assert_compiles_and_matches("cpu", sized(name, I=3, H=9), **options)
    for reverse in (False, True):
        assert_compiles_and_matches("cpu", sized(name, T=LONG, I=3, H=9), **LONG_OPTIONS, reverse=reverse)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 1, 5), (1, 4, 1)], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_step_matches_where_sizes_coincide_or_are_one(name, sizes):
    assert_compiles_and_matches("cpu", sized(name, T=2, **dict(zip("BIH", sizes, strict=True))))


@pytest.mark.parametrize("name", STEPS)
def test_the_definition_of_a_loop_gives_the_same(name):
    options = LONG_OPTIONS | {"reverse": name in ("mamba", "mlstm")}
    expected = oracle.run(oracle.loop, sized(name, T=LONG, I=3, H=9)(dtype=torch.float64), **options)
    with (
        fusedrnn.use_backend("cpu"),
        mock.patch.object(loops, "on_cpu", return_value=False),
        mock.patch.object(loops, "matmul_of", return_value=lambda left, right, *_, **__: left @ right),
        mock.patch.object(loops.loop_trials, "trusted", return_value=scan_loop) as trusted,
    ):
        got = oracle.run(scan, sized(name, T=LONG, I=3, H=9)(), **options)
    assert trusted.call_count >= 2
    assert_matches(got, expected)
