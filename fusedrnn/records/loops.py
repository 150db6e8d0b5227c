"""The time loop that the compiler hands to a back end. The forward and the backward pass are one each.

    for t in time order:
        for stage in loop.stages:
            for each row, for each of stage.passes:  element-wise work, and sums and maxima within the row
            for each of stage.products:              result = operand @ matrix

Rows never meet. Lengths, resets, truncation and clipping are already part of the element-wise work, so a
back end knows nothing of them. `reference/scan_loop.py` runs a loop in plain PyTorch.

Within a step, nothing that a pass writes is read before the next stage, except by its own stage's products.
So the passes of a stage may run in any order, or fused, and so may its products.

**Axes.** A buffer's row is flat. A pass has a shape, and each load and store has a stride for each axis of
that shape, as in `as_strided`. A stride of 0 makes a load a broadcast, and a store a sum or a maximum. Most
cells need one axis, with strides of 1 or 0: their loops are `plain`.

**Strips.** A loop that is not plain and has no product has `strips`: the sizes of the axes that its
recurrence never crosses, such as heads or channels. There may be none. A strip is one row with a range of
each such axis, of the back end's choosing. It may run through all T steps alone, since:

- The first axes of every pass are the strip axes. A strip runs the part of the pass that lies in its ranges.
- The `PRIVATE` buffers have `strip_strides`. Column c lies at place `c // stride % size` of a strip axis, and
  only the strip that has this place touches it. So a strip may hold its columns anywhere, in any layout.
- A private buffer whose stride is 0 lacks that axis, and each strip works out a copy of its own. The passes
  that write it have a size of 1 along that axis, and every strip runs them.
- Any other pass with a size of 1 there writes no private buffer. Only the first strip along the axis runs it.
- A `sum` or an `add` to a step or a sequence buffer may have a stride of 0 along a strip axis. Several strips
  then have terms for one column. The loop never reads it, so they may be added up later, in a fixed order.

**Replay.** Such a loop need not save every step's values for backward. Step t belongs to stretch
`t // STRETCH`. Forward copies its carries to kept buffers before its first step in each stretch.
Backward has `replay`, and does this for each stretch:

    set the carries in `loop.kept` from their kept buffers
    for t in the stretch, in forward's order:   run loop.replay, which fills the replayed buffers, and
                                                writes the gradients that need none from later steps
    for t in the stretch, in backward's order:  run loop.stages, which reads them
"""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

# The element-wise operations that a back end provides, with their numbers of operands. All values are
# float32. A comparison gives 1 or 0, and `where` takes anything but 0 as true. NaN and infinity behave as
# in PyTorch: `maximum` and `minimum` pass a NaN on, and `round` sends halves to the even neighbour.
PRIMITIVES = {
    **dict.fromkeys(["neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh"], 1),
    **dict.fromkeys(["erf", "sin", "cos", "atan", "floor", "round"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "eq", "ne"], 2),
    "fmod": 2,
    "where": 3,
}
CHEAP = frozenset(["add", "sub", "mul", "neg", "abs", "where", "maximum", "minimum", "lt", "le", "eq", "ne"])

# shared    [width]        the same for all rows and steps. It is only read.
# sequence  [B, width]     the same at all steps. It is either only read, or only added to.
# step      [T, B, width]  a step sees slice t.
# carry     [2, B, width]  the loop's n-th step reads half n % 2, and writes all of the other half.
# scratch   [B, width]     written and then read within one step.
# operand   [B, width]     scratch that passes write in full, and that only products read.
# kept      [S, B, width]  a carry at the start of each of the S stretches. No pass touches it.
# replayed  [STRETCH, B, width]  scratch of which a step sees slice t % STRETCH.
Kind = Literal["shared", "sequence", "step", "carry", "scratch", "operand", "kept", "replayed"]

PRIVATE = ("carry", "scratch", "replayed")  # the kinds that a loop with strips both writes and reads
STRETCH = 24


@dataclass(frozen=True)
class Buffer:
    kind: Kind
    width: int
    strip_strides: tuple[int, ...] = ()  # one for each strip axis, if the buffer is private


class Carry(NamedTuple):
    """The states, or their gradients, with which a carry starts and ends. Both are [B, width]."""

    initial: Tensor | None  # None for zeros
    final: Tensor


class Columns(NamedTuple):
    """A step buffer that is some of the columns of a wider tensor, as one direction's output is."""

    tensor: Tensor
    start: int


class Direction(NamedTuple):
    """What one of the directions that run a loop together gives it."""

    tensors: Sequence[Tensor | Carry | Columns | None]  # for each buffer; None for the loop's own memory
    matrices: Sequence[Tensor]
    reverse: bool


