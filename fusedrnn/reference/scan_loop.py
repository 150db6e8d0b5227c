"""A compiled cell's `Loop`, interpreted in plain PyTorch. It defines what a back end's `run_loop` does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedrnn.records.loops import Apply, Load, Loop, Pass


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
        tensors: a contiguous tensor for each buffer, or None for a scratch or operand buffer. Shared and
            step buffers are float32 or `dtype`, and the others are float32.
        matrices: of `dtype`, with any strides.
        reverse: t runs from `steps - 1` down to 0.
        dtype: what the products' operands are rounded to. Their sums are float32.
    """
    like = next(tensor for tensor in tensors if tensor is not None)
    memory = [
        like.new_empty(rows, buffer.width, dtype=torch.float32) if tensor is None else tensor
        for buffer, tensor in zip(loop.buffers, tensors, strict=True)
    ]
    for step, t in enumerate(reversed(range(steps)) if reverse else range(steps)):
        read, written = list(memory), list(memory)
        for index, buffer in enumerate(loop.buffers):
            if buffer.kind == "step":
                read[index] = written[index] = memory[index][t]
            elif buffer.kind == "carry":
                read[index], written[index] = memory[index][step % 2], memory[index][1 - step % 2]
        for stage in loop.stages:
            for each in stage.passes:
                _run_pass(each, read, written, rows)
            for product in stage.products:
                operand = read[product.operand].to(dtype).float()
                written[product.result].copy_(operand @ matrices[product.matrix].float())


def _run_pass(work: Pass, read: list[Tensor], written: list[Tensor], rows: int) -> None:
    values: list[Tensor] = []
    for value in work.values:
        if isinstance(value, Load):
            count = 1 if value.broadcast else work.width
            result = read[value.buffer][..., value.start : value.start + count]
        elif isinstance(value, Apply):
            first, *others = (values[operand] for operand in value.operands)
            result = getattr(torch, value.op)(first != 0 if value.op == "where" else first, *others)
        else:
            result = torch.full((), value.value, device=read[0].device)
        values.append(result.float().expand(rows, work.width))
    for store in work.stores:
        result, target = values[store.value], written[store.buffer][:, store.start :]
        if store.mode == "sum":
            target[:, 0] = result.sum(1)
        elif store.mode == "add":
            target[:, : work.width] += result
        else:
            target[:, : work.width] = result
