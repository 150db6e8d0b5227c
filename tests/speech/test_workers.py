"""The speech recipes in real processes: killed and resumed, alone and in teams."""

import os
import random
import signal
import time

import pytest

from fusedrnn.cli.command import main
from tests.helpers.compare import assert_matches
from tests.speech.runs import command, train, write_data
from tests.trainer.faults import main_killed_in_a_save, main_with_fault
from tests.trainer.processes import finished, started
from tests.trainer.runs import assert_same_bits, assert_same_run, checkpoint, metrics, steps_logged

# Everything that resuming has to restore: estimates, momentum, counts, noise, best weights and the rate.
STATEFUL = {
    "frames": "--layers 1 --clip-mode split --clip-threshold 0.1 --max-change 0.05 --shrink 0.9 "
    "--shrink-above 0.1 "
    "--sync-every 4 --max-change-per-sample 0.05 --chunk-width 7".split(),
    "transducer": "--epochs 5 --lr 0.2 --noise 0.3 --clip-threshold 0.05 --max-change 1".split(),
}
EVERY_STEP = ["--resume", "--checkpoint-minutes", 1e-9]


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data", misleading=True)  # no team divides it evenly


def main_with_cache(cache, function, *arguments):
    os.environ["FUSEDRNN_CACHE"] = str(cache)  # a child has the environment of the server, not the test's
    return function(*arguments)


def has_restored_state(saved):
    if saved["recipe"] == "transducer":
        return saved["schedule"]["rejections"] > 0
    return saved["workers"][0]["recipe"]["preconditioners"]["output.input"]["calls"] > 0


@pytest.mark.parametrize("recipe", STATEFUL)
def test_killed_at_random_moments_and_in_a_save(recipe, data, tmp_path, out, cache):
    whole, draws, states = tmp_path / "whole", random.Random(0), set()
    finished(tmp_path, 1, main_with_cache, cache, main, command(recipe, data, whole, *STATEFUL[recipe]))
    arguments = command(recipe, data, out, *STATEFUL[recipe], *EVERY_STEP)
    with started(tmp_path, 1, main_with_cache, cache, main_killed_in_a_save, arguments, 2) as team:
        assert team.status() == -signal.SIGKILL
    states.add(has_restored_state(checkpoint(out)))
    last = checkpoint(whole)["step"]
    for step in (last // 4, last // 2, last - 4):
        with started(
            tmp_path, 1, main_with_cache, cache, main_with_fault, arguments, "sleep", 0, step + 3
        ) as team:
            team.wait_until(lambda step=step: steps_logged(out) >= step)
            time.sleep(draws.uniform(0, 0.03))
        assert team.status() == -signal.SIGKILL
        states.add(has_restored_state(checkpoint(out)))
    assert states == {False, True}
    finished(tmp_path, 1, main_with_cache, cache, main, arguments)
    assert_same_run(out, whole)
    assert metrics(out) == metrics(whole) and any(metrics(out, "valid")[0]["clipped"].values())
    assert_same_bits(checkpoint(out, "best.pt")["model"], checkpoint(whole, "best.pt")["model"])


@pytest.mark.parametrize("sync", ["gradients", "average"])
@pytest.mark.parametrize("recipe", STATEFUL)
def test_a_team_that_loses_a_worker_resumes_to_the_same_bits(recipe, sync, data, tmp_path, out, cache):
    whole, flags = tmp_path / "whole", [*STATEFUL[recipe], "--sync", sync, "--sync-every", 2]
    finished(tmp_path, 2, main_with_cache, cache, main, command(recipe, data, whole, *flags))
    arguments, fault = (
        command(recipe, data, out, *flags, *EVERY_STEP),
        ("SIGKILL", 1, checkpoint(whole)["step"]),
    )
    with started(tmp_path, 2, main_with_cache, cache, main_with_fault, arguments, *fault) as team:
        assert team.statuses() == [1, -signal.SIGKILL]
    assert has_restored_state(checkpoint(out))
    finished(tmp_path, 2, main_with_cache, cache, main, arguments)
    assert_same_run(out, whole)
    assert metrics(out) == metrics(whole)


@pytest.mark.parametrize(
    "recipe, flags",
    [
        ("frames", "--no-natural-gradient --clip-threshold none --max-change 0.05"),
        ("transducer", "--dropout 0 --noise 0"),
    ],
)
def test_two_workers_equal_one_with_both_batches(recipe, flags, tmp_path, out, cache):
    data, flags = write_data(tmp_path / "data", count=12), [*flags.split(), "--max-steps", 3]
    one = train(recipe, data, tmp_path / "one", *flags, "--batch-size", 6)
    finished(tmp_path, 2, main_with_cache, cache, main, command(recipe, data, out, *flags))
    assert_matches(checkpoint(out)["model"], checkpoint(one)["model"], tolerance=1e-4)
