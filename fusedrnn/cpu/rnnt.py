"""The transducer loss's launchers on the CPU. `fusedrnn.ops.rnnt_passes` says what each computes."""

from __future__ import annotations

import math

import numba
import torch
from torch import Tensor

from fusedrnn.cpu.runtime import vectors
from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.matmul import multiply_into as multiply_into
from fusedrnn.cpu.runtime.memory import LINE
from fusedrnn.cpu.runtime.pointers import Doubles, Floats, Longs, at
from fusedrnn.cpu.runtime.threads import ThreadGroup, own_range
from fusedrnn.cpu.runtime.vectors import LANES, load, store
from fusedrnn.reference.rnnt import LEAKY_SLOPE

BLOCK_ELEMENTS = 2**19  # logits that the joiner makes at a time: few enough to stay in cache
_ELEMENTS_PER_THREAD = 2**14

# The columns of `scores` and of `grad_inputs`. The first two hold log-probabilities in `scores`, and flows
# in `grad_inputs`.
_BLANK, _LABEL, _PEAK, _LOG_SUM, _GRAD_LOSS = range(5)
_SCORE_COLUMNS, _GRAD_COLUMNS = 4, 5

_TANH, _RELU, _LEAKY_RELU = range(3)
_ACTIVATIONS = {"tanh": _TANH, "relu": _RELU, "leaky_relu": _LEAKY_RELU}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32


def score_rows(logits: Tensor, labels: Tensor, blank: int, normalize: bool, scores: Tensor) -> None:
    _score_rows(logits, labels, scores, *logits.shape, blank, normalize, threads=_threads(logits))


def differentiate_rows(
    logits: Tensor,
    labels: Tensor,
    grad_inputs: Tensor,
    blank: int,
    clamp: float,
    normalize: bool,
    grad: Tensor,
) -> None:
    options = blank, clamp if clamp > 0 else math.inf, normalize
    _differentiate_rows(logits, labels, grad_inputs, grad, *logits.shape, *options, threads=_threads(logits))


def sum_paths(scores: Tensor, frame_lengths: Tensor, target_lengths: Tensor, paths: Tensor) -> None:
    threads = min(2 * len(scores), _threads(scores))
    _sum_paths(scores, frame_lengths, target_lengths, paths, *scores.shape[:3], threads=threads)


def join(encoder: Tensor, predictor: Tensor, pairs: Tensor, activation: str, hidden: Tensor) -> None:
    _join(
        encoder, predictor, pairs, hidden, *hidden.shape, _ACTIVATIONS[activation], threads=_threads(hidden)
    )


def join_backward(
    grad_hidden: Tensor,
    hidden: Tensor,
    pairs: Tensor,
    activation: str,
    grad_encoder: Tensor,
    grad_predictor: Tensor,
) -> None:
    tensors = grad_hidden, hidden, pairs, grad_encoder, grad_predictor
    _join_backward(*tensors, *hidden.shape, _ACTIVATIONS[activation], threads=_threads(hidden))


def _threads(tensor: Tensor) -> int:
    return 1 + tensor.numel() // _ELEMENTS_PER_THREAD


@device_function
def _peak_and_log_sum(row: Floats, size: int) -> tuple[float, float]:
    """Two numbers whose sum is the row's log-sum-exp. A NaN in the row always makes the second one NaN."""
    whole = size - size % LANES
    peaks = vectors.splat(-math.inf)
    for v in range(0, whole, LANES):
        peaks = vectors.maximum(load(row, v, LANES), peaks)
    peak = vectors.max_lanes(peaks)
    for v in range(whole, size):
        peak = max(peak, row[v])
    sums = vectors.splat(0.0)
    for v in range(0, whole, LANES):
        sums += vectors.exp(load(row, v, LANES) - peak)
    total = vectors.sum_lanes(sums)
    for v in range(whole, size):
        total += math.exp(row[v] - peak)
    return peak, math.log(total)


@Kernel
def _score_rows(
    group: ThreadGroup,
    logits: Floats,  # [N, V]
    labels: Longs,  # [N]
    scores: Floats,  # [N, 4]
    num_rows: int,
    vocabulary: int,
    blank: int,
    normalize: int,
) -> None:
    for n in range(*own_range(group, num_rows)):
        row, score = at(logits, n * vocabulary), at(scores, _SCORE_COLUMNS * n)
        score[_BLANK] = score[_LABEL] = score[_PEAK] = score[_LOG_SUM] = 0.0
        if labels[n] >= 0:
            peak = log_sum = numba.float32(0)
            if normalize:
                peak, log_sum = _peak_and_log_sum(row, vocabulary)
            score[_BLANK] = row[blank] - peak - log_sum
            score[_LABEL] = row[labels[n]] - peak - log_sum
            score[_PEAK], score[_LOG_SUM] = peak, log_sum


@device_function
def _clamped(value: float, limit: float) -> float:
    return math.copysign(limit, value) if limit < abs(value) < math.inf else value


