"""The backward scan. Its N rows are the B rows of every window, side by side.

Programs own slices as in the forward scan. The steps run from the last that forward computed to the first:

    for each step, and once more after the last:
        barrier
        own columns of grad_state = the previous step's whole grad_gates @ weight_hh
        to clip by norm:  barrier (*), then publish the norm of own slices
        barrier (*)
        clip grad_state and grad_cell, and go back through the projection
        with the split clip:  publish the norm of own cells' total gradient; barrier; clip that gradient
        publish grad_gates of own cells
    write the gradients of the initial state and cell

(*) Only where a program then reads what another one wrote: see `Tiles.NORM_PHASE` and `CELL_PHASE`.
A resident program loads a step's saved gates during the last barrier before it needs them.
"""

import triton
import triton.language as tl

from fusedrnn.kernels.lstm.backward_clip import (
    clip_factors,
    load_from_above,
    load_grad_state,
    load_total_grad_output,
    norm_phase,
    publish_cell_norm,
    split_cell_factor,
    total_grad_output,
)
from fusedrnn.kernels.lstm.backward_gates import (
    BackwardBuffers,
    SavedStep,
    StepRows,
    carry_back,
    load_saved,
    locate,
    other_gates,
    output_gate,
)
from fusedrnn.kernels.runtime.barrier import arrive, wait
from fusedrnn.kernels.runtime.flags import SKIP, SPLIT, VALUE
from fusedrnn.kernels.runtime.launch import AFTER_STEPS, BEFORE_STEPS
from fusedrnn.kernels.runtime.product import (
    along_batch,
    as_operand,
    load_exchanged,
    out_of_dot_layout,
    product,
    resident_weights,
)
from fusedrnn.kernels.runtime.row_norms import clamp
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
def _recurrent_rows(p: BackwardBuffers, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """`index` counts the SPLIT_K parts of each slice of the state. A part of a split product is one gate."""
    state_slice, part = index // TILES.SPLIT_K, index % TILES.SPLIT_K
    row = (tl.program_id(2) * TILES.R_SLICES + state_slice) * TILES.BLOCK_R + tl.arange(0, TILES.BLOCK_R)
    return p.recurrent_ptr + (row.to(tl.int64) * 4 + part) * TILES.H_DEPTH


@triton.jit
def _projection_rows(p: BackwardBuffers, index: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    row = (tl.program_id(2) * TILES.H_SLICES + index) * TILES.BLOCK_H + tl.arange(0, TILES.BLOCK_H)
    return p.projection_ptr + row.to(tl.int64) * TILES.R_DEPTH


@triton.jit
def _product_phase(
    p: BackwardBuffers,
    at: StepRows,
    published: tl.tuple,  # the start of each row of that step's grad_gates, and whether the row exists
    weights: tl.tuple,
    own_mask: tl.tensor,
    grad_state: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The gradient of the state that the step at `at` read. It is returned, or stored as partial sums."""
    RECURRENT: tl.constexpr = TILES.RECURRENT
    rows_ptr, exists = published
    PARTS: tl.constexpr = TILES.R_SLICES * TILES.SPLIT_K
    for turn in tl.range(slices_owned(PARTS, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        part, columns = index % TILES.SPLIT_K, columns_of(index // TILES.SPLIT_K, TILES.BLOCK_R, TILES)
        source = rows_ptr + part * TILES.H_DEPTH, exists
        sums = product(weights, _recurrent_rows(p, index, TILES), load_exchanged, source, RECURRENT)
        if p.state_mask_ptr is not None:
            if TILES.GRAD_STATE_IN_REGISTERS:
                sums *= own_mask
            else:
                sums *= load_tile(p.state_mask_ptr, at.masked, at.present, columns, TILES.R)
        if TILES.GRAD_STATE_IN_REGISTERS:
            grad_state = carry_back(at, out_of_dot_layout(sums), grad_state)
        else:
            # The rows are padded, so a thread can store four floats at once. It then needs fewer addresses.
            padded = index // TILES.SPLIT_K * TILES.BLOCK_R + tl.arange(0, TILES.BLOCK_R)[None, :]
            sums_ptr = p.grad_state_ptr + (at.carried * TILES.SPLIT_K + part) * TILES.R_SLICED + padded
            tl.store(sums_ptr, carry_back(at, sums, 0.0), (at.flags & SKIP) == 0)
    if TILES.OWNS_GRAD_STATE and not TILES.RESIDENT:
        tl.debug_barrier()  # this program's other warps read those sums before the next barrier
    return grad_state


@triton.jit
def _projection_operand(source: tl.tuple, columns: tl.tensor, PROJECTION: tl.constexpr) -> tl.tensor:
    """Every program forms the whole of this operand for itself, which saves a barrier.

    `source` is (p, at, clip, TILES). Triton cannot unpack a tuple that holds a constexpr, so it is indexed.
    """
    grad_output = load_total_grad_output(source[0], source[1], columns, source[2], source[3])
    return as_operand(grad_output, PROJECTION.TF32).to(source[0].projection_ptr.dtype.element_ty)


@triton.jit
def _cell_phase(
    p: BackwardBuffers,
    at: StepRows,
    operand_at: StepRows,  # `at`, laid along the batch axis of the projection's operand
    step: tl.tensor,
    projection: tl.tuple,
    own: tl.tuple,  # a resident program's saved step, gradient from above, and peepholes
    grad_state: tl.tensor,
    grad_cell: tl.tensor,
    limits: tl.tuple,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Returns the gradient of the cell that the step read or, with the split clip, that it wrote."""
    H: tl.constexpr = TILES.H
    PROJECTION: tl.constexpr = TILES.PROJECTION
    _, threshold, _ = limits
    own_saved, own_from_above, own_peephole = own
    state_factor, cell_factor = clip_factors(p, at, limits, TILES)

    for turn in tl.range(slices_owned(TILES.H_SLICES, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        cells = columns_of(index, TILES.BLOCK_H, TILES)
        if TILES.PROJECTED:
            factor = along_batch(tl.reshape(state_factor, (state_factor.shape[0],)), PROJECTION)
            rows_ptr, clip = _projection_rows(p, index, TILES), (factor, threshold)
            grad_hidden = product(
                projection, rows_ptr, _projection_operand, (p, operand_at, clip, TILES), PROJECTION
            )
            grad_hidden = out_of_dot_layout(grad_hidden)
        elif TILES.RESIDENT:
            if not TILES.GRAD_STATE_IN_REGISTERS:
                grad_state = load_grad_state(p, at.carried, at.present, cells, TILES)
            grad_hidden = total_grad_output(at, own_from_above, grad_state, (state_factor, threshold), TILES)
        else:
            grad_hidden = load_total_grad_output(p, at, cells, (state_factor, threshold), TILES)
        if TILES.RESIDENT:
            saved, peephole = own_saved, own_peephole
        else:
            saved, peephole = load_saved(p, at, cells, H), load_vectors(p.peephole_ptr, cells, 3, H)
            grad_cell = load_tile(p.grad_cell_ptr, at.carried, at.present, cells, H)

        total = grad_cell * cell_factor + output_gate(p, at, step, cells, saved, peephole, grad_hidden, TILES)
        if TILES.CLIP_MODE == SPLIT:
            publish_cell_norm(p, at, index, total, TILES)
            grad_cell = tl.where(at.live, total, grad_cell)
        else:
            if TILES.CLIP_MODE == VALUE:
                total = clamp(total, threshold)
            grad_read = other_gates(p, at, step, cells, saved, peephole, total, TILES)
            grad_cell = carry_back(at, grad_read, grad_cell)
        _store_grad_cell(p, at, cells, grad_cell, TILES)

    if TILES.PROJECTED:
        for turn in tl.range(slices_owned(TILES.R_SLICES, TILES), num_stages=1, disable_licm=True):
            index = nth_slice(turn)
            columns = columns_of(index, TILES.BLOCK_R, TILES)
            grad_output = load_total_grad_output(p, at, columns, (state_factor, threshold), TILES)
            store_tile(p.grad_projection_ptr, at.saved, at.present, columns, TILES.R, grad_output)
    return grad_cell


@triton.jit
def _store_grad_cell(
    p: BackwardBuffers, at: StepRows, cells: tl.tensor, grad_cell: tl.tensor, TILES: tl.constexpr
) -> None:
    if not TILES.RESIDENT:
        tl.debug_barrier()  # several warps may hold one element: all must read it before one writes it
        store_tile(p.grad_cell_ptr, at.carried, at.present, cells, TILES.H, grad_cell)


@triton.jit
def _split_clip_phase(
    p: BackwardBuffers,
    at: StepRows,
    step: tl.tensor,
    own_saved: SavedStep,
    own_peephole: tl.tuple,
    grad_cell: tl.tensor,
    limits: tl.tuple,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Clip the cell's total gradient, and go on to the three gates behind it."""
    H: tl.constexpr = TILES.H
    factor = split_cell_factor(p, at, limits, TILES)
    for turn in tl.range(slices_owned(TILES.H_SLICES, TILES), num_stages=1, disable_licm=True):
        index = nth_slice(turn)
        cells = columns_of(index, TILES.BLOCK_H, TILES)
        if TILES.RESIDENT:
            saved, peephole = own_saved, own_peephole
        else:
            saved, peephole = load_saved(p, at, cells, H), load_vectors(p.peephole_ptr, cells, 3, H)
            grad_cell = load_tile(p.grad_cell_ptr, at.carried, at.present, cells, H)
        grad_read = other_gates(p, at, step, cells, saved, peephole, grad_cell * factor, TILES)
        grad_cell = carry_back(at, grad_read, grad_cell)
        _store_grad_cell(p, at, cells, grad_cell, TILES)
    return grad_cell


@triton.jit
def _before_steps(p: BackwardBuffers, carried: tl.tensor, exists: tl.tensor, TILES: tl.constexpr) -> None:
    """Put the incoming gradients in the workspace. The state's becomes the first of its partial sums."""
    R: tl.constexpr = TILES.R
    if not TILES.RESIDENT:
        copy_slices(p.grad_final_cell_ptr, p.grad_cell_ptr, carried, exists, TILES.BLOCK_H, TILES.H, TILES)
    if not TILES.GRAD_STATE_IN_REGISTERS:
        for turn in tl.range(slices_owned(TILES.NARROW_R_SLICES, TILES), num_stages=1):
            columns = columns_of(nth_slice(turn), TILES.BLOCK_H, TILES)
            grad_state = load_tile(p.grad_final_state_ptr, carried, exists, columns, R)
            store_tile(p.grad_state_ptr, carried * TILES.SPLIT_K, exists, columns, TILES.R_SLICED, grad_state)


@triton.jit
def _after_steps(p: BackwardBuffers, carried: tl.tensor, exists: tl.tensor, TILES: tl.constexpr) -> None:
    """Write those gradients of the initial state and cell that are in the workspace."""
    R: tl.constexpr = TILES.R
    if not TILES.RESIDENT:
        copy_slices(p.grad_cell_ptr, p.grad_initial_cell_ptr, carried, exists, TILES.BLOCK_H, TILES.H, TILES)
    if not TILES.GRAD_STATE_IN_REGISTERS:
        for turn in tl.range(slices_owned(TILES.NARROW_R_SLICES, TILES), num_stages=1):
            columns = columns_of(nth_slice(turn), TILES.BLOCK_H, TILES)
            grad_state = load_grad_state(p, carried, exists, columns, TILES)
            store_tile(p.grad_initial_state_ptr, carried, exists, columns, R, grad_state)


@triton.jit(
    do_not_specialize=[
        "T",
        "B",
        "N",
        "start",
        "stop",
        "origin",
        "length",
        "reverse",
        "first_step",
        "last_step",
        "phase",
    ]
)
def lstm_backward_kernel(
    p: BackwardBuffers,
    T: tl.int32,
    B: tl.int32,
    N: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    origin: tl.int32,  # the time at which the first window begins
    length: tl.int32,  # the steps in a window
    reverse: tl.int32,
    decay: tl.float32,
    clip_threshold: tl.float32,
    zeroing_threshold: tl.float32,
    first_step: tl.int32,
    last_step: tl.int32,
    phase: tl.int32,  # the one phase that a stepwise launch runs
    TILES: tl.constexpr,
) -> None:
    H: tl.constexpr = TILES.H
    RECURRENT: tl.constexpr = TILES.RECURRENT
    PROJECTION: tl.constexpr = TILES.PROJECTION
    sizes = T, B, N, start, stop, origin, length, reverse
    limits = decay, clip_threshold, zeroing_threshold
    d, own_cells = tl.program_id(2).to(tl.int64), columns_of(tl.program_id(0), TILES.BLOCK_H, TILES)
    passed = tl.zeros((), tl.int64)

    # As in the forward scan, only a resident program uses what is loaded outside the loops over slices.
    recurrent = resident_weights(
        _recurrent_rows(p, own_slice(TILES.R_SLICES * TILES.SPLIT_K), TILES), RECURRENT
    )
    projection = ()
    if TILES.PROJECTED:
        projection = resident_weights(_projection_rows(p, own_slice(TILES.H_SLICES), TILES), PROJECTION)
    peephole = load_vectors(p.peephole_ptr, own_cells, 3, H)

    # These loops must be neither hoisted from nor pipelined, as in the forward scan.
    batch_tiles = tl.cdiv(N, TILES.BLOCK_B)
    for tile in tl.range(tl.program_id(1), batch_tiles, tl.num_programs(1), num_stages=1, disable_licm=True):
        rows = tile * TILES.BLOCK_B + tl.arange(0, TILES.BLOCK_B)
        carried, exists = d * N + rows[:, None], rows[:, None] < N
        grad_cell = load_tile(p.grad_final_cell_ptr, carried, exists, own_cells, H)
        grad_state = load_tile(p.grad_final_state_ptr, carried, exists, own_cells, TILES.R)
        mask = 1.0
        if p.state_mask_ptr is not None:
            mask = load_tile(p.state_mask_ptr, d * B + rows[:, None] % B, exists, own_cells, TILES.R)
        if TILES.COOPERATIVE or phase == BEFORE_STEPS:
            _before_steps(p, carried, exists, TILES)

        for step in tl.range(first_step, last_step, num_stages=1, disable_licm=True):
            arrive(p.counters_ptr, TILES)
            previous, at = locate(p, rows[:, None], step - 1, sizes), locate(p, rows[:, None], step, sizes)
            operand_at = locate(p, along_batch(rows, PROJECTION), step, sizes) if TILES.PROJECTED else at
            if TILES.CELL_PHASE == 0:
                saved = load_saved(p, at, own_cells, H)
                from_above = load_from_above(p, at, own_cells, TILES.R)
            passed = wait(p.counters_ptr, passed, TILES)

            if step > 0 and (TILES.COOPERATIVE or phase == 0):
                rows_ptr = p.published_gates_ptr + ((d * N + rows) * 2 + (step - 1) % 2) * (4 * TILES.H_DEPTH)
                grad_state = _product_phase(
                    p, previous, (rows_ptr, rows < N), recurrent, mask, grad_state, TILES
                )
            if TILES.NORM_PHASE > 0:
                arrive(p.counters_ptr, TILES)
                passed = wait(p.counters_ptr, passed, TILES)
            if TILES.CLIPS_BY_NORM:
                if TILES.COOPERATIVE or phase == TILES.NORM_PHASE:
                    norm_phase(p, at, grad_state, grad_cell, TILES)
            if TILES.CELL_PHASE > 0:
                arrive(p.counters_ptr, TILES)
                saved = load_saved(p, at, own_cells, H)
                from_above = load_from_above(p, at, own_cells, TILES.R)
                passed = wait(p.counters_ptr, passed, TILES)

            if step < length:
                if TILES.COOPERATIVE or phase == TILES.CELL_PHASE:
                    own = saved, from_above, peephole
                    grad_cell = _cell_phase(
                        p, at, operand_at, step, projection, own, grad_state, grad_cell, limits, TILES
                    )
                if TILES.CLIP_MODE == SPLIT:
                    arrive(p.counters_ptr, TILES)
                    passed = wait(p.counters_ptr, passed, TILES)
                    if TILES.COOPERATIVE or phase == TILES.CELL_PHASE + 1:
                        grad_cell = _split_clip_phase(p, at, step, saved, peephole, grad_cell, limits, TILES)

        if TILES.RESIDENT:
            store_tile(p.grad_initial_cell_ptr, carried, exists, own_cells, H, grad_cell)
        if TILES.GRAD_STATE_IN_REGISTERS:
            store_tile(p.grad_initial_state_ptr, carried, exists, own_cells, H, grad_state)
        if TILES.COOPERATIVE or phase == AFTER_STEPS:
            _after_steps(p, carried, exists, TILES)
