"""The transducer loss's Triton kernels. `fusedrnn.ops.rnnt_passes` says what each launcher computes."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.runtime.activations import tanh
from fusedrnn.kernels.runtime.device import on_device
from fusedrnn.reference import rnnt as reference

BLOCK_ELEMENTS = 2**25  # logits that the joiner makes at a time: enough work to hide the launches
_TILE_ELEMENTS = 1024
_DIAGONAL_TILE = 128  # nodes of a lattice's diagonal that a program takes at a time, one for each thread

# The columns of `scores` and of `grad_inputs`. The first two hold log-probabilities in `scores`, and flows
# in `grad_inputs`.
BLANK, LABEL, PEAK, LOG_SUM, GRAD_LOSS = map(tl.constexpr, range(5))
SCORE_COLUMNS, GRAD_COLUMNS = tl.constexpr(4), tl.constexpr(5)
LEAKY_SLOPE = tl.constexpr(reference.LEAKY_SLOPE)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype


def multiply_into(left: Tensor, right: Tensor, base: Tensor | None, out: Tensor) -> None:
    if base is None:
        torch.mm(left, right, out=out)
    elif base.dtype == left.dtype:
        torch.addmm(base, left, right, out=out)
    else:  # a float32 sum of 16-bit products
        torch.add(base, torch.mm(left, right, out=left.new_empty(out.shape)), out=out)


def score_rows(logits: Tensor, labels: Tensor, blank: int, normalize: bool, scores: Tensor) -> None:
    _launch_on_rows(rnnt_score_kernel, logits, labels, scores, blank, NORMALIZE=normalize)


def differentiate_rows(
    logits: Tensor,
    labels: Tensor,
    grad_inputs: Tensor,
    blank: int,
    clamp: float,
    normalize: bool,
    grad: Tensor,
) -> None:
    limit = clamp if clamp > 0 else math.inf
    _launch_on_rows(
        rnnt_gradient_kernel, logits, labels, grad_inputs, grad, blank, limit, NORMALIZE=normalize
    )


def sum_paths(scores: Tensor, frame_lengths: Tensor, target_lengths: Tensor, paths: Tensor) -> None:
    batch_size, num_frames, width, _ = scores.shape
    with on_device(scores):
        rnnt_paths_kernel[batch_size, 2](
            scores, frame_lengths, target_lengths, paths, num_frames, width, BLOCK_U=_DIAGONAL_TILE
        )


def join(encoder: Tensor, predictor: Tensor, pairs: Tensor, activation: str, hidden: Tensor) -> None:
    _launch_on_rows(rnnt_join_kernel, hidden, encoder, predictor, pairs, ACTIVATION=activation)


def join_backward(
    grad_hidden: Tensor,
    hidden: Tensor,
    pairs: Tensor,
    activation: str,
    grad_encoder: Tensor,
    grad_predictor: Tensor,
) -> None:
    grad = torch.empty_like(grad_hidden, dtype=torch.float32)
    _launch_on_rows(rnnt_join_backward_kernel, hidden, grad_hidden, grad, ACTIVATION=activation)
    # On a GPU this sorts the rows and sums in a fixed order, where `index_add_` would use atomics.
    grad_encoder.index_put_((pairs[:, 0],), grad, accumulate=True)
    grad_predictor.index_put_((pairs[:, 1],), grad, accumulate=True)


def _launch_on_rows(kernel: Any, matrix: Tensor, *args: Any, **options: bool | str) -> None:
    """Each program owns ROWS whole rows of the matrix, and crosses them COLUMNS at a time."""
    num_rows, size = matrix.shape
    columns = min(max(triton.next_power_of_2(size), 16), _TILE_ELEMENTS)
    rows = _TILE_ELEMENTS // columns
    with on_device(matrix):
        kernel[(triton.cdiv(num_rows, rows),)](
            matrix, *args, num_rows, SIZE=size, ROWS=rows, COLUMNS=columns, maxnreg=255, **options
        )


@triton.jit
def _own_rows(ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's row numbers, as a column. They are int64, since the logits can pass 2^31 elements."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit(do_not_specialize=["blank", "num_rows"])
def rnnt_score_kernel(  # type: ignore[no-untyped-def]
    logits_ptr,  # [N, V]
    labels_ptr,  # [N]
    scores_ptr,  # [N, 4]
    blank,
    num_rows,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NORMALIZE: tl.constexpr,
):
    rows = _own_rows(ROWS)
    labels = tl.load(labels_ptr + rows, rows < num_rows, other=-1)
    real = labels >= 0
    peak = tl.zeros((ROWS, 1), tl.float32)
    log_sum = tl.zeros((ROWS, 1), tl.float32)
    if NORMALIZE:
        peak -= 3e38  # the peak starts finite, so that a tile of -inf adds zeros and not NaN
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, SIZE, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            logits = tl.load(logits_ptr + rows * SIZE + columns, real & (columns < SIZE), other=0.0)
            logits = tl.where(columns < SIZE, logits.to(tl.float32), -float("inf"))
            higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher), 1, keep_dims=True)
            peak = higher
        log_sum = tl.log(total)
    blank_logit = tl.load(logits_ptr + rows * SIZE + blank, real, other=0.0).to(tl.float32)
    label_logit = tl.load(logits_ptr + rows * SIZE + labels, real, other=0.0).to(tl.float32)
    tl.store(scores_ptr + SCORE_COLUMNS * rows + BLANK, blank_logit - peak - log_sum, rows < num_rows)
    tl.store(scores_ptr + SCORE_COLUMNS * rows + LABEL, label_logit - peak - log_sum, rows < num_rows)
    tl.store(scores_ptr + SCORE_COLUMNS * rows + PEAK, peak, rows < num_rows)
    tl.store(scores_ptr + SCORE_COLUMNS * rows + LOG_SUM, log_sum, rows < num_rows)


@triton.jit(do_not_specialize=["blank", "num_rows"])
def rnnt_gradient_kernel(  # type: ignore[no-untyped-def]
    logits_ptr,  # [N, V]
    labels_ptr,  # [N]
    grad_inputs_ptr,  # [N, 5]
    grad_ptr,  # [N, V], which may be the logits
    blank,
    limit,
    num_rows,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NORMALIZE: tl.constexpr,
):
    rows = _own_rows(ROWS)
    labels = tl.load(labels_ptr + rows, rows < num_rows, other=-1)
    real = labels >= 0
    blank_flow = tl.load(grad_inputs_ptr + GRAD_COLUMNS * rows + BLANK, real, other=0.0)
    label_flow = tl.load(grad_inputs_ptr + GRAD_COLUMNS * rows + LABEL, real, other=0.0)
    peak = tl.load(grad_inputs_ptr + GRAD_COLUMNS * rows + PEAK, real, other=0.0)
    log_sum = tl.load(grad_inputs_ptr + GRAD_COLUMNS * rows + LOG_SUM, real, other=0.0)
    scale = tl.load(grad_inputs_ptr + GRAD_COLUMNS * rows + GRAD_LOSS, real, other=0.0)
    for start in range(0, SIZE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        grad = -tl.where(columns == blank, blank_flow, 0.0) - tl.where(columns == labels, label_flow, 0.0)
        if NORMALIZE:
            logits = tl.load(logits_ptr + rows * SIZE + columns, real & (columns < SIZE), other=0.0)
            grad += (blank_flow + label_flow) * tl.exp(logits.to(tl.float32) - peak - log_sum)
        grad = tl.where(grad > limit, limit, tl.where(grad < -limit, -limit, grad))  # keeps a NaN
        tl.store(grad_ptr + rows * SIZE + columns, grad * scale, (rows < num_rows) & (columns < SIZE))


@triton.jit
def _log_add(first, second):  # type: ignore[no-untyped-def]
    """log(exp(first) + exp(second)).

    What is added to the larger is at most log 2, so float32 does for it. Most cards are slow at float64.
    """
    high = tl.where(first > second, first, second)
    low = tl.where(first > second, second, first)
    gap = (low - tl.where(high == -float("inf"), 0.0, high)).to(tl.float32)
    return high + tl.log(1 + tl.exp(gap)).to(tl.float64)


@triton.jit(do_not_specialize=["num_frames", "width"])
def rnnt_paths_kernel(  # type: ignore[no-untyped-def]
    scores_ptr,  # [B, T, U+1, 4]
    frame_lengths_ptr,  # [B] int64
    target_lengths_ptr,  # [B] int64
    paths_ptr,  # [2, B, T, U+1] float64
    num_frames,
    width,
    BLOCK_U: tl.constexpr,
):
    """A program sweeps the diagonals of one utterance, from its first node or from its last."""
    b, backward = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    frames, targets = tl.load(frame_lengths_ptr + b), tl.load(target_lengths_ptr + b)
    scores_ptr += SCORE_COLUMNS * b * num_frames * width
    paths_ptr += (backward * tl.num_programs(0) + b) * num_frames * width
    # Forward starts at node 0 and steps by 1. Backward starts at the last node and steps by -1.
    corner = backward * ((frames - 1) * width + targets)
    step = 1 - 2 * backward
    tl.store(paths_ptr + corner, 0.0)
    diagonal = tl.full((), 1, tl.int64)
    while diagonal < frames + targets:
        tl.debug_barrier()  # other threads of this program wrote the diagonal before
        start, last = tl.maximum(diagonal - frames + 1, 0), tl.minimum(diagonal, targets)
        while start <= last:
            j = start + tl.arange(0, BLOCK_U)
            i = diagonal - j
            node = corner + step * (i * width + j)
            # An arc's score is kept at the earlier of its two nodes.
            other, exists = node - step * width, (j <= last) & (i > 0)
            by_blank = tl.load(paths_ptr + other, exists, other=-float("inf"))
            by_blank += tl.load(
                scores_ptr + SCORE_COLUMNS * tl.minimum(node, other) + BLANK, exists, other=0.0
            )
            other, exists = node - step, (j <= last) & (j > 0)
            by_label = tl.load(paths_ptr + other, exists, other=-float("inf"))
            by_label += tl.load(
                scores_ptr + SCORE_COLUMNS * tl.minimum(node, other) + LABEL, exists, other=0.0
            )
            tl.store(paths_ptr + node, _log_add(by_blank, by_label), j <= last)
            start += BLOCK_U
        diagonal += 1


@triton.jit(do_not_specialize=["num_rows"])
def rnnt_join_kernel(  # type: ignore[no-untyped-def]
    hidden_ptr,  # [N, H]
    encoder_ptr,  # [B T, H]
    predictor_ptr,  # [B (U+1), H]
    pairs_ptr,  # [N, 2]
    num_rows,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    rows = _own_rows(ROWS)
    frames = tl.load(pairs_ptr + 2 * rows, rows < num_rows, other=0)
    contexts = tl.load(pairs_ptr + 2 * rows + 1, rows < num_rows, other=0)
    for start in range(0, SIZE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < num_rows) & (columns < SIZE)
        joined = tl.load(encoder_ptr + frames * SIZE + columns, inside, other=0.0).to(tl.float32)
        joined += tl.load(predictor_ptr + contexts * SIZE + columns, inside, other=0.0).to(tl.float32)
        if ACTIVATION == "tanh":
            hidden = tanh(joined)
        else:
            hidden = tl.where(joined < 0, 0.0 if ACTIVATION == "relu" else LEAKY_SLOPE * joined, joined)
        tl.store(hidden_ptr + rows * SIZE + columns, hidden, inside)


@triton.jit(do_not_specialize=["num_rows"])
def rnnt_join_backward_kernel(  # type: ignore[no-untyped-def]
    hidden_ptr,  # [N, H]
    grad_hidden_ptr,  # [N, H]
    grad_joined_ptr,  # [N, H] float32
    num_rows,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    rows = _own_rows(ROWS)
    for start in range(0, SIZE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        offsets, inside = rows * SIZE + columns, (rows < num_rows) & (columns < SIZE)
        hidden = tl.load(hidden_ptr + offsets, inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_hidden_ptr + offsets, inside, other=0.0).to(tl.float32)
        if ACTIVATION == "tanh":
            grad *= 1 - hidden * hidden
        else:
            grad = tl.where(hidden <= 0, 0.0 if ACTIVATION == "relu" else LEAKY_SLOPE * grad, grad)
        tl.store(grad_joined_ptr + offsets, grad, inside)
