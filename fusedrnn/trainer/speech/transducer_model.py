"""A transducer over characters: its encoder, predictor and joiner, and greedy decoding."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedrnn
from fusedrnn.trainer.settings import count, flag, fraction, limit, non_negative
from fusedrnn.trainer.speech.training import Normalise, SpeechSettings

BLANK = 0  # also what the predictor reads first; character k of the alphabet is symbol k + 1
MAX_SYMBOLS_A_FRAME = 20


@dataclasses.dataclass(frozen=True)
class EncoderSettings(SpeechSettings):
    layers: int = flag(3, count, "bidirectional layers of the encoder")
    hidden_size: int = flag(250, count, "cells in each of its layers and directions")
    stack: int = flag(3, count, "frames that it reads in a step")
    dropout: float = flag(0.5, fraction, "dropout after each layer of the encoder")
    noise: float = flag(0.0, non_negative, "deviation of the noise on the normalised features, in training")
    clip_threshold: float | None = flag(None, limit, "limit on each state's gradient")


@dataclasses.dataclass(frozen=True)
class TransducerModelSettings(EncoderSettings):
    predictor_size: int = flag(250, count, "cells of the predictor")
    joiner_size: int = flag(250, count, "width of the joiner")


class Encoder(nn.Module):
    def __init__(self, settings: EncoderSettings, metadata: dict[str, Any], outputs: int) -> None:
        super().__init__()
        self.stack, self.noise = settings.stack, settings.noise
        self.normalise = Normalise(metadata)
        self.lstm = fusedrnn.LSTM(
            settings.stack * len(metadata["mean"]),
            settings.hidden_size,
            settings.layers,
            dropout=settings.dropout if settings.layers > 1 else 0.0,
            bidirectional=True,
            clip_threshold=settings.clip_threshold,
        )
        self.dropout = nn.Dropout(settings.dropout)
        self.projection = nn.Linear(2 * settings.hidden_size, outputs)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[T, B, features] to [B, T / stack, outputs], with the new lengths."""
        x = self.normalise(features)
        if self.training and self.noise:
            x = x + self.noise * torch.randn_like(x)
        # A row's last frame fills up its last step, so that the rest of the batch cannot affect it.
        steps = (x.shape[0] + self.stack - 1) // self.stack  # `len` would fix an exported model's sizes
        times = torch.arange(steps * self.stack, device=x.device).view(steps, 1, -1)
        rows = torch.arange(x.shape[1], device=x.device).unsqueeze(1)
        x = x[times.minimum(lengths.unsqueeze(1) - 1), rows].flatten(2)
        lengths = (lengths + self.stack - 1) // self.stack
        x, _ = self.lstm(x, lengths=lengths)
        return self.projection(self.dropout(x)).transpose(0, 1), lengths


class Predictor(nn.Module):
    def __init__(self, settings: TransducerModelSettings, symbols: int) -> None:
        super().__init__()
        size = settings.predictor_size
        self.embedding = fusedrnn.Embedding(symbols, size)
        self.lstm = fusedrnn.LSTM(size, size, clip_threshold=settings.clip_threshold)
        self.projection = nn.Linear(size, settings.joiner_size)

    def forward(self, symbols: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """[U, B] to [B, U, joiner], with the new state."""
        x, state = self.lstm(self.embedding(symbols), state)
        return self.projection(x).transpose(0, 1), state


class Transducer(nn.Module):
    def __init__(self, settings: TransducerModelSettings, metadata: dict[str, Any]) -> None:
        super().__init__()
        symbols = len(metadata["alphabet"]) + 1
        self.encoder = Encoder(settings, metadata, settings.joiner_size)
        self.predictor = Predictor(settings, symbols)
        self.joiner = nn.Linear(settings.joiner_size, symbols)

    def forward(self, features: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        encoded, lengths = self.encoder(features, lengths)
        return self.summed_loss(encoded, lengths, targets, target_lengths)

    def summed_loss(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> Tensor:
        predicted, _ = self.predictor(F.pad(targets, (0, 0, 1, 0), value=BLANK))
        joiner = self.joiner.weight, self.joiner.bias
        return fusedrnn.functional.rnnt_joint_loss(
            encoded, predicted, *joiner, targets.T, lengths, target_lengths, blank=BLANK, reduction="sum"
        )

    def decode(self, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
        """Greedy search: each row emits its likeliest symbol, until a blank moves it to its next frame."""
        rows = torch.arange(len(lengths), device=encoded.device)
        frame, emitted = torch.zeros_like(rows), torch.zeros_like(rows)  # `emitted`: symbols on this frame
        predicted, state = self.predictor(torch.full_like(rows, BLANK)[None])
        history = []
        while (active := frame < lengths).any():
            joined = encoded[rows, frame.minimum(lengths - 1)] + predicted[:, 0]
            best = self.joiner(joined.tanh()).argmax(1)
            emits = active & (best != BLANK) & (emitted < MAX_SYMBOLS_A_FRAME)
            frame, emitted = frame + ~emits, (emitted + 1) * emits
            history.append(best.where(emits, BLANK))
            if emits.any():
                new, new_state = self.predictor(best[None], state)
                predicted = new.where(emits[:, None, None], predicted)
                state = tuple(x.where(emits[:, None], old) for x, old in zip(new_state, state, strict=True))
        return [[symbol for symbol in row if symbol != BLANK] for row in torch.stack(history, 1).tolist()]
