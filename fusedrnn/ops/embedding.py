"""Embedding lookup, with a gradient that sums repeated ids in a fixed order.

Forward is PyTorch's gather, which already runs at the speed of memory and checks the ids.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional as F
from torch.overrides import handle_torch_function

from fusedrnn import torch_compat
from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.dispatch import backend as backends
from fusedrnn.dispatch import self_check
from fusedrnn.ops.library import register, with_signature
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.plain_tensors import subclass_obstacle
from fusedrnn.reference import embedding as reference

_FEW_IDS = 64  # up to here PyTorch's CPU loop over the ids costs less than calling a Function


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`, whose gradient has the same bits on every run.

    `input` holds ids of any shape, `weight` is [V, D], and the result is [*input.shape, D].
    With `sparse` the gradient is a COO tensor that has each touched row once, sorted.
    """
    arguments = input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    if isinstance(input, Proxy) or isinstance(weight, Proxy):  # torch.fx records this call as one node
        return handle_torch_function(embedding, (input, weight), *arguments)
    if obstacle := subclass_obstacle(input, weight) or (input.is_nested and "the ids are nested"):
        # Only PyTorch's op knows jagged ids and sharded tables. This raises if our kernels were asked for.
        backends.choose(weight.device, weight.dtype, native_obstacle=None, kernel_obstacle=obstacle)
        return F.embedding(*arguments)
    if weight.dim() != 2:
        raise RuntimeError(f"weight must be 2-D, got shape {tuple(weight.shape)}")
    padding = padding_row(padding_idx, weight.shape[0], AssertionError)
    if onnx_export.is_running():
        onnx_export.refuse_max_norm(max_norm)
        return torch.embedding(weight, input)
    compiling = torch.compiler.is_compiling()
    differentiable = weight.requires_grad and torch.is_grad_enabled()
    check = self_check.check_of("embedding", weight, _trial, weight.shape[1] or 1) if differentiable else None
    # PyTorch sums a 16-bit gradient in 16 bits, and its second derivative does not scale by frequency.
    suits_native = weight.itemsize >= 4 and not scale_grad_by_freq and input.numel() <= _FEW_IDS
    backend = backends.choose(
        weight.device,
        weight.dtype,
        native_obstacle="PyTorch's sparse gradient repeats rows" if sparse else None,
        prefer_native=weight.is_cpu and not compiling and suits_native,
        transformed=torch_compat.transforms_active(),
        passes_check=check,
    ).name
    if max_norm is not None:
        renormalize(weight.detach(), input, max_norm, norm_type)
    if compiling or (backend != "native" and torch.jit.is_tracing()):
        # Dynamo refuses a Function with a sparse gradient, export would drop it, and a trace cannot save it.
        return _lookup_op(input, weight, padding, scale_grad_by_freq, sparse, backend)
    if backend == "native" or not (differentiable or torch_compat.transforms_active()):
        return torch.embedding(weight, input, padding, scale_grad_by_freq)
    sparse = sparse and not torch_compat.transforms_active()  # the transforms have no sparse tensors
    return EmbeddingFunction.apply(input, weight, padding, scale_grad_by_freq, sparse, backend)


def _trial(draw: self_check.Draw, width: int) -> list[Tensor]:
    """Some runs of equal ids span several of the kernel's tiles, and some are single."""
    weight, ids = draw.normal(16, width), (16 * draw.uniform(200) ** 16).long()
    return draw.gradients([embedding(ids, weight)], [weight])


def padding_row(padding_idx: int | None, num_rows: int, error: type[Exception]) -> int:
    """The row that `padding_idx` names, or -1. `error` is the type that PyTorch raises for a bad one."""
    if padding_idx is None:
        return -1
    if not -num_rows <= padding_idx < num_rows:
        raise error(f"padding_idx must be within the table's {num_rows} rows, got {padding_idx}")
    return padding_idx % num_rows


