"""The hand-written LSTM as a kernel of the scan op: its scans, and the large products around them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.kernels.lstm.launch import backward_scan, forward_scan
from fusedrnn.kernels.runtime.matmul import matmul
from fusedrnn.records.calls import Layer, LayerInputs, Parameters, ScanCall, zero_states
from fusedrnn.records.scan import FROZEN, SKIP


def forward(call: ScanCall, keep: bool) -> list[Tensor]:
    """It saves the gates, the cell and the state of each step in the window, and its copies of weights."""
    given = cast(Layer, call.layer).take(call.inputs)
    (weights, copies), (D, _, R) = weights_of(call, given), given.states[0].shape
    gates = matmul(_as_rows(given.input, D), weights.weight_ih.expand(D, -1, -1).mT)
    done = forward_scan(call, given, weights, gates, keep)

    output = done.output_ptr
    if done.hidden_ptr is not None and weights.weight_hr is not None:
        # The projection's last P rows do not recur, so they run outside the scan.
        rest = matmul(done.hidden_ptr, weights.weight_hr[None, R:].mT).view(call.steps, call.rows, -1)
        if weights.bias_hr is not None:
            rest += weights.bias_hr[R:]
        if call.flags is not None:
            rest.masked_fill_((call.flags[0] & SKIP != 0).unsqueeze(2), 0)
        output = torch.cat([output, rest], -1)
    results = [done.final_state_ptr, done.final_cell_ptr, output]
    if done.saved_cell_ptr is None:
        return results + empty_results(call, keep)[3:] if keep else results
    return [*results, done.saved_gates_ptr, done.saved_cell_ptr, done.saved_state_ptr, *copies]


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
        results += [input.new_empty(D, steps * B, width, dtype=torch.float32) for width in (4 * H, H)]
        results += [input.new_empty(D, steps * B, R), *weights_of(call, given)[1]]
    return results


def weights_of(
    call: ScanCall, given: LayerInputs, saved: Iterator[Tensor] | None = None
) -> tuple[Parameters, list[Tensor]]:
    """The parameters as the kernels read them, and the copies of matrices and peepholes that this took.

    Two directions are stacked, and `bias_ih` is the sum of both biases. Backward needs no bias, and passes
    the copies that forward has `saved`.
    """
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, bias_hr, peephole = zip(*given.parameters, strict=True)
    copies: list[Tensor] = []

    def joined(tensors: Sequence[Any], dtype: torch.dtype) -> Any:
        if tensors[0] is None or (len(tensors) == 1 and tensors[0].dtype == dtype):
            return tensors[0]
        copies.append(next(saved) if saved else _stack(tensors).to(dtype).contiguous())
        return copies[-1]

    bias = projection_bias = None
    if not saved and (biases := [x for x in bias_ih + bias_hh if x is not None]):
        if len(biases) == len(bias_ih):
            bias = _stack(biases).float()
        elif len(biases) == 2:
            bias = biases[0].float() + biases[1]
        else:
            bias = torch.cat(biases).view(2, -1).sum(0, dtype=torch.float32)
    if not saved and bias_hr[0] is not None:
        projection_bias = _stack(bias_hr).float()
    matrices = joined(weight_ih, call.dtype), joined(weight_hh, call.dtype)
    projection, peepholes = joined(weight_hr, call.dtype), joined(peephole, given.states[1].dtype)
    return Parameters(*matrices, bias, None, projection, projection_bias, peepholes), copies


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(list(tensors))


def backward(
    call: ScanCall,
    grads: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    wanted: Sequence[bool],
    last: bool,
) -> list[Tensor]:
    """The parameters' gradients are those of `_gradient_names`, with a first axis for the directions."""
    layer, (start, stop, *_) = cast(Layer, call.layer), call.options
    given, (*wants_states, wants_input) = layer.take(call.inputs), wanted[:3]
    (T, B, inputs), (D, _, R) = given.input.shape, given.states[0].shape
    weights, _ = weights_of(call, given, iter(saved[3:]))
    *grad_states, grad_output = _with_zeros(call, given, grads)
    if ends := _window_ends(call, D):
        grad_states = [*map(ends.into_last_window, grad_states)]
    if ends and start == stop:  # no kernel runs, and only a row of no steps passes a gradient on
        found = [*map(ends.from_first_window, itertools.compress(grad_states, wants_states))]
        zeros = [x.zero_() for x in empty_gradients(call, wanted)[len(found) :]]
        return [grad_output.new_zeros(D, 2, 3, dtype=torch.int64), *found, *zeros]

    def in_window(sequence: Tensor) -> Tensor:
        return sequence if stop - start == T else sequence[start:stop]

    def live_rows(sequence: Tensor) -> Tensor:
        """The window as [D, steps * B, width]. Padding is replaced, since zero times NaN is NaN."""
        if call.flags is not None:
            sequence = torch.where((call.flags[0] & (SKIP | FROZEN) == 0).unsqueeze(2), sequence, 0)
        return _as_rows(in_window(sequence), D)

    # The projection's last P rows do not recur, so their part of the gradient is taken outside the scan.
    grad_rest = grad_hidden = None
    if weights.weight_hr is not None and weights.weight_hr.shape[-2] > R:
        grad_output, grad_rest = grad_output[..., :R], live_rows(grad_output[..., R:])
        grad_hidden = matmul(grad_rest, weights.weight_hr[None, R:])

    done = backward_scan(call, given, weights, saved, (*grad_states, in_window(grad_output), grad_hidden))
    found = list(itertools.compress((done.grad_initial_state_ptr, done.grad_initial_cell_ptr), wants_states))
    found, grad_gates = [*map(ends.from_first_window, found)] if ends else found, done.grad_gates_ptr
    if wants_input:
        by_direction = matmul(grad_gates, weights.weight_ih.expand(D, -1, -1))
        total = by_direction if D == 1 else torch.add(*by_direction.unbind())
        grad_input = total.view(stop - start, B, inputs)
        found.append(grad_input if stop - start == T else F.pad(grad_input, (0, 0, 0, 0, start, T - stop)))

    by_gate, grad_projection = grad_gates.mT, done.grad_projection_ptr
    grad_projection = grad_projection if grad_rest is None else torch.cat([grad_projection, grad_rest], -1)
    for name in _gradient_names(layer, tuple(wanted)):
        if name in ("weight_ih", "weight_hh"):
            found.append(matmul(by_gate, live_rows(given.input) if name == "weight_ih" else saved[2]))
        elif name == "weight_hr":
            found.append(matmul(grad_projection.mT, done.hidden_ptr))
        elif name == "peephole":
            _, N, H = grad_states[1].shape
            found.append(done.grad_peephole_ptr.as_strided((D, N, 3, H), (N * 3 * H, 3 * H, H, 1)).sum(1))
        else:
            found.append((grad_gates if name == "bias" else grad_projection).sum(1, dtype=torch.float32))
    return [done.counts_ptr.as_strided((D, 2, 3), (6, 3, 1)), *found]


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
    names, D, by_name = layer.parameters, layer.directions, {}
    own = dict(zip(names, call.inputs[-len(names) :], strict=True))
    for name, grad in zip(_gradient_names(layer, tuple(wanted)), found[count:], strict=True):
        if name != "bias":
            by_name[name] = (grad if grad.dtype == own[name].dtype else grad.to(own[name].dtype)).unbind()
            continue
        # Two `.grad`s must not share memory, or clipping would scale it twice.
        biases = [bias for bias in ("bias_ih", "bias_hh") if bias in own]
        copies = grad.expand(len(biases), -1, -1).to(own[biases[0]].dtype, copy=True).flatten(0, 1).unbind()
        by_name[biases[0]], by_name[biases[-1]] = copies[:D], copies[-D:]
    places = itertools.compress(itertools.product(range(D), names), wanted[-D * len(names) :])
    return [*found[:count], *[by_name[name][d] for d, name in places]]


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
