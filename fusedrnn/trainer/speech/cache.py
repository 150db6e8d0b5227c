"""Features on disk: computed once for a corpus, and then mapped into memory.

A corpus has one file, replaced whole when its sources change. It holds each utterance's features and
then its alignment, if any; then an index, as JSON; then the index's offset.
"""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from fusedrnn.records.cache_folder import cache_folder
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.files import replacing

_VERSION = 2  # of the layout, and of the way that sources are checked and features computed
_OFFSET = struct.Struct("<Q")

Index = dict[str, Any]


def cached(
    name: str, sources: Iterable[Path], write: Callable[[BinaryIO], Index]
) -> tuple[np.ndarray, Index]:
    """What `write` wrote, as 32-bit words, and the index that it returned.

    It is called only if no process has done so for this name since the sources last changed.
    """
    stamp = hashlib.sha256(str(_VERSION).encode())
    for source in sources:
        status = source.stat()
        # A copy can keep a file's size and modification time, but not its change time.
        identity = os.path.abspath(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        stamp.update(ascii(identity).encode())
    path = cache_folder() / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:24]}.features"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):  # one worker computes, and the others wait
            index = _read_index(path)
            if index.get("stamp") != stamp.hexdigest():
                with replacing(path) as file:
                    index = write(file) | {"stamp": stamp.hexdigest(), "words": file.tell() // 4}
                    file.write(json.dumps(index).encode() + _OFFSET.pack(file.tell()))
            return np.memmap(path, np.float32, "r", shape=(index["words"],)), index
    except OSError as error:
        cause = f"cannot keep features in {path.parent} ({error})"
        raise UserError(f"{cause}; set FUSEDRNN_CACHE to another folder") from None


def _read_index(path: Path) -> Index:
    """Empty if the file is missing or was cut short."""
    try:
        with path.open("rb") as file:
            end = file.seek(-_OFFSET.size, os.SEEK_END)
            start = file.seek(min(_OFFSET.unpack(file.read())[0], end))
            return dict(json.loads(file.read(end - start)))
    except (OSError, ValueError, TypeError):
        return {}
