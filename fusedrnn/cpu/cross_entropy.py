"""A linear layer's cross-entropy and its gradients in one launch, for a large vocabulary:

    for each block of rows:
        for each slab of classes:  odds = exp(logits - the slab's peak), while the logits are in cache
        barrier;  find each row's peak and sum over all slabs, and so its loss
        for each slab of classes:  turn the odds into the logits' gradient, and multiply that both ways
        barrier;  add up the threads' shares of the input's gradient

The logits are held transposed, with a row of the input in each lane. So the weights, which are the large
operand, are read where they lie, and a softmax needs no sum across lanes. Each thread owns a range of slabs,
and with them those rows of the weight's gradient.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.memory import LINE
from fusedrnn.cpu.runtime.packing import Matrix, pack_panel, pack_strips
from fusedrnn.cpu.runtime.pointers import Floats, Longs, at, given
from fusedrnn.cpu.runtime.product import PANEL, ROWS, STRIP, multiply_strip, multiply_tile
from fusedrnn.cpu.runtime.threads import ThreadGroup, barrier, own_range
from fusedrnn.cpu.runtime.vectors import (
    LANES,
    exp,
    fill_zeros,
    flush_tiny,
    load,
    maximum,
    splat,
    store,
    sum_lanes,
)

BLOCK_ROWS = 128  # a multiple of PANEL. Each block reads all the weights twice, and holds this times V odds
_SLAB = 16 * ROWS  # classes in a slab: one panel of their logits fits the first-level cache
_STRIP_STRIDE = _SLAB * STRIP + LINE  # the last vector that `pack_strips` stores overhangs its strip
_CLASSES_PER_THREAD = 256  # with fewer, the joiner's kernels do better, since their threads divide the rows
_PAIRED = False  # the products are in float32
_LOWEST = -3e38  # a peak starts finite, so that a slab of -inf gives zeros and not NaN


class _Problem(NamedTuple):
    """S is the number of slabs and R is `block_rows`. A gradient is None if it is not wanted."""

    vocabulary: int  # V
    size: int  # H
    bias: Floats  # [V]
    labels: Longs  # [N], none of them ignored
    grad_losses: Floats  # [N], or None if no gradient is wanted
    losses: Floats  # [N]; between the two passes it holds the label's logit
    grad_input: Floats
    grad_weight: Floats
    grad_bias: Floats
    block_rows: int
    odds: Floats  # scratch, [S, R / PANEL, _SLAB, PANEL]; without gradients, one slab for each thread
    slab_peaks: Floats  # scratch, [S, R]
    slab_sums: Floats  # scratch, [S, R]


class _Scratch(NamedTuple):
    """One thread's buffers. Each further thread's lie `thread_stride` floats on."""

    input_panels: Floats  # the block's rows as a right operand: first transposed, and then as they are
    grad_panels: Floats  # [R / PANEL, _SLAB, PANEL]  a slab of the logits' gradient, as a right operand
    grad_rows: Floats  # [_SLAB, R]  the same, as a left operand
    weight_strips: Floats  # a slab of the weights, transposed
    grad_input: Floats  # [H, R]  this thread's share, transposed
    peaks: Floats  # [R]
    sums: Floats  # [R]
    factors: Floats  # [R]  what turns a slab's odds into gradients


@device_function
def _odds_of(group: ThreadGroup, p: _Problem, slab: int) -> Floats:
    return at(p.odds, (slab if given(p.grad_losses) else group.rank) * _SLAB * p.block_rows)


@device_function
def _score_slab(
    p: _Problem, weight: Matrix, own: _Scratch, odds: Floats, slab: int, top: int, rows: int
) -> None:
    """Write a slab's odds, peaks and sums. Lanes past the last row get the logits of a row of zeros."""
    first, size = slab * _SLAB, p.size
    classes, bias = min(_SLAB, p.vocabulary - first), at(p.bias, first)
    for start in range(0, rows, PANEL):
        columns = min(PANEL, (rows - start + LANES - 1) // LANES * LANES)
        panel, logits = at(own.input_panels, start * size), at(odds, start * _SLAB)
        for v in range(0, classes, ROWS):
            left, out = at(weight.data, (first + v) * size), at(logits, v * PANEL)
            height, upcoming = min(ROWS, classes - v), at(left, 2 * ROWS * size)
            multiply_tile(
                _PAIRED, height, columns, left, size, panel, size, out, PANEL, False, upcoming, ROWS
            )
        for r in range(min(PANEL, rows - start)):
            v = p.labels[top + start + r] - first
            if 0 <= v < classes:
                p.losses[top + start + r] = logits[v * PANEL + r] + bias[v]
        for j in range(0, columns, LANES):
            peak, total = splat(_LOWEST), splat(0.0)
            for v in range(classes):
                peak = maximum(load(logits, v * PANEL + j, LANES) + bias[v], peak)
            for v in range(classes):
                value = exp(load(logits, v * PANEL + j, LANES) + bias[v] - peak)
                store(logits, v * PANEL + j, LANES, value)
                total += value
            store(p.slab_peaks, slab * p.block_rows + start + j, LANES, peak)
            store(p.slab_sums, slab * p.block_rows + start + j, LANES, total)


@device_function
def _combine_slabs(p: _Problem, own: _Scratch, num_slabs: int, rows: int) -> None:
    """Each row's peak, and its sum of exp(logit - peak), over the whole vocabulary."""
    for j in range(0, rows, LANES):
        peak, total = splat(_LOWEST), splat(0.0)
        for index in range(j, num_slabs * p.block_rows, p.block_rows):
            peak = maximum(load(p.slab_peaks, index, LANES), peak)
        for index in range(j, num_slabs * p.block_rows, p.block_rows):
            total += load(p.slab_sums, index, LANES) * exp(load(p.slab_peaks, index, LANES) - peak)
        store(own.peaks, j, LANES, peak)
        store(own.sums, j, LANES, total)


@device_function
def _differentiate_slab(p: _Problem, own: _Scratch, odds: Floats, slab: int, top: int, rows: int) -> None:
    """Write a slab of the logits' gradient in both its layouts, and add it to the bias's gradient."""
    first, stride = slab * _SLAB, p.block_rows
    classes = min(_SLAB, p.vocabulary - first)
    for j in range(0, rows, LANES):
        rescale = exp(load(p.slab_peaks, slab * stride + j, LANES) - load(own.peaks, j, LANES))
        scale = load(p.grad_losses, top + j, rows - j) / load(own.sums, j, LANES)
        store(own.factors, j, LANES, rescale * scale)
    for v in range(classes):
        total = splat(0.0)
        for j in range(0, rows, LANES):
            place = (j // PANEL * _SLAB + v) * PANEL + j % PANEL
            value = flush_tiny(load(odds, place, LANES) * load(own.factors, j, LANES))
            store(own.grad_panels, place, LANES, value)
            store(own.grad_rows, v * stride + j, LANES, value)
            total += value
        if given(p.grad_bias):
            p.grad_bias[first + v] += sum_lanes(total)
    for r in range(rows):
        v = p.labels[top + r] - first
        if 0 <= v < classes:
            own.grad_panels[(r // PANEL * _SLAB + v) * PANEL + r % PANEL] -= p.grad_losses[top + r]
            own.grad_rows[v * stride + r] -= p.grad_losses[top + r]
            if given(p.grad_bias):
                p.grad_bias[first + v] -= p.grad_losses[top + r]


@device_function
def _multiply_slab(
    p: _Problem, weight: Matrix, own: _Scratch, next_odds: Floats, slab: int, top: int, rows: int
) -> None:
    """Add a slab's share to the weight's and the input's gradients, and prefetch what the next one reads."""
    first, size, stride = slab * _SLAB, p.size, p.block_rows
    classes = min(_SLAB, p.vocabulary - first)
    if given(p.grad_weight):
        for h in range(0, size, PANEL):
            panel = at(own.input_panels, h * stride)
            for v in range(0, classes, ROWS):
                left, out = at(own.grad_rows, v * stride), at(p.grad_weight, (first + v) * size + h)
                height, upcoming = min(ROWS, classes - v), at(next_odds, v * stride)
                multiply_tile(
                    _PAIRED, height, size - h, left, stride, panel, rows, out, size, top > 0, upcoming, ROWS
                )
    if given(p.grad_input):
        pack_strips(weight, 0, size, first, classes, own.weight_strips, _STRIP_STRIDE)
        for start in range(0, rows, PANEL):
            panel = at(own.grad_panels, start * _SLAB)
            for h in range(0, size, ROWS):
                strip = at(own.weight_strips, h // STRIP * _STRIP_STRIDE + h % STRIP)
                height, out = min(ROWS, size - h), at(own.grad_input, h * stride + start)
                upcoming = at(weight.data, (first + _SLAB) * size + h * _SLAB)
                multiply_strip(
                    _PAIRED, height, rows - start, strip, 0, panel, classes, out, stride, True, upcoming, ROWS
                )


@Kernel
def _cross_entropy(
    group: ThreadGroup,
    p: _Problem,
    input: Matrix,
    transposed: Matrix,
    weight: Matrix,
    scratch: _Scratch,
    thread_stride: int,
) -> None:
    num_rows, size, stride = input.depth, p.size, p.block_rows
    num_slabs, shift = (p.vocabulary + _SLAB - 1) // _SLAB, group.rank * thread_stride
    own = _Scratch(
        at(scratch.input_panels, shift),
        at(scratch.grad_panels, shift),
        at(scratch.grad_rows, shift),
        at(scratch.weight_strips, shift),
        at(scratch.grad_input, shift),
        at(scratch.peaks, shift),
        at(scratch.sums, shift),
        at(scratch.factors, shift),
    )
    for top in range(0, num_rows, stride):
        rows = min(stride, num_rows - top)
        for start in range(0, rows, PANEL):
            pack_panel(transposed, top + start, 0, size, at(own.input_panels, start * size))
        for slab in range(*own_range(group, num_slabs)):
            _score_slab(p, weight, own, _odds_of(group, p, slab), slab, top, rows)
        barrier(group)

        _combine_slabs(p, own, num_slabs, rows)
        for r in range(*own_range(group, rows)):
            p.losses[top + r] = own.peaks[r] - p.losses[top + r] + math.log(own.sums[r])
        if given(p.grad_losses):
            for h in range(0, size, PANEL):
                pack_panel(input, h, top, rows, at(own.input_panels, h * stride))
            fill_zeros(own.grad_input, (0, size * stride))
            for slab in range(*own_range(group, num_slabs)):
                _differentiate_slab(p, own, _odds_of(group, p, slab), slab, top, rows)
                _multiply_slab(p, weight, own, _odds_of(group, p, slab + 1), slab, top, rows)
        barrier(group)

        if given(p.grad_input):
            for r in range(*own_range(group, rows)):
                for h in range(size):
                    total = 0.0
                    for thread in range(group.size):
                        total += scratch.grad_input[thread * thread_stride + h * stride + r]
                    p.grad_input[(top + r) * size + h] = total


def suits(num_rows: int, vocabulary: int) -> bool:
    """Whether this kernel should take the call, rather than the joiner's."""
    return num_rows > 0 and vocabulary >= _CLASSES_PER_THREAD * torch.get_num_threads()


def losses_and_gradients(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    grad_losses: Tensor,
    losses: Tensor,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    """Fill the last four arguments, which are float32. Every label must be a class."""
    (num_rows, size), vocabulary, threads = input.shape, len(weight), torch.get_num_threads()
    input, weight = input.float().contiguous(), weight.float().contiguous()
    block_rows, num_slabs = min(BLOCK_ROWS, _round_up(num_rows, PANEL)), math.ceil(vocabulary / _SLAB)
    differentiating = any(grad is not None for grad in (grad_input, grad_weight, grad_bias))
    problem = _Problem(
        vocabulary=vocabulary,
        size=size,
        bias=weight.new_zeros(vocabulary) if bias is None else bias.float().contiguous(),
        labels=labels.contiguous(),
        grad_losses=grad_losses if differentiating else None,
        losses=losses,
        grad_input=grad_input,
        grad_weight=grad_weight,
        grad_bias=None if grad_bias is None else grad_bias.zero_(),
        block_rows=block_rows,
        odds=(num_slabs if differentiating else threads) * _SLAB * block_rows,
        slab_peaks=num_slabs * block_rows,
        slab_sums=num_slabs * block_rows,
    )
    sizes = _Scratch(
        input_panels=_round_up(size, PANEL) * block_rows,
        grad_panels=_SLAB * block_rows,
        grad_rows=_SLAB * block_rows,
        weight_strips=math.ceil(size / STRIP) * _STRIP_STRIDE,
        grad_input=size * block_rows,
        peaks=block_rows,
        sums=block_rows,
        factors=block_rows,
    )
    lengths = [_round_up(length, LINE) for length in sizes]
    scratch = _Scratch(*weight.new_empty(threads, sum(lengths))[0].split(lengths))
    matrices = (
        Matrix(input, num_rows, size, size, 1),
        Matrix(input, size, num_rows, 1, size),  # its transpose
        Matrix(weight, vocabulary, size, size, 1),
    )
    _cross_entropy(problem, *matrices, scratch, sum(lengths), threads=threads)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
