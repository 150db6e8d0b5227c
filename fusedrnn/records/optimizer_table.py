"""An optimizer step's tensors as a table of addresses, so that one launch can serve them all.

The Triton and the Numba kernels both read the table, so this module imports neither.

A *segment* is one chunk of one parameter, and its gradient is cut into *blocks* of one size.
Blocks are numbered component by component, so a component's norm is a sum over a range of them.
"""

import itertools
import operator
from array import array
from typing import NamedTuple

from fusedrnn.records.optimizer import Limits, Update, UpdateRule

# The columns of `Table.segments`. First the addresses, which are 0 for a tensor that is absent.
PARAM, GRAD, AVERAGE, SQUARE, PEAK, STEPS, ROWS = range(7)
SIZE = 7  # elements of the gradient
WIDTH = 8  # elements in a row; a dense segment is one row
ROW_START, ROW_STOP = 9, 10  # a sparse segment reads the whole gradient, and keeps to these rows
CHUNK = 11  # which chunk of its parameter the segment is
COMPONENT = 12
FIRST_BLOCK = 13
ALIGNED = 14  # whether every row of every tensor starts and ends on 16 bytes
DECAYS = 15  # whether the step depends on the parameter
COLUMNS = 16

# The columns of `Table.rules`, which are the fields of `UpdateRule`.
RULE_COLUMNS = len(UpdateRule._fields)
LR, SIGN, WEIGHT_DECAY, DECOUPLED_DECAY, MOMENTUM, DAMPENING, NESTEROV, BETA2, EPS = range(9)
LR_DECAY, FROM_ZERO = range(9, RULE_COLUMNS)

# If a block's sum of squares overflows float32, the block is measured again with its step scaled by this.
SHRINK = 2.0**-80


class Table(NamedTuple):
    """These are Python's arrays, since making tensors would take a large share of a step's host time."""

    segments: array  # int64 [S, COLUMNS]
    rules: array  # float64 [S, RULE_COLUMNS]
    block_starts: array  # int64 [components + 1]
    bounds: array  # float64 [components + 1]; the last is the global one
    num_segments: int
    num_components: int  # 0 with no limits
    num_blocks: int


def build(updates: list[Update], limits: Limits | None, block_size: int) -> Table:
    """Each update's tensors are float32 and have one dense layout."""
    segments: list[int] = []
    rules: list[float] = []
    bounds = [*limits.components, limits.overall] if limits else [0.0]
    block_counts = [0] * len(bounds)  # a zero, and then the number of blocks in each component
    num_blocks = 0
    parts = [
        (update.component + chunk, chunk, update) for update in updates for chunk in range(update.chunks)
    ]
    if limits:
        parts.sort(key=operator.itemgetter(0))
    for component, chunk, (rule, _, chunks, param, grad, rows, steps, average, square, peak) in parts:
        if rows is None:
            size = width = grad.numel() // chunks
            offset, row_start, row_stop = 4 * size * chunk, 0, 1
        else:
            size, width = grad.numel(), param.shape[1:].numel()
            offset, row_start, row_stop = 0, len(param) * chunk // chunks, len(param) * (chunk + 1) // chunks
        low_bits = 4 * width
        for tensor in (param, grad, average, square, peak):
            address = 0 if tensor is None else tensor.data_ptr() + offset
            segments.append(address)
            low_bits |= address
        segments += (0 if steps is None else steps.data_ptr(), 0 if rows is None else rows.data_ptr())
        segments += (size, width or 1, row_start, row_stop, chunk, component, num_blocks)
        segments += (low_bits % 16 == 0, rule.weight_decay != 0 or rule.decoupled_decay != 0)
        rules += rule
        blocks = -(-size // block_size) or 1  # an empty gradient still counts as a step
        num_blocks += blocks
        if limits:
            block_counts[component + 1] += blocks
    block_starts = array("q", itertools.accumulate(block_counts))
    arrays = array("q", segments), array("d", rules), block_starts, array("d", bounds)
    return Table(*arrays, len(parts), len(bounds) - 1, num_blocks)
