"""`saturation`, Kaldi's check for gates that are stuck open or shut. It runs rarely, so in plain PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.ops.rnn.call import cast, check_input
from fusedrnn.ops.scan.flags import GradWindow, Lengths, step_flags, window_bounds
from fusedrnn.records import scan
from fusedrnn.records.calls import Parameters, State
from fusedrnn.reference import rnn
from fusedrnn.reference import scan as loop

_IS_TANH = (False, False, True, False, True)  # for i, f, g, o and tanh(c)


class Saturation(NamedTuple):
    """The mean value and the mean slope of i, f, g, o and tanh(c) in each cell. Both are [5, H]."""

    value_avg: Tensor
    deriv_avg: Tensor

    @property
    def saturation(self) -> float:
        """0 if every sigmoid and tanh is at its steepest, and 1 if all are flat."""
        steepest = self.deriv_avg.new_tensor([1.0 if is_tanh else 0.25 for is_tanh in _IS_TANH])
        return 1 - (self.deriv_avg.mean(1) / steepest).mean().item()


@torch.no_grad()
def saturation(
    layer: LSTM | LSTMP,
    input: Tensor | PackedSequence,
    hx: State | None = None,
    *,
    lengths: Lengths = None,
    reset: Tensor | None = None,
    grad_window: GradWindow = None,
    first_frame_time: int = 0,
) -> dict[str, Saturation]:
    """Run `layer` once, without dropout, and describe the gates of each of its layers and directions.

    The arguments are those of its `forward`, and the keys are "l0", "l0_reverse" and so on. The means
    are over the rows inside `lengths` and `grad_window`.
    """
    if isinstance(layer, LSTM):
        call = layer._describe(input, hx, lengths, reset, grad_window)
    elif isinstance(layer, LSTMP) and isinstance(input, Tensor) and reset is None:
        call, lengths = layer._checked_call(input, hx, lengths, grad_window, first_frame_time)[0], None
    else:
        raise TypeError(
            "saturation takes fusedrnn's LSTM, or its LSTMP with a tensor and no reset; "
            f"got {type(layer).__module__}.{type(layer).__qualname__} and {type(input).__name__}"
        )
    x, lengths, reset = call.layout.time_major(lengths, reset)
    check_input(x, len(x), layer.input_size)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if call.hx is None:
        initial = [x.new_zeros(shape) for shape in call.state_shapes()]
    else:
        initial = [part.to(x.dtype) for part in call.layout.checked_state(call.hx, call.state_shapes())]
    reverse = [False, True] if len(call.layers[0]) == 2 else [call.reverse]
    flags = step_flags(x, lengths, reset, reverse) if call.flags is None else call.flags
    if flags is None:
        flags = x.new_zeros(len(reverse), *x.shape[:2], dtype=torch.uint8)
    start, stop = call.bounds or window_bounds(grad_window, len(x))
    flags = flags.clone()
    flags[:, :start] |= scan.FROZEN
    flags[:, stop:] |= scan.FROZEN

    results, states = {}, zip(*initial, strict=True)
    for index, directions in enumerate(call.layers):
        outputs = []
        for d, parameters in enumerate(directions):
            weights = Parameters(*(cast(weight, x.dtype) for weight in parameters))
            with torch.autocast(x.device.type, enabled=False):
                output, averages = _direction(x, next(states), weights, flags[d], reverse[d], call.decay)
            outputs.append(output)
            results[f"l{index}_reverse" if d else f"l{index}"] = averages
        x = torch.cat(outputs, -1)
    return results


def _direction(
    input: Tensor, hx: Any, weights: Parameters, flags: Tensor, reverse: bool, decay: float
) -> tuple[Tensor, Saturation]:
    """The output of one direction, and its averages over the rows that are neither skipped nor frozen."""
    counted = flags & (scan.SKIP | scan.FROZEN) == 0
    if not counted.any():
        raise ValueError("saturation needs at least one row inside lengths and grad_window")
    cell = rnn.Cell("LSTM", weights, decay=decay)

    def step(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        done = rnn.advance(cell, states, F.linear(inputs[0], weights.weight_ih, weights.bias_ih))
        return [*done.states, done.output, torch.stack(list(done.gates), 1)]

    *_, output, gates = loop.scan(step, hx, [input], flags, scan.ScanOptions(0, len(input), reverse), None)
    values, is_tanh = gates[counted], torch.tensor(_IS_TANH, device=input.device).unsqueeze(1)
    slopes = torch.where(is_tanh, 1 - values**2, values * (1 - values))
    return output, Saturation(values.mean(0), slopes.mean(0))
