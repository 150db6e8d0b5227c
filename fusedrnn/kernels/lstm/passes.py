"""The hand-written LSTM as a kernel of the scan op: its scans, and the large products around them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.kernels.lstm.launch import backward_scan, forward_scan
from fusedrnn.kernels.lstm.records import Saved, Weights
from fusedrnn.kernels.runtime.matmul import matmul
from fusedrnn.records.calls import Layer, LayerInputs, Parameters, ScanCall, zero_states
from fusedrnn.records.scan import FROZEN, SKIP


def forward(call: ScanCall, keep: bool) -> list[Tensor]:
    given = cast(Layer, call.layer).take(call.inputs)
    (state, cell), T, B = given.states, call.steps, call.rows
    weights, copies = weights_of(call, given)
    D, _, R = state.shape

    gates = matmul(_as_rows(given.input, D), weights.input.mT).view(D, T, B, -1)
    options = call.options if keep else call.options.within(0)
    result = forward_scan(gates, state, cell, weights, call.flags, given.state_mask, options)

    output = result.output
    if result.hidden is not None and weights.projection is not None:
        # The projection's last P rows do not recur, so they run outside the scan.
        rest = matmul(result.hidden.flatten(1, 2), weights.projection[:, R:].mT)[0].unflatten(0, (T, B))
        if weights.projection_bias is not None:
            rest += weights.projection_bias[0, R:]
        if call.flags is not None:
            rest.masked_fill_((call.flags[0] & SKIP != 0).unsqueeze(2), 0)
        output = torch.cat([output, rest], -1)
    return [result.state, result.cell, output, *((*result.saved, *copies) if keep else ())]


def _as_rows(sequence: Tensor, D: int) -> Tensor:
    """[D, T * B, width], from [D, T, B, width] or from [T, B, width] that the directions share."""
    *own, T, B, width = sequence.shape
    rows = sequence.reshape(D if own else 1, T * B, width)
    return rows if own or D == 1 else rows.expand(D, -1, -1)


def empty_results(call: ScanCall, keep: bool) -> list[Tensor]:
    given = cast(Layer, call.layer).take(call.inputs)
    (state, cell), input, projection = given.states, given.input, given.parameters[0].weight_hr
    (D, B, R), H, steps = state.shape, cell.shape[-1], call.options.stop - call.options.start
    output = input.new_empty(call.steps, B, D * (R if projection is None else projection.shape[0]))
    results = [state.new_empty(state.shape), cell.new_empty(cell.shape), output]
    if keep:
        results += [input.new_empty(D, steps, B, width, dtype=torch.float32) for width in (4 * H, H)]
        results += [input.new_empty(D, steps, B, R), *_stacked(call, given)[1]]
    return results


def _stacked(
    call: ScanCall,
    given: LayerInputs,
    biases: Sequence[Tensor | None] = (None, None),
    copies: Sequence[Tensor] = (),
) -> tuple[Weights, list[Tensor]]:
    """The matrices and peepholes with a first axis for the directions, and those of them that are copies.

    Forward saves its `copies`, so that backward need not make them again.
    """
    stacked, made, remaining = dict[str, Tensor](), [], iter(copies)
    for name, tensors in zip(Parameters._fields, zip(*given.parameters, strict=True), strict=True):
        if tensors[0] is None or name.startswith("bias"):
            continue
        dtype = given.states[1].dtype if name == "peephole" else call.dtype
        if len(tensors) == 1 and tensors[0].dtype == dtype:
            stacked[name] = tensors[0].unsqueeze(0)
            continue
        stacked[name] = next(remaining) if copies else _cast(_stack(tensors), dtype).contiguous()
        made.append(stacked[name])
    bias, projection_bias = biases
    matrices = stacked["weight_ih"], stacked["weight_hh"]
    weights = Weights(
        *matrices,
        bias=bias,
        projection=stacked.get("weight_hr"),
        projection_bias=projection_bias,
        peephole=stacked.get("peephole"),
    )
    return weights, made


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(list(tensors))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def weights_of(call: ScanCall, given: LayerInputs) -> tuple[Weights, list[Tensor]]:
    biases = [each.bias_ih for each in given.parameters] + [each.bias_hh for each in given.parameters]
    present, D = [x for x in biases if x is not None], len(given.parameters)
    bias = projection_bias = None
    if len(present) == 2 and D == 1:
        bias = _cast(present[0], torch.float32).add(present[1]).unsqueeze(0)
    elif len(present) == 2 * D:
        bias = torch.cat(present).view(2, D, -1).sum(0, dtype=torch.float32)
    elif present:
        bias = _stack(present).float()
    if given.parameters[0].bias_hr is not None:
        projection_bias = _stack([cast(Tensor, each.bias_hr) for each in given.parameters]).float()
    return _stacked(call, given, (bias, projection_bias))


def backward(
    call: ScanCall,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
    last: bool,
) -> list[Tensor]:
    """The parameters' gradients are those of `_gradient_names`, with a first axis for the directions."""
    layer, options, (start, stop, *_) = cast(Layer, call.layer), call.options, call.options
    given, (*wants_states, wants_input) = layer.take(call.inputs), wanted[:3]
    (T, B, inputs), (D, _, R) = given.input.shape, given.states[0].shape
    weights, _ = _stacked(call, given, copies=saved[3:])
    grad_state, grad_cell, grad_output = _with_zeros(call, given, grads)

    def in_window(sequence: Tensor) -> Tensor:
        return sequence if stop - start == T else sequence[start:stop]

    def live_rows(sequence: Tensor) -> Tensor:
        """The window as [D, steps * B, width]. Padding is replaced, since zero times NaN is NaN."""
        if call.flags is not None:
            sequence = torch.where((call.flags[0] & (SKIP | FROZEN) == 0).unsqueeze(2), sequence, 0)
        return _as_rows(in_window(sequence), D)

    # The projection's last P rows do not recur, so their part of the gradient is taken outside the scan.
    grad_rest = grad_hidden = None
    if weights.projection is not None and weights.projection.shape[1] > R:
        grad_output, grad_rest = grad_output[..., :R], live_rows(grad_output[..., R:])
        grad_hidden = matmul(grad_rest, weights.projection[:, R:])

    if ends := _window_ends(call, D):
        grad_state, grad_cell = ends.into_last_window(grad_state), ends.into_last_window(grad_cell)
    kept = Saved(*saved[:3])
    result = backward_scan(
        in_window(grad_output),
        grad_hidden,
        grad_state,
        grad_cell,
        kept,
        weights,
        call.flags,
        given.state_mask,
        options,
    )
    found = [
        ends.from_first_window(grad) if ends else grad
        for grad, want in zip((result.grad_state, result.grad_cell), wants_states, strict=True)
        if want
    ]
    grad_gates = result.grad_gates.flatten(1, 2)
    if wants_input:
        by_direction = matmul(grad_gates, weights.input)
        total = by_direction if D == 1 else torch.add(*by_direction.unbind())
        grad_input = total.view(stop - start, B, inputs)
        found.append(grad_input if stop - start == T else F.pad(grad_input, (0, 0, 0, 0, start, T - stop)))

    names = _gradient_names(layer, tuple(wanted))
    by_name: dict[str, Any] = {"peephole": result.grad_peephole, "bias": result.grad_bias}
    by_gate = grad_gates.mT
    if "weight_ih" in names:
        by_name["weight_ih"] = matmul(by_gate, live_rows(given.input))
    if "weight_hh" in names:
        by_name["weight_hh"] = matmul(by_gate, kept.state.flatten(1, 2))
    if result.hidden is not None and result.grad_projection is not None:
        grad_projection = result.grad_projection.flatten(1, 2)
        grad_projection = (
            grad_projection if grad_rest is None else torch.cat([grad_projection, grad_rest], -1)
        )
        if "weight_hr" in names:
            by_name["weight_hr"] = matmul(grad_projection.mT, result.hidden.flatten(1, 2))
        if "bias_hr" in names:
            by_name["bias_hr"] = grad_projection.sum(1, dtype=torch.float32)
    return [result.counts, *found, *[by_name[name] for name in names]]


