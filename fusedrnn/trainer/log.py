"""The log. A run outlives it: the reader of a pipe may go, and a disk may fill."""

import os
import sys
from typing import Any

from tqdm import tqdm


def log(text: str, *, stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    try:
        with tqdm.external_write_mode(stream):
            print(text, file=stream, flush=True)
    except OSError:
        # The text is still in the stream's buffer, where it would fail every later write, and Python's exit.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def progress_bar(items: Any = None, *, shown: bool = True, **options: Any) -> tqdm:
    """A bar that is drawn only on a terminal."""
    return tqdm(items, leave=False, disable=not (shown and os.isatty(2)), **options)
