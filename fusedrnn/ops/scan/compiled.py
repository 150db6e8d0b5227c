"""Runs a step that has compiled: its hoisted calls in PyTorch, and then its graph on the kernels."""

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.calls import reached_from
from fusedrnn.compiler.capture.symbolic import known
from fusedrnn.compiler.lower.gradient_flow import results_requiring_grad
from fusedrnn.compiler.lower.hoist import run_hoisted
from fusedrnn.compiler.lower.integers import TOO_LARGE, IntegerWork, integer_states
from fusedrnn.compiler.lower.planes import as_planes, from_planes, parts_axis
from fusedrnn.compiler.step import CompiledStep
from fusedrnn.dispatch import backend, gpu
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.plain_tensors import backward_needs_reference
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan import op
from fusedrnn.ops.scan.graphs import parse
from fusedrnn.ops.scan.step import StepCall, widened
from fusedrnn.records.calls import ScanCall
from fusedrnn.records.scan import ScanOptions


def run_compiled(
    call: StepCall, backend_name: str, compiled: scan_choice.Compiled, counts: Tensor | None
) -> list[Tensor] | None:
    """None if the loop must run after all, for a reason that shows only in the values of this call."""
    record, step, closed_over = compiled
    (T, B), device = call.inputs[0].shape[:2], call.inputs[0].device
    tensors = dict(enumerate([*call.states, *call.inputs]))
    tensors.update(zip(record.closed_over, closed_over, strict=True))
    if step.split.handed_over:
        tensors.update(zip(step.split.handed_over, _hoisted(call, compiled), strict=True))
    if not _are_exact(call, step.integers, tensors):
        return None

    arguments, dtype = [], autocast_dtype(device)
    for number, form in step.bindings:
        tensor = tensors[number] if tensors[number].device == device else tensors[number].to(device)
        if tensor.is_complex():
            tensor = as_planes(tensor, parts_axis(record, number, number in step.split.has_rows))
            dtype = torch.float32  # autocast leaves complex products alone
        if form == "repeated for each row":
            tensor = tensor.unsqueeze(1).expand(T, B, *tensor.shape[1:])
        arguments.append(tensor.T if form == "transposed" else tensor)
    dtype = dtype or _product_dtype(step, arguments)
    backend_name = backend.with_products_in(dtype, backend_name)
    if backend_name != "triton":
        dtype = torch.float32  # the CPU rounds the operands as it packs them
    scan_call = ScanCall(step.graph, arguments, call.flags, T, B, call.options, dtype, backend_name)
    backward = torch.is_grad_enabled() and any(x.requires_grad for x in arguments)
    if backend_name == "triton" and not op.passes_check(scan_call, backward):
        return None

    found = [*op.run(scan_call, counts)]
    shown = {k: found.pop() for k in reversed(integer_states(record))}
    if shown and not _are_exact(call, step.integers, tensors | shown):
        return None

    may_need_gradients = backward or torch.compiler.is_exporting()
    results = []
    attached = _requiring_grad(call, compiled, tensors) if may_need_gradients else range(len(found))
    for index, result in enumerate(found):
        shape, _, dtype = record.specs[record.results[index]]
        shape = (B, *shape[1:]) if index < record.states else (T, B, *shape[1:])
        result = result if index in attached else result.detach()
        if dtype.is_complex:
            result = from_planes(result, shape, leading=1 if index < record.states else 2)
        result = result if result.shape == shape else result.view(*shape)
        results.append(result if result.dtype == dtype else result.to(dtype))
    return call.after_assignments(results) if call.step.assignments.targets else results


def _are_exact(call: StepCall, integers: IntegerWork | None, tensors: dict[int, Tensor]) -> bool:
    """Whether float32 holds the step's integers, given these tensors. If not, this warns or raises."""
    if integers is None:
        return True
    device, given = call.inputs[0].device, {k: tensors[k].detach() for k in integers.given.values()}
    if isinstance(call.inputs[0].shape[0], torch.SymInt):  # a program for any T has no loop to fall back on
        limit = next(2**n for n in range(24, -1, -1) if integers.is_exact(dict.fromkeys(given, 2**n)))
        for x in given.values():
            torch_compat.assert_async((x.double().abs() <= limit).all(), f"the step {TOO_LARGE}")
        return True
    if not (torch.compiler.is_compiling() or gpu.capturing(device)):  # or else the values cannot be read
        ranges = {k: x.aminmax() for k, x in given.items()}
        if integers.is_exact({k: max(-low.item(), high.item()) for k, (low, high) in ranges.items()}):
            return True
    choice = backend.choose(device, torch.float32, kernel_obstacle=f"the step {TOO_LARGE}")
    scan_choice.warn_of_loop(call.owner, choice.reason)
    return False


