"""Text as the ids of its tokens, which are words or characters. Every line ends with <eos>."""

import array
import hashlib
import io
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import torch
from torch import Tensor

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.files import opened_text
from fusedrnn.trainer.recipe import Corpus

EOS, UNKNOWN = 0, 1
_SPECIAL_WORDS = {"<eos>": EOS, "<unk>": UNKNOWN}
_PIECE = 2**16  # characters read at a time, since a list of a long line's words would take far more memory
_MANY_UNKNOWN = 0.2

Lookup = Callable[[str], int]


def lookup_in(words: list[str]) -> Lookup:
    ids = {word: index for index, word in enumerate(words)}
    return lambda word: ids.get(word, UNKNOWN)


def encode(file: TextIO, lookup: Lookup, tokens: str, source: object) -> Tensor:
    ids, line_is_open = array.array("q"), False
    while piece := file.readline(_PIECE):
        while not piece[-1].isspace() and (more := file.read(1)):  # never cut a word, or cut off an accent
            piece += more
        if "\0" in piece:
            raise UserError(f"{source} is not UTF-8 text: it holds NUL bytes")
        line_is_open = not piece.endswith("\n")
        piece = unicodedata.normalize("NFC", piece.removesuffix("\n"))
        ids.extend(map(lookup, piece.split() if tokens == "words" else piece))
        if not line_is_open:
            ids.append(EOS)
    if line_is_open:
        ids.append(EOS)
    return torch.frombuffer(ids, dtype=torch.int64) if ids else torch.zeros(0, dtype=torch.int64)


def read_file(path: Path, lookup: Lookup, tokens: str) -> Tensor:
    with opened_text(path) as file:
        ids = encode(file, lookup, tokens, path)
    if (ids == EOS).all():
        raise UserError(f"{path} is empty: it holds no {tokens}")
    return ids


def coverage(words: list[str], tokens: str, **parts: Tensor) -> str:
    """The log's lines on the vocabulary, and on how much of each part of the text lies outside it."""
    shares = {name: int((ids == UNKNOWN).count_nonzero()) / len(ids) for name, ids in parts.items()}
    listed = ", ".join(f"{share:.1%} of {name}" for name, share in shares.items())
    summary = f"vocabulary of {len(words):,} {tokens}; unknown tokens: {listed}"
    if max(shares.values()) < _MANY_UNKNOWN:
        return summary
    cure = "--tokens characters, or a larger vocabulary" if tokens == "words" else "a larger vocabulary"
    return f"{summary}\nwarning: so many unknown tokens make the perplexity misleading; train with {cure}"


def read_corpus(path: Path | None, streams: int, tokens: str = "words", limit: int | None = None) -> Corpus:
    """A folder with train.txt and valid.txt, one file, or with None the text that ships with Python.

    The training part must give each of `streams` sequences a token to read and a token to predict.
    The vocabulary is its commonest tokens: at most `limit`, with <eos> and <unk>.
    """
    ids: dict[str, int] = defaultdict(lambda: len(ids), _SPECIAL_WORDS)
    lookup = ids.__getitem__
    if path and os.path.isdir(path):
        source: object = path / "train.txt"
        train, valid = (read_file(path / name, lookup, tokens) for name in ("train.txt", "valid.txt"))
    else:
        source = path or "Python's documentation"
        text = read_file(path, lookup, tokens) if path else encode(_python_topics(), lookup, tokens, source)
        train, valid = text.tensor_split([len(text) - len(text) // 10])
    if len(train) < 2 * streams or not len(valid):
        raise UserError(
            f"{source} is too short: it gives {len(train)} tokens to train on and {len(valid)} to validate, "
            f"and batches of {streams} need at least {2 * streams} and 1"
        )

    counts = train.bincount(minlength=len(ids))
    counts[[EOS, UNKNOWN]] = len(train) + 1  # these two always stay
    commonest = counts.argsort(descending=True, stable=True)[: counts.count_nonzero()]
    kept = commonest[:limit].sort().values  # in order of appearance
    new_ids = torch.full_like(counts, UNKNOWN).index_copy(0, kept, torch.arange(len(kept)))
    train, valid, seen = new_ids[train], new_ids[valid], list(ids)
    words = [seen[index] for index in kept.tolist()]
    digest = hashlib.sha256(f"{len(train)} {' '.join(words)}".encode())
    for part in (train, valid):
        digest.update(part.numpy().data)
    summary = coverage(words, tokens, train=train, valid=valid)
    return Corpus(train, valid, {"words": words}, digest.hexdigest(), summary)


def _python_topics() -> TextIO:
    from pydoc_data.topics import topics

    return io.StringIO("\n".join(topics.values()))
