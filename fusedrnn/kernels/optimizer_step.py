"""The optimizer step, over the table that `fusedrnn.records.optimizer_table` describes, with no host sync.

It launches `prepare` and `apply`. With limits, `measure`, `norms` and `decide` run between the two.
Measuring stores only a sum for each block, and applying computes the step again, since memory
sets the pace. Sums have a fixed order, so the result is the same on every run.
"""

# Triton reads the annotations of a kernel's arguments, so they have none.
# mypy: allow-untyped-defs
import itertools
from array import array

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedrnn.kernels.runtime.device import on_device
from fusedrnn.records import optimizer as optimizer_types
from fusedrnn.records import optimizer_table as table
from fusedrnn.records.optimizer import Limits, Update

BLOCK = tl.constexpr(4096)  # elements of a gradient for one program
SLICE = tl.constexpr(1024)  # elements of its block that a program holds at a time
LIST = tl.constexpr(256)  # table entries in one load
# The columns of `scales`: the gradient's weight in the new average, the learning rate with the first
# moment's bias correction, and the second moment's correction as a factor on its square root.
GAIN, RATE, CORRECTION, NUM_SCALES = map(tl.constexpr, range(4))

# The table's constants are copied here, because Triton's cache notices a change in a constexpr of this
# module, but not in another module's attribute.
PARAM, GRAD, STEPS, ROWS = map(tl.constexpr, (table.PARAM, table.GRAD, table.STEPS, table.ROWS))
AVERAGE, SQUARE, PEAK = map(tl.constexpr, (table.AVERAGE, table.SQUARE, table.PEAK))
SIZE, WIDTH, ROW_START, ROW_STOP = map(
    tl.constexpr, (table.SIZE, table.WIDTH, table.ROW_START, table.ROW_STOP)
)
CHUNK, COMPONENT, FIRST_BLOCK = map(tl.constexpr, (table.CHUNK, table.COMPONENT, table.FIRST_BLOCK))
ALIGNED, DECAYS, COLUMNS = map(tl.constexpr, (table.ALIGNED, table.DECAYS, table.COLUMNS))
LR, SIGN, BETA2, EPS = map(tl.constexpr, (table.LR, table.SIGN, table.BETA2, table.EPS))
WEIGHT_DECAY, DECOUPLED_DECAY = map(tl.constexpr, (table.WEIGHT_DECAY, table.DECOUPLED_DECAY))
MOMENTUM, DAMPENING, NESTEROV = map(tl.constexpr, (table.MOMENTUM, table.DAMPENING, table.NESTEROV))
LR_DECAY, FROM_ZERO = map(tl.constexpr, (table.LR_DECAY, table.FROM_ZERO))
RULE_COLUMNS, SHRINK = map(tl.constexpr, (table.RULE_COLUMNS, table.SHRINK))
SKIPPED, GLOBAL_LIMITED = map(tl.constexpr, (optimizer_types.SKIPPED, optimizer_types.GLOBAL_LIMITED))
LIMITED = tl.constexpr(optimizer_types.LIMITED)


@triton.jit(do_not_specialize=["num_segments"])
def step_prepare_kernel(
    segments_ptr,  # [S, COLUMNS] int64, as `optimizer_table` describes
    rules_ptr,  # [S, RULE_COLUMNS] float64
    scales_ptr,  # [S, NUM_SCALES] float32, out
    num_segments,
):
    """Write `scales`. They depend on the count of steps not skipped, which only the device knows."""
    index = tl.program_id(0) * LIST + tl.arange(0, LIST)
    index = tl.minimum(index, num_segments - 1)  # spare lanes repeat the last segment
    segment_ptr, rule_ptr = segments_ptr + index * COLUMNS, rules_ptr + index * RULE_COLUMNS
    address = tl.load(segment_ptr + STEPS)
    steps = tl.load(address.to(tl.pointer_type(tl.float32)), mask=address != 0, other=0).to(tl.float64) + 1
    adam = (tl.load(segment_ptr + SQUARE) != 0) & (tl.load(segment_ptr + AVERAGE) != 0)
    momentum = tl.load(rule_ptr + MOMENTUM)
    gain = tl.where(adam, 1 - momentum, tl.where(steps > 1, 1 - tl.load(rule_ptr + DAMPENING), 1.0))
    rate = tl.load(rule_ptr + LR) / (1 - _power(tl.where(adam, momentum, 0.0), steps))
    rate /= 1 + (steps - 1) * tl.load(rule_ptr + LR_DECAY)
    correction = 1 / tl.sqrt(1 - _power(tl.where(adam, tl.load(rule_ptr + BETA2), 0.0), steps))
    tl.store(scales_ptr + index * NUM_SCALES + GAIN, gain.to(tl.float32))
    tl.store(scales_ptr + index * NUM_SCALES + RATE, rate.to(tl.float32))
    tl.store(scales_ptr + index * NUM_SCALES + CORRECTION, correction.to(tl.float32))


