"""Compares a step at two batch sizes, to see whether a row's results depend on the size of its batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import Call, FunctionCall, Record
from fusedrnn.compiler.step import CompiledStep

Recorded = tuple[Record, CompiledStep, Sequence[Tensor]]  # with the tensors that the step closes over


def does_the_same(first: Recorded, second: Recorded) -> bool:
    ours, theirs = _values_read(first), _values_read(second)
    return _work(first) == _work(second) and len(ours) == len(theirs) and all(map(_equal, ours, theirs))


def _work(recorded: Recorded) -> tuple[Any, ...]:
    record, step, _ = recorded
    hoisted = [_work_on_a_row(call, step, record.specs[0].shape[0]) for call in step.split.hoisted]
    return step.graph, record.numbers, hoisted


def _work_on_a_row(call: Call, step: CompiledStep, rows: int) -> tuple[Any, ...]:
    """What a hoisted call does, in a form that differs between two batch sizes if a row's values would."""
    signature = call.signature
    shapes = [output.spec.shape for output in signature.outputs]
    if signature.random and any(shape[:1] != (rows,) for shape in shapes):
        return signature.function, rows  # a draw that all rows share would be made anew for each part
    if signature.counts_ids:
        return signature.function, rows
    is_view = not signature.mutated and all(output.aliases is not None for output in signature.outputs)
    # The arguments of `torch.rand(B, H)` and of `x.view(B, -1)` name the batch size, and do no harm.
    if signature.name in ("rand", "randn") or (is_view and step.split.has_rows.issuperset(call.outputs)):
        return signature.function, [shape[1:] for shape in shapes]
    return signature.function, signature.arguments


def _values_read(recorded: Recorded) -> list[Tensor]:
    """The tensors that the step closes over, without those that only give a draw its shape."""
    record, _, closed_over = recorded
    read = {*record.results, *(k for call in record.calls if not _is_shaped_draw(call) for k in call.inputs)}
    return [x for number, x in zip(record.closed_over, closed_over, strict=True) if number in read]


def _is_shaped_draw(call: Call | FunctionCall) -> bool:
    """The recorder gives dropout a tensor of ones, and multiplies by the result in a call of its own."""
    return isinstance(call, Call) and call.signature.name in ("rand_like", "randn_like", "dropout")


def _equal(first: Tensor, second: Tensor) -> bool:
    """Reading values waits for a GPU, so it is kept for tensors that the step computes, such as `w / B`."""
    return first is second or first.is_set_to(second) or torch.equal(first, second)
