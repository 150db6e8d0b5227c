"""Fused LSTM kernels for PyTorch, with Kaldi's training safeguards."""

from fusedrnn import functional
from fusedrnn.ops.backend import use_backend

__version__ = "0.1.0"

__all__ = [
    "functional",
    "use_backend",
]
