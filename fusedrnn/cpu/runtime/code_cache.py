"""Keeps the kernels' machine code on disk. A file is the SHA-256 of an object file, and then that file."""

import contextlib
import functools
import hashlib
import logging
import sys
from collections.abc import Callable
from pathlib import Path

import filelock
import llvmlite
import numba

from fusedrnn.cpu import sources
from fusedrnn.cpu.runtime.machine_code import FEATURES, PROCESSOR
from fusedrnn.cpu.runtime.tiles import TILE
from fusedrnn.records.cache_folder import cache_folder

_DIGEST_BYTES = 32


def _folder() -> Path:
    """One for each combination of all that the code depends on."""
    numba.config.reload_config()  # as Numba does before it compiles, in case the environment has changed
    # Any of Numba's settings may change the code, apart from its cache's place and those of its own threads.
    names = [x for x in dir(numba.config) if x.isupper() and x != "CACHE_DIR" and "THREAD" not in x]
    settings = {name: getattr(numba.config, name) for name in names}
    toolchain = sys.version, numba.__version__, llvmlite.__version__, settings
    key = repr((sources.AT_IMPORT, toolchain, sys.platform, PROCESSOR, FEATURES, TILE))
    root = Path(numba.config.CACHE_DIR) if numba.config.CACHE_DIR else cache_folder()
    return root / "cpu_kernels" / hashlib.sha256(key.encode()).hexdigest()[:16]


@functools.cache
def _announce() -> None:
    logging.getLogger("fusedrnn").warning(
        "fusedrnn is compiling its CPU kernels for this processor, which takes some seconds on first use."
    )


def cached(name: str, compile: Callable[[], bytes]) -> bytes:
    """The object file of this name. If its file is missing or damaged, `compile` makes it again."""
    # Without its sources, one version of the package cannot be told from another. And a program under which
    # the package was upgraded may have modules of both versions.
    if sources.AT_IMPORT is None or sources.digest() != sources.AT_IMPORT:
        _announce()
        return compile()
    path = _folder() / name
    with contextlib.ExitStack() as lock:
        # A folder that cannot be written, or that is on a file system with no locks, may still be read.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.enter_context(filelock.FileLock(f"{path}.lock"))  # torchrun's workers all start at once
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:_DIGEST_BYTES] == _digest(path, stored[_DIGEST_BYTES:]):
                return stored[_DIGEST_BYTES:]
        _announce()
        code = compile()
        with contextlib.suppress(OSError):
            path.write_bytes(_digest(path, code) + code)
        return code


def _digest(path: Path, code: bytes) -> bytes:
    """It covers the file's name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + code).digest()
