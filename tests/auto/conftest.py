import pytest
import torch

from fusedrnn.kernels import lstm
from fusedrnn.ops import backend, first_use, lstm_contest


@pytest.fixture(autouse=True)
def _a_new_card(monkeypatch, tmp_path):
    """`auto` knows nothing yet. With no GPU it takes the CPU for one, and kernels are interpreted."""
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path))
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(lstm_contest, "_winners", {})
    monkeypatch.setattr(lstm, "_refused", set())
    if torch.cuda.is_available():
        with torch.device("cuda"):
            yield
        return
    monkeypatch.setattr(first_use, "DEVICE_TYPE", "cpu")
    choice = backend.Choice
    monkeypatch.setattr(backend, "Choice", lambda name, why: choice("triton" if name == "cpu" else name, why))
    yield


@pytest.fixture
def trials(monkeypatch):
    """A list that gains an item for each check or contest."""
    found, aside = [], first_use.aside
    monkeypatch.setattr(first_use, "aside", lambda work, device: found.append(work) or aside(work, device))
    return found
