import os
import struct

import numpy as np
import pytest

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.speech import open_corpus
from fusedrnn.trainer.speech.kaldi import read_alignments, read_matrix, read_script
from tests.helpers.backends import SHARED

kaldi_io = pytest.importorskip("kaldi_native_io")
SAMPLES = SHARED / "data/kaldi-io"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs Kaldi's sample files")

FEATURES = {"a": np.arange(12, dtype=np.float32).reshape(4, 3), "b": np.eye(3, dtype=np.float32)}
LABELS = {"b": [10, 0, 32], "a": [1, 1, 2, 2]}  # 10 and 32 are a newline and a space


def write(writer, specifier, items, *options):
    with writer(specifier) as archive:
        for key, value in items.items():
            archive.write(key, value, *options)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")
    write(kaldi_io.FloatMatrixWriter, "ark,scp:feats.ark,feats.scp", FEATURES)
    write(kaldi_io.Int32VectorWriter, "ark:ali.ark", LABELS)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


def assert_whole(folder, tolerance=0):
    corpus = open_corpus(folder)
    assert (corpus.sample_rate, corpus.num_features, corpus.num_labels) == (None, 3, 33)
    assert [utterance[:2] for utterance in corpus.utterances] == [(4, None), (3, None)]
    for index, key in enumerate(FEATURES):
        np.testing.assert_allclose(corpus.features(index), FEATURES[key], atol=tolerance)
        assert corpus.alignment(index).tolist() == LABELS[key]


@pytest.mark.parametrize(
    "form", ["binary", "text", "double", "kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"]
)
def test_every_matrix_format(folder, form):
    files = "data/feats.ark,data/feats.scp"  # relative to the working folder, as Kaldi writes them
    if form.startswith("k"):
        method = getattr(kaldi_io.CompressionMethod, form)
        write(kaldi_io.CompressedMatrixWriter, f"ark,scp:{files}", FEATURES, method)
    elif form == "double":
        write(
            kaldi_io.DoubleMatrixWriter, f"ark,scp:{files}", {k: v.astype(float) for k, v in FEATURES.items()}
        )
    elif form == "text":
        write(kaldi_io.FloatMatrixWriter, f"ark,t,scp:{files}", FEATURES)
        write(kaldi_io.Int32VectorWriter, "ark,t:data/ali.ark", LABELS)
    assert_whole(folder, tolerance=0.03 if form.startswith("k") else 0)


def test_files_edited_on_windows(folder):
    script = (folder / "feats.scp").read_text().replace(" ", " \t").replace("\n", " \r\n\r\n")
    (folder / "feats.scp").write_bytes(script.encode("utf-8-sig"))
    (folder / "ali.ark").write_bytes("a\t1 1 2 2\r\n\r\n b  [ 10 0 32 ]".encode("utf-8-sig"))
    assert_whole(folder)


def test_ranges_include_both_ends(folder):
    (folder / "feats.scp").write_text("a feats.ark:2[1:2]\nb feats.ark:2[:,1:1]\nc feats.ark:2[2:5,0:1]\n")
    got = [read_matrix(entry).tolist() for entry in read_script(folder / "feats.scp")]
    assert got == [[[3, 4, 5], [6, 7, 8]], [[1], [4], [7], [10]], [[6, 7], [9, 10]]]


def test_utterance_without_an_alignment_is_left_out_with_a_notice(folder, capsys):
    before = open_corpus(folder).fingerprint
    (folder / "ali.ark").write_text("b 1 2 3\nz 4\n")
    corpus = open_corpus(folder)
    assert corpus.utterances == [(3, None, f"{folder / 'feats.scp'}, line 2")]
    assert corpus.fingerprint != before
    assert "line 1: a has no alignment" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["touch ran |", "touch ran|  ", "| touch ran", "touch ran |[0:1]"])
def test_pipe_is_never_run(folder, tmp_path, form):
    (folder / "feats.scp").write_text(f"a {form}\n")
    with pytest.raises(UserError, match="feats.scp, line 1: .* shell pipe"):
        open_corpus(folder)
    assert not list(tmp_path.rglob("ran"))


