"""`functional.scan`: checks its arguments, and runs the step on the back end that is chosen."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.hoist import run_hoisted
from fusedrnn.compiler.record import Record
from fusedrnn.compiler.replay import replay
from fusedrnn.compiler.step import CompiledStep
from fusedrnn.dispatch import backend
from fusedrnn.ops import flags, options, scan_choice, scan_trials
from fusedrnn.ops.limits import GradScale, autocast_dtype, threshold_scale
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.scan import run_graph
from fusedrnn.ops.scan_passes import GraphCall, parse
from fusedrnn.ops.scan_step import Step, StepCall, flatten, widened
from fusedrnn.reference import scan as reference
from fusedrnn.scan import JOINT, NO_CLIP, SKIP, VALUE, ScanOptions

State = TypeVar("State", bound=Tensor | Sequence[Tensor])
Function = TypeVar("Function", bound=Callable[..., Any])


def outside_dynamo(function: Function) -> Function:
    """`torch.compile` breaks its graph at the function. Until Dynamo is imported, that costs nothing."""
    disabled = torch_compat.disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        may_be_compiling = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (disabled if may_be_compiling else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


@outside_dynamo
def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: Tensor | Sequence[Tensor],
    *,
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

    The state, the inputs and the outputs are each a tensor or a tuple of tensors, with inputs of [T, B, ...]
    and states of [B, ...]. Tensors that `step` closes over get their gradients. A step that does not compile
    runs as that loop, with a warning. The options are those of `Recurrent`.
    """
    limits = {
        "bptt_steps": bptt_steps,
        "clip_threshold": clip_threshold,
        "clip_mode": clip_mode,
        "grad_scale": grad_scale,
    }
    given = options.in_use(limits | {"lengths": lengths, "reset": reset, "grad_window": grad_window})
    return run(describe(step, state, inputs, reverse, given, owner=step))


