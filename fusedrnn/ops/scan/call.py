"""`functional.scan`: checks its arguments, and runs the step on the back end that is chosen."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.calls import reached_from
from fusedrnn.compiler.capture.signatures import has_gradients
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.lower.integers import holds_integers
from fusedrnn.ops import options
from fusedrnn.ops.limits import GradScale, autocast_dtype, threshold_scale
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.onnx import scan as onnx_scan
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan import flags, in_graph, plain_loop, sizes
from fusedrnn.ops.scan.compiled import run_compiled
from fusedrnn.ops.scan.nests import flatten
from fusedrnn.ops.scan.step import Step, StepCall, widened
from fusedrnn.records.scan import JOINT, NO_CLIP, SKIP, VALUE, ScanOptions
from fusedrnn.reference import scan as reference

State = TypeVar("State")


def _in_graph(step: Callable[..., Any], state: Any, inputs: Any, **options: Any) -> tuple[Any, Any]:
    traced = in_graph.trace(step, in_graph.unseen_examples(state), in_graph.unseen_examples(inputs, 1))
    return _scan_traced(traced, state, inputs, in_graph.with_scale_read(options))


@in_graph.unseen
def _scan_traced(traced: in_graph.Traced, state: Any, inputs: Any, options: dict[str, Any]) -> Any:
    return scan(in_graph.as_step(traced), state, inputs, **options)


@in_graph.under_fullgraph(_in_graph)
def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: Any,
    *,
    length: int | None = None,
    reverse: bool = False,
    lengths: flags.Lengths = None,
    reset: Tensor | None = None,
    grad_window: flags.GradWindow = None,
    bptt_steps: int | None = DEFAULTS["bptt_steps"],
    clip_threshold: float | None = DEFAULTS["clip_threshold"],
    clip_mode: str = DEFAULTS["clip_mode"],
    grad_scale: GradScale = DEFAULTS["grad_scale"],
) -> tuple[State, Any]:
    """Compile `step` and its derivative into a fused time loop, and return the last state and all outputs.

        for t in range(T):
            state, outputs[t] = step(state, inputs[t])

    The state, the inputs and the output may each be any nest of tuples, lists and dicts, with tensors or None
    as leaves. A state is [B, ...], or 0-d if there is no batch. An input is [T, B, ...], or [T] for a number
    that all rows share. With no input, `length` gives T. Tensors that `step` closes over get their gradients.
    A step that does not compile runs as that loop, with a warning. The options are those of `Recurrent`.
    """
    given: dict[str, Any] = {}
    is_uncut = lengths is reset is grad_window is bptt_steps is None
    if is_uncut and clip_threshold is grad_scale is None and clip_mode == "joint":
        is_plain = type(inputs) is Tensor and inputs.dim() > 1 and length is None and not reverse
        if is_plain and state is not None and plain_loop.applies(step, state, inputs):
            return plain_loop.run(step, state, inputs)
    else:
        given = {"lengths": lengths, "reset": reset, "grad_window": grad_window, "bptt_steps": bptt_steps}
        given |= {"clip_threshold": clip_threshold, "clip_mode": clip_mode, "grad_scale": grad_scale}
        given = options.in_use(given)
    return run(describe(step, state, inputs, reverse, given, owner=step, length=length, is_cell=False))


def describe(
    step: Callable[..., Any],
    state: Any,
    inputs: Any,
    reverse: bool,
    given: dict[str, Any],
    owner: Any,
    length: int | None = None,
    is_cell: bool = True,
) -> StepCall:
    """Check a call. `given` is from `options.in_use`. A cell makes its own state from None."""
    states, state_form = flatten("the state", state)
    sequences, input_form = flatten("the inputs", inputs)
    T, B = sizes.of(states, state_form, sequences, input_form, length)
    lengths, reset, unbatched = given.get("lengths"), given.get("reset"), B is None
    if reset is not None:
        flags.check_reset(reset, (T,) if B is None else (T, B))
    if B is None:
        B, reset = 1, None if reset is None else reset.unsqueeze(1)
        states = [x.unsqueeze(0) for x in states]
        sequences = [x.unsqueeze(1) if x.dim() > 1 else x for x in sequences]
    if not sequences or sequences[0].dim() < 2:
        sequences.insert(0, (*states, *sequences)[0].new_zeros((), dtype=torch.bool).expand(T, B))
    first = sequences[0]
    if not (states or is_cell):
        states = [first.new_zeros(B, dtype=torch.bool)]
    lengths = None if lengths is None else flags.checked_lengths(lengths, first)
    step_flags = flags.step_flags(first, lengths, reset, [bool(reverse)])
    if lengths is not None and step_flags is not None and T and B:
        sequences = [_without_padding(x, step_flags[0] & SKIP != 0, lengths) for x in sequences]

    start, stop = flags.window_bounds(given.get("grad_window"), T)
    if type(T) is int:  # a user may give NumPy's integers, and an export's sizes must stay symbolic
        start, stop = int(start), int(stop)
    check_clip_mode(mode := given.get("clip_mode", "joint"))
    clip_mode = NO_CLIP if "clip_threshold" not in given else VALUE if mode == "value" else JOINT
    threshold, bptt_steps = float(given.get("clip_threshold", math.inf)), int(given.get("bptt_steps", 0))
    autocast = autocast_dtype(first.device) is not None
    return StepCall(
        step=Step(step, state_form, input_form, autocast, unbatched),
        states=[*map(widened, states)] if autocast else states,
        inputs=sequences,
        flags=None if step_flags is None else step_flags[0],
        options=ScanOptions(
            start, stop, bool(reverse), bptt_steps, clip_mode=clip_mode, clip_threshold=threshold
        ),
        grad_scale=given.get("grad_scale"),
        owner=owner,
    )


def check_clip_mode(mode: str) -> None:
    if mode == "split":
        raise ValueError("clip_mode must be 'joint' or 'value' for a cell of your own, got 'split'")


def _without_padding(input: Tensor, padding: Tensor, lengths: Tensor) -> Tensor:
    """Padding may hold anything, and even zeros can give a cell NaN. So it is replaced by a real input."""
    if input.dim() == 1:
        return reference.where(padding.all(1), input[0].detach().nan_to_num(0, 0, 0), input)
    filler = input[0].detach().index_select(0, lengths.argmax().view(1)).nan_to_num(0, 0, 0)
    return reference.where(padding, filler, input)


def run(call: StepCall, counts: Tensor | None = None) -> tuple[Any, Any]:
    """The last state and the outputs, in the step's own forms. `counts` [3] gains the clip's counts."""
    if call.inputs[0].shape[0] == 0:
        results = _without_steps(call)
    elif onnx_export.is_running():
        onnx_export.refuse_torchscript("a cell's loop over time")
        if not call.states:  # only a Python loop can let the first step make the state
            raise onnx_export.ExportError(f"the step cannot be a Scan node, since {call.recorded}")
        results = onnx_scan.scan(call.step, call.states, call.inputs, call.flags, call.options.reverse)
    else:
        results = _run_on_backend(scan_choice.refuse_counted_padding(call), counts)
    return call.step.nests_of(results)


def _without_steps(call: StepCall) -> list[Tensor]:
    """The results for T = 0. The step must not run, so only its record can give the shapes of its outputs."""
    try:
        traced, closed_over = scan_choice.record_of(call)
    except Unsupported as failure:
        raise ValueError(
            f"with no steps, the outputs' shapes need a step that can be traced, but {failure}"
        ) from None
    numbers = traced.results[traced.states : traced.states + call.step.outputs.size]
    specs = (traced.specs[k] for k in numbers)
    outputs = [call.inputs[0].new_empty(0, *spec.shape, dtype=spec.dtype) for spec in specs]
    tie = reference.tie([*call.states, *call.inputs, *closed_over])
    return [*call.states, *(x + tie if has_gradients(x.dtype) else x for x in outputs)]


def _run_on_backend(call: StepCall, counts: Tensor | None) -> list[Tensor]:
    choice, compiled, warns = scan_choice.choose(call)
    scan_choice.note_outcome(call.owner, failed=warns)
    if call.options.clip_mode != NO_CLIP:
        device, threshold = call.inputs[0].device, call.options.clip_threshold
        threshold *= threshold_scale("clip_threshold", call.grad_scale, device, torch.is_grad_enabled())
        call = call._replace(options=call.options._replace(clip_threshold=threshold))
    results = None
    if compiled is not None:
        results = run_compiled(call, choice.name, compiled, counts)
    if results is None:
        counts = None if torch_compat.under_transform() else counts  # a transform may not write to them
        results = _run_as_loop(call, counts)
        if warns:  # only now, since a step that has a mistake needs its exception and no warning
            scan_choice.warn_of_loop(call.owner, choice.reason)
    return results


def _run_as_loop(call: StepCall, counts: Tensor | None) -> list[Tensor]:
    """The loop runs the step on padding too. So what the step assigns is kept, as a compiled step's is."""
    arguments, rowless = (call.states, call.inputs, call.flags, call.options, counts), set[int]()
    if call.flags is not None and torch_compat.runs_eagerly():
        rowless = _rowless_outputs(call)
        if call.recorded is None:
            with contextlib.suppress(Unsupported):
                scan_choice.record_of(call)
        assignments = call.step.assignments
        if assignments.have_rows(call.inputs[0].shape[1], len(call.states), rowless):
            results = reference.scan(
                lambda *x: call.step(*x) + assignments.added_outputs(), *arguments, rowless=rowless
            )
            return call.after_assignments(results)
    return reference.scan(call.step, *arguments, lambda: call.step.state.size, rowless=rowless)


