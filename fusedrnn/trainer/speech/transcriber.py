"""What the recipes that turn speech into characters share: their batches, optimizer and scores."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.recipe import Corpus, Loss, Recipe
from fusedrnn.trainer.settings import flag, fraction, limit
from fusedrnn.trainer.speech import SpeechCorpus, audio_features, import_extra, open_corpus
from fusedrnn.trainer.speech.training import deal, feature_metadata, open_like, padded
from fusedrnn.trainer.speech.transducer_model import BLANK, EncoderSettings

_LENGTH_JITTER = 0.2  # relative noise on the lengths before sorting, so that each epoch has other batches
SMALL = {"layers": 2, "hidden_size": 128, "clip_norm": 5.0, "batch_size": 16}  # in each recipe's `small`


@dataclasses.dataclass(frozen=True)
class TranscriberSettings(EncoderSettings):
    beta1: float = flag(0.9, fraction, "momentum of Adam")
    max_change: float | None = flag(None, limit, "limit on the norm of a component's step")


class Batch(NamedTuple):
    corpus: SpeechCorpus
    indices: np.ndarray


def _manifest(path: Path) -> Path:
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder, but this recipe needs a CSV manifest, which has the texts")
    return path


class Transcriber(Recipe):
    """Its model has an `encoder`, and the methods `summed_loss` and `decode` for what that gives."""

    unit = "symbols"  # each character, and each transcript's end
    model: Any

    def __init__(self, settings: TranscriberSettings, metadata: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, metadata, device)
        self.symbols = {character: index for index, character in enumerate(metadata["alphabet"], BLANK + 1)}

    @classmethod
    def read_corpus(cls, settings: TranscriberSettings, workers: int) -> Corpus:
        train_path, valid_path = map(_manifest, settings.paths())
        import_extra("jiwer")  # if it is missing, fail now rather than after the first epoch
        train = open_corpus(train_path)
        alphabet = sorted({character for each in train.utterances for character in each.text or ""})
        if not alphabet:
            raise UserError(f"every text in {train_path} is empty, so there is nothing to learn")
        metadata = feature_metadata(train) | {"alphabet": alphabet}
        valid = open_like(valid_path, metadata)
        return Corpus(train, valid, metadata, train.fingerprint + valid.fingerprint)

    def read_scored(self, path: Path) -> SpeechCorpus:
        return open_like(_manifest(path), self.metadata)

    def make_optimizer(self) -> torch.optim.Optimizer:
        groups, betas = fusedrnn.optim.components(self.model), (self.settings.beta1, 0.999)
        return fusedrnn.optim.Adam(groups, self.settings.lr, betas, max_change=self.settings.max_change)

    def batches(self, train: SpeechCorpus, epoch: int, rank: int, workers: int) -> list[Batch]:
        """Recordings of about one length go together, and the batches come in a random order."""
        draws = np.random.default_rng([self.settings.seed, epoch])
        jitter = draws.uniform(1, 1 + _LENGTH_JITTER, len(train))
        lengths = [each.frames for each in train.utterances] * jitter
        shares = deal(lengths.argsort(kind="stable"), self.settings.batch_size, rank, workers)
        return [Batch(train, shares[index]) for index in draws.permutation(len(shares))]

    def tensors(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Features, targets and their lengths. A character outside the alphabet is left out of the loss."""
        corpus, indices = batch.corpus, batch.indices.tolist()
        texts = (corpus.utterances[index].text or "" for index in indices)
        targets = ([self.symbols[each] for each in text if each in self.symbols] for text in texts)
        return (
            *padded([corpus.features(index) for index in indices], self.device),
            *padded([torch.tensor(symbols, dtype=torch.int64) for symbols in targets], self.device),
        )

    def backends(self, batch: Batch) -> dict[str, Any]:
        lstm, (features, lengths, _, _) = self.model.encoder.lstm, self.tensors(batch)
        steps = features.new_zeros(-(-len(features) // self.settings.stack), len(lengths), lstm.input_size)
        choices = fusedrnn.explain(lstm, steps, lengths=-(-lengths // self.settings.stack)).choices
        return {f"encoder layer {index}": choice for index, choice in enumerate(choices)}

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        *_, target_lengths = tensors = self.tensors(batch)
        total, size = model(*tensors), len(target_lengths)
        return Loss(total / size, total.detach(), int(target_lengths.sum()) + size)

    def texts(self, encoded: Tensor, lengths: Tensor) -> list[str]:
        alphabet, rows = self.metadata["alphabet"], self.model.decode(encoded, lengths)
        return [" ".join("".join(alphabet[symbol - 1] for symbol in row).split()) for row in rows]

    def eval_batches(self, data: SpeechCorpus) -> Iterator[dict[str, float]]:
        order = np.argsort([each.frames for each in data.utterances], kind="stable")
        for indices in deal(order, self.settings.batch_size, 0, 1):
            features, lengths, targets, target_lengths = self.tensors(Batch(data, indices))
            encoded, lengths = self.model.encoder(features, lengths)
            spoken = [data.utterances[index].text for index in indices]
            words = import_extra("jiwer").process_words(spoken, self.texts(encoded, lengths))
            yield {
                "loss": self.model.summed_loss(encoded, lengths, targets, target_lengths).item(),
                "symbols": int(target_lengths.sum()) + len(indices),
                "errors": words.substitutions + words.deletions + words.insertions,
                "words": words.substitutions + words.deletions + words.hits,
            }

    def scores(self, sums: dict[str, float]) -> dict[str, float]:
        return {"loss": sums["loss"] / sums["symbols"], "wer": sums["errors"] / max(sums["words"], 1)}

    @torch.no_grad()
    def transcribe(self, path: str) -> str:
        features = audio_features(path, self.metadata["sample_rate"])
        return self.texts(*self.model.eval().encoder(*padded([features], self.device)))[0]
