"""The first forward and backward pass after an install, beside another commit's, and that of a later process.

python -m benchmarks.first_call COMMIT
"""

import os
import subprocess
import sys
import tempfile

from benchmarks.commits import ROOT, files_at

CALL = """
import time, torch, fusedrnn
lstm, start = fusedrnn.LSTM(80, 256, peephole=True), time.perf_counter()
lstm(torch.randn(200, 8, 80))[0].sum().backward()
print(time.perf_counter() - start)
"""


def seconds(package_parent):
    """With an empty cache, and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        options = {"cwd": package_parent, "env": os.environ | {"NUMBA_CACHE_DIR": cache}}
        return [float(subprocess.check_output([sys.executable, "-c", CALL], **options)) for _ in range(2)]


if __name__ == "__main__":
    (commit,) = sys.argv[1:]
    with files_at(commit, "fusedrnn") as other:
        (their_cold, their_warm), (cold, warm) = seconds(other), seconds(ROOT)
    print(
        f"After an install: {cold:.1f} s, which is {cold / their_cold:.2f} of {commit}'s {their_cold:.1f} s"
    )
    print(f"In a later process: {warm:.2f} s, against {their_warm:.2f} s")
