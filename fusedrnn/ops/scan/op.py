"""The registered ops of every recurrence, and the `autograd.Function` over them.

Behind them is one of two kernels: the generated loops, or on a GPU the hand-written LSTM.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.dispatch.backend import launchers
from fusedrnn.ops.library import register, storing_program, without_autograd
from fusedrnn.ops.limits import as_argument, from_argument
from fusedrnn.ops.plain_tensors import is_plain, made_readable
from fusedrnn.ops.scan import as_loop, generated, graphs, loop_trials, lstm_trials, pieces
from fusedrnn.records.calls import ScanCall
from fusedrnn.records.scan import ScanOptions


class Kernel(Protocol):
    """A kernel owns what it saves. `ScanCall` describes its results."""

    def forward(self, call: ScanCall, keep: bool) -> list[Tensor]: ...

    def empty_results(self, call: ScanCall, keep: bool) -> list[Tensor]: ...

    def backward(
        self,
        call: ScanCall,
        grads: Sequence[Tensor | None],
        saved: Sequence[Tensor],
        wanted: Sequence[bool],
        last: bool,
    ) -> list[Tensor]:
        """The clip's counts, and then the gradients that are wanted, in a form of the kernel's own."""

    def empty_gradients(self, call: ScanCall, wanted: Sequence[bool]) -> list[Tensor]: ...

    def by_input(self, call: ScanCall, found: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
        """Those gradients, as one for each wanted input. Unlike an op's results, they may be views."""


def _is_by_hand(call: ScanCall) -> bool:
    layer = call.layer
    return call.backend == "triton" and layer is not None and layer.mode == "LSTM" and not layer.probes


def _kernel(call: ScanCall) -> Kernel:
    return launchers("triton", "lstm.passes") if _is_by_hand(call) else generated


def passes_check(call: ScanCall, backward: bool) -> bool:
    """Whether `auto` may trust a call's Triton kernels. Of its states and input, only the dtypes count."""
    return (lstm_trials if _is_by_hand(call) else loop_trials).passes(call, backward)


def run(call: ScanCall, counts: Tensor | None) -> Sequence[Tensor]:
    """The last states, and then the outputs. Backward adds the clip's counts to `counts`."""
    if call.backend == "reference":
        return as_loop.run(call, counts)
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        # What forward saves may change between releases, so a stored program computes it again.
        return run_as_op(call, counts, keep and not storing_program())
    return ScanFunction.apply(call, counts, *call.inputs) if keep else _forward_eagerly(call, keep)


def run_as_op(call: ScanCall, counts: Tensor | None, keep: bool) -> Sequence[Tensor]:
    return scan_op(list(call.inputs), call.flags, counts, *_settings(call, keep))[: _result_count(call.step)]


def _result_count(step: str) -> int:
    return sum(graphs.result_counts(step))


torch_compat.constant_under_dynamo(_result_count)


