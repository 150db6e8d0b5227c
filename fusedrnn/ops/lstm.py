"""One LSTM layer on our kernels: the registered ops, and the `autograd.Function` over them.

Exported programs name these ops with their flat arguments, so the schemas never change. Each op turns its
arguments into a `LayerCall` at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.lstm_types import GradientRule, LayerCall, Saved, Weights
from fusedrnn.ops.library import register, without_autograd
from fusedrnn.ops.limits import as_argument, from_argument
from fusedrnn.ops.lstm_forward import run_forward
from fusedrnn.ops.lstm_gradients import DIFFERENTIABLE, gradients, ordinary_gradients
from fusedrnn.ops.plain_tensors import made_readable
from fusedrnn.reference import lstm as reference
from fusedrnn.reference import lstm_rows
from fusedrnn.scan import NO_CLIP, ScanOptions

_OPTIONS_SCHEMA = (
    "SymInt start, SymInt stop, bool reverse, SymInt bptt_steps, "
    "float decay, SymInt clip_mode, float clip_threshold, float zeroing_threshold"
)
# Forward returns the output, the final state and cell, and the tensors of `Saved`: empty unless `keep`.
_FORWARD_SCHEMA = (
    "(Tensor input, Tensor state, Tensor cell, Tensor weight_ih, Tensor weight_hh, Tensor? bias, "
    "Tensor? weight_hr, Tensor? bias_hr, Tensor? peephole, Tensor? flags, Tensor? state_mask, "
    f"Tensor? counts, {_OPTIONS_SCHEMA}, str backend, bool keep) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# `inputs` is forward's tensors up to `state_mask`, and `spent` is `Saved.donated`.
# Backward returns the clip counts, and then the gradients that are `wanted`.
_BACKWARD_SCHEMA = (
    "(Tensor[] grads, Tensor[] saved, Tensor?[] inputs, bool[] wanted, "
    f"{_OPTIONS_SCHEMA}, str backend, bool spent) -> Tensor[]"
)


def apply(backend: str, call: LayerCall, keep: bool, rule: GradientRule | None = None) -> tuple[Tensor, ...]:
    """The output, the state and the cell, and then perhaps what backward needs. `keep` says to save that."""
    if backend == "reference":
        with torch.autocast("cpu" if call.input.is_meta else call.input.device.type, enabled=False):
            return lstm_rows.lstm(call, rule) if rule and keep else reference.lstm(call)
    if torch.jit.is_tracing() and rule is None:  # a trace must not depend on the grad mode
        return lstm_op(*_flatten(call), backend, False)
    if keep and (rule is not None or not torch.compiler.is_compiling()):
        return LSTMFunction.apply(*_flatten(call), backend, keep, rule)
    return without_autograd(lstm_op, *_flatten(call), backend, keep)


def _flatten(call: LayerCall) -> tuple[Any, ...]:
    """The forward op's arguments, up to `backend`."""
    *options, clip_threshold, zeroing_threshold = call.options
    limits = as_argument(clip_threshold), as_argument(zeroing_threshold)
    return *call.differentiable(), call.flags, call.state_mask, call.counts, *options, *limits


def _unflatten(input: Tensor, state: Tensor, cell: Tensor, *rest: Any) -> LayerCall:
    weight_ih, weight_hh, bias, weight_hr, bias_hr, peephole, flags, state_mask, counts, *options = rest
    weights = Weights(weight_ih, weight_hh, bias, weight_hr, bias_hr, peephole)
    *settings, clip_threshold, zeroing_threshold = options
    settings = [*settings, from_argument(clip_threshold), from_argument(zeroing_threshold)]
    cut = ScanOptions(*settings).within(input.shape[0])
    return LayerCall(input, state, cell, weights, cut, flags, state_mask, counts)


