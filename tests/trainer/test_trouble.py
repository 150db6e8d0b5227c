"""A log that cannot be written, weights that explode, a restarted team, and too little machine."""

import os
import signal
import sys
import time

import pytest

from fusedrnn.cli.command import main
from fusedrnn.trainer.loop import Trainer
from tests.trainer.faults import main_with_fault
from tests.trainer.processes import finished, started
from tests.trainer.runs import TINY, assert_same_bits, assert_same_run, checkpoint, command, refusal, train


def main_with_a_broken_log(arguments, trouble):
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout = sys.stderr = open(writer if trouble == "pipe" else trouble, "w")
    return main_with_fault(arguments, "SIGINT", 0, 12)


@pytest.mark.parametrize("trouble", ["pipe", *filter(os.path.exists, ["/dev/full"])])
def test_a_broken_log_costs_nothing(data, tmp_path, out, trouble):
    with started(tmp_path, 1, main_with_a_broken_log, command(data, out, *TINY), trouble) as team:
        assert team.status() == 130
    assert checkpoint(out)["step"] == 12


def main_with_an_early_signal(arguments, number):
    signal.signal(number, signal.SIG_DFL)
    Trainer.log_header = lambda _trainer: signal.raise_signal(number)
    return main(arguments)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_early_signal_saves_and_a_file_gets_no_bar(data, tmp_path, out, number):
    with started(tmp_path, 1, main_with_an_early_signal, command(data, out, *TINY), number) as team:
        assert team.status() == 128 + number
    assert checkpoint(out)["step"] == 1 and "%|" not in team.output()


@pytest.mark.parametrize("stop", [[], ["--max-steps", 4], ["--checkpoint-minutes", 1e-9]])
def test_finite_but_exploded_weights_are_not_saved(data, out, capsys, stop):
    good = checkpoint(train(data, out, *TINY, "--max-steps", 3))
    assert main(command(data, out, *TINY, "--resume", "--lr", 1e4, "--clip-norm", "none", *stop)) == 1
    assert "exploded" in capsys.readouterr().err
    assert_same_bits(checkpoint(out)["model"], good["model"])
    assert_same_run(train(data, out, *TINY, "--resume"), train(data, out.with_name("whole"), *TINY))


def test_a_signal_does_not_save_exploded_weights(data, tmp_path, out):
    arguments = command(data, out, *TINY, "--lr", 1e4, "--clip-norm", "none")
    with started(tmp_path, 1, main_with_fault, arguments, "SIGTERM", 0, 1) as team:
        assert team.status() == 143
    assert checkpoint(out)["step"] == 0


def main_twice_on_one_store(arguments):
    """As under torchrun's restarts. The second worker is late, so the first could read its old address."""
    assert main([*arguments, "--max-steps", "1"]) == 0
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    if os.environ["RANK"] == "1":
        time.sleep(0.5)
    return main([*arguments, "--max-steps", "2"])


def test_a_restarted_team_meets_again(data, tmp_path, out):
    finished(tmp_path, 2, main_twice_on_one_store, command(data, out, *TINY, "--resume"))
    assert checkpoint(out)["step"] == 2


@pytest.mark.parametrize("device", ["meta", "cuda:99", "xla", "hpu", "vulkan", "privateuseone", "gpu"])
def test_a_device_that_cannot_run_takes_one_line(data, out, capsys, device):
    line = refusal(capsys, command(data, out, *TINY, "--device", device))
    assert f"--device {device} cannot be used" in line and len(line) < 400


@pytest.mark.parametrize("size", [2**48, 2**59, 2**62])
def test_running_out_of_memory_takes_one_line(data, out, capsys, size):
    assert "out of memory" in refusal(capsys, command(data, out, *TINY, "--hidden-size", size))
