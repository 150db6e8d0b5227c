"""The gradients that the backward scan carries from step to step: their norms, and their clipping."""

import triton
import triton.language as tl

from fusedrnn.kernels.lstm.backward_gates import (
    BackwardBuffers,
    StepRows,
)
from fusedrnn.kernels.runtime.flags import BOUNDARY, JOINT, VALUE
from fusedrnn.kernels.runtime.row_norms import add_to_norm, clamp, clip_factor, combined_norm, publish_norm
from fusedrnn.kernels.runtime.slices import (
    columns_of,
    load_tile,
    nth_slice,
    slices_owned,
)
from fusedrnn.records import calls

CELL_CLIPPER, STATE_CLIPPER = tl.constexpr(calls.CELL_CLIPPER), tl.constexpr(calls.STATE_CLIPPER)
_CARRIED_NORMS, _CELL_TOTAL_NORMS = tl.constexpr(0), tl.constexpr(1)  # the two slots of `norms_ptr`


@triton.jit
def load_grad_state(
    p: BackwardBuffers, carried: tl.tensor, wanted: tl.tensor, columns: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    parts_ptr = p.grad_state_ptr + carried * (TILES.SPLIT_K * TILES.R_SLICED) + columns
    inside = wanted & (columns < TILES.R)
    total = tl.load(parts_ptr, inside, 0.0, cache_modifier=".cg")
    for part in tl.static_range(1, tl.constexpr(TILES.SPLIT_K)):
        total += tl.load(parts_ptr + part * TILES.R_SLICED, inside, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def load_from_above(p: BackwardBuffers, at: StepRows, columns: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """This stays in the output's dtype, because converting it here would wait for the load."""
    return tl.load(p.grad_output_ptr + at.output * R + columns, at.present & (columns < R), 0.0)


@triton.jit
def total_grad_output(
    at: StepRows, from_above: tl.tensor, grad_state: tl.tensor, clip: tl.tuple, TILES: tl.constexpr
) -> tl.tensor:
    """The gradient of the step's output: from the layer above, plus the clipped one from the next step."""
    factor, threshold = clip
    grad_state *= factor
    if TILES.CLIP_MODE == VALUE:
        grad_state = clamp(grad_state, threshold)
    return tl.where(at.live, from_above.to(tl.float32) + grad_state, 0.0)


@triton.jit
def load_total_grad_output(
    p: BackwardBuffers, at: StepRows, columns: tl.tensor, clip: tl.tuple, TILES: tl.constexpr
) -> tl.tensor:
    grad_state = load_grad_state(p, at.carried, at.present, columns, TILES)
    return total_grad_output(at, load_from_above(p, at, columns, TILES.R), grad_state, clip, TILES)


@triton.jit
def _norms(p: BackwardBuffers, at: StepRows, SLOT: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    return p.norms_ptr + (at.carried * 2 + SLOT) * TILES.NORMS_WIDTH


@triton.jit
def _count_and_clip(
    p: BackwardBuffers, at: StepRows, norm: tl.tensor, limits: tl.tuple, CLIPPER: tl.constexpr
) -> tl.tensor:
    """Each row's factor. Every program of the group works it out, and the first one counts."""
    counts_ptr = p.counts_ptr + (tl.program_id(2) * 2 + CLIPPER) * 3
    counted = at.live & (tl.program_id(0) == 0)
    return clip_factor(norm, limits, (at.flags & BOUNDARY) != 0, counts_ptr, counted)


@triton.jit
def norm_phase(
    p: BackwardBuffers, at: StepRows, grad_state: tl.tensor, grad_cell: tl.tensor, TILES: tl.constexpr
) -> None:
    for turn in tl.range(slices_owned(TILES.H_SLICES, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        cells = columns_of(index, TILES.BLOCK_H, TILES)
        norm = tl.zeros(at.carried.shape, tl.float32)
        if TILES.CLIP_MODE == JOINT:
            if not TILES.RESIDENT:
                grad_cell = load_tile(p.grad_cell_ptr, at.carried, at.present, cells, TILES.H)
            norm = add_to_norm(norm, tl.where(cells < TILES.H, grad_cell, 0.0))
        if not TILES.PROJECTED:
            if not TILES.GRAD_STATE_IN_REGISTERS:
                grad_state = load_grad_state(p, at.carried, at.present, cells, TILES)
            norm = add_to_norm(norm, tl.where(cells < TILES.H, grad_state, 0.0))
        publish_norm(_norms(p, at, _CARRIED_NORMS, TILES), at.exists, index, norm, TILES)


@triton.jit
def clip_factors(p: BackwardBuffers, at: StepRows, limits: tl.tuple, TILES: tl.constexpr) -> tl.tuple:
    """What decays and clips the gradients of the state and of the cell."""
    decay, _, _ = limits
    cell_factor = tl.full(at.carried.shape, decay, tl.float32)
    state_factor = cell_factor
    if TILES.CLIPS_BY_NORM:
        norm = combined_norm(_norms(p, at, _CARRIED_NORMS, TILES), at.exists, TILES)
        if TILES.PROJECTED:  # the state's partial sums were not complete in the norm phase
            for index in tl.range(TILES.NARROW_R_SLICES, num_stages=1, loop_unroll_factor=2):
                columns = columns_of(index, TILES.BLOCK_H, TILES)
                norm = add_to_norm(norm, load_grad_state(p, at.carried, at.present, columns, TILES))
        if TILES.CLIP_MODE == JOINT:
            state_factor = _count_and_clip(p, at, norm, limits, CELL_CLIPPER)
            cell_factor = state_factor
        else:
            state_factor = _count_and_clip(p, at, norm, limits, STATE_CLIPPER)
    return state_factor, cell_factor


@triton.jit
def publish_cell_norm(
    p: BackwardBuffers, at: StepRows, index: tl.tensor, grad_cell: tl.tensor, TILES: tl.constexpr
) -> None:
    """For the split clip: one slice's share of the norm of the cell's total gradient."""
    inside = columns_of(index, TILES.BLOCK_H, TILES) < TILES.H
    norm = add_to_norm(tl.zeros(at.carried.shape, tl.float32), tl.where(inside, grad_cell, 0.0))
    publish_norm(_norms(p, at, _CELL_TOTAL_NORMS, TILES), at.exists, index, norm, TILES)


@triton.jit
def split_cell_factor(p: BackwardBuffers, at: StepRows, limits: tl.tuple, TILES: tl.constexpr) -> tl.tensor:
    norm = combined_norm(_norms(p, at, _CELL_TOTAL_NORMS, TILES), at.exists, TILES)
    return _count_and_clip(p, at, norm, limits, CELL_CLIPPER)
