"""Turns printed source into a Triton kernel. It needs a file, because Triton reads the source from there."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from fusedrnn.records.cache_folder import cache_folder


@functools.cache
def kernel_from(source: str) -> Any:
    """The `scan_kernel` that `source` defines."""
    name = f"scan_{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    try:
        path = _write(cache_folder() / "scan_kernels" / f"{name}.py", source)
    except OSError:
        path = _write(_temporary_folder() / f"{name}.py", source)
    namespace: dict[str, Any] = {"__name__": f"fusedrnn_{name}"}
    exec(compile(source, str(path), "exec"), namespace)
    return namespace["scan_kernel"]


def _write(path: Path, source: str) -> Path:
    """Make sure that the file holds the source. Another process never sees a part of it."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == source.encode():
            return path
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(suffix=".tmp", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(source.encode())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return path


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="fusedrnn-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
