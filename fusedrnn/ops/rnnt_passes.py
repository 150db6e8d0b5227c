"""The forward and backward passes of the transducer losses, on either back end's launchers.

A row is one node of a lattice, and `labels` is as in `fusedrnn.reference.rnnt`. The launchers take
contiguous tensors, fill their last argument, and read no logits of a row whose label is negative:

- `score_rows`: logits [N, V] to scores [N, 4]: the log-probabilities of the blank and of the label, the
  row's peak, and the log of its sum of exp(logit - peak). Adding a large peak would round that log away.
- `sum_paths`: the log-probability of all paths from the first node to each node (alpha), and from each
  node to the last (beta). Both are float64, since a gradient is exp of a difference of these large sums.
- `differentiate_rows`: the logits' gradient, from `grad_inputs` [N, 5]. These are the node's two *flows*,
  which are the posterior probabilities that an alignment leaves it by its blank and by its label; its
  peak and log-sum; and its utterance's `grad_losses`.
- `join` and `join_backward`: the joiner's activation for pairs [N, 2] of an encoder and a predictor row.
  `join_backward` adds to its last two arguments.
- `multiply_into`: the product of two matrices of any strides, plus None, a row, or what the result held.
"""

import math
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedrnn.dispatch.backend import launchers
from fusedrnn.ops.logit_blocks import BlockedLinear, as_rows
from fusedrnn.reference.rnnt import lattice_lengths

# The flows out of each frame, and of each label position, sum to at least one. A node with less than
# this adds less to a gradient than float32's rounding does, so the joiner's backward pass leaves it out.
_NEGLIGIBLE_FLOW = 2.0**-36


def loss_forward(
    logits: Tensor, labels: Tensor, blank: int, clamp: float, normalize: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """The losses [B], and for backward each node's flows, peak and log-sum [B, T, U+1, 4]."""
    kernels = launchers(backend, "rnnt")
    scores = labels.new_empty((*labels.shape, 4), dtype=torch.float32)
    kernels.score_rows(as_rows(kernels, logits), labels.contiguous(), blank, normalize, scores)
    return _solve_lattices(kernels, scores, labels)


def loss_backward(
    grad_losses: Tensor,
    saved: Tensor,
    logits: Tensor,
    labels: Tensor,
    blank: int,
    clamp: float,
    normalize: bool,
    backend: str,
) -> Tensor:
    kernels = launchers(backend, "rnnt")
    rows, grad_inputs = as_rows(kernels, logits), _grad_inputs(saved, grad_losses)
    grad = rows.new_empty(logits.shape)
    kernels.differentiate_rows(rows, labels.contiguous(), grad_inputs, blank, clamp, normalize, grad)
    return grad.to(logits.dtype)


def joint_forward(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    blank: int,
    activation: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """As `loss_forward`, making the logits a block of nodes at a time, and none for the padding."""
    kernels = launchers(backend, "rnnt")
    nodes = (labels >= 0).nonzero(as_tuple=True)
    node_labels = labels[nodes]
    node_scores = labels.new_empty((len(node_labels), 4), dtype=torch.float32)
    layer = BlockedLinear(kernels, weight, bias, len(node_labels))
    for block, _, _, logits in _joiner_blocks(layer, encoder, predictor, activation, nodes):
        kernels.score_rows(logits, node_labels[block], blank, True, node_scores[block])
    scores = node_scores.new_zeros((*labels.shape, 4)).index_put_(nodes, node_scores)
    return _solve_lattices(kernels, scores, labels)


def joint_backward(
    grad_losses: Tensor,
    saved: Tensor,
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor,
    labels: Tensor,
    blank: int,
    activation: str,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Makes each block's logits again, and turns them into their gradient in place."""
    kernels = launchers(backend, "rnnt")
    blank_flow, label_flow, *_ = saved.unbind(-1)
    negligible = blank_flow + label_flow < _NEGLIGIBLE_FLOW  # False for a NaN, which must reach the gradients
    nodes = ((labels >= 0) & ~negligible).nonzero(as_tuple=True)
    node_labels, grad_inputs = labels[nodes], _grad_inputs(saved, grad_losses)[nodes]
    inputs = encoder, predictor, weight, bias
    grads = [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in inputs]
    grad_encoder, grad_predictor, grad_weight, grad_bias = grads
    layer = BlockedLinear(kernels, weight, bias, len(node_labels))
    buffer = layer.new_buffer(weight.shape[1])
    for block, pairs, hidden, grad in _joiner_blocks(layer, encoder, predictor, activation, nodes):
        kernels.differentiate_rows(grad, node_labels[block], grad_inputs[block], blank, 0.0, True, grad)
        grad_hidden = buffer[: len(hidden)]
        layer.backward(grad, hidden, grad_hidden, grad_weight, grad_bias)
        kernels.join_backward(
            grad_hidden, hidden, pairs, activation, grad_encoder.flatten(0, 1), grad_predictor.flatten(0, 1)
        )
    dtype = weight.dtype
    return grad_encoder.to(dtype), grad_predictor.to(dtype), grad_weight.to(dtype), grad_bias.to(dtype)


def _grad_inputs(saved: Tensor, grad_losses: Tensor) -> Tensor:
    return torch.cat([saved, grad_losses[:, None, None, None].expand(*saved.shape[:3], 1)], -1).contiguous()


def _joiner_blocks(
    layer: BlockedLinear, encoder: Tensor, predictor: Tensor, activation: str, nodes: tuple[Tensor, ...]
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each block of the nodes (b, t, u): its slice, pairs, activations and logits, in reused buffers."""
    b, t, u = nodes
    pairs = torch.stack([b * encoder.shape[1] + t, b * predictor.shape[1] + u], 1)
    encoder, predictor = as_rows(layer.kernels, encoder), as_rows(layer.kernels, predictor)
    buffer = layer.new_buffer(encoder.shape[1])
    for block in layer.blocks():
        hidden = buffer[: block.stop - block.start]
        layer.kernels.join(encoder, predictor, pairs[block], activation, hidden)
        yield block, pairs[block], hidden, layer.logits(hidden)


def _solve_lattices(kernels: ModuleType, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The losses, and `scores` with its log-probabilities replaced by flows."""
    frames, targets = lattice_lengths(labels)
    paths = scores.new_full((2, *labels.shape), -math.inf, dtype=torch.float64)
    kernels.sum_paths(scores, frames, targets, paths)
    alpha, beta = paths
    blank_scores, label_scores, *_ = scores.unbind(-1)
    last = torch.arange(len(labels), device=labels.device), frames - 1, targets
    total = alpha[last] + blank_scores[last]

    # An arc's flow is exp(alpha at its start + its score + beta at its end), over the sum of all paths. Beta
    # and `alpha[last]` both leave out the final blank, which therefore cancels.
    alpha -= alpha[last][:, None, None]
    after_blank = F.pad(beta, (0, 0, -1, 1), value=-math.inf)
    after_label = F.pad(beta, (-1, 1), value=-math.inf)
    blank_scores.copy_(after_blank.add_(alpha).add_(blank_scores)).exp_()
    label_scores.copy_(after_label.add_(alpha).add_(label_scores)).exp_()
    # Every alignment ends in the last node's blank, so its flow is 1, or NaN where the loss is not finite.
    blank_scores[last] = (total - total).exp().float()
    return -total.float(), scores
