"""The compile-time constants of the LSTM's scans."""

import dataclasses
import math

from fusedrnn.kernels.runtime.tiling import RESIDENT, STEPWISE, Constants, ProductTiles, cdiv, round_up
from fusedrnn.records.scan import JOINT, SPLIT


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tiles(Constants):
    BACKWARD: bool
    H: int
    R: int
    CLIP_MODE: int
    MODE: str  # the launch mode
    BLOCK_B: int  # the rows in a batch tile
    BLOCK_H: int  # the cells in a slice
    BLOCK_R: int  # the columns of the state in a slice
    SPLIT_K: int  # 4 if backward gives each gate's part of the recurrent product to its own program, else 1
    DEPTH_MULTIPLE: int  # a multiple of each product's CHUNK
    RECURRENT: ProductTiles
    PROJECTION: ProductTiles | None

    @property
    def name(self) -> str:
        return f"{self.MODE}-{self.BLOCK_B}x{self.BLOCK_H}x{self.SPLIT_K}"

    @property
    def RESIDENT(self) -> bool:
        return self.MODE == RESIDENT

    @property
    def COOPERATIVE(self) -> bool:
        return self.MODE != STEPWISE

    @property
    def PROJECTED(self) -> bool:
        return self.PROJECTION is not None

    @property
    def TF32(self) -> bool:
        return self.RECURRENT.TF32

    @property
    def H_SLICES(self) -> int:
        return cdiv(self.H, self.BLOCK_H)

    @property
    def R_SLICES(self) -> int:
        return cdiv(self.R, self.BLOCK_R)

    @property
    def NARROW_R_SLICES(self) -> int:
        """The state in slices as wide as those of the cells. Backward reads its gradient in these."""
        return cdiv(self.R, self.BLOCK_H)

    @property
    def R_SLICED(self) -> int:
        """R, padded to whole slices."""
        return self.R_SLICES * self.BLOCK_R

    @property
    def MOST_SLICES(self) -> int:
        """A group has this many programs if it is resident, and may have fewer if it streams."""
        return max(self.H_SLICES, self.R_SLICES * self.SPLIT_K)

    @property
    def H_DEPTH(self) -> int:
        """H as the depth of a product, padded to whole chunks."""
        return round_up(self.H, self.DEPTH_MULTIPLE)

    @property
    def R_DEPTH(self) -> int:
        return round_up(self.R, self.DEPTH_MULTIPLE)

    @property
    def ADJACENT(self) -> int:
        """The adjacent columns that a thread holds: as many as any float32 row allows in one load."""
        return math.gcd(self.H, self.R, 4)

    @property
    def NORMS_WIDTH(self) -> int:
        """A row has a norm for each slice of the cells. They are read in tiles as wide as a slice."""
        return round_up(self.H_SLICES, self.BLOCK_H)

    @property
    def CLIPS_BY_NORM(self) -> bool:
        return self.CLIP_MODE in (JOINT, SPLIT)

    @property
    def OWNS_GRAD_STATE(self) -> bool:
        """Whether backward's program that computes a slice of the state's gradient is its only reader."""
        return not self.PROJECTED and self.SPLIT_K == 1

    @property
    def GRAD_STATE_IN_REGISTERS(self) -> bool:
        return self.RESIDENT and self.OWNS_GRAD_STATE

    # A step's phases are separated by barriers. Backward begins with the recurrent product, as phase 0.
    # Later work needs a new phase only if it reads what another program wrote in the current one.

    @property
    def NORM_PHASE(self) -> int:
        """With a projection the norm phase reads only the cell's gradient, which is the program's own."""
        return 1 if self.CLIPS_BY_NORM and self.SPLIT_K > 1 and not self.PROJECTED else 0

    @property
    def CELL_PHASE(self) -> int:
        return self.NORM_PHASE + 1 if self.CLIPS_BY_NORM or not self.OWNS_GRAD_STATE else 0

    @property
    def PHASES(self) -> int:
        if not self.BACKWARD:
            return 2 if self.PROJECTED else 1
        return self.CELL_PHASE + (2 if self.CLIP_MODE == SPLIT else 1)
