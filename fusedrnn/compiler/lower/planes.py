"""How a graph takes and returns a complex tensor: as a real one, with a further axis for the two parts.

PyTorch has that axis last. Here it follows the batch, so that each part is a run of a row's columns.
"""

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import Record
from fusedrnn.compiler.capture.signatures import Spec
from fusedrnn.compiler.indexing import dense_strides


def parts_axis(record: Record, number: int, has_rows: bool) -> int:
    """The new axis, counted from the end. A tensor that is not known to have rows may be used by row too."""
    axes = len(record.specs[number].shape)
    may_have_rows = has_rows or axes > 1 or axes == len(record.specs[0].shape)
    return -axes if may_have_rows else -axes - 1


def as_planes(tensor: Tensor, axis: int) -> Tensor:
    return torch.stack(torch.view_as_real(tensor.resolve_conj()).unbind(-1), axis)


def from_planes(planes: Tensor, shape: tuple[int, ...], leading: int) -> Tensor:
    """The complex tensor of this shape, whose `leading` axes are those of time and of the batch."""
    return torch.complex(*planes.view(*shape[:leading], 2, *shape[leading:]).unbind(leading))


def in_planes(record: Record, has_rows: frozenset[int]) -> Record:
    """The record, with each complex tensor described as the graph takes it."""
    specs = list(record.specs)
    for number, (shape, _, dtype) in enumerate(record.specs):
        if dtype.is_complex:
            axis = len(shape) + 1 + parts_axis(record, number, number in has_rows)
            shape = (*shape[:axis], 2, *shape[axis:])
            specs[number] = Spec(shape, dense_strides(shape), dtype.to_real())
    return record._replace(specs=tuple(specs))
