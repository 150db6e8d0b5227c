"""The transducer losses: argument checks, registered ops and `autograd.Function`s."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedrnn import torch_compat
from fusedrnn.dispatch import self_check
from fusedrnn.dispatch.backend import choose
from fusedrnn.ops import rnnt_passes
from fusedrnn.ops.library import register, register_forward
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.plain_tensors import subclass_obstacle
from fusedrnn.reference import rnnt as reference

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """The transducer loss, with the arguments and conventions of torchaudio's `rnnt_loss`.

    Args:
        logits: [B, T, U+1, V], the joiner's output. What its padding holds is ignored.
        targets: [B, U] labels, none of them the blank, padded with anything.
        logit_lengths: [B] frames of each utterance, at least 1.
        target_lengths: [B] labels of each utterance, which may be 0.
        blank: the blank's index; a negative one counts from the end.
        clamp: if positive, limits each element of the gradient of an utterance's own loss.
        reduction: "none", or the "mean" or "sum" over the batch.
        fused_log_softmax: False if `logits` are log-probabilities already.
    """
    check_reduction(reduction)
    _check_floats("logits", logits, "B", "T", "U+1", "V")
    blank = _blank_index(blank, logits.shape[3])
    labels = _labels(targets, logit_lengths, target_lengths, logits.shape, blank, logits.device)
    clamp = clamp if 0 < clamp < math.inf else -1  # AOTInductor cannot store an infinite number
    inputs = logits, labels, blank, float(clamp), bool(fused_log_softmax)
    check = self_check.check_of(
        "transducer loss", logits, _loss_trial, logits.shape[3], bool(fused_log_softmax)
    )
    return _reduce(_losses(_on_logits, reference.rnnt_loss, check, inputs), reduction, logits.dtype)


def rnnt_joint_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    encoder_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    reduction: str = "mean",
    activation: str = "tanh",
) -> Tensor:
    """`rnnt_loss` of `linear(activation(encoder[:, :, None] + predictor[:, None]), weight, bias)`.

    The [B, T, U+1, V] logits are never held whole.

    Args:
        encoder: [B, T, H].
        predictor: [B, U+1, H]; position u has seen the first u labels.
        weight: [V, H], as in `nn.Linear`.
        bias: [V], or None.
        activation: "tanh", "relu", or "leaky_relu" with a slope of 0.01.

    The other arguments are as in `rnnt_loss`.
    """
    check_reduction(reduction)
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be 'tanh', 'relu' or 'leaky_relu', got {activation!r}")
    _check_floats("encoder", encoder, "B", "T", "H")
    _check_floats("predictor", predictor, "B", "U+1", "H")
    _check_floats("weight", weight, "V", "H")
    (batch_size, num_frames, size), width, vocabulary = encoder.shape, predictor.shape[1], weight.shape[0]
    if bias is None:
        bias = weight.new_zeros(vocabulary)
    tensors = [encoder, predictor, weight, bias]
    if predictor.shape != (batch_size, width, size) or weight.shape[1] != size or bias.shape != (vocabulary,):
        raise ValueError(
            "encoder [B, T, H], predictor [B, U+1, H], weight [V, H] and bias [V] do not agree: "
            f"got {[list(tensor.shape) for tensor in tensors]}"
        )
    if dtype := autocast_dtype(encoder.device):
        tensors = [tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors]
    if any(tensor.dtype != tensors[0].dtype or tensor.device != encoder.device for tensor in tensors):
        raise ValueError(
            "encoder, predictor, weight and bias must have one dtype and device, "
            f"got {', '.join(f'{tensor.dtype} on {tensor.device}' for tensor in tensors)}"
        )
    blank = _blank_index(blank, vocabulary)
    shape = batch_size, num_frames, width, vocabulary
    labels = _labels(targets, encoder_lengths, target_lengths, shape, blank, encoder.device)
    inputs = *tensors, labels, blank, activation
    check = self_check.check_of("joiner", tensors[0], _joint_trial, vocabulary, size, activation)
    return _reduce(_losses(_on_joiner, reference.rnnt_joint_loss, check, inputs), reduction, encoder.dtype)


def _losses(
    kernels: Callable[..., Any],
    plain: Callable[..., Tensor],
    check: Callable[[], bool],
    inputs: tuple[Any, ...],
) -> Tensor:
    """Each utterance's loss, from whichever of the two functions the back end calls for."""
    backend = choose(
        inputs[0].device,
        inputs[0].dtype,
        kernel_obstacle=subclass_obstacle(*[x for x in inputs if isinstance(x, Tensor)]),
        transformed=torch.compiler.is_compiling() and torch_compat.transforms_active(),
        passes_check=check,
    ).name
    return plain(*inputs) if backend == "reference" else kernels(*inputs, backend)[0]


