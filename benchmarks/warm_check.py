"""Compiles the kernels of `fusedrnn check` and `train lm`, which would compile one after another.

Only the warm-up of `benchmarks.record` collects this file, and it ignores the outcomes.
"""

import pytest

import fusedrnn
from benchmarks import record
from fusedrnn.cli import check, command


@pytest.mark.parametrize("job", check.planned_jobs(), ids=str)
def test_compile(job):
    assert check.run_job(job).status == check.PASSED


@pytest.mark.parametrize("cell", record.CELLS)
def test_compile_trainer(cell, tmp_path):
    _, _, *arguments = record.TRAIN
    with fusedrnn.use_backend("triton"):
        assert command.main([*arguments, *record.CELLS[cell], "--out", str(tmp_path / "run")]) == 0
