"""The size of the register tile: the block of a product that the microkernel keeps in registers."""

import platform
from typing import NamedTuple

from fusedrnn.cpu.runtime.machine_code import FEATURES


class Tile(NamedTuple):
    lanes: int  # floats in a vector register
    vectors: int  # registers across a tile
    rows: int
    bfloat16: bool = False  # whether the processor multiplies bfloat16, two numbers in each lane


# A tile's accumulators take rows x vectors of the processor's registers, and its operands a few more.
TILES = {
    "avx512": Tile(lanes=16, vectors=4, rows=6),  # 24 of 32
    "avx2": Tile(lanes=8, vectors=2, rows=6),  # 12 of 16
    "neon": Tile(lanes=4, vectors=4, rows=5),  # 20 of 32
    "sse": Tile(lanes=4, vectors=2, rows=4),  # 8 of 16
}


def tile_for(architecture: str, features: str) -> Tile:
    """The tile for a processor with these features, in LLVM's notation, such as "+avx2,-avx512f"."""
    if architecture.lower() in ("arm64", "aarch64"):  # all have NEON, and LLVM lists no features on Apple's
        return TILES["neon"]
    present = features.split(",")
    if "+avx512f" in present:
        return TILES["avx512"]._replace(bfloat16="+avx512bf16" in present)
    return TILES["avx2" if "+avx" in present else "sse"]


TILE = tile_for(platform.machine(), FEATURES)
