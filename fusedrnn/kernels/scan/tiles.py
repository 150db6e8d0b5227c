"""The compile-time constants of a generated scan."""

import dataclasses

from fusedrnn.kernels.runtime.tiling import RESIDENT, STEPWISE, Constants, ProductTiles


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tiles(Constants):
    LOOP: str  # the loop's digest, so that a plan that fails for one loop is not set aside for another
    MODE: str  # the launch mode
    PHASES: int
    BLOCK_B: int  # the rows in a batch tile
    BLOCK_H: int  # the columns in a slice
    MOST_SLICES: int  # a group has this many programs if it is resident, and may have fewer if it streams
    ADJACENT: int  # the adjacent columns that a thread holds
    PRODUCTS: tuple[ProductTiles, ...]
    # Where programs own whole rows, a pass takes this many rows at a time, and at most this many columns.
    PASS_ROWS: int
    PASS_COLUMNS: int
    EARLY_ELEMENTS: int  # a phase begins by loading up to this many elements that its passes will need

    @property
    def name(self) -> str:
        return f"{self.MODE}-{self.BLOCK_B}x{self.BLOCK_H}-{self.PASS_ROWS}x{self.PASS_COLUMNS}"

    @property
    def RESIDENT(self) -> bool:
        return self.MODE == RESIDENT

    @property
    def COOPERATIVE(self) -> bool:
        """Whether one launch runs all the steps."""
        return self.MODE != STEPWISE
