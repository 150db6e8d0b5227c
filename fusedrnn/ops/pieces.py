"""Inference runs in pieces of time, so that the products of its inputs need only so much memory."""

import torch

# On a CPU a piece stays in the shared cache. On a GPU it is large enough to hide its launches.
_PIECE_FLOATS = {"cpu": 1 << 19, "gpu": 1 << 26}
_FLOATS_PER_WEIGHT = 4  # each piece packs the weights again, and needs this much work to repay that


def piece_steps(device: torch.device, T: int, floats_per_step: int, weights: int) -> int:
    """The steps in each piece but the last. `weights` counts the elements of all the matrices."""
    most_floats = max(_PIECE_FLOATS["cpu" if device.type == "cpu" else "gpu"], _FLOATS_PER_WEIGHT * weights)
    pieces = max(1, T * floats_per_step // most_floats)
    return -(-T // pieces)
