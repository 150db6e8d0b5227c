"""CSV manifests, with the columns `audio` and `text`."""

import csv
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.speech.files import read_lines, refuse_pipe

_COLUMNS = ("audio", "text")
# Between tabs a quote is text, unless the header shows that the file's writer puts quotes round cells.
_DIALECTS: list[dict[str, Any]] = [{"delimiter": "\t", "quoting": csv.QUOTE_NONE}]
_DIALECTS += [{"delimiter": delimiter, "skipinitialspace": True} for delimiter in ",;\t"]


class Recording(NamedTuple):
    audio: Path
    text: str
    origin: str


def read_manifest(path: Path) -> list[Recording]:
    lines = read_lines(path)
    recordings = []
    line = 0  # the number of the last line before the row being read
    try:
        skipped, dialect, header = _find_header(path, lines)
        rows = csv.reader(lines[skipped:], **dialect)
        line = skipped
        for row in rows:
            if any(cell.strip() for cell in row):
                origin = f"{path}, line {line + 1}"
                _check_quotes(lines[line : skipped + rows.line_num], dialect, header, origin)
                recordings.append(_recording(row, header, path.parent, origin))
            line = skipped + rows.line_num
    except csv.Error as error:
        raise UserError(
            f"not valid CSV ({error}); is a quote left open, or not doubled?", f"{path}, line {line + 1}"
        ) from None
    if not recordings:
        raise UserError(f"{path} lists no recordings")
    return recordings


def _find_header(path: Path, lines: list[str]) -> tuple[int, dict[str, Any], list[str]]:
    """The header's line number, its dialect and its names. Whatever is above it is a title."""
    for number, line in enumerate(lines, 1):
        for dialect in _DIALECTS:
            names = [cell.strip().lower() for cell in next(csv.reader([line], **dialect))]
            if all(column in names for column in _COLUMNS):
                for column in _COLUMNS:
                    if names.count(column) > 1:
                        raise UserError(f"two columns are named {column}", f"{path}, line {number}")
                return number, dialect, names
    raise UserError(
        f"{path} has no header with the columns audio and text, split by commas, semicolons or tabs"
    )


def _check_quotes(lines: list[str], dialect: dict[str, Any], header: list[str], origin: str) -> None:
    """Refuse the lines of one row if their quotes have swallowed another row, or would be dropped."""
    audio, text = map(header.index, _COLUMNS)
    split = (line.split(dialect["delimiter"]) for line in lines)
    if sum(len(cells) > max(audio, text) and bool(cells[audio].strip()) for cells in split) > 1:
        raise UserError("a quote is left open, or a cell's later lines look like rows of their own", origin)
    if "quoting" in dialect and re.search(r'(^|\t)"[^"\t]*(""[^"\t]*)+"(\t|$)', lines[0]):
        raise UserError("a cell has doubled quotes, but between tabs they are text; save it as CSV", origin)
    # A strict reader raises for anything after a closing quote, but spaces there do no harm.
    list(csv.reader((re.sub(r'"[^\S\t\n]+', '"', line) for line in lines), strict=True, **dialect))


def _recording(row: list[str], header: list[str], folder: Path, origin: str) -> Recording:
    cells = dict(zip(header, row, strict=False))
    name = cells.get("audio", "").strip()
    if any(cell.strip() for cell in row[len(header) :]):
        raise UserError(
            f"{len(row)} cells under {len(header)} columns; quote the text, in a CSV file", origin
        )
    if "text" not in cells:
        raise UserError("the row has no text cell; does it use the header's delimiter?", origin)
    if not name:
        raise UserError("the audio cell is empty", origin)
    refuse_pipe(name, origin)
    # Editors differ in how they store an accent, and a model should see one character for it.
    text = unicodedata.normalize("NFC", " ".join(cells["text"].split()))
    return Recording(folder / name.replace("\\", "/"), text, origin)
