"""What the compiler made of the LSTM's scans, read from its intermediate code and its PTX."""

import contextlib
import math
import re
from unittest import mock

from fusedrnn.kernels.runtime import launch
from tests.helpers.offsets import narrow_products


@contextlib.contextmanager
def compiled_scans():
    """Yields a list that gains a summary of each scan that was launched inside the block."""
    scans = []
    with mock.patch.object(launch, "_compiled", {}):
        yield scans
        for (_, _, tiles, *_), kernel in launch._compiled.items():
            if kernel.name.startswith("lstm_"):
                scans.append(_summary(kernel, tiles))


def _summary(kernel, tiles):
    ptx, ttgir = kernel.asm["ptx"], kernel.asm["ttgir"]
    held = re.findall(r"ttg\.local_alloc %.*-> !ttg\.memdesc<([\dx]+)x[bf]", ttgir.partition("scf.for")[0])
    wide_load = 16 * 32 * kernel.metadata.num_warps  # bytes, over a program's threads
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\w+)", ptx)
    return {
        "mode": tiles.MODE,
        "barriers a step": ptx.count("ld.global.gpu.acquire"),
        "weights": 4 * tiles.H * tiles.R + tiles.PROJECTED * tiles.R * tiles.H,
        "weights held": tiles.MOST_SLICES * sum(math.prod(map(int, shape.split("x"))) for shape in held),
        "wide bytes": tiles.MOST_SLICES * wide_load * ptx.count("ld.global.v4.b32"),
        "state": tiles.BLOCK_B * tiles.R,
        "wide exchanged bytes": wide_load * ptx.count("ld.global.cg.v4.b32"),
        "copy bytes": sorted({int(size, 0) for size in copies}),
        "idle warps": _idle_warps(ttgir),
        "narrow offsets": narrow_products(kernel.asm["ttir"]),
    }


def _idle_warps(ttgir):
    """The most warps that repeat others' work in one of Hopper's dots, which gives each warp 16 rows."""
    along_rows = dict(re.findall(r"(#mma\d*) = .*versionMajor = 3.*warpsPerCTA = \[(\d+)", ttgir))
    dots = re.findall(r"ttng\.warp_group_dot .*-> tensor<(\d+)x\d+xf32, (#mma\d*)>", ttgir)
    return max([0, *(int(along_rows[layout]) - int(rows) // 16 for rows, layout in dots)])
