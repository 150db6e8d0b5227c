"""Picks the calls that run before the loop, for all steps at once, and runs them.

A hoisted call is ordinary PyTorch under `vmap` and autograd, so it may be any op. Element-wise work on an
input is better left in the loop, where it is fused. A product of an input is left too: `schedule` takes
it out, even where it is part of a larger call such as `lstm_cell`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import Call, FunctionCall, Record, per_step_copy
from fusedrnn.compiler.capture.signatures import PRODUCTS, Signature, has_gradients, on_cpu
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.lower.elementwise import ELEMENTWISE
from fusedrnn.compiler.lower.replay import Tensors, run_call

# What leads up to one of these is hoisted, so that the product finds its operand ready for all steps.
_JOINS_OR_MULTIPLIES = PRODUCTS | {"cat"}
# In a loop with strips, every strip would repeat such a sum of an input, and its gradient would cross them.
_SUMS = frozenset(["sum", "mean", "var", "linalg_vector_norm", "native_layer_norm", "_softmax"])
_BROADCASTS = frozenset([*ELEMENTWISE, "bmm", "baddbmm", "expand"])  # unlike an embedding or a convolution
# `vmap` fixes the symbolic sizes of these, or fails at them. Each takes its first axis for a batch.
_MERGE_STEPS = frozenset(
    "cat concat layer_norm group_norm conv1d conv2d conv3d dropout bernoulli rand_like randn_like".split()
)


class Split(NamedTuple):
    hoisted: tuple[Call, ...]
    core: tuple[Call | FunctionCall, ...]  # the calls that stay in the loop
    handed_over: tuple[int, ...]  # the results of hoisted calls that the loop reads
    has_rows: frozenset[int]  # the tensors that come from the state, or from the inputs that are not 0-d


def split(record: Record, everything: bool, by_axes: bool = False) -> Split:
    """With `everything`, hoist all that does not depend on the state, and not only what gains by it.

    With `by_axes` the loop can take outer products, so those stay in it in any case.
    """
    base = list(range(len(record.specs)))  # for a view, the tensor whose memory it shares
    has_rows = {k for k in range(record.states + record.inputs) if record.specs[k].shape}
    inputs = range(record.states, record.states + record.inputs)
    for call in record.calls:
        if isinstance(call, Call):
            for number, output in zip(call.outputs, call.signature.outputs, strict=True):
                if output.aliases is not None:
                    base[number] = base[call.inputs[output.aliases]]
            if any(base[number] in inputs for number in _mutated(call)):
                reason = f"{call.signature.name} changes an input in place, which is a side effect"
                raise Unsupported(reason).at(call.line)
        if any(base[number] in has_rows for number in call.inputs):
            has_rows.update(base[number] for number in (*call.outputs, *_mutated(call)))
    has_rows = {number for number, root in enumerate(base) if root in has_rows}

    # A gradient that is not the call's own derivative exists only in the loop.
    functions = [c for c in record.calls if isinstance(c, FunctionCall) or "placed_clip" in c.signature.ops]
    custom = {number for call in functions for number in call.outputs}
    in_core = _close(record, base, {k for k, call in enumerate(record.calls) if custom & {*call.outputs}})
    if by_axes:
        spreading = {k for k, call in enumerate(record.calls) if _spreads(record, call, has_rows)}
        in_core = _close(record, base, in_core | spreading)
    if not everything:
        in_core = _close(record, base, in_core | _fused(record, base, has_rows, in_core, by_axes))

    hoisted = tuple(c for k, c in enumerate(record.calls) if k not in in_core and isinstance(c, Call))
    core = tuple(call for k, call in enumerate(record.calls) if k in in_core)
    read = [*record.results, *(number for call in core for number in _reads(call))]
    made = {number for call in hoisted for number in call.outputs if number not in call.inputs}
    return Split(hoisted, core, tuple(sorted(made.intersection(read))), frozenset(has_rows))


def _spreads(record: Record, call: Call | FunctionCall, has_rows: set[int]) -> bool:
    """Whether a call makes a matrix for each row out of smaller things. For all steps, that would be huge."""
    if not isinstance(call, Call) or call.signature.random or has_rows.isdisjoint(call.inputs):
        return False
    largest = max(math.prod(record.specs[number].shape) for number in call.inputs)
    shapes = [record.specs[number].shape for number in call.outputs]
    grows = any(is_matrix(shape) and math.prod(shape) > largest for shape in shapes)
    return grows and not call.signature.ops.isdisjoint(_BROADCASTS)


def is_matrix(shape: Sequence[int]) -> bool:
    """Whether a tensor [B, ...] has several axes for each row."""
    return sum(size > 1 for size in shape[1:]) > 1


def _mutated(call: Call | FunctionCall) -> list[int]:
    return [call.inputs[index] for index in call.signature.mutated] if isinstance(call, Call) else []


def _reads(call: Call | FunctionCall) -> list[int]:
    if isinstance(call, Call):
        return list(call.inputs)
    return [*call.inputs, *call.grad_inputs, *(number for each in call.backward for number in each.inputs)]


def _close(record: Record, base: list[int], in_core: set[int]) -> set[int]:
    """Add to the calls `in_core` all those that must then be in the loop too."""
    ever_changed = {base[number] for k in in_core for number in _mutated(record.calls[k])}
    made, read, changed, closed = set(range(record.states)), set[int](), set[int](), set()
    for index, call in enumerate(record.calls):
        views = [number for number in call.outputs if base[number] != number and number not in call.inputs]
        if (
            index in in_core
            or any(number in made or base[number] in changed for number in call.inputs)
            or any(base[number] in read for number in _mutated(call))  # the loop needs the old value
            or any(base[number] in ever_changed for number in views)  # the view must show the change
        ):
            closed.add(index)
            made.update(number for number in call.outputs if number not in call.inputs)
            read.update(base[number] for number in call.inputs)
            changed.update(base[number] for number in _mutated(call))
    return closed if closed == in_core else _close(record, base, closed)


def _fused(record: Record, base: list[int], has_rows: set[int], in_core: set[int], by_axes: bool) -> set[int]:
    """The calls that could be hoisted, but are better in the loop."""
    needed, fused = set[int](), set()  # `needed` has the bases whose values must be ready before the loop
    read_by_hoisted = set[int]()

    def moves_rows(number: int) -> bool:
        """Whether this is a view such as `x.T`. The loop takes only tensors whose first axis is the batch."""
        view, whole = record.specs[number], record.specs[base[number]]
        return (view.shape[:1], view.strides[:1]) != (whole.shape[:1], whole.strides[:1])

    for index, call in reversed(list(enumerate(record.calls))):
        if isinstance(call, FunctionCall):
            continue
        dtypes = [record.specs[number].dtype for number in call.inputs]
        hoisted = index not in in_core and (
            call.signature.random
            or (by_axes and not call.signature.ops.isdisjoint(_SUMS))
            or not has_rows.intersection(call.inputs)
            or any(not has_gradients(dtype) and dtype != torch.bool for dtype in dtypes)
            or any(base[number] in needed for number in _mutated(call))
            or any(k in read_by_hoisted or (base[k] in needed and not moves_rows(k)) for k in call.outputs)
        )
        if hoisted:
            read_by_hoisted.update(call.inputs)
        if hoisted or call.signature.ops & _JOINS_OR_MULTIPLIES:
            needed.update(base[number] for number in call.inputs)
        if not hoisted:
            fused.add(index)
    return fused


def run_hoisted(
    record: Record, split: Split, inputs: Sequence[Tensor], closed_over: Sequence[Tensor], dummy: bool = False
) -> list[Tensor]:
    """The tensors that are handed over to the loop, each with a first axis for time."""

    def one_step(false: Tensor, *step_inputs: Tensor) -> list[Tensor]:
        tensors: Tensors = dict(enumerate(step_inputs, record.states))
        tensors.update(zip(record.closed_over, closed_over, strict=True))
        for call in split.hoisted:
            run_call(call, tensors, on_cpu if dummy else Signature.run)
            if call.signature.function is per_step_copy:  # adding to it gives it vmap's axis
                tensors[call.outputs[0]] = tensors[call.outputs[0]] + false
        return [tensors[number] for number in split.handed_over]

    if not split.handed_over:
        return []
    falses = inputs[0].new_zeros(inputs[0].shape[0], dtype=torch.bool)
    if any(call.signature.counts_ids for call in split.hoisted):  # under `vmap` it would count all steps' ids
        steps = map(one_step, *(x.unbind() for x in (falses, *inputs)))
        return [torch.stack(each) for each in zip(*steps, strict=True)]
    merges = torch.compiler.is_compiling() and any(x.signature.name in _MERGE_STEPS for x in split.hoisted)
    if merges and not any(call.signature.mutated for call in split.hoisted):
        return _call_by_call(record, split, falses, inputs, closed_over)
    return torch.vmap(one_step, randomness="different")(falses, *inputs)


def _call_by_call(
    record: Record, split: Split, falses: Tensor, inputs: Sequence[Tensor], closed_over: Sequence[Tensor]
) -> list[Tensor]:
    """`run_hoisted` with a `vmap` for each call, so that some can have the steps merged into their batch."""
    tensors = dict(enumerate(inputs, record.states)) | dict(zip(record.closed_over, closed_over, strict=True))

    def run(call: Call, signature: Signature, given: Sequence[Tensor]) -> Any:
        axes, T = [None if k in record.closed_over else 0 for k in call.inputs], falses.shape[0]
        rows, count = record.specs[call.outputs[0]].shape[:1], len(given) if "cat" in signature.ops else 1
        if signature.name in _MERGE_STEPS and rows and 0 not in axes[count:]:
            if rows == signature.inputs[0].shape[:1]:
                pairs = zip(given[:count], signature.inputs, strict=False)
                merged = [x.expand(T, *spec.shape).flatten(0, 1) for x, spec in pairs]
                return signature.run([*merged, *given[count:]]).unflatten(0, (T, *rows))
        return torch.vmap(lambda _, *x: signature.run(x), (0, *axes), randomness="different")(falses, *given)

    for call in split.hoisted:
        run_call(call, tensors, functools.partial(run, call))
    return [tensors[number] for number in split.handed_over]


def check_hoisted(record: Record, split: Split) -> None:
    """Try the hoisted calls on dummies: they must run under `vmap`, and keep the rows apart."""
    if not split.handed_over:
        return
    generator = torch.Generator().manual_seed(0)

    def varied(number: int) -> Tensor:
        dummy = record.specs[number].dummy().contiguous()
        return dummy.uniform_(0.1, 0.9, generator=generator) if has_gradients(dummy.dtype) else dummy

    def results(inputs: list[Tensor]) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            return run_hoisted(record, split, inputs, closed_over, dummy=True)

    numbers, line = range(record.states, record.states + record.inputs), split.hoisted[-1].line
    closed_over, inputs = [varied(k) for k in record.closed_over], [varied(k)[None] for k in numbers]
    rows = inputs[0].shape[1]
    try:
        before = results(inputs)
    except Exception as error:  # vmap refuses a few ops
        reason = f"its work on the inputs cannot run for all steps at once ({error})"
        raise Unsupported(reason).at(line) from None
    for row in {0, rows - 1} if rows > 1 else ():
        others = torch.arange(rows) != row
        altered = [x.clone() for x in inputs]
        for x, number in zip(altered, numbers, strict=True):
            if number in split.has_rows:
                x[0, row] = varied(number)[row]
        for number, old, new in zip(split.handed_over, before, results(altered), strict=True):
            if number in split.has_rows and not (
                old.shape[1:2] == (rows,) and torch.allclose(old[0, others], new[0, others], equal_nan=True)
            ):
                culprit = next(call for call in split.hoisted if number in call.outputs)
                raise Unsupported(f"{culprit.signature.name} mixes the rows of the batch").at(culprit.line)
