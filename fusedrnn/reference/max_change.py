"""The gradient of `max_change`. Forward is the identity."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedrnn.reference.no_derivative import NoDerivative
from fusedrnn.reference.optimizer_step import widest_float


def limited(grads: Sequence[Tensor | None], limit: float) -> list[Tensor | None]:
    """The gradients, scaled by one factor so that their joint norm is at most `limit`."""
    grads = [grad.coalesce() if grad is not None and grad.is_sparse else grad for grad in grads]
    values = [grad.values() if grad.is_sparse else grad for grad in grads if grad is not None]
    if not values:
        return list(grads)
    device = values[0].device
    norms = [torch.linalg.vector_norm(each.detach(), dtype=widest_float(each.device)) for each in values]
    norm = torch.linalg.vector_norm(torch.stack([each.to(device) for each in norms]))
    factor = torch.where((norm > limit) & norm.isfinite(), limit / norm, 1.0)
    if torch.is_grad_enabled():
        message = "a gradient that max_change has limited has no second derivative"
        factor = NoDerivative.apply(message, factor, *values)
    return [None if grad is None else grad * factor.to(grad.device) for grad in grads]
