"""The trainer on several workers."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from fusedrnn.cli.command import main
from tests.helpers.child import ROOT
from tests.helpers.compare import assert_matches
from tests.trainer.faults import main_with_fault
from tests.trainer.processes import LOOPBACK, PATIENCE, finished, started
from tests.trainer.runs import (
    STATEFUL,
    TINY,
    assert_same_bits,
    assert_same_run,
    checkpoint,
    command,
    metrics,
    refusal,
    train,
    write_corpus,
)

AVERAGE = ["--sync", "average", "--sync-every", 3]


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "data", lines=83, worsening=True)  # no team divides it evenly


def test_two_workers_under_torchrun_equal_one_with_both_batches(data, tmp_path, capsys):
    flags = [*TINY, *"--untied --max-change 0.05 --momentum 0.5 --input-dropout 0 --output-dropout 0".split()]
    one = train(data, tmp_path / "one", *flags, "--batch-size", 8)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    launch = [sys.executable, "-m", *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "fusedrnn"]
    two = tmp_path / "two"
    result = subprocess.run(
        launch + command(data, two, *flags),
        cwd=ROOT,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 workers with --sync gradients") == 1
    assert_matches(checkpoint(two)["model"], checkpoint(one)["model"])
    assert_matches(*(torch.tensor([line["loss"] for line in metrics(run)]) for run in (two, one)))
    limits = [checkpoint(run)["optimizer"]["max_change"] for run in (one, two)]
    assert limits[0] == limits[1] and any(limits[0]["counts"])
    assert "2 worker(s)" in refusal(capsys, command(data, two, "--resume"))


@pytest.mark.parametrize("sync", [[], AVERAGE], ids=["gradients", "average"])
def test_three_workers_resume_to_the_same_bits(data, tmp_path, sync):
    """With three, unlike two, the order of a sum matters."""
    flags = [*STATEFUL, "--batch-size", 3, *sync]
    whole, out = tmp_path / "whole", tmp_path / "run"
    finished(tmp_path, 3, main, command(data, whole, *flags))
    assert checkpoint(whole)["schedule"]["average"]

    arguments = command(data, out, *flags, "--resume", "--checkpoint-minutes", 1e-9)
    finished(tmp_path, 3, main, [*arguments, "--max-steps", "4"])  # in the middle of a round
    with started(tmp_path, 3, main_with_fault, arguments, "SIGTERM", 2, 8) as team:
        assert team.statuses() == [128 + signal.SIGTERM] * 3
    assert checkpoint(out)["step"] == 8
    with started(
        tmp_path, 3, main_with_fault, arguments, "SIGKILL", 1, checkpoint(whole)["step"] - 2
    ) as team:
        assert team.statuses() == [1, -signal.SIGKILL, 1]
    assert "lost the others" in team.output() and "Traceback" not in team.output()
    finished(tmp_path, 3, main, arguments)
    assert_same_run(out, whole)
    first, second, _ = checkpoint(out)["workers"]
    assert not first["random"]["cpu"].equal(second["random"]["cpu"])


@pytest.mark.parametrize("fault", ["sleep", "SIGSTOP"])
def test_a_frozen_worker_ends_the_run(data, tmp_path, fault):
    out = tmp_path / "run"
    arguments = command(data, out, *TINY, "--resume", "--checkpoint-minutes", 1e-9)
    with started(tmp_path, 2, main_with_fault, [*arguments, "--stall-timeout", "3"], fault, 1, 5) as team:
        for rank in (0, 1) if fault == "sleep" else (0,):
            assert team.status(rank) == 1
            assert f"worker {rank} stalled" in team.output(rank) and "in train_epoch" in team.output(rank)
    assert checkpoint(out)["step"] == 3
    assert "finished 2 epochs" in finished(tmp_path, 2, main, [*arguments, "--stall-timeout", "none"])


def test_workers_skip_a_step_together(data, tmp_path):
    out = tmp_path / "run"
    arguments = command(data, out, *TINY, "--resume", "--max-steps")
    finished(tmp_path, 2, main, [*arguments, "2"])
    before = checkpoint(out)
    assert "step 3: skipped" in finished(tmp_path, 2, main_with_fault, [*arguments, "3"], "nan_loss", 1, 3)
    assert_same_bits(checkpoint(out)["model"], before["model"])


@pytest.mark.parametrize("sick", [0, 1])
def test_a_diverged_worker_is_left_out(data, tmp_path, sick):
    merged = {}
    for fault in ("explode", "nan_loss"):
        out = tmp_path / fault
        arguments = command(data, out, *TINY, *AVERAGE, "--momentum", 0.5, "--max-steps", 6)
        log = finished(tmp_path, 2, main_with_fault, arguments, fault, sick, 5)
        left_out = [line for line in log.splitlines() if "left out" in line]
        assert len(left_out) == 2 and "step 3" in left_out[0] and "best alone" in left_out[0]
        assert left_out[1].startswith(f"step 6: worker {sick} left out")
        momentum = [bool(worker["optimizer"]["state"]) for worker in checkpoint(out)["workers"]]
        assert momentum == [rank != sick for rank in (0, 1)]
        merged[fault] = checkpoint(out)["model"]
    assert_same_bits(merged["explode"], merged["nan_loss"])  # so neither holds anything of the sick worker


def test_every_worker_refuses_a_folder_that_holds_a_run(data, tmp_path):
    out = train(data, tmp_path / "run", *TINY, "--max-steps", 1)
    with started(tmp_path, 2, main, command(data, out, *TINY)) as team:
        assert team.statuses() == [2, 2]
    assert all("already holds a run" in team.output(rank).splitlines()[-1] for rank in (0, 1))
