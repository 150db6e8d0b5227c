"""Run the benchmarks and write this machine's results file. With a GPU, first run the tests that use it.

python -m benchmarks.record          # in under ten minutes: each part is stopped at its limit
python -m benchmarks.record --avx2   # the LSTM on the CPU, with both sides held to AVX2
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import results_file

ROOT = Path(__file__).parents[1]
TEST_SECONDS, BENCHMARK_SECONDS, GRACE_SECONDS = 220, 340, 10
GPU_TESTS = (
    "(triton or test_barriers or test_first_use or test_contest) and not test_compilation and not test_cards"
)
AVX2 = {  # each library reads its own variable, once, as it loads
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "CUDA_VISIBLE_DEVICES": "",
}


def run_pytest(arguments, environment, seconds):
    """The exit status, or None if it had to be stopped."""
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-q", *arguments], cwd=ROOT, env=environment
    ) as child:
        try:
            return child.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"\nstopping pytest at its limit of {seconds} s", flush=True)
            child.send_signal(signal.SIGINT)  # so that it still reports, and ends its workers
            try:
                child.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
            return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--avx2", action="store_true", help="add a run with both sides held to AVX2")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results", metavar="FOLDER")
    arguments = parser.parse_args()
    if arguments.avx2 and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        parser.error("--avx2 needs a processor that has it")
    overrides = "FUSEDRNN_BACKEND", "TRITON_INTERPRET"
    environment = {k: v for k, v in os.environ.items() if k not in overrides} | (
        AVX2 if arguments.avx2 else {}
    )
    folder, statuses = arguments.results.absolute(), []

    on_gpu = torch.cuda.is_available() and not arguments.avx2
    if on_gpu:
        workers = str(min(os.cpu_count() or 1, 12))  # compiling takes most of the time
        statuses.append(run_pytest(["tests", "-k", GPU_TESTS, "-n", workers], environment, TEST_SECONDS))
        verdict = {0: "passed", None: "did not finish"}.get(statuses[0], "failed")
        results_file.save(folder, torch.device("cuda"), tests=verdict, rows=[], failed=[])
    chosen = "benchmarks/test_lstm.py" if arguments.avx2 else "benchmarks"
    options = [chosen, f"--results={folder}", "--benchmark-quiet"]
    statuses.append(run_pytest(options, environment, BENCHMARK_SECONDS if on_gpu else None))
    return 0 if set(statuses) == {0} else 1


if __name__ == "__main__":
    sys.exit(main())