@functools.cache
def _gradient_names(layer: Layer, wanted: tuple[bool, ...]) -> list[str]:
    """The parameters for which any direction wants a gradient. The gates' two biases share one, "bias"."""
    wants = layer.take(wanted).parameters
    names = [name for name in layer.parameters if any(getattr(each, name) for each in wants)]
    return list(dict.fromkeys("bias" if name in ("bias_ih", "bias_hh") else name for name in names))


def empty_gradients(call: ScanCall, wanted: Sequence[bool]) -> list[Tensor]:
    layer = cast(Layer, call.layer)
    first = layer.take(call.inputs).parameters[0]
    found = [x.new_empty(x.shape) for x, want in zip(call.inputs[:3], wanted, strict=False) if want]
    for name in _gradient_names(layer, tuple(wanted)):
        shape = first.weight_hh.shape[:1] if name == "bias" else getattr(first, name).shape
        dtype = call.dtype if name.startswith("weight") else torch.float32
        found.append(first.weight_hh.new_empty(layer.directions, *shape, dtype=dtype))
    return found


def by_input(call: ScanCall, found: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    layer, count = cast(Layer, call.layer), sum(wanted[:3])
    names = layer.parameters
    dtypes = dict(zip(names, [x.dtype for x in call.inputs[-len(names) :]], strict=True))
    by_name = {}
    for name, grad in zip(_gradient_names(layer, tuple(wanted)), found[count:], strict=True):
        if name != "bias":
            by_name[name] = _cast(grad, dtypes[name]).unbind()
            continue
        # Two `.grad`s must not share memory, or clipping would scale it twice.
        biases = [bias for bias in ("bias_ih", "bias_hh") if bias in names]
        copies = grad.expand(len(biases), -1, -1).to(dtypes[biases[0]], copy=True).flatten(0, 1).unbind()
        by_name[biases[0]], by_name[biases[-1]] = copies[: layer.directions], copies[-layer.directions :]
    places = itertools.product(range(layer.directions), names)
    wants = wanted[-layer.directions * len(names) :]
    return [*found[:count], *[by_name[name][d] for d, name in itertools.compress(places, wants)]]


def _with_zeros(call: ScanCall, given: LayerInputs, grads: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients of the three results, with zeros for those that nothing used."""
    (state, cell), (grad_state, grad_cell, grad_output) = given.states, grads
    if grad_state is None and grad_cell is None:
        grad_state, grad_cell = zero_states(cell, [state.shape, cell.shape], cell.dtype)
    return [
        torch.zeros_like(state) if grad_state is None else grad_state,
        torch.zeros_like(cell) if grad_cell is None else grad_cell,
        empty_results(call, keep=False)[2].zero_() if grad_output is None else grad_output,
    ]


class _WindowEnds(NamedTuple):
    """Both are bool [D, windows, B, 1]. A row has no such window if `grad_window` leaves out that end."""

    writes_final_state: Tensor
    reads_initial_state: Tensor

    def into_last_window(self, grad: Tensor) -> Tensor:
        """From [D, B, width] to [D, windows * B, width]."""
        return torch.where(self.writes_final_state, grad.unsqueeze(1), 0).flatten(1, 2)

    def from_first_window(self, grad: Tensor) -> Tensor:
        by_window = grad.unflatten(1, self.reads_initial_state.shape[1:3])
        return torch.where(self.reads_initial_state, by_window, 0).sum(1)


def _window_ends(call: ScanCall, D: int) -> _WindowEnds | None:
    """None if one window spans all the steps."""
    options, windows = call.options, call.options.windows()
    T, B, device = call.steps, call.rows, call.inputs[0].device
    if windows.number == 1 and windows.length == T:
        return None
    lengths = torch.full((B,), T, device=device) if call.flags is None else (call.flags[0] & SKIP == 0).sum(0)
    last_time, window = lengths - 1, torch.arange(windows.number, device=device).unsqueeze(1)
    empty = (lengths == 0) & (window == 0)  # such a row skips every step, so any window will do
    has_time_zero = empty | ((window == 0) & (options.start == 0) & (options.stop > 0))
    last_is_kept = (last_time >= options.start) & (last_time < options.stop)
    has_last_time = empty | (
        last_is_kept & (window == (last_time - windows.origin) // max(windows.length, 1))
    )
    reversed_directions = [options.reverse or d == 1 for d in range(D)]
    writes = torch.stack([has_time_zero if reverse else has_last_time for reverse in reversed_directions])
    reads = torch.stack([has_last_time if reverse else has_time_zero for reverse in reversed_directions])
    return _WindowEnds(writes.unsqueeze(-1), reads.unsqueeze(-1))