@Kernel
def _differentiate_rows(
    group: ThreadGroup,
    logits: Floats,  # [N, V]
    labels: Longs,  # [N]
    grad_inputs: Floats,  # [N, 5]
    grad: Floats,  # [N, V], which may be `logits`
    num_rows: int,
    vocabulary: int,
    blank: int,
    clamp: float,
    normalize: int,
) -> None:
    for n in range(*own_range(group, num_rows)):
        row, out, label = at(logits, n * vocabulary), at(grad, n * vocabulary), labels[n]
        inputs = at(grad_inputs, _GRAD_COLUMNS * n)
        blank_flow, label_flow = inputs[_BLANK], inputs[_LABEL]
        peak, log_sum, scale = inputs[_PEAK], inputs[_LOG_SUM], inputs[_GRAD_LOSS]
        grad_blank, grad_label = -blank_flow, -label_flow
        if label >= 0 and normalize:
            occupancy = blank_flow + label_flow
            grad_blank += occupancy * math.exp(row[blank] - peak - log_sum)
            grad_label += occupancy * math.exp(row[label] - peak - log_sum)
            for v in range(0, vocabulary, LANES):
                value = occupancy * vectors.exp(load(row, v, vocabulary - v) - peak - log_sum)
                if clamp < math.inf:
                    value = vectors.clamp(value, clamp)
                store(out, v, vocabulary - v, value * scale)
        else:
            for v in range(vocabulary):
                out[v] = 0.0
        if label >= 0:
            if label == blank:  # as for a node with no label left
                grad_blank -= label_flow
            out[label] = _clamped(grad_label, clamp) * scale
            out[blank] = _clamped(grad_blank, clamp) * scale


@device_function
def _log_add(first: float, second: float) -> float:
    """log(exp(first) + exp(second)). What is added to the larger is at most log 2, so float32 does for it."""
    high, low = (first, second) if first > second else (second, first)
    gap = numba.float32(0.0 if high == low else low - high)
    return high + math.log1p(math.exp(gap))


@Kernel
def _sum_paths(
    group: ThreadGroup,
    scores: Floats,  # [B, T, U+1, 4]
    frame_lengths: Longs,  # [B]
    target_lengths: Longs,  # [B]
    paths: Doubles,  # [2, B, T, U+1]
    batch_size: int,
    num_frames: int,
    width: int,
) -> None:
    """A task is one utterance's alpha, from its first node, or its beta, from its last."""
    for task in range(*own_range(group, 2 * batch_size)):
        backward, b = divmod(task, batch_size)
        sums = at(paths, task * num_frames * width)
        score = at(scores, _SCORE_COLUMNS * b * num_frames * width)
        corner, step = 0, 1
        if backward:
            corner, step = (frame_lengths[b] - 1) * width + target_lengths[b], -1
        for i in range(frame_lengths[b]):
            for j in range(target_lengths[b] + 1):
                node = corner + step * (i * width + j)
                by_blank = by_label = -math.inf
                # An arc's score is kept at the earlier of its two nodes.
                if i:
                    other = node - step * width
                    by_blank = sums[other] + score[_SCORE_COLUMNS * min(node, other) + _BLANK]
                if j:
                    other = node - step
                    by_label = sums[other] + score[_SCORE_COLUMNS * min(node, other) + _LABEL]
                sums[node] = _log_add(by_blank, by_label) if i or j else 0.0


@Kernel
def _join(
    group: ThreadGroup,
    encoder: Floats,  # [B T, H]
    predictor: Floats,  # [B (U+1), H]
    pairs: Longs,  # [N, 2]
    hidden: Floats,  # [N, H]
    num_rows: int,
    size: int,
    activation: int,
) -> None:
    for n in range(*own_range(group, num_rows)):
        frame, context = at(encoder, pairs[2 * n] * size), at(predictor, pairs[2 * n + 1] * size)
        for h in range(0, size, LANES):
            value = load(frame, h, size - h) + load(context, h, size - h)
            if activation == _TANH:
                value = vectors.tanh(value)
            else:
                value = vectors.maximum(
                    vectors.splat(0.0) if activation == _RELU else LEAKY_SLOPE * value, value
                )
            store(hidden, n * size + h, size - h, value)


@Kernel
def _join_backward(
    group: ThreadGroup,
    grad_hidden: Floats,  # [N, H]
    hidden: Floats,  # [N, H]
    pairs: Longs,  # [N, 2]
    grad_encoder: Floats,  # [B T, H]
    grad_predictor: Floats,  # [B (U+1), H]
    num_rows: int,
    size: int,
    activation: int,
) -> None:
    # Each thread owns some columns, so the sums have one order whatever the number of threads.
    first, last = own_range(group, (size + LINE - 1) // LINE)
    start, stop = first * LINE, min(last * LINE, size)
    zero, one, slope = numba.float32(0), numba.float32(1), numba.float32(LEAKY_SLOPE)
    for n in range(num_rows):
        frame, context = at(grad_encoder, pairs[2 * n] * size), at(grad_predictor, pairs[2 * n + 1] * size)
        grad, output = at(grad_hidden, n * size), at(hidden, n * size)
        for h in range(start, stop):
            value, y = grad[h], output[h]
            if activation == _TANH:
                value *= one - y * y
            elif y <= zero:
                value = zero if activation == _RELU else slope * value
            frame[h] += value
            context[h] += value