@triton.jit
def _power(base, exponent):
    return tl.where(base > 0, tl.exp(exponent * tl.log(tl.where(base > 0, base, 1.0))), 0.0)


@triton.jit
def _segment_of(segments_ptr, num_segments, block):
    """The last segment that starts at or before this block."""
    found = -1
    start = 0
    while start < num_segments:
        index = start + tl.arange(0, LIST)
        first_ptr = segments_ptr + index * COLUMNS + FIRST_BLOCK
        found += tl.sum(
            (tl.load(first_ptr, mask=index < num_segments, other=block + 1) <= block).to(tl.int32)
        )
        start += LIST
    return found


@triton.jit
def _tensor(segment_ptr, COLUMN: tl.constexpr, PACK: tl.constexpr):
    pointer = tl.load(segment_ptr + COLUMN).to(tl.pointer_type(tl.float32))
    return tl.multiple_of(pointer, 4 * PACK)


@triton.jit
def _slice(segment_ptr, rule_ptr, scale_ptr, start, scale, COMMIT: tl.constexpr, PACK: tl.constexpr):
    """Compute the step of SLICE elements, times `scale`, and return its squares. Apply it if COMMIT.

    Elements go in packs that share a row and a mask, so that a pack of 4 is one 16-byte load.
    """
    sources = start // PACK + tl.arange(0, SLICE // PACK)
    inside = sources * PACK < tl.load(segment_ptr + SIZE)
    targets = sources
    rows_address = tl.load(segment_ptr + ROWS)
    if rows_address != 0:
        width = tl.load(segment_ptr + WIDTH) // PACK
        slots = sources // width
        rows = tl.load(rows_address.to(tl.pointer_type(tl.int64)) + slots, mask=inside, other=-1)
        inside = (rows >= tl.load(segment_ptr + ROW_START)) & (rows < tl.load(segment_ptr + ROW_STOP))
        targets = sources + (rows - slots) * width
    sources = sources[:, None] * PACK + tl.arange(0, PACK)[None, :]
    targets = targets[:, None] * PACK + tl.arange(0, PACK)[None, :]
    mask = inside[:, None]

    weight_decay = tl.load(rule_ptr + WEIGHT_DECAY).to(tl.float32)
    shrinkage = (tl.load(rule_ptr + LR) * tl.load(rule_ptr + DECOUPLED_DECAY)).to(tl.float32)
    momentum = tl.load(rule_ptr + MOMENTUM).to(tl.float32)
    decays = tl.load(segment_ptr + DECAYS) != 0
    kept = tl.load(rule_ptr + FROM_ZERO).to(tl.int32) == 0
    has_average = tl.load(segment_ptr + AVERAGE) != 0
    has_square = tl.load(segment_ptr + SQUARE) != 0
    has_peak = tl.load(segment_ptr + PEAK) != 0
    param_ptr = _tensor(segment_ptr, PARAM, PACK) + targets
    average_ptr = _tensor(segment_ptr, AVERAGE, PACK) + targets
    square_ptr = _tensor(segment_ptr, SQUARE, PACK) + targets
    peak_ptr = _tensor(segment_ptr, PEAK, PACK) + targets

    # The loads are masked rather than branched over, so that they are all in flight together.
    grad = tl.load(_tensor(segment_ptr, GRAD, PACK) + sources, mask=mask, other=0)
    param = tl.load(param_ptr, mask=mask & (kept if COMMIT else decays), other=0)
    average = tl.load(average_ptr, mask=mask & has_average, other=0)
    square = tl.load(square_ptr, mask=mask & has_square, other=0)
    peak = tl.load(peak_ptr, mask=mask & has_peak, other=0)

    grad *= tl.load(rule_ptr + SIGN).to(tl.float32)
    if weight_decay != 0:
        grad += weight_decay * param
    average = momentum * average + tl.load(scale_ptr + GAIN) * grad
    direction = average
    if tl.load(rule_ptr + NESTEROV) != 0:
        direction = grad + momentum * average
    if has_square:
        beta2 = tl.load(rule_ptr + BETA2)
        square_gain = tl.where(has_average, (1 - beta2).to(tl.float32), 1.0)  # Adagrad has no average
        square = beta2.to(tl.float32) * square + square_gain * grad * grad
        peak = tl.where(peak > square, peak, square)
        eps = tl.load(rule_ptr + EPS).to(tl.float32)
        direction /= tl.sqrt(peak) * tl.load(scale_ptr + CORRECTION) + eps
    change = tl.load(scale_ptr + RATE) * direction
    if shrinkage != 0:
        change += shrinkage * param
    change *= scale

    if COMMIT:
        tl.store(param_ptr, param - change, mask=mask)
        tl.store(average_ptr, average, mask=mask & has_average)
        tl.store(square_ptr, square, mask=mask & has_square)
        tl.store(peak_ptr, peak, mask=mask & has_peak)
    return change * change + 0 * square  # a second moment that overflowed counts as a NaN