def describe(
    step: Callable[..., Any], state: Any, inputs: Any, reverse: bool, given: dict[str, Any], owner: Any
) -> StepCall:
    """Check a call. `given` is from `options.in_use`."""
    (states, state_form), (sequences, input_form) = flatten("the state", state), flatten("the inputs", inputs)
    T, B = _check_shapes(states, sequences)
    first, lengths, reset = sequences[0], given.get("lengths"), given.get("reset")
    leading = first.new_empty(0).expand(T, B, 0) if first.dim() != 3 else first
    lengths = None if lengths is None else flags.checked_lengths(lengths, leading)
    if reset is not None:
        flags.check_reset(reset, (T, B))
    step_flags = flags.step_flags(leading, lengths, reset, [bool(reverse)])
    if lengths is not None and step_flags is not None and B:
        sequences = [_without_padding(x, step_flags[0] & SKIP != 0, lengths) for x in sequences]

    start, stop = flags.window_bounds(given.get("grad_window"), T)
    if type(T) is int:  # a user may give NumPy's integers, and an export's sizes must stay symbolic
        start, stop = int(start), int(stop)
    check_clip_mode(mode := given.get("clip_mode", "joint"))
    clip_mode = NO_CLIP if "clip_threshold" not in given else VALUE if mode == "value" else JOINT
    threshold, bptt_steps = float(given.get("clip_threshold", math.inf)), int(given.get("bptt_steps", 0))
    autocast = autocast_dtype(first.device) is not None
    return StepCall(
        step=Step(step, state_form, input_form, autocast),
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


def _check_shapes(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[int, int]:
    """T and B."""
    if not inputs or not states:
        raise ValueError(f"scan needs at least one {'state' if inputs else 'input'} tensor, got none")
    first = inputs[0]
    for tensor in inputs:
        if tensor.dim() < 2 or tensor.shape[:2] != first.shape[:2]:
            shapes = " and ".join(str(list(x.shape)) for x in inputs)
            raise ValueError(f"the inputs must be [T, B, ...], with the same T and B, got {shapes}")
    T, B = first.shape[:2]
    if T == 0:
        raise ValueError(f"scan needs at least one step, got an input of {list(first.shape)}")
    for tensor in states:
        if tensor.shape[:1] != (B,):
            raise ValueError(
                f"a state must be [{B}, ...] for an input of {list(first.shape)}, got {list(tensor.shape)}"
            )
    for tensor in (*states, *inputs):
        if tensor.device != first.device:
            raise RuntimeError(
                f"the state and the inputs must be on one device, got {first.device} and {tensor.device}"
            )
    return T, B


def _without_padding(input: Tensor, padding: Tensor, lengths: Tensor) -> Tensor:
    """Padding may hold anything, and even zeros can give a cell NaN. So it is replaced by a real input."""
    filler = input[0].detach().index_select(0, lengths.argmax().view(1)).nan_to_num(0, 0, 0)
    return torch.where(padding.view(*padding.shape, *[1] * (input.dim() - 2)), filler, input)


def run(call: StepCall, counts: Tensor | None = None) -> tuple[Any, Any]:
    """The last state and the outputs, in the step's own forms. `counts` [3] gains the clip's counts."""
    choice, compiled, warns = scan_choice.choose(call)
    scan_options = call.options
    if scan_options.clip_mode != NO_CLIP:
        scale = threshold_scale(
            "clip_threshold", call.grad_scale, call.inputs[0].device, torch.is_grad_enabled()
        )
        scan_options = scan_options._replace(clip_threshold=scale * scan_options.clip_threshold)
    results = None
    if compiled is not None:
        results = _run_compiled(call._replace(options=scan_options), choice.name, compiled, counts)
    if results is None:
        counts = None if torch_compat.under_transform() else counts  # a transform may not write to them
        results = reference.scan(call.step, call.states, call.inputs, call.flags, scan_options, counts)
        if warns:  # only now, since a step that has a mistake needs its exception and no warning
            scan_choice.warn_of_loop(call.owner, choice.reason)
    count = len(call.states)
    return call.step.state.holding(results[:count]), call.step.outputs.holding(results[count:])


def _run_compiled(
    call: StepCall, backend_name: str, compiled: scan_choice.Compiled, counts: Tensor | None
) -> list[Tensor] | None:
    """None if the kernels fail their check. That needs the arguments' dtypes, which only this works out."""
    record, step, closed_over = compiled
    (T, B), device = call.inputs[0].shape[:2], call.inputs[0].device
    tensors = dict(enumerate([*call.states, *call.inputs])) | dict(
        zip(record.closed_over, closed_over, strict=True)
    )
    if step.split.handed_over:
        inputs = [*map(widened, call.inputs)] if call.step.autocast else call.inputs
        tensors.update(
            zip(step.split.handed_over, run_hoisted(record, step.split, inputs, closed_over), strict=True)
        )

    arguments = []
    for number, form in step.bindings:
        tensor = tensors[number] if tensors[number].device == device else tensors[number].to(device)
        if form == "repeated for each row":
            tensor = tensor.unsqueeze(1).expand(T, B, *tensor.shape[1:])
        arguments.append(tensor.T if form == "transposed" else tensor)
    # Only tensor cores gain from 16 bits, so the CPU multiplies in float32.
    dtype = (
        (autocast_dtype(device) or _product_dtype(step, arguments))
        if backend_name == "triton"
        else torch.float32
    )
    recompute = functools.partial(_as_loop, record, step, call.owner, backend.requested())
    graph_call = GraphCall(step.graph, arguments, call.flags, T, B, call.options, dtype)
    if backend_name == "triton" and not scan_trials.passes(graph_call):
        return None

    results = []
    for index, result in enumerate(run_graph(graph_call, backend_name, counts, recompute)):
        shape, _, dtype = record.specs[record.results[index]]
        shape = (B, *shape[1:]) if index < record.states else (T, B, *shape[1:])
        result = result if result.shape == shape else result.view(shape)
        results.append(result if result.dtype == dtype else result.to(dtype))
    return results


def _product_dtype(step: CompiledStep, arguments: list[Tensor]) -> torch.dtype:
    inputs = zip(parse(step.graph).inputs, arguments, strict=True)
    dtypes = {tensor.dtype for input, tensor in inputs if input.kind.endswith("matrix")}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _as_loop(
    record: Record, step: CompiledStep, owner: Any, requested: str, call: GraphCall, counts: Tensor | None
) -> list[Tensor]:
    """A `Recompute`. It replays the record, because the user's step may have changed since."""
    reason = "the kernels have no second derivative, and no batched gradient"
    if requested != "auto":
        raise backend.BackendError(f"the {requested!r} back end cannot run this backward pass: {reason}")
    scan_choice.warn_of_loop(owner, reason)

    timed = [*range(record.states, record.states + record.inputs), *step.split.handed_over]
    tensors = {}
    for number in (*timed, *record.closed_over):  # one that the graph does not read may hold anything
        shape, _, dtype = record.specs[number]
        tensors[number] = call.inputs[0].new_ones(
            (call.steps, *shape) if number in timed else shape, dtype=dtype
        )
    kinds = [input.kind for input in parse(call.graph).inputs]
    bound = zip(kinds, step.bindings, call.inputs, strict=True)
    for _, (number, form), tensor in sorted(bound, key=lambda each: each[0] != "constant matrix"):
        tensor = (
            tensor.T if form == "transposed" else tensor[:, 0] if form == "repeated for each row" else tensor
        )
        tensors[number] = tensor.to(record.specs[number].dtype).contiguous()

    def replayed(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        values = (
            tensors | dict(enumerate(states)) | {k: x.clone() for k, x in zip(timed, inputs, strict=True)}
        )
        replay(step.split.core, values)
        return [values[number] for number in record.results]

    states, inputs = [tensors[k] for k in range(record.states)], [tensors[k] for k in timed]
    return reference.scan(replayed, states, inputs, call.flags, call.options, counts)
