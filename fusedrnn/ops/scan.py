"""The registered ops of a compiled cell, and the `autograd.Function` over them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.ops import scan_passes
from fusedrnn.ops.library import register, run_directly, without_autograd
from fusedrnn.ops.limits import as_argument, from_argument
from fusedrnn.ops.plain_tensors import made_readable
from fusedrnn.ops.scan_buffers import GraphCall, parse
from fusedrnn.scan import JOINT, ScanOptions

# Computes a call's results again, from copies of its inputs, in a way that autograd can follow.
Recompute = Callable[[GraphCall, Tensor | None], Sequence[Tensor]]

# Exported programs name these arguments.
_SETTINGS = (
    "str graph, SymInt steps, SymInt rows, SymInt start, SymInt stop, bool reverse, int bptt_steps, "
    "int clip_mode, float clip_threshold, ScalarType dtype, str backend"
)
_FROM_INPUTS = -1  # in place of `steps` and `rows`, which torch.jit.trace would keep as constants


def _settings(call: GraphCall, backend: str) -> tuple[Any, ...]:
    options = call.options
    limits = options.bptt_steps, options.clip_mode, as_argument(options.clip_threshold)
    window = options.start, options.stop, options.reverse
    sizes = (_FROM_INPUTS, _FROM_INPUTS) if torch.jit.is_tracing() else (call.steps, call.rows)
    return call.graph, *sizes, *window, *limits, call.dtype, backend


def _call_of(inputs: Sequence[Tensor], flags: Tensor | None, *settings: Any) -> tuple[GraphCall, str]:
    graph, steps, rows, start, stop, reverse, bptt_steps, clip_mode, threshold, dtype, backend = settings
    if type(steps) is int and steps == _FROM_INPUTS:
        kinds = [input.kind for input in parse(graph).inputs]
        steps, rows = inputs[kinds.index("step")].shape[:2]
    threshold = from_argument(threshold)
    options = ScanOptions(start, stop, reverse, bptt_steps, clip_mode=clip_mode, clip_threshold=threshold)
    return GraphCall(graph, inputs, flags, steps, rows, options.within(steps), dtype), backend


def _forward(inputs: list[Tensor], flags: Tensor | None, counts: Tensor | None, *rest: Any) -> list[Tensor]:
    *settings, keep = rest
    call, backend = _call_of(inputs, flags, *settings)
    if not (call.steps and call.rows):  # the kernels trust this, and a trace leaves out the callers' checks
        raise RuntimeError(
            f"a compiled scan needs a step and a row, got T = {call.steps} and B = {call.rows}"
        )
    return scan_passes.forward(call, backend, keep)


def _forward_fake(
    inputs: list[Tensor], flags: Tensor | None, counts: Tensor | None, *rest: Any
) -> list[Tensor]:
    *settings, keep = rest
    call, _ = _call_of(inputs, flags, *settings)
    schedule = call.schedule(keep)
    widths = [input.width for input in schedule.graph.inputs if input.kind == "state"]
    states = [inputs[0].new_empty(call.rows, width, dtype=torch.float32) for width in widths]
    outputs = [("output", index) for index in range(len(schedule.graph.outputs))]
    return [*states, *(call.empty(schedule, source, call.steps) for source in (*outputs, *schedule.saved))]


def _backward(
    grads: list[Tensor | None], saved: list[Tensor], wanted: list[bool], *rest: Any
) -> list[Tensor]:
    call, backend = _call_of(*rest)
    return scan_passes.backward(call, backend, [*map(made_readable, grads)], saved, wanted)


def _backward_fake(
    grads: list[Tensor | None], saved: list[Tensor], wanted: list[bool], *rest: Any
) -> list[Tensor]:
    call, _ = _call_of(*rest)
    gradients = (x.new_empty(x.shape) for x, want in zip(call.inputs, wanted, strict=True) if want)
    counts = call.inputs[0].new_empty(3 if call.options.clip_mode == JOINT else 0, dtype=torch.int64)
    return [counts, *gradients]


def _result_count(graph: str) -> int:
    parsed = parse(graph)
    return len(parsed.new_states) + len(parsed.outputs)


torch_compat.constant_under_dynamo(_result_count)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    # The counts stay out of the saved tensors, since another call may add to them before this one's turn.
    tensors, flags, ctx.counts, *ctx.settings, ctx.kept = inputs
    count = _result_count(ctx.settings[0])
    ctx.input_count, ctx.recompute = len(tensors), None
    ctx.save_for_backward(flags, *tensors, *output[count:])
    ctx.mark_non_differentiable(*output[count:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    flags, *tensors = ctx.saved_tensors
    inputs, saved = tensors[: ctx.input_count], tensors[ctx.input_count :]
    call, _ = _call_of(inputs, flags, *ctx.settings)
    # A matrix that the step detaches is an input of its own, and its tensor may well require a gradient.
    kinds = [input.kind for input in parse(call.graph).inputs]
    wanted = [want and kind != "constant matrix" for want, kind in zip(wanted, kinds, strict=True)]
    grads = list(given[: _result_count(call.graph)])
    batched = any(torch_compat.is_legacy_batched(grad) for grad in grads if grad is not None)
    batched = batched or torch_compat.transforms_active()
    if batched or torch.is_grad_enabled():
        found = _through_loop(ctx.recompute, call, None if batched else ctx.counts, grads, wanted)
    else:
        if not ctx.kept:  # the program was exported or traced
            saved = scan_op(inputs, flags, None, *ctx.settings, True)[len(grads) :]
        arguments = grads, saved, wanted, inputs, flags, *ctx.settings
        counts, *found = run_directly(scan_backward_op, _backward, [*grads, *inputs], *arguments)
        if ctx.counts is not None and call.options.clip_mode == JOINT:
            ctx.counts.add_(counts)
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


def _through_loop(
    recompute: Recompute | None,
    call: GraphCall,
    counts: Tensor | None,
    grads: list[Tensor | None],
    wanted: list[bool],
) -> Sequence[Tensor]:
    """Gradients that can be differentiated again, or that are taken under `vmap`."""
    if recompute is None:
        raise RuntimeError(
            "an exported, traced or compiled scan has no second derivative, and no batched gradient"
        )
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(call.inputs[0].device.type, enabled=False):
        # A copy of its own keeps each input's gradient to this call, even where one descends from another.
        copies = [x.clone() for x in call.inputs]
        results = recompute(call._replace(inputs=copies), counts)
        live = [
            (x, grad.reshape(x.shape).to(x.dtype))
            for x, grad in zip(results, grads, strict=True)
            if grad is not None and x.requires_grad
        ]
        chosen = [x for x, want in zip(copies, wanted, strict=True) if want]
        if not live:
            return [torch.zeros_like(x) for x in chosen]
        outputs, upstream = zip(*live, strict=True)
        return torch.autograd.grad(
            outputs, chosen, upstream, create_graph=create_graph, materialize_grads=True
        )


def _differentiate_op(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    wanted, *others = ctx.needs_input_grad
    return _differentiate(ctx, grads, wanted), *[None] * len(others)


scan_op = register(
    "scan",
    _forward,
    _forward_fake,
    schema=f"(Tensor[] inputs, Tensor? flags, Tensor? counts, {_SETTINGS}, bool keep) -> Tensor[]",
    setup_context=_setup_context,
    backward=_differentiate_op,
)
scan_backward_op = register(
    "scan_backward",
    _backward,
    _backward_fake,
    schema=(
        "(Tensor?[] grads, Tensor[] saved, bool[] wanted, Tensor[] inputs, Tensor? flags, "
        f"{_SETTINGS}) -> Tensor[]"
    ),
)


class ScanFunction(torch.autograd.Function):
    """Takes the op's arguments after the first, as a tuple; a `Recompute`; and then the op's inputs."""

    @staticmethod
    def forward(
        ctx: Any, arguments: tuple[Any, ...], recompute: Recompute, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        results = run_directly(scan_op, _forward, inputs, inputs, *arguments)
        _setup_context(ctx, (inputs, *arguments), results)
        ctx.recompute = recompute
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *_differentiate(ctx, grads, ctx.needs_input_grad[2:])


def run_graph(call: GraphCall, backend: str, counts: Tensor | None, recompute: Recompute) -> Sequence[Tensor]:
    """The last states [B, width], and then the outputs [T, B, width]. All are float32."""
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)
    # What forward saves may change between releases, so a stored program leaves it out and computes it again.
    keep = keep and not (torch.compiler.is_exporting() or torch.jit.is_tracing())
    arguments = call.flags, counts, *_settings(call, backend), keep
    if torch.jit.is_tracing():  # a trace must not depend on the grad mode
        results = scan_op(list(call.inputs), *arguments)
    elif keep and not torch.compiler.is_compiling():
        results = ScanFunction.apply(arguments, recompute, *call.inputs)
    else:
        results = without_autograd(scan_op, list(call.inputs), *arguments)
    return results[: _result_count(call.graph)]
