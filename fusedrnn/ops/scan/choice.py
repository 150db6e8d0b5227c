"""Compiles a call's step if it can, and describes the call to `dispatch.backend.choose`."""

import contextlib
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.batch_size import does_the_same
from fusedrnn.compiler.capture.assignments import Assignments
from fusedrnn.compiler.capture.calls import Call, Record
from fusedrnn.compiler.capture.history import History
from fusedrnn.compiler.capture.record import record
from fusedrnn.compiler.capture.signatures import has_gradients
from fusedrnn.compiler.capture.symbolic import has_symbols
from fusedrnn.compiler.errors import TracingError, Unsupported
from fusedrnn.compiler.lower.integers import holds_integers, showing_integer_states
from fusedrnn.compiler.step import CompiledStep, compile_step
from fusedrnn.dispatch import backend, gpu
from fusedrnn.ops.plain_tensors import PLAIN_TYPES
from fusedrnn.ops.scan import loop_trials
from fusedrnn.ops.scan.buffers import constants
from fusedrnn.ops.scan.step import StepCall
from fusedrnn.records.scan import NO_CLIP, SKIP

_NO_NATIVE = "PyTorch has no op for a custom cell"

# On a CPU `auto` compiles only a call of at least this many steps. Recording the step, to see whether it has
# changed, costs as much as several steps of the loop, and a step with no backward pass is the cheaper.
FEWEST_STEPS = {"training": 4, "inference": 12}
# A step that has failed to compile at several calls in a row is then recorded only once in many calls.
_FAILURES_IN_A_ROW, _CALLS_PER_RETRY = 3, 64
# Lowering follows every element of a step. With more than this many in a state, it is given only a few rows.
_MOST_LOWERED_ELEMENTS, _ROWS_TO_LOWER = 1 << 20, 2

_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
_failures: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()  # modes, and calls


class Compiled(NamedTuple):
    record: Record
    step: CompiledStep
    closed_over: list[Tensor]


class ScanChoice(NamedTuple):
    choice: backend.Choice
    compiled: Compiled | None = None  # unless the step runs as a loop
    warns: bool = False  # `auto` has fallen back to the loop, for a reason that the user can act on


def choose(call: StepCall) -> ScanChoice:
    tensors = *call.states, *(x for x in call.inputs if x.dim() > 1)  # a 0-d tensor does not set a dtype
    device, floats = tensors[0].device, [x.dtype.to_real() for x in tensors if has_gradients(x.dtype)]
    dtype = torch.float64 if torch.float64 in floats else next(iter(floats), torch.float32)
    transformed = torch_compat.under_transform()
    choice = backend.choose(device, dtype, native_obstacle=_NO_NATIVE, transformed=transformed)
    if choice.name == "reference":
        return ScanChoice(choice, warns=dtype == torch.float64 and backend.requested() == "auto")
    if not call.inputs[0].shape[1]:
        return ScanChoice(backend.Choice("reference", "the batch is empty"))
    if loop_is_faster(call.inputs[0]):
        return ScanChoice(backend.Choice("reference", f"a loop is faster below {_fewest_steps()} steps"))
    try:
        compiled = _compile(call)
    except Unsupported as failure:
        if isinstance(failure, TracingError) and backend.requested() != "auto":
            # If the step has a mistake, the user needs its own exception and not ours.
            call.step([x.clone() for x in call.states], [x[0] for x in call.inputs])
        obstacle = f"the step does not compile: {failure}"
        return ScanChoice(backend.choose(device, dtype, kernel_obstacle=obstacle), warns=True)
    if reason := loop_trials.obstacle(compiled.step.graph, device):
        return ScanChoice(backend.Choice("reference", reason))
    return ScanChoice(backend.Choice(choice.name, "the step compiled"), compiled)


def record_of(call: StepCall, history: History | None = None) -> tuple[Record, list[Tensor]]:
    call.step.assignments = Assignments(clips=call.options.clip_mode != NO_CLIP)
    return record(call.step, call.states, call.inputs, call.step.autocast, history, call.step.assignments)


def refuse_counted_padding(call: StepCall) -> StepCall:
    """Raise if `scale_grad_by_freq` would count the ids in the padding. It may record the call."""
    flags = call.flags
    if flags is None or not torch.is_grad_enabled() or not any(map(holds_integers, call.inputs)):
        return call
    if call.recorded is None and not (torch_compat.under_transform() or torch.jit.is_tracing()):
        with contextlib.suppress(Unsupported):
            call = call._replace(recorded=record_of(call))
    if isinstance(call.recorded, tuple):
        counts = any(isinstance(each, Call) and each.signature.counts_ids for each in call.recorded[0].calls)
    else:
        modules = call.owner.modules() if isinstance(call.owner, nn.Module) else ()
        counts = any(getattr(module, "scale_grad_by_freq", False) for module in modules)
    if counts and (torch.compiler.is_compiling() or (flags & SKIP != 0).any()):
        raise ValueError("scale_grad_by_freq would count the padding: look the ids up before the scan")
    return call


