"""What a result was measured on, and the measurements that are not a race."""

import contextlib
import functools
import importlib.metadata
import itertools
import os
import platform
import time
from pathlib import Path

import torch
from torch.nn import functional as F

from fusedrnn import __version__
from fusedrnn.dispatch.backend import launchers

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
THREADS = torch.get_num_threads()  # a benchmark that uses another number says so in its name


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor():
    info = Path("/proc/cpuinfo")
    names = [
        x for x in (info.read_text().splitlines() if info.exists() else ()) if x.startswith("model name")
    ]
    return names[0].partition(":")[2].strip() if names else platform.processor() or platform.machine()


def hardware(device):
    """The machine's name, and that of this way of running it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), f"CUDA {torch.version.cuda}"
    held = "held to " if os.environ.get("ATEN_CPU_CAPABILITY") else ""
    return (
        processor(),
        f"{THREADS} thread{'s' * (THREADS > 1)}, {held}{torch.backends.cpu.get_cpu_capability()}",
    )


def versions(device):
    found = {"fusedrnn": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    if device.type == "cuda":
        found["cuDNN"] = str(torch.backends.cudnn.version())
    for package in ("triton" if device.type == "cuda" else "numba", "torchaudio"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def seconds(step, device):
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_megabytes(step, device):
    """The most memory that tensors made during the step hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return round((torch.cuda.max_memory_allocated() - before) / 1e6, 1)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return round(max(itertools.accumulate((event.nbytes() for event in events), initial=0)) / 1e6, 1)


@functools.cache
def peak_gigaflops(device, precision):
    """The best rate that any library at hand reaches on a large matrix product."""
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(size, size, device=device, dtype=getattr(torch, precision, torch.float32))
    products = [lambda: matrix @ matrix]
    if device.type == "cpu":
        products.append(lambda: launchers("cpu", "scan").matmul(matrix, matrix))
        if torch.backends.mkldnn.is_available():
            blocked = matrix.to_mkldnn()
            products.append(lambda: F.linear(blocked, blocked))
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, precision == "tf32"
    try:
        best = min(seconds(product, device) for _ in range(10) for product in products)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
    return round(2 * size**3 / best / 1e9)
