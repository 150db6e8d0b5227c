"""Fused LSTM kernels for PyTorch, with Kaldi's training safeguards."""

import torch as _torch

from fusedrnn import cells, distributed, functional, optim, trainer
from fusedrnn.dispatch.backend import BackendError, use_backend
from fusedrnn.nn import kept_types as _kept_types
from fusedrnn.nn.clip import ClipGradient
from fusedrnn.nn.convert import convert, revert
from fusedrnn.nn.embedding import Embedding
from fusedrnn.nn.embedding_bag import EmbeddingBag
from fusedrnn.nn.explain import explain
from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.max_change import MaxChange
from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.nn.recurrent_stack import RecurrentStack as _RecurrentStack
from fusedrnn.nn.rnn import GRU, RNN
from fusedrnn.nn.rnnt import RNNTLoss
from fusedrnn.nn.saturation import saturation
from fusedrnn.nn.stream import Stream
from fusedrnn.optim.report import report

__version__ = "0.4.0"

__all__ = [
    "GRU",
    "LSTM",
    "LSTMP",
    "RNN",
    "BackendError",
    "ClipGradient",
    "Embedding",
    "EmbeddingBag",
    "LSTMCell",
    "MaxChange",
    "RNNTLoss",
    "Recurrent",
    "Stream",
    "cells",
    "convert",
    "distributed",
    "explain",
    "functional",
    "optim",
    "report",
    "revert",
    "saturation",
    "trainer",
    "use_backend",
]

# So that a pickled model loads with weights_only=True.
_torch.serialization.add_safe_globals(
    [GRU, LSTM, LSTMP, RNN, ClipGradient, Embedding, EmbeddingBag, LSTMCell, MaxChange, RNNTLoss, Recurrent]
)
_torch.serialization.add_safe_globals([_kept_types.LSTM, _RecurrentStack])
_torch.serialization.add_safe_globals([getattr(cells, _name) for _name in cells.__all__])
