"""Runs a step's Python on placeholders, and makes its record.

This happens at every call of a scan, and the record is the key to the compiled code. So whatever the step
reads from Python, be it a flag, a number or a hook, acts at once, and no kernel can go stale.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.calls import Line, Record
from fusedrnn.compiler.custom_functions import check_all_noted
from fusedrnn.compiler.errors import TracingError, Unsupported
from fusedrnn.compiler.python_state import Snapshot
from fusedrnn.compiler.recorder import Placeholder, Recorder
from fusedrnn.compiler.signatures import Spec


def record(
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    autocast: bool,
    users_step: Any,
) -> tuple[Record, list[Tensor]]:
    """The record of `step(states, inputs[t])`, and the tensors that it closes over.

    `users_step` is the function or the module behind `step`. If this raises `Unsupported`, all that it has
    changed in Python is undone.
    """
    exporting = torch.compiler.is_exporting()
    if exporting and not torch.is_grad_enabled():
        # The program may later be run with gradients. Unlike `enable_grad`, this leaves no node in it.
        with torch.inference_mode(False):
            return record(step, states, inputs, autocast, users_step)
    recorder, snapshot = Recorder(inputs[0].device, autocast), Snapshot(users_step)
    try:
        if snapshot.has_iterator:
            raise Unsupported("it uses an iterator, whose items may differ from step to step")
        results = _run(recorder, step, states, inputs)
        snapshot.check(recorder.read)
        survivors = [*map(weakref.ref, recorder.placeholders)]
        closed_over = [recorder.read[key] for key in recorder.closed_over]
        recorder.placeholders, recorder.replaced, recorder.read = [], {}, {}
        if [survivor for survivor in survivors if survivor() is not None]:
            raise Unsupported("it keeps one of its tensors, which is a side effect")
    except Exception as error:
        snapshot.restore()
        failure = error if isinstance(error, Unsupported) else TracingError(f"tracing it raised {error!r}")
        raise (recorder.failure or failure).at(_last_line(recorder)) from None

    numbers = tuple(recorder.closed_over.values())
    given = [*enumerate((*states, *inputs)), *zip(numbers, closed_over, strict=True)]
    # An exported program may later get inputs that require a gradient.
    wanting = [k for k, x in given if x.requires_grad or (exporting and x.is_floating_point())]
    requires_grad = tuple(wanting) if recorder.differentiable else ()
    specs, calls = tuple(recorder.specs), tuple(recorder.calls)
    return Record(specs, len(states), len(inputs), numbers, requires_grad, calls, results), closed_over


def _run(
    recorder: Recorder, step: Any, states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[int, ...]:
    def placeholder(tensor: Tensor, shape: Sequence[int]) -> Placeholder:
        return recorder.placeholder(_contiguous(tuple(map(int, shape)), recorder.dtype_of(tensor)))

    arguments = [placeholder(x, x.shape) for x in states], [placeholder(x, x.shape[1:]) for x in inputs]
    # Activation checkpointing must not see the placeholders that a custom Function saves.
    hooks: Any = contextlib.nullcontext()
    if torch_compat.saved_tensor_hooks(True):
        hooks = torch.autograd.graph.saved_tensors_hooks(_detached, lambda tensor: tensor)
    with hooks:
        with recorder:
            results = step(*arguments)
        if recorder.inside_functions:
            recorder.note_functions()
    if recorder.failure is not None:
        raise recorder.failure
    check_all_noted(recorder)
    return tuple(map(recorder.number_of, results))


@functools.lru_cache(maxsize=1024)
def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


def _last_line(recorder: Recorder) -> Line:
    return recorder.calls[-1].line if recorder.calls else None


def _detached(tensor: Tensor) -> Tensor:
    with torch_compat.without_torch_function():
        return tensor.detach()
