"""`linear_cross_entropy`: argument checks, the registered ops and the `autograd.Function`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedrnn import torch_compat
from fusedrnn.dispatch import self_check
from fusedrnn.dispatch.backend import choose
from fusedrnn.ops.cross_entropy_passes import Results, losses_and_gradients, new_results
from fusedrnn.ops.library import register, register_forward
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.plain_tensors import backward_needs_reference, subclass_obstacle
from fusedrnn.ops.rnnt import check_reduction
from fusedrnn.reference import cross_entropy as reference

_FEW_LOGITS = 2**15  # up to here PyTorch's two ops cost less than the Python round our kernels


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without holding all the logits.

    Args:
        input: [..., H].
        linear_weight: [V, H], as in `nn.Linear`.
        target: [...] int64, each a class or `ignore_index`.
        linear_bias: [V], or None.
        weight: [V], a factor on each class's loss, or None.
        reduction: "none", "sum", or the "mean" over the targets that are not ignored, by their `weight`.
        ignore_index: a target of this value has no loss and no gradient.
        label_smoothing: the share of each target that is spread evenly over all the classes.
    """
    check_reduction(reduction)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing!r}")
    class_weight, label_smoothing = weight, float(label_smoothing)
    floats = [input, linear_weight] if linear_bias is None else [input, linear_weight, linear_bias]
    autocast = autocast_dtype(input.device)
    if autocast:
        floats = [x.to(autocast) if x.is_floating_point() and x.dtype != torch.float64 else x for x in floats]
    _check_tensors(floats, target)
    weight, bias = floats[1], None if linear_bias is None else floats[2]
    if class_weight is not None:
        _check_class_weight(class_weight, weight)
    rows, labels = floats[0].reshape(target.numel(), weight.shape[1]), target.flatten().long()
    backend = choose(
        rows.device,
        rows.dtype,
        native_obstacle=None,
        kernel_obstacle=subclass_obstacle(*floats, target, class_weight),
        transformed=torch_compat.under_transform(),
        prefer_native=not torch.compiler.is_compiling() and labels.numel() * weight.shape[0] <= _FEW_LOGITS,
        passes_check=self_check.check_of("cross-entropy", rows, _trial, weight.shape[0]),
    ).name
    if backend == "native" or onnx_export.is_running():
        if class_weight is not None:
            dtype = torch.promote_types(rows.dtype, torch.float32) if autocast else rows.dtype
            class_weight = class_weight.to(dtype)
        logits = F.linear(rows, weight, bias)
        loss = F.cross_entropy(
            logits, labels, class_weight, None, ignore_index, None, reduction, label_smoothing
        )
        return loss.view(target.shape) if reduction == "none" else loss

    summed = reduction != "none"
    if backend == "reference":
        loss = reference.row_losses(rows, weight, bias, labels, ignore_index, class_weight, label_smoothing)
        loss = loss.sum() if summed else loss
    else:
        # The gradients of a sum are known up to one factor, so forward finds them while it has the logits.
        # Float16 must wait for that factor, since it holds the loss scale that keeps them from underflowing.
        early = summed and torch.is_grad_enabled() and rows.dtype != torch.float16
        wanted = [early and x is not None and x.requires_grad for x in (rows, weight, bias)]
        loss = _losses(
            rows, weight, bias, labels, ignore_index, summed, wanted, backend, class_weight, label_smoothing
        )[0]
    if reduction == "mean":
        loss = _mean(loss, labels, ignore_index, class_weight)
    loss = loss if summed else loss.view(target.shape)
    return loss if autocast else loss.to(rows.dtype)


def _mean(total: Tensor, labels: Tensor, ignore_index: int, class_weight: Tensor | None) -> Tensor:
    """As in PyTorch, the mean of no targets is NaN and its gradients are zero."""
    kept = labels != ignore_index
    divisor = count = kept.sum()
    if class_weight is not None:
        divisor = class_weight[labels.where(kept, 0)].where(kept, 0).sum(dtype=total.dtype)
    return torch.where(count > 0, total / divisor.where(count > 0, 1), math.nan)


