"""What the LSTM's back ends agree on. Nothing here depends on a tile or a device.

T steps, B rows, D directions, I inputs, H cells, R recurrent width (H with no projection) and
P non-recurrent outputs. Gates are in PyTorch's order: i, f, g, o. `kernels.lstm` and `cpu.lstm`
each give `matmul`, `forward_scan` and `backward_scan` over these types.
"""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

# Bits of `flags`, uint8 [D, T, B]. With no flags, none is set.
SKIP = 1  # past the row's end: the state and its gradient pass by, and the output is zero
CLEAR = 2  # the step reads a zero state
FROZEN = 4  # the step runs as under no_grad, although it lies between `start` and `stop`
BOUNDARY = 8  # the gradient of the state that the step wrote may be zeroed

CLIP_MODES = ("none", "joint", "split", "value")
NO_CLIP, JOINT, SPLIT, VALUE = range(4)

# `counts`, int64 [D, 2, 3], has a row for each clipper and a column for each kind of count.
CELL_CLIPPER, STATE_CLIPPER = range(2)  # the joint clipper counts as the cell's
CLIPPED, ZEROED, PROCESSED = range(3)


class Weights(NamedTuple):
    """One layer's parameters. The matrices have the input's dtype; the rest is float32 or wider."""

    input: Tensor  # [D, 4H, I]
    recurrent: Tensor  # [D, 4H, R]
    bias: Tensor | None = None  # [D, 4H]
    projection: Tensor | None = None  # [D, R + P, H]
    projection_bias: Tensor | None = None  # [D, R + P]
    peephole: Tensor | None = None  # [D, 3, H]


class Options(NamedTuple):
    start: int  # gradients flow through the steps start <= t < stop, with stop <= T
    stop: int
    reverse: bool = False  # of the first direction; a second always runs in reverse
    bptt_steps: int = 0  # zero: no cuts
    decay: float = 1.0
    clip_mode: int = NO_CLIP
    clip_threshold: float = math.inf
    zeroing_threshold: float = math.inf

    def within(self, T: int) -> "Options":
        """Cut to T steps. A traced call keeps its options, and may meet an input of any length."""
        if not all(type(size) is int for size in (T, self.start, self.stop)):  # a compiler has cut them
            return self
        return self._replace(start=min(self.start, T), stop=min(self.stop, T))

    def windows(self) -> tuple[int, int, int]:
        """(origin, length, count) of the stretches whose backward passes are independent.

        The backward scan treats row b of window w as row w * B + b, whose step j is at time
        origin + w * length + j. Times outside start <= t < stop count as SKIP.
        """
        length = self.bptt_steps
        if not length or self.start == self.stop or self.start // length == (self.stop - 1) // length:
            return self.start, self.stop - self.start, 1
        origin = self.start - self.start % length
        return origin, length, -((origin - self.stop) // length)


class Saved(NamedTuple):
    """All that backward needs of a step, for the steps from `start` to `stop`. All is zero at a step
    that is SKIP, and so is `state` at one that is FROZEN."""

    gates: Tensor  # [D, steps, B, 4H] float32, after their nonlinearities
    cell: Tensor  # [D, steps, B, H] float32, as the step read it
    state: Tensor  # [D, steps, B, R], as it entered the recurrent product
    spent: bool = False  # no later backward pass will read these, so this one may write over `gates`


class Forward(NamedTuple):
    output: Tensor  # [T, B, D * R]
    state: Tensor  # [D, B, R] float32
    cell: Tensor  # [D, B, H] float32
    hidden: Tensor | None  # [D, T, B, H] o * tanh(c), where P > 0
    saved: Saved


class Backward(NamedTuple):
    """Per-row results are zero at a step that is SKIP or FROZEN."""

    grad_gates: Tensor  # [D, steps, B, 4H], before their nonlinearities
    grad_projection: Tensor | None  # [D, steps, B, R]
    hidden: Tensor | None  # [D, steps, B, H], the projection's input again
    grad_bias: Tensor  # [D, 4H] float32
    grad_peephole: Tensor | None  # [D, 3, H] float32
    grad_state: Tensor  # [D, windows * B, R] float32, of what each window read first
    grad_cell: Tensor  # [D, windows * B, H] float32
    counts: Tensor  # [D, 2, 3]


class Matmul(Protocol):
    def __call__(
        self, left: Tensor, right: Tensor, rows: Tensor | None = None, terms: Tensor | None = None
    ) -> Tensor:
        """[D, M, K] @ [D, K, N]. One of two hints may spare it the work on padding.

        Outside `rows`, bool [M], the result may be zero instead. Outside `terms`, bool [K], the
        operands are zero.
        """
