"""A run's files: checkpoint.pt, best.pt, metrics.jsonl and progress.png."""

import io
import json
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import filelock
import torch

from fusedrnn.torch_compat import is_out_of_memory
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.files import naming_failures, replacing

FORMAT_VERSION = 2  # format 1 has fewer settings, and the others take their defaults
CHECKPOINT, BEST, METRICS = "checkpoint.pt", "best.pt", "metrics.jsonl"
# "facts" holds the recipe's `metadata`.
_MODEL_KEYS = {"recipe", "settings", "facts", "model"}
_RESUME_KEYS = _MODEL_KEYS | {"fingerprint", "progress", "optimizer", "schedule", "workers"}
_RESUME_KEYS |= {"metrics_bytes", "safeguards"}


def to_bytes(contents: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def to_json(record: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    unwritable = [key for key, x in record.items() if isinstance(x, float) and not math.isfinite(x)]
    return json.dumps(record | dict.fromkeys(unwritable))


def _read(path: Path, keys: set[str]) -> dict[str, Any]:
    with naming_failures("read", path), path.open("rb") as file:
        try:
            intact = zipfile.ZipFile(file).testzip() is None  # torch.load ignores the checksums
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True) if intact else None
        except Exception as error:  # a damaged file can raise nearly anything
            if is_out_of_memory(error):
                raise
            contents = None
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, newer than {FORMAT_VERSION}: upgrade fusedrnn")
    if contents is None or version not in range(1, FORMAT_VERSION + 1) or not keys <= contents.keys():
        raise UserError(f"{path} is damaged, or is not a fusedrnn checkpoint")
    return contents


def read_model(run: Path) -> tuple[Path, dict[str, Any]]:
    """The best model of a run's folder (its latest, before any validation), or the file `run` itself."""
    for path in (run / BEST, run / CHECKPOINT, run):
        if os.path.isfile(path):
            return path, _read(path, _MODEL_KEYS)
    raise UserError(f"{run} holds no run: it has no {BEST} or {CHECKPOINT}")


class RunFolder:
    """The folder that one trainer writes. Nothing in it changes before `start`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = filelock.FileLock(path / ".lock", blocking=False)

    def open(self, resume: bool) -> dict[str, Any] | None:
        """The checkpoint to go on from, or None for a new run."""
        if not self._holds_run():
            return None
        if not resume:
            raise UserError(f"{self.path} already holds a run: add --resume, or choose another --out")
        self._claim()
        return _read(self.path / CHECKPOINT, _RESUME_KEYS)

    def start(self, checkpoint: dict[str, Any] | None) -> None:
        """Take the folder for a new run, or drop the metrics that were written after `checkpoint`."""
        if checkpoint is None:
            self._claim()
            if self._holds_run():
                raise UserError(f"another trainer has just written a run to {self.path}")
        elif self.metrics_bytes() > checkpoint["metrics_bytes"]:
            with naming_failures("write", self.path / METRICS):
                os.truncate(self.path / METRICS, checkpoint["metrics_bytes"])

    def close(self) -> None:
        self._lock.release()

    def _holds_run(self) -> bool:
        return any(os.path.exists(self.path / name) for name in (CHECKPOINT, BEST, METRICS))

    def _claim(self) -> None:
        with naming_failures("write to the folder", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()  # the system releases it if this process is killed
            except filelock.Timeout:
                raise UserError(f"another trainer is using {self.path}") from None

    def record(self, line: dict[str, Any]) -> None:
        path = self.path / METRICS
        with naming_failures("write", path), path.open("a", encoding="utf-8") as file:
            file.write(to_json(line) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        path = self.path / METRICS
        with naming_failures("read", path):
            try:
                return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
            except ValueError:
                raise UserError(f"{path} has a line that is not JSON: mend it, or use --no-plot") from None

    def metrics_bytes(self) -> int:
        """The length of the metrics, all of which is on disk by the time this returns."""
        path = self.path / METRICS
        if not path.exists():
            return 0
        with naming_failures("write", path), path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def write(self, name: str, data: bytes) -> None:
        with naming_failures("write", self.path / name), replacing(self.path / name) as file:
            file.write(data)
