"""The LSTM's launchers on a GPU. `records` gives the shapes."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedrnn.kernels.lstm.backward import lstm_backward_kernel
from fusedrnn.kernels.lstm.backward_gates import BackwardBuffers
from fusedrnn.kernels.lstm.forward import ForwardBuffers, lstm_forward_kernel
from fusedrnn.kernels.lstm.plan import Problem
from fusedrnn.kernels.lstm.records import BackwardResult, ForwardResult, Saved, Weights
from fusedrnn.kernels.lstm.tiles import Tiles
from fusedrnn.kernels.runtime.barrier import COUNTER_STRIDE
from fusedrnn.kernels.runtime.device import on_device, uses_tf32
from fusedrnn.kernels.runtime.launch import aligned, launch_scan
from fusedrnn.kernels.runtime.plan_choice import on_best_plan
from fusedrnn.kernels.runtime.tiling import Plan
from fusedrnn.kernels.runtime.workspace import Packing, Workspace
from fusedrnn.records.scan import NO_CLIP, ScanOptions


def forward_scan(
    gates: Tensor,
    state: Tensor,
    cell: Tensor,
    weights: Weights,
    flags: Tensor | None,
    state_mask: Tensor | None,
    options: ScanOptions,
) -> ForwardResult:
    """`gates` [D, T, B, 4H] is the input's share of the gates, and may be overwritten."""
    (D, T, B, _), R, H = gates.shape, state.shape[-1], cell.shape[-1]
    steps, projection = options.stop - options.start, weights.projection
    in_place = steps == T and gates.dtype == torch.float32
    saved = Saved(
        gates if in_place else gates.new_empty(D, steps, B, 4 * H, dtype=torch.float32),
        gates.new_empty(D, steps, B, H, dtype=torch.float32),
        gates.new_empty(D, steps, B, R),
    )
    result = ForwardResult(
        output=gates.new_empty(T, B, D * R),
        state=state.new_empty(D, B, R),
        cell=cell.new_empty(D, B, H),
        hidden=gates.new_empty(D, T, B, H) if projection is not None and projection.shape[1] > R else None,
        saved=saved,
    )
    projection_bias = None if weights.projection_bias is None else weights.projection_bias[:, :R]

    def run(plan: Plan) -> None:
        buffers = ForwardBuffers(
            gates_ptr=gates,
            bias_ptr=aligned(weights.bias),
            projection_bias_ptr=aligned(projection_bias),
            initial_state_ptr=aligned(state),
            initial_cell_ptr=aligned(cell),
            final_state_ptr=result.state,
            final_cell_ptr=result.cell,
            output_ptr=result.output,
            hidden_ptr=result.hidden,
            saved_gates_ptr=saved.gates if steps else None,
            saved_cell_ptr=saved.cell if steps else None,
            saved_state_ptr=saved.state if steps else None,
            **_set_up(plan, B, weights, flags, state_mask),
        )
        scalars = T, B, options.start, options.stop, int(options.reverse), float(options.decay)
        launch_scan(lstm_forward_kernel, plan, D, T, buffers, scalars)

    if B:
        with on_device(gates):
            problem = problem_of(False, D, B, H, R, projection is not None, gates.dtype)
            on_best_plan(run, problem, gates.device)
    return result


def backward_scan(
    grad_output: Tensor,
    grad_hidden: Tensor | None,
    grad_state: Tensor,
    grad_cell: Tensor,
    saved: Saved,
    weights: Weights,
    flags: Tensor | None,
    state_mask: Tensor | None,
    options: ScanOptions,
) -> BackwardResult:
    """`grad_output` is [steps, B, D * R]; `grad_state` and `grad_cell` enter each window's last step."""
    (D, steps, B, H), (_, N, R) = saved.cell.shape, grad_state.shape
    projected, windows = weights.projection is not None, options.windows()
    grad_gates = saved.state.new_empty(D, steps, B, 4 * H)
    grad_projection = saved.state.new_empty(D, steps, B, R) if projected else None
    hidden = saved.state.new_empty(D, steps, B, H) if projected else None

    def run(plan: Plan) -> BackwardBuffers:
        buffers = BackwardBuffers(
            grad_output_ptr=aligned(grad_output),
            grad_hidden_ptr=aligned(grad_hidden),
            gates_ptr=aligned(saved.gates),
            cell_ptr=aligned(saved.cell),
            grad_final_state_ptr=aligned(grad_state),
            grad_final_cell_ptr=aligned(grad_cell),
            grad_initial_state_ptr=grad_state.new_empty(D, N, R),
            grad_initial_cell_ptr=grad_cell.new_empty(D, N, H),
            grad_gates_ptr=grad_gates,
            grad_projection_ptr=grad_projection,
            hidden_ptr=hidden,
            **_set_up(plan, N, weights, flags, state_mask),
        )
        T = 0 if flags is None else flags.shape[1]  # the kernel needs T only to index the flags
        sizes = T, B, N, options.start, options.stop, windows.origin, windows.length, int(options.reverse)
        limits = float(options.decay), float(options.clip_threshold), float(options.zeroing_threshold)
        launch_scan(lstm_backward_kernel, plan, D, windows.length + 1, buffers, sizes + limits)
        return buffers

    grad_peephole = None
    if steps and B:
        with on_device(grad_gates):
            problem = problem_of(True, D, N, H, R, projected, grad_gates.dtype, options.clip_mode)
            done = on_best_plan(run, problem, grad_gates.device)
        grad_state, grad_cell = done.grad_initial_state_ptr, done.grad_initial_cell_ptr
        counts = done.counts_ptr.as_strided((D, 2, 3), (6, 3, 1))
        if weights.peephole is not None:
            grad_peephole = done.grad_peephole_ptr.as_strided((D, N, 3, H), (N * 3 * H, 3 * H, H, 1)).sum(1)
    else:
        grad_state, grad_cell = (
            x.clone(memory_format=torch.contiguous_format) for x in (grad_state, grad_cell)
        )
        counts = grad_gates.new_zeros(D, 2, 3, dtype=torch.int64)
        if weights.peephole is not None:
            grad_peephole = saved.cell.new_zeros(D, 3, H)
    grad_bias = grad_gates.sum((1, 2), dtype=torch.float32)
    return BackwardResult(
        grad_gates, grad_projection, hidden, grad_bias, grad_peephole, grad_state, grad_cell, counts
    )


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


def _set_up(
    plan: Plan, rows: int, weights: Weights, flags: Tensor | None, state_mask: Tensor | None
) -> dict[str, Any]:
    """The buffers that both scans take, and the workspace, by their names in the kernel."""
    recurrent, projection, peephole = weights.recurrent, weights.projection, weights.peephole
    outputs = 0 if projection is None else projection.shape[1]
    workspace = _workspace(plan, recurrent.shape[0], rows, outputs, peephole is not None, recurrent.dtype)
    packed, buffers = workspace.set_up([recurrent] if projection is None else [recurrent, projection])
    return buffers | {
        "recurrent_ptr": packed[0],
        "projection_ptr": None if projection is None else packed[1],
        "peephole_ptr": aligned(peephole),
        "flags_ptr": aligned(flags),
        "state_mask_ptr": aligned(state_mask),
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
