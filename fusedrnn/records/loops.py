"""The time loop that the compiler hands to a back end. The forward and the backward pass are one each.

    for t in time order:
        for stage in loop.stages:
            for each row, for each of stage.passes:  element-wise work, and sums along the row
            for each of stage.products:              result = operand @ matrix

Rows never meet. Lengths, resets, truncation and clipping are already part of the element-wise work, so a
back end knows nothing of them. `reference/scan_loop.py` runs a loop in plain PyTorch.

Within a step, nothing that a pass writes is read before the next stage, except by its own stage's products.
So the passes of a stage may run in any order, or fused, and so may its products.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

# The element-wise operations that a back end provides, with their numbers of operands. All values are
# float32. A comparison gives 1 or 0, and `where` takes anything but 0 as true. NaN and infinity behave as
# in PyTorch: `maximum` and `minimum` pass a NaN on, and `round` sends halves to the even neighbour.
PRIMITIVES = {
    **dict.fromkeys(["neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh"], 1),
    **dict.fromkeys(["erf", "sin", "cos", "atan", "floor", "round"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "eq", "ne"], 2),
    "where": 3,
}

# shared    [width]        the same for all rows and steps. It is only read.
# sequence  [B, width]     the same at all steps. It is either only read, or only added to.
# step      [T, B, width]  a step sees slice t.
# carry     [2, B, width]  the loop's n-th step reads half n % 2, and writes all of the other half.
# scratch   [B, width]     written and then read within one step.
# operand   [B, width]     scratch that passes write in full, and that only products read.
Kind = Literal["shared", "sequence", "step", "carry", "scratch", "operand"]


@dataclass(frozen=True)
class Buffer:
    kind: Kind
    width: int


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

    tensors: Sequence[Tensor | Carry | Columns | None]  # for each buffer; None for scratch and operands
    matrices: Sequence[Tensor]
    reverse: bool


@dataclass(frozen=True)
class Load:
    """Column j of a pass reads column `start + j` of the buffer, or `start` itself if it is broadcast."""

    buffer: int
    start: int
    broadcast: bool


@dataclass(frozen=True)
class Apply:
    op: str  # one of PRIMITIVES
    operands: tuple[int, ...]  # earlier values of the pass


@dataclass(frozen=True)
class Constant:
    value: float  # finite


@dataclass(frozen=True)
class Store:
    """`set` and `add` write column j of a value to column `start + j` of the buffer.

    `sum` sets column `start` to the sum of the value over the pass's columns.
    """

    value: int
    buffer: int
    start: int
    mode: Literal["set", "add", "sum"]


@dataclass(frozen=True)
class Pass:
    """Element-wise work on `width` columns of a row. A value may be the same in all of them."""

    width: int
    values: tuple[Load | Apply | Constant, ...]
    stores: tuple[Store, ...]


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

    @functools.cached_property
    def digest(self) -> str:
        """Loops with the same digest may share their compiled code."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]

    def may_overwrite(self, read: int, written: int) -> bool:
        """Whether two step buffers may share their memory, where a row's passes run one after another.

        They may if no column of `read` is loaded once that column of `written` has been stored.
        """
        stored: list[range] = []
        for work in (work for stage in self.stages for work in stage.passes):
            own = [range(x.start, x.start + work.width) for x in work.stores if x.buffer == written]
            for load in (x for x in work.values if isinstance(x, Load) and x.buffer == read):
                span = range(load.start, load.start + (1 if load.broadcast else work.width))
                # Within a pass, a column is loaded just before the same column is stored.
                others = stored + [each for each in own if each != span]
                if any(span.start < other.stop and other.start < span.stop for other in others):
                    return False
            stored += own
        return self.buffers[read] == self.buffers[written]
