"""The transducer loss (Graves, 2012) in plain PyTorch.

At node (t, u) of an utterance's lattice, t frames are consumed and u labels emitted. A blank moves to
(t + 1, u), and the next label to (t, u + 1). `labels` [B, T, U+1] holds each node's next label: the
blank where none is left, and -1 in the padding. Each function returns the losses [B].
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
}
LEAKY_SLOPE = 0.01  # `F.leaky_relu`'s default
_IMPOSSIBLE = -1e30  # stands for log 0, whose derivatives would be NaN


def lattice_lengths(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each utterance's number of frames, and of labels."""
    return (labels[:, :, 0] >= 0).sum(1), (labels[:, 0] >= 0).sum(1) - 1


def rnnt_loss(logits: Tensor, labels: Tensor, blank: int, clamp: float, normalize: bool) -> Tensor:
    if clamp > 0:
        return _ClampedLoss.apply(logits, labels, blank, clamp, normalize)
    logits = torch.where(labels[..., None] >= 0, logits, 0)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = logits.log_softmax(-1) if normalize else logits
    blank_scores = log_probs[..., blank].clamp(min=_IMPOSSIBLE)
    label_scores = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0].clamp(min=_IMPOSSIBLE)

    # alpha[u] sums the paths to (n - u, u). The nodes of such a diagonal depend only on the one before.
    batch_size, num_frames, width = labels.shape
    u = torch.arange(width, device=labels.device)
    alpha = torch.where(u == 0, 0, torch.full_like(blank_scores[:, 0], _IMPOSSIBLE))
    after_blank = []
    for n in range(num_frames + width - 1):
        t = (n - u).clamp(0, num_frames - 1)
        after_blank.append(alpha + blank_scores[:, t, u])
        after_label = F.pad(alpha + label_scores[:, t, u], (1, -1), value=_IMPOSSIBLE)
        alpha = torch.stack([after_blank[-1], after_label]).logsumexp(0).clamp(min=_IMPOSSIBLE)

    frames, targets = lattice_lengths(labels)
    rows = torch.arange(batch_size, device=labels.device)
    total = torch.stack(after_blank, 1)[rows, frames - 1 + targets, targets]
    return -total * torch.where(total < _IMPOSSIBLE / 2, math.inf, 1.0)


def rnnt_joint_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    blank: int,
    activation: str,
) -> Tensor:
    joined = torch.where(labels[..., None] >= 0, encoder[:, :, None] + predictor[:, None], 0)
    logits = F.linear(ACTIVATIONS[activation](joined), weight, bias)
    return rnnt_loss(logits, labels, blank, clamp=0.0, normalize=True)


def rnnt_loss_backward(
    grad_losses: Tensor, logits: Tensor, labels: Tensor, blank: int, clamp: float, normalize: bool
) -> Tensor:
    """The logits' gradient. As in torchaudio, it is clamped before `grad_losses` scales it."""
    grad = torch.func.grad(lambda x: rnnt_loss(x, labels, blank, 0.0, normalize).sum())(logits)
    if clamp > 0:
        grad = torch.where(grad.isfinite(), grad.clamp(-clamp, clamp), grad)
    return (grad * grad_losses[:, None, None, None]).to(logits.dtype)


class _ClampedLoss(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, labels: Tensor, blank: int, clamp: float, normalize: bool) -> Tensor:
        return rnnt_loss(logits, labels, blank, 0.0, normalize)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        logits, labels, *ctx.options = inputs
        ctx.save_for_backward(logits, labels)

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        return rnnt_loss_backward(grad_losses, *ctx.saved_tensors, *ctx.options), None, None, None, None
