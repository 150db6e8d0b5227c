"""Runs that are stopped, killed, starved of disk or made to diverge, and folders that must be refused."""

import errno
import os
import random
import resource
import shutil
import signal
import time

import pytest
import torch

from fusedrnn.cli.command import main
from fusedrnn.trainer.loop import MAX_SKIPS_IN_A_ROW
from fusedrnn.trainer.recipes.lm import LanguageModelling
from fusedrnn.trainer.run_folder import FORMAT_VERSION
from tests.trainer.faults import main_killed_in_a_save, main_with_fault
from tests.trainer.processes import finished, started
from tests.trainer.runs import (
    STATEFUL,
    TINY,
    assert_same_bits,
    assert_same_run,
    checkpoint,
    command,
    files,
    metrics,
    refusal,
    sentences,
    steps_logged,
    train,
    write_corpus,
)

EVERY_STEP = ["--checkpoint-minutes", 1e-9]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Data, and a finished run on it whose weights were averaged for some of its epochs but not all."""
    folder = tmp_path_factory.mktemp("unbroken")
    data = write_corpus(folder / "data", worsening=True)
    finished(folder, 1, main, command(data, folder / "run", *STATEFUL))
    saved = checkpoint(folder / "run")
    assert 5 < saved["schedule"]["average"]["n_averaged"] < saved["step"] - 5
    return data, folder / "run"


def test_max_steps_only_stops_the_run(tmp_path, out):
    data = write_corpus(tmp_path / "data", worsening=True)
    whole = train(data, tmp_path / "whole", *STATEFUL)
    ends = [line["step"] for line in metrics(whole, "valid")]
    stops = [1, ends[0], ends[1] + 1, ends[-1] - 2]
    train(data, out, *STATEFUL, "--max-steps", 1)
    for stop in stops:
        assert (
            main(["train", "lm", "--out", str(out), "--resume", "--device=cpu", f"--max-steps={stop}"]) == 0
        )
        assert checkpoint(out)["step"] == stop
    assert checkpoint(out)["schedule"]["average"]
    moved = shutil.move(data, tmp_path / "moved")
    train(moved, out, *STATEFUL, "--resume")
    assert_same_run(out, whole)
    assert [line["step"] for line in metrics(out, "valid")] == sorted({*ends, *stops})

    before = files(out)
    train(moved, out, *STATEFUL, "--resume")
    assert files(out) == before


def test_killed_at_random_moments(unbroken, tmp_path, out):
    data, whole = unbroken
    arguments = command(data, out, *STATEFUL, *EVERY_STEP, "--resume")
    draws, averaging = random.Random(0), set()
    for step in range(3, checkpoint(whole)["step"] - 3, 6):
        # Frozen a little later, so that a slow machine cannot let the run finish before the kill.
        with started(tmp_path, 1, main_with_fault, arguments, "sleep", 0, step + 3) as team:
            team.wait_until(lambda step=step: steps_logged(out) >= step)
            time.sleep(draws.uniform(0, 0.02))
        assert team.status() == -signal.SIGKILL
        averaging.add(checkpoint(out)["schedule"]["average"] is not None)
        with (out / "metrics.jsonl").open("a") as file:
            file.write('{"step": 7, "spl')
    assert averaging == {False, True}
    finished(tmp_path, 1, main, arguments)
    assert_same_run(out, whole)
    assert files(out)["metrics.jsonl"] == files(whole)["metrics.jsonl"]
    assert_same_bits(checkpoint(out, "best.pt")["model"], checkpoint(whole, "best.pt")["model"])


def test_killed_during_saves(unbroken, tmp_path, out):
    data, whole = unbroken
    arguments = command(data, out, *STATEFUL, "--resume")
    for save in (1, 2, 2, 4):  # the very first, a best.pt, an epoch's checkpoint, and a later one
        with started(tmp_path, 1, main_killed_in_a_save, arguments, save) as team:
            assert team.status() == -signal.SIGKILL
    finished(tmp_path, 1, main, arguments)
    assert_same_run(out, whole)
    assert files(out).keys() == files(whole).keys()
    assert metrics(out) == metrics(whole)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_stops(unbroken, tmp_path, out, name):
    data, whole = unbroken
    with started(tmp_path, 1, main_with_fault, command(data, out, *STATEFUL), name, 0, 4) as team:
        assert team.status() == 128 + signal.Signals[name]
    assert f"stopped by {name}" in team.output() and checkpoint(out)["step"] == 4
    finished(tmp_path, 1, main, command(data, out, *STATEFUL, "--resume"))
    assert_same_run(out, whole)
    assert metrics(out) == metrics(whole)


@pytest.mark.parametrize("fault, line", [("sleep", "worker 0 stalled"), ("hold_gil", "Timeout")])
def test_a_stall_ends_the_run(data, tmp_path, out, fault, line):
    arguments = command(data, out, *TINY, *EVERY_STEP, "--stall-timeout", 2)
    with started(tmp_path, 1, main_with_fault, arguments, fault, 0, 5) as team:
        assert team.status() == 1
    assert line in team.output() and "in faulty_loss" in team.output()
    assert checkpoint(out)["step"] == 3


@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_non_finite_step_is_skipped(data, out, monkeypatch, capsys, part):
    flags = [*TINY, "--momentum", 0.5, "--resume"]
    before = checkpoint(train(data, out, *flags, "--max-steps", 2))
    loss = LanguageModelling.loss

    def spoiled(recipe, model, batch):
        result = loss(recipe, model, batch)
        recipe.carried = [(hidden * torch.nan, cell) for hidden, cell in recipe.carried]
        extra = torch.inf if part == "loss" else (0 * model.decoder.bias[0]).sqrt()
        return result._replace(objective=result.objective + extra)

    with monkeypatch.context() as patch:
        patch.setattr(LanguageModelling, "loss", spoiled)
        after = checkpoint(train(data, out, *flags, "--max-steps", 3))
    assert "step 3: skipped" in capsys.readouterr().out
    assert_same_bits([after["model"], after["optimizer"]], [before["model"], before["optimizer"]])
    train(data, out, *flags)
    assert [line["step"] for line in metrics(out) if line["loss"] is None] == [3]


@pytest.mark.parametrize("stop", [[], ["--max-steps", 6], ["--epochs", 1]])
def test_divergence_leaves_the_last_good_checkpoint(data, out, capsys, stop):
    good = checkpoint(train(data, out, *TINY, "--max-steps", 3))
    wild = ["--lr", 1e38, "--clip-norm", "none", "--epochs", 9, *EVERY_STEP, *stop]
    assert main(command(data, out, *TINY, "--resume", *wild)) == 1
    log, errors = capsys.readouterr()
    assert "deviation" in log and "training diverged" in errors.splitlines()[-1]
    assert stop or f"{MAX_SKIPS_IN_A_ROW} steps in a row" in errors
    assert_same_bits(checkpoint(out)["model"], good["model"])
    train(data, out, *TINY, "--resume")
    assert all(line["loss"] is not None for line in metrics(out))


def main_with_little_room(arguments, limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    return main(arguments)


def test_a_full_disk_costs_no_checkpoint(data, tmp_path, out):
    before = files(train(data, out, *TINY, "--max-steps", 2))
    arguments = command(data, out, *TINY, "--resume")
    with started(tmp_path, 1, main_with_little_room, arguments, len(before["best.pt"]) - 100) as team:
        assert team.status() == 2
    assert os.strerror(errno.EFBIG) in team.output().splitlines()[-1] and "Traceback" not in team.output()
    assert files(out) | {"metrics.jsonl": before["metrics.jsonl"]} == before


def flip_a_weight(path):
    contents = path.read_bytes()
    start = contents.index(torch.load(path)["model"]["decoder.bias"].numpy().tobytes())
    path.write_bytes(contents[:start] + bytes([contents[start] ^ 1]) + contents[start + 1 :])


DAMAGE = {
    "cut": (lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
    "empty": (lambda path: os.truncate(path, 0), "damaged"),
    "one-bit": (flip_a_weight, "damaged"),
    "foreign": (lambda path: torch.save([torch.zeros(1)], path), "damaged"),
    "incomplete": (lambda path: torch.save({"format_version": 1}, path), "damaged"),
    "pickle": (lambda path: torch.save(torch.load(path) | {"extra": random.Random()}, path), "damaged"),
    "newer": (lambda path: torch.save({"format_version": FORMAT_VERSION + 1}, path), "newer"),
}


@pytest.mark.parametrize("damage, cause", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_checkpoint_is_refused(unbroken, out, capsys, damage, cause):
    data, whole = unbroken
    shutil.copytree(whole, out)
    damage(out / "checkpoint.pt")
    damage(out / "best.pt")
    before = files(out)
    for arguments in (command(data, out, "--resume"), ["eval", out, "--data", data], ["generate", out, "w1"]):
        line = refusal(capsys, arguments)
        assert cause in line and str(out) in line
    assert files(out) == before


def test_a_run_is_not_overwritten_or_changed(data, out, capsys):
    before = files(train(data, out, *TINY, "--max-steps", 2))
    assert "--resume" in refusal(capsys, command(data, out, *TINY))
    for flags in ("--hidden-size 13", "--untied", "--preset awd-wt2", "--batch-size 2", "--seed 1"):
        assert flags.split()[0] in refusal(capsys, command(data, out, "--resume", *flags.split()))
    (data / "valid.txt").write_text(sentences(8, seed=5))
    assert "other data" in refusal(capsys, command(data, out, "--resume"))
    assert files(out) == before
    (out / "checkpoint.pt").unlink()
    assert "checkpoint.pt" in refusal(capsys, command(data, out, "--resume"))


def test_folders_that_are_not_runs(data, out, capsys):
    assert "holds no run" in refusal(capsys, ["eval", out, "--data", data])
    assert "train.txt" in refusal(capsys, command(data, data / "train.txt", *TINY))


def test_a_second_trainer_is_refused(data, tmp_path, out, capsys):
    with started(tmp_path, 1, main_with_fault, command(data, out, *TINY), "sleep", 0, 3) as team:
        team.wait_until(lambda: steps_logged(out) == 2)
        before = files(out)
        assert "another trainer" in refusal(capsys, command(data, out, *TINY, "--resume"))
        assert files(out) == before
