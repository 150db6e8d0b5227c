"""The forward scan.

A group of programs carries a tile of batch rows through all the steps. Each program of the group owns
some slices of the cells, and some of the state's columns:

    publish own columns of the initial state
    for each step:
        barrier, during which the input's share of the gates is loaded
        gates += whole state @ own rows of weight_hh.T
        update own cells, and publish their o * tanh(c)
        with a projection:
            barrier
            own columns of the state = whole o * tanh(c) @ own rows of weight_hr.T, and publish them
    write the final state and cell

Without a projection, o * tanh(c) is the state. `runtime.tiling` describes the launch modes.
"""

import triton
import triton.language as tl

from fusedrnn.kernels.lstm.forward_gates import (
    ForwardBuffers,
    Sizes,
    load_flags,
    load_gate_inputs,
    load_state_mask,
    locate,
    publish_state,
    update_cells,
    update_state,
)
from fusedrnn.kernels.runtime.barrier import arrive, wait
from fusedrnn.kernels.runtime.launch import AFTER_STEPS, BEFORE_STEPS
from fusedrnn.kernels.runtime.product import as_operand, load_exchanged, product, resident_weights
from fusedrnn.kernels.runtime.slices import (
    columns_of,
    copy_slices,
    load_tile,
    load_vectors,
    nth_slice,
    own_slice,
    slices_owned,
    store_tile,
)