@pytest.mark.parametrize(
    ("needed", "found", "command"),
    [("ali.ark", "ali.1.gz", "ali-to-pdf"), ("feats.scp", "wav.scp", "compute-fbank-feats")],
)
def test_an_unprepared_folder_gets_the_command(folder, needed, found, command):
    (folder / needed).rename(folder / found)
    with pytest.raises(UserError, match=command):
        open_corpus(folder)


def header(rows, columns):
    return b"a \0BFM " + struct.pack("<BiBi", 4, rows, 4, columns)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("feats.scp", b"", "lists no utterances"),
        ("feats.scp", b"\na\n", "line 2: expected an utterance's key"),
        ("feats.scp", b"a -\n", "line 1: .* does not exist"),
        ("feats.scp", b"a feats.ark:2\na feats.ark:2\n", "line 2: the key a is already at .* line 1"),
        ("feats.scp", b"a feats.ark:30\n", "line 1: .* no whole matrix at byte 30"),
        ("feats.scp", b"a feats.ark:9999\n", "no whole matrix"),
        ("feats.scp", b"a feats.ark:2[0:9]\n", r"range \[0:9\] does not fit"),
        ("feats.scp", b"a feats.ark:2[:,0:3]\n", "does not fit"),
        ("feats.scp", b"a feats.ark:2[2:1]\n", "does not fit"),
        ("feats.scp", b"a feats.ark:2\nb feats.ark:2[0:2,0:1]", "line 2: b has 2 features a frame"),
        ("feats.ark", header(4, 3) + bytes(20), "line 1: .* no whole matrix"),
        ("feats.ark", header(2**30, 2**30), "no whole matrix"),
        ("feats.ark", header(-4, -3), "no whole matrix"),
        ("feats.ark", header(0, 0), "too short"),
        ("feats.ark", header(4, 3) + b"\xff" * 48, "not finite"),
        ("feats.ark", header(60001, 1) + bytes(240004), "limit is 60000 frames"),
        ("ali.ark", b"a 1 2 3 4\nb 1 2\n", "line 2: b has 3 frames, but its alignment in .*ali.ark has 2"),
        ("ali.ark", b"z 1\n", "no utterance in common"),
        ("ali.ark", b"a 1\na 1\n", "two alignments for a"),
        ("ali.ark", b"a 1 2 3 -4\n", "labels must be from 0"),
        ("ali.ark", b"a 1 2 3 4\nb x\n", "byte 10: damaged"),
        ("ali.ark", b"a \0B\4\xff\xff\xff\x7f\4\0", "damaged"),
        ("ali.ark", b"\x1f\x8b\x08\0", "not an uncompressed archive"),
        ("ali.ark", header(4, 3), "integer vectors"),
        ("ali.ark", None, "ali.ark does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_take_one_line(folder, capfd, name, content, message):
    os.remove(folder / name) if content is None else (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_corpus(folder)
    assert capfd.readouterr().err == ""


@needs_samples
def test_sample_features():
    binary, compressed = (
        [read_matrix(entry) for entry in read_script(SAMPLES / f"feats{form}.scp")]
        for form in ("", "_compressed")
    )
    entries = read_script(SAMPLES / "feats_ascii.scp")
    with pytest.raises(UserError, match="does not fit"):  # it asks for columns 7:13, and the last is 12
        read_matrix(entries[-1])
    text = [read_matrix(entry._replace(ranges=entry.ranges.replace("7:13", "7:12"))) for entry in entries]
    assert np.concatenate(binary).shape == (2395, 13)
    assert binary[0][0, :2] == pytest.approx([42.32011, -12.48208])
    second = binary[1]
    sliced = [binary[0], second, second, second[:6], second[:, 7:], second[20:31, 7:]]
    for got, expected in zip(compressed + text, binary + sliced, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@needs_samples
@pytest.mark.parametrize("name", ["ali.ark", "ali_ascii.ark"])
def test_sample_alignments(name):
    got = {key: labels.tolist() for key, _, labels in read_alignments(SAMPLES / name)}
    assert got == dict(iter(kaldi_io.SequentialInt32VectorReader(f"ark:{SAMPLES / 'ali.ark'}")))
    assert sum(map(len, got.values())) == 3294