def _check_class_weight(class_weight: Tensor, weight: Tensor) -> None:
    if not class_weight.is_floating_point():
        raise TypeError(f"weight must be floating point, got {class_weight.dtype}")
    if class_weight.shape != weight.shape[:1] or class_weight.device != weight.device:
        raise ValueError(
            f"weight must be [{weight.shape[0]}], one for each class, and on {weight.device}: "
            f"got {list(class_weight.shape)} on {class_weight.device}"
        )
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("the loss is not differentiable with respect to weight, as in PyTorch: detach it")


def _check_tensors(floats: list[Tensor], target: Tensor) -> None:
    input, weight, *bias = floats
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(f"target must hold classes as integers, got {target.dtype}")
    if not input.is_floating_point():
        raise TypeError(f"input must be floating point, got {input.dtype}")
    shapes_agree = (
        weight.dim() == 2
        and input.shape == (*target.shape, weight.shape[1])
        and all(x.shape == weight.shape[:1] for x in bias)
    )
    if not shapes_agree:
        raise ValueError(
            "target [...], input [..., H], linear_weight [V, H] and linear_bias [V] do not agree: "
            f"got {[list(x.shape) for x in (target, *floats)]}"
        )
    if weight.numel() == 0:
        raise ValueError(f"linear_weight must not be empty, got {list(weight.shape)}")
    if any(x.dtype != input.dtype or x.device != target.device for x in floats):
        raise ValueError(
            f"input, linear_weight and linear_bias must have one dtype, and be on {target.device} as target "
            f"is: got {', '.join(f'{x.dtype} on {x.device}' for x in floats)}"
        )


def _trial(draw: self_check.Draw, vocabulary: int) -> list[Tensor]:
    """The products are PyTorch's, so only the vocabulary shapes our kernels."""
    size = 8
    input, bias = draw.normal(5, size), draw.normal(vocabulary)
    weight = draw.normal(vocabulary, size, deviation=size**-0.5)
    target = (draw.uniform(5) * (vocabulary - 1)).long()
    target[1] = -100
    loss = linear_cross_entropy(input, weight, target, linear_bias=bias)
    return [loss, *draw.gradients([loss], [input, weight, bias])]


def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    summed: bool,
    wanted: list[bool],
    backend: str,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Results:
    """The losses or their sum, and the sum's `wanted` gradients for the first three arguments."""
    ones = target.new_ones(target.shape, dtype=torch.float32)
    results = losses_and_gradients(
        input, weight, bias, target, ignore_index, ones, wanted, backend, class_weight, label_smoothing
    )
    return results[0].sum() if summed else results[0], *results[1:]


def _fake_forward(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _bias, _target, _ignore_index, summed, wanted, *_ = arguments
    losses, *grads = new_results(input, weight, wanted)
    return losses.sum() if summed else losses, *grads


class LinearCrossEntropyFunction(torch.autograd.Function):
    """The kernels behind `linear_cross_entropy`. It takes checked arguments, and returns as `_forward`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *tensors, ctx.ignore_index, _, ctx.found, ctx.backend, class_weight, ctx.label_smoothing = inputs
        ctx.save_for_backward(*tensors, class_weight, *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_loss is None:
            return (None,) * 10
        input, weight, bias, target, class_weight, *grads = ctx.saved_tensors
        options = class_weight, ctx.label_smoothing
        needed, grad_losses = list(ctx.needs_input_grad[:3]), grad_loss.expand(target.shape)
        if backward_needs_reference(grad_loss):

            def losses(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                return reference.row_losses(input, weight, bias, target, ctx.ignore_index, *options)

            offset = weight.new_zeros(weight.shape[0]) if bias is None else bias
            grads = list(torch.func.vjp(losses, input, weight, offset)[1](grad_losses))
        elif all(found or not need for found, need in zip(ctx.found, needed, strict=True)):
            grads = [grad * grad_loss for grad in grads]
        else:
            arguments = input, weight, bias, target, ctx.ignore_index, grad_losses, needed, ctx.backend
            _, *grads = _backward_op(*arguments, *options)
        grads = [grad.to(input.dtype) if need else None for grad, need in zip(grads, needed, strict=True)]
        return *grads, *[None] * 7


_losses = register_forward(LinearCrossEntropyFunction, "linear_cross_entropy", _forward, _fake_forward)
_backward_op = register(
    "linear_cross_entropy_backward",
    losses_and_gradients,
    lambda input, weight, bias, target, ignore_index, grad_losses, wanted, *_: new_results(
        input, weight, wanted
    ),
)
