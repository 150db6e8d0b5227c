"""Kaldi's LSTM acoustic model, and the chunks that it reads."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.settings import count, flag, limit, whole
from fusedrnn.trainer.speech.corpus import SpeechCorpus
from fusedrnn.trainer.speech.training import Normalise, SpeechSettings


@dataclasses.dataclass(frozen=True)
class AcousticSettings(SpeechSettings):
    layers: int = flag(2, count, "LSTMP layers")
    hidden_size: int = flag(128, count, "cells in each layer")
    proj_size: int = flag(64, whole, "width of the recurrent projection; 0 for no projection")
    nonrec_proj_size: int = flag(0, whole, "width of the projection that is only output")
    chunk_width: int = flag(20, count, "labelled frames in a chunk")
    left_context: int = flag(20, whole, "frames before a chunk, which no gradient enters")
    label_delay: int = flag(5, whole, "frames that the model reads past the one that it labels")
    clip_threshold: float | None = flag(30.0, limit, "limit on each state's gradient")
    clip_mode: str = flag("joint", ("joint", "split", "value"), "the last two also take each gate alone")


class Chunks(NamedTuple):
    features: Tensor  # [left context + chunk width + label delay, B, features]
    rows: Tensor  # [N] the place of each labelled frame in [chunk width * B]
    labels: Tensor  # [N]


class LabelledCorpus:
    """A corpus with a class for each frame: its alignment's, or else its recording's text."""

    def __init__(self, corpus: SpeechCorpus, metadata: dict[str, Any], settings: AcousticSettings) -> None:
        self.corpus, self.settings = corpus, settings
        classes = {text: index for index, text in enumerate(metadata["texts"])}
        known = metadata["classes"]
        for index, (_, text, origin) in enumerate(corpus.utterances):
            if text is not None and text not in classes:
                raise UserError(f"{text!r} is not a class, since no training recording has that text", origin)
            labels = corpus.alignment(index) if (corpus.num_labels or 0) > known else None
            if labels is not None and labels.max() >= known:
                raise UserError(f"label {int(labels.max())} is beyond the model's {known} classes", origin)
        self.classes = [classes[text] for _, text, _ in corpus.utterances if text is not None]
        counts = np.array([-(-each.frames // settings.chunk_width) for each in corpus.utterances])
        owners = np.repeat(np.arange(len(counts)), counts)
        starts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * settings.chunk_width
        self.places = np.stack([owners, starts], 1)  # each chunk's utterance, and its first labelled frame

    def chunks(self, places: np.ndarray, device: torch.device) -> Chunks:
        """As in Kaldi, an utterance's first and last frames stand in for those beyond its ends."""
        left, width, delay = self.settings.left_context, self.settings.chunk_width, self.settings.label_delay
        features, labels = [], torch.full((width, len(places)), -1)
        for row, (index, start) in enumerate(places.tolist()):
            frames = self.corpus.utterances[index].frames
            first, stop = max(start - left, 0), start + width + delay
            times = torch.arange(start - left, stop).clamp(0, frames - 1)
            features.append(self.corpus.features(index, first, stop)[times - first])
            own = self.corpus.alignment(index)
            labels[: frames - start, row] = self.classes[index] if own is None else own[start : start + width]
        rows = (labels.flatten() >= 0).nonzero()[:, 0]
        return Chunks(*(x.to(device) for x in (torch.stack(features, 1), rows, labels.flatten()[rows])))


class AcousticModel(nn.Module):
    def __init__(self, settings: AcousticSettings, metadata: dict[str, Any]) -> None:
        super().__init__()
        if settings.nonrec_proj_size and not settings.proj_size:
            raise UserError("--nonrec-proj-size needs a --proj-size above zero")
        self.left_context, self.label_delay = settings.left_context, settings.label_delay
        sizes = settings.hidden_size, settings.proj_size, settings.nonrec_proj_size
        width = settings.proj_size + settings.nonrec_proj_size or settings.hidden_size
        self.normalise = Normalise(metadata)
        input_sizes = [len(metadata["mean"]), *[width] * (settings.layers - 1)]
        clip: dict[str, Any] = {"clip_threshold": settings.clip_threshold, "clip_mode": settings.clip_mode}
        self.layers = nn.ModuleList(fusedrnn.LSTMP(inputs, *sizes, **clip) for inputs in input_sizes)
        self.output = nn.Linear(width, metadata["classes"])

    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        """The logits of the labelled `rows` alone, since natural gradient counts every row that it gets."""
        x = self.normalise(features)
        for layer in self.layers:
            x, _ = layer(x, grad_window=(self.left_context, None))
        return self.output(x[self.left_context + self.label_delay :].flatten(0, 1).index_select(0, rows))

    @torch.no_grad()
    def saturation(self, features: Tensor) -> dict[str, float]:
        x, by_layer, window = self.normalise(features), {}, (self.left_context, None)
        layer: Any
        for index, layer in enumerate(self.layers):
            by_layer[f"layers.{index}"] = fusedrnn.saturation(layer, x, grad_window=window)["l0"].saturation
            x, _ = layer(x)
        return by_layer
