"""The optimizer step in one launch, over the table that `fusedrnn.records.optimizer_table` describes:

    if there are limits:
        measure each block's step;  barrier
        one thread turns the norms into factors;  barrier
    apply each block's step, times its factors, unless a norm was not finite;  barrier
    one thread adds one to each parameter's count of steps

Memory sets the pace, so measuring stores only sums, and applying computes the step again. The sums run
over fixed blocks, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from array import array
from typing import Any, NamedTuple

from numba import float32

from fusedrnn.cpu.runtime.compilation import device_function
from fusedrnn.cpu.runtime.kernel import Kernel
from fusedrnn.cpu.runtime.pointers import Longs, at, doubles_at, floats_at, given, longs_at
from fusedrnn.cpu.runtime.threads import ThreadGroup, barrier, next_task
from fusedrnn.cpu.runtime.vectors import LANES, load, maximum, prefetch, splat, sqrt, store, sum_lanes
from fusedrnn.records import optimizer_table as table
from fusedrnn.records.optimizer import GLOBAL_LIMITED, LIMITED, SKIPPED, Limits, Update

BLOCK = 16384  # elements of a gradient that have one sum of squares
# A thread takes a stretch of blocks at a time. Prefetching starts cold in each, and runs on into another
# thread's, so they are as long as still lets the threads finish together.
_LONGEST_STRETCH, _STRETCHES_PER_THREAD = 16, 8
_MEASURE, _APPLY = range(2)  # the phases
_ROWS_AHEAD, _FLOATS_AHEAD = 6, 512  # how far ahead a sparse and a dense step prefetch


class _Coefficients(NamedTuple):
    """An `UpdateRule` as float32, with what depends on the count of steps worked out."""

    sign: Any
    weight_decay: Any
    shrinkage: Any  # lr * decoupled_decay
    momentum: Any
    gain: Any  # the gradient's weight in the new average
    nesterov: Any
    beta2: Any
    square_gain: Any  # the squared gradient's weight in the new square
    rate: Any  # lr, with the first moment's bias correction
    correction: Any  # the second moment's bias correction, as a factor on its square root
    eps: Any
    from_zero: Any


@device_function
def _coefficients(segment: Longs, rule: Any) -> _Coefficients:
    momentum, beta2, rate = rule[table.MOMENTUM], rule[table.BETA2], rule[table.LR]
    gain = square_gain = correction = 1.0
    if segment[table.SQUARE] and not segment[table.AVERAGE]:
        rate /= 1 + floats_at(segment[table.STEPS])[0] * rule[table.LR_DECAY]
    elif segment[table.SQUARE]:
        steps = floats_at(segment[table.STEPS])[0] + 1.0
        gain, square_gain = 1 - momentum, 1 - beta2
        rate /= 1 - momentum**steps
        correction = 1 / math.sqrt(1 - beta2**steps)
    elif segment[table.AVERAGE] and floats_at(segment[table.STEPS])[0] > 0:
        gain = 1 - rule[table.DAMPENING]
    return _Coefficients(
        float32(rule[table.SIGN]),
        float32(rule[table.WEIGHT_DECAY]),
        float32(rule[table.LR] * rule[table.DECOUPLED_DECAY]),
        float32(momentum),
        float32(gain),
        float32(rule[table.NESTEROV]),
        float32(beta2),
        float32(square_gain),
        float32(rate),
        float32(correction),
        float32(rule[table.EPS]),
        float32(rule[table.FROM_ZERO]),
    )


def _span_for(has_average: bool, has_square: bool, commit: bool) -> Any:
    """The inner loop for plain SGD, momentum (an average), Adagrad (a square) or Adam (both).

    The arguments are compile-time constants, since a loop that tested them could not keep up with memory.
    """

    @device_function
    def span(
        segment: Longs, rule: _Coefficients, source: int, target: int, ahead: int, count: int, scale: Any
    ) -> Any:
        """Compute the step of `count` elements, times `scale`. Apply it if `commit`, and otherwise return
        the sum of its squares.

        The elements start at `source` in the gradient, and at `target` in the parameter and its state.
        Those two are prefetched from `ahead` on.
        """
        grads = at(floats_at(segment[table.GRAD]), source)
        params = at(floats_at(segment[table.PARAM]), target)
        averages = at(floats_at(segment[table.AVERAGE]), target)
        squares = at(floats_at(segment[table.SQUARE]), target)
        peaks, amsgrad = at(floats_at(segment[table.PEAK]), target), segment[table.PEAK] != 0
        sums, lead = splat(0.0), ahead - target
        for j in range(0, count, LANES):
            n = count - j
            prefetch(grads, j + _FLOATS_AHEAD)
            if commit:
                prefetch(params, j + lead)
            grad = load(grads, j, n) * rule.sign
            if rule.weight_decay:
                grad += load(params, j, n) * rule.weight_decay
            direction = grad
            if has_average:
                prefetch(averages, j + lead)
                direction = load(averages, j, n) * rule.momentum + grad * rule.gain
                if commit:
                    store(averages, j, n, direction)
                if not has_square and rule.nesterov:
                    direction = grad + direction * rule.momentum
            if has_square:
                prefetch(squares, j + lead)
                square = load(squares, j, n) * rule.beta2 + grad * rule.square_gain * grad
                if commit:
                    store(squares, j, n, square)
                if amsgrad:
                    square = maximum(load(peaks, j, n), square)
                    if commit:
                        store(peaks, j, n, square)
                direction /= sqrt(square) * rule.correction + rule.eps
                if not commit:
                    sums += square * 0.0  # a second moment that overflowed counts as a NaN
            change = direction * rule.rate
            if rule.shrinkage:
                change += load(params, j, n) * rule.shrinkage
            change *= scale
            if commit:
                store(params, j, n, (splat(0.0) if rule.from_zero else load(params, j, n)) - change)
            else:
                sums += change * change
        return sum_lanes(sums)

    return span


_measure_plain, _apply_plain = (_span_for(False, False, commit) for commit in (False, True))
_measure_momentum, _apply_momentum = (_span_for(True, False, commit) for commit in (False, True))
_measure_adagrad, _apply_adagrad = (_span_for(False, True, commit) for commit in (False, True))
_measure_adam, _apply_adam = (_span_for(True, True, commit) for commit in (False, True))


@device_function
def _block(segment: Longs, rule: _Coefficients, index: int, scale: float, commit: bool) -> float:
    """Measure or apply the step of the rows, or parts of rows, in one block of the gradient."""
    rows, width = longs_at(segment[table.ROWS]), segment[table.WIDTH]
    source, stop = index * BLOCK, min((index + 1) * BLOCK, segment[table.SIZE])
    result = 0.0
    while source < stop:
        slot, column = divmod(source, width)
        row, count = rows[slot] if given(rows) else 0, min(width - column, stop - source)
        if segment[table.ROW_START] <= row < segment[table.ROW_STOP]:
            target = row * width + column
            ahead = target + _FLOATS_AHEAD
            if given(rows) and source + _ROWS_AHEAD * width < segment[table.SIZE]:
                ahead = rows[slot + _ROWS_AHEAD] * width + column
            span = segment, rule, source, target, ahead, count, float32(scale)
            if segment[table.SQUARE] and segment[table.AVERAGE]:
                result += _apply_adam(*span) if commit else _measure_adam(*span)
            elif segment[table.SQUARE]:
                result += _apply_adagrad(*span) if commit else _measure_adagrad(*span)
            elif segment[table.AVERAGE]:
                result += _apply_momentum(*span) if commit else _measure_momentum(*span)
            else:
                result += _apply_plain(*span) if commit else _measure_plain(*span)
        source += count
    return result


class _StepArgs(NamedTuple):
    """The first seven are addresses: of the table's arrays, and of three more that hold float64."""

    segments: int
    rules: int
    block_starts: int
    bounds: int
    partials: int  # [blocks]  the sum of squares of each block's step
    factors: int  # [components + 1]  each component's factor, then the global factor, or NaN to skip the step
    norms: int  # [components]  `Limits.norms`
    counts: Longs
    num_segments: int
    num_components: int
    num_blocks: int