@triton.jit
def _gate_rows(p: ForwardBuffers, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """A slice's rows of weight_hh, with the four gates of each cell side by side."""
    place = tl.arange(0, 4 * TILES.BLOCK_H)
    gate = tl.program_id(2) * 4 + place % 4
    row = (gate * TILES.H_SLICES + index) * TILES.BLOCK_H + place // 4
    return p.recurrent_ptr + row.to(tl.int64) * TILES.R_DEPTH


@triton.jit
def _projection_rows(p: ForwardBuffers, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    row = (tl.program_id(2) * TILES.R_SLICES + index) * TILES.BLOCK_R + tl.arange(0, TILES.BLOCK_R)
    return p.projection_ptr + row.to(tl.int64) * TILES.H_DEPTH


@triton.jit
def _before_steps(p: ForwardBuffers, carried: tl.tensor, present: tl.tensor, TILES: tl.constexpr) -> None:
    for turn in tl.range(slices_owned(TILES.R_SLICES, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        columns = columns_of(index, TILES.BLOCK_R, TILES)
        state = load_tile(p.initial_state_ptr, carried, present, columns, TILES.R)
        mask = load_state_mask(p, carried, present, columns, TILES.R)
        publish_state(p, carried, present, columns, state * mask, 0, TILES)
    if not TILES.RESIDENT:
        copy_slices(p.initial_state_ptr, p.state_ptr, carried, present, TILES.BLOCK_R, TILES.R, TILES)
        copy_slices(p.initial_cell_ptr, p.cell_ptr, carried, present, TILES.BLOCK_H, TILES.H, TILES)


@triton.jit
def _cell_phase(
    p: ForwardBuffers,
    now: tl.tuple,  # the tile's rows, the step, its flags, and the call's sizes
    weights: tl.tuple,
    own: tl.tuple,  # a resident program's gate inputs, biases and peepholes
    cell: tl.tensor,
    state: tl.tensor,
    mask: tl.tensor,
    decay: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tuple:
    """Returns the cell and the state that a resident program carries on."""
    H: tl.constexpr = TILES.H
    RECURRENT: tl.constexpr = TILES.RECURRENT
    rows, step, flags, sizes = now
    carried = tl.program_id(2).to(tl.int64) * sizes.B + rows
    whole_state = p.published_state_ptr + (carried * 2 + step % 2) * TILES.R_DEPTH, rows < sizes.B
    for turn in tl.range(slices_owned(TILES.H_SLICES, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        sums = product(weights, _gate_rows(p, index, TILES), load_exchanged, whole_state, RECURRENT)
        at, cells = locate(rows[:, None], step, flags, sizes), columns_of(index, TILES.BLOCK_H, TILES)
        if TILES.RESIDENT:
            inputs, bias, peephole = own
        else:
            inputs = load_gate_inputs(p, at, cells, H)
            bias, peephole = load_vectors(p.bias_ptr, cells, 4, H), load_vectors(p.peephole_ptr, cells, 3, H)
            cell = load_tile(p.cell_ptr, at.carried, at.present, cells, H)
            tl.debug_barrier()  # every warp must read the cell and the gates before one writes over them
        cell, hidden = update_cells(p, at, cells, sums, inputs, bias, peephole, cell, decay, TILES)
        if not TILES.RESIDENT:
            store_tile(p.cell_ptr, at.carried, at.present, cells, H, cell)
        if TILES.PROJECTED:
            hidden_ptr = p.published_hidden_ptr + at.carried * TILES.H_DEPTH + cells
            tl.store(hidden_ptr, as_operand(hidden, TILES.TF32), at.present & (cells < H))
        else:
            state = update_state(p, at, step, cells, hidden, state, mask, decay, TILES)
    return cell, state


@triton.jit
def _projection_phase(
    p: ForwardBuffers,
    now: tl.tuple,
    weights: tl.tuple,
    own_bias: tl.tuple,
    state: tl.tensor,
    mask: tl.tensor,
    decay: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    PROJECTION: tl.constexpr = TILES.PROJECTION
    rows, step, flags, sizes = now
    carried = tl.program_id(2).to(tl.int64) * sizes.B + rows
    whole_hidden = p.published_hidden_ptr + carried * TILES.H_DEPTH, rows < sizes.B
    for turn in tl.range(slices_owned(TILES.R_SLICES, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        output = product(weights, _projection_rows(p, index, TILES), load_exchanged, whole_hidden, PROJECTION)
        at, columns = locate(rows[:, None], step, flags, sizes), columns_of(index, TILES.BLOCK_R, TILES)
        if p.projection_bias_ptr is not None:
            bias = own_bias if TILES.RESIDENT else load_vectors(p.projection_bias_ptr, columns, 1, TILES.R)
            output += bias[0]
        state = update_state(p, at, step, columns, output, state, mask, decay, TILES)
    return state


@triton.jit(do_not_specialize=["T", "B", "start", "stop", "reverse", "first_step", "last_step", "phase"])
def lstm_forward_kernel(
    p: ForwardBuffers,
    T: tl.int32,
    B: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    reverse: tl.int32,
    decay: tl.float32,
    first_step: tl.int32,
    last_step: tl.int32,
    phase: tl.int32,  # the one phase that a stepwise launch runs
    TILES: tl.constexpr,
) -> None:
    H: tl.constexpr = TILES.H
    R: tl.constexpr = TILES.R
    RECURRENT: tl.constexpr = TILES.RECURRENT
    PROJECTION: tl.constexpr = TILES.PROJECTION
    program, sizes = tl.program_id(0), Sizes(T, B, start, stop, reverse)
    own_cells = columns_of(program, TILES.BLOCK_H, TILES)
    own_columns = columns_of(program, TILES.BLOCK_R, TILES)
    passed = tl.zeros((), tl.int64)

    # A resident program loads its weights here, and its state below. In the other launch modes the loops
    # load both for each slice, and the compiler drops these unused loads.
    recurrent = resident_weights(_gate_rows(p, own_slice(TILES.H_SLICES), TILES), RECURRENT)
    if TILES.PROJECTED:
        projection = resident_weights(_projection_rows(p, own_slice(TILES.R_SLICES), TILES), PROJECTION)
    own_bias = load_vectors(p.bias_ptr, own_cells, 4, H)
    own_peephole = load_vectors(p.peephole_ptr, own_cells, 3, H)
    own_projection_bias = load_vectors(p.projection_bias_ptr, own_columns, 1, R)

    # Hoisting addresses out of these loops spills registers, and pipelining them would read the
    # next step's state before its barrier.
    batch_tiles = tl.cdiv(B, TILES.BLOCK_B)
    for tile in tl.range(tl.program_id(1), batch_tiles, tl.num_programs(1), num_stages=1, disable_licm=True):
        rows = tile * TILES.BLOCK_B + tl.arange(0, TILES.BLOCK_B)
        carried, present = tl.program_id(2).to(tl.int64) * B + rows[:, None], rows[:, None] < B
        cell = load_tile(p.initial_cell_ptr, carried, present, own_cells, H)
        state = load_tile(p.initial_state_ptr, carried, present, own_columns, R)
        mask = load_state_mask(p, carried, present, own_columns, R)
        if TILES.COOPERATIVE or phase == BEFORE_STEPS:
            _before_steps(p, carried, present, TILES)

        for step in tl.range(first_step, last_step, num_stages=1, disable_licm=True):
            arrive(p.counters_ptr, TILES)
            ahead = locate(rows[:, None], step, 0, sizes)
            flags, own_inputs = load_flags(p, ahead), load_gate_inputs(p, ahead, own_cells, H)
            passed = wait(p.counters_ptr, passed, TILES)

            now = rows, step, flags, sizes
            if TILES.COOPERATIVE or phase == 0:
                own = own_inputs, own_bias, own_peephole
                cell, state = _cell_phase(p, now, recurrent, own, cell, state, mask, decay, TILES)
            if TILES.PROJECTED:
                arrive(p.counters_ptr, TILES)
                passed = wait(p.counters_ptr, passed, TILES)
                if TILES.COOPERATIVE or phase == 1:
                    state = _projection_phase(
                        p, now, projection, own_projection_bias, state, mask, decay, TILES
                    )

        if TILES.RESIDENT:
            store_tile(p.final_cell_ptr, carried, present, own_cells, H, cell)
            store_tile(p.final_state_ptr, carried, present, own_columns, R, state)
        elif TILES.COOPERATIVE or phase == AFTER_STEPS:
            tl.debug_barrier()  # other warps wrote the last step's cell and state
            copy_slices(p.cell_ptr, p.final_cell_ptr, carried, present, TILES.BLOCK_H, H, TILES)
            copy_slices(p.state_ptr, p.final_state_ptr, carried, present, TILES.BLOCK_R, R, TILES)
