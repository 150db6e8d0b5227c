"""Run the benchmarks and write this machine's results file, a row at a time.

python -m benchmarks.record          # with a GPU: also check, train lm and the tests, in eight minutes
python -m benchmarks.record --avx2   # the sweep on the CPU, with both sides held to AVX2
"""

import argparse
import collections
import contextlib
import functools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import workers
from benchmarks.workers import FAILED, OUT_OF_TIME, PASSED, ROOT

# With a GPU, each part is stopped this many seconds after the start. A part that ends early leaves its
# time to the next. The last figure is the deadline, and leaves 20 s of eight minutes for stopping.
ENDS = {"first": 280, "warm-up": 230, "other": 320, "auto": 360, "check": 400, "tests": 460}
WARM_SECONDS, ROW_SECONDS, TEST_SECONDS = 90, 60, 120

BENCHMARKS = ["benchmarks"]
TESTS = ["tests", "-p", "benchmarks.gpu_tests"]
CHECK = ["-m", "fusedrnn", "check"]
TRAIN = ["-m", "fusedrnn", "train", "lm", "--device", "cuda", "--max-steps", "20", "--no-plot"]
CELLS = {  # each of `train lm`'s cells, with the flags that it needs
    cell: ["--cell", cell, *["--weight-dropout", "0"] * (cell not in ("lstm", "gru"))]
    for cell in ("lstm", "gru", "layer-norm-lstm", "slstm")
}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # for processes that run side by side
AVX2 = {  # each library reads its own variable, once, as it loads
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
    "CUDA_VISIBLE_DEVICES": "",
}


def failures(outcomes):
    return {test: outcome.reason for test, outcome in outcomes.items() if outcome.status == FAILED}


def losses(run):
    logged = (run / "metrics.jsonl").read_text() if (run / "metrics.jsonl").exists() else ""
    return [json.loads(line)["loss"] for line in logged.split("\n")[:-1]]


def verdict(process, deadline):
    """Wait for the process, until the deadline at most, and say how it ended."""
    while process.poll() is None and workers.now() < deadline:
        time.sleep(0.05)
    return {0: PASSED, None: "did not finish"}.get(process.poll(), FAILED)


@contextlib.contextmanager
def running(commands, environment, output):
    processes = [workers.start(command, environment, output) for command in commands]
    try:
        yield processes
    finally:
        workers.stop(processes)


