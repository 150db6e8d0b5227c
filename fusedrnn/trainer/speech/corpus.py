"""A checked corpus, from a CSV manifest or a Kaldi folder."""

import hashlib
import itertools
import json
import os
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.log import log, progress_bar
from fusedrnn.trainer.speech import audio, kaldi
from fusedrnn.trainer.speech.cache import Index, cached
from fusedrnn.trainer.speech.files import refuse_pipe, require_file
from fusedrnn.trainer.speech.manifest import read_manifest

_Computed = tuple[np.ndarray, np.ndarray | None, bytes]  # features, alignment, a digest of their source
_LEAST_DEVIATION = 1e-3


class Utterance(NamedTuple):
    frames: int
    text: str | None  # None in a Kaldi folder
    origin: str  # for messages: "train.csv, line 7"


class SpeechCorpus:
    """Utterances in their file's order, with features that stay on disk until they are asked for.

    Attributes:
        sample_rate: in Hz, or None for a Kaldi folder.
        num_labels: one more than the largest label of any alignment, or None for a manifest.
        mean, deviation: [num_features], over all frames. The deviation is never zero.
        fingerprint: a digest of the data, which does not depend on where its files are.
    """

    def __init__(self, words: np.ndarray, index: Index, rows: list[tuple[str | None, str]]) -> None:
        self.utterances = [Utterance(count, *row) for count, row in zip(index["frames"], rows, strict=True)]
        self.sample_rate: int | None = index["sample_rate"]
        self.num_labels: int | None = index["num_labels"]
        self.mean, self.deviation = (torch.tensor(index[name]).float() for name in ("mean", "deviation"))
        self.num_features = len(self.mean)
        content = [index["digest"], self.sample_rate, self.num_features, [text for text, _ in rows]]
        self.fingerprint = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        self._words = np.asarray(words)
        width = self.num_features + (self.num_labels is not None)
        self._starts = [0, *itertools.accumulate(count * width for count in index["frames"])]

    def __len__(self) -> int:
        return len(self.utterances)

    def features(self, index: int, start: int | None = None, stop: int | None = None) -> Tensor:
        """An utterance's frames [start:stop], as a new float32 tensor [frames, num_features]."""
        return torch.from_numpy(self._parts(index)[0].reshape(-1, self.num_features)[start:stop].copy())

    def alignment(self, index: int) -> Tensor | None:
        """The int64 label of each frame of an utterance, or None for a manifest."""
        if self.num_labels is None:
            return None
        return torch.from_numpy(self._parts(index)[1].view(np.int32).astype(np.int64))

    def _parts(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        index = range(len(self))[index]
        words = self._words[self._starts[index] : self._starts[index + 1]]
        size = self.utterances[index].frames * self.num_features
        return words[:size], words[size:]


def open_corpus(
    path: str | Path, *, sample_rate: int | None = None, num_bins: int = audio.NUM_BINS
) -> SpeechCorpus:
    """Check a manifest or a Kaldi folder, and compute its features unless the cache has them.

    Any number of processes may do so at once. `sample_rate` is the run's, if it has one yet; it and
    `num_bins` apply to a manifest only.
    """
    refuse_pipe(str(path), "")
    path = Path(path)
    return _open_kaldi(path) if os.path.isdir(path) else _open_manifest(path, sample_rate, num_bins)


def _open_manifest(path: Path, sample_rate: int | None, num_bins: int) -> SpeechCorpus:
    recordings = read_manifest(path)
    for recording in recordings:
        require_file(recording.audio, recording.origin)

    def write(file: BinaryIO) -> Index:
        # All the headers first, so that most mistakes are found before the slow part.
        rates = [audio.read_rate(recording.audio, recording.origin) for recording in recordings]
        expected = sample_rate or statistics.mode(rates)
        for recording, rate in zip(recordings, rates, strict=True):
            audio.check_rate(recording.audio, recording.origin, rate, expected)
        computed = (audio.compute_features(each.audio, each.origin, num_bins) for each in recordings)
        items = ((features, None, digest) for features, digest in computed)
        return _write(file, items, len(recordings), path) | {"sample_rate": expected}

    words, index = cached(f"{path.resolve()} {num_bins}", (each.audio for each in recordings), write)
    if sample_rate:
        audio.check_rate(recordings[0].audio, recordings[0].origin, index["sample_rate"], sample_rate)
    return SpeechCorpus(words, index, [(recording.text, recording.origin) for recording in recordings])


def _open_kaldi(folder: Path) -> SpeechCorpus:
    script, archive = folder / "feats.scp", folder / "ali.ark"
    kaldi.refuse_unprepared(script, archive)
    entries: dict[str, kaldi.ScriptEntry] = {}
    for entry in kaldi.read_script(script):
        if (first := entries.setdefault(entry.key, entry)) is not entry:
            raise UserError(f"the key {entry.key} is already at {first.origin}", entry.origin)
    require_file(archive)

    def write(file: BinaryIO) -> Index:
        offsets: dict[str, int] = {}
        for key, offset, _ in kaldi.read_alignments(archive):
            if offsets.setdefault(key, offset) != offset:
                raise UserError(f"{archive} has two alignments for {key}")
        keys = [key for key in entries if key in offsets]
        if not keys:
            raise UserError(f"{script} and {archive} have no utterance in common")
        items = _aligned([entries[key] for key in keys], archive, offsets)
        return _write(file, items, len(keys), folder) | {"sample_rate": None, "keys": keys}

    sources = dict.fromkeys([script, archive, *(entry.archive for entry in entries.values())])
    words, index = cached(str(folder.resolve()), sources, write)
    rows: list[tuple[str | None, str]] = [(None, entries.pop(key).origin) for key in index["keys"]]
    if entries:  # Kaldi's aligner usually fails on a few utterances, and its trainers leave them out too
        first = next(iter(entries.values()))
        notice = f"{first.key} has no alignment in {archive}; left out {len(entries)} in all"
        log(f"{first.origin}: {notice}", stderr=True)
    return SpeechCorpus(words, index, rows)


def _aligned(entries: list[kaldi.ScriptEntry], archive: Path, offsets: dict[str, int]) -> Iterator[_Computed]:
    width = 0
    for entry in entries:
        features = kaldi.read_matrix(entry)
        _, _, labels = next(kaldi.read_alignments(archive, offsets[entry.key]))
        (frames, columns), key = features.shape, entry.key
        if len(labels) != frames:
            cause = f"{key} has {frames} frames, but its alignment in {archive} has {len(labels)}"
            raise UserError(cause, entry.origin)
        width = width or columns
        if columns != width:
            raise UserError(f"{key} has {columns} features a frame, and those above {width}", entry.origin)
        yield features, labels, hashlib.sha256(features.tobytes() + labels.tobytes()).digest()


def _write(file: BinaryIO, items: Iterable[_Computed], count: int, source: Path) -> Index:
    """Write the utterances one at a time, and gather what a recipe needs to know of them all."""
    frames, digest, num_labels = [], hashlib.sha256(), None
    moments: Any = 0
    with progress_bar(items, desc=f"features of {source}", total=count, unit=" utterances") as bar:
        for features, labels, source_digest in bar:
            file.write(features.tobytes())
            if labels is not None:
                file.write(labels.tobytes())
                num_labels = max(num_labels or 0, int(labels.max()) + 1)
            frames.append(len(features))
            digest.update(source_digest)
            precise = features.astype(np.float64)
            moments += np.stack([precise.sum(0), np.square(precise).sum(0)])
    mean, mean_square = moments / sum(frames)
    deviation = np.sqrt(np.maximum(mean_square - mean**2, _LEAST_DEVIATION**2))
    return {
        "frames": frames,
        "digest": digest.hexdigest(),
        "num_labels": num_labels,
        "mean": mean.tolist(),
        "deviation": deviation.tolist(),
    }
