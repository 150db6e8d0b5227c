"""Bags of embeddings in plain PyTorch, which makes a row for each id.

The N ids lie bag after bag. `bags` [N] has the bag of each, or -1 for padding and for an id past the last
bag. `winners` [B, D] has the position among the ids of each element of a maximum, or -1 in an empty bag.
"""

import math

import torch
from torch import Tensor


def reduce_bags(
    rows: Tensor, padding: Tensor, bounds: Tensor, sample_weights: Tensor | None, mode: str
) -> Tensor:
    """The sum, mean or maximum of each `rows[bounds[b] : bounds[b + 1]]`, without the `padding` rows."""
    (count, width), num_bags = rows.shape, bounds.shape[0] - 1
    positions = torch.arange(count, device=rows.device)
    # The rows that count for nothing go to one more bag, which is dropped.
    bags = torch.searchsorted(bounds, positions, right=True) - 1
    bags = bags.masked_fill(padding | (bags < 0), num_bags)
    values = rows.to(torch.promote_types(rows.dtype, torch.float32))
    zeros = values.new_zeros(num_bags + 1, width)
    if mode == "max":
        # As in PyTorch, the first of equal elements wins, and a NaN only if it opens its bag.
        index, unset = bags[:, None].expand(count, width), torch.full_like(zeros, count, dtype=torch.int64)
        firsts = bags.new_full((num_bags + 1,), count).scatter_reduce(0, bags, positions, "amin")
        opens = positions == firsts[bags]
        keys = torch.where(values.isnan(), torch.where(opens[:, None], math.inf, -math.inf), values.detach())
        peaks = zeros.scatter_reduce(0, index, keys, "amax", include_self=False)
        at_peak = torch.where(keys == peaks[bags], positions[:, None], count)
        winners = unset.scatter_reduce(0, index, at_peak, "amin")
        result = torch.cat([values, zeros[:1]]).gather(0, winners)
    else:
        terms = values if sample_weights is None else values * sample_weights[:, None]
        result = zeros.index_add(0, bags, terms)
        if mode == "mean":
            sizes = bags.new_zeros(num_bags + 1).index_add(0, bags, torch.ones_like(bags))
            result = result / sizes.clamp(min=1)[:, None]
    return result[:num_bags].to(rows.dtype, copy=True)


def row_gradients(grad: Tensor, bags: Tensor, winners: Tensor | None) -> Tensor:
    """What each id's row [N, D] gets of the gradient [B, D] of its bag's sum, or maximum."""
    rows = torch.cat([grad, grad.new_zeros(1, grad.shape[1])])[bags]
    if winners is None:
        return rows
    winners = torch.cat([winners, winners.new_zeros(1, grad.shape[1])])
    return torch.where(winners[bags] == torch.arange(len(bags), device=bags.device)[:, None], rows, 0)
