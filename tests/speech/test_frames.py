"""The `frames` recipe."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fusedrnn.reference.scan import scan
from fusedrnn.trainer.recipes.frames import FrameClassification, FrameSettings
from fusedrnn.trainer.speech.training import deal
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.speech.runs import command, train, write_data, write_kaldi, write_manifest
from tests.trainer.runs import checkpoint, metrics, printed, refusal

CPU = torch.device("cpu")


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


@pytest.fixture
def folder(tmp_path):
    return write_kaldi(tmp_path / "kaldi")


def recipe_on(path, device=CPU, **changes):
    settings = FrameSettings(train=str(path), valid=str(path), **changes)
    corpus = FrameClassification.read_corpus(settings, 1)
    return FrameClassification(settings, corpus.metadata, device), corpus.train


def scores(capsys, run, path):
    return json.loads(printed(capsys, "eval", run, "--data", path).splitlines()[-1])


def test_it_learns_the_texts_of_a_manifest(data, out, capsys):
    train("frames", data, out, "--epochs", 4, "--lr", 0.1, "--layers", 1)
    best, got = min(metrics(out, "valid"), key=lambda line: line["loss"]), scores(capsys, out, data[1])
    assert got == {key: best[key] for key in ("loss", "accuracy", "utterance_accuracy")}
    assert got["utterance_accuracy"] == 1 and got["accuracy"] > 0.9


def test_it_learns_the_alignments_of_a_kaldi_folder(tmp_path, out, capsys):
    folder = write_kaldi(tmp_path / "long", lengths=(60, 1, 43))
    flags = "--epochs", 6, "--lr", 0.2, "--layers", 1, "--label-delay", 0, "--no-natural-gradient"
    got = scores(capsys, train("frames", (folder, folder), out, *flags), folder)
    assert got.keys() == {"loss", "accuracy"} and got["accuracy"] > 0.95


def test_chunks_label_every_frame_once_and_repeat_the_ends(folder):
    _, data = recipe_on(folder, chunk_width=4, left_context=3, label_delay=2)
    features, rows, labels = data.chunks(data.places, CPU)
    seen = []
    for row, label in zip(rows.tolist(), labels, strict=True):
        offset, chunk = divmod(row, len(data.places))
        index, start = data.places[chunk].tolist()
        whole = data.corpus.features(index)
        times = [min(max(time, 0), len(whole) - 1) for time in range(start - 3, start + 4 + 2)]
        assert (
            features[:, chunk].equal(whole[times]) and label == data.corpus.alignment(index)[start + offset]
        )
        seen.append((index, start + offset))
    utterances = enumerate(data.corpus.utterances)
    assert sorted(seen) == [(index, time) for index, each in utterances for time in range(each.frames)]


def test_a_label_sees_its_delay_and_no_gradient_enters_the_context(folder):
    recipe, _ = recipe_on(folder, hidden_size=5, proj_size=2, chunk_width=4, left_context=3, label_delay=2)
    features = (100 + torch.randn(9, 1, 3)).requires_grad_()
    logits = recipe.model(features, torch.tensor([1]))
    logits.square().sum().backward()
    assert features.grad.flatten(1).any(1).nonzero().flatten().tolist() == [3, 4, 5, 6]
    assert not recipe.model(features.index_fill(0, torch.tensor(2), 0), torch.tensor([1])).allclose(logits)


def test_scores_are_those_of_whole_recordings_however_the_chunks_are_batched(data):
    options = {"hidden_size": 5, "proj_size": 0, "chunk_width": 3, "batch_size": 2, "layers": 1}
    recipe, corpus = recipe_on(data[0], **options)
    torch.nn.init.normal_(recipe.model.output.weight, std=3)
    losses, right, recognised = [], [], []
    for index, label in enumerate(corpus.classes):
        features, rows, _ = corpus.chunks(corpus.places[corpus.places[:, 0] == index], CPU)
        log_probs = recipe.model(features, rows).detach().log_softmax(1)
        losses += (-log_probs[:, label]).tolist()
        right += (log_probs.argmax(1) == label).tolist()
        recognised.append(log_probs.sum(0).argmax().item() == label)
    expected = {
        "loss": np.mean(losses),
        "accuracy": np.mean(right),
        "utterance_accuracy": np.mean(recognised),
    }
    assert recipe.evaluate(corpus) == pytest.approx(expected, rel=1e-5)
    assert 0 < expected["utterance_accuracy"] < 1


def test_the_rate_falls_exponentially_and_the_weights_shrink_each_iteration(folder, tmp_path):
    flags = "--momentum", 0.75, "--lr-decay", 0.01, "--sync-every", 3, "--max-steps", 4, "--lr", 1e-12
    plain, shrunk = (
        train("frames", (folder, folder), tmp_path / str(factor), *flags, "--shrink", factor)
        for factor in (1, 0.5)
    )
    rates = [line["lr"] / 1e-12 for line in metrics(plain, "train")]
    assert rates == pytest.approx([0.25 * 0.01 ** (step / 8) for step in range(4)])
    weights = checkpoint(plain)["model"]
    expected = {name: weight * (1 if "normalise" in name else 0.5) for name, weight in weights.items()}
    assert_matches(checkpoint(shrunk)["model"], expected)


def test_it_shrinks_only_while_saturation_is_high(folder, tmp_path, capsys):
    def run(name, *flags):
        still = "--sync-every", 3, "--max-steps", 4, "--lr", 1e-12
        return train("frames", (folder, folder), tmp_path / name, *still, *flags)

    plain, shrunk = run("plain"), run("shrunk", "--shrink", 0.5)
    assert "saturation: layers.0 0." in capsys.readouterr().out
    before, after = (metrics(each, "valid")[-1]["saturation"] for each in (plain, shrunk))
    assert list(before) == ["layers.0", "layers.1"] and all(after[name] < before[name] for name in before)
    level = sum(before.values()) / 2
    for limit, same in ((level + 0.01, plain), (level - 0.01, shrunk)):
        got = run(str(limit), "--shrink", 0.5, "--shrink-above", limit)
        assert_matches(checkpoint(got)["model"], checkpoint(same)["model"])


def test_kaldi_2015_is_the_model_of_the_recipe(folder):
    recipe, data = recipe_on(folder, torch.device("meta"), **FrameClassification.presets["kaldi-2015"])
    sizes = [(x.input_size, x.hidden_size, x.proj_size, x.nonrec_proj_size) for x in recipe.model.layers]
    assert sizes == [(3, 1024, 256, 256), (512, 1024, 256, 256), (512, 1024, 256, 256)]
    assert data.chunks(data.places, CPU).features.shape[0] == 20 + 20 + 5
    assert len(recipe.make_optimizer().max_change_stats().limited) == 3 * (4 + 3 + 1) + 1
    assert recipe.natural.state_dict().keys() >= {"layers.2.peephole", "output.input"}


def test_the_back_ends_take_the_same_steps(folder, tmp_path, monkeypatch):
    # `saturation` is a Python loop on every back end, so its loop alone is kept from `running_on`.
    monkeypatch.setattr(sys.modules["fusedrnn.nn.saturation"], "loop", SimpleNamespace(scan=scan))
    flags = "--preset kaldi-2015 --layers 1 --nonrec-proj-size 2 --max-steps 2 --batch-size 11".split()
    models = []
    for backend in OURS:
        with running_on(backend) as device:
            run = train("frames", (folder, folder), tmp_path / backend, *flags, "--device", device)
        models.append({name: weight.cpu() for name, weight in checkpoint(run)["model"].items()})
        assert_matches(models[-1], models[0], tolerance=1e-4)


@pytest.mark.parametrize("count", [1, 2, 6, 7, 11, 12, 13])
def test_workers_get_every_item_and_as_many_batches(count):
    shares = [deal(np.arange(count), 2, rank, 3) for rank in range(3)]
    assert {len(share) for share in shares} == {-(-count // 6)}
    assert all(1 <= len(batch) <= 2 for share in shares for batch in share)
    dealt = np.concatenate([batch for share in shares for batch in share]).tolist()
    assert set(dealt) == set(range(count)) and len(dealt) == count + (0 < count % 6 < 3) * (3 - count % 6)


def test_mistakes_are_refused_before_training(data, folder, tmp_path, out, capsys):
    narrow = write_kaldi(tmp_path / "narrow", width=2)
    fast = write_manifest(tmp_path / "fast.csv", ["lo"], rate=16000)
    unseen = write_manifest(tmp_path / "unseen.csv", ["lo", "lo mi"])
    mistakes = {
        "is a Kaldi folder, but the training data is a CSV manifest": [(data[0], folder)],
        "is a CSV manifest, but the training data is a Kaldi folder": [(folder, data[1])],
        "has 2 features a frame, and the training data 3": [(folder, narrow)],
        "fast.csv, line 2": [(data[0], fast)],
        "unseen.csv, line 3: 'lo mi' is not a class": [(data[0], unseen)],
        "only one class": [(fast, fast)],
        "--nonrec-proj-size needs": [data, "--proj-size", 0, "--nonrec-proj-size", 2],
        "--shrink-above needs": [data, "--shrink-above", 0.4],
        "add --max-change-per-sample none": [data, "--no-natural-gradient", "--max-change-per-sample", 1],
        "--shrink": [data, "--shrink", 1.5],
    }
    for cause, (paths, *flags) in mistakes.items():
        assert cause in refusal(capsys, command("frames", paths, out, *flags))
    assert "--train and --valid" in refusal(capsys, ["train", "frames", "--out", out, "--train", data[0]])
    assert not out.exists()

    train("frames", (folder, folder), out, "--max-steps", 1)
    more = write_kaldi(tmp_path / "more", classes=5)
    assert "line 1: label 4 is beyond" in refusal(capsys, ["eval", out, "--data", more])
    assert "other data" in refusal(capsys, command("frames", (folder, more), out, "--resume"))
    assert "frames model" in refusal(capsys, ["transcribe", out, data[0]])
    assert "needs a transducer" in refusal(capsys, command("transducer", data, tmp_path / "t", "--init", out))
