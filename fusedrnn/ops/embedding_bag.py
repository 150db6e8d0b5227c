"""`embedding_bag`: its argument checks, and the choice of back end.

Bag b holds the ids from `bounds[b]` to below `bounds[b + 1]`.
"""

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional as F
from torch.overrides import handle_torch_function

from fusedrnn import torch_compat
from fusedrnn.dispatch import self_check
from fusedrnn.dispatch.backend import choose
from fusedrnn.ops.embedding import check_range, embedding, padding_row, renormalize
from fusedrnn.ops.embedding_bag_passes import reduce_bags
from fusedrnn.ops.library import register, storing_program
from fusedrnn.ops.onnx import bags as onnx_bags
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.plain_tensors import subclass_obstacle
from fusedrnn.reference import embedding_bag as reference

_FEW_IDS = 512  # up to here PyTorch's CPU op costs less than calling a Function


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`, whose gradient has the same bits on every run.

    `input` is [B, L] ids, or [N] ids that `offsets` cuts into B bags. `weight` is [V, D], and the result is
    [B, D]. With `sparse` the gradient is a COO tensor that has each touched row once, sorted.
    """
    _check_options(mode, scale_grad_by_freq, sparse, per_sample_weights)
    options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
    if isinstance(input, Proxy) or isinstance(weight, Proxy):  # torch.fx records this call as one node
        rest = per_sample_weights, include_last_offset, padding_idx
        return handle_torch_function(embedding_bag, (input, weight), input, weight, offsets, *options, *rest)
    sample_weights = per_sample_weights
    if sample_weights is not None and sample_weights.shape != input.shape:
        shapes = f"{tuple(input.shape)}, got {tuple(sample_weights.shape)}"
        raise ValueError(f"per_sample_weights must have the shape of input, {shapes}")
    if input.is_nested and input.dim() == 2:
        input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
        sample_weights = None if sample_weights is None else sample_weights.values()
    _check_tensors(input, weight, offsets, sample_weights)
    padding = padding_row(padding_idx, weight.shape[0], RuntimeError)
    if onnx_export.is_running():
        onnx_export.refuse_max_norm(max_norm)
        return onnx_bags.embedding_bag(
            input, weight, offsets, sample_weights, mode, include_last_offset, padding
        )

    compiling, transformed = torch.compiler.is_compiling(), torch_compat.under_transform()
    learning = weight.requires_grad and (torch.is_grad_enabled() or storing_program())
    native_obstacle = None
    if learning and sparse:
        native_obstacle = "PyTorch's sparse gradient repeats rows"
    elif learning and scale_grad_by_freq:
        native_obstacle = "some versions of PyTorch scale a row's gradient by another row's frequency"
    # PyTorch's CPU op reads a 16-bit table where it lies, but it also sums that table's gradient in 16 bits.
    suits_native = not learning if weight.itemsize < 4 else input.numel() <= _FEW_IDS
    backend = choose(
        weight.device,
        weight.dtype,
        native_obstacle=native_obstacle,
        kernel_obstacle=subclass_obstacle(input, weight, offsets, sample_weights),
        transformed=transformed,
        prefer_native=weight.is_cpu and not compiling and suits_native,
        passes_check=self_check.check_of(
            "embedding bag", weight, _trial, weight.shape[1] or 1, mode, sample_weights is not None
        ),
    ).name
    if backend == "native" and (torch.jit.is_tracing() or subclass_obstacle(input, weight)):
        return F.embedding_bag(
            input, weight, offsets, *options, sample_weights, include_last_offset, padding_idx
        )

    ids = input.flatten().long()
    sample_weights = None if sample_weights is None else sample_weights.flatten()
    if offsets is None:
        bounds = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
    else:
        bounds = _bounds_op(offsets, ids, include_last_offset)
    if max_norm is not None:
        renormalize(weight.detach(), ids, max_norm, norm_type)
    if backend == "native":
        return _native(ids, weight, bounds, sample_weights, mode, padding_idx, include_last_offset)
    if backend == "reference":
        rows = embedding(ids, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
        return reference.reduce_bags(rows, ids == padding, bounds, sample_weights, mode)
    return reduce_bags(
        ids, weight, bounds, sample_weights, mode, padding, scale_grad_by_freq, sparse, backend
    )[0]


def _native(
    ids: Tensor,
    weight: Tensor,
    bounds: Tensor,
    sample_weights: Tensor | None,
    mode: str,
    padding_idx: int | None,
    may_leave_ids: bool,
) -> Tensor:
    """PyTorch's op, with our error for a bad id."""
    if ids.is_cpu:
        check_range(ids, len(weight))
    if len(bounds) == 1:  # there is no bag, so every id is past the last one
        bounds, may_leave_ids = torch.zeros_like(bounds), True
    # PyTorch's paths disagree about ids past the last offset, so those form one more bag, which is dropped.
    starts = bounds if may_leave_ids else bounds[:-1]
    output = F.embedding_bag(
        ids, weight, starts, mode=mode, per_sample_weights=sample_weights, padding_idx=padding_idx
    )
    return output[:-1] if starts is bounds else output


def _check_options(mode: str, scale_grad_by_freq: bool, sparse: bool, sample_weights: Tensor | None) -> None:
    """This and `_check_tensors` raise the types that PyTorch does."""
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode has to be one of sum, mean or max, got {mode!r}")
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError(f"mode 'max' does not support {'sparse' if sparse else 'scale_grad_by_freq'}=True")
    if sample_weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode 'sum', got {mode!r}")


def _check_tensors(
    input: Tensor, weight: Tensor, offsets: Tensor | None, sample_weights: Tensor | None
) -> None:
    if weight.dim() != 2:
        raise ValueError(f"weight must be 2-D, got shape {tuple(weight.shape)}")
    if input.dim() not in (1, 2):
        raise ValueError(f"input must be 1-D or 2-D, got shape {tuple(input.shape)}")
    if input.dim() == 2 and offsets is not None:
        raise ValueError("each row of a 2-D input is a bag, so offsets must be None")
    if input.dim() == 1 and (offsets is None or offsets.dim() != 1):
        raise ValueError("a 1-D input needs offsets, as a 1-D tensor")
    for name, tensor in (("input", input), ("offsets", offsets)):
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()):
            raise RuntimeError(f"{name} must hold integers, got {tensor.dtype}")
    if not weight.is_floating_point():
        raise RuntimeError(f"weight must be floating point, got {weight.dtype}")
    if sample_weights is not None and sample_weights.dtype != weight.dtype:
        raise RuntimeError(
            f"per_sample_weights must be {weight.dtype} as weight is, got {sample_weights.dtype}"
        )
    for name, tensor in (("input", input), ("offsets", offsets), ("per_sample_weights", sample_weights)):
        if tensor is not None and tensor.device != weight.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but weight is on {weight.device}")


def _checked_bounds(offsets: Tensor, ids: Tensor, include_last_offset: bool) -> Tensor:
    """An op of its own, so that the offsets are checked under `torch.compile` too."""
    if include_last_offset and not len(offsets):
        raise RuntimeError("include_last_offset needs at least one offset")
    closed = F.pad(offsets.long(), (0, 1), value=len(ids))
    bad = (closed.diff() < 0).any() | (offsets[:1] != 0).any()
    message = f"offsets must start at 0, never fall, and not pass the {len(ids)} ids of input"
    if not offsets.is_cpu:
        torch_compat.assert_async(~bad, message)
    elif bad:
        raise RuntimeError(f"{message}, got {offsets}")
    # A GPU asserts only later, so the kernels may still be given bad offsets.
    return (closed[:-1] if include_last_offset else closed).clamp(0, len(ids))


def _fake_bounds(offsets: Tensor, ids: Tensor, include_last_offset: bool) -> Tensor:
    return ids.new_empty(offsets.shape[0] + (0 if include_last_offset else 1))


_bounds_op = register("embedding_bag_bounds", _checked_bounds, _fake_bounds)


def _trial(draw: self_check.Draw, width: int, mode: str, weighted: bool) -> list[Tensor]:
    """One bag is empty, one spans many loads, and some runs of equal ids span several tiles."""
    weight, ids = draw.normal(16, width), (16 * draw.uniform(200) ** 16).long()
    offsets, sample_weights = ids.new_tensor([0, 3, 3, 20]), draw.normal(200) if weighted else None
    output = embedding_bag(ids, weight, offsets, mode=mode, per_sample_weights=sample_weights, padding_idx=1)
    leaves = [weight] if sample_weights is None else [weight, sample_weights]
    return [output, *draw.gradients([output], leaves)]
