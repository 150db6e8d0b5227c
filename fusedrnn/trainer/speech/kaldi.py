"""Kaldi's script files, matrices and alignments.

Kaldi's own readers run a name that is a pipe. So scripts are parsed here, and kaldi-native-io is given
only the absolute path of a regular file, with an offset.
"""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.speech.files import MAX_FRAMES, import_extra, read_lines, refuse_pipe, require_file

MAX_LABEL = 999_999
_LOCATION = re.compile(r"(.+?)(?::(\d{1,18}))?(?:\[([^\[\]]*)\])?")
_RANGE = re.compile(r"(\d{1,9}):(\d{1,9})")
_OVERSHOOT = 3  # a range of rows that was worked out from times can end a little past its matrix
_BINARY_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])


class ScriptEntry(NamedTuple):
    key: str
    archive: Path
    offset: int
    ranges: str  # of rows, or of rows and columns, as in "20:30,7:12"; empty for the whole matrix
    origin: str


def refuse_unprepared(script: Path, alignments: Path) -> None:
    """Give the Kaldi command that makes a missing file, if the folder has what that command reads."""
    folder = script.parent
    if not os.path.exists(script) and os.path.exists(folder / "wav.scp"):
        command = "compute-fbank-feats scp:wav.scp ark,scp:feats.ark,feats.scp"
        raise UserError(f"{folder} has wav.scp but no {script.name}; in that folder, run {command}")
    if not os.path.exists(alignments) and any(folder.glob("ali.*.gz")):
        command = "gunzip -c ali.*.gz | ali-to-pdf final.mdl ark:- ark:ali.ark"
        raise UserError(f"{folder} has ali.N.gz but no {alignments.name}; in that folder, run {command}")


def read_script(path: Path) -> list[ScriptEntry]:
    entries = []
    for number, line in enumerate(read_lines(path), 1):
        if not (fields := line.strip().split(maxsplit=1)):
            continue
        origin = f"{path}, line {number}"
        if len(fields) < 2 or not (location := _LOCATION.fullmatch(fields[1])):
            raise UserError("expected an utterance's key, then FILE:OFFSET", origin)
        name, offset, ranges = location.groups("")
        refuse_pipe(name, origin)
        archive = path.parent / name
        if not os.path.exists(archive) and os.path.exists(name):  # Kaldi's paths start from where it ran
            archive = Path(name)
        require_file(archive, origin)
        entries.append(ScriptEntry(fields[0], archive, int(offset or 0), ranges, origin))
    if not entries:
        raise UserError(f"{path} lists no utterances")
    return entries


def read_matrix(entry: ScriptEntry) -> np.ndarray:
    """Binary, compressed or text, as float32."""
    kaldi = import_extra("kaldi_native_io")
    location = f"{entry.archive.absolute()}:{entry.offset}"
    damaged = UserError(f"{entry.archive} has no whole matrix at byte {entry.offset}", entry.origin)
    try:
        shape = kaldi.MatrixShape.read(location)
        if shape.num_rows == 0:
            raise UserError(f"{entry.key} is too short: it has no frames", entry.origin)
        # No format takes less than a byte for a value, so a damaged header cannot claim all the memory.
        if not 0 < shape.num_rows <= shape.num_rows * shape.num_cols <= entry.archive.stat().st_size:
            raise damaged
        rows, columns = _slices(entry, shape.num_rows, shape.num_cols)
        if rows.stop - rows.start > MAX_FRAMES:
            raise UserError(f"{entry.key} is too long: the limit is {MAX_FRAMES} frames", entry.origin)
        matrix = kaldi.FloatMatrix.read(location)
    except (RuntimeError, UnicodeDecodeError):  # the reader's message may quote bytes that are not UTF-8
        raise damaged from None
    features = matrix.numpy()[rows, columns].copy()
    if not np.isfinite(features).all():
        raise UserError(f"{entry.key} has features that are not finite", entry.origin)
    return features


def _slices(entry: ScriptEntry, *shape: int) -> list[slice]:
    """Kaldi's ranges include both ends."""
    rows, _, columns = entry.ranges.replace(" ", "").partition(",")
    slices = []
    for text, size, overshoot in zip((rows, columns), shape, (_OVERSHOOT, 0), strict=True):
        ends = _RANGE.fullmatch(f"0:{size - 1}" if text in ("", ":") else text)
        if not ends or not int(ends[1]) <= min(int(ends[2]), size - 1) or int(ends[2]) >= size + overshoot:
            raise UserError(
                f"the range [{entry.ranges}] does not fit a matrix of shape {shape}", entry.origin
            )
        slices.append(slice(int(ends[1]), min(int(ends[2]) + 1, size)))
    return slices


def read_alignments(path: Path, offset: int = 0) -> Iterator[tuple[str, int, np.ndarray]]:
    """Each key from `offset` on, with its own offset and its labels. The archive is binary or text.

    kaldi-native-io's reader gives no offsets, and writes its complaints straight to standard error.
    """
    require_file(path)
    with path.open("rb") as file:
        file.seek(offset)
        while line := file.readline(16 * MAX_FRAMES):
            try:
                key, binary, _ = line.partition(b" \0B")
                if binary:
                    file.seek(offset + len(key) + len(binary))
                words = key.decode("utf-8-sig").split()
                labels = _binary_labels(file) if binary else [w for w in words[1:] if w not in ("[", "]")]
                values = np.array(labels, np.int64)
            except (ValueError, OverflowError, struct.error):
                raise UserError(
                    "damaged, or not an uncompressed archive of integer vectors", f"{path}, byte {offset}"
                ) from None
            if len(values) > MAX_FRAMES:
                raise UserError(f"too long: the limit is {MAX_FRAMES} frames", f"{path}, {words[0]}")
            if len(values) and not 0 <= values.min() <= values.max() <= MAX_LABEL:
                raise UserError(f"labels must be from 0 to {MAX_LABEL}", f"{path}, byte {offset}")
            if words:
                yield words[0], offset, values.astype(np.int32)
            offset = file.tell()


def _binary_labels(file: BinaryIO) -> np.ndarray:
    """Each integer, the count included, follows a byte that gives its size. Stops just past the limit."""
    size, count = struct.unpack("<Bi", file.read(_BINARY_INTEGER.itemsize))
    if size != 4 or count < 0:
        raise ValueError
    count = min(count, MAX_FRAMES + 1)
    integers = np.frombuffer(file.read(count * _BINARY_INTEGER.itemsize), _BINARY_INTEGER, count)
    if (integers["size"] != 4).any():
        raise ValueError
    return integers["value"]
