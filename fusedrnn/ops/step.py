"""The optimizer step: the choice of back end, and the form in which it takes gradients."""

import torch
from torch import Tensor

from fusedrnn.reference import step as reference
from fusedrnn.reference.step import Limits, Update


def step(updates: list[Update], limits: Limits | None) -> None:
    """Take one step in place. With `limits`, a step that is not finite changes only the counts."""
    reference.step(updates, limits)


def touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A COO gradient's sorted, distinct rows, and their values with the repeats summed."""
    indices = grad._indices()
    _check_indices(indices, grad.shape)
    if grad.sparse_dim() > 1:
        grad = grad.coalesce()
        rows, slots = grad.indices()[0].unique_consecutive(return_inverse=True)
        values = grad.values().new_zeros(len(rows), *grad.shape[1:])
        return rows, values.index_put_((slots, *grad.indices()[1:]), grad.values())
    # Autograd clears `is_coalesced` when it stores a gradient, and looking costs less than sorting.
    if not (grad.is_coalesced() or (indices[0, 1:] > indices[0, :-1]).all()):
        grad = grad.coalesce()
    return grad._indices()[0].contiguous(), grad._values().contiguous()


def _check_indices(indices: Tensor, shape: torch.Size) -> None:
    """PyTorch builds sparse tensors unchecked."""
    message = f"a sparse gradient has an index outside its shape, {tuple(shape)}"
    for index, size in zip(indices, shape, strict=False):
        inside = ((index >= 0) & (index < size)).all()
        if not inside.is_cpu:
            torch._assert_async(inside, message)
        elif not inside:
            raise IndexError(message)
