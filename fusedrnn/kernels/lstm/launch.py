"""Launches the LSTM's two scans. Each returns its kernel's buffers, whose records give their shapes.

T is steps, B rows, D directions, H cells, R the state's width (H with no projection) and P the outputs that
do not recur. Gates are in PyTorch's order: i, f, g, o. `weights` is from `passes.weights_of`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.kernels.lstm.backward import lstm_backward_kernel
from fusedrnn.kernels.lstm.backward_gates import BackwardBuffers
from fusedrnn.kernels.lstm.forward import ForwardBuffers, lstm_forward_kernel
from fusedrnn.kernels.lstm.plan import Problem
from fusedrnn.kernels.lstm.tiles import Tiles
from fusedrnn.kernels.runtime.barrier import COUNTER_STRIDE
from fusedrnn.kernels.runtime.device import on_device, uses_tf32
from fusedrnn.kernels.runtime.launch import aligned, launch_scan
from fusedrnn.kernels.runtime.plan_choice import on_best_plan
from fusedrnn.kernels.runtime.tiling import Plan
from fusedrnn.kernels.runtime.workspace import Packing, Workspace
from fusedrnn.records.calls import LayerInputs, Parameters, ScanCall
from fusedrnn.records.scan import NO_CLIP


def forward_scan(
    call: ScanCall, given: LayerInputs, weights: Parameters, gates: Tensor, keep: bool
) -> ForwardBuffers:
    """`gates` [D, T * B, 4H] is the input's share of the gates, and may be overwritten."""
    (state, cell), T, options, projection = given.states, call.steps, call.options, weights.weight_hr
    (D, B, R), H, wide = state.shape, cell.shape[-1], torch.float32
    start, stop = (options.start, options.stop) if keep else (0, 0)
    steps, has_rest = stop - start, projection is not None and projection.shape[-2] > R
    saved_gates = gates if steps == T and gates.dtype == wide else None
    if steps and saved_gates is None:
        saved_gates = gates.new_empty(D, steps * B, 4 * H, dtype=wide)

    def run(plan: Plan) -> ForwardBuffers:
        buffers = ForwardBuffers(
            gates_ptr=gates,
            bias_ptr=aligned(weights.bias_ih),
            projection_bias_ptr=aligned(weights.bias_hr),
            initial_state_ptr=aligned(state),
            initial_cell_ptr=aligned(cell),
            final_state_ptr=state.new_empty(D, B, R),
            final_cell_ptr=cell.new_empty(D, B, H),
            output_ptr=gates.new_empty(T, B, D * R),
            hidden_ptr=gates.new_empty(D, T * B, H) if has_rest else None,
            saved_gates_ptr=saved_gates,
            saved_cell_ptr=gates.new_empty(D, steps * B, H, dtype=wide) if steps else None,
            saved_state_ptr=gates.new_empty(D, steps * B, R) if steps else None,
            **_set_up(plan, B, call, given, weights),
        )
        scalars = T, B, start, stop, int(options.reverse), float(options.decay)
        launch_scan(lstm_forward_kernel, plan, D, T, buffers, scalars)
        return buffers

    with on_device(gates):
        problem = problem_of(False, D, B, H, R, projection is not None, call.dtype)
        return on_best_plan(run, problem, gates.device)


def backward_scan(
    call: ScanCall, given: LayerInputs, weights: Parameters, saved: Sequence[Tensor], grads: Sequence[Any]
) -> BackwardBuffers:
    """`grads` has the gradients of each window's last state and cell, of the output, and of o * tanh(c)."""
    (gates, cell, state, *_), (grad_state, grad_cell, grad_output, grad_hidden) = saved, grads
    (D, tokens, H), (_, N, R), options = cell.shape, grad_state.shape, call.options
    projected, (origin, length, _) = weights.weight_hr is not None, options.windows()

    def run(plan: Plan) -> BackwardBuffers:
        buffers = BackwardBuffers(
            grad_output_ptr=aligned(grad_output),
            grad_hidden_ptr=aligned(grad_hidden),
            gates_ptr=aligned(gates),
            cell_ptr=aligned(cell),
            grad_final_state_ptr=aligned(grad_state),
            grad_final_cell_ptr=aligned(grad_cell),
            grad_initial_state_ptr=grad_state.new_empty(D, N, R),
            grad_initial_cell_ptr=grad_cell.new_empty(D, N, H),
            grad_gates_ptr=state.new_empty(D, tokens, 4 * H),
            grad_projection_ptr=state.new_empty(D, tokens, R) if projected else None,
            hidden_ptr=state.new_empty(D, tokens, H) if projected else None,
            **_set_up(plan, N, call, given, weights),
        )
        sizes = call.steps, call.rows, N, options.start, options.stop, origin, length, int(options.reverse)
        limits = float(options.decay), float(options.clip_threshold), float(options.zeroing_threshold)
        launch_scan(lstm_backward_kernel, plan, D, length + 1, buffers, sizes + limits)
        return buffers

    with on_device(cell):
        problem = problem_of(True, D, N, H, R, projected, call.dtype, options.clip_mode)
        return on_best_plan(run, problem, cell.device)