class ScanFunction(torch.autograd.Function):
    """Takes a `ScanCall`, the clip's counts or None, and then the call's inputs."""

    @staticmethod
    def forward(ctx: Any, call: ScanCall, counts: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = _forward_eagerly(call, keep=True)
        count = _result_count(call.step)
        _remember(ctx, call, counts, results[count:])
        ctx.hides_saved = True  # the op returns what it saves, so backward must not write over that
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *_differentiate(ctx, grads, ctx.needs_input_grad[2:])


def _remember(ctx: Any, call: ScanCall, counts: Tensor | None, saved: Sequence[Tensor] | None) -> None:
    # The counts stay out of the saved tensors, since another call may add to them before this one's turn.
    ctx.step, _, _, *ctx.settings = call
    ctx.counts, ctx.kept = counts, saved is not None
    ctx.input_count, ctx.hides_saved = len(call.inputs), False
    ctx.save_for_backward(call.flags, *call.inputs, *(saved or ()))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: Sequence[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
    flags, *tensors = ctx.saved_tensors
    call = ScanCall(ctx.step, tensors[: ctx.input_count], flags, *ctx.settings)
    saved = tensors[ctx.input_count :]
    reached = graphs.reach_of(call, grads).inputs
    wanted = [need and index in reached for index, need in enumerate(needed)]
    given = [grad for grad in grads if grad is not None]
    batched = torch_compat.transforms_active() or any(map(torch_compat.is_legacy_batched, given))
    if batched or torch.is_grad_enabled():
        found = as_loop.gradients(call, None if batched else ctx.counts, grads, wanted)
    else:
        if not ctx.kept:  # the program was exported or traced
            saved = scan_op(list(call.inputs), flags, None, *_settings(call, True))[len(grads) :]
        if is_plain([*given, *tensors]):
            last = not ctx.kept or (ctx.hides_saved and not torch_compat.backward_retains_graph())
            with torch_compat.below_autograd():
                counts, *found = _backward(call, grads, saved, wanted, last)
        else:
            arguments = list(grads), saved, wanted, list(call.inputs), flags, *_settings(call, True)
            counts, *found = without_autograd(scan_backward_op, *arguments)
        if ctx.counts is not None and call.options.counts_clips():
            ctx.counts.add_(counts)
        found = _kernel(call).by_input(call, found, wanted)
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


def _forward_eagerly(call: ScanCall, keep: bool) -> list[Tensor]:
    """Where nothing needs to see the op, this calls its code directly, which spares the dispatcher's time."""
    if not is_plain(call.inputs):
        return without_autograd(scan_op, list(call.inputs), call.flags, None, *_settings(call, keep))
    with torch_compat.below_autograd():
        return _forward(call, keep)


def _forward(call: ScanCall, keep: bool) -> list[Tensor]:
    kernel = _kernel(call)
    if not call.rows:
        return kernel.empty_results(call, keep)
    return kernel.forward(call, True) if keep else pieces.infer(kernel.forward, call)


def _backward(
    call: ScanCall,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
    last: bool,
) -> list[Tensor]:
    if not call.rows:
        return [x.zero_() for x in _empty_gradients(call, wanted)]
    return _kernel(call).backward(call, grads, saved, wanted, last)


def _empty_gradients(call: ScanCall, wanted: Sequence[bool]) -> list[Tensor]:
    shape = call.counts_shape() if call.options.counts_clips() else (0,)
    return [call.inputs[0].new_empty(shape, dtype=torch.int64), *_kernel(call).empty_gradients(call, wanted)]


# The registered ops take a call as flat arguments. Exported programs name these, so a new one goes last and
# has a default.
_SETTINGS = (
    "str graph, SymInt steps, SymInt rows, SymInt start, SymInt stop, bool reverse, int bptt_steps, "
    "int clip_mode, float clip_threshold, ScalarType dtype, str backend, bool keep, "
    "float zeroing_threshold=0., float decay=1."
)
# AOTInductor in torch 2.11 reads a dtype by another table than the one that wrote it. No call has these keys.
_MISREAD_DTYPES = {torch.float64: torch.float32, torch.quint8: torch.bfloat16}
_FROM_INPUTS = -1  # in place of `steps` and `rows`, which torch.jit.trace would keep as constants


def _settings(call: ScanCall, keep: bool) -> tuple[Any, ...]:
    start, stop, reverse, bptt_steps, decay, clip_mode, clip_threshold, zeroing_threshold = call.options
    sizes = (_FROM_INPUTS, _FROM_INPUTS) if torch.jit.is_tracing() else (call.steps, call.rows)
    options = start, stop, reverse, bptt_steps, clip_mode, as_argument(clip_threshold)
    return call.step, *sizes, *options, call.dtype, call.backend, keep, as_argument(zeroing_threshold), decay


def _call_of(
    inputs: Sequence[Tensor],
    flags: Tensor | None,
    step: str,
    steps: int,
    rows: int,
    start: int,
    stop: int,
    reverse: bool,
    bptt_steps: int,
    clip_mode: int,
    clip_threshold: float,
    dtype: torch.dtype,
    backend: str,
    keep: bool,
    zeroing_threshold: float = 0.0,
    decay: float = 1.0,
) -> tuple[ScanCall, bool]:
    if type(steps) is int and steps == _FROM_INPUTS:
        steps, rows = inputs[graphs.timed_inputs(step)[0]].shape[:2]
    dtype = _MISREAD_DTYPES.get(dtype, dtype)
    limits = from_argument(clip_threshold), from_argument(zeroing_threshold)
    options = ScanOptions(start, stop, reverse, bptt_steps, decay, clip_mode, *limits).within(steps)
    return ScanCall(step, inputs, flags, steps, rows, options, dtype, backend), keep


def _forward_op(
    inputs: list[Tensor], flags: Tensor | None, counts: Tensor | None, *settings: Any
) -> list[Tensor]:
    call, keep = _call_of(inputs, flags, *settings)
    call.check()  # a trace leaves out the callers' checks, and a compiled graph those of the kernels
    if _is_by_hand(call):
        lstm_trials.check_in_graph(call, keep)
    return _forward(call, keep)


def _forward_fake(
    inputs: list[Tensor], flags: Tensor | None, counts: Tensor | None, *settings: Any
) -> list[Tensor]:
    call, keep = _call_of(inputs, flags, *settings)
    return _kernel(call).empty_results(call, keep)


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, flags, counts, *settings = inputs
    call, keep = _call_of(tensors, flags, *settings)
    saved = output[_result_count(call.step) :]
    _remember(ctx, call, counts, saved if keep else None)
    ctx.mark_non_differentiable(*saved)


def _differentiate_op(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    needed, *others = ctx.needs_input_grad
    return _differentiate(ctx, grads[: _result_count(ctx.step)], needed), *[None] * len(others)


def _backward_op(
    grads: list[Tensor | None], saved: list[Tensor], wanted: list[bool], *rest: Any
) -> list[Tensor]:
    call, _ = _call_of(*rest)
    counts, *found = _backward(call, [*map(made_readable, grads)], saved, wanted, last=False)
    found = [x.clone() if x.storage_offset() else x for x in found]  # a compiler expects no offset
    return [counts if call.options.counts_clips() else counts.new_empty(0), *found]


def _backward_fake(
    grads: list[Tensor | None], saved: list[Tensor], wanted: list[bool], *rest: Any
) -> list[Tensor]:
    return _empty_gradients(_call_of(*rest)[0], wanted)


scan_op = register(
    "scan",
    _forward_op,
    _forward_fake,
    schema=f"(Tensor[] inputs, Tensor? flags, Tensor? counts, {_SETTINGS}) -> Tensor[]",
    setup_context=_setup_op,
    backward=_differentiate_op,
)
scan_backward_op = register(
    "scan_backward",
    _backward_op,
    _backward_fake,
    schema=(
        "(Tensor?[] grads, Tensor[] saved, bool[] wanted, Tensor[] inputs, Tensor? flags, "
        f"{_SETTINGS}) -> Tensor[]"
    ),
)
