"""A linear layer and its cross-entropy in plain PyTorch, which holds all the logits."""

import torch
from torch import Tensor
from torch.nn import functional as F


def row_losses(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    class_weight: Tensor | None,
    label_smoothing: float,
) -> Tensor:
    """The loss of each of the [N, H] rows, in float32 at least. It is zero where the target is ignored."""
    logits = F.linear(input, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    class_weight = None if class_weight is None else class_weight.to(logits.dtype)
    return F.cross_entropy(
        logits,
        target,
        class_weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