def problem_of(
    backward: bool,
    D: int,
    rows: int,
    H: int,
    R: int,
    projected: bool,
    dtype: torch.dtype,
    clip_mode: int = NO_CLIP,
) -> Problem:
    """Call this with the tensors' device current, since TF32 depends on the card."""
    return Problem(backward, D, rows, H, R, projected, dtype.itemsize, uses_tf32(dtype, "cudnn"), clip_mode)


def _set_up(plan: Plan, rows: int, call: ScanCall, given: LayerInputs, weights: Parameters) -> dict[str, Any]:
    """The buffers that both scans take, and the workspace, by their names in the kernel."""
    _, recurrent, _, _, projection, _, peephole = weights
    outputs = 0 if projection is None else projection.shape[-2]
    workspace = _workspace(plan, len(given.parameters), rows, outputs, peephole is not None, call.dtype)
    packed, buffers = workspace.set_up([recurrent] if projection is None else [recurrent, projection])
    return buffers | {
        "recurrent_ptr": packed[0],
        "projection_ptr": None if projection is None else packed[1],
        "peephole_ptr": aligned(peephole),
        "flags_ptr": aligned(call.flags),
        "state_mask_ptr": aligned(given.state_mask),
    }


@functools.lru_cache(maxsize=1024)
def _workspace(plan: Plan, D: int, rows: int, outputs: int, peephole: bool, dtype: torch.dtype) -> Workspace:
    """`ForwardBuffers` and `BackwardBuffers` say what each buffer holds. `outputs` is R + P."""
    tiles: Tiles = plan.tiles
    H, R, wide = tiles.H, tiles.R, torch.float32
    zeroed: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    if tiles.BACKWARD:
        # The backward op returns the counts as a view. They come first, since a compiler expects no offset.
        zeroed["counts_ptr"] = (D, 2, 3), torch.int64
        zeroed["published_gates_ptr"] = (D, rows, 2, 4, tiles.H_DEPTH), dtype
        if peephole:
            zeroed["grad_peephole_ptr"] = (D, rows, 3, H), wide
        if tiles.CLIPS_BY_NORM:
            zeroed["norms_ptr"] = (D, rows, 2, tiles.NORMS_WIDTH), wide
        if not tiles.GRAD_STATE_IN_REGISTERS:
            zeroed["grad_state_ptr"] = (D, rows, tiles.SPLIT_K, tiles.R_SLICED), wide
        if not tiles.RESIDENT:
            zeroed["grad_cell_ptr"] = (D, rows, H), wide
    else:
        zeroed["published_state_ptr"] = (D, rows, 2, tiles.R_DEPTH), dtype
        if tiles.PROJECTED:
            zeroed["published_hidden_ptr"] = (D, rows, tiles.H_DEPTH), dtype
        if not tiles.RESIDENT:
            zeroed["state_ptr"], zeroed["cell_ptr"] = ((D, rows, R), wide), ((D, rows, H), wide)
    zeroed["counters_ptr"] = (D, plan.groups, COUNTER_STRIDE.value), torch.int64
    return Workspace(D, _packings(tiles, outputs), zeroed)


def _packings(tiles: Tiles, outputs: int) -> list[Packing]:
    """weight_hh and the first R rows of weight_hr, padded to whole slices and whole chunks."""
    H, R, transposed = tiles.H, tiles.R, tiles.BACKWARD
    H_sliced, R_sliced = tiles.H_SLICES * tiles.BLOCK_H, tiles.R_SLICED
    recurrent = (tiles.H_DEPTH, R_sliced) if transposed else (H_sliced, tiles.R_DEPTH)
    projection = (tiles.R_DEPTH, H_sliced) if transposed else (R_sliced, tiles.H_DEPTH)
    packings = [Packing(4, H, R, *recurrent, STORED_ROWS=H, TRANSPOSED=transposed, TF32=tiles.TF32)]
    if tiles.PROJECTED:
        packings.append(
            Packing(1, R, H, *projection, STORED_ROWS=outputs, TRANSPOSED=transposed, TF32=tiles.TF32)
        )
    return packings
