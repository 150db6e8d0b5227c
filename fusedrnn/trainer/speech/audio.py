"""Recordings, and their log mel filterbanks as Kaldi computes them."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.speech.files import MAX_SECONDS, import_extra, refuse_pipe, require_file

NUM_BINS = 23
_WINDOW_MS, _SHIFT_MS = 25, 10
_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "NIST")  # those in which we can tell that a file was cut short
_TAG_BYTES = 1024  # the most that may follow the last chunk of a WAV file, as a tag does
_LOWEST_RATE, _HIGHEST_RATE = 4000, 384000
_FULL_SCALE = 32768  # Kaldi works on 16-bit sample values
_LOUDEST = 1e6  # times full scale; far louder samples would overflow the power spectrum
# What programs that write to a stream, and cannot go back to the header, leave there as the length.
_UNKNOWN_WAV_BYTES, _UNKNOWN_SAMPLES = 0x7FFF0000, 2**62


def audio_features(path: str | Path, sample_rate: int, num_bins: int = NUM_BINS) -> torch.Tensor:
    """The features [frames, num_bins] of one recording, equal to those that it has in a corpus."""
    refuse_pipe(str(path), "")
    check_rate(Path(path), "", read_rate(Path(path), ""), sample_rate)
    return torch.from_numpy(compute_features(Path(path), "", num_bins)[0])


def read_rate(path: Path, origin: str) -> int:
    """The sample rate, after every check that the header alone allows."""
    with _opened(path, origin) as sound:
        return sound.samplerate


def check_rate(path: Path, origin: str, rate: int, expected: int) -> None:
    if rate != expected:
        raise UserError(f"{path} has a sample rate of {rate} Hz, but the run's is {expected} Hz", origin)


def compute_features(path: Path, origin: str, num_bins: int) -> tuple[np.ndarray, bytes]:
    """The features, and a digest of the samples: features may round differently on another machine."""
    fbank = import_extra("kaldi_native_fbank")
    with _opened(path, origin) as sound:
        options = fbank.FbankOptions()
        options.frame_opts.samp_freq = sound.samplerate
        options.frame_opts.frame_length_ms = _WINDOW_MS
        options.frame_opts.frame_shift_ms = _SHIFT_MS
        options.frame_opts.dither = 0  # so that a recording always has the same features
        options.mel_opts.num_bins = num_bins
        extractor, digest, count = fbank.OnlineFbank(options), hashlib.sha256(), 0
        while len(block := sound.read(2**16, dtype="float32", always_2d=True)):
            if not np.abs(block).max() < _LOUDEST:
                raise UserError(f"{path} is damaged: it has samples that are huge or not finite", origin)
            samples = block.mean(1) * _FULL_SCALE
            extractor.accept_waveform(sound.samplerate, samples.tolist())
            digest.update(samples.tobytes())
            count += len(samples)
        if count < sound.frames:
            raise UserError(f"{path} is damaged: it ends after {count} of {sound.frames} samples", origin)
    extractor.input_finished()
    features = np.array([extractor.get_frame(i) for i in range(extractor.num_frames_ready)], np.float32)
    return features, digest.digest()


@contextlib.contextmanager
def _opened(path: Path, origin: str) -> Iterator[Any]:
    soundfile = import_extra("soundfile")
    require_file(path, origin)
    if path.suffix.lower() == ".raw":
        raise UserError(f"{path} is raw audio, which has no header; save it as WAV or FLAC", origin)
    try:
        # The path is made absolute, since libsndfile takes "-" for standard input.
        with soundfile.SoundFile(os.path.abspath(path)) as sound:
            if problem := _header_problem(sound, path):
                raise UserError(f"{path} {problem}", origin)
            yield sound
    except soundfile.LibsndfileError as error:
        raise UserError(f"{path} is damaged, or not WAV or FLAC: {error.error_string}", origin) from None


def _header_problem(sound: Any, path: Path) -> str | None:
    rate, seconds = sound.samplerate, sound.frames / sound.samplerate
    if sound.format not in _FORMATS:
        return f"is in the {sound.format} format; save it as WAV or FLAC"
    if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        return f"has a sample rate of {rate} Hz; it must be from {_LOWEST_RATE} to {_HIGHEST_RATE} Hz"
    # Where a WAV header gives too small a length, libsndfile takes the samples after it for a bad chunk.
    stray = re.search(r"^data : (?s:.*)Unknown chunk marker.* at position (\d+)", sound.extra_info, re.M)
    unread = path.stat().st_size - int(stray[1]) if stray else 0
    empty = sound.frames == 0 and path.stat().st_size > _TAG_BYTES
    if sound.frames >= _UNKNOWN_SAMPLES or unread > _TAG_BYTES or empty:
        return "has no length in its header, or a false one; encode it again, to a file and not to a stream"
    if seconds > MAX_SECONDS:
        return f"is too long: {seconds:.1f} s, and the limit is {MAX_SECONDS // 60} minutes; split it"
    # libsndfile reads what is left of a WAV file that was cut short, and says so only in its log.
    cut = re.search(r"^data : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
    if cut and int(cut[2]) < int(cut[1]) < _UNKNOWN_WAV_BYTES:
        return f"is damaged: it ends after {cut[2]} of its {cut[1]} bytes of samples"
    with path.open("rb") as file:
        header = file.read(1024).decode("latin-1") if sound.format == "NIST" else sound.extra_info
    stated = re.search(r"(?:^sample_count -i|'ds64' chunk of) (\d+)", header, re.MULTILINE)  # NIST, RF64
    if stated and sound.frames < int(stated[1]):
        return f"is damaged: it ends after {sound.frames} of {stated[1]} samples"
    if sound.frames * 1000 < _WINDOW_MS * rate:
        return f"is too short: {seconds * 1000:.1f} ms, and one frame takes {_WINDOW_MS} ms"
    return None
