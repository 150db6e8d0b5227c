"""Training on several workers: DDP with sparse gradients on any backend, and Kaldi's model averaging."""

import math
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fusedrnn import torch_compat

__all__ = ["average_models", "data_parallel"]

# What a worker announces in place of a count of rows.
_NO_GRADIENT, _DENSE_GRADIENT = -1, -2


def data_parallel(model: nn.Module, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in `DistributedDataParallel`, with sparse gradients averaged as rows and values.

    The tables of `nn.Embedding` and `nn.EmbeddingBag` modules with `sparse=True` are exchanged at the
    end of backward through dense collectives, which NCCL has. A worker may touch no row, or leave a
    table out of its forward pass. Every worker ends with the same coalesced gradient.
    """
    sparse = {
        module.weight
        for module in model.modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    tables = [weight for weight in model.parameters() if weight in sparse and weight.requires_grad]
    if not tables:
        return DistributedDataParallel(model, **ddp_options)

    wrapper = _wrapped_without(model, set(tables), ddp_options)
    group = wrapper.process_group
    if ddp_options.get("init_sync", True):
        for tensor in [*model.parameters(), *model.buffers()] if isinstance(wrapper, _TablesOnly) else tables:
            dist.broadcast(tensor.detach(), group=group, group_src=0)

    def exchange_after_backward(_gradient: Tensor) -> None:
        # When backward ends, DDP has started all its collectives, so ours have one order on every worker.
        torch_compat.after_backward(lambda: _average_tables(tables, group))

    def watch_outputs(wrapper: nn.Module, _inputs: object, output: object) -> None:
        if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
            outputs = [tensor for tensor in torch_compat.find_tensors(output) if tensor.requires_grad]
            torch.autograd.graph.register_multi_grad_hook(outputs, exchange_after_backward, mode="any")

    wrapper.register_forward_hook(watch_outputs)
    vars(wrapper)["join_hook"] = _refuse_join
    return wrapper


def _refuse_join(**_options: Any) -> NoReturn:
    raise RuntimeError("join() cannot exchange sparse tables: give every worker the same number of steps")


class _TablesOnly(nn.Module):
    """Stands in for DDP, which refuses a model that leaves it no parameter to reduce."""

    no_sync = DistributedDataParallel.no_sync

    def __init__(self, module: nn.Module, process_group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.module = module
        self.process_group = process_group
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _wrapped_without(
    model: nn.Module, tables: set[nn.Parameter], ddp_options: dict[str, Any]
) -> DistributedDataParallel | _TablesOnly:
    """The model in a DDP that ignores these tables."""
    if all(weight in tables or not weight.requires_grad for weight in model.parameters()):
        return _TablesOnly(model, ddp_options.get("process_group"))
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight in tables]
    names += [f".{name}" for name in names if "." not in name]  # DDP also calls the root's "weight" ".weight"
    ignored = torch_compat.ddp_ignored_names(model)
    torch_compat.set_ddp_ignored_names(model, [*ignored, *names])
    try:
        return DistributedDataParallel(model, **ddp_options)
    finally:
        torch_compat.set_ddp_ignored_names(model, ignored)


def _gathered(tensor: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group=group)
    return parts


@torch.no_grad()
def _average_tables(tables: list[nn.Parameter], group: dist.ProcessGroup | None) -> None:
    for table in tables:
        gradient = table.grad
        if gradient is not None and gradient.is_sparse:
            gradient = gradient.coalesce()
            count = len(gradient.values())
        else:
            count = _NO_GRADIENT if gradient is None else _DENSE_GRADIENT
        counts = torch.cat(_gathered(torch.tensor([count], device=table.device), group)).tolist()

        if _DENSE_GRADIENT in counts:  # the table is tied to a dense layer
            gradient = torch.zeros_like(table) if gradient is None else gradient.to_dense()
            dist.all_reduce(gradient, group=group)
            table.grad = gradient.div_(len(counts))
        elif max(counts) != _NO_GRADIENT:
            table.grad = _mean_of_rows(table, gradient, [max(count, 0) for count in counts], group)


def _mean_of_rows(
    table: Tensor, gradient: Tensor | None, counts: list[int], group: dist.ProcessGroup | None
) -> Tensor:
    """`counts` has each worker's number of rows. A gather needs one size, so all pad to the largest."""
    rows = torch.zeros(max(counts), dtype=torch.int64, device=table.device)
    values = table.new_zeros(max(counts), *table.shape[1:])
    if gradient is not None:
        rows[: len(gradient.values())] = gradient.indices()[0]
        values[: len(gradient.values())] = gradient.values() / len(counts)
    if max(counts):
        rows, values = (
            torch.cat([part[:count] for part, count in zip(_gathered(padded, group), counts, strict=True)])
            for padded in (rows, values)
        )
    return torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False).coalesce()


@torch.no_grad()
def average_models(
    model: nn.Module,
    loss: float | Tensor | None,
    *,
    tolerance: float = 1.0,
    group: dist.ProcessGroup | None = None,
) -> list[int]:
    """Give every worker the mean of the models whose loss is within `tolerance` of the lowest.

    `loss` is this worker's mean for a frame or token, so lower is better. A worker is left out if its
    loss is None or not finite, or if one of its parameters is not finite. `tolerance=0` keeps the best
    alone (the first, on a tie). Floating-point buffers are averaged too; others come from the best.

    Returns the ranks in `group` that were kept. If there are none, no model changes.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be zero or more, got {tolerance}")
    weights = list(model.parameters())
    healthy = loss is not None and all(weight.isfinite().all() for weight in weights)
    own = torch.tensor([loss if healthy else math.nan], dtype=torch.float64, device=weights[0].device)
    losses = torch.cat(_gathered(own, group)).tolist()

    finite = [rank for rank, value in enumerate(losses) if math.isfinite(value)]
    if not finite:
        return []
    best = min(finite, key=losses.__getitem__)
    kept = [rank for rank in finite if losses[rank] - losses[best] <= tolerance] if tolerance else [best]

    for tensor in (*weights, *model.buffers()):
        averaged = tensor.is_floating_point() or tensor.is_complex()
        dtype = torch.promote_types(tensor.dtype, torch.float32) if averaged else tensor.dtype
        total = torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
        if dist.get_rank(group) in kept:  # a weight of zero would not leave a model out, since 0 * NaN is NaN
            total.copy_(tensor)
        if averaged:
            dist.all_reduce(total, group=group)
            total /= len(kept)
        else:
            dist.broadcast(total, group=group, group_src=best)
        tensor.copy_(total)
    return kept