def renormalize(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    # The lookup checks the ids too late: by then torch would have written to the rows that bad ids name.
    if not torch.compiler.is_compiling():
        (check_range if weight.is_cpu else assert_range)(ids, len(weight))
    torch.embedding_renorm_(weight, ids.contiguous(), max_norm, norm_type)


def check_range(ids: Tensor, num_rows: int) -> None:
    for extreme in ids.aminmax() if ids.numel() else ():
        if not 0 <= int(extreme) < num_rows:
            raise IndexError(f"index out of range: id {int(extreme)} in a table of {num_rows} rows")


def assert_range(ids: Tensor, num_rows: int) -> None:
    """`check_range` as a device-side assertion, for which the host does not wait."""
    inside = ((ids >= 0) & (ids < num_rows)).all()
    torch_compat.assert_async(inside, f"index out of range in a table of {num_rows} rows")


def _lookup(ids: Tensor, weight: Tensor, padding_idx: int, mean: bool, sparse: bool, backend: str) -> Tensor:
    return torch.embedding(weight, ids)


def sum_by_id(
    grad: Tensor,
    ids: Tensor,
    num_rows: int,
    padding_idx: int,
    mean: bool,
    sparse: bool,
    backend: str,
    bags: Tensor | None = None,
    scales: Tensor | None = None,
    winners: Tensor | None = None,
) -> Tensor:
    """The table's gradient, as a sorted scatter. The last three arguments are for bags, as in `sum_runs`."""
    if backend == "reference":
        return reference.gradient(grad, ids, num_rows, padding_idx, mean, sparse)
    if ids.is_cpu:
        check_range(ids, num_rows)
    run = backends.launchers(backend, "embedding")
    slots, order = run.sort_ids(ids, num_rows)
    skip, width = padding_idx, grad.shape[1]
    if sparse:
        if padding_idx >= 0:
            kept = (slots != padding_idx).nonzero()[:, 0]
            slots, order, skip = slots[kept], order[kept], -1
        rows, slots = slots.unique_consecutive(return_inverse=True)
        sums = grad.new_empty(len(rows), width)
    else:
        sums = on_huge_pages(grad.new_empty(num_rows, width)).zero_()
    uses = [None if x is None else x.contiguous() for x in (bags, scales, winners)]
    run.sum_runs(sums, grad.contiguous(), slots, order, skip, mean, *uses)
    return reference.sparse_rows(rows, sums, num_rows) if sparse else sums


def fake_gradient(
    grad: Tensor, ids: Tensor, num_rows: int, padding_idx: int, mean: bool, sparse: bool, *_: Any
) -> Tensor:
    if sparse:
        return reference.sparse_rows(ids.new_empty(0), grad.new_empty(0, grad.shape[1]), num_rows)
    return grad.new_empty(num_rows, grad.shape[1])


class EmbeddingFunction(torch.autograd.Function):
    """Saves the ids only. Backward sorts them, and adds up each run of equal ones."""

    generate_vmap_rule = True
    forward = staticmethod(with_signature(_lookup))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ids, weight, ctx.padding_idx, ctx.mean, ctx.sparse, ctx.backend = inputs
        ctx.num_rows = weight.shape[0]
        ctx.save_for_backward(ids)
        ctx.save_for_forward(ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids = ctx.saved_tensors[0].flatten().long()
        rows = grad.reshape(ids.shape[0], grad.shape[-1])
        arguments = rows, ids, ctx.num_rows, ctx.padding_idx, ctx.mean, ctx.sparse
        if torch.is_grad_enabled() or torch_compat.transforms_active() or subclass_obstacle(grad):
            return None, reference.gradient(*arguments), None, None, None, None
        op = _sparse_gradient_op if ctx.sparse else _gradient_op
        return None, op(*arguments, ctx.backend), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *options: None) -> Tensor:
        return torch.embedding(tangent, ctx.saved_tensors[0])


_gradient_op = register("embedding_backward", sum_by_id, fake_gradient)
# The size of a sparse gradient depends on the ids, so the host must wait for it.
_sparse_gradient_op = register("embedding_sparse_backward", sum_by_id, fake_gradient, waits_for_device=True)
_lookup_op = register(
    "embedding",
    _lookup,
    _lookup,
    setup_context=EmbeddingFunction.setup_context,
    backward=EmbeddingFunction.backward,
)
