"""Tells when a step that was lowered for one record serves another, with other numbers or another batch size.

The new record is always that of the real call, so a branch on a number or on B has already been taken.
"""

import math
from collections.abc import Hashable, Iterator

from fusedrnn.compiler.capture.calls import Call, FunctionCall, Record
from fusedrnn.compiler.capture.signatures import RESHAPES, Signature, integers_in
from fusedrnn.compiler.capture.symbolic import known
from fusedrnn.compiler.graph import Input
from fusedrnn.compiler.lower.inputs import Binding

# The ATen ops that move elements along some axes, and where those are among a call's arguments.
_AXES = {"flip": slice(1, None), "roll": slice(2, None), "unfold": slice(1, 2)}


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
        if (first := call.inputs[0]) not in batch_axes:
            continue
        # At the old size, `h.view(2, -1)`, `h.roll(2, 0)` and `h[:2] = 0` may have treated all rows alike.
        if call.signature.name in RESHAPES and outside_batch(first) != outside_batch(call.outputs[0]):
            return False
        if _picks_along(call.signature, batch_axes[first]):
            return False
    by_row = ("state", "step", "sequence")
    return all(batch_axes.get(number) == 0 for number in old.results) and all(
        (number in batch_axes) == (kind in by_row and form != "repeated for each row")
        for (number, form), (kind, _) in inputs
    )


def _picks_along(signature: Signature, axis: int) -> bool:
    """Whether a call may pick or move elements by their place along this axis of its first tensor."""
    (args, kwargs), dims = signature.arguments, len(signature.inputs[0].shape)
    if signature.name in ("__getitem__", "__setitem__"):
        index = [x for x in (args[1] if isinstance(args[1], tuple) else args[1:2]) if x is not None]
        gap = next((k for k, x in enumerate(index) if x is Ellipsis), len(index))
        index[gap : gap + 1] = [slice(None)] * (dims - len(index) + 1)
        return bool(integers_in(index[axis : axis + 1]))
    if "pad" in signature.name:  # it has two sizes for each axis, from the last one on
        return len(integers_in(signature.arguments)) >= 2 * (dims - axis)
    for op in signature.ops & _AXES.keys():
        axes = integers_in(kwargs.get("dims", args[_AXES[op]]))
        return not axes or any(x % dims == axis for x in axes)
    return False


def _calls(record: Record) -> Iterator[Call]:
    for call in record.calls:
        yield from [call] if isinstance(call, Call) else call.backward
