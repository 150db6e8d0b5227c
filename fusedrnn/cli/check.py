"""`fusedrnn check`: every kernel against the reference and beside stock PyTorch, on this machine."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor

import fusedrnn
from fusedrnn.cli.check_cases import CASES, Setting, Step
from fusedrnn.dispatch.self_check import TOLERANCES

TIME_LIMIT = 180.0  # seconds for one case, most of which a slow machine may spend compiling
PASSED, NOT_RUN, MISMATCH, FAILED = "ok", "not run", "MISMATCH", "FAILED"

_ROW = "{:<28} {:<8} {:<9} {:<8} {:>7} {:>8} {:>8} {:>6}  {}"


class Job(NamedTuple):
    """One row of the table."""

    case: str  # a key of CASES
    backend: str
    device: str
    precision: str
    interpreted: bool = False  # whether Triton's interpreter runs the kernels


class Outcome(NamedTuple):
    status: str
    note: str = ""
    error: float | None = None
    our_seconds: float | None = None
    stock_seconds: float | None = None


def check() -> int:
    """Print versions and a table. Returns the exit status: 1 if a kernel failed, or if none could run."""
    print(*describe_machine(), "", sep="\n")
    jobs = planned_jobs()
    headings = "case", "back end", "precision", "result", "error", "ours ms", "stock ms", "ratio", "note"
    print(_ROW.format(*headings))
    statuses = []
    for job, outcome in zip(jobs, in_children(run_job, jobs), strict=True):
        print(_row(job, outcome), flush=True)
        statuses.append(outcome.status)

    passed, skipped = statuses.count(PASSED), statuses.count(NOT_RUN)
    failed = len(statuses) - passed - skipped
    print("\nThe error is against the float64 reference. The ratio is stock's time over ours.")
    print("On a GPU, a cell's loop runs in a CUDA graph.")
    if not any(job.device == "cuda" and not job.interpreted for job in jobs):
        reason = "TRITON_INTERPRET is set" if torch.cuda.is_available() else "PyTorch sees no CUDA device"
        print(f"The Triton kernels were not run on a GPU: {reason}.")
    print(f"{passed} passed, {failed} failed, {skipped} not run")
    return 0 if passed and not failed else 1


def describe_machine() -> list[str]:
    versions = [f"fusedrnn {fusedrnn.__version__}", f"torch {torch.__version__}"]
    for package in ("triton", "numba", "numpy", "torchaudio"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    lines = [
        ", ".join(versions),
        f"Python {platform.python_version()} on {platform.platform()}",
        f"CPU: {platform.machine()} with {vectors}, {threads} thread(s)",
    ]
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        lines.append(
            f"GPU: {card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, "
            f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        )
    return lines


def planned_jobs() -> list[Job]:
    """A GPU's jobs come first, in case the command is cut short."""
    jobs = [Job(name, "cpu", "cpu", "float32") for name in CASES]
    if _interpreting():
        return jobs + [Job(name, "triton", "cpu", "float32", interpreted=True) for name in CASES]
    on_gpu = [Job(name, "triton", "cuda", kind) for name in CASES for kind in CASES[name].gpu_precisions]
    return on_gpu + jobs if torch.cuda.is_available() else jobs


def _interpreting() -> bool:
    if not os.environ.get("TRITON_INTERPRET"):
        return False
    with contextlib.suppress(Exception):  # a broken install can raise anything, and the jobs will report it
        return importlib.import_module("triton").knobs.runtime.interpret
    return True


def in_children(run: Callable[[Job], Outcome], jobs: list[Job]) -> Iterator[Outcome]:
    """Run the jobs in a child process, and yield their outcomes.

    A kernel can hang or corrupt its process, so after a failure a new child takes the remaining jobs.
    """
    context, done = multiprocessing.get_context("spawn"), 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_serve, args=(run, jobs[done:], sender), daemon=True)
        child.start()
        sender.close()
        try:
            outcome = Outcome(PASSED)
            while done < len(jobs) and outcome.status != FAILED:
                try:
                    late = Outcome(FAILED, f"no answer in {TIME_LIMIT:g} s")
                    outcome = receiver.recv() if receiver.poll(TIME_LIMIT) else late
                except EOFError:
                    child.join(TIME_LIMIT)
                    outcome = Outcome(FAILED, f"the process died with exit code {child.exitcode}")
                done += 1
                yield outcome
        finally:
            child.kill()
            child.join(TIME_LIMIT)
            receiver.close()


def _serve(run: Callable[[Job], Outcome], jobs: list[Job], sender: Connection) -> None:
    warnings.filterwarnings("ignore", "LSTM with projections")  # nn.LSTM warns that oneDNN lacks them
    with contextlib.suppress(KeyboardInterrupt):
        for job in jobs:
            try:
                sender.send(run(job))
            except Exception as error:
                sender.send(Outcome(FAILED, _one_line(error)))


def run_job(job: Job) -> Outcome:
    case, dtype = CASES[job.case], getattr(torch, job.precision, torch.float32)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.precision == "tf32"
    if job.device == "cuda" and job.precision in ("tf32", "bfloat16"):
        if torch.cuda.get_device_capability() < (8, 0):
            return Outcome(NOT_RUN, f"this card has no {job.precision}")

    def built(backend: str, dtype: torch.dtype, stock: bool = False) -> Step:
        torch.manual_seed(0)
        return fusedrnn.use_backend(backend)(case.build(Setting(job.device, dtype, job.interpreted, stock)))

    ours = built(job.backend, dtype)
    try:
        got = ours()
    except fusedrnn.BackendError as error:
        return Outcome(NOT_RUN, " ".join(str(error).split()))
    difference = _largest_error(got, built("reference", torch.float64)())
    if not difference <= TOLERANCES[job.precision]:
        return Outcome(MISMATCH, f"the tolerance is {TOLERANCES[job.precision]:.0e}", difference)
    if job.interpreted:
        return Outcome(PASSED, "tiny and under Triton's interpreter, so not timed", difference)
    try:
        stock = built("auto", dtype, stock=True)
        stock()
    except (ImportError, OSError, RuntimeError) as error:
        note = f"{case.peer} could not run: {_one_line(error)}"
        return Outcome(PASSED, note, difference, *_median_seconds([ours], job.device))
    return Outcome(PASSED, f"beside {case.peer}", difference, *_median_seconds([ours, stock], job.device))


def _largest_error(got: list[Tensor], expected: list[Tensor]) -> float:
    """Each tensor's largest error over its largest value. A NaN anywhere gives NaN."""
    errors = [(have - want).abs().max() / want.abs().max() for have, want in zip(got, expected, strict=True)]
    return torch.stack(errors).max().item()


def _median_seconds(steps: list[Step], device: str) -> list[float]:
    """The steps take turns, so that a machine whose speed drifts slows them alike."""
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(7):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step()
            if device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _row(job: Job, outcome: Outcome) -> str:
    ours, stock = outcome.our_seconds, outcome.stock_seconds
    figures = (
        "-" if outcome.error is None else f"{outcome.error:.0e}",
        *("-" if seconds is None else f"{seconds * 1e3:.2f}" for seconds in (ours, stock)),
        f"{stock / ours:.2f}x" if ours and stock else "-",
    )
    return _ROW.format(job.case, job.backend, job.precision, outcome.status, *figures, outcome.note)
