"""Tiny corpora and runs of the speech recipes. Each word is a tone."""

import numpy as np
import pytest

from fusedrnn.cli.command import main

soundfile = pytest.importorskip("soundfile")
kaldi_io = pytest.importorskip("kaldi_native_io")

PITCHES = {"lo": 300, "mi": 1000, "hé": 2500}
_SHARED = "--hidden-size 8 --batch-size 3 --epochs 2 --device cpu --no-plot"
TINY = {
    "frames": f"{_SHARED} --proj-size 4 --chunk-width 5 --left-context 2 --label-delay 1 --lr 0.03".split(),
    "ctc": f"{_SHARED} --layers 1 --stack 2 --lr 0.05".split(),
    "transducer": f"{_SHARED} --layers 1 --predictor-size 6 --joiner-size 8 --stack 2 --lr 0.03".split(),
}


def write_manifest(path, texts, seed=0, rate=8000, spoken=None):
    """`spoken` is what the recordings hold, if that is not `texts`."""
    draws, lines = np.random.default_rng(seed), ["audio,text"]
    for index, (text, words) in enumerate(zip(texts, spoken or texts, strict=True)):
        times = np.arange(draws.integers(rate // 14, rate // 8)) / rate
        tones = np.concatenate([np.sin(2 * np.pi * PITCHES[word] * times) for word in words.split()])
        soundfile.write(path.with_name(f"{path.stem}{index}.wav"), draws.normal(0.3 * tones, 0.01), rate)
        lines.append(f"{path.stem}{index}.wav,{text}")
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def write_data(folder, count=13, misleading=False):
    """With `misleading`, valid.csv has the wrong words, so that its loss rises as the model learns."""
    folder.mkdir()
    words = list(PITCHES)
    train = write_manifest(folder / "train.csv", (words * count)[:count])
    return train, write_manifest(folder / "valid.csv", words, 1, spoken=misleading and words[1:] + words[:1])


def write_kaldi(folder, lengths=(11, 4, 17, 1, 9), width=3, classes=3):
    """Each frame's label can be read off its features."""
    folder.mkdir()
    draws = np.random.default_rng(0)
    with (
        kaldi_io.FloatMatrixWriter(f"ark,scp:{folder}/feats.ark,{folder}/feats.scp") as features,
        kaldi_io.Int32VectorWriter(f"ark:{folder}/ali.ark") as alignments,
    ):
        for index, length in enumerate(lengths):
            labels = draws.integers(classes, size=length)
            features.write(f"u{index}", (100 + 10 * np.eye(width)[labels % width]).astype(np.float32))
            alignments.write(f"u{index}", labels.tolist())
    return folder


def command(recipe, data, out, *flags):
    words = "train", recipe, "--train", data[0], "--valid", data[1], "--out", out, *TINY[recipe], *flags
    return [str(word) for word in words]


def train(recipe, data, out, *flags):
    assert main(command(recipe, data, out, *flags)) == 0
    return out
