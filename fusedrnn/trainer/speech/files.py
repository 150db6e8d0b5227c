"""What the readers share. `origin` is the place that named a file, such as "train.csv, line 7"."""

import importlib
import os
from pathlib import Path
from typing import Any

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.files import opened_text

MAX_SECONDS = 600
MAX_FRAMES = 100 * MAX_SECONDS  # a frame is 10 ms


def import_extra(name: str) -> Any:
    """A module of the `speech` extra, or one line that says how to install it."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):  # soundfile raises OSError if its C library is missing
        raise UserError(
            f'reading speech needs {name}: in fusedrnn\'s source folder, run pip install ".[speech]"'
        ) from None


def refuse_pipe(name: str, origin: str) -> None:
    if name.strip().startswith("|") or name.strip().endswith("|"):
        raise UserError(f"{name!r} is a shell pipe, which is never run; save its output to a file", origin)


def require_file(path: Path, origin: str = "") -> None:
    """Only a regular file will do: opening a named pipe or a device could wait for ever."""
    if not os.path.isfile(path):
        raise UserError(f"{path} {'is not a file' if os.path.exists(path) else 'does not exist'}", origin)
    if not os.access(path, os.R_OK):
        raise UserError(f"{path} cannot be read: permission denied", origin)


def read_lines(path: Path) -> list[str]:
    require_file(path)
    with opened_text(path) as file:
        return file.readlines()
