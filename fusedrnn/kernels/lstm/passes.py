"""The hand-written LSTM as a kernel of the scan op: its scans, and the large products around them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.kernels.lstm.launch import backward_scan, forward_scan
from fusedrnn.kernels.lstm.records import Saved, Weights
from fusedrnn.kernels.runtime.matmul import matmul
from fusedrnn.records.calls import Layer, LayerInputs, ScanCall, zero_states
from fusedrnn.records.scan import FROZEN, SKIP


def forward(call: ScanCall, keep: bool) -> list[Tensor]:
    given = cast(Layer, call.layer).take(call.inputs)
    (state, cell), (T, B, inputs), (weights, copies) = (
        given.states,
        given.input.shape[-3:],
        weights_of(call, given),
    )
    D, _, R = state.shape

    rows = given.input.reshape(D if given.input.dim() == 4 else 1, T * B, inputs).expand(D, -1, -1)
    gates = matmul(rows, weights.input.mT).view(D, T, B, -1)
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
    call: ScanCall, given: LayerInputs, copies: Sequence[Tensor] = ()
) -> tuple[Weights, list[Tensor]]:
    """The matrices and peepholes with a first axis for the directions, and those of them that are copies.

    Forward saves its `copies`, so that backward need not make them again.
    """
    stacked, made, remaining = {}, [], iter(copies)
    for name in ("weight_ih", "weight_hh", "weight_hr", "peephole"):
        tensors = [getattr(direction, name) for direction in given.parameters]
        if tensors[0] is None:
            continue
        dtype = given.states[1].dtype if name == "peephole" else call.dtype
        if len(tensors) == 1 and tensors[0].dtype == dtype:
            stacked[name] = tensors[0].unsqueeze(0)
            continue
        stacked[name] = next(remaining) if copies else _stack(tensors).to(dtype).contiguous()
        made.append(stacked[name])
    matrices = stacked["weight_ih"], stacked["weight_hh"]
    return Weights(*matrices, projection=stacked.get("weight_hr"), peephole=stacked.get("peephole")), made


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(list(tensors))


def weights_of(call: ScanCall, given: LayerInputs) -> tuple[Weights, list[Tensor]]:
    weights, copies = _stacked(call, given)
    biases = [getattr(each, name) for name in ("bias_ih", "bias_hh") for each in given.parameters]
    biases, D = [x for x in biases if x is not None], len(given.parameters)
    bias = projection_bias = None
    if len(biases) == 2 * D:
        bias = torch.cat(biases).view(2, D, -1).sum(0, dtype=torch.float32)
    elif biases:
        bias = _stack(biases).float()
    if given.parameters[0].bias_hr is not None:
        projection_bias = _stack([cast(Tensor, each.bias_hr) for each in given.parameters]).float()
    return weights._replace(bias=bias, projection_bias=projection_bias), copies


def backward(
    call: ScanCall,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
    last: bool,
) -> list[Tensor]:
    layer, options, (start, stop, *_) = cast(Layer, call.layer), call.options, call.options
    given, wants = layer.take(call.inputs), layer.take(wanted)
    (T, B, inputs), (D, _, R), (weights, _) = (
        given.input.shape,
        given.states[0].shape,
        _stacked(call, given, saved[3:]),
    )
    grad_state, grad_cell, grad_output = _with_zeros(call, given, grads)

    def in_window(sequence: Tensor) -> Tensor:
        return sequence if stop - start == T else sequence[start:stop]

    def live_rows(sequence: Tensor) -> Tensor:
        """The window as [D, steps * B, width]. Padding is replaced, since zero times NaN is NaN."""
        if call.flags is not None:
            sequence = torch.where((call.flags[0] & (SKIP | FROZEN) == 0).unsqueeze(2), sequence, 0)
        return in_window(sequence).flatten(0, 1).expand(D, -1, -1)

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
        for grad, want in zip((result.grad_state, result.grad_cell), wants.states, strict=True)
        if want
    ]
    grad_gates = result.grad_gates.flatten(1, 2)
    if wants.input:
        by_direction = matmul(grad_gates, weights.input)
        grad_input = (by_direction if D == 1 else by_direction[0] + by_direction[1]).view(
            stop - start, B, inputs
        )
        found.append(grad_input if stop - start == T else F.pad(grad_input, (0, 0, 0, 0, start, T - stop)))

    names = {name for name in layer.parameters for each in wants.parameters if getattr(each, name)}
    by_name: dict[str, Any] = {
        "peephole": result.grad_peephole,
        "bias_ih": result.grad_bias,
        "bias_hh": result.grad_bias,
    }
    if {
        "bias_ih",
        "bias_hh",
    } <= names:  # two `.grad`s must not share memory, or clipping would scale it twice
        dtype = cast(Tensor, given.parameters[0].bias_ih).dtype
        by_name["bias_ih"], by_name["bias_hh"] = result.grad_bias.expand(2, -1, -1).to(dtype, copy=True)
    if "weight_ih" in names:
        by_name["weight_ih"] = matmul(grad_gates.mT, live_rows(given.input))
    if "weight_hh" in names:
        by_name["weight_hh"] = matmul(grad_gates.mT, kept.state.flatten(1, 2))
    if result.hidden is not None and result.grad_projection is not None:
        grad_projection = result.grad_projection.flatten(1, 2)
        grad_projection = (
            grad_projection if grad_rest is None else torch.cat([grad_projection, grad_rest], -1)
        )
        if "weight_hr" in names:
            by_name["weight_hr"] = matmul(grad_projection.mT, result.hidden.flatten(1, 2))
        if "bias_hr" in names:
            by_name["bias_hr"] = grad_projection.sum(1, dtype=torch.float32)
    for name in names:
        dtype = getattr(given.parameters[0], name).dtype
        by_name[name] = by_name[name] if by_name[name].dtype == dtype else by_name[name].to(dtype)
    found += [
        by_name[name][d]
        for d, each in enumerate(wants.parameters)
        for name in layer.parameters
        if getattr(each, name)
    ]
    return [result.counts, *found]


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
