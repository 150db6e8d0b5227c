"""Times rival ways to run one class of shape on the user's card, once, and remembers the winner on disk."""

import contextlib
import functools
import glob
import hashlib
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fusedrnn.dispatch import gpu
from fusedrnn.records.cache_folder import cache_folder

Cases = dict[str, Callable[[], object]]  # each rival's work, by its name

_KERNELS = Path(__file__).parents[1] / "kernels"
_ROUNDS = 5
_MARGIN = 1.05  # by this much a later rival must beat the first, so that noise does not decide a tie

_winners: dict[tuple[torch.device, tuple[Any, ...]], str | None] = {}


def winner(device: torch.device, shape_class: tuple[Any, ...], make_cases: Callable[[], Cases]) -> str | None:
    """The name of the fastest case, or None where they cannot be timed.

    `make_cases` is called only if this class has never been timed, and on a thread of its own.
    """
    if torch.are_deterministic_algorithms_enabled():
        return None
    key = device, shape_class
    if key not in _winners:
        # A result is an empty file, named for the class and its winner: there is nothing to parse or to lock.
        folder, stem = _folder(device), "-".join(map(str, shape_class))
        found = next((path.suffix[1:] for path in sorted(folder.glob(f"{glob.escape(stem)}.*"))), None)
        if found is None and gpu.capturing(device):
            return None
        if found is None and (found := _fastest(make_cases, device)):
            with contextlib.suppress(OSError):  # with a read-only home, each process times for itself
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{stem}.{found}").touch()
        _winners[key] = found
    return _winners[key]


def _fastest(make_cases: Callable[[], Cases], device: torch.device) -> str | None:
    def race() -> str | None:
        cases = make_cases()
        if len(cases) < 2:
            return None
        # The least of several rounds leaves out compilation, and whatever else was using the card.
        rounds = [
            {name: _seconds(name, case, device) for name, case in cases.items()} for _ in range(_ROUNDS)
        ]
        times = {name: min(each[name] for each in rounds) for name in cases}
        first, best = next(iter(times)), min(times, key=times.__getitem__)
        return best if times[best] * _MARGIN < times[first] else first

    try:
        return gpu.run_isolated(race, device)
    except RuntimeError:  # such as a lack of memory. If the real call has the same trouble, it will say so
        return None


def _seconds(name: str, case: Callable[[], object], device: torch.device) -> float:
    with torch.profiler.record_function(f"fusedrnn autotune: {name}"):
        gpu.synchronize(device)
        start = time.perf_counter()
        case()
        gpu.synchronize(device)
        return time.perf_counter() - start


def _folder(device: torch.device) -> Path:
    return cache_folder() / "auto" / _setup_digest(device)


@functools.cache
def _setup_digest(device: torch.device) -> str:
    """Another card, another torch or Triton, or any change to our kernels' source starts afresh."""
    versions = [importlib.import_module(name).__version__ for name in ("torch", "triton")]
    sources = [path.read_text("utf-8") for path in sorted(_KERNELS.rglob("*.py")) if path.is_file()]
    return hashlib.sha256(" ".join([gpu.hardware(device), *versions, *sources]).encode()).hexdigest()[:16]
