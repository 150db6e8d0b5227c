"""Tells when a step that was lowered for one record serves another, with other numbers or another batch size.

The new record is always that of the real call, so a branch on a number or on B has already been taken.
"""

import math
from collections.abc import Hashable, Iterator

from fusedrnn.compiler.capture.calls import Call, FunctionCall, Record
from fusedrnn.compiler.capture.signatures import RESHAPES
from fusedrnn.compiler.capture.symbolic import known
from fusedrnn.compiler.graph import Input
from fusedrnn.compiler.lower.inputs import Binding


def outline(record: Record) -> Hashable:
    """The record without its sizes, and without the numbers that the graph takes as an input."""

    def of_call(call: Call | FunctionCall) -> Hashable:
        if isinstance(call, Call):
            return call.signature.outline, *call[1:]
        return call._replace(backward=()), *map(of_call, call.backward)

    specs = [spec.outline() for spec in record.specs]
    return record._replace(specs=(), calls=(), numbers=()), *specs, *map(of_call, record.calls)


def holds_for_batch(old: Record, inputs: list[tuple[Binding, Input]], new: Record) -> bool:
    """Whether the graph of `old`, which has these inputs, is that of a record with the same outline.

    It is if every size that differs has grown as B has, and lies along the axis that lowering took for the
    batch. Comparing a symbolic size adds a guard, so the answer holds wherever the program may be run.
    """
    before, rows = old.specs[0].shape[0], new.specs[0].shape[0]
    batch_axes: dict[int, int] = {}  # by the tensor's number
    for number, (one, other) in enumerate(zip(old.specs, new.specs, strict=True)):
        for axis, (size, grown) in enumerate(zip(one.shape, other.shape, strict=True)):
            if known(size == grown):
                continue
            if number not in batch_axes and size % before == 0 and known(size * rows == grown * before):
                batch_axes[number] = axis
            elif size != grown:
                return False
    if known(before == rows):
        return True

    def outside_batch(number: int) -> int:
        return math.prod(old.specs[number].shape[: batch_axes[number]])

    for call in _calls(old):
        if batch_axes.keys().isdisjoint(call.inputs):
            continue
        if not batch_axes.keys() >= {*call.outputs}:  # `h[:2]` keeps all rows only of a small batch
            return False
        # At the old size, `h.view(2, -1)` and `h.roll(2, 0)` may have left the rows in place by chance.
        if call.signature.name in RESHAPES and call.inputs[0] in batch_axes:
            if outside_batch(call.inputs[0]) != outside_batch(call.outputs[0]):
                return False
        if "roll" in call.signature.ops and any(x and x % before == 0 for x in call.signature.integers()):
            return False
    by_row = ("state", "step", "sequence")
    return all(
        (number in batch_axes) == (kind in by_row and form != "repeated for each row")
        for (number, form), (kind, _) in inputs
    )


def _calls(record: Record) -> Iterator[Call]:
    for call in record.calls:
        yield from [call] if isinstance(call, Call) else call.backward
