"""The `ctc` recipe."""

import json

import torch

import fusedrnn
from fusedrnn.trainer.recipes.ctc import CTCModel
from tests.speech.runs import command, train, write_data, write_manifest
from tests.trainer.runs import assert_same_bits, assert_same_run, checkpoint, metrics, printed, refusal


def test_train_eval_transcribe_and_load(tmp_path, out, capsys):
    data = write_data(tmp_path / "data", count=60)
    train("ctc", data, out, "--epochs", 5, "--dropout", 0)
    recordings = [data[1].with_name(f"valid{index}.wav") for index in (2, 0, 1)]
    assert printed(capsys, "transcribe", out, *recordings) == "hé\nlo\nmi\n"
    last = printed(capsys, "eval", out, "--data", data[1]).splitlines()[-1]
    assert json.loads(last) == {"loss": min(line["loss"] for line in metrics(out, "valid")), "wer": 0}

    draws = torch.get_rng_state()
    model = fusedrnn.trainer.load(str(out))
    assert not model.training and torch.get_rng_state().equal(draws)
    assert_same_bits(model.state_dict(), checkpoint(out, "best.pt")["model"])


def test_decoding_drops_repeats_blanks_and_padding():
    logits = torch.eye(3)[torch.tensor([[1, 1, 0, 1, 2, 2], [0, 2, 0, 1, 1, 1]])]
    assert CTCModel.decode(None, logits, torch.tensor([6, 3])) == [[1, 1, 2], [2]]


def test_it_resumes_exactly(tmp_path, out):
    data = write_data(tmp_path / "data")
    train("ctc", data, out, "--max-steps", 3)
    assert_same_run(train("ctc", data, out, "--resume"), train("ctc", data, tmp_path / "whole"))


def test_a_recording_too_short_for_its_text_is_named(tmp_path, out, capsys):
    path = write_manifest(tmp_path / "m.csv", ["lo", "llll"], spoken=["lo", "lo"])
    assert "every other recording" in refusal(capsys, command("ctc", (path, path), out, "--stack", 50))
    train("ctc", (path, path), out)
    assert "m.csv, line 3: too short for its text at --stack 2" in capsys.readouterr().err
    assert all(line["loss"] is not None for line in metrics(out))
