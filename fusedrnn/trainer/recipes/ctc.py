"""`fusedrnn train ctc`."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.log import log
from fusedrnn.trainer.recipe import Corpus
from fusedrnn.trainer.speech.transcriber import SMALL, Batch, Transcriber, TranscriberSettings
from fusedrnn.trainer.speech.transducer_model import BLANK, Encoder


class CTCModel(nn.Module):
    def __init__(self, settings: TranscriberSettings, metadata: dict[str, Any]) -> None:
        super().__init__()
        self.encoder = Encoder(settings, metadata, len(metadata["alphabet"]) + 1)

    def forward(self, features: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        logits, lengths = self.encoder(features, lengths)
        return self.summed_loss(logits, lengths, targets, target_lengths)

    def summed_loss(self, logits: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        """A recording with too few steps for its text adds nothing."""
        log_probs = logits.log_softmax(2).transpose(0, 1)
        return nn.functional.ctc_loss(
            log_probs, targets.T, lengths, target_lengths, BLANK, "sum", zero_infinity=True
        )

    def decode(self, logits: Tensor, lengths: Tensor) -> list[list[int]]:
        """Greedy search: the likeliest symbol of each step, without repeats and then without blanks."""
        paths = (row[:length].argmax(1) for row, length in zip(logits.cpu(), lengths.tolist(), strict=True))
        return [[each for each in path.unique_consecutive().tolist() if each != BLANK] for path in paths]


class CTC(Transcriber):
    """Train a bidirectional LSTM with the CTC loss, to turn speech into characters."""

    name = "ctc"
    settings_type = TranscriberSettings
    presets = {"small": SMALL | {"stack": 2, "dropout": 0.4, "noise": 0.7, "lr": 4e-3, "epochs": 30}}

    def __init__(self, settings: TranscriberSettings, metadata: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, metadata, device)
        self.model = CTCModel(settings, metadata).to(device)

    @classmethod
    def read_corpus(cls, settings: TranscriberSettings, workers: int) -> Corpus:
        corpus = super().read_corpus(settings, workers)
        for data in (corpus.train, corpus.valid):
            # Each character takes a step, and so does the blank between two that are the same.
            short = [
                origin
                for frames, text, origin in data.utterances
                if -(-frames // settings.stack) < len(text) + sum(a == b for a, b in itertools.pairwise(text))
            ]
            cause = f"too short for its text at --stack {settings.stack}"
            if len(short) == len(data):
                raise UserError(f"{short[0]}: this and every other recording is {cause}")
            if short:
                log(f"{short[0]}: {cause}; the loss leaves out {len(short)} in all", stderr=True)
        return corpus

    def rate(self, batch: Batch, done: float) -> float:
        return self.settings.lr * (1 + math.cos(math.pi * done)) / 2
