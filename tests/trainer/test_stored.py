"""A checkpoint in each format that has been released. These files are never written again."""

import json
import shutil
from pathlib import Path

import pytest

from fusedrnn.cli.command import main
from fusedrnn.trainer.run_folder import FORMAT_VERSION
from tests.trainer.runs import checkpoint, train

# Step 25 of a `STATEFUL` run on `write_corpus`, and the validation loss that its writer gave.
# Format 2 adds `--cell gru --tokens characters --max-vocabulary 12`.
LOSSES = {1: 2.605214, 2: 2.079719}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_scores_as_it_did_and_resumes(version, data, out, capsys):
    stored = Path(__file__).with_name("stored") / f"format-{version}.pt"
    assert main(["eval", str(stored), "--data", str(data)]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores["loss"] == pytest.approx(LOSSES[version], rel=1e-5)

    out.mkdir()
    shutil.copy(stored, out / "checkpoint.pt")
    resumed = checkpoint(train(data, out, "--resume", "--device", "cpu", "--max-steps", 27))
    assert resumed["step"] == resumed["optimizer"]["max_change"]["steps"] == 27
