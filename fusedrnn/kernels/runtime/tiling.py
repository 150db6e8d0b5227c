"""The compile-time constants and the launch plan that every scan has.

A scan runs in one of three launch modes:

resident   One cooperative launch. A program owns one slice of the columns. It keeps that slice's weights
           in shared memory, and its state in registers.
streaming  One cooperative launch. A program may own several slices, and at every step reads their
           weights and state from the L2 cache.
stepwise   As streaming, but each phase of each step is an ordinary launch, so no program waits for another.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

RESIDENT, STREAMING, STEPWISE = "resident", "streaming", "stepwise"

# The forms of a product. Triton gives each warp of a chain of dots 16 rows of the left matrix, and warps
# beyond those rows repeat the others' work. So the form is chosen to give every warp work of its own.
WEIGHTS_LEFT = "weights left"  # [weight rows, depth] @ [depth, batch rows]
OPERAND_LEFT = "operand left"  # [batch rows, depth] @ [depth, weight rows]
SPLIT_DEPTH = "split depth"  # weights left, with each warp taking a part of every chunk's depth


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def power_of_two(n: int) -> int:
    """The least one that is not below n."""
    return 1 << (n - 1).bit_length()


class Constants:
    """A base for the records that kernels take as a `tl.constexpr`. Kernels read the upper-case names."""

    def __repr__(self) -> str:
        """Triton's disk cache keys on this text, so it lists the derived values as well as the fields."""
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in dir(self) if name.isupper())
        return f"{type(self).__name__}({values})"

    # Every launch looks these records up, and a string remembers its hash where a dataclass does not.

    @functools.cached_property
    def _text(self) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._text == other._text


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ProductTiles(Constants):
    """One program's share of a product in the time loop: [BLOCK_B, DEPTH] @ [WEIGHT_ROWS, DEPTH].T."""

    BLOCK_B: int
    WEIGHT_ROWS: int
    DEPTH: int  # a multiple of CHUNK
    CHUNK: int  # the depth of one dot
    TF32: bool
    RESIDENT: bool = False
    FORM: str = WEIGHTS_LEFT
    DEPTH_SPLITS: int = 1  # the warps among which SPLIT_DEPTH divides a chunk
    LOOKAHEAD: int = 1  # the chunks of the operand that a resident product loads before it uses the first
    PARTS: int = 1  # with 2, each float32 matrix is the sum of two in TF32, and three products stand for one

    @property
    def preloads(self) -> bool:
        """Whether the whole operand is loaded, in one round trip, before the first dot."""
        return self.LOOKAHEAD * self.CHUNK == self.DEPTH


class Plan(NamedTuple):
    """How to launch a scan. Its grid is (group_size, groups, directions)."""

    tiles: Any  # the kernel's `Constants`, which have MODE, COOPERATIVE, PHASES and `name`
    group_size: int  # the programs that share a batch tile and a direction, and so a barrier
    groups: int  # the batch tiles under way at once, in each direction
    warps: int
    stages: int  # the chunks in flight in a streaming product

    @property
    def name(self) -> str:
        """The same for any B that has these tiles, so a timing can be stored under it."""
        return f"{self.tiles.name}-{self.warps}"
