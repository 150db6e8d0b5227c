"""What the speech recipes share: their data flags, the checks across corpora, and dealing out batches."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.settings import Settings, absolute_path, flag
from fusedrnn.trainer.speech.corpus import SpeechCorpus, open_corpus


@dataclasses.dataclass(frozen=True)
class SpeechSettings(Settings):
    train: str | None = flag(None, absolute_path, "the manifest to train on", adjustable=True)
    valid: str | None = flag(None, absolute_path, "the manifest to validate on", adjustable=True)

    def paths(self) -> tuple[Path, Path]:
        if not (self.train and self.valid):
            raise UserError("a new run needs both --train and --valid")
        return Path(self.train), Path(self.valid)


def feature_metadata(train: SpeechCorpus) -> dict[str, Any]:
    return {"sample_rate": train.sample_rate, "mean": train.mean, "deviation": train.deviation}


def open_like(path: Path, metadata: dict[str, Any]) -> SpeechCorpus:
    """A corpus of the same kind, sample rate and width as the one that gave these `feature_metadata`."""
    corpus, width = open_corpus(path, sample_rate=metadata["sample_rate"]), len(metadata["mean"])
    rates = corpus.sample_rate, metadata["sample_rate"]
    found, wanted = ("a CSV manifest" if rate else "a Kaldi folder" for rate in rates)
    if found != wanted:
        raise UserError(f"{path} is {found}, but the training data is {wanted}")
    if corpus.num_features != width:
        raise UserError(f"{path} has {corpus.num_features} features a frame, and the training data {width}")
    return corpus


class Normalise(nn.Module):
    """Gives each feature of the training data a mean of zero and a deviation of one."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, metadata: dict[str, Any]) -> None:
        super().__init__()
        self.register_buffer("mean", metadata["mean"].clone())
        self.register_buffer("deviation", metadata["deviation"].clone())

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation


def deal(items: np.ndarray, batch_size: int, rank: int, workers: int) -> list[np.ndarray]:
    """One worker's share of each run of `batch_size * workers` items.

    The last run repeats a few of its items where it must, so that no worker's share is empty.
    """
    runs = np.split(items, range(batch_size * workers, len(items), batch_size * workers))
    return [run[np.arange(rank, max(len(run), workers), workers) % len(run)] for run in runs]


def padded(sequences: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """The sequences side by side, time-major, and their lengths."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    return nn.utils.rnn.pad_sequence(sequences).to(device), lengths.to(device)
