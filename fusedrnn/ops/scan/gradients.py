"""Finishes the gradients that a generated backward loop has left in its buffers.

`live` marks the tokens that have a gradient, or is None for all. The loop has written zeros for the others.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.expressions import Source
from fusedrnn.compiler.schedule.backward import Backward
from fusedrnn.ops.scan import loops
from fusedrnn.ops.scan.buffers import Buffers
from fusedrnn.records.scan import Matmul


def input_gradients(
    tensors: Buffers, matmul: Matmul, live: Tensor | None, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    """The gradients of the inputs that are neither states nor matrices. No two of them share memory."""
    schedule, found, handed_out = cast(Backward, tensors.schedule), dict[int, Tensor](), set[Source]()
    for target, source, matrix in schedule.terms:
        index, start, width = target.source.number, target.start, target.width
        if not wanted[index]:
            continue
        term, (kind, whole_width) = tensors[source], schedule.graph.inputs[index]
        if matrix is not None:
            weights = matrix.view_of(tensors[Source("input", matrix.input)])
            operand = tensors.operand(ex.load(source, 0, matrix.depth))
            term = matmul(operand, weights, live).view(*term.shape[:2], -1)
        term = term.sum(-1, keepdim=True) if term.shape[-1] > width else term
        if kind == "shared":
            term = term.sum(0)
        elif kind == "sequence" and len(term) > tensors.call.rows:  # each window has had its own sums
            term = term.view(-1, tensors.call.rows, width).sum(0)
        if width < whole_width:
            term = F.pad(term, (start, whole_width - start - width))
        if index in found:
            term = found[index] + term
        elif term is tensors[source] and source in handed_out:
            term = term.clone()
        found[index] = term
        handed_out.add(source)
    return found


def matrix_gradients(
    tensors: Buffers, matmul: Matmul, live: Tensor | None, wanted: Sequence[bool]
) -> dict[int, Tensor]:
    """One large product for each use of a matrix, over all steps and rows."""
    schedule, found = cast(Backward, tensors.schedule), dict[int, Tensor]()
    for matrix, operand, source, idle in schedule.matrix_terms:
        if not wanted[matrix.input]:
            continue
        left, right = tensors.operand(operand), tensors.operand(ex.load(source, 0, matrix.width))
        # Zero times NaN is NaN. The CPU's product skips the padding, and forward masked what it saved.
        if idle:
            left = torch.where(right.any(1, keepdim=True), left, 0)
        elif live is not None and operand.source.role == "input" and not loops.on_cpu(tensors.call):
            left = torch.where(live.unsqueeze(1), left, 0)
        if matrix.depth_stride < matrix.width_stride:  # compute it in the order in which it is stored
            left, right, matrix = right, left, matrix.transposed()
        term, size = matmul(left.T, right, live_depth=live), schedule.graph.inputs[matrix.input].width

        in_order = (matrix.depth_stride, matrix.width_stride) == (matrix.width, 1)
        if term.numel() == size and in_order and matrix.input not in found:
            found[matrix.input] = term
            continue
        if matrix.input not in found:
            found[matrix.input] = term.new_zeros(size, dtype=torch.float32)
        matrix.view_of(found[matrix.input]).add_(term)
    return found
