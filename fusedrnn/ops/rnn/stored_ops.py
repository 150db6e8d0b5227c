"""The ops by which programs that versions 0.1 and 0.2 saved name an LSTM. They lead into the scan op."""

from typing import Any

import torch
from torch import Tensor

from fusedrnn.ops.library import register_composite
from fusedrnn.ops.limits import from_argument
from fusedrnn.ops.scan import op
from fusedrnn.records.calls import Layer, LayerInputs, Parameters, ScanCall
from fusedrnn.records.scan import ScanOptions


def _lstm(input: Tensor, state: Tensor, cell: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The weights have a first axis for the directions. The last three results were for backward alone."""
    weight_ih, weight_hh, bias, weight_hr, bias_hr, peephole, flags, state_mask, counts, *settings = rest
    *options, clip_threshold, zeroing_threshold, backend, keep = settings
    stacked = weight_ih, weight_hh, bias, None, weight_hr, bias_hr, peephole
    directions = [
        Parameters._make(None if x is None else x[d] for x in stacked) for d in range(len(weight_ih))
    ]
    given, (T, B, _) = LayerInputs((state, cell), input, (), state_mask, directions), input.shape
    thresholds = from_argument(clip_threshold), from_argument(zeroing_threshold)
    cut = ScanOptions._make([*options, *thresholds]).within(T)
    call = ScanCall(Layer.of("LSTM", given).text(), given.flat(), flags, T, B, cut, input.dtype, backend)
    state, cell, output = op.run_as_op(call, counts, keep and torch.is_grad_enabled())
    return output, state, cell, *(input.new_empty(0) for _ in range(3))


register_composite(
    "lstm(Tensor input, Tensor state, Tensor cell, Tensor weight_ih, Tensor weight_hh, Tensor? bias, "
    "Tensor? weight_hr, Tensor? bias_hr, Tensor? peephole, Tensor? flags, Tensor? state_mask, "
    "Tensor? counts, SymInt start, SymInt stop, bool reverse, SymInt bptt_steps, float decay, "
    "SymInt clip_mode, float clip_threshold, float zeroing_threshold, str backend, bool keep) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _lstm,
)
# The scan op checks its own kernels, so this one only gives the zero that a program adds to its state.
register_composite(
    "lstm_check(Tensor state, ScalarType dtype, SymInt[] layer, SymInt start, SymInt stop, "
    "SymInt bptt_steps) -> Tensor",
    lambda state, *_: state.new_zeros(()),
)
