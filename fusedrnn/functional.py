"""The stable way to call the ops without a module."""

from fusedrnn.ops.clip import clip_gradient
from fusedrnn.ops.embedding import embedding
from fusedrnn.ops.lstm_layer import lstm

__all__ = ["clip_gradient", "embedding", "lstm"]