@device_function
def _segment(args: _StepArgs, index: int) -> Longs:
    return at(longs_at(args.segments), index * table.COLUMNS)


@device_function
def _sweep(group: ThreadGroup, args: _StepArgs, commit: bool) -> None:
    """Measure or apply every block. Threads take stretches of blocks as they come free."""
    partials, factors = doubles_at(args.partials), doubles_at(args.factors)
    stretch = min(1 + args.num_blocks // (_STRETCHES_PER_THREAD * group.size), _LONGEST_STRETCH)
    index = 0
    while True:
        start = next_task(group) * stretch
        if start >= args.num_blocks:
            break
        for block in range(start, min(start + stretch, args.num_blocks)):
            while index + 1 < args.num_segments and _segment(args, index + 1)[table.FIRST_BLOCK] <= block:
                index += 1
            segment = _segment(args, index)
            rule = _coefficients(segment, at(doubles_at(args.rules), index * table.RULE_COLUMNS))
            own_block, scale = block - segment[table.FIRST_BLOCK], 1.0
            if commit and args.num_components:
                if not math.isnan(factors[args.num_components]):
                    scale = factors[segment[table.COMPONENT]] * factors[args.num_components]
                elif not rule.from_zero:
                    continue
            result = _block(segment, rule, own_block, scale, commit)
            if result == math.inf:
                result = _block(segment, rule, own_block, table.SHRINK, commit) / table.SHRINK**2
            if not commit:
                partials[block] = result


@device_function
def _find_factors(args: _StepArgs) -> None:
    """Turn the blocks' sums into `factors`, and count the limits that act."""
    bounds, partials, factors = doubles_at(args.bounds), doubles_at(args.partials), doubles_at(args.factors)
    block_starts, last, overall = longs_at(args.block_starts), args.num_components, 0.0
    for component in range(last):
        square = 0.0
        for block in range(block_starts[component], block_starts[component + 1]):
            square += partials[block]
        norm = doubles_at(args.norms)[component] = math.sqrt(square)
        factors[component] = bounds[component] / norm if norm > bounds[component] else 1.0
        overall += (factors[component] * norm) ** 2
    norm = math.sqrt(overall)
    if not norm < math.inf:
        factors[last] = math.nan
        args.counts[SKIPPED] += 1
        return
    factors[last] = bounds[last] / norm if norm > bounds[last] else 1.0
    args.counts[GLOBAL_LIMITED] += factors[last] < 1
    for component in range(last):
        args.counts[LIMITED + component] += factors[component] < 1


@Kernel
def _step(group: ThreadGroup, args: _StepArgs) -> None:
    finite = True
    first_phase = _MEASURE if args.num_components else _APPLY
    # The phases are a loop so that `_sweep` is called from one place, which keeps compiling short.
    for phase in range(first_phase, _APPLY + 1):
        _sweep(group, args, phase == _APPLY)
        barrier(group)
        if phase == _MEASURE:
            if group.rank == 0:
                _find_factors(args)
            barrier(group)
            finite = not math.isnan(doubles_at(args.factors)[args.num_components])
    if finite and group.rank == 0:
        for index in range(args.num_segments):
            segment = _segment(args, index)
            if segment[table.STEPS] and segment[table.CHUNK] == 0:  # a parameter's chunks share its count
                floats_at(segment[table.STEPS])[0] += 1


def step(updates: list[Update], limits: Limits | None) -> None:
    """The reference's `step`, for float32 tensors, each update's in one dense layout."""
    built = table.build(updates, limits, BLOCK)
    partials, factors = array("d", bytes(8 * built.num_blocks if limits else 0)), array("d", built.bounds)
    arrays = built.segments, built.rules, built.block_starts, built.bounds, partials, factors
    addresses = [each.buffer_info()[0] for each in arrays]
    sizes = built.num_segments, built.num_components, built.num_blocks
    elements = sum(built.segments[table.SIZE :: table.COLUMNS])
    outputs = (limits.norms.data_ptr(), limits.counts) if limits else (0, None)
    _step((*addresses, *outputs, *sizes), threads=1 + elements // (2 * BLOCK))
