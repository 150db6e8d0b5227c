"""The compile-time constants of a generated scan."""

import dataclasses

from fusedrnn.kernels.runtime.tiling import RESIDENT, STEPWISE, Constants, ProductTiles, power_of_two
from fusedrnn.kernels.scan.spans import Span

# A launch mode beside those of `runtime.tiling`. A program holds all the weights, and carries a few whole
# rows through all the steps by itself.
LOCAL = "local"
ONE_ROW = "one row"  # a form of its products: the weights stay in registers, and no tensor core is used
STRIPS = "strips"  # the mode of a loop that has strips, in which a program carries one through all the steps


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tiles(Constants):
    LOOP: str  # the loop's digest, so that a plan that fails for one loop is not set aside for another
    MODE: str  # the launch mode
    PHASES: int
    BLOCK_B: int  # the rows in a batch tile
    BLOCK_H: int  # the columns in a slice. In the local mode, the fewest to which a tile is padded
    MOST_SLICES: int  # a group has this many programs if it is resident, and may have fewer if it streams
    ADJACENT: int  # the adjacent columns that a thread holds
    PRODUCTS: tuple[ProductTiles, ...]
    # Where programs own whole rows, a pass takes this many rows at a time, and at most this many columns.
    PASS_ROWS: int
    PASS_COLUMNS: int
    EARLY_ELEMENTS: int  # a phase begins by loading up to this many elements that its passes will need
    REPEATS: bool = False  # every program does the first phase for the whole tile, which saves a barrier
    STEPS_AHEAD: int = 0  # a program that waits for no other loads the inputs of this many steps at once
    STRIP: tuple[int, ...] = ()  # a strip's size along each strip axis

    @property
    def name(self) -> str:
        name = f"{self.MODE}-{self.BLOCK_B}x{self.BLOCK_H}-{self.PASS_ROWS}x{self.PASS_COLUMNS}"
        return name + "-repeats" * self.REPEATS

    @property
    def RESIDENT(self) -> bool:
        return self.MODE == RESIDENT

    @property
    def COOPERATIVE(self) -> bool:
        """Whether one launch runs all the steps."""
        return self.MODE != STEPWISE

    @property
    def has_barriers(self) -> bool:
        """Whether programs wait for one another, and so must all be on the card at once."""
        return bool(self.PRODUCTS) and self.MODE not in (STEPWISE, LOCAL)

    def padded(self, width: int) -> int:
        """The columns of the tile that holds so many, in the local mode."""
        return max(power_of_two(width), self.BLOCK_H) if width > 1 else 1

    def padded_block(self, depth: Span, width: Span) -> tuple[int, int]:
        """The depth and the width of the tile that holds a block of the weights. A dot has a least depth."""
        return max(power_of_two(depth.width), self.BLOCK_H), self.padded(width.width)
