"""Kaldi's online estimate of the covariance of N rows of width D, and its smoothed inverse."""

import dataclasses
import math

import torch
from torch import Tensor

_FLOOR = 1e-10
_EARLY_CALLS = 10  # every call up to this one refreshes the estimate


@dataclasses.dataclass(frozen=True)
class Estimate:
    """S covariances Q^T diag(e) Q + rho I of rank k, in float64."""

    basis: Tensor  # [S, k, D] Q, with orthonormal rows
    excess: Tensor  # [S, k] e
    residual: Tensor  # [S, 1] rho

    def to(self, device: torch.device) -> "Estimate":
        return Estimate(*(tensor.to(device, torch.float64) for tensor in vars(self).values()))


def norms(rows: Tensor) -> Tensor:
    """[S, 1] for rows [S, N, D]. Row by row, since one long float32 sum loses digits."""
    return rows.norm(dim=2).norm(dim=1, keepdim=True)


class Preconditioner:
    """S independent preconditioners, which are always called together."""

    def __init__(self, stack: int, width: int, rank: int, period: int, history: float, alpha: float) -> None:
        self.shape = stack, min(rank, width - 1), width
        self.period, self.history, self.alpha = period, history, alpha
        self.calls = 0
        self.estimate: Estimate | None = None

    def __call__(self, rows: Tensor) -> Tensor:
        """Finite rows [S, N, D], with their usual directions shrunk and their norm kept."""
        _, rank, width = self.shape
        if rank == 0:
            return rows
        size = norms(rows)
        if self.estimate is None:
            self.estimate = self._blank(rows.device)
            for _ in range(3 if rows.shape[1] > rank else 1):
                self.estimate = self._refreshed(self.estimate, rows, size)
        old = self.estimate = self.estimate.to(rows.device)
        if self.calls <= _EARLY_CALLS or (self.calls - _EARLY_CALLS) % self.period == 0:
            self.estimate = self._refreshed(old, rows, size)
        self.calls += 1

        smoothing = old.residual * (1 + self.alpha) + self.alpha * old.excess.sum(1, keepdim=True) / width
        removed = (old.excess / (old.excess + smoothing)).unsqueeze(2) * old.basis
        result = torch.baddbmm(rows, rows @ old.basis.to(rows.dtype).mT, removed.to(rows.dtype), alpha=-1)
        left = norms(result)
        return result.mul_(torch.where(left > 0, size / left, 1).unsqueeze(2))

    def _blank(self, device: torch.device) -> Estimate:
        stack, rank, width = self.shape
        columns, row = torch.arange(width, device=device), torch.arange(rank, device=device).unsqueeze(1)
        basis = (columns % rank == row).double() + 0.1 * (columns == row).double()
        basis /= basis.norm(dim=1, keepdim=True)
        floors = basis.new_full((stack, rank), _FLOOR), basis.new_full((stack, 1), _FLOOR)
        return Estimate(basis.repeat(stack, 1, 1), *floors)

    def _refreshed(self, old: Estimate, rows: Tensor, size: Tensor) -> Estimate:
        """One step of power iteration, on a mixture of the old covariance and that of `rows`."""
        (_, rank, width), count = self.shape, rows.shape[1]
        share = min(0.9, 1 - math.exp(-count / self.history))
        observed = ((rows @ old.basis.to(rows.dtype).mT).mT @ rows).double()
        remembered = (old.excess + old.residual).unsqueeze(2) * old.basis
        product = share / count * observed + (1 - share) * remembered
        squares, vectors = torch.linalg.eigh(product @ product.mT)  # as rows^4, which needs float64
        squares, vectors = squares.flip(1), vectors.flip(2)
        least = (old.residual * (1 - share)).square()
        values = squares.maximum(least).sqrt()
        basis = vectors.mT @ product / values.unsqueeze(2)

        doubtful = (squares < least).any(1) | (squares[:, 0] > 1e6 * squares[:, -1])
        skew = (basis @ basis.mT - torch.eye(rank, device=rows.device)).abs().amax((1, 2))
        if (bent := doubtful & (skew > 1e-3)).any():
            basis[bent] = torch.linalg.qr(basis[bent].mT).Q.mT

        trace = share / count * size.double().square()
        trace += (1 - share) * (width * old.residual + old.excess.sum(1, keepdim=True))
        residual = (trace - values.sum(1, keepdim=True)) / (width - rank)
        low = (5e-4 * values[:, :1]).clamp(min=_FLOOR)
        return Estimate(basis, (values - residual).maximum(low), residual.maximum(low))