class Recording:
    """The parts of a run. The benchmarks add their own rows to the results file, and `save` sets the rest."""

    def __init__(self, results, save, scratch, started, cores):
        self.results, self.save, self.scratch, self.cores = results, save, scratch, cores
        self.ends = {part: started + seconds for part, seconds in ENDS.items()}
        self.started, self.outcomes = started, {}

    def on_gpu(self):
        self.warm_up("first", self.ends["first"], meanwhile="not first")
        self.time_on_gpu("first", "first")
        self.warm_up("not first", self.ends["warm-up"])
        self.time_on_gpu("other", "not first and not auto")
        self.time_on_gpu("auto", "auto")
        self.check()
        self.train_and_test()

    def announce(self, text):
        print(f"\n[{workers.now() - self.started:.0f} s] {text}", flush=True)

    def new_cache(self):
        """`auto` remembers its timings in this folder, and those of a warm-up are of a crowded GPU."""
        shared = {"NUMBA_CACHE_DIR": str(self.scratch / "numba")}  # the CPU kernels of `fusedrnn check`
        return shared | {"FUSEDRNN_CACHE": tempfile.mkdtemp(dir=self.scratch)}

    def warm_up(self, marks, deadline, meanwhile=None):
        """Fill Triton's disk cache, by running our side of these benchmarks once, on many cores.

        Until they end, other processes compile for `fusedrnn check` and for the benchmarks of `meanwhile`.
        """
        if workers.now() >= deadline:
            return
        self.announce(f"compiling the kernels of the benchmarks marked: {marks}")
        arguments = [*BENCHMARKS, "--warm-up", "-o", "python_files=test_*.py warm_*.py", "-m"]
        spare = self.cores // 2 if meanwhile else 0
        ahead = workers.worker_command([*arguments, meanwhile], tempfile.mkdtemp(dir=self.scratch))
        quiet = {"environment": ONE_THREAD | self.new_cache(), "output": subprocess.DEVNULL}
        with running([CHECK, *[ahead] * spare], **quiet):
            deadline = min(deadline, workers.now() + WARM_SECONDS)
            count = max(self.cores - spare - 1, 1)
            outcomes = workers.run([*arguments, marks], deadline, count=count, **quiet)
        print(f"{sum(each.status == OUT_OF_TIME for each in outcomes.values())} are left to compile later")

    def time_on_gpu(self, part, marks):
        self.announce(f"timing the benchmarks marked: {marks}")
        options = {"test_seconds": ROW_SECONDS, "environment": self.new_cache()}
        self.time([*BENCHMARKS, "-m", marks], self.ends[part], f"the {part} benchmarks", **options)

    def time(self, arguments, deadline, name, **options):
        """Time benchmarks in one process, while no other runs."""
        outcomes = workers.run([*arguments, f"--results={self.results}"], deadline, **options)
        self.outcomes |= {name if test == "pytest" else test: each for test, each in outcomes.items()}
        late = [test for test, outcome in self.outcomes.items() if outcome.status == OUT_OF_TIME]
        self.save(failed=failures(self.outcomes), out_of_time=late)

    def check(self):
        """`fusedrnn check` times its cases, so it too runs alone."""
        self.announce("fusedrnn check")
        log = self.scratch / "check.txt"
        with log.open("w") as output, running([CHECK], self.new_cache(), output) as (process,):
            found = verdict(process, self.ends["check"])
        print(text := log.read_text(errors="replace"))
        self.save(check=found, check_output=text.splitlines())

    def train_and_test(self):
        """Neither is timed, so they share the machine."""
        self.announce("train lm on the Triton kernels with each cell, and the GPU tests")
        deadline, forced = self.ends["tests"], ONE_THREAD | {"FUSEDRNN_BACKEND": "triton"}
        commands = [[*TRAIN, *flags, "--out", self.scratch / cell] for cell, flags in CELLS.items()]
        with running(commands, forced, None) as trainers:
            options = {"test_seconds": TEST_SECONDS, "environment": ONE_THREAD | self.new_cache()}
            outcomes = workers.run(TESTS, deadline, count=max(self.cores - len(CELLS), 1), **options)
            counts = collections.Counter(outcome.status for outcome in outcomes.values())
            found = FAILED if counts[FAILED] else "did not finish" if counts[OUT_OF_TIME] else PASSED
            self.save(tests=found, test_counts=counts, failed_tests=failures(outcomes))
            verdicts = {verdict(trainer, deadline) for trainer in trainers}
        worst = next(each for each in (FAILED, "did not finish", PASSED) if each in verdicts)
        self.save(train=worst, train_losses={cell: losses(self.scratch / cell) for cell in CELLS})


def main():
    started = workers.now()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--avx2", action="store_true", help="add a run with both sides held to AVX2")
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results", metavar="FOLDER")
    arguments = parser.parse_args()
    for name in ("FUSEDRNN_BACKEND", "TRITON_INTERPRET"):
        os.environ.pop(name, None)
    os.environ.update(AVX2 if arguments.avx2 else {})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are stopped too

    # These imports come late because their time counts, and because torch reads the variables above.
    import torch

    from benchmarks import machine, results_file

    if arguments.avx2 and not torch.cpu._is_avx2_supported():
        parser.error("--avx2 needs a processor that has it")
    folder = arguments.results.absolute()
    save = functools.partial(results_file.save, folder, machine.DEVICE)
    save(afresh=True, rows=[], failed={})
    with tempfile.TemporaryDirectory() as scratch:
        recording = Recording(folder, save, Path(scratch), started, cores=min(machine.cores(), 16))
        if machine.ON_GPU:
            recording.on_gpu()
        else:
            chosen = ["benchmarks/test_everyday.py::test_sweep"] if arguments.avx2 else BENCHMARKS
            recording.time(chosen, math.inf, "the benchmarks")

    run = save()
    print("", *results_file.summary(run), f"The results are in {folder}.", sep="\n")
    verdicts = [run[part] for part in ("check", "train", "tests") if part in run]
    return 0 if (run["rows"] or "sweep" in run) and not run["failed"] and FAILED not in verdicts else 1


if __name__ == "__main__":
    sys.exit(main())
