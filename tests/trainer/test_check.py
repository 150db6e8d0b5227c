"""`fusedrnn check`."""

import os
import threading
from unittest import mock

import pytest
import torch

from fusedrnn.cli import check
from fusedrnn.cli.check import FAILED, MISMATCH, NOT_RUN, PASSED, Job, Outcome
from fusedrnn.cli.check_cases import CASES, Setting
from fusedrnn.dispatch import backend
from tests.helpers.backends import device_of, triton_launches
from tests.helpers.compare import assert_matches


@pytest.fixture
def report(monkeypatch, capsys):
    """Runs the command on some jobs in this process, and returns its status and output."""

    def run(*jobs):
        monkeypatch.setattr(check, "planned_jobs", lambda: list(jobs))
        monkeypatch.setattr(check, "in_children", map)
        return check.check(), capsys.readouterr().out

    return run


@pytest.mark.parametrize("case", CASES)
def test_each_case_passes_on_the_triton_kernels_untimed(case):
    with triton_launches() as launches:
        outcome = check.run_job(Job(case, "triton", device_of("triton"), "float32", interpreted=True))
    assert launches and outcome.status == PASSED
    assert outcome.our_seconds is None and outcome.stock_seconds is None


def test_a_pass_gives_versions_and_times_and_says_what_was_not_run(report):
    status, out = report(Job("embedding", "cpu", "cpu", "float32"))
    assert status == 0 and torch.__version__ in out
    assert "x  beside nn.Embedding" in out and "Triton kernels were not run on a GPU" in out


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_fails_the_check(report, monkeypatch, factor):
    kernels = backend.launchers("cpu", "embedding")
    sum_runs = kernels.sum_runs
    monkeypatch.setattr(kernels, "sum_runs", lambda sums, grad, *rest: sum_runs(sums, grad * factor, *rest))
    status, out = report(Job("embedding", "cpu", "cpu", "float32"))
    assert status == 1 and MISMATCH in out


def test_it_is_no_success_when_no_kernel_can_run(report):
    with mock.patch.object(backend, "_import_failure", return_value="Numba failed to import"):
        status, out = report(Job("embedding", "cpu", "cpu", "float32"))
    assert status == 1 and "Numba failed to import" in out and f"0 failed, 1 {NOT_RUN}" in out


def test_the_interpreter_is_never_planned_for_timing(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert {job.interpreted for job in check.planned_jobs() if job.backend == "triton"} == {True}


def test_on_a_gpu_the_most_valuable_cases_come_first(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    cases = dict.fromkeys((job.case, job.device) for job in check.planned_jobs())
    assert [*cases][:4] == [(name, "cuda") for name in ("LSTM", "GRU", "layer-norm LSTM", "small ODE")]


@pytest.mark.parametrize("case", ["layer-norm LSTM", "small ODE"])
def test_a_cells_loop_does_the_same_work(case):
    def results(stock):
        torch.manual_seed(0)
        return dict(enumerate(CASES[case].build(Setting("cpu", torch.float32, tiny=True, stock=stock))()))

    assert_matches(results(stock=True), results(stock=False))


def misbehave(job):
    if job == "die":
        os._exit(3)
    if job == "hang":
        threading.Event().wait()
    return Outcome(PASSED)


def test_a_child_that_dies_or_hangs_fails_its_own_case_only(monkeypatch):
    outcomes = check.in_children(misbehave, ["die", "fine", "hang"])
    assert next(outcomes) == Outcome(FAILED, "the process died with exit code 3")
    assert next(outcomes) == Outcome(PASSED)
    monkeypatch.setattr(check, "TIME_LIMIT", 0.2)
    assert list(outcomes) == [Outcome(FAILED, "no answer in 0.2 s")]
