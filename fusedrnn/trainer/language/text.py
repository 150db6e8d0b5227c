"""Text as word ids. Words are split on white space, and every line ends with <eos>."""

import array
import hashlib
import io
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.recipe import Corpus

EOS, UNKNOWN = 0, 1
_SPECIAL_WORDS = {"<eos>": EOS, "<unk>": UNKNOWN}

Lookup = Callable[[str], int]


def lookup_in(words: list[str]) -> Lookup:
    ids = {word: index for index, word in enumerate(words)}
    return lambda word: ids.get(word, UNKNOWN)


def encode(lines: Iterable[str], lookup: Lookup, source: object) -> Tensor:
    ids = array.array("q")
    for line in lines:
        if "\0" in line:
            raise UserError(f"{source} is not UTF-8 text: it holds NUL bytes")
        ids.extend(map(lookup, unicodedata.normalize("NFC", line).split()))
        ids.append(EOS)
    return torch.frombuffer(ids, dtype=torch.int64) if ids else torch.zeros(0, dtype=torch.int64)


def read_file(path: Path, lookup: Lookup) -> Tensor:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            ids = encode(lines, lookup, path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it again in that encoding") from None
    if (ids == EOS).all():
        raise UserError(f"{path} is empty: it holds no words")
    return ids


def read_corpus(path: Path | None, streams: int) -> Corpus:
    """A folder with train.txt and valid.txt, one file, or with None the text that ships with Python.

    The training part must give each of `streams` sequences a word to read and a word to predict.
    """
    ids: dict[str, int] = defaultdict(lambda: len(ids), _SPECIAL_WORDS)
    if path and os.path.isdir(path):
        source: object = path / "train.txt"
        train, valid = (read_file(path / name, ids.__getitem__) for name in ("train.txt", "valid.txt"))
    else:
        source = path or "Python's documentation"
        text = read_file(path, ids.__getitem__) if path else encode(_python_topics(), ids.__getitem__, source)
        train, valid = text.tensor_split([len(text) - len(text) // 10])
    if len(train) < 2 * streams or not len(valid):
        raise UserError(
            f"{source} is too short: it gives {len(train)} tokens to train on and {len(valid)} to validate, "
            f"and batches of {streams} need at least {2 * streams} and 1"
        )

    # Ids are given in order of appearance, so the words that training never sees come last.
    words = list(ids)[: max(int(train.max()), UNKNOWN) + 1]
    valid = valid.masked_fill(valid >= len(words), UNKNOWN)
    digest = hashlib.sha256(f"{len(train)} {' '.join(words)}".encode())
    for part in (train, valid):
        digest.update(part.numpy().data)
    return Corpus(train, valid, {"words": words}, digest.hexdigest())


def _python_topics() -> Iterable[str]:
    from pydoc_data.topics import topics

    return io.StringIO("\n".join(topics.values()))
