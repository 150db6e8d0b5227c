"""The one pass that gives a linear layer's cross-entropy and its gradients, on either back end.

A row's loss is that of a transducer's node whose whole flow leaves by its label, so the joiner's kernels
serve. A CPU has a kernel of its own for a large vocabulary, where a row of logits outgrows a core's cache.

No kernel knows of class weights or label smoothing. With them, a row's target gives a share s to its label y
and a share u[c] to every class c, and for logits z its loss is

    (s + sum(u)) * (the plain loss)  +  sum(u[c] * (z[y] - z[c]) for each c)

The first term only scales a row. The second is linear in the logits, so it can be found without them.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.dispatch.backend import launchers
from fusedrnn.ops.logit_blocks import BlockedLinear, as_rows

Results = tuple[Tensor, Tensor, Tensor, Tensor]  # the losses, and the gradients of input, weight and bias


class _Problem(NamedTuple):
    input: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None
    labels: Tensor  # [N], with -1 for an ignored row
    grad_losses: Tensor  # [N] float32


def new_results(input: Tensor, weight: Tensor, wanted: list[bool]) -> Results:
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
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Results:
    """The losses [N], and those gradients of the first three arguments that are `wanted`."""
    labels = _checked_labels(target, len(weight), ignore_index)
    problem = _Problem(input, weight, bias, labels, grad_losses.float().contiguous())
    if class_weight is None and not label_smoothing:
        return _plain(problem, wanted, backend)
    shares = (
        weight.new_ones(len(weight), dtype=torch.float32) if class_weight is None else class_weight.float()
    )
    spread = shares * (label_smoothing / len(weight))  # u
    scales = (1 - label_smoothing) * shares[labels] + spread.sum()
    results = _plain(problem._replace(grad_losses=problem.grad_losses * scales), wanted, backend)
    results[0].mul_(scales)
    if label_smoothing:
        with torch.autocast(input.device.type, enabled=False):
            _add_smoothing(problem, wanted, spread, results)
    return results


def _add_smoothing(problem: _Problem, wanted: list[bool], spread: Tensor, results: Results) -> None:
    """Add the term that is linear in the logits to the losses and the gradients. `spread` is u."""
    input, weight, bias, labels, grad_losses = problem
    losses, grad_input, grad_weight, grad_bias = results
    ignored, labels, total = labels < 0, labels.clamp(min=0), spread.sum()
    input = input.float().masked_fill(ignored[:, None], 0)
    grad_losses = grad_losses.masked_fill(ignored, 0)
    slopes = weight[labels].float().mul_(total).sub_(spread @ weight.float())  # [N, H]
    losses += torch.linalg.vecdot(input, slopes)
    if bias is not None:
        bias = bias.float() - bias.max()  # an offset that the classes share must cost no accuracy
        losses += (total * bias[labels] - spread @ bias).masked_fill_(ignored, 0)
    if wanted[0]:
        grad_input.addcmul_(slopes, grad_losses[:, None])
    if wanted[1]:
        grad_weight.addr_(spread, grad_losses @ input, alpha=-1)
        _add_to_rows(grad_weight, labels, input.mul_(total * grad_losses[:, None]))
    if wanted[2]:
        grad_bias -= spread * grad_losses.sum()
        _add_to_rows(grad_bias, labels, total * grad_losses)


def _add_to_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """Each of these two ops sums a repeated row in a fixed order on one kind of device only."""
    if table.is_cpu:
        table.index_add_(0, rows, values)
    else:
        table.index_put_((rows,), values, accumulate=True)


def _plain(problem: _Problem, wanted: list[bool], backend: str) -> Results:
    """`losses_and_gradients` with no class weights and no smoothing."""
    input, weight, bias, labels, grad_losses = problem
    if backend == "cpu" and len(kept := (labels >= 0).nonzero()[:, 0]) < len(labels):
        # A CPU need not wait to learn which rows count, so it does no product for the others.
        counted = _Problem(input[kept], weight, bias, labels[kept], grad_losses[kept])
        losses, grad_input, grad_weight, grad_bias = _plain(counted, wanted, backend)
        if wanted[0]:
            grad_input = grad_input.new_zeros(input.shape).index_copy_(0, kept, grad_input)
        return losses.new_zeros(len(labels)).index_copy_(0, kept, losses), grad_input, grad_weight, grad_bias

    results = new_results(input, weight, wanted)
    grads = [grad if want else None for grad, want in zip(results[1:], wanted, strict=True)]
    if backend == "cpu" and launchers("cpu", "cross_entropy").suits(len(labels), len(weight)):
        launchers("cpu", "cross_entropy").losses_and_gradients(*problem, results[0], *grads)
    else:
        _by_blocks(launchers(backend, "rnnt"), problem, results[0], grads)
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


def _by_blocks(kernels: ModuleType, problem: _Problem, losses: Tensor, grads: list[Tensor | None]) -> None:
    """Fill the last two arguments. Class 0 stands in for the blank, and no flow leaves by it."""
    (input, weight, bias, labels, grad_losses), (grad_input, grad_weight, grad_bias) = problem, grads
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
        if any(grad is not None for grad in grads):
            grad_inputs = torch.column_stack([flows[block], peaks_and_log_sums[block], grad_losses[block]])
            kernels.differentiate_rows(logits, labels[block], grad_inputs, 0, 0.0, True, logits)
            own_rows = None if grad_hidden is None else grad_hidden[block]
            layer.backward(logits, hidden[block], own_rows, grad_weight, grad_bias)
    losses.copy_(torch.where(labels >= 0, -label_scores, 0))
    if grad_input is not None and grad_hidden is not None:
        grad_input.copy_(grad_hidden)
