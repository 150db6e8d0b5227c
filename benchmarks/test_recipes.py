"""One whole step of the trainer for each recipe, from fetching the batch to the update, on random data.

The stock twin has no natural gradient and no max-change, so it does less than `frames` does.
"""

import dataclasses
import math
import random
import re
import string

import pytest
import torch

from benchmarks import stock_recipes
from benchmarks.machine import ON_GPU
from fusedrnn.trainer.command import RECIPES
from fusedrnn.trainer.loop import Trainer
from fusedrnn.trainer.run_folder import RunFolder
from fusedrnn.trainer.settings import settle
from fusedrnn.trainer.workers import Workers
from tests.helpers.compare import assert_matches

PRESETS = [("lm", "small"), ("frames", "small"), ("transducer", "small")]
if ON_GPU:
    PRESETS += [("lm", "awd-wt2"), ("frames", "kaldi-2015"), ("transducer", "large")]


def write_text(folder, vocabulary):
    words = [f"w{index}" for index in range(vocabulary)] * 2
    random.Random(0).shuffle(words)
    for name in ("train.txt", "valid.txt"):
        (folder / name).write_text(" ".join(words))
    return {"data": str(folder)}


def write_speech(folder):
    """Sixteen recordings of two to four seconds, with twelve characters to a second."""
    soundfile = pytest.importorskip("soundfile")
    pytest.importorskip("kaldi_native_fbank")
    draws, lines = random.Random(0), ["audio,text"]
    for index, seconds in enumerate(torch.linspace(2, 4, 16).tolist()):
        soundfile.write(folder / f"{index}.wav", 0.1 * torch.randn(int(8000 * seconds)).numpy(), 8000)
        lines.append(f"{index}.wav,{''.join(draws.choices(string.ascii_lowercase, k=int(12 * seconds)))}")
    (folder / "all.csv").write_text("\n".join(lines))
    return dict.fromkeys(["train", "valid"], str(folder / "all.csv"))


def both_sides(kind, settings, corpus, device):
    """The recipe, its stock twin with the same weights, and the twin's kind of optimizer."""
    recipes = []
    for _ in range(2):
        torch.manual_seed(0)
        recipes.append(kind(settings, corpus.metadata, device))
    return *recipes, getattr(stock_recipes, kind.name)(recipes[1].model)


def loss_and_gradients(recipe, batch):
    loss = recipe.loss(recipe.model, batch).objective
    return dict(enumerate([loss, *torch.autograd.grad(loss, list(recipe.model.parameters()))]))


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")  # DropConnect's usual cost
@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_step(race, device, tmp_path, monkeypatch, name, preset):
    if name == "transducer":
        pytest.importorskip("torchaudio")
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path))
    data = (
        write_text(tmp_path, 10_000 if preset == "small" else 33_278)
        if name == "lm"
        else write_speech(tmp_path)
    )
    kind = RECIPES[name]
    settings = settle(kind.settings_type, kind.presets, {"preset": preset, **data}, None)
    corpus = kind.read_corpus(settings, 1)

    no_noise = {field: 0.0 for field in vars(settings) if re.search("dropout|noise", field)}
    recipe, twin, _ = both_sides(kind, dataclasses.replace(settings, **no_noise), corpus, device)
    batch = recipe.batches(corpus.train, 0, 0, 1)[0]
    assert_matches(loss_and_gradients(recipe, batch), loss_and_gradients(twin, batch), tolerance=2e-2)

    recipe, twin, optimizer_type = both_sides(kind, settings, corpus, device)
    trainer = Trainer(recipe, corpus, RunFolder(tmp_path), Workers(device))
    rate = twin.rate(batch, 0.0) / (1000 if name == "frames" else 1)  # without max-change it would diverge
    optimizer = optimizer_type(twin.model.parameters(), lr=rate, fused=True)

    def ours():
        assert math.isfinite(trainer.step(batch, 0.0)), "a skipped step would look fast"

    def stock():
        optimizer.zero_grad()
        loss = twin.loss(twin.model, batch)
        loss.objective.backward()
        torch.nn.utils.clip_grad_norm_(twin.model.parameters(), settings.clip_norm or math.inf)
        optimizer.step()
        assert math.isfinite(loss.total.item())

    for _ in range(12 if name == "frames" else 1):  # natural gradient does more in its first ten steps
        ours()
    stock()
    backend = "+".join(sorted({choice.name for choice in recipe.backends(batch).values()}))
    precision = "tf32" if device.type == "cuda" else "float32"
    work = f"a step of train {name}, preset {preset}"
    race(work, ours, {"stock PyTorch": stock}, backend=backend, precision=precision)
