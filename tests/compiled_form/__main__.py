"""Run the kernels as they are compiled for a card, on a CPU, and look for races between warps."""

import argparse
import os
import sys
import time
import traceback

import torch
import triton
import ttsem

from fusedrnn.records.cache_folder import cache_folder
from tests.compiled_form import warp_races
from tests.helpers.dry_gpu import CARDS

DRIVERS = {"global": warp_races.GlobalMemoryRaces, "shared": warp_races.SharedMemoryRaces}


def passes(name, case):
    torch.manual_seed(0)
    warp_races.RACES.clear()
    start, passed = time.monotonic(), True
    try:
        case()
        assert not warp_races.RACES, "\n".join(["races between warps:", *sorted(warp_races.RACES)])
    except Exception:
        passed = False
        traceback.print_exc(limit=-3)
    print(f"{'ok' if passed else 'FAILED'}: {name} ({time.monotonic() - start:.0f} s)", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compiled_form", description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold all of these")
    parser.add_argument("--races", choices=DRIVERS, default="global", help="the memory to check for races")
    arguments = parser.parse_args()

    # ttsem reads only MLIR's generic form, so these kernels need a cache of their own.
    os.environ["TRITON_CACHE_DIR"] = str(cache_folder() / "ttgir")
    ttsem.mlir.enable_generic_printing()
    triton.knobs.runtime.interpret = False
    torch.set_num_threads(1)
    from tests.compiled_form import (  # the kernels read those settings as they are imported
        cases,
        family_cases,
    )

    known = cases.CASES | family_cases.CASES
    chosen = {name: case for name, case in known.items() if all(word in name for word in arguments.words)}
    if not chosen:
        parser.error(f"no case has those words. The cases are: {', '.join(known)}")
    with DRIVERS[arguments.races](arguments.card):
        verdicts = [passes(name, case) for name, case in chosen.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
