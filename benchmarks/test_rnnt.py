"""The transducer losses, forward and backward, against torchaudio's."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from fusedrnn.ops.rnnt import rnnt_joint_loss, rnnt_loss
from tests.helpers.compare import assert_matches

torchaudio = pytest.importorskip("torchaudio")

# B, T, U, V, H. The second is a character model, where the lattice is most of the work.
SHAPES = {"word-pieces": (8, 200, 40, 500, 256), "characters": (16, 100, 20, 29, 128)}


def plain_joiner(encoder, predictor, weight, bias, *integers):
    logits = F.linear(torch.tanh(encoder[:, :, None] + predictor[:, None]), weight, bias)
    return torchaudio.functional.rnnt_loss(logits, *integers)


def peak_megabytes(step, device):
    """The most memory that tensors made during the step hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return round((torch.cuda.max_memory_allocated() - before) / 1e6, 1)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return round(max(itertools.accumulate(event.nbytes() for event in events)) / 1e6, 1)


def compete(race, device, ours, peer, floats, shape):
    batch, frames, labels, vocabulary, _ = SHAPES[shape]
    floats = [x.to(device).requires_grad_() for x in floats]
    targets = torch.randint(vocabulary - 1, (batch, labels))
    integers = [
        x.to(device, torch.int32) for x in (targets, *(torch.full((batch,), n) for n in (frames, labels)))
    ]

    def step(function):
        loss = function(*floats, *integers)
        return dict(enumerate([loss, *torch.autograd.grad(loss, floats)]))

    # torchaudio sums its lattice in float32, which costs its gradients about three digits here.
    assert_matches(step(ours), step(peer), tolerance=5e-3)
    peaks = {
        "our_peak_mb": peak_megabytes(lambda: step(ours), device),
        "peer_peak_mb": peak_megabytes(lambda: step(peer), device),
    }
    race(lambda: step(ours), {"torchaudio": lambda: step(peer)}, rounds=7, **peaks)


@pytest.mark.parametrize("shape", SHAPES)
def test_joint_loss(race, device, shape):
    torch.manual_seed(0)
    batch, frames, labels, vocabulary, hidden = SHAPES[shape]
    floats = [torch.randn(batch, frames, hidden), torch.randn(batch, labels + 1, hidden)]
    floats += [x.detach() for x in torch.nn.Linear(hidden, vocabulary).parameters()]
    compete(race, device, rnnt_joint_loss, plain_joiner, floats, shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_loss(race, device, shape):
    torch.manual_seed(0)
    batch, frames, labels, vocabulary, _ = SHAPES[shape]
    logits = torch.randn(batch, frames, labels + 1, vocabulary)
    compete(race, device, rnnt_loss, torchaudio.functional.rnnt_loss, [logits], shape)
