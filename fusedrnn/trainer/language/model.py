"""A recurrent language model, with the regularisers of AWD-LSTM (Merity, Keskar and Socher, 2017)."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.settings import Settings, count, flag, fraction, limit, non_negative, or_none

LayerStates = list[Tensor | tuple[Tensor, ...]]  # for each layer: a GRU's h, or a tuple such as (h, c)
_CELLS = {"layer-norm-lstm": fusedrnn.cells.LayerNormLSTMCell, "slstm": fusedrnn.cells.SLSTMCell}


@dataclasses.dataclass(frozen=True)
class LanguageModelSettings(Settings):
    cell: str = flag("lstm", ("lstm", "gru", *_CELLS), "the kind of recurrent layer")
    embedding_size: int = flag(64, count, "width of the word vectors")
    hidden_size: int = flag(512, count, "cells in a layer")
    layers: int = flag(1, count, "recurrent layers")
    projection: bool = flag(True, bool, "project each layer's output to the embedding's width")
    untied: bool = flag(False, bool, "give the decoder its own weights, and the embedding sparse gradients")
    bptt_steps: int | None = flag(None, or_none(count), "cut the gradient every so many steps of a window")
    clip_threshold: float | None = flag(None, limit, "limit on the gradient in the recurrence")
    word_dropout: float = flag(0.0, fraction, "dropout of whole words")
    input_dropout: float = flag(0.1, fraction, "dropout on the word vectors")
    layer_dropout: float = flag(0.0, fraction, "dropout between layers")
    output_dropout: float = flag(0.1, fraction, "dropout on the last layer's output")
    weight_dropout: float = flag(0.0, fraction, "dropout on the recurrent weights")
    activation_penalty: float = flag(0.0, non_negative, "weight of the last output's mean square")
    change_penalty: float = flag(0.0, non_negative, "weight of the mean square of its change over a step")


def map_states(function: Callable[[Tensor], Tensor], states: LayerStates) -> LayerStates:
    return [function(each) if isinstance(each, Tensor) else tuple(map(function, each)) for each in states]


def _layer(settings: LanguageModelSettings, inputs: int, cells: int, proj_size: int) -> nn.Module:
    options: dict[str, Any] = {"bptt_steps": settings.bptt_steps, "clip_threshold": settings.clip_threshold}
    if settings.cell == "lstm":
        options["proj_size"] = proj_size
    if settings.cell not in _CELLS:
        kind = fusedrnn.LSTM if settings.cell == "lstm" else fusedrnn.GRU
        return kind(inputs, cells, weight_dropout=settings.weight_dropout, **options)
    if settings.weight_dropout:
        raise UserError(f"--cell {settings.cell} has no dropout on its weights: add --weight-dropout 0")
    return fusedrnn.Recurrent(_CELLS[settings.cell](inputs, cells), **options)


class LanguageModel(nn.Module):
    def __init__(self, vocabulary_size: int, settings: LanguageModelSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.embedding_size
        if settings.projection and settings.hidden_size <= width:
            raise UserError(f"--hidden-size must exceed --embedding-size ({width}), or add --no-projection")
        self.embedding = fusedrnn.Embedding(
            vocabulary_size, width, sparse=settings.untied, row_dropout=settings.word_dropout
        )
        # Each layer is a module of its own, since the dropout between layers keeps one mask for all steps.
        self.layers, self.projections = nn.ModuleList(), nn.ModuleList()
        proj_size = settings.embedding_size if settings.projection else 0
        for index in range(settings.layers):
            # A tied decoder needs the last layer's output to be as wide as the embedding.
            narrowed = index == settings.layers - 1 and not (settings.untied or settings.projection)
            cells = settings.embedding_size if narrowed else settings.hidden_size
            self.layers.append(_layer(settings, width, cells, proj_size))
            outside = proj_size and settings.cell != "lstm"  # an LSTM projects inside its recurrence
            self.projections.append(nn.Linear(cells, proj_size, bias=False) if outside else nn.Identity())
            width = proj_size or cells
        self.decoder = nn.Linear(width, vocabulary_size)
        if not settings.untied:
            self.decoder.weight = self.embedding.weight

    def dropped(self, sequence: Tensor, probability: float) -> Tensor:
        """Dropout on [T, B, H], with one mask for all T steps."""
        if not self.training or not probability:
            return sequence
        return sequence * nn.functional.dropout(sequence.new_ones(sequence.shape[1:]), probability)

    def features(self, words: Tensor, state: LayerStates | None) -> tuple[Tensor, LayerStates]:
        """The last layer's output for [T, B] ids, and the state to carry on with, detached."""
        sequence = self.embedding(words)
        carried = []
        for index, layer in enumerate(self.layers):
            probability = self.settings.layer_dropout if index else self.settings.input_dropout
            sequence, last = layer(self.dropped(sequence, probability), state[index] if state else None)
            sequence = self.projections[index](sequence)
            carried.append(last)
        return sequence, map_states(Tensor.detach, carried)

    def summed_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        return fusedrnn.functional.linear_cross_entropy(
            features, self.decoder.weight, targets, linear_bias=self.decoder.bias, reduction="sum"
        )

    def forward(
        self, words: Tensor, targets: Tensor, state: LayerStates | None
    ) -> tuple[Tensor, Tensor, LayerStates]:
        """The objective for a token, the summed cross-entropy, and the next state."""
        settings = self.settings
        output, state = self.features(words, state)
        dropped = self.dropped(output, settings.output_dropout)
        total = self.summed_loss(dropped, targets)
        objective = total / targets.numel()
        if settings.activation_penalty:
            objective = objective + settings.activation_penalty * dropped.square().mean()
        if settings.change_penalty and len(output) > 1:
            objective = objective + settings.change_penalty * output.diff(dim=0).square().mean()
        return objective, total.detach(), state
