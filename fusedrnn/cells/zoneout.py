"""Zoneout (Krueger and others, 2016), which regularises any cell."""

from typing import Any

import torch
from torch import Tensor, nn


class Zoneout(nn.Module):
    """Wraps a cell, so that each element of its state keeps its old value with probability `p`.

    Training draws afresh for each step, row and element of every tensor of the state. Eval mode takes the
    expected value, `p * old + (1 - p) * new`.
    """

    def __init__(self, cell: nn.Module, p: float) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"cell must be an nn.Module, got {type(cell).__name__}")
        if not 0 <= p <= 1:
            raise ValueError(f"p must be a probability from 0 to 1, got {p}")
        self.cell, self.p = cell, float(p)

    def reset_parameters(self) -> None:
        if callable(reset := getattr(self.cell, "reset_parameters", None)):
            reset()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The state has the cell's own form: a tensor, or a tuple of them."""
        new = self.cell(input, hx)
        if isinstance(new, Tensor):
            return self._mix(hx, new)
        mixed = tuple(map(self._mix, [None] * len(new) if hx is None else hx, new))
        return new._make(mixed) if hasattr(new, "_make") else mixed  # a named tuple keeps its names

    def _mix(self, old: Tensor | None, new: Tensor) -> Tensor:
        old = torch.zeros_like(new) if old is None else old
        if not self.training:
            return self.p * old + (1 - self.p) * new
        # Draws in 16 bits would be too coarse for a small p.
        keep = torch.rand_like(new, dtype=torch.float32) < self.p
        return torch.where(keep, old, new)

    def extra_repr(self) -> str:
        return f"p={self.p}"
