import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.speech import audio, audio_features, open_corpus
from tests.helpers.backends import SHARED

soundfile = pytest.importorskip("soundfile")


def noise(count=2000, seed=0):
    """Samples that 8 bits hold exactly."""
    return np.random.default_rng(seed).integers(-60, 60, count) / 128


@pytest.fixture
def manifest(tmp_path):
    folder = tmp_path / "données du jour"
    folder.mkdir()
    for seed, name in enumerate("abc"):
        soundfile.write(folder / f"{name}.wav", noise(2000 + 800 * seed, seed), 8000)
    (folder / "m.csv").write_text("audio,text\na.wav,one\nb.wav,two\nc.wav,three\n")
    return folder / "m.csv"


@pytest.fixture
def computed():
    with mock.patch.object(audio, "compute_features", wraps=audio.compute_features) as spy:
        yield spy


def test_corpus(manifest):
    corpus = open_corpus(manifest)
    assert [utterance[:2] for utterance in corpus.utterances] == [(23, "one"), (33, "two"), (43, "three")]
    assert corpus.utterances[1].origin == f"{manifest}, line 3"
    assert (corpus.sample_rate, corpus.num_features, corpus.num_labels) == (8000, 23, None)
    assert corpus.alignment(0) is None
    alone = [audio_features(manifest.parent / f"{name}.wav", 8000) for name in "abc"]
    assert all(torch.equal(corpus.features(index), alone[index]) for index in (0, 1, 2, -1))
    assert torch.equal(corpus.features(1, 5, 9), alone[1][5:9])
    torch.testing.assert_close(corpus.mean, torch.cat(alone).mean(0))
    torch.testing.assert_close(corpus.deviation, torch.cat(alone).std(0, correction=0))
    assert open_corpus(manifest, num_bins=80).features(0).shape == (23, 80)


@pytest.mark.parametrize("rate", [8000, 22050])
def test_features_are_kaldis(tmp_path, rate):
    peer = pytest.importorskip("torchaudio.compliance.kaldi")
    samples = noise(70000)  # more than one block
    soundfile.write(tmp_path / "a.wav", samples, rate)
    expected = peer.fbank(torch.tensor(samples)[None].float() * 32768, sample_frequency=rate)
    torch.testing.assert_close(audio_features(tmp_path / "a.wav", rate), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "depth"),
    [("x.WAV", depth) for depth in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")]
    + [("x.flac", depth) for depth in ("PCM_S8", "PCM_16", "PCM_24")],
)
def test_every_depth_and_stereo(manifest, name, depth):
    stereo = np.stack([noise() + noise(seed=5), noise() - noise(seed=5)], 1)
    soundfile.write(manifest.parent / name, stereo, 8000, depth)
    expected = audio_features(manifest.parent / "a.wav", 8000)
    assert torch.equal(audio_features(manifest.parent / name, 8000), expected)


def test_wav_written_to_a_stream(manifest):
    path = manifest.parent / "a.wav"
    expected, data = audio_features(path, 8000), path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert torch.equal(audio_features(path, 8000), expected)


def test_one_frame_of_silence(manifest):
    soundfile.write(manifest.parent / "a.wav", np.zeros(200), 8000)
    manifest.write_text("audio,text\na.wav,\n")
    corpus = open_corpus(manifest)
    assert torch.equal((corpus.features(0) - corpus.mean) / corpus.deviation, torch.zeros(1, 23))


