"""The backward scan. Its N rows are the B rows of every window, side by side.

The grid is as in the forward scan. A step has up to four phases, numbered by `Tiles`:

product  the state's gradient, from the gates' gradients of the step before; in PARTS partial sums
norm     each slice's share of the norm that clipping needs
cell     the clip, the projection's transpose, and the gates' gradients
finish   the split clip only: the norm of the cell's total gradient, and the three gates behind it
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusedrnn import scan
from fusedrnn.kernels.clip import add_to_norm, clamp, clip_factor, combined_norm
from fusedrnn.kernels.recurrence import (
    BOUNDARY,
    CLEAR,
    FROZEN,
    SKIP,
    as_operand,
    barrier,
    exchanged,
    hold,
    product,
    tanh,
)

JOINT, SPLIT, VALUE = tl.constexpr(scan.JOINT), tl.constexpr(scan.SPLIT), tl.constexpr(scan.VALUE)
CELL_CLIPPER, STATE_CLIPPER = tl.constexpr(scan.CELL_CLIPPER), tl.constexpr(scan.STATE_CLIPPER)


class BackwardBuffers(NamedTuple):
    """All contiguous. A primed size is padded to whole tiles, with zeros. S is stop - start."""

    grad_output_ptr: Any  # [S, B, D, R]
    grad_hidden_ptr: Any  # [D, S, B, H] or None
    gates_ptr: Any  # [D, S, B, 4H]
    cell_ptr: Any  # [D, S, B, H]
    recurrent_ptr: Any  # [D, R', 4, H']
    projection_ptr: Any  # [D, H', R'] or None
    peephole_ptr: Any  # [D, 3, H] or None
    flags_ptr: Any  # [D, T, B] or None
    state_mask_ptr: Any  # [D, B, R] or None
    grad_state_ptr: Any  # [D, N, PARTS, R]  in and out, float32
    grad_cell_ptr: Any  # [D, N, H]  in and out, float32
    grad_gates_ptr: Any  # [D, S, B, 4H]
    grad_projection_ptr: Any  # [D, S, B, R] or None
    hidden_ptr: Any  # [D, S, B, H] or None
    grad_peephole_ptr: Any  # [D, N, 3, H] zeros, or None
    counts_ptr: Any  # [D, 2, 3] zeros
    operands_ptr: Any  # [2, D, N', 4, H']  the gates' gradients, for even and odd steps
    norms_ptr: Any  # [D, N', 2, H_SLICES]  of the carried gradient, and of the cell's total one
    counters_ptr: Any  # [D, groups, 16] zeros, each on a cache line of its own


class _Rows(NamedTuple):
    """A batch tile at one step. Offsets count rows, are 64-bit, and are [BLOCK_B, 1]."""

    present: Any  # the row has a place among the saved steps
    live: Any  # and a gradient
    flags: Any
    carried: Any  # in [D, N]
    saved: Any  # in [D, S, B]
    output: Any  # in [S, B, D]
    masked: Any  # in [D, B]


@triton.jit
def _locate(p: BackwardBuffers, rows: tl.tensor, step: tl.tensor, sizes: tl.tuple) -> _Rows:
    T, B, N, start, stop, origin, length, reverse = sizes
    d, b = tl.program_id(2).to(tl.int64), rows % B
    t = origin + rows // B * length + tl.where((reverse != 0) | (d == 1), step, length - 1 - step)
    present = (rows < N) & (t >= start) & (t < stop)
    flags = tl.where(present, 0, SKIP)
    if p.flags_ptr is not None:
        flags = tl.load(p.flags_ptr + (d * T + t) * B + b, present, SKIP).to(tl.int32)
    slot = (t - start).to(tl.int64) * B + b
    live = (flags & (SKIP | FROZEN)) == 0
    saved = d * (stop - start) * B + slot
    return _Rows(present, live, flags, d * N + rows, saved, slot * tl.num_programs(2) + d, d * B + b)


@triton.jit
def _recurrent_rows(p: BackwardBuffers, piece: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    row = (tl.program_id(2) * TILES.R_SLICES + piece // TILES.PARTS) * TILES.BLOCK_R + tl.arange(
        0, TILES.BLOCK_R
    )
    return p.recurrent_ptr + (row.to(tl.int64) * 4 + piece % TILES.PARTS) * TILES.H_DEPTH


@triton.jit
def _projection_rows(p: BackwardBuffers, piece: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    row = (tl.program_id(2) * TILES.H_SLICES + piece) * TILES.BLOCK_H + tl.arange(0, TILES.BLOCK_H)
    return p.projection_ptr + row.to(tl.int64) * TILES.R_DEPTH


@triton.jit
def _pass_back(
    p: BackwardBuffers,
    at: _Rows,
    held: tl.tuple,
    operand_ptr: tl.tensor,
    piece: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """One partial sum, for one slice, of the gradient of the state that the step read."""
    part = piece % TILES.PARTS  # of one, or of four, and then a gate
    weights_ptr, source_ptr = _recurrent_rows(p, piece, TILES), operand_ptr + part * TILES.H_DEPTH
    value = product(held, weights_ptr, exchanged, source_ptr, 4 * TILES.H_DEPTH // TILES.PARTS, TILES)
    columns = piece // TILES.PARTS * TILES.BLOCK_R + tl.arange(0, TILES.BLOCK_R)[None, :]
    inside = ((at.flags & SKIP) == 0) & (columns < TILES.R)
    if p.state_mask_ptr is not None:
        value *= tl.load(p.state_mask_ptr + at.masked * TILES.R + columns, inside, 0.0)
    value = tl.where((at.flags & (CLEAR | FROZEN)) == 0, value, 0.0)
    tl.store(p.grad_state_ptr + (at.carried * TILES.PARTS + part) * TILES.R + columns, value, inside)


@triton.jit
def _grad_state(p: BackwardBuffers, at: _Rows, columns: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    parts_ptr, inside = (
        p.grad_state_ptr + at.carried * (TILES.PARTS * TILES.R) + columns,
        at.live & (columns < TILES.R),
    )
    value = tl.load(parts_ptr, inside, 0.0, cache_modifier=".cg")
    for part in tl.static_range(1, tl.constexpr(TILES.PARTS)):
        value += tl.load(parts_ptr + part * TILES.R, inside, 0.0, cache_modifier=".cg")
    return value


@triton.jit
def _grad_output(
    p: BackwardBuffers, at: _Rows, columns: tl.tensor, clip: tl.tuple, TILES: tl.constexpr
) -> tl.tensor:
    """The gradient of the step's output: from above, plus the clipped one from the next step."""
    factor, threshold = clip
    carried = _grad_state(p, at, columns, TILES) * factor
    if TILES.CLIP_MODE == VALUE:
        carried = clamp(carried, threshold)
    above = tl.load(p.grad_output_ptr + at.output * TILES.R + columns, at.live & (columns < TILES.R), 0.0)
    return above.to(tl.float32) + carried


