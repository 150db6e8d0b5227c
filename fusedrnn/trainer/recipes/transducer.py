"""`fusedrnn train transducer`."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.run_folder import read_model
from fusedrnn.trainer.settings import absolute_path, flag, flag_name
from fusedrnn.trainer.speech.transcriber import SMALL, Batch, Transcriber, TranscriberSettings
from fusedrnn.trainer.speech.transducer_model import BLANK, Transducer, TransducerModelSettings

REJECTION_DIVISOR = 5  # divides the rate after each epoch that made the validation loss worse
_SIZES = {  # the settings on which the weights of each part depend
    "encoder": ("layers", "hidden_size", "stack", "joiner_size"),
    "predictor": ("predictor_size", "joiner_size"),
    "joiner": ("joiner_size",),
}
_SMALL_SIZES = {"predictor_size": 64, "joiner_size": 128}
_BY_SYMBOL = ("predictor.embedding.weight", "joiner.weight", "joiner.bias")  # have a row for each symbol


@dataclasses.dataclass(frozen=True)
class TransducerSettings(TranscriberSettings, TransducerModelSettings):
    init: str | None = flag(None, absolute_path, "a run whose weights to start from", adjustable=True)
    init_part: str = flag("all", ("all", "encoder", "predictor"), "what to take from that run")


class Transcription(Transcriber):
    """Train a transducer that turns speech into characters."""

    name = "transducer"
    settings_type = TransducerSettings
    presets = {
        "small": SMALL | _SMALL_SIZES | {"dropout": 0.3, "noise": 0.4, "lr": 2e-3, "epochs": 20},
        "large": {"lr": 1e-3, "clip_norm": 5.0, "batch_size": 16, "epochs": 30},
    }
    settings: TransducerSettings
    model: Transducer

    def __init__(self, settings: TransducerSettings, metadata: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, metadata, device)
        self.model = Transducer(settings, metadata).to(device)
        self.rejections, self.best_loss = 0, math.inf
        self.best_weights: dict[str, Tensor] = {}

    def initialise(self) -> None:
        if self.settings.init:
            self.take_weights(Path(self.settings.init), self.settings.init_part)
        elif self.settings.init_part != "all":
            raise UserError("--init-part needs --init RUN")
        self.keep_weights()

    def take_weights(self, run: Path, wanted: str) -> None:
        """Copy the `wanted` part, or all, of another run's model. The encoder brings its normalisation.

        A character that the other run lacks keeps its initial weights.
        """
        path, saved = read_model(run)
        if saved["recipe"] != self.name:
            raise UserError(f"--init needs a transducer, but {path} holds a {saved['recipe']} model")
        parts = list(_SIZES) if wanted == "all" else [wanted]
        for name in (name for part in parts for name in _SIZES[part]):
            if (theirs := saved["settings"][name]) != (ours := getattr(self.settings, name)):
                raise UserError(f"--init: {path} has {flag_name(name)} {theirs}, but this run has {ours}")
        if "encoder" in parts and (rate := saved["facts"]["sample_rate"]) != self.metadata["sample_rate"]:
            raise UserError(f"--init: {path} has a sample rate of {rate} Hz, unlike the training data")
        alphabet = enumerate(saved["facts"]["alphabet"], BLANK + 1)
        # For each symbol that both runs have: its row in our weights, and its row in theirs.
        shared = {self.symbols[each]: index for index, each in alphabet if each in self.symbols}
        shared[BLANK] = BLANK
        for name, weight in self.model.state_dict().items():
            if name.partition(".")[0] not in parts:
                continue
            source = saved["model"][name].to(self.device)
            if name in _BY_SYMBOL:
                weight[list(shared)] = source[list(shared.values())]
            else:
                weight.copy_(source)

    def keep_weights(self) -> None:
        self.best_weights = {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}

    def backends(self, batch: Batch) -> dict[str, Any]:
        lstm, (_, _, targets, _) = self.model.predictor.lstm, self.tensors(batch)
        symbols = torch.zeros(len(targets) + 1, len(batch.indices), lstm.input_size, device=self.device)
        return super().backends(batch) | {"predictor layer 0": fusedrnn.explain(lstm, symbols).choices[0]}

    def rate(self, batch: Batch, done: float) -> float:
        return self.settings.lr * REJECTION_DIVISOR**-self.rejections

    def end_epoch(self, valid_loss: float, optimizer: torch.optim.Optimizer) -> str | None:
        if valid_loss <= self.best_loss and math.isfinite(valid_loss):
            self.best_loss = valid_loss
            self.keep_weights()
            return None
        self.model.load_state_dict(self.best_weights)
        optimizer.state.clear()  # Adam's moments belong to the weights that were dropped
        self.rejections += 1
        return f"epoch rejected: back to the best weights, with the rate divided by {REJECTION_DIVISOR}"

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rejections", "best_loss", "best_weights")}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        vars(self).update(shared)
