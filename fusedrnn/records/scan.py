"""What every scan's back ends agree on, whatever the cell. T is steps, B rows and D directions."""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

# Bits of `flags`, uint8 [D, T, B]. With no flags, none is set.
SKIP = 1  # past the row's end: the state and its gradient pass by, and the output is zero
CLEAR = 2  # the step reads a zero state
FROZEN = 4  # the step runs as under no_grad, although it lies between `start` and `stop`
BOUNDARY = 8  # the gradient of the state that the step wrote may be zeroed
CUT = 16  # no gradient goes back from this step to the state that it read. Only a generated loop gets this

# A generated loop reads masks. Each is 1 where none of its flags is set.
MASKED_BY = (
    SKIP,  # the row has not ended
    SKIP | CLEAR,  # the step reads its state
    SKIP | FROZEN,  # the step has a gradient
    SKIP | CLEAR | FROZEN | CUT,  # the state gets a gradient
    BOUNDARY,  # no gradient is zeroed
)

CLIP_MODES = ("none", "joint", "split", "value")
NO_CLIP, JOINT, SPLIT, VALUE = range(4)
CLIPPED, ZEROED, PROCESSED = range(3)  # the three counts that a clipper keeps


class Windows(NamedTuple):
    """The stretches of time between two cuts of `bptt_steps`, whose backward passes are independent.

    The backward scan treats row b of window w as row w * B + b, whose step j is at time
    origin + w * length + j. Times outside start <= t < stop count as SKIP.
    """

    origin: int
    length: int
    number: int


class ScanOptions(NamedTuple):
    start: int  # gradients flow through the steps start <= t < stop, with stop <= T
    stop: int
    reverse: bool = False  # the first direction runs back in time; a second always does
    bptt_steps: int = 0  # zero for no cuts
    decay: float = 1.0
    clip_mode: int = NO_CLIP
    clip_threshold: float = math.inf
    zeroing_threshold: float = math.inf

    def within(self, T: int) -> "ScanOptions":
        """Cut to T steps. A traced call keeps its options, and may meet an input of any length."""
        if not (type(T) is type(self.start) is type(self.stop) is int):
            return self  # the sizes are symbolic, and torch.compile has already traced the cut
        return self if self.stop <= T else self._replace(start=min(self.start, T), stop=T)

    def counts_clips(self) -> bool:
        """As in Kaldi, clipping by value counts nothing."""
        return self.clip_mode in (JOINT, SPLIT)

    def windows(self) -> Windows:
        length = self.bptt_steps
        if not length or self.start == self.stop or self.start // length == (self.stop - 1) // length:
            return Windows(self.start, self.stop - self.start, 1)
        origin = self.start - self.start % length
        return Windows(origin, length, (self.stop - origin + length - 1) // length)


class Matmul(Protocol):
    def __call__(
        self, left: Tensor, right: Tensor, live_rows: Tensor | None = None, live_depth: Tensor | None = None
    ) -> Tensor:
        """[M, K] @ [K, N]. One of two hints may spare it the work on padding.

        Outside `live_rows`, bool [M], the result may be zero instead. Outside `live_depth`, bool [K],
        the terms may be left out.
        """