def cut_short(path, format):
    soundfile.write(path, noise(20000), 8000, format=format)
    os.truncate(path, path.stat().st_size // 2)


def streamed_flac(path):
    soundfile.write(path, noise(), 8000, format="FLAC")
    data = path.read_bytes()
    path.write_bytes(data[:22] + bytes(4) + data[26:])  # the number of samples


FAULTS = {
    "has no length in its header": streamed_flac,
    "is in the AIFF format": lambda path: cut_short(path, "AIFF"),
    "does not exist": lambda path: None,
    "is not a file": os.mkdir,
    "is damaged, or not WAV or FLAC": lambda path: path.write_text("not a recording"),
    "is damaged, or": lambda path: path.touch(),
    "is damaged: it ends after": lambda path: cut_short(path, "WAV"),
    "is damaged": lambda path: cut_short(path, "FLAC"),
    "is damaged: .* not finite": lambda path: soundfile.write(path, noise() * np.nan, 8000, "FLOAT"),
    "is damaged: .* huge": lambda path: soundfile.write(path, noise() * 1e30, 8000, "FLOAT"),
    "is too short: 24.9 ms": lambda path: soundfile.write(path, noise(199), 8000),
    "is too long: 601.0 s": lambda path: soundfile.write(path, np.zeros(601 * 4000), 4000, format="FLAC"),
    "has .* 16000 Hz, but the run's is 8000": lambda path: soundfile.write(path, noise(), 16000),
    "has .* 50 Hz; it must be": lambda path: soundfile.write(path, noise(), 50),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_recording_is_reported_with_its_line(manifest, cache, capfd, message):
    (manifest.parent / "a.wav").unlink()
    FAULTS[message](manifest.parent / "a.wav")
    with pytest.raises(UserError, match=f"m.csv, line 2: .*a.wav {message}"):
        open_corpus(manifest)
    assert [path for path in cache.glob("*") if path.suffix != ".lock"] == []
    assert capfd.readouterr().err == ""
    with pytest.raises(UserError, match=f"a.wav {message}"):
        audio_features(manifest.parent / "a.wav", 8000)


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64", "FLAC", "NIST"])
def test_each_format_is_read_whole_or_not_at_all(tmp_path, format):
    path = tmp_path / "a.wav"
    soundfile.write(path, noise(20000), 8000, format=format)
    assert len(audio_features(path, 8000)) == 248
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(UserError, match="a.wav is damaged"):
        audio_features(path, 8000)


@pytest.mark.parametrize("size", [0, 1000])
def test_a_wav_header_with_too_small_a_size_is_named(manifest, size):
    path = manifest.parent / "a.wav"
    data = path.read_bytes()
    path.write_bytes(data[:40] + size.to_bytes(4, "little") + data[44:])
    with pytest.raises(UserError, match="no length in its header, or a false one"):
        audio_features(path, 8000)


def test_headers_are_checked_before_any_features(manifest, computed):
    FAULTS["is too long: 601.0 s"](manifest.parent / "c.wav")
    with pytest.raises(UserError, match="line 4: .* limit is 10 minutes"):
        open_corpus(manifest)
    assert not computed.called


def test_sample_rate_unlike_the_runs_with_or_without_a_cache(manifest):
    for _ in range(2):
        with pytest.raises(UserError, match="line 2: .* 8000 Hz, but the run's is 16000 Hz"):
            open_corpus(manifest, sample_rate=16000)
        open_corpus(manifest, sample_rate=8000)


def test_pipes_are_refused():
    with pytest.raises(UserError, match="shell pipe"):
        audio_features("cat a.wav |", 8000)
    with pytest.raises(UserError, match="shell pipe"):
        open_corpus("cat m.csv |")


def test_features_are_computed_once_however_many_open_them(manifest, computed):
    with ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(open_corpus, [manifest] * 4))
    assert computed.call_count == 3
    assert all(torch.equal(corpus.features(2), corpora[0].features(2)) for corpus in corpora)


def test_changed_recording_replaces_the_cache_under_no_reader(manifest, cache):
    before = open_corpus(manifest)
    features = before.features(0)
    soundfile.write(manifest.parent / "a.wav", noise(2400, seed=9), 8000)
    after = open_corpus(manifest)
    assert torch.equal(after.features(0), audio_features(manifest.parent / "a.wav", 8000))
    assert torch.equal(before.features(0), features)
    assert after.fingerprint != before.fingerprint
    assert len(list(cache.glob("*.features"))) == 1


def test_fingerprint_follows_the_data_and_not_its_place(manifest, tmp_path):
    copy = shutil.copytree(manifest.parent, tmp_path / "copy") / "m.csv"
    assert open_corpus(copy).fingerprint == open_corpus(manifest).fingerprint
    copy.write_text(copy.read_text().replace("two", "too"))
    assert open_corpus(copy).utterances[1].text == "too"
    assert open_corpus(copy).fingerprint != open_corpus(manifest).fingerprint


@pytest.mark.parametrize("size", [0, 1000])
def test_damaged_cache_is_made_again(manifest, cache, size):
    expected = open_corpus(manifest).features(2)
    os.truncate(next(cache.glob("*.features")), size)
    assert torch.equal(open_corpus(manifest).features(2), expected)


def test_unusable_cache_folder(manifest, cache):
    cache.touch()
    with pytest.raises(UserError, match="set FUSEDRNN_CACHE"):
        open_corpus(manifest)


@pytest.mark.parametrize("module", ["soundfile", "kaldi_native_fbank"])
def test_missing_extra(manifest, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf'{module}.*pip install "\.\[speech\]"'):
        open_corpus(manifest)


@pytest.mark.skipif(not (SHARED / "data/fsdd").exists(), reason="needs the spoken digits")
def test_spoken_digits():
    corpus = open_corpus(SHARED / "data/fsdd/valid.csv")
    assert (len(corpus), corpus.sample_rate) == (300, 8000)
    assert len({utterance.text for utterance in corpus.utterances}) == 10
    # 132.1 s, less 20 ms on average for each recording's last window
    assert sum(utterance.frames for utterance in corpus.utterances) == pytest.approx(12610, abs=30)