def _check_shapes(call: LayerCall) -> None:
    """The kernels trust these shapes. A trace leaves out the modules' checks, so the op checks too."""
    (T, B, _), (D, gates, R), weights = call.input.shape, call.weights.recurrent.shape, call.weights
    expected = (
        ("input", call.input, (T, B, weights.input.shape[2])),
        ("hidden[0]", call.state, (D, B, R)),
        ("hidden[1]", call.cell, (D, B, gates // 4)),
        ("lengths or reset", call.flags, (D, T, B)),
        ("recurrent dropout", call.state_mask, (D, B, R)),
    )
    for name, tensor, shape in expected:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"Expected {name} size {list(shape)}, got {list(tensor.shape)}")
    if T == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, backend, keep = arguments
    call = _unflatten(*flat)
    _check_shapes(call)
    return run_forward(call, backend, keep)


def _forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    *flat, _, keep = arguments
    call = _unflatten(*flat)
    (T, B, _), (D, _, R), H = call.input.shape, call.state.shape, call.cell.shape[-1]
    steps = call.options.stop - call.options.start if keep else 0
    width = R if call.weights.projection is None else call.weights.projection.shape[1]
    return (
        call.input.new_empty(T, B, D * width),
        call.state.new_empty(D, B, R),
        call.cell.new_empty(D, B, H),
        call.input.new_empty(D, steps, B, 4 * H, dtype=torch.float32),
        call.input.new_empty(D, steps, B, H, dtype=torch.float32),
        call.input.new_empty(D, steps, B, R),
    )


def _backward(
    grads: list[Tensor], saved: list[Tensor], inputs: list[Any], wanted: list[bool], *rest: Any
) -> list[Tensor]:
    *options, backend, donated = rest
    call = _unflatten(*map(made_readable, inputs), None, *options)
    gates, cell, state = saved
    return gradients(call, grads, Saved(gates, cell, state, donated), wanted, backend, ordinary_gradients)


def _backward_fake(grads: Any, saved: Any, inputs: list[Any], wanted: list[bool], *rest: Any) -> list[Tensor]:
    input, state, *_ = inputs
    counts = input.new_empty(len(state), 2, 3, dtype=torch.int64)
    return [counts, *(x.new_empty(x.shape) for x, want in zip(inputs, wanted, strict=False) if want)]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
    *flat, ctx.backend, ctx.kept = inputs
    call = _unflatten(*flat)
    sequence, _state, _cell, *saved = output
    # The counts stay out of the saved tensors, since another call may add to them before this one's turn.
    ctx.counts, ctx.options, ctx.output_shape = call.counts, call.options, sequence.shape
    ctx.rule, ctx.may_donate = None, False
    ctx.save_for_backward(*call.differentiable(), call.flags, call.state_mask, *saved)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_output: Tensor | None, grad_state: Tensor | None, grad_cell: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    *inputs, gates, cell, state = ctx.saved_tensors
    call = _unflatten(*inputs, ctx.counts, *ctx.options)
    grads = with_zeros(call, ctx.output_shape, grad_output, grad_state, grad_cell)

    if is_batched(grads) or (torch.is_grad_enabled() and ctx.rule is None):

        def assemble(*tensors: Any) -> LayerCall:
            return _unflatten(*tensors, call.flags, call.state_mask, call.counts, *call.options)

        return through_reference(assemble, call.differentiable(), grads, ctx.needs_input_grad)

    if not ctx.kept:  # the program was traced, or exported under no_grad
        *_, gates, cell, state = lstm_op(*_flatten(call._replace(counts=None)), ctx.backend, True)
    saved = Saved(gates, cell, state)
    saved = donated_if_last(saved) if ctx.may_donate else saved
    return run_backward(call, grads, saved, ctx.needs_input_grad, ctx.backend, ctx.rule)


def donated_if_last(saved: Saved) -> Saved:
    """Let this backward pass write over the gates, unless another may follow."""
    if torch_compat.backward_retains_graph():
        return saved
    torch.autograd.graph.increment_version(saved.gates)  # should this pass fail halfway, a second must raise
    return saved._replace(donated=True)


def run_backward(
    call: LayerCall,
    grads: list[Tensor],
    saved: Saved,
    wants: Sequence[bool],
    backend: str,
    rule: GradientRule | None,
) -> tuple[Tensor | None, ...]:
    """Add to the clip counts, and return a gradient or None for each of `wants`.

    `wants` starts with `call.differentiable()`. The registered op cannot take a rule, so one bypasses it.
    """
    wanted = list(wants[: len(DIFFERENTIABLE)])
    if rule is None:
        inputs = [*call.differentiable(), call.flags, call.state_mask]
        arguments = grads, [saved.gates, saved.cell, saved.state], inputs, wanted, *call.options
        counts, *found = without_autograd(lstm_backward_op, *arguments, backend, saved.donated)
    else:
        counts, *found = gradients(call, grads, saved, wanted, backend, rule)
    if call.counts is not None and call.options.clip_mode != NO_CLIP:
        call.counts.add_(counts)
    return _with_gaps(found, wants)


def _with_gaps(found: Sequence[Tensor], wants: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The gradients that were found, with None for each argument that wants none."""
    remaining = iter(found)
    return tuple([next(remaining) if want else None for want in wants])


def is_batched(grads: list[Tensor]) -> bool:
    """Whether this backward pass is over a batch of upstream gradients, under `vmap`."""
    return torch_compat.transforms_active() or any(map(torch_compat.is_legacy_batched, grads))


def with_zeros(
    call: LayerCall, output_shape: torch.Size, grad_output: Any, grad_state: Any, grad_cell: Any
) -> list[Tensor]:
    """The gradients of the three results, with zeros for those that nothing used."""
    if grad_state is None and grad_cell is None and not torch.compiler.is_compiling():
        grad_state, grad_cell = zero_state(call.input, call.state.shape, call.cell.shape, call.cell.dtype)
    return [
        call.input.new_zeros(output_shape) if grad_output is None else grad_output,
        call.state.new_zeros(call.state.shape) if grad_state is None else grad_state,
        call.cell.new_zeros(call.cell.shape) if grad_cell is None else grad_cell,
    ]


def zero_state(
    like: Tensor, state_shape: Sequence[int], cell_shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A state and a cell of zeros, only to be read. They share memory if they can, to save a launch."""
    cell = like.new_zeros(cell_shape, dtype=dtype)
    _, B, R = state_shape
    if R == cell_shape[-1]:
        return cell, cell
    if R < cell_shape[-1] and type(B) is int:
        return cell.as_strided(state_shape, (B * R, R, 1)), cell
    return like.new_zeros(state_shape, dtype=dtype), cell


def through_reference(
    assemble: Callable[..., LayerCall], sources: Sequence[Any], grads: list[Tensor], wants: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of `sources` in the call `assemble(*sources)`, which can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
        # A copy of its own keeps each source's gradient to this call, even where one tensor is passed
        # twice or the state descends from the same weights.
        copies: list[Any] = [None if x is None else x.to(torch.float32, copy=True) for x in sources]
        call = assemble(*copies)
        results = reference.lstm(call._replace(counts=None) if is_batched(grads) else call)
        live = [(x, grad.float()) for x, grad in zip(results, grads, strict=True) if x.requires_grad]
        outputs, upstream = zip(*live, strict=True)
        chosen = [x for x, want in zip(copies, wants, strict=False) if want]
        found = torch.autograd.grad(
            outputs, chosen, upstream, create_graph=create_graph, materialize_grads=True
        )
    return _with_gaps(found, wants)


lstm_op = register(
    "lstm",
    _forward,
    _forward_fake,
    schema=_FORWARD_SCHEMA,
    setup_context=_setup_context,
    backward=_differentiate,
)
lstm_backward_op = register("lstm_backward", _backward, _backward_fake, schema=_BACKWARD_SCHEMA)


class LSTMFunction(torch.autograd.Function):
    """Takes the arguments of `torch.ops.fusedrnn.lstm`, then a `GradientRule` or None."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *op_arguments, rule = arguments
        results = without_autograd(lstm_op, *op_arguments)
        _setup_context(ctx, op_arguments, results)
        ctx.rule = rule
        # A rule may read the saved gates after the scan, and a tracer's tensors are of a subclass.
        ctx.may_donate = rule is None and type(results[-1]) is Tensor
        return results

    backward = staticmethod(_differentiate)
