"""The forward and backward passes of bags of embeddings, on either back end's launchers.

`bags` and `winners` are as in `fusedrnn.reference.embedding_bag`. The launchers fill their last arguments:

- `reduce_bags`: the output [B, D], `bags`, each bag's number of ids without padding, and `winners`.
- `sample_weight_gradients`: for each id, the product of its row with its bag's gradient.

The table's gradient is the embedding's sorted scatter, which reads each id's gradient from its bag's row.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedrnn.dispatch.backend import launchers
from fusedrnn.ops.embedding import assert_range, check_range, fake_gradient, sum_by_id
from fusedrnn.ops.library import register, register_forward
from fusedrnn.ops.plain_tensors import backward_needs_reference
from fusedrnn.reference import embedding as table_reference
from fusedrnn.reference import embedding_bag as reference


def _new_results(
    ids: Tensor, weight: Tensor, bounds: Tensor, sample_weights: Tensor | None, mode: str, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    num_bags, width = bounds.shape[0] - 1, weight.shape[1]
    winners = ids.new_empty(num_bags if mode == "max" else 0, width)
    return weight.new_empty(num_bags, width), ids.new_full(ids.shape, -1), ids.new_empty(num_bags), winners


def _forward(
    ids: Tensor,
    weight: Tensor,
    bounds: Tensor,
    sample_weights: Tensor | None,
    mode: str,
    padding_idx: int,
    scale_grad_by_freq: bool,
    sparse: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (check_range if ids.is_cpu else assert_range)(ids, len(weight))
    results = _new_results(ids, weight, bounds, sample_weights, mode)
    launchers(backend, "embedding_bag").reduce_bags(
        weight, ids.contiguous(), bounds.contiguous(), _as_scales(sample_weights), mode, padding_idx, *results
    )
    return results


def _as_scales(sample_weights: Tensor | None) -> Tensor | None:
    return None if sample_weights is None else sample_weights.float().contiguous()


def _sample_weight_gradient(grad: Tensor, ids: Tensor, weight: Tensor, bags: Tensor, backend: str) -> Tensor:
    if ids.is_cpu:
        check_range(ids, len(weight))
    result = grad.new_empty(ids.shape, dtype=torch.float32)
    launchers(backend, "embedding_bag").sample_weight_gradients(
        weight, ids.contiguous(), bags.contiguous(), grad.contiguous(), result
    )
    return result.to(grad.dtype)


class EmbeddingBagFunction(torch.autograd.Function):
    """The kernels behind `embedding_bag`. It takes checked arguments, and its first result is the output."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ids, weight, _, sample_weights, ctx.mode, *options, ctx.backend = inputs
        ctx.table = weight.shape[0], *options
        # The table is saved only where backward reads it, since `max_norm` may change it before then.
        read = sample_weights is not None and sample_weights.requires_grad
        ctx.save_for_backward(ids, weight if read else None, sample_weights, *output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 9
        ids, weight, sample_weights, bags, sizes, winners = ctx.saved_tensors
        winners = winners if ctx.mode == "max" else None
        if ctx.mode == "mean":
            # Each id's share is a float32 weight, since a long bag's gradient over its size can underflow
            # in 16 bits. The padding at the end is what the bag -1 reads.
            sample_weights = F.pad(1 / sizes.clamp(min=1).float(), (0, 1))[bags]
        grad_weight = grad_samples = None
        if backward_needs_reference(grad):
            rows = reference.row_gradients(grad, bags, winners)
            if ctx.needs_input_grad[1]:
                scaled = rows if sample_weights is None else rows * sample_weights[:, None]
                grad_weight = table_reference.gradient(scaled, ids, *ctx.table).to(grad.dtype)
            if weight is not None:
                grad_samples = torch.where(bags >= 0, (rows * weight[ids]).sum(1), 0)
        else:
            if ctx.needs_input_grad[1]:
                *_, sparse = ctx.table
                op = _sparse_gradient_op if sparse else _gradient_op
                grad_weight = op(
                    grad, ids, *ctx.table, ctx.backend, bags, _as_scales(sample_weights), winners
                )
            if weight is not None:
                grad_samples = _sample_weight_op(grad, ids, weight, bags, ctx.backend)
        return None, grad_weight, None, grad_samples, None, None, None, None, None


reduce_bags = register_forward(EmbeddingBagFunction, "embedding_bag", _forward, _new_results)
_gradient_op = register("embedding_bag_backward", sum_by_id, fake_gradient)
# The size of a sparse gradient depends on the ids, so the host must wait for it.
_sparse_gradient_op = register(
    "embedding_bag_sparse_backward", sum_by_id, fake_gradient, waits_for_device=True
)
_sample_weight_op = register(
    "embedding_bag_sample_backward", _sample_weight_gradient, lambda grad, ids, *_: grad.new_empty(ids.shape)
)
