"""The optimizer step: the choice of back end, and the form in which it takes gradients."""

import contextlib

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.dispatch import backend as backends
from fusedrnn.dispatch import self_check
from fusedrnn.ops.plain_tensors import PLAIN_TYPES, is_readable, made_readable, may_overlap
from fusedrnn.records.optimizer import LIMITED, Limits, Update, UpdateRule
from fusedrnn.reference import optimizer_step as reference

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def step(updates: list[Update], limits: Limits | None) -> None:
    """Take one step in place. With `limits`, a step that is not finite changes only the counts."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Update]] = {}
    for update in updates:
        kinds.setdefault((update.param.device, update.param.dtype), []).append(update)
    if limits and (len(kinds) > 1 or limits.workers is not None):
        obstacle = "the limits span several devices or dtypes, or several workers"
        # This raises if our kernels were asked for.
        backends.choose(
            limits.counts.device, torch.float32, native_obstacle=obstacle, kernel_obstacle=obstacle
        )
        _step_in_pytorch(updates, limits)
        return
    for alike in kinds.values():
        _step_together(alike, limits)


def _for_kernels(updates: list[Update]) -> tuple[list[Update], str | None]:
    """The updates with their lazy gradients filled in, and why the kernels cannot take them, if so."""
    written = [tensor for update in updates for tensor in update.targets()]
    if not all(map(is_readable, written)) or any(type(update.grad) not in PLAIN_TYPES for update in updates):
        return updates, "a tensor is of a subclass, or has no memory of its own"
    if may_overlap([update.param for update in updates]):  # threads would write over each other's steps
        return updates, "two parameters share memory"
    return [x if is_readable(x.grad) else x._replace(grad=made_readable(x.grad)) for x in updates], None


def _step_together(updates: list[Update], limits: Limits | None) -> None:
    """Step parameters of one device and dtype."""
    updates, obstacle = _for_kernels(updates)
    first, plain = updates[0].param, not limits and all(update.rows is None for update in updates)
    backend = backends.choose(
        first.device,
        first.dtype,
        native_obstacle=obstacle
        or (None if plain else "PyTorch's optimizers have no max-change and no lazy rows"),
        kernel_obstacle=obstacle,
        passes_check=self_check.check_of("optimizer step", first, _trial, limits is not None),
    ).name
    if backend in ("triton", "cpu"):
        _launch(backend, updates, limits)
    else:
        _step_in_pytorch(updates, limits)


def _step_in_pytorch(updates: list[Update], limits: Limits | None) -> None:
    with torch.no_grad(), _mixing_with_shards(updates):
        reference.step(updates, limits)


def _mixing_with_shards(updates: list[Update]) -> contextlib.AbstractContextManager[None]:
    """Let sharded parameters meet the step's counts and factors, which are the same on every worker."""
    if not any(torch_compat.is_sharded(update.param) for update in updates):
        return contextlib.nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()


def _trial(draw: self_check.Draw, limited: bool) -> list[Tensor]:
    """The self-check's case: momentum and Adagrad on dense gradients, and Adam on a sparse one.

    The weights are as small as their steps, so that an error in a step is not lost among them.
    """

    def drawn(rows: int, width: int, count: int) -> list[Tensor]:
        return [draw.normal(rows, width, deviation=0.01).detach() for _ in range(count)]

    rule = UpdateRule(lr=0.5, sign=1.0, weight_decay=0.1, momentum=0.9, beta2=0.99, eps=1e-2)
    steps = [torch.ones((), dtype=torch.float32, device=draw.device) for _ in range(3)]
    (param, grad, average), (table, mean, root) = drawn(100, 200, 3), drawn(9, 7, 3)
    adagrad = UpdateRule(lr=0.01, sign=1.0, weight_decay=0.0, beta2=1.0, eps=1e-2, lr_decay=0.5)
    rows = torch.arange(0, 9, 2, device=draw.device)
    updates = [
        Update(rule, 0, 1, param, grad, None, steps[0], average),
        Update(rule, 1, 1, table, drawn(len(rows), 7, 1)[0], rows, steps[1], mean, root.square()),
        Update(adagrad, 1, 1, drawn(9, 7, 1)[0], root, None, steps[2], square=root.square()),
    ]
    counts = torch.zeros(LIMITED + 2, dtype=torch.int64, device=draw.device)
    norms = counts.new_empty(2, dtype=torch.float64)
    step(updates, Limits([0.5, 0.5], 0.4, counts, norms) if limited else None)
    return [tensor for update in updates for tensor in update.targets()]


def _launch(backend: str, updates: list[Update], limits: Limits | None) -> None:
    """Run the kernels. A tensor in a layout that they cannot take is copied there and back."""
    run = backends.launchers(backend, "optimizer_step").step
    written = [tensor for update in updates for tensor in update.targets()]
    if all(map(Tensor.is_contiguous, written + [update.grad for update in updates])):
        run(updates, limits)
    else:
        with torch.no_grad():
            packed = [_packed(update) for update in updates]
            run(packed, limits)
            results = (tensor for update in packed for tensor in update.targets())
            for target, result in zip(written, results, strict=True):
                if result is not target:
                    target.copy_(result)
    # Autograd cannot see a write through an address, and must notice if it has saved a tensor's old value.
    torch.autograd.graph.increment_version(written)


def _packed(update: Update) -> Update:
    """The update with all its tensors in one layout that has no gaps and has axis 0 outermost."""
    layout = torch.contiguous_format
    if update.rows is None and not update.param.is_contiguous():
        layout = _CHANNELS_LAST.get(update.param.dim(), layout)
    if all(tensor.is_contiguous(memory_format=layout) for tensor in (update.grad, *update.targets())):
        return update
    given = {name: getattr(update, name) for name in ("param", "grad", "average", "square", "peak")}
    packed = {name: x.contiguous(memory_format=layout) for name, x in given.items() if x is not None}
    return update._replace(**packed)


def touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """A COO gradient's sorted, distinct rows, and their values with the repeats summed."""
    indices = torch_compat.sparse_indices(grad)
    _check_indices(indices, grad.shape)
    if grad.sparse_dim() > 1:
        grad = grad.coalesce()
        rows, slots = grad.indices()[0].unique_consecutive(return_inverse=True)
        values = grad.values().new_zeros(len(rows), *grad.shape[1:])
        return rows, values.index_put_((slots, *grad.indices()[1:]), grad.values())
    # Autograd clears `is_coalesced` when it stores a gradient. Checking the order is cheaper than sorting.
    if not (grad.is_coalesced() or (indices[0, 1:] > indices[0, :-1]).all()):
        grad = grad.coalesce()
    return torch_compat.sparse_indices(grad)[0].contiguous(), torch_compat.sparse_values(grad).contiguous()


def _check_indices(indices: Tensor, shape: torch.Size) -> None:
    """PyTorch does not check a sparse tensor's indices, and the kernels write wherever they point."""
    if not indices.numel():
        return
    message = f"a sparse gradient has an index outside its shape, {tuple(shape)}"
    for axis in range(len(indices)):
        lowest, highest = indices[axis].aminmax()
        if not indices.is_cpu:
            torch_compat.assert_async((lowest >= 0) & (highest < shape[axis]), message)
        elif int(lowest) < 0 or int(highest) >= shape[axis]:
            raise IndexError(message)
