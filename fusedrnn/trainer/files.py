"""Reading and writing files, with failures that name the file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from fusedrnn.trainer.errors import UserError


@contextlib.contextmanager
def naming_failures(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {action} {path}: {error.strerror}") from None


@contextlib.contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    try:
        with naming_failures("read", path), path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace a file in one step, so that neither a kill nor a full disk costs the old one."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
