"""Optimizers with max-change, clipping for dense and sparse gradients alike, and natural gradient."""

from fusedrnn.optim.clip_grad import clip_grad_norm_, clip_grad_value_
from fusedrnn.optim.groups import components
from fusedrnn.optim.natural_gradient import NaturalGradient
from fusedrnn.optim.rules import SGD, Adagrad, Adam, AdamW

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "NaturalGradient",
    "clip_grad_norm_",
    "clip_grad_value_",
    "components",
]