@dataclass(frozen=True)
class Load:
    """Element (i, j, ...) of a pass reads column `start + i * strides[0] + j * strides[1] + ...`."""

    buffer: int
    start: int
    strides: tuple[int, ...]

    @property
    def broadcast(self) -> bool:
        """Whether the whole pass reads one column."""
        return not any(self.strides)


@dataclass(frozen=True)
class Apply:
    op: str  # one of PRIMITIVES
    operands: tuple[int, ...]  # earlier values of the pass


@dataclass(frozen=True)
class Constant:
    value: float  # finite


@dataclass(frozen=True)
class Store:
    """Sends each element of a value to the column that a `Load` would read. Other columns stay as they are.

    Only a stride of 0 sends several to one column, and `set` has none along an axis that is longer than 1.
    `sum` sets the column to their sum, `add` adds their sum to it, and `max` sets it to the largest, or to
    NaN if there is one. Only a scratch buffer gets a `max`.
    """

    value: int
    buffer: int
    start: int
    mode: Literal["set", "add", "sum", "max"]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Pass:
    """Element-wise work of this shape, for one row. A value may be the same along any of the axes."""

    shape: tuple[int, ...]
    values: tuple[Load | Apply | Constant, ...]
    stores: tuple[Store, ...]

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def accesses(self) -> list[Load | Store]:
        return [*(value for value in self.values if isinstance(value, Load)), *self.stores]

    @property
    def plain(self) -> bool:
        """Whether it has one axis, and works on neighbouring columns or sums them all."""
        strides = {"set": (1,), "add": (1,), "sum": (0,)}
        in_order = all(x.strides in ((0,), (1,)) for x in self.accesses)
        return in_order and all(x.strides == strides.get(x.mode) for x in self.stores)

    def span(self, access: Load | Store) -> range:
        """From the first column of an access to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, access.strides, strict=True))
        return range(access.start, access.start + reach + 1)

    def with_accesses(self, change: Callable[[Any], Any]) -> "Pass":
        """The pass with `change(access)` in place of each load and store."""
        values = tuple(change(value) if isinstance(value, Load) else value for value in self.values)
        return Pass(self.shape, values, tuple(map(change, self.stores)))

    def rearranged(self, axes: Sequence[tuple[int, int, int]]) -> "Pass":
        """The pass with new axes. Each is a size, an old axis, and the steps along that which one step is."""

        def moved(access: Load | Store) -> Load | Store:
            return replace(access, strides=tuple(steps * access.strides[old] for _, old, steps in axes))

        return replace(self.with_accesses(moved), shape=tuple(size for size, _, _ in axes))


@dataclass(frozen=True)
class Product:
    """Sets the whole of `result`, a scratch buffer. Several products may share an operand."""

    operand: int
    matrix: int  # which of the call's matrices: [the operand's width, the result's width]
    result: int


@dataclass(frozen=True)
class Stage:
    passes: tuple[Pass, ...]
    products: tuple[Product, ...]


@dataclass(frozen=True, eq=False)
class Loop:
    buffers: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    strips: tuple[int, ...] | None = None
    kept: tuple[tuple[int, int], ...] = ()  # pairs of a carry and its kept buffer
    replay: tuple[Stage, ...] = ()  # if there are any, the carries in `kept` are theirs, and get no tensor

    @property
    def passes(self) -> list[Pass]:
        return [work for stage in (*self.replay, *self.stages) for work in stage.passes]

    @property
    def widest_carry(self) -> Buffer:
        return max((buffer for buffer in self.buffers if buffer.kind == "carry"), key=lambda x: x.width)

    @functools.cached_property
    def plain(self) -> bool:
        return self.strips is None and all(work.plain for work in self.passes)

    @functools.cached_property
    def narrow(self) -> bool:
        """Whether it is small, and has no product and no pass that fills a vector of eight floats."""
        widths = [work.width for work in self.passes for _ in work.values]
        multiplies = any(stage.products for stage in self.stages)
        return self.plain and not multiplies and max(widths) < 8 and sum(widths) < 2000

    @functools.cached_property
    def digest(self) -> str:
        """Loops with the same digest may share their compiled code."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]

    def may_overwrite(self, read: int, written: int) -> bool:
        """Whether two step buffers, or the halves of a carry, may share their memory.

        They may if a row's passes run one after another, and no column of `read` is loaded once that column
        of `written` has been stored.
        """
        stored: list[range] = []
        for work in self.passes:
            own = [x for x in work.stores if x.buffer == written]
            for load in (x for x in work.values if isinstance(x, Load) and x.buffer == read):
                # Within a pass, a column is loaded just before the same column is set.
                apart = [x for x in own if (x.start, x.strides, x.mode) != (load.start, load.strides, "set")]
                span, others = work.span(load), stored + [*map(work.span, apart)]
                if any(span.start < other.stop and other.start < span.stop for other in others):
                    return False
            stored += map(work.span, own)
        return self.buffers[read] == self.buffers[written]