def _rowless_outputs(call: StepCall) -> set[int]:
    """A first axis may be as long as B by chance. Such an output keeps its shape when B changes.

    B must change both ways, since a step that has its B in a variable may write `h[:B]` or `h.view(B, -1)`.
    """
    rows = call.inputs[0].shape[1]
    if rows < 2 or isinstance(call.recorded, Unsupported) or torch.compiler.is_compiling():
        return set()
    if call.flags is None or (call.flags.is_cpu and not (call.flags & SKIP).any()):  # no row is masked
        return set()
    # PyTorch may warn of sizes that the user never gave. `catch_warnings` is not safe among threads.
    (filters := cast(list[Any], warnings.filters)).insert(0, quiet := ("ignore", None, UserWarning, None, 0))
    try:
        found = _outputs_as_long_as(rows, call.with_rows(rows + 1))
        return {k for k, _ in found and found & _outputs_as_long_as(rows, call.with_rows(rows - 1))}
    except Unsupported:
        return set()
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(quiet)


def _outputs_as_long_as(rows: int, call: StepCall) -> set[tuple[int, tuple[int, ...]]]:
    """The place and shape of each, but for constants and what indices pick, which may well have rows."""
    traced, closed_over = scan_choice.record_of(call)
    as_long = {k for k, spec in enumerate(traced.specs) if spec.shape[:1] == (rows,)}
    batched = (k for k in range(traced.states + traced.inputs) if traced.specs[k].shape)
    indices = {k for k, x in zip(traced.closed_over, closed_over, strict=True) if holds_integers(x)}
    found = (as_long & reached_from(batched, traced.calls)) - reached_from(as_long & indices, traced.calls)
    return {(k, traced.specs[x].shape) for k, x in enumerate(traced.results[traced.states :]) if x in found}
