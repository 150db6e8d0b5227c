"""The package without its compilers. This file imports neither, since a child process imports it."""

import sys
import warnings

import pytest
import torch

import fusedrnn
from tests.helpers.child import in_child


def train_a_step():
    torch.manual_seed(0)
    table, lstm = (
        fusedrnn.Embedding(9, 3, sparse=True),
        fusedrnn.LSTM(3, 5, peephole=True, clip_threshold=0.1),
    )
    parameters = [*table.parameters(), *lstm.parameters()]
    optimizer = fusedrnn.optim.Adam(parameters, lr=0.1, max_change=0.1)
    for _ in range(2):
        logits = lstm(table(torch.arange(6).view(3, 2)))[0].view(1, 3, 2, 5)
        fusedrnn.functional.rnnt_loss(
            logits, torch.tensor([[1]]), torch.tensor([3]), torch.tensor([1])
        ).backward()
        optimizer.step()
    return torch.cat([p.flatten() for p in parameters]).tolist()


def without_compilers():
    loaded = [name for name in ("triton", "numba", "torch._dynamo") if name in sys.modules]
    sys.modules["numba"] = sys.modules["triton"] = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = train_a_step()
    with fusedrnn.use_backend("cpu"), pytest.raises(RuntimeError, match="Numba failed to import"):
        train_a_step()
    return loaded, weights, [str(warning.message) for warning in caught if "fusedrnn" in str(warning.message)]


def test_auto_is_right_and_warns_once():
    loaded, weights, messages = in_child(without_compilers)
    assert loaded == []
    assert weights == pytest.approx(train_a_step(), abs=1e-4)
    assert len(messages) == 1 and "Numba failed to import" in messages[0]
