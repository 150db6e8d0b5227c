"""`fusedrnn train frames`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.recipe import Corpus, Loss, Recipe
from fusedrnn.trainer.settings import factor, flag, fraction, or_none, positive
from fusedrnn.trainer.speech import open_corpus
from fusedrnn.trainer.speech.acoustic_model import AcousticModel, AcousticSettings, LabelledCorpus
from fusedrnn.trainer.speech.training import deal, feature_facts, open_like

_limit = or_none(positive)


@dataclasses.dataclass(frozen=True)
class FrameSettings(AcousticSettings):
    lr_decay: float = flag(0.1, factor, "the last rate, as a share of the first", adjustable=True)
    momentum: float = flag(0.5, fraction, "Kaldi's momentum, which leaves the size of a steady step alone")
    max_change: float | None = flag(0.75, _limit, "limit on the norm of a component's step")
    global_max_change: float | None = flag(2.0, _limit, "limit on the norm of the whole step")
    natural_gradient: bool = flag(True, bool, "precondition the gradients")
    max_change_per_sample: float | None = flag(None, _limit, "the 2015 limit, with natural gradient")
    shrink: float = flag(1.0, factor, "factor on every weight, once in --sync-every steps")


class Batch(NamedTuple):
    data: LabelledCorpus
    places: np.ndarray
    workers: int


class FrameClassification(Recipe):
    """Train Kaldi's LSTM acoustic model to classify frames, from a manifest or a Kaldi folder."""

    name = "frames"
    unit = "frames"
    settings_type = FrameSettings
    presets = {
        "small": {"lr": 3e-3, "epochs": 15},
        "kaldi-2015": {
            "layers": 3,
            "hidden_size": 1024,
            "proj_size": 256,
            "nonrec_proj_size": 256,
            "clip_mode": "split",
            "chunk_width": 20,
            "left_context": 20,
            "label_delay": 5,
            "batch_size": 100,
            "lr": 3e-4,
            "max_change_per_sample": 0.075,
            "shrink": 0.99,
        },
    }
    settings: FrameSettings
    model: AcousticModel

    def __init__(self, settings: FrameSettings, facts: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, facts, device)
        self.model = AcousticModel(settings, facts).to(device)
        self.natural: fusedrnn.optim.NaturalGradient | None = None
        self.kaldi_rate = settings.lr
        self.iterations = 0

    @classmethod
    def read_corpus(cls, settings: FrameSettings, workers: int) -> Corpus:
        train_path, valid_path = settings.paths()
        train = open_corpus(train_path)
        facts = feature_facts(train)
        valid = open_like(valid_path, facts)
        texts = sorted({each.text for each in train.utterances if each.text is not None})
        facts |= {"texts": texts, "classes": max(len(texts), train.num_labels or 0, valid.num_labels or 0)}
        if facts["classes"] < 2:
            raise UserError(f"{train_path} has only one class, so there is nothing to learn")
        data = (LabelledCorpus(corpus, facts, settings) for corpus in (train, valid))
        return Corpus(next(data), next(data), facts, train.fingerprint + valid.fingerprint)

    def read_scored(self, path: Path) -> LabelledCorpus:
        return LabelledCorpus(open_like(path, self.facts), self.facts, self.settings)

    def initialise(self) -> None:
        nn.init.zeros_(self.model.output.weight)
        nn.init.zeros_(self.model.output.bias)

    def make_optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        if settings.natural_gradient:
            self.natural = fusedrnn.optim.NaturalGradient(
                self.model, max_change_per_sample=settings.max_change_per_sample, lr=lambda: self.kaldi_rate
            )
            self.no_estimates = self.natural.state_dict()
        groups = fusedrnn.optim.components(self.model, per_gate=settings.clip_mode != "joint")
        options = ("lr", "momentum", "max_change", "global_max_change")
        return fusedrnn.optim.SGD(groups, **{name: getattr(settings, name) for name in options})

    def batches(self, train: LabelledCorpus, epoch: int, rank: int, workers: int) -> list[Batch]:
        places = np.random.default_rng([self.settings.seed, epoch]).permutation(train.places)
        return [Batch(train, own, workers) for own in deal(places, self.settings.batch_size, rank, workers)]

    def explain(self, batch: Batch) -> str:
        features = batch.data.chunks(batch.places, self.device).features
        choice = fusedrnn.explain(self.model.layers[0], features).removeprefix("layer 0: ")
        return f"back end of every layer: {choice}"

    def rate(self, batch: Batch, done: float) -> float:
        # The loss is a sum, and averaging over the workers would otherwise divide each frame's effect.
        self.kaldi_rate = batch.workers * self.settings.lr * self.settings.lr_decay**done
        return self.kaldi_rate * (1 - self.settings.momentum)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        features, rows, labels = batch.data.chunks(batch.places, self.device)
        total = nn.functional.cross_entropy(model(features, rows), labels, reduction="sum")
        return Loss(total, total.detach(), len(labels))

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if due := step // self.settings.sync_every - self.iterations:
            self.iterations += due
            for weight in self.model.parameters():
                weight.mul_(self.settings.shrink**due)

    def forget(self) -> None:
        if self.natural:  # as each of Kaldi's jobs does; a diverged worker's estimates would last for long
            self.natural.load_state_dict(self.no_estimates)

    def tallies(self, data: LabelledCorpus) -> Iterator[dict[str, float]]:
        """Chunk by chunk, as in training. A recording's class is the likeliest over all of its frames."""
        evidence: dict[int, Any] = defaultdict(int)
        for places in deal(data.places, self.settings.batch_size, 0, 1):
            features, rows, labels = data.chunks(places, self.device)
            log_probs = self.model(features, rows).log_softmax(1)
            tally = {
                "loss": nn.functional.nll_loss(log_probs, labels, reduction="sum").item(),
                "correct": int((log_probs.argmax(1) == labels).sum()),
                "frames": len(labels),
                "recognised": 0,
                "utterances": 0,
            }
            if data.classes:
                by_chunk = log_probs.new_zeros(len(places), log_probs.shape[1])
                by_chunk = by_chunk.index_add_(0, rows % len(places), log_probs).cpu()
                for (index, start), part in zip(places.tolist(), by_chunk, strict=True):
                    evidence[index] += part
                    if start + self.settings.chunk_width >= data.corpus.utterances[index].frames:
                        tally["recognised"] += int(evidence.pop(index).argmax()) == data.classes[index]
                        tally["utterances"] += 1
            yield tally

    def scores(self, sums: dict[str, float]) -> dict[str, float]:
        scores = {"loss": sums["loss"] / sums["frames"], "accuracy": sums["correct"] / sums["frames"]}
        if sums["utterances"]:
            scores["utterance_accuracy"] = sums["recognised"] / sums["utterances"]
        return scores

    def state_dict(self) -> dict[str, Any]:
        return {"iterations": self.iterations}

    def worker_state(self) -> dict[str, Any]:
        return {"preconditioners": self.natural and self.natural.state_dict()}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        self.iterations = shared["iterations"]
        if self.natural:
            self.natural.load_state_dict(own["preconditioners"])
