"""`nn.DataParallel` makes a shallow copy of a module for each device, at every call."""

import copy

import pytest
import torch
from torch import nn

import fusedrnn

LAYERS = {
    "LSTM": lambda: fusedrnn.LSTM(3, 4, num_layers=2, clip_threshold=0.1),
    "GRU": lambda: fusedrnn.GRU(3, 4, bidirectional=True, clip_threshold=0.1),
    "LSTMP": lambda: fusedrnn.LSTMP(3, 4, 2, clip_threshold=0.1),
    "Recurrent": lambda: fusedrnn.Recurrent(nn.GRUCell(3, 4), clip_threshold=0.1),
}


@pytest.fixture(scope="module")
def second_device():
    """PyTorch's lazy tensors are the one device besides the CPU that has values on any machine."""
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy", 0)


@pytest.mark.parametrize("name", LAYERS)
def test_the_clip_counts_cover_every_replica(name, second_device):
    """Our kernels cannot run on that device, so its replica is given the counts of a twin on the CPU."""
    module, input = LAYERS[name](), torch.randn(5, 4, 3)
    whole, twin = copy.deepcopy(module), copy.deepcopy(module)
    for _ in range(2):
        whole(input)[0].sum().backward()
        first, second = (module._replicate_for_data_parallel() for _ in range(2))
        first._parameters = module._parameters
        first(input[:, :1])[0].sum().backward()
        twin(input[:, 1:])[0].sum().backward()
        for layer, counts in enumerate(twin._clip_counts):
            second._counts_for(layer, input.to(second_device)).add_(counts.to(second_device))
        twin.clip_stats(reset=True)

    expected, moved = whole.clip_stats(), copy.copy(module)
    assert any(each.clipped for each in expected.values())
    moved._clip_counts, moved._replica_counts = copy.deepcopy(module._clip_counts), [*module._replica_counts]
    assert moved.cpu().clip_stats() == expected and not moved._replica_counts
    assert module.clip_stats(reset=True) == expected
    assert not any(any(each) for each in module.clip_stats().values())