@triton.jit
def _slices(segment_ptr, rule_ptr, scale_ptr, start, stop, scale, COMMIT: tl.constexpr, PACK: tl.constexpr):
    squares = tl.zeros((SLICE // PACK, PACK), tl.float32)
    while start < stop:
        squares += _slice(segment_ptr, rule_ptr, scale_ptr, start, scale, COMMIT, PACK)
        start += SLICE
    return tl.sum(squares)


@triton.jit
def _block(segments_ptr, rules_ptr, scales_ptr, segment, block, scale, COMMIT: tl.constexpr):
    segment_ptr = segments_ptr + segment * COLUMNS
    rule_ptr, scale_ptr = rules_ptr + segment * RULE_COLUMNS, scales_ptr + segment * NUM_SCALES
    start = (block - tl.load(segment_ptr + FIRST_BLOCK)) * BLOCK
    stop = tl.minimum(start + BLOCK, tl.load(segment_ptr + SIZE))
    if tl.load(segment_ptr + ALIGNED) != 0:
        result = _slices(segment_ptr, rule_ptr, scale_ptr, start, stop, scale, COMMIT, 4)
    else:
        result = _slices(segment_ptr, rule_ptr, scale_ptr, start, stop, scale, COMMIT, 1)
    return result


@triton.jit(do_not_specialize=["num_segments"])
def step_measure_kernel(
    segments_ptr,
    rules_ptr,
    scales_ptr,
    partials_ptr,  # [blocks] float64, out: the sum of squares of each block's step
    num_segments,
):
    block = tl.program_id(0)
    segment = _segment_of(segments_ptr, num_segments, block)
    result = _block(segments_ptr, rules_ptr, scales_ptr, segment, block, 1.0, False).to(tl.float64)
    if result == float("inf"):
        result = _block(segments_ptr, rules_ptr, scales_ptr, segment, block, SHRINK, False).to(tl.float64)
        result = result / SHRINK / SHRINK
    tl.store(partials_ptr + block, result)


@triton.jit
def step_norms_kernel(
    partials_ptr,
    block_starts_ptr,  # [components + 1] int64
    norms_ptr,  # [components] float64, out
):
    """Each program owns one component."""
    component = tl.program_id(0)
    start, stop = tl.load(block_starts_ptr + component), tl.load(block_starts_ptr + component + 1)
    sums = tl.zeros((SLICE,), tl.float64)
    while start < stop:
        blocks = start + tl.arange(0, SLICE)
        sums += tl.load(partials_ptr + blocks, mask=blocks < stop, other=0)
        start += SLICE
    tl.store(norms_ptr + component, tl.sqrt(tl.sum(sums)))


@triton.jit
def _factor(norm, bound):
    return tl.where(norm > bound, bound / tl.maximum(norm, bound), 1.0)


@triton.jit(do_not_specialize=["num_components"])
def step_decide_kernel(
    norms_ptr,
    bounds_ptr,  # [components + 1] float64; the last is the global one
    factors_ptr,  # [components] float32, out: own factor times the global one, or -1 to skip the step
    counts_ptr,  # [LIMITED + components] int64, added to
    num_components,
):
    """One program finds the global norm, and then every factor."""
    squares = tl.zeros((LIST,), tl.float64)
    start = 0
    while start < num_components:
        index = start + tl.arange(0, LIST)
        norms = tl.load(norms_ptr + index, mask=index < num_components, other=0)
        norms *= _factor(norms, tl.load(bounds_ptr + index, mask=index < num_components, other=1))
        squares += norms * norms
        start += LIST
    norm = tl.sqrt(tl.sum(squares))
    finite = norm < float("inf")
    overall = _factor(norm, tl.load(bounds_ptr + num_components))
    # The counts use atomics because, with a plain load and store, the program's threads would race.
    tl.atomic_add(counts_ptr + SKIPPED, 1 - finite.to(tl.int64), sem="relaxed")
    tl.atomic_add(counts_ptr + GLOBAL_LIMITED, (finite & (overall < 1)).to(tl.int64), sem="relaxed")
    start = 0
    while start < num_components:
        index = start + tl.arange(0, LIST)
        mask = index < num_components
        norms = tl.load(norms_ptr + index, mask=mask, other=0)
        factors = _factor(norms, tl.load(bounds_ptr + index, mask=mask, other=1))
        tl.store(factors_ptr + index, tl.where(finite, factors * overall, -1.0).to(tl.float32), mask=mask)
        if finite:
            tl.atomic_add(counts_ptr + LIMITED + index, 1, mask=mask & (factors < 1), sem="relaxed")
        start += LIST


@triton.jit(do_not_specialize=["num_segments"])
def step_apply_kernel(
    segments_ptr,
    rules_ptr,
    scales_ptr,
    factors_ptr,  # None with no limits
    num_segments,
):
    block = tl.program_id(0)
    segment = _segment_of(segments_ptr, num_segments, block)
    segment_ptr = segments_ptr + segment * COLUMNS
    factor = 1.0
    if factors_ptr is not None:
        factor = tl.load(factors_ptr + tl.load(segment_ptr + COMPONENT))
        from_zero = tl.load(rules_ptr + segment * RULE_COLUMNS + FROM_ZERO).to(tl.int32) != 0
        factor = tl.where(from_zero & (factor < 0), 1.0, factor)
    if factor >= 0:
        _block(segments_ptr, rules_ptr, scales_ptr, segment, block, factor, True)
        address = tl.load(segment_ptr + STEPS)
        first = (block == tl.load(segment_ptr + FIRST_BLOCK)) & (tl.load(segment_ptr + CHUNK) == 0)
        if first & (address != 0):
            tl.atomic_add(address.to(tl.pointer_type(tl.float32)), 1.0, sem="relaxed")


def step(updates: list[Update], limits: Limits | None) -> None:
    """The reference's `step`, for float32 tensors on one device, each update's in one dense layout."""
    param = updates[0].param
    built = table.build(updates, limits, BLOCK.value)
    num_segments, num_components = built.num_segments, built.num_components
    with on_device(param):
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a step of fusedrnn.optim cannot be captured in a CUDA graph")
        segments, rules, block_starts, bounds = _upload(
            (built.segments, built.rules, built.block_starts, built.bounds), param.device
        )
        scales = param.new_empty(num_segments, NUM_SCALES.value)
        step_prepare_kernel[(triton.cdiv(num_segments, LIST.value),)](segments, rules, scales, num_segments)
        factors = None
        if limits:
            partials, norms = rules.new_empty(built.num_blocks), limits.norms
            factors = param.new_empty(num_components)
            step_measure_kernel[(built.num_blocks,)](
                segments, rules, scales, partials, num_segments, num_warps=8
            )
            step_norms_kernel[(num_components,)](partials, block_starts, norms)
            step_decide_kernel[(1,)](norms, bounds, factors, limits.counts, num_components)
        step_apply_kernel[(built.num_blocks,)](segments, rules, scales, factors, num_segments, num_warps=8)


def _upload(arrays: tuple[array, ...], device: torch.device) -> list[Tensor]:
    """Copy arrays of 8-byte elements in one transfer, from pinned memory so that the host goes on."""
    # Each array starts on 16 bytes, since Triton compiles a kernel again when an alignment changes.
    padded = [each.tobytes() + bytes(8 * (len(each) % 2)) for each in arrays]
    staged = torch.frombuffer(bytearray().join(padded), dtype=torch.int64)
    staged = staged.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else staged.clone()
    starts = itertools.accumulate((len(each) // 8 for each in padded), initial=0)
    dtypes = [torch.int64 if each.typecode == "q" else torch.float64 for each in arrays]
    return [staged[start:].view(dtype) for start, dtype in zip(starts, dtypes, strict=False)]
