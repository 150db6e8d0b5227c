"""What the compiler made of the LSTM scans, read from its intermediate code and its PTX."""

import contextlib
import math
import re
from unittest import mock

from triton.runtime.jit import JITFunction


@contextlib.contextmanager
def compiled_scans(T):
    """Yields a list that gains a summary of each scan launched, for calls of T steps."""
    scans, run = [], JITFunction.run

    def record(function, *args, **options):
        kernel = run(function, *args, **options)
        if "TILES" in options:
            scans.append(_summary(kernel, options["TILES"], options["grid"][0], args[-1], T))
        return kernel

    with mock.patch.object(JITFunction, "run", record):
        yield scans


def _summary(kernel, tiles, members, phases, T):
    ptx, before_loops = kernel.asm["ptx"], kernel.asm["ttgir"].partition("scf.for")[0]
    held = re.findall(r"ttg\.local_alloc %.*-> !ttg\.memdesc<([\dx]+)x[bf]", before_loops)
    wide_load = 16 * 32 * kernel.metadata.num_warps  # bytes, over a program's threads
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\w+)", ptx)
    return {
        "way": tiles.WAY,
        "barriers a step": (phases - 1) / T * ptx.count("ld.global.gpu.acquire"),
        "weights": 4 * tiles.H * tiles.R + tiles.PROJECTED * tiles.R * tiles.H,
        "weights held": members * sum(math.prod(map(int, shape.split("x"))) for shape in held),
        "wide bytes": members * wide_load * ptx.count("ld.global.v4.b32"),
        "state": tiles.BLOCK_B * tiles.R,
        "wide exchanged bytes": wide_load * ptx.count("ld.global.cg.v4.b32"),
        "copy bytes": sorted({int(size, 0) for size in copies}),
    }
