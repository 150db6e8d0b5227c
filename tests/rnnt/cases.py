"""Inputs for both losses, and their results on a back end."""

import contextlib

import torch

from fusedrnn.ops.rnnt import rnnt_joint_loss, rnnt_loss
from tests.helpers.backends import running_on

LOSSES = {"plain": rnnt_loss, "joint": rnnt_joint_loss}


def make(kind, frames=(4, 2, 3), labels=(2, 3, 0), vocabulary=5, hidden=6, dtype=torch.float32, padding=0):
    """The float arguments and the integer ones. Targets avoid the first and the last class."""
    batch, num_frames, width = len(frames), max(frames) + padding, max(labels) + 1 + padding
    shapes = [(batch, num_frames, width, vocabulary)]
    if kind == "joint":
        shapes = [(batch, num_frames, hidden), (batch, width, hidden), (vocabulary, hidden), (vocabulary,)]
    floats = [torch.randn(shape) for shape in shapes]
    if kind == "joint":
        floats[2] /= hidden**0.5
    targets = torch.randint(1, vocabulary - 1, (batch, width - 1))
    return [x.to(dtype) for x in floats], [targets, torch.tensor(frames), torch.tensor(labels)]


def results(loss, floats, integers, backend=None, **options):
    """Each utterance's loss, and the gradients of a weighted sum of them."""
    with running_on(backend) if backend else contextlib.nullcontext("cpu") as device:
        floats = [x.detach().to(device).requires_grad_() for x in floats]
        losses = loss(*floats, *integers, reduction="none", **options)
        grads = torch.autograd.grad(losses, floats, torch.linspace(1.5, -0.5, len(losses)).to(losses))
    return {"losses": losses} | {f"grad {index}": grad for index, grad in enumerate(grads)}


def exact(loss, floats, integers, **options):
    return results(loss, [x.double() for x in floats], integers, "reference", **options)
