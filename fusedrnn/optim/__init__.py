"""Optimizers with max-change, and clipping, for dense and sparse gradients alike."""

from fusedrnn.optim.clip import clip_grad_norm_, clip_grad_value_
from fusedrnn.optim.groups import components
from fusedrnn.optim.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "clip_grad_norm_", "clip_grad_value_", "components"]