def _requiring_grad(
    call: StepCall, compiled: scan_choice.Compiled, tensors: dict[int, Tensor]
) -> Container[int]:
    """The places of the results that require a gradient in the loop. The op gives one to all or to none."""
    sources, states = compiled.step.sources, len(call.states)
    if torch.compiler.is_exporting():  # the program may get any tensors, and any number of steps
        return results_requiring_grad(sources, states, {*tensors}, states + 1, ScanOptions(0, 0), masked=True)
    given = {number for number, tensor in tensors.items() if tensor.requires_grad}
    if not any(each.isdisjoint(given.difference(range(states))) for each in sources):
        return range(len(sources))
    steps, masked = call.inputs[0].shape[0], call.flags is not None
    return results_requiring_grad(sources, states, given, steps, call.options, masked)


def _hoisted(call: StepCall, compiled: scan_choice.Compiled) -> list[Tensor]:
    """The results of the hoisted calls. Outside `grad_window` they too run as under `no_grad`."""
    inputs = [*map(widened, call.inputs)] if call.step.autocast else call.inputs
    record, step, closed_over = compiled
    run = functools.partial(run_hoisted, record, step.split, closed_over=closed_over)
    T, start, stop = inputs[0].shape[0], call.options.start, call.options.stop
    if torch.compiler.is_compiling():
        return _for_any_length(run, inputs, start, stop)
    start, stop = (start, stop) if start < stop else (0, T)
    idle = _steps_that_may_be_idle(call, compiled) if torch.is_grad_enabled() else set()
    parts = []
    for first, last in itertools.pairwise(sorted({0, start, stop, T, *idle, *(t + 1 for t in idle)})):
        if last - first == T:
            return run(inputs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and start <= first < stop):
            parts.append(run([input[first:last] for input in inputs]))
    return [_Joined.apply(*each) if idle else torch.cat(each) for each in zip(*parts, strict=True)]


def _for_any_length(
    run: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor], start: int, stop: int
) -> list[Tensor]:
    """A symbolic T cannot be cut into parts. So a second run, for the gradients, sees only the window."""
    results, T = run(inputs), inputs[0].shape[0]
    if known(stop - start == T):
        return results
    steps = torch.arange(T, device=inputs[0].device)
    nearest = steps.clamp(start, stop - 1).clamp(min=0)
    inside = (steps >= start) & (steps < stop)
    pairs = zip(run([x.index_select(0, nearest) for x in inputs]), results, strict=True)
    return [torch.where(inside[(..., *[None] * (x.dim() - 1))], x, y.detach()) for x, y in pairs]


def _steps_that_may_be_idle(call: StepCall, compiled: scan_choice.Compiled) -> set[int]:
    """The steps before each end or cut, if the loss could reach other steps' hoisted work and not theirs."""
    record, step, _ = compiled
    start, stop, reverse, bptt_steps, *_ = call.options
    wanting = reached_from(record.requires_grad, (each for each in step.split.hoisted if each.grad_enabled))
    wanting &= {*step.split.handed_over} & frozenset().union(*step.sources)
    if not wanting or (not bptt_steps and all(wanting <= each for each in step.sources if each)):
        return set()
    T = len(call.inputs[0])
    ends = {start if reverse else stop, *range(0, T, bptt_steps or T)}
    distances = range(record.states) if reverse else range(-record.states, 0)
    return {end + distance for end in ends for distance in distances}.intersection(range(start, stop))


class _Joined(torch.autograd.Function):
    """`torch.cat`. A part that the loss does not reach gets no gradient, where zeros could make 0 * inf."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.sizes = [len(part) for part in parts]
        ctx.set_materialize_grads(False)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.sizes)
        parts = grad.split(ctx.sizes)
        if backward_needs_reference(grad) or gpu.capturing(grad.device):
            return parts
        reached = torch.stack([part.any() for part in parts]).tolist()
        return tuple(x if each or not any(reached) else None for x, each in zip(parts, reached, strict=True))


def _product_dtype(step: CompiledStep, arguments: list[Tensor]) -> torch.dtype:
    inputs = zip(parse(step.graph).inputs, arguments, strict=True)
    dtypes = {tensor.dtype for input, tensor in inputs if input.kind.endswith("matrix")}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32