def _trial_lattices(draw: self_check.Draw, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two utterances, of up to 5 frames and 3 labels. With only the blank there can be no labels."""
    targets = (draw.uniform(2, 3) * (vocabulary - 1)).long()
    return targets, targets.new_tensor([5, 3]), targets.new_tensor([2, 3]) * (vocabulary > 1)


def _loss_trial(draw: self_check.Draw, vocabulary: int, normalize: bool) -> list[Tensor]:
    logits = draw.normal(2, 5, 4, vocabulary)
    loss = rnnt_loss(logits, *_trial_lattices(draw, vocabulary), fused_log_softmax=normalize)
    return [loss, *draw.gradients([loss], [logits])]


def _joint_trial(draw: self_check.Draw, vocabulary: int, size: int, activation: str) -> list[Tensor]:
    encoder, predictor = draw.normal(2, 5, size), draw.normal(2, 4, size)
    weight, bias = draw.normal(vocabulary, size, deviation=size**-0.5), draw.normal(vocabulary)
    lattices = _trial_lattices(draw, vocabulary)
    loss = rnnt_joint_loss(encoder, predictor, weight, bias, *lattices, activation=activation)
    return [loss, *draw.gradients([loss], [encoder, predictor, weight, bias])]


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def _check_floats(name: str, tensor: Tensor, *axes: str) -> None:
    if tensor.dim() != len(axes) or any(size == 0 for size in tensor.shape[1:]):
        raise ValueError(f"{name} must be [{', '.join(axes)}] and not empty, got {list(tensor.shape)}")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {tensor.dtype}")


def _blank_index(blank: int, vocabulary: int) -> int:
    if not -vocabulary <= blank < vocabulary:
        raise ValueError(f"blank is {blank}, but there are {vocabulary} classes")
    return blank + vocabulary if blank < 0 else blank


def _reduce(losses: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    if reduction != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return losses if autocast_dtype(losses.device) else losses.to(dtype)


def _labels(
    targets: Tensor,
    frame_lengths: Tensor,
    target_lengths: Tensor,
    shape: tuple[int, ...],
    blank: int,
    device: torch.device,
) -> Tensor:
    """Each node's next label [B, T, U+1], for logits of this shape."""
    named = {"targets": targets, "the frame lengths": frame_lengths, "target_lengths": target_lengths}
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in _INTEGERS:
            raise TypeError(f"{name} must be an integer tensor, got {getattr(tensor, 'dtype', type(tensor))}")
        dimensions, axes = (2, "[B, U]") if name == "targets" else (1, "[B]")
        if tensor.dim() != dimensions or tensor.shape[0] != shape[0]:
            raise ValueError(f"{name} must be {axes} with B = {shape[0]}, got {list(tensor.shape)}")
    return _labels_op(*[tensor.to(device, torch.int64) for tensor in named.values()], *shape[1:], blank)


def _checked_labels(
    targets: Tensor,
    frame_lengths: Tensor,
    target_lengths: Tensor,
    num_frames: int,
    width: int,
    vocabulary: int,
    blank: int,
) -> Tensor:
    """An op of its own, so that the values are checked under `torch.compile` and `vmap` too."""
    most = min(targets.shape[1], width - 1)
    targets = F.pad(targets[:, :most], (0, width - most))
    u, t = (torch.arange(size, device=targets.device) for size in (width, num_frames))
    used = u < target_lengths[:, None]
    bad_frames = (frame_lengths < 1) | (frame_lengths > num_frames)
    bad_lengths = (target_lengths < 0) | (target_lengths > most)
    bad_targets = used & ((targets < 0) | (targets >= vocabulary) | (targets == blank))
    if (bad_frames | bad_lengths | bad_targets.any(1)).any():
        for values, bad, rule in (
            (frame_lengths, bad_frames, f"frame lengths must be from 1 to T = {num_frames}"),
            (target_lengths, bad_lengths, f"target_lengths must be from 0 to U = {most}"),
            (targets, bad_targets, f"targets must be from 0 to {vocabulary - 1} and not the blank, {blank}"),
        ):
            if bad.any():
                raise ValueError(
                    f"{rule}, but utterance {int(bad.nonzero()[0, 0])} has {int(values[bad][0])}"
                )
    labels = torch.where(used, targets, torch.where(u == target_lengths[:, None], blank, -1))
    return torch.where((t < frame_lengths[:, None])[..., None], labels[:, None], -1).contiguous()


def _vmap_labels(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    tensors = [
        tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(args[:3], axes[:3], strict=True)
    ]
    labels = _labels_op(*[tensor.flatten(0, 1) for tensor in tensors], *args[3:])
    return labels.unflatten(0, tensors[0].shape[:2]), 0


def _fake_labels(targets: Tensor, _: Tensor, __: Tensor, num_frames: int, width: int, *rest: int) -> Tensor:
    return targets.new_empty(targets.shape[0], num_frames, width)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *_, labels = (value for value in arguments if isinstance(value, Tensor))
    saved = labels.new_empty((*labels.shape, 4), dtype=torch.float32)
    return saved.new_empty(labels.shape[0]), saved


class _LossFunction(torch.autograd.Function):
    """It takes checked floats, then the labels, options and back end, and returns (losses, saved)."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        ctx.save_for_backward(output[1], *tensors)
        ctx.mark_non_differentiable(output[1])
        *ctx.options, ctx.backend = inputs[len(tensors) :]


class RNNTLossFunction(_LossFunction):
    """The kernels behind `rnnt_loss`."""

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled() or subclass_obstacle(grad_losses):
            grad = reference.rnnt_loss_backward(grad_losses, *inputs, *ctx.options)
        else:
            grad = _loss_backward_op(grad_losses, saved, *inputs, *ctx.options, ctx.backend)
        return grad, None, None, None, None, None


class RNNTJointLossFunction(_LossFunction):
    """The kernels behind `rnnt_joint_loss`."""

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved, *floats, labels = ctx.saved_tensors
        if torch.is_grad_enabled() or subclass_obstacle(grad_losses):
            rest = labels, *ctx.options
            pull_back = torch.func.vjp(lambda *x: reference.rnnt_joint_loss(*x, *rest), *floats)[1]
            grads = pull_back(grad_losses)
        else:
            grads = _joint_backward_op(grad_losses, saved, *floats, labels, *ctx.options, ctx.backend)
        return *grads, None, None, None, None


# The host reads the verdict on the labels, and the list of the nodes that the joiner must compute.
_labels_op = register("rnnt_labels", _checked_labels, _fake_labels, waits_for_device=True)
torch.library.register_vmap("fusedrnn::rnnt_labels", _vmap_labels)
_on_logits = register_forward(RNNTLossFunction, "rnnt_loss", rnnt_passes.loss_forward, _fake_forward)
_loss_backward_op = register(
    "rnnt_loss_backward",
    rnnt_passes.loss_backward,
    lambda grad_losses, saved, logits, *_: logits.new_empty(logits.shape),
)
_on_joiner = register_forward(
    RNNTJointLossFunction, "rnnt_joint_loss", rnnt_passes.joint_forward, _fake_forward, waits_for_device=True
)
_joint_backward_op = register(
    "rnnt_joint_loss_backward",
    rnnt_passes.joint_backward,
    lambda grad_losses, saved, encoder, predictor, weight, bias, *_: tuple(
        tensor.new_empty(tensor.shape) for tensor in (encoder, predictor, weight, bias)
    ),
    waits_for_device=True,
)
