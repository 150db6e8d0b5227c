"""`saturation`, Kaldi's check for gates that are stuck open or shut. It runs rarely, so in plain PyTorch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import scan
from fusedrnn.lstm_types import State
from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.ops.flags import GradWindow, Lengths, step_flags, window_bounds
from fusedrnn.ops.stack_call import Parameters, cast, check_input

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
    skip, clear, frozen = ((flags & bit != 0).unsqueeze(-1) for bit in (scan.SKIP, scan.CLEAR, scan.FROZEN))
    counted = ~(skip | frozen)
    if not counted.any():
        raise ValueError("saturation needs at least one row inside lengths and grad_window")
    r, c = hx
    w_i, w_f, w_o = (0, 0, 0) if weights.peephole is None else weights.peephole.unbind()
    is_tanh = torch.tensor(_IS_TANH, device=input.device).view(5, 1, 1)
    sums, outputs = c.new_zeros(2, 5, c.shape[-1]), list(input)
    for t in reversed(range(len(input))) if reverse else range(len(input)):
        r_read, c_read = r.where(~clear[t], 0), c.where(~clear[t], 0)
        a = F.linear(input[t], weights.weight_ih, weights.bias_ih)
        a_i, a_f, a_g, a_o = (a + F.linear(r_read, weights.weight_hh, weights.bias_hh)).chunk(4, -1)
        i, f, g = (a_i + w_i * c_read).sigmoid(), (a_f + w_f * c_read).sigmoid(), a_g.tanh()
        cell = f * c_read + i * g
        o = (a_o + w_o * cell).sigmoid()
        y = o * cell.tanh()
        y = y if weights.weight_hr is None else F.linear(y, weights.weight_hr, weights.bias_hr)
        outputs[t] = y.where(~skip[t], 0)
        r, c = r.where(skip[t], decay * y[:, : r.shape[-1]]), c.where(skip[t], decay * cell)

        values = torch.stack([i, f, g, o, cell.tanh()])
        slopes = torch.where(is_tanh, 1 - values**2, values * (1 - values))
        sums += torch.stack([values, slopes]).where(counted[t], 0).sum(2)
    return torch.stack(outputs), Saturation(*sums / counted.sum())
