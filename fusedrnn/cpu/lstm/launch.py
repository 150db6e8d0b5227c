"""The LSTM's launchers on a CPU. Everything is float32; `fusedrnn.lstm_types` gives the shapes.

One launch runs all D directions. An integer that is passed for a buffer asks for that much scratch.
With `bfloat16`, the products may round their operands to that.
"""

from typing import Any

import torch
from torch import Tensor

from fusedrnn.cpu.lstm.backward import CLIPPERS, COUNTS_PER_CLIPPER, NORM_PLANES, BackwardArgs, backward
from fusedrnn.cpu.lstm.forward import ForwardArgs, forward
from fusedrnn.cpu.lstm.layout import GATES, PEEPHOLES
from fusedrnn.cpu.runtime.memory import floats
from fusedrnn.cpu.runtime.packing import Matrix
from fusedrnn.cpu.runtime.recurrence import packed_size, packing_for, row_stride, whole_lines
from fusedrnn.lstm_types import BackwardResult, ForwardResult, Saved, Weights
from fusedrnn.scan import ScanOptions

_WORK_PER_THREAD = 50_000  # multiply-adds in a step that repay one more thread at the barriers


def forward_scan(
    gates: Tensor,
    state: Tensor,
    cell: Tensor,
    weights: Weights,
    flags: Tensor | None,
    state_mask: Tensor | None,
    options: ScanOptions,
    bfloat16: bool = False,
) -> ForwardResult:
    """`gates` [D, T, B, 4H] is `input @ weight_ih.T`, and may be overwritten."""
    (D, T, B, _), R, H = gates.shape, state.shape[-1], cell.shape[-1]
    steps, projected = options.stop - options.start, weights.projection is not None
    state, cell = (x.clone(memory_format=torch.contiguous_format) for x in (state, cell))
    output = floats(T, B, D * R)
    hidden = None
    if weights.projection is not None and weights.projection.shape[1] > R:
        # The projection's non-recurrent outputs are computed from this afterwards. Skipped rows stay zero.
        hidden = gates.new_zeros(D, T, B, H)
    saved = Saved(
        gates if steps == T else floats(D, steps, B, GATES * H),
        floats(D, steps, B, H),
        floats(D, steps, B, R),
    )

    gates_width, state_stride, hidden_stride = GATES * whole_lines(H), row_stride(R), row_stride(H)
    product_stride = row_stride(gates_width + whole_lines(R))
    threads, (packed, paired) = _threads(D, B, H, R), packing_for(T, bfloat16)
    w_hh, bias, w_hr, b_hr, peephole, flags, state_mask = _contiguous(
        weights.recurrent,
        weights.bias,
        weights.projection,
        weights.projection_bias,
        weights.peephole,
        flags,
        state_mask,
    )
    args = ForwardArgs(
        gates=gates,
        bias=gates.new_zeros(D, GATES * H) if bias is None else bias,
        projection_bias=b_hr,
        peephole=peephole,
        flags=flags,
        state_mask=state_mask,
        state=state,
        cell=cell,
        output=_by_direction(output, D),
        hidden=hidden,
        saved_gates=saved.gates,
        saved_cell=saved.cell,
        saved_state=saved.state,
        packed_recurrent=packed_size(R, gates_width, threads) if packed else None,
        packed_projection=packed_size(H, R, threads) if packed and projected else None,
        masked_state=2 * B * state_stride,
        step_hidden=B * hidden_stride,
        products=B * product_stride,
        output_stride=D * R,
        state_stride=state_stride,
        hidden_stride=hidden_stride,
        product_stride=product_stride,
        projection_offset=gates_width,
        T=T,
        B=B,
        H=H,
        R=R,
        start=options.start,
        stop=options.stop,
        reverse=options.reverse,
        decay=options.decay,
    )
    if B:
        recurrent = Matrix(
            w_hh, depth=R, width=H, chunks=GATES, depth_stride=1, width_stride=R, paired=paired
        )
        projection = Matrix(w_hr, depth=H, width=R, chunks=1, depth_stride=1, width_stride=H, paired=paired)
        forward.launch_batch(D, (args, recurrent, projection), threads)
    return ForwardResult(output, state, cell, hidden, saved)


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
    bfloat16: bool = False,
) -> BackwardResult:
    """`grad_output` is [steps, B, D * R]; `grad_state` and `grad_cell` enter each window's last step."""
    (D, steps, B, H), (_, N, R) = saved.cell.shape, grad_state.shape
    projected, threads = weights.projection is not None, _threads(D, N, H, R)
    origin, length, windows = options.windows()
    grad_state, grad_cell = (x.clone(memory_format=torch.contiguous_format) for x in (grad_state, grad_cell))
    grad_output, grad_hidden, gates, cell = _contiguous(grad_output, grad_hidden, saved.gates, saved.cell)
    # Writing over the saved gates is faster: a step has just read them, and a new buffer would page-fault.
    grad_gates = gates.detach() if saved.donated else floats(D, steps, B, GATES * H)
    grad_projection, hidden = (floats(D, steps, B, R), floats(D, steps, B, H)) if projected else (None, None)
    grad_vectors = grad_gates.new_zeros(D, threads, (GATES + PEEPHOLES) * H)
    counts = grad_gates.new_zeros(D, threads, CLIPPERS, COUNTS_PER_CLIPPER, dtype=torch.int64)

    stride, gates_stride = row_stride(max(H, R)), row_stride(GATES * H)
    packed, paired = packing_for(length, bfloat16)
    w_hh, w_hr, peephole, flags, state_mask = _contiguous(
        weights.recurrent, weights.projection, weights.peephole, flags, state_mask
    )
    args = BackwardArgs(
        grad_output=_by_direction(grad_output, D),
        grad_hidden=grad_hidden,
        gates=gates,
        cell=cell,
        peephole=peephole,
        flags=flags,
        state_mask=state_mask,
        grad_state=grad_state,
        grad_cell=grad_cell,
        grad_gates=grad_gates,
        grad_projection=grad_projection,
        hidden=hidden,
        grad_vectors=grad_vectors,
        counts=counts,
        packed_recurrent=packed_size(GATES * H, R, threads) if packed else None,
        packed_projection=packed_size(R, H, threads) if packed and projected else None,
        step_grad_gates=(1 if projected else 2) * N * gates_stride,
        step_grad_projection=N * stride if projected else None,
        step_grad_hidden=N * stride,
        products=N * stride,
        norms=NORM_PLANES * threads * N,
        cell_factors=threads * N,
        output_stride=D * R,
        gates_stride=gates_stride,
        row_stride=stride,
        B=B,
        H=H,
        R=R,
        start=options.start,
        stop=options.stop,
        origin=origin,
        length=length,
        windows=windows,
        reverse=options.reverse,
        clip_mode=options.clip_mode,
        decay=options.decay,
        clip_threshold=options.clip_threshold,
        zeroing_threshold=options.zeroing_threshold,
    )
    if B:
        recurrent = Matrix(
            w_hh, depth=GATES * H, width=R, chunks=1, depth_stride=R, width_stride=1, paired=paired
        )
        projection = Matrix(w_hr, depth=R, width=H, chunks=1, depth_stride=H, width_stride=1, paired=paired)
        backward.launch_batch(D, (args, recurrent, projection), threads)

    # Each thread has kept its own sums and counts.
    grad_bias = grad_vectors[..., : GATES * H].sum(1)
    grad_peephole = None
    if weights.peephole is not None:
        grad_peephole = grad_vectors[..., GATES * H :].sum(1).view(D, PEEPHOLES, H)
    return BackwardResult(
        grad_gates, grad_projection, hidden, grad_bias, grad_peephole, grad_state, grad_cell, counts.sum(1)
    )


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _by_direction(output: Tensor, D: int) -> Tensor:
    """A view of [T, B, D * R] whose first axis is the direction, as `launch_batch` needs for D > 1."""
    return output if D == 1 else output.unflatten(2, (D, -1)).movedim(2, 0)


def _threads(directions: int, rows: int, H: int, R: int) -> int:
    # A step of fewer than four rows takes as long as one of four, since its time goes in reading the weights.
    return min(directions * max(1, max(rows, 4) * GATES * H * R // _WORK_PER_THREAD), torch.get_num_threads())