@triton.jit
def _projection_operand(source: tl.tuple, columns: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Every program forms all of this for itself, which saves a barrier."""
    p, at, clip = source
    value = _grad_output(p, at, columns[None, :], clip, TILES)
    return as_operand(value, TILES.TF32).to(p.projection_ptr.dtype.element_ty)


@triton.jit
def _saved(p: BackwardBuffers, at: _Rows, cells: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """The gates i, f and g, and the cell that the step read."""
    gates_ptr, inside = p.gates_ptr + at.saved * (4 * H) + cells, at.live & (cells < H)
    i, f = tl.load(gates_ptr, inside, 0.0), tl.load(gates_ptr + H, inside, 0.0)
    return (
        i,
        f,
        tl.load(gates_ptr + 2 * H, inside, 0.0),
        tl.load(p.cell_ptr + at.saved * H + cells, inside, 0.0),
    )


@triton.jit
def _write_gate(
    p: BackwardBuffers,
    at: _Rows,
    next_ptr: tl.tensor,
    cells: tl.tensor,
    grad: tl.tensor,
    GATE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    grad = tl.where(at.live, grad, 0.0)
    tl.store(next_ptr[:, None] + GATE * TILES.H_DEPTH + cells, as_operand(grad, TILES.TF32), cells < TILES.H)
    tl.store(p.grad_gates_ptr + (at.saved * 4 + GATE) * TILES.H + cells, grad, at.present & (cells < TILES.H))


@triton.jit
def _through_peephole(
    p: BackwardBuffers,
    at: _Rows,
    cells: tl.tensor,
    grad: tl.tensor,
    cell: tl.tensor,
    INDEX: tl.constexpr,
    H: tl.constexpr,
) -> tl.tensor:
    """Add to one peephole's gradient, and return what it passes to the cell."""
    # Only this program adds here, once a step, so the order is fixed. An atomic needs no round trip.
    total_ptr = p.grad_peephole_ptr + (at.carried * 3 + INDEX) * H + cells
    tl.atomic_add(total_ptr, grad * cell, at.live & (cells < H), sem="relaxed")
    return grad * tl.load(p.peephole_ptr + (tl.program_id(2) * 3 + INDEX) * H + cells, cells < H, 0.0)


@triton.jit
def _output_gate(
    p: BackwardBuffers,
    at: _Rows,
    next_ptr: tl.tensor,
    cells: tl.tensor,
    cell: tl.tensor,
    grad_hidden: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Write the output gate's gradient, and return what the output passes to the cell."""
    H: tl.constexpr = TILES.H
    o, squashed = (
        tl.load(p.gates_ptr + (at.saved * 4 + 3) * H + cells, at.live & (cells < H), 0.0),
        tanh(cell),
    )
    if p.grad_hidden_ptr is not None:
        grad_hidden += tl.load(p.grad_hidden_ptr + at.saved * H + cells, at.live & (cells < H), 0.0).to(
            tl.float32
        )
    if TILES.PROJECTED:
        tl.store(p.hidden_ptr + at.saved * H + cells, o * squashed, at.present & (cells < H))
    grad_o = grad_hidden * squashed * o * (1.0 - o)
    _write_gate(p, at, next_ptr, cells, grad_o, 3, TILES)
    grad_cell = grad_hidden * o * (1.0 - squashed * squashed)
    if p.peephole_ptr is not None:
        grad_cell += _through_peephole(p, at, cells, grad_o, cell, 2, H)
    return grad_cell


@triton.jit
def _other_gates(
    p: BackwardBuffers,
    at: _Rows,
    next_ptr: tl.tensor,
    cells: tl.tensor,
    saved: tl.tuple,
    grad: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """From the cell's total gradient, write those of the other gates and of the cell that the step read."""
    i, f, g, read = saved
    grad_i, grad_f = grad * g * i * (1.0 - i), grad * read * f * (1.0 - f)
    _write_gate(p, at, next_ptr, cells, grad_i, 0, TILES)
    _write_gate(p, at, next_ptr, cells, grad_f, 1, TILES)
    _write_gate(p, at, next_ptr, cells, grad * i * (1.0 - g * g), 2, TILES)
    grad *= f
    if p.peephole_ptr is not None:
        grad += _through_peephole(p, at, cells, grad_i, read, 0, TILES.H)
        grad += _through_peephole(p, at, cells, grad_f, read, 1, TILES.H)
    grad = tl.where((at.flags & (CLEAR | FROZEN)) == 0, grad, 0.0)
    tl.debug_barrier()  # several warps may hold one element: all must read it before one writes it
    tl.store(
        p.grad_cell_ptr + at.carried * TILES.H + cells, grad, ((at.flags & SKIP) == 0) & (cells < TILES.H)
    )


@triton.jit
def _grad_cell(p: BackwardBuffers, at: _Rows, cells: tl.tensor, H: tl.constexpr) -> tl.tensor:
    return tl.load(p.grad_cell_ptr + at.carried * H + cells, at.live & (cells < H), 0.0)


@triton.jit
def _factor(
    p: BackwardBuffers, at: _Rows, norm: tl.tensor, limits: tl.tuple, CLIPPER: tl.constexpr
) -> tl.tensor:
    counts_ptr = p.counts_ptr + (tl.program_id(2) * 2 + CLIPPER) * 3
    return clip_factor(
        norm, limits, (at.flags & BOUNDARY) != 0, counts_ptr, at.live & (tl.program_id(0) == 0)
    )


@triton.jit
def _norm_phase(p: BackwardBuffers, at: _Rows, norms_ptr: tl.tensor, TILES: tl.constexpr) -> None:
    for piece in tl.range(
        tl.program_id(0), TILES.H_SLICES, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        cells = piece * TILES.BLOCK_H + tl.arange(0, TILES.BLOCK_H)[None, :]
        norm = tl.zeros(norms_ptr.shape, tl.float32)
        if TILES.CLIP_MODE == JOINT:
            norm = add_to_norm(norm, _grad_cell(p, at, cells, TILES.H))
        if not TILES.PROJECTED:
            norm = add_to_norm(norm, _grad_state(p, at, cells, TILES))
        tl.store(norms_ptr + piece, norm)


@triton.jit
def _cell_phase(
    p: BackwardBuffers,
    at: _Rows,
    held: tl.tuple,
    next_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    limits: tl.tuple,
    TILES: tl.constexpr,
) -> None:
    decay, threshold, _ = limits
    cell_factor = tl.full(norms_ptr.shape, decay, tl.float32)
    state_factor = cell_factor
    if TILES.BY_NORM:
        norm = combined_norm(norms_ptr, TILES.H_SLICES)
        if TILES.PROJECTED:  # its partial sums were not complete in the phase before
            for k in tl.range(0, TILES.R, TILES.CHUNK, num_stages=1):
                norm = add_to_norm(norm, _grad_state(p, at, k + tl.arange(0, TILES.CHUNK)[None, :], TILES))
        state_factor = _factor(
            p, at, norm, limits, CELL_CLIPPER if TILES.CLIP_MODE == JOINT else STATE_CLIPPER
        )
        if TILES.CLIP_MODE == JOINT:
            cell_factor = state_factor
    clip = state_factor, threshold

    for piece in tl.range(
        tl.program_id(0), TILES.H_SLICES, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        cells = piece * TILES.BLOCK_H + tl.arange(0, TILES.BLOCK_H)[None, :]
        saved, grad = _saved(p, at, cells, TILES.H), _grad_cell(p, at, cells, TILES.H) * cell_factor
        if TILES.PROJECTED:
            weights_ptr = _projection_rows(p, piece, TILES)
            grad_hidden = product(held, weights_ptr, _projection_operand, (p, at, clip), TILES.R_DEPTH, TILES)
        else:
            grad_hidden = _grad_output(p, at, cells, clip, TILES)
        i, f, g, read = saved
        grad += _output_gate(p, at, next_ptr, cells, f * read + i * g, grad_hidden, TILES)
        if TILES.CLIP_MODE == SPLIT:
            norm_here = add_to_norm(
                tl.zeros(norms_ptr.shape, tl.float32), tl.where(cells < TILES.H, grad, 0.0)
            )
            tl.store(norms_ptr + TILES.H_SLICES + piece, norm_here)
            tl.debug_barrier()  # as in `_other_gates`
            tl.store(p.grad_cell_ptr + at.carried * TILES.H + cells, grad, at.live & (cells < TILES.H))
        else:
            if TILES.CLIP_MODE == VALUE:
                grad = clamp(grad, threshold)
            _other_gates(p, at, next_ptr, cells, saved, grad, TILES)

    if TILES.PROJECTED:
        for piece in tl.range(
            tl.program_id(0), TILES.R_SLICES, tl.num_programs(0), num_stages=1, disable_licm=True
        ):
            columns = piece * TILES.BLOCK_R + tl.arange(0, TILES.BLOCK_R)[None, :]
            value = _grad_output(p, at, columns, clip, TILES)
            tl.store(
                p.grad_projection_ptr + at.saved * TILES.R + columns, value, at.present & (columns < TILES.R)
            )


@triton.jit
def _finish_phase(
    p: BackwardBuffers,
    at: _Rows,
    next_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    limits: tl.tuple,
    TILES: tl.constexpr,
) -> None:
    factor = _factor(p, at, combined_norm(norms_ptr + TILES.H_SLICES, TILES.H_SLICES), limits, CELL_CLIPPER)
    for piece in tl.range(
        tl.program_id(0), TILES.H_SLICES, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        cells = piece * TILES.BLOCK_H + tl.arange(0, TILES.BLOCK_H)[None, :]
        grad = _grad_cell(p, at, cells, TILES.H) * factor
        _other_gates(p, at, next_ptr, cells, _saved(p, at, cells, TILES.H), grad, TILES)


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
        "first_phase",
        "last_phase",
    ]
)
def lstm_backward_kernel(
    p: BackwardBuffers,
    T: tl.int32,
    B: tl.int32,
    N: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    origin: tl.int32,  # of the windows
    length: tl.int32,  # of a window
    reverse: tl.int32,
    decay: tl.float32,
    clip_threshold: tl.float32,
    zeroing_threshold: tl.float32,
    first_phase: tl.int32,
    last_phase: tl.int32,
    TILES: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = TILES.R_SLICES * TILES.PARTS
    member, d = tl.program_id(0), tl.program_id(2).to(tl.int64)
    sizes, limits = (
        (T, B, N, start, stop, origin, length, reverse),
        (decay, clip_threshold, zeroing_threshold),
    )
    batch_tiles = tl.cdiv(N, TILES.BLOCK_B)
    padded_rows = batch_tiles.to(tl.int64) * TILES.BLOCK_B
    slot_size = tl.num_programs(2) * padded_rows * (4 * TILES.H_DEPTH)
    counter_ptr = p.counters_ptr + (d * tl.num_programs(1) + tl.program_id(1)) * 16
    passed = tl.zeros((), tl.int64)

    weights_ptr = _recurrent_rows(p, tl.minimum(member, PIECES - 1), TILES)
    recurrent = hold(weights_ptr, 4 * TILES.H_DEPTH // TILES.PARTS, TILES)
    projection = ()
    if TILES.PROJECTED:
        projection = hold(
            _projection_rows(p, tl.minimum(member, TILES.H_SLICES - 1), TILES), TILES.R_DEPTH, TILES
        )

    # No hoisting and no pipelining, as in the forward scan. One last product follows the last step.
    for tile in tl.range(tl.program_id(1), batch_tiles, tl.num_programs(1), num_stages=1, disable_licm=True):
        for phase in tl.range(first_phase, last_phase, num_stages=1, disable_licm=True):
            rows = tile * TILES.BLOCK_B + tl.arange(0, TILES.BLOCK_B)
            step, kind = phase // TILES.BACKWARD_PHASES, phase % TILES.BACKWARD_PHASES
            operands_ptr = p.operands_ptr + (d * padded_rows + rows) * (4 * TILES.H_DEPTH)
            if (kind == 0) & (step > 0):
                before, read_ptr = (
                    _locate(p, rows[:, None], step - 1, sizes),
                    operands_ptr + (step - 1) % 2 * slot_size,
                )
                for piece in tl.range(member, PIECES, tl.num_programs(0), num_stages=1, disable_licm=True):
                    _pass_back(p, before, recurrent, read_ptr, piece, TILES)
                tl.debug_barrier()  # this program may read those sums again in this phase
            if step < length:
                at, next_ptr = _locate(p, rows[:, None], step, sizes), operands_ptr + step % 2 * slot_size
                norms_ptr = p.norms_ptr + (d * padded_rows + rows[:, None]) * (2 * TILES.H_SLICES)
                if TILES.BY_NORM:
                    if kind == TILES.NORM_PHASE:
                        _norm_phase(p, at, norms_ptr, TILES)
                if kind == TILES.CELL_PHASE:
                    _cell_phase(p, at, projection, next_ptr, norms_ptr, limits, TILES)
                if TILES.CLIP_MODE == SPLIT:
                    if kind == TILES.CELL_PHASE + 1:
                        _finish_phase(p, at, next_ptr, norms_ptr, limits, TILES)
            if TILES.WAY != "stepwise":
                barrier(counter_ptr, passed)
                passed += 1
