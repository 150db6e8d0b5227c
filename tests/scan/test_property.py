"""Random cells, sizes and options match the loop. For a long hunt, set `SCAN_SEEDS=1000:2000`."""

import os

import pytest
import torch

from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import scan
from tests.scan.random_cells import RandomCell
from tests.scan.random_matrix_cells import RandomMatrixCell

SEEDS = {"reference": "0:40", "cpu": "0:40", "triton": "0:8"}
CASES = [
    (backend, seed)
    for backend, seeds in SEEDS.items()
    for seed in range(*map(int, os.environ.get("SCAN_SEEDS", seeds).split(":")))
]


@pytest.mark.parametrize(("backend", "seed"), CASES)
def test_random_cell_matches_its_loop(backend, seed):
    assert_matches_its_loop(RandomCell(seed), backend)


@pytest.mark.parametrize(("backend", "seed"), [case for case in CASES if case[0] != "reference"])
def test_random_cell_with_more_axes_matches_its_loop(backend, seed):
    assert_matches_its_loop(RandomMatrixCell(seed), backend)


def assert_matches_its_loop(cell, backend):
    print(cell)
    exact = oracle.run(oracle.loop, cell.problem(torch.float64), **cell.options)
    rounded = oracle.run(oracle.loop, cell.problem(torch.float32), **cell.options)
    with running_on(backend) as device:
        got = oracle.run(scan, cell.problem(torch.float32, device), **cell.options)

    assert got.keys() == exact.keys()
    for name, expected in exact.items():
        # Terms of about one may cancel, and a random cell may amplify rounding as the float32 loop shows.
        size, noise = expected.abs().max().item(), (rounded[name] - expected).abs().max().item()
        allowed = 5e-5 * max(size, 1) + 10 * noise
        assert_matches({name: got[name]}, {name: expected}, tolerance=allowed / max(size, 1e-3))
