"""The one pass that gives a linear layer's cross-entropy and its gradients, on either back end.

A row's loss is that of a transducer's node whose whole flow leaves by its label, so the joiner's kernels
serve. A CPU has a kernel of its own for a large vocabulary, where a row of logits outgrows a core's cache.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.dispatch.backend import launchers
from fusedrnn.ops.logit_blocks import BlockedLinear, as_rows


def new_results(input: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Unwritten float32 tensors for the losses and the three gradients. One that is not wanted is empty."""
    grad_input, grad_weight, grad_bias = (
        on_huge_pages(input.new_empty(shape if want else (0,), dtype=torch.float32))
        for shape, want in zip((input.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    )
    return input.new_empty(input.shape[0], dtype=torch.float32), grad_input, grad_weight, grad_bias


def losses_and_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    grad_losses: Tensor,
    wanted: list[bool],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The losses [N], and those gradients of the first three arguments that are `wanted`."""
    labels = _checked_labels(target, len(weight), ignore_index)
    if backend == "cpu" and len(kept := (labels >= 0).nonzero()[:, 0]) < len(labels):
        # A CPU need not wait to learn which rows count, so it does no product for the others.
        losses, grad_input, grad_weight, grad_bias = losses_and_gradients(
            input[kept], weight, bias, labels[kept], -1, grad_losses[kept], wanted, backend
        )
        if wanted[0]:
            grad_input = grad_input.new_zeros(input.shape).index_copy_(0, kept, grad_input)
        return losses.new_zeros(len(labels)).index_copy_(0, kept, losses), grad_input, grad_weight, grad_bias

    results = new_results(input, weight, wanted)
    grads = [grad if want else None for grad, want in zip(results[1:], wanted, strict=True)]
    arguments: tuple[Any, ...] = (
        input,
        weight,
        bias,
        labels,
        grad_losses.float().contiguous(),
        results[0],
        *grads,
    )
    if backend == "cpu" and launchers("cpu", "cross_entropy").suits(len(labels), len(weight)):
        launchers("cpu", "cross_entropy").losses_and_gradients(*arguments)
    else:
        _by_blocks(launchers(backend, "rnnt"), *arguments)
    return results


def _checked_labels(target: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    """The targets, with -1 for an ignored one. A bad one gets that too, since a GPU asserts only later."""
    ignored, outside = target == ignore_index, (target < 0) | (target >= vocabulary)
    bad = outside & ~ignored
    if not target.is_cpu:
        torch_compat.assert_async(~bad.any(), f"a target is out of range for {vocabulary} classes")
    elif bad.any():
        raise IndexError(f"target {int(target[bad][0])} is out of range for {vocabulary} classes")
    return target.masked_fill(ignored | outside, -1)


def _by_blocks(
    kernels: ModuleType,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    grad_losses: Tensor,
    losses: Tensor,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """Fill the last four arguments. Class 0 stands in for the blank, and no flow leaves by it."""
    layer, hidden = BlockedLinear(kernels, weight, bias, len(labels)), as_rows(kernels, input)
    scores = losses.new_empty(len(labels), 4)
    label_scores, peaks_and_log_sums = scores[:, 1], scores[:, 2:]
    flows = losses.new_zeros(len(labels), 2)
    flows[:, 1] = 1
    grad_hidden = None if grad_input is None else torch.empty_like(hidden)
    for total in (grad_weight, grad_bias):
        if total is not None:
            total.zero_()
    for block in layer.blocks():
        logits = layer.logits(hidden[block])
        kernels.score_rows(logits, labels[block], 0, True, scores[block])
        if any(grad is not None for grad in (grad_input, grad_weight, grad_bias)):
            grad_inputs = torch.column_stack([flows[block], peaks_and_log_sums[block], grad_losses[block]])
            kernels.differentiate_rows(logits, labels[block], grad_inputs, 0, 0.0, True, logits)
            own_rows = None if grad_hidden is None else grad_hidden[block]
            layer.backward(logits, hidden[block], own_rows, grad_weight, grad_bias)
    losses.copy_(torch.where(labels >= 0, -label_scores, 0))
    if grad_input is not None and grad_hidden is not None:
        grad_input.copy_(grad_hidden)
