"""`fusedrnn train frames`."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.recipe import Corpus, Loss, Recipe
from fusedrnn.trainer.settings import factor, flag, fraction, limit, or_none
from fusedrnn.trainer.speech import open_corpus
from fusedrnn.trainer.speech.acoustic_model import AcousticModel, AcousticSettings, LabelledCorpus
from fusedrnn.trainer.speech.training import deal, feature_metadata, open_like


@dataclasses.dataclass(frozen=True)
class FrameSettings(AcousticSettings):
    lr_decay: float = flag(0.1, factor, "the last rate, as a share of the first", adjustable=True)
    momentum: float = flag(0.5, fraction, "Kaldi's momentum, which leaves the size of a steady step alone")
    max_change: float | None = flag(0.75, limit, "limit on the norm of a component's step")
    global_max_change: float | None = flag(2.0, limit, "limit on the norm of the whole step")
    natural_gradient: bool = flag(True, bool, "precondition the gradients")
    max_change_per_sample: float | None = flag(None, limit, "the 2015 limit, with natural gradient")
    shrink: float = flag(1.0, factor, "factor on every weight, once in --sync-every steps")
    shrink_above: float | None = flag(None, or_none(fraction), "shrink only while saturation exceeds this")


class ChunkBatch(NamedTuple):
    data: LabelledCorpus
    places: np.ndarray  # rows of `data.places`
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
            "batch_size": 100,
            "lr": 3e-4,
            "max_change_per_sample": 0.075,
            "shrink": 0.99,
        },
    }
    settings: FrameSettings
    model: AcousticModel
    probe: torch.Tensor  # the training chunks on which saturation is measured, alike on every worker

    def __init__(self, settings: FrameSettings, metadata: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, metadata, device)
        self.model = AcousticModel(settings, metadata).to(device)
        self.natural: fusedrnn.optim.NaturalGradient | None = None
        self.kaldi_rate = settings.lr  # the rate as Kaldi states it, before the correction for momentum
        self.iterations = 0  # Kaldi's outer iterations, of --sync-every steps each

    @classmethod
    def read_corpus(cls, settings: FrameSettings, workers: int) -> Corpus:
        if settings.shrink_above is not None and settings.shrink == 1:
            raise UserError("--shrink-above needs a --shrink below 1, such as 0.99")
        train_path, valid_path = settings.paths()
        train = open_corpus(train_path)
        metadata = feature_metadata(train)
        valid = open_like(valid_path, metadata)
        texts = sorted({each.text for each in train.utterances if each.text is not None})
        metadata |= {"texts": texts, "classes": max(len(texts), train.num_labels or 0, valid.num_labels or 0)}
        if metadata["classes"] < 2:
            raise UserError(f"{train_path} has only one class, so there is nothing to learn")
        labelled_train, labelled_valid = (LabelledCorpus(each, metadata, settings) for each in (train, valid))
        return Corpus(labelled_train, labelled_valid, metadata, train.fingerprint + valid.fingerprint)

    def read_scored(self, path: Path) -> LabelledCorpus:
        return LabelledCorpus(open_like(path, self.metadata), self.metadata, self.settings)

    def initialise(self) -> None:
        if self.settings.max_change_per_sample and not self.settings.natural_gradient:
            raise UserError("--no-natural-gradient has no limit per sample: add --max-change-per-sample none")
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

    def batches(self, train: LabelledCorpus, epoch: int, rank: int, workers: int) -> list[ChunkBatch]:
        spacing = -(-len(train.places) // self.settings.batch_size)
        self.probe = train.chunks(train.places[::spacing], self.device).features
        places = np.random.default_rng([self.settings.seed, epoch]).permutation(train.places)
        shares = deal(places, self.settings.batch_size, rank, workers)
        return [ChunkBatch(train, share, workers) for share in shares]

    def backends(self, batch: ChunkBatch) -> dict[str, Any]:
        features = batch.data.chunks(batch.places, self.device).features
        return {"every layer": fusedrnn.explain(self.model.layers[0], features).choices[0]}

    def rate(self, batch: ChunkBatch, done: float) -> float:
        # The loss is a sum, and averaging over the workers would otherwise divide each frame's effect.
        self.kaldi_rate = batch.workers * self.settings.lr * self.settings.lr_decay**done
        return self.kaldi_rate * (1 - self.settings.momentum)

    def loss(self, model: nn.Module, batch: ChunkBatch) -> Loss:
        features, rows, labels = batch.data.chunks(batch.places, self.device)
        total = nn.functional.cross_entropy(model(features, rows), labels, reduction="sum")
        return Loss(total, total.detach(), len(labels))

    def saturation(self) -> dict[str, float]:
        return self.model.saturation(self.probe)

    def should_shrink(self) -> bool:
        if self.settings.shrink_above is None:
            return True
        verdict = [statistics.fmean(self.saturation().values()) > self.settings.shrink_above]
        if dist.is_initialized():  # machines that round differently must still decide alike
            dist.broadcast_object_list(verdict)
        return verdict[0]

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        if due := step // self.settings.sync_every - self.iterations:
            self.iterations += due
            if self.should_shrink():
                for weight in self.model.parameters():
                    weight.mul_(self.settings.shrink**due)

    def reset_carried_state(self) -> None:
        # Each of Kaldi's jobs starts its estimates afresh too. A diverged worker's would do harm for long.
        if self.natural:
            self.natural.load_state_dict(self.no_estimates)

    def eval_batches(self, data: LabelledCorpus) -> Iterator[dict[str, float]]:
        """Scores by chunks, as in training. A recording's class is the likeliest over all its frames."""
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
