"""`functional.lstm`: one layer and direction, without a module."""

import torch
from torch import Tensor

from fusedrnn.ops import options
from fusedrnn.ops.limits import GradScale
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.rnn import (
    choice,
    stacking,
    stored_ops,  # noqa: F401
)
from fusedrnn.ops.rnn.call import StackCall, check_input, check_parameters, differentiable, result_dtypes
from fusedrnn.ops.scan import ScanFunction, flags
from fusedrnn.ops.scan.layout import Layout, check_state
from fusedrnn.records.calls import Parameters, State

LSTMFunction = ScanFunction  # an LSTM is a step like any other


def lstm(
    input: Tensor,
    hx: State | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    *,
    weight_hr: Tensor | None = None,
    peephole: Tensor | None = None,
    reverse: bool = False,
    lengths: flags.Lengths = None,
    reset: Tensor | None = None,
    grad_window: flags.GradWindow = None,
    bptt_steps: int | None = DEFAULTS["bptt_steps"],
    clip_threshold: float | None = DEFAULTS["clip_threshold"],
    clip_mode: str = DEFAULTS["clip_mode"],
    grad_scale: GradScale = DEFAULTS["grad_scale"],
) -> tuple[Tensor, State]:
    """One layer and direction of `fusedrnn.LSTM`, whose options these are.

    `input` is [T, B, I] and `hx` is None or ([B, R], [B, H]), where R is H with no projection.
    `weight_ih` is [4H, I], `weight_hh` [4H, R], `bias` [4H], `weight_hr` [R, H] and `peephole` [3, H].
    Returns the output [T, B, R] and the last state, shaped like `hx`.
    """
    if input.dim() != 3:
        raise ValueError(f"lstm: Expected input to be 3D, got {input.dim()}D instead")
    if weight_ih.dim() != 2 or weight_hh.dim() != 2 or len(weight_hh) % 4 or 0 in weight_hh.shape:
        shapes = f"{list(weight_ih.shape)} and {list(weight_hh.shape)}"
        raise RuntimeError(f"Expected weight_ih [4H, I] and weight_hh [4H, R], got {shapes}")
    (T, B, _), H, R = input.shape, len(weight_hh) // 4, weight_hh.shape[1]
    if weight_hr is not None and weight_hr.shape != (R, H):
        raise RuntimeError(f"Expected weight_hr size {[R, H]}, got {list(weight_hr.shape)}")
    check_input(input, T, weight_ih.shape[1])
    parameters = Parameters(weight_ih, weight_hh, bias, weight_hr=weight_hr, peephole=peephole)
    result_dtypes(input, hx, parameters)  # PyTorch's own op would not say which tensor is at fault
    check_parameters(parameters, input.shape[-1], H, R)
    if hx is not None:
        check_state(hx, [(B, R), (B, H)])
        hx = hx[0].unsqueeze(0), hx[1].unsqueeze(0)
    clipping = {"clip_threshold": clip_threshold, "clip_mode": clip_mode, "grad_scale": grad_scale}
    steps = {"bptt_steps": bptt_steps, "lengths": lengths, "reset": reset, "grad_window": grad_window}
    is_square = weight_hr is not None and R == H
    call = StackCall(
        Layout(input, T, B),
        hx,
        [[parameters]],
        options.in_use({"peephole": peephole, **clipping, **steps}),
        training=torch.jit.is_tracing() or differentiable(input, *parameters),
        reverse=bool(reverse),
        native_obstacle="PyTorch's own LSTM has no square projection" if is_square else None,
    )
    output, (state, cell) = stacking.run(choice.choose(call).name, call)
    return output, (state[0].clone(), cell[0].clone())  # a view could not be detached in place
