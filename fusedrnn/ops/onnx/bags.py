"""`embedding_bag` in ops that ONNX has. It reduces all bags at once, where the exporter's own form loops."""

import math

import torch
from torch import Tensor


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    padding: int,
) -> Tensor:
    """Takes checked arguments. `padding` is the row to leave out, or -1."""
    ids = input.flatten().long()
    ids = torch.where(ids < 0, ids + weight.shape[0], ids)  # as ONNX reads them, so that `padding` matches
    count = ids.shape[0]
    if offsets is None:
        bounds = torch.arange(input.shape[0] + 1, device=ids.device) * input.shape[1]
    else:
        bounds = offsets.long() if include_last_offset else torch.cat([offsets, ids.new_full((1,), count)])
    num_bags = bounds.shape[0] - 1
    # Padding and the ids past the last bound go to one more bag, which is dropped.
    bounds_at = ids.new_zeros(count + 1).scatter_add(0, bounds, torch.ones_like(bounds))
    bags = (bounds_at.cumsum(0)[:count] - 1).masked_fill(ids == padding, num_bags)
    sizes = ids.new_zeros(num_bags + 1).scatter_add(0, bags, torch.ones_like(bags))[:, None]

    rows = torch.embedding(weight, ids).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if sample_weights is None else rows * sample_weights.flatten()[:, None]
    index, shape = bags[:, None].expand_as(rows), (num_bags + 1, weight.shape[1])
    if mode == "max":
        peaks = rows.new_full(shape, -math.inf).scatter_reduce(0, index, rows, "amax")
        result = torch.where(sizes > 0, peaks, 0.0)
    else:
        result = rows.new_zeros(shape).scatter_add(0, index, rows)
        result = result / sizes.clamp(min=1) if mode == "mean" else result
    return result[:num_bags].to(weight.dtype)
