"""Finishes the gradients that a compiled cell's backward loop has left in its buffers."""

from collections.abc import Sequence
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.compiler.expressions import Source
from fusedrnn.compiler.schedule import Columns, Schedule
from fusedrnn.ops.scan_buffers import Buffers, GraphCall, as_operand, matrix_of, strided


def input_gradients(
    call: GraphCall, backend: ModuleType, schedule: Schedule, tensors: Buffers, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    """The gradients of the inputs that are neither states nor matrices. No two of them share memory."""
    inputs, found, handed_out = schedule.graph.inputs, dict[int, Tensor](), set[Source]()
    for ((_, index), start, width), source, matrix in schedule.terms:
        if not wanted[index]:
            continue
        term = tensors[source]
        if matrix is not None:
            rows = as_operand(tensors, Columns(source, 0, matrix.depth), call.dtype)
            term = backend.matmul(rows, matrix_of(tensors, matrix)[None]).view(*term.shape[:2], matrix.width)
        term = term.sum(-1, keepdim=True) if term.shape[-1] > width else term
        term = term.sum(0) if inputs[index].kind == "shared" else term
        if width < inputs[index].width:
            term = F.pad(term, (start, inputs[index].width - start - width))
        if index in found:
            term = found[index] + term
        elif term is tensors[source] and source in handed_out:
            term = term.clone()
        found[index] = term
        handed_out.add(source)
    return found


def matrix_gradients(
    call: GraphCall, backend: ModuleType, schedule: Schedule, tensors: Buffers, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    """One large product for each use of a matrix, over all steps and rows."""
    found: dict[int, Tensor] = {}
    for matrix, operand, source in schedule.matrix_terms:
        if not wanted[matrix.input]:
            continue
        left = as_operand(tensors, operand, call.dtype)
        right = as_operand(tensors, Columns(source, 0, matrix.width), call.dtype)
        if matrix.depth_stride < matrix.width_stride:  # compute it in the order in which it is stored
            left, right, matrix = right, left, matrix.transposed()
        term, size = backend.matmul(left.mT, right), schedule.graph.inputs[matrix.input].width

        is_whole_tensor = term.numel() == size and (matrix.depth_stride, matrix.width_stride) == (
            matrix.width,
            1,
        )
        if is_whole_tensor and matrix.input not in found:
            found[matrix.input] = term
            continue
        if matrix.input not in found:
            found[matrix.input] = term.new_zeros(size, dtype=torch.float32)
        strided(found[matrix.input], matrix).add_(term[0])
    return found
