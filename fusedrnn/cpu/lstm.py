"""The LSTM's launchers on a CPU. Everything is float32; `fusedrnn.scan` gives the shapes."""

from typing import Any

import torch
from torch import Tensor

from fusedrnn.cpu.lstm_backward import BackwardJob, backward
from fusedrnn.cpu.lstm_forward import ForwardJob, forward
from fusedrnn.cpu.matmul import matmul
from fusedrnn.cpu.memory import floats
from fusedrnn.cpu.product import PANEL, Matrix
from fusedrnn.scan import Backward, Forward, Options, Saved, Weights

__all__ = ["backward_scan", "forward_scan", "matmul"]

_WORK_PER_THREAD = 50_000  # multiply-adds in a step that repay one more thread at the barriers
_UNPACKED_STEPS = 2  # up to this many, packing all the weights first costs more than it saves


def forward_scan(
    gates: Tensor,
    state: Tensor,
    cell: Tensor,
    weights: Weights,
    flags: Tensor | None,
    state_mask: Tensor | None,
    options: Options,
) -> Forward:
    """`gates` [D, T, B, 4H] is the input's share of the gates, and is overwritten."""
    (D, T, B, _), R, H = gates.shape, state.shape[-1], cell.shape[-1]
    steps, projected = options.stop - options.start, weights.projection is not None
    state, cell = (x.clone(memory_format=torch.contiguous_format) for x in (state, cell))
    output = floats(T, B, D * R)
    # Zeros, because skipped rows are never written.
    hidden = (
        gates.new_zeros(D, T, B, H)
        if weights.projection is not None and weights.projection.shape[1] > R
        else None
    )
    saved = Saved(
        gates if steps == T else floats(D, steps, B, 4 * H), floats(D, steps, B, H), floats(D, steps, B, R)
    )

    sums_stride, packed = _stride(4 * _padded(H) + _padded(R)), T > _UNPACKED_STEPS
    calls = []
    for d in range(D):
        _, w_hh, bias, w_hr, b_hr, peephole = (_direction(w, d) for w in (None, *weights[1:]))
        job = ForwardJob(
            gates=gates[d],
            bias=gates.new_zeros(4 * H) if bias is None else bias,
            projection_bias=b_hr,
            peephole=peephole,
            flags=_direction(flags, d),
            state_mask=_direction(state_mask, d),
            state=state[d],
            cell=cell[d],
            output=output[..., d * R :],
            hidden=_direction(hidden, d),
            saved_gates=saved.gates[d],
            saved_cell=saved.cell[d],
            saved_state=saved.state[d],
            packed_recurrent=floats(4 * _padded(H), R) if packed else None,
            packed_projection=floats(_padded(R), H) if packed and projected else None,
            operands=floats(2, B, _stride(R)),
            cells_out=floats(B, _stride(H)),
            sums=floats(B, sums_stride),
            output_stride=D * R,
            operand_stride=_stride(R),
            cells_stride=_stride(H),
            sums_stride=sums_stride,
            projected_at=4 * _padded(H),
            T=T,
            B=B,
            H=H,
            R=R,
            start=options.start,
            stop=options.stop,
            reverse=options.reverse or d == 1,
            decay=options.decay,
        )
        calls.append((job, Matrix(w_hh, R, H, 4, 1, R), Matrix(w_hr, H, R, 1, 1, H)))
    if B:
        forward.side_by_side(calls, _threads(D, B, H, R))
    return Forward(output, state, cell, hidden, saved)


def backward_scan(
    grad_output: Tensor,
    grad_hidden: Tensor | None,
    grad_state: Tensor,
    grad_cell: Tensor,
    saved: Saved,
    weights: Weights,
    flags: Tensor | None,
    state_mask: Tensor | None,
    options: Options,
) -> Backward:
    """`grad_output` is [steps, B, D * R]; `grad_state` and `grad_cell` enter each window's last step."""
    (D, steps, B, H), (_, N, R) = saved.cell.shape, grad_state.shape
    projected, threads = weights.projection is not None, _threads(D, N, H, R)
    origin, length, windows = options.windows()
    grad_state, grad_cell = (x.clone(memory_format=torch.contiguous_format) for x in (grad_state, grad_cell))
    grad_output = grad_output.contiguous()
    # Memory that the step has just read is in the cache, where a fresh buffer would not even be mapped.
    grad_gates = saved.gates.detach().contiguous() if saved.spent else floats(D, steps, B, 4 * H)
    grad_projection, hidden = (floats(D, steps, B, R), floats(D, steps, B, H)) if projected else (None, None)
    totals = grad_gates.new_zeros(D, threads, 7 * H)
    counts = grad_gates.new_zeros(D, threads, 2, 3, dtype=torch.int64)

    sums_stride, packed = _stride(max(H, R)), length > _UNPACKED_STEPS
    calls = []
    for d in range(D):
        w_hh, w_hr = _direction(weights.recurrent, d), _direction(weights.projection, d)
        job = BackwardJob(
            grad_output=grad_output[..., d * R :],
            grad_hidden=_direction(grad_hidden, d),
            gates=_direction(saved.gates, d),
            cell=_direction(saved.cell, d),
            peephole=_direction(weights.peephole, d),
            flags=_direction(flags, d),
            state_mask=_direction(state_mask, d),
            grad_state=grad_state[d],
            grad_cell=grad_cell[d],
            grad_gates=grad_gates[d],
            grad_projection=_direction(grad_projection, d),
            hidden=_direction(hidden, d),
            totals=totals[d],
            counts=counts[d],
            packed_recurrent=floats(_padded(R), 4 * H) if packed else None,
            packed_projection=floats(_padded(H), R) if packed and projected else None,
            operands=floats(1 if projected else 2, N, _stride(4 * H)),
            grad_projected=floats(N, sums_stride) if projected else None,
            sums=floats(2, N, sums_stride),
            norms=floats(4, threads, N),
            output_stride=D * R,
            operand_stride=_stride(4 * H),
            sums_stride=sums_stride,
            B=B,
            H=H,
            R=R,
            start=options.start,
            stop=options.stop,
            origin=origin,
            length=length,
            windows=windows,
            reverse=options.reverse or d == 1,
            clip_mode=options.clip_mode,
            decay=options.decay,
            clip_threshold=options.clip_threshold,
            zeroing_threshold=options.zeroing_threshold,
        )
        calls.append((job, Matrix(w_hh, 4 * H, R, 1, R, 1), Matrix(w_hr, R, H, 1, H, 1)))
    if B:
        backward.side_by_side(calls, threads)

    grad_bias = totals[..., : 4 * H].sum(1)
    grad_peephole = None if weights.peephole is None else totals[..., 4 * H :].sum(1).view(D, 3, H)
    return Backward(
        grad_gates, grad_projection, hidden, grad_bias, grad_peephole, grad_state, grad_cell, counts.sum(1)
    )


def _direction(tensor: Tensor | None, d: int) -> Any:
    return None if tensor is None else tensor[d].contiguous()


def _padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


def _stride(width: int) -> int:
    """An odd number of cache lines, so that rows do not crowd into the same sets of the cache."""
    return (-(-_padded(width) // 16) | 1) * 16


def _threads(directions: int, rows: int, H: int, R: int) -> int:
    # With few rows the time goes in reading the weights, as if there were about four.
    return min(directions * max(1, max(rows, 4) * 4 * H * R // _WORK_PER_THREAD), torch.get_num_threads())
