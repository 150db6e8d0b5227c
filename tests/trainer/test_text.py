"""Text files, good and bad."""

import tracemalloc
import unicodedata

import pytest

from fusedrnn.trainer.language import text
from tests.trainer.runs import TINY, command, refusal, sentences, train

CLEAN = "the café opens\n\nthe café shuts\n" * 5


def test_a_folder(tmp_path):
    (tmp_path / "train.txt").write_text("a b\n\n b <unk>\ta")
    (tmp_path / "valid.txt").write_text("b new a\n")
    corpus = text.read_corpus(tmp_path, 1)
    assert corpus.metadata == {"words": ["<eos>", "<unk>", "a", "b"]}
    assert corpus.train.tolist() == [2, 3, 0, 0, 3, 1, 2, 0]
    assert corpus.valid.tolist() == [3, 1, 2, 0]


def test_the_last_tenth_of_one_file_validates(tmp_path):
    (tmp_path / "all.txt").write_text("a b " * 13 + "c a new")
    corpus = text.read_corpus(tmp_path / "all.txt", 1)
    assert corpus.metadata["words"][2:] == ["a", "b", "c"]
    assert corpus.train.tolist() == [2, 3] * 13 + [4]
    assert corpus.valid.tolist() == [2, 1, 0]


def test_characters(tmp_path):
    (tmp_path / "train.txt").write_bytes("a e\u0301\r\n\r\n a".encode())
    (tmp_path / "valid.txt").write_text("ab\n")
    corpus = text.read_corpus(tmp_path, 1, "characters")
    assert corpus.metadata == {"words": ["<eos>", "<unk>", "a", " ", "é"]}
    assert corpus.train.tolist() == [2, 3, 4, 0, 0, 3, 2, 0]
    assert corpus.valid.tolist() == [2, 1, 0]


def test_a_limit_keeps_the_commonest_training_tokens(tmp_path):
    (tmp_path / "train.txt").write_text("rare b tie a a a b tie\n")
    (tmp_path / "valid.txt").write_text("rare rare rare a\n")
    corpus = text.read_corpus(tmp_path, 1, limit=4)
    assert corpus.metadata == {"words": ["<eos>", "<unk>", "b", "a"]}
    assert corpus.train.tolist() == [1, 2, 1, 3, 3, 3, 2, 1, 0]
    assert corpus.valid.tolist() == [1, 1, 1, 3, 0]
    assert "vocabulary of 4 words; unknown tokens: 33.3% of train, 60.0% of valid" in corpus.summary


@pytest.mark.parametrize("tokens", ["words", "characters"])
def test_the_size_of_a_piece_changes_nothing(tmp_path, monkeypatch, tokens):
    path = tmp_path / "text.txt"
    path.write_bytes(unicodedata.normalize("NFD", CLEAN + "the end ").replace("\n", "\r\n").encode())
    whole = text.read_corpus(path, 1, tokens)
    for size in range(1, 12):
        monkeypatch.setattr(text, "_PIECE", size)
        assert text.read_corpus(path, 1, tokens).fingerprint == whole.fingerprint


def test_memory_follows_the_tokens_of_a_text_on_one_line(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("the cat sat down " * 100_000)
    tracemalloc.start()
    try:
        ids = text.read_file(path, text.lookup_in(["<eos>", "<unk>", "the"]), "words")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(ids) == 400_001
    assert peak < 16 * len(ids)  # an id takes 8 bytes, and a word in a list about 60


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", " \t\xa0"),
        CLEAN.rstrip(),
        unicodedata.normalize("NFD", CLEAN),
    ],
    ids=["mark", "windows", "old-mac", "spaces", "no-last-line-end", "combining-accents"],
)
def test_ways_of_saving_change_nothing(tmp_path, saved):
    (tmp_path / "clean.txt").write_bytes(CLEAN.encode())
    (tmp_path / "saved.txt").write_bytes(saved.encode())
    clean, other = (text.read_corpus(tmp_path / name, 2) for name in ("clean.txt", "saved.txt"))
    assert other.metadata["words"] == ["<eos>", "<unk>", "the", "café", "opens", "shuts"]
    assert other.fingerprint == clean.fingerprint


BAD = {
    "missing": (None, "No such file"),
    "empty": (b"", "empty"),
    "blank": (b"\xef\xbb\xbf \r\n" + b"\n" * 200, "empty"),
    "latin-1": (CLEAN.encode("latin-1"), "not UTF-8"),
    "utf-16": (CLEAN.encode("utf-16"), "not UTF-8"),
    "utf-16-unmarked": (sentences(20).encode("utf-16-le"), "not UTF-8"),
}


@pytest.mark.parametrize("contents, cause", BAD.values(), ids=BAD)
@pytest.mark.parametrize("name", ["train.txt", "valid.txt", "alone.txt"])
def test_a_bad_file_is_named(data, out, capsys, name, contents, cause):
    path = data / name
    path.unlink(missing_ok=True)
    if contents is not None:
        path.write_bytes(contents)
    line = refusal(capsys, command(path if name == "alone.txt" else data, out, *TINY))
    assert str(path) in line and cause in line
    assert not out.exists()


def test_too_short_a_text(data, out, capsys):
    path = data / "train.txt"
    path.write_text("a b c d e f\n")
    for source in (data, path):
        assert f"{path} is too short" in refusal(capsys, command(source, out, *TINY))
    path.write_text("a b c d e f g\n")  # two tokens for each of four sequences
    train(data, out, *TINY, "--change-penalty", 1)
    assert "gone.txt" in refusal(capsys, ["eval", out, "--data", data / "gone.txt"])
