"""A compiled cell's `Loop`, interpreted in plain PyTorch. It defines what a back end's `run_loop` does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedrnn.records.loops import STRETCH, Apply, Load, Loop, Pass, Stage, Store


def run_loop(
    loop: Loop,
    tensors: Sequence[Tensor | None],
    matrices: Sequence[Tensor],
    steps: int,
    rows: int,
    reverse: bool,
    dtype: torch.dtype,
) -> None:
    """Run the loop, which writes into its tensors. There is at least one step and one row.

    Args:
        tensors: a contiguous tensor for each buffer, or None for the loop's own memory: scratch, operand
            and replayed buffers, and the carries of a replay. Shared and step buffers are float32 or `dtype`,
            and the others are float32.
        matrices: of `dtype`, with any strides.
        reverse: t runs from `steps - 1` down to 0.
        dtype: what the products' operands are rounded to. Their sums are float32.
    """
    like = next(tensor for tensor in tensors if tensor is not None)
    copies = {"carry": (2,), "replayed": (STRETCH,)}
    memory = [
        like.new_empty(*copies.get(x.kind, ()), rows, x.width, dtype=torch.float32)
        if tensor is None
        else tensor
        for x, tensor in zip(loop.buffers, tensors, strict=True)
    ]

    def run_step(stages: Sequence[Stage], t: int, half: int) -> None:
        read, written = list(memory), list(memory)
        for index, buffer in enumerate(loop.buffers):
            if buffer.kind == "step":
                read[index] = written[index] = memory[index][t]
            elif buffer.kind == "replayed":
                read[index] = written[index] = memory[index][t % STRETCH]
            elif buffer.kind == "carry":
                read[index], written[index] = memory[index][half], memory[index][1 - half]
        for stage in stages:
            for each in stage.passes:
                _run_pass(each, read, written, rows)
            for product in stage.products:
                operand = read[product.operand].to(dtype).float()
                written[product.result].copy_(operand @ matrices[product.matrix].float())

    taken, direction = 0, -1 if reverse else 1
    for first in range(0, steps, STRETCH)[::direction]:
        times = range(first, min(first + STRETCH, steps))[::direction]
        for carry, kept in loop.kept:
            if loop.replay:
                memory[carry][0] = memory[kept][first // STRETCH]
            else:
                memory[kept][first // STRETCH] = memory[carry][taken % 2]
        for replayed, t in enumerate(times[::-1] if loop.replay else ()):
            run_step(loop.replay, t, replayed % 2)
        for t in times:
            run_step(loop.stages, t, taken % 2)
            taken += 1


def _elements(tensor: Tensor, access: Load | Store, shape: Sequence[int], rows: int) -> Tensor:
    """[rows, *shape]: what a load or a store addresses in a buffer's [rows, width] or [width]."""
    strides = tensor.stride(0) if tensor.dim() > 1 else 0, *access.strides
    return tensor.as_strided((rows, *shape), strides, tensor.storage_offset() + access.start)


def _run_pass(work: Pass, read: list[Tensor], written: list[Tensor], rows: int) -> None:
    values: list[Tensor] = []
    for value in work.values:
        if isinstance(value, Load):
            result = _elements(read[value.buffer], value, work.shape, rows)
        elif isinstance(value, Apply):
            first, *others = (values[operand] for operand in value.operands)
            if value.op == "fmod":  # in float32, PyTorch's vector code gives NaN if the quotient overflows
                first = first.double()
            result = getattr(torch, value.op)(first != 0 if value.op == "where" else first, *others)
        else:
            result = torch.full((), value.value, device=read[0].device)
        values.append(result.float().expand(rows, *work.shape))
    for store in work.stores:
        result = values[store.value]
        if axes := [1 + axis for axis, stride in enumerate(store.strides) if not stride]:
            result = (result.amax if store.mode == "max" else result.sum)(axes, keepdim=True)
        target = _elements(written[store.buffer], store, result.shape[1:], rows)
        target.copy_(target + result if store.mode == "add" else result)