def loop_is_faster(input: Tensor) -> bool:
    if torch.compiler.is_compiling() or input.shape[0] >= _fewest_steps():
        return False
    return backend.requested() == "auto" and input.device.type != gpu.DEVICE_TYPE


def _fewest_steps() -> int:
    """Reentrant checkpointing's first pass has no gradients, but must draw the same masks as its second."""
    trains = torch.is_grad_enabled() or torch_compat.inside_custom_function()
    return FEWEST_STEPS["training" if trains else "inference"]


def skips_recording(owner: Any, steps: int) -> bool:
    """Whether `auto` runs an ordinary call on a CPU as a loop, with nothing to record or to warn of."""
    if steps < _fewest_steps():
        return True
    failures = _failures_of(owner)
    return failures >= _FAILURES_IN_A_ROW and failures % _CALLS_PER_RETRY > 0


def note_skipped(owner: Any, steps: int) -> None:
    if steps >= _fewest_steps():
        note_outcome(owner, failed=True)


def note_outcome(owner: Any, failed: bool) -> None:
    """Count the calls in a row at which this cell or step has not compiled."""
    if failed or _failures:
        with contextlib.suppress(TypeError):  # a callable that has no hash, or no weak reference
            if failed:
                _failures[owner] = _modes(owner), _failures_of(owner) + 1
            else:
                _failures.pop(owner, None)


def _failures_of(owner: Any) -> int:
    """Zero under activation checkpointing, whose two passes must make the same choice."""
    if not _failures or torch_compat.saved_tensor_hooks(True) or torch_compat.inside_custom_function():
        return 0
    try:
        modes, failures = _failures.get(owner, (None, 0))
    except TypeError:
        return 0
    return failures if failures and modes == _modes(owner) else 0


def _modes(owner: Any) -> tuple[bool, Any]:
    """Many a step has a side effect only in training."""
    return torch.is_grad_enabled(), getattr(owner, "training", None)


def treats_rows_alike(calls: Iterable[StepCall]) -> bool:
    """Whether a batch may be divided, given the step's calls on the whole and then on each size of part.

    The step must keep rows apart, close over nothing that has rows, and do the same work in all the calls.
    It must assign no attribute either, since that would keep only the last part's rows.
    """
    try:
        whole, *parts = map(_compile, calls := list(calls))
    except Unsupported:
        return False
    return not calls[0].step.assignments.targets and all(does_the_same(whole, part) for part in parts)


def _compile(call: StepCall) -> Compiled:
    if torch.jit.is_tracing():
        raise Unsupported("torch.jit.trace is running, and will keep this number of steps; use torch.export")
    flags = [] if call.flags is None else [call.flags]
    _check_plain([*call.states, *call.inputs, *flags], call.inputs[0].device)
    if isinstance(call.recorded, Unsupported):
        raise call.recorded
    if not torch.compiler.is_compiling() and any(x.numel() > _MOST_LOWERED_ELEMENTS for x in call.states):
        # The whole batch then reuses the result, unless the step depends on B or closes over rows.
        call = call._replace(recorded=None)  # a constant that the step stores must come from the real B
        with contextlib.suppress(Unsupported):
            if call.inputs[0].shape[1] > _ROWS_TO_LOWER:
                _compile_record(*record_of(call.with_rows(_ROWS_TO_LOWER)), call.inputs[0].device)
    traced, closed_over = call.recorded or record_of(call)
    return _compile_record(traced, closed_over, call.inputs[0].device)


def _compile_record(traced: Record, closed_over: list[Tensor], device: torch.device) -> Compiled:
    _check_plain(closed_over, device)
    if traced.numbers:
        closed_over = [*closed_over, _as_tensor(traced.numbers, device)]
        traced = traced.closing_over_numbers()
    traced = showing_integer_states(traced)
    return Compiled(traced, compile_step(traced), closed_over)


def _as_tensor(numbers: tuple[float, ...], device: torch.device) -> Tensor:
    if not torch.compiler.is_compiling():
        return constants(numbers, device)
    if has_symbols(numbers):  # a product keeps a symbol, where `torch.tensor` would fix its value
        return torch.stack([torch.ones((), dtype=torch.float32, device=device) * x for x in numbers])
    return torch.tensor(numbers, dtype=torch.float32, device=device)


def _check_plain(tensors: list[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES and not torch.compiler.is_compiling():
            raise Unsupported(f"it uses a {type(tensor).__name__}, and the kernels take only plain tensors")
        if tensor.device != device and tensor.dim():
            raise Unsupported(f"it uses tensors on both {device} and {tensor.device}")


def warn_of_loop(owner: Any, reason: str) -> None:
    """Warn once for each reason and each cell or step."""
    said: set[str] = set()
    with contextlib.suppress(TypeError):  # a callable that has no hash, or no weak reference
        said = _warned.setdefault(getattr(owner, "__self__", owner), said)
    if reason not in said:
        said.add(reason)
        warnings.warn(
            f"fusedrnn is running this scan as a Python loop: {reason}", RuntimeWarning, stacklevel=2
        )
