"""Tiny training runs, and what they leave behind."""

import json
import random

import torch

from fusedrnn.cli.command import main

TINY = "--embedding-size 6 --hidden-size 12 --batch-size 4 --window 6 --lr 2 --epochs 2 --device cpu".split()
TINY += ["--no-plot"]
# Everything that resuming has to restore: masks, drawn windows, momentum, counts and averaged weights.
STATEFUL = [
    *TINY,
    *"--layers 2 --untied --vary-window --momentum 0.5 --max-change 0.2 --patience 1 --epochs 5".split(),
    *"--word-dropout 0.1 --layer-dropout 0.2 --weight-dropout 0.3".split(),
]


def sentences(count, seed=0):
    """Lines that count upwards from a random word, which a model soon learns."""
    draws = random.Random(seed)
    lines = [[f"w{start + step}" for step in range(5)] for start in draws.choices(range(12), k=count)]
    return "".join(" ".join(line) + "\n" for line in lines)


def write_corpus(folder, lines=41, worsening=False):
    """With `worsening`, valid.txt is all <unk>, which each epoch makes less likely."""
    folder.mkdir()
    (folder / "train.txt").write_text(sentences(lines))
    (folder / "valid.txt").write_text("unseen " * 20 if worsening else sentences(8, seed=1))
    return folder


def command(data, out, *flags):
    return [str(word) for word in ("train", "lm", "--data", data, "--out", out, *flags)]


def train(data, out, *flags):
    assert main(command(data, out, *flags)) == 0
    return out


def checkpoint(run, name="checkpoint.pt"):
    return torch.load(run / name, weights_only=True)


def metrics(run, split=None):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if split in (None, line["split"])]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same_bits(got, expected, place=""):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys(), place
        for key in expected:
            assert_same_bits(got[key], expected[key], f"{place}/{key}")
    elif isinstance(expected, list | tuple):
        assert_same_bits(dict(enumerate(got)), dict(enumerate(expected)), place)
    else:
        assert torch.equal(got, expected) if torch.is_tensor(expected) else got == expected, place


def assert_same_run(run, unbroken):
    got, expected = checkpoint(run), checkpoint(unbroken)
    for part in ("step", "model", "optimizer", "schedule", "workers", "safeguards"):
        assert_same_bits(got[part], expected[part], part)
    assert metrics(run, "train") == metrics(unbroken, "train")


def steps_logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b'"train"') if path.exists() else 0


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


def refusal(capsys, arguments):
    """The one line with which the command refuses these arguments."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line
