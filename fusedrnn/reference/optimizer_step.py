"""One step of SGD, Adam or Adagrad over many tensors, with max-change, in plain PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.records.optimizer import Limits, Update


class _Proposal(NamedTuple):
    """What PyTorch's optimizer would do to the rows that a gradient touches, before any limit."""

    change: Tensor  # to be subtracted from the parameter
    average: Tensor | None = None  # the new values of the `Update`'s state tensors
    square: Tensor | None = None
    peak: Tensor | None = None


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums of squares, which overflow float32 long before their terms do."""
    return torch.float32 if device.type == "mps" else torch.float64


def step(updates: list[Update], limits: Limits | None) -> None:
    """Change the parameters and their state in place."""
    if limits is None:
        for update in updates:
            _commit(update, _propose(update), None)
        return
    proposals = [_propose(update) for update in updates]
    device = limits.counts.device
    squares = torch.zeros(len(limits.components), dtype=widest_float(device), device=device)
    for update, proposal in zip(updates, proposals, strict=True):
        change = proposal.change
        if proposal.square is not None:
            # A second moment that overflowed would give steps of zero for good, so it counts as a NaN.
            change = change + 0 * proposal.square
        _of_chunks(squares, update).add_(_squares_by_chunk(update, change).to(squares))
    if limits.workers is not None:
        torch.distributed.all_reduce(squares, group=limits.workers)

    norms = limits.norms.copy_(squares.sqrt())
    factors = (norms.new_tensor(limits.components) / norms).clamp(max=1)
    overall_factor = (limits.overall / (factors * norms).norm()).clamp(max=1)
    finite = norms.isfinite().all()
    limited = torch.cat([overall_factor[None], factors]) < 1
    limits.counts.add_(torch.cat([~finite[None], limited & finite]))

    for update, proposal in zip(updates, proposals, strict=True):
        change = proposal.change
        factor = (_of_chunks(factors, update) * overall_factor).to(change)
        if update.chunks > 1:
            factor = factor[_chunk_of_rows(update)]
        factor = factor.reshape([-1] + [1] * (change.dim() - 1) if change.dim() else [])
        _commit(update, proposal._replace(change=change * factor), finite.to(change.device))


def _propose(update: Update) -> _Proposal:
    rule = update.rule
    param = _read(update, update.param)
    grad = update.grad if rule.sign > 0 else -update.grad
    if rule.weight_decay:
        grad = grad + rule.weight_decay * param
    if update.steps is not None and update.square is not None and update.average is None:
        square = _read(update, update.square) + grad * grad
        rate = rule.lr / (1 + update.steps.to(widest_float(param.device)) * rule.lr_decay)
        return _Proposal(rate.to(param) * (grad / (square.sqrt() + rule.eps)), square=square)
    if update.steps is None or update.average is None:
        return _Proposal(rule.lr * grad)

    average = _read(update, update.average)
    if update.square is None:
        average = torch.where(update.steps == 0, grad, rule.momentum * average + (1 - rule.dampening) * grad)
        direction = grad + rule.momentum * average if rule.nesterov else average
        return _Proposal(rule.lr * direction, average)

    average = rule.momentum * average + (1 - rule.momentum) * grad
    square = rule.beta2 * _read(update, update.square) + (1 - rule.beta2) * grad * grad
    peak = None if update.peak is None else torch.maximum(_read(update, update.peak), square)
    steps = update.steps.to(widest_float(param.device)) + 1
    mean = average / (1 - rule.momentum**steps).to(param)
    mean_square = (square if peak is None else peak) / (1 - rule.beta2**steps).to(param)
    direction = mean / (mean_square.sqrt() + rule.eps)
    if rule.decoupled_decay:
        direction = direction + rule.decoupled_decay * param
    return _Proposal(rule.lr * direction, average, square, peak)


def _commit(update: Update, proposal: _Proposal, finite: Tensor | None) -> None:
    """Write the proposal, unless `finite` is False. That is a tensor, so that the host need not wait."""
    param = _read(update, update.param) - proposal.change
    state = [value for value in (proposal.average, proposal.square, proposal.peak) if value is not None]
    for target, value in zip(update.targets(), [param, *state], strict=True):
        if finite is not None:
            value = torch.where(finite, value, _read(update, target))
        if update.rows is None:
            target.copy_(value)
        else:
            target.index_copy_(0, update.rows, value)
    if update.steps is not None:
        update.steps.add_(1 if finite is None else finite)


def _read(update: Update, tensor: Tensor) -> Tensor:
    """The rows of the tensor that the update's gradient touches."""
    return tensor if update.rows is None else tensor.index_select(0, update.rows)


def _of_chunks(by_component: Tensor, update: Update) -> Tensor:
    """The entries that belong to the update's chunks."""
    return by_component[update.component : update.component + update.chunks]


def _chunk_of_rows(update: Update) -> Tensor:
    num_rows = len(update.param)
    rows = torch.arange(num_rows, device=update.param.device) if update.rows is None else update.rows
    return rows * update.chunks // num_rows


def _whole(tensor: Any) -> Tensor:
    """A sharded tensor's value over all the workers, so that each of them finds the same norms."""
    return tensor.full_tensor() if torch_compat.is_sharded(tensor) else tensor


def _squares_by_chunk(update: Update, change: Tensor) -> Tensor:
    squares = change.to(widest_float(change.device)).square()
    if update.chunks == 1:
        return _whole(squares.sum())
    by_row = _whole(squares.sum(tuple(range(1, squares.dim()))) if squares.dim() > 1 else squares)
    chunks = torch.arange(update.chunks, device=change.device)
    return torch.where(_chunk_of_rows(update) == chunks[:, None], by_row, 0).sum(1)
