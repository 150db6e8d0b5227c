"""Runs a step's Python on placeholders, and makes its record.

This happens at every call of a scan, and the record is the key to the compiled code. So whatever the step
reads from Python, be it a flag, a number or a hook, acts at once, and no kernel can go stale.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.assignments import Assignments
from fusedrnn.compiler.capture.calls import Record
from fusedrnn.compiler.capture.custom_functions import check_all_noted, function_calls
from fusedrnn.compiler.capture.history import History
from fusedrnn.compiler.capture.listener import Listener
from fusedrnn.compiler.capture.recorder import Placeholder, Recorder
from fusedrnn.compiler.capture.signatures import Spec, has_gradients
from fusedrnn.compiler.errors import Line, TracingError, Unsupported


def record(
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    autocast: bool,
    history: History | None = None,
    assignments: Assignments | None = None,
) -> tuple[Record, list[Tensor]]:
    """The record of `step(states, inputs[t])`, and the tensors that it closes over.

    This has no side effect, even if it raises `Unsupported`. It fills `history`, if one is given.
    Without `assignments` to fill, assigning a tensor to an attribute counts as a side effect.
    """
    exporting = torch.compiler.is_exporting()
    if exporting and not torch.is_grad_enabled():
        # The program may later be run with gradients. Unlike `enable_grad`, this leaves no node in it.
        with torch.inference_mode(False):
            return record(step, states, inputs, autocast, history, assignments)
    recorder = Recorder(inputs[0].device, autocast, history, function_calls)
    modules = torch_compat.exported_modules() if exporting else {}
    depth = len(modules)
    try:
        results = _run(recorder, step, states, inputs, assignments)
    except Exception as error:
        while len(modules) > depth:
            modules.popitem()
        if torch.is_grad_enabled() != recorder.differentiable:  # the step was stopped before it switched back
            torch.set_grad_enabled(recorder.differentiable)
        failure = error if isinstance(error, Unsupported) else TracingError(f"tracing it raised {error!r}")
        raise (recorder.failure or failure).at(_last_line(recorder)) from None

    read = tuple(recorder.closed_over.values())
    closed_over = [recorder.read[key] for key in recorder.closed_over]
    given = [*enumerate((*states, *inputs)), *zip(read, closed_over, strict=True)]
    # An exported program may later get inputs that require a gradient.
    wanting = [k for k, x in given if x.requires_grad or (exporting and has_gradients(x.dtype))]
    requires_grad = tuple(wanting) if recorder.differentiable else ()
    specs, calls, numbers = tuple(recorder.specs), tuple(recorder.calls), tuple(recorder.numbers)
    if history is None:
        recorder.release_placeholders()
    else:
        history.release, recorder.history = recorder.release_placeholders, None
    return Record(specs, len(states), len(inputs), read, requires_grad, calls, results, numbers), closed_over


def run_with_history(
    step: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    history: History,
) -> None:
    """Run the step for real, and fill `history`. If it has a set for `varying`, that is filled too."""
    history.states, history.inputs = tuple(states), inputs
    if history.varying is not None:
        history.varying.update(map(id, (*states, *inputs)))
    with Listener(history):
        history.results = step(states, inputs)


def _run(
    recorder: Recorder,
    step: Any,
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    assignments: Assignments | None,
) -> tuple[int, ...]:
    def placeholder(tensor: Tensor, shape: Sequence[int]) -> Placeholder:
        spec_of = _contiguous.__wrapped__ if recorder.is_symbolic else _contiguous  # a symbol has no hash
        return recorder.placeholder(spec_of(recorder.sizes(shape), recorder.dtype_of(tensor)))

    arguments = [placeholder(x, x.shape) for x in states], [placeholder(x, x.shape[1:]) for x in inputs]
    given_states = tuple(arguments[0])  # the step may change the list
    recorder.state_count = len(states)  # a step with no state is only compared, and never compiled
    # Activation checkpointing must not see the placeholders that a custom Function saves.
    hooks: Any = contextlib.nullcontext()
    if torch_compat.saved_tensor_hooks(True):
        hooks = torch.autograd.graph.saved_tensors_hooks(_detached, lambda tensor: tensor)
    with hooks:
        results = recorder.run_python(step, *arguments, to=assignments)
        if recorder.inside_functions:
            recorder.note_functions()
    if recorder.failure is not None:
        raise recorder.failure
    if assignments is not None and assignments.targets:
        assignments.check(recorder.read.keys() | map(id, results))
        results = assignments.added_to(results, len(states), recorder.varies)
    if states:
        check_all_noted(recorder)
    if (history := recorder.history) is not None:
        history.states, history.inputs, history.results = given_states, arguments[1], results
        history.varying = {*map(id, recorder.placeholders), *recorder.outdated}
    return tuple(map(recorder.number_of, results))


@functools.lru_cache(maxsize=1024)
def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


def _last_line(recorder: Recorder) -> Line:
    return recorder.calls[-1].line if recorder.calls else None


def _detached(tensor: Tensor) -> Tensor:
    with torch_compat.without_torch_function():
        return tensor.detach()
