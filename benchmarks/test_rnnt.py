"""The transducer losses, forward and backward, against torchaudio's."""

import pytest
import torch
from torch.nn import functional as F

from benchmarks.machine import ON_GPU
from fusedrnn.functional import rnnt_joint_loss, rnnt_loss

# B, T, U, V, H. The second is a character model, where the lattice is most of the work.
SHAPES = {"word-pieces": (8, 200, 40, 500, 256), "characters": (16, 100, 20, 29, 128)}
PRECISIONS = ["float32"]
if ON_GPU:
    SHAPES["word-pieces"] = (32, 500, 100, 500, 512)
    PRECISIONS.append("float16")


def plain_loss(*arguments):
    import torchaudio  # without it, the row has our time alone

    return torchaudio.functional.rnnt_loss(*arguments)


def agree(ours, theirs):
    # torchaudio sums its lattice in float32, which costs its gradients about three digits here.
    for got, expected in zip(ours, theirs, strict=True):
        assert (got - expected).abs().max() <= (3e-2 if ON_GPU else 5e-3) * expected.abs().max()


def plain_joiner(encoder, predictor, weight, bias, *integers):
    logits = F.linear(torch.tanh(encoder[:, :, None] + predictor[:, None]), weight, bias)
    return plain_loss(logits, *integers)


def compete(race, device, name, ours, peer, floats, shape, precision="float32"):
    batch, frames, labels, vocabulary, _ = SHAPES[shape]
    floats = [x.to(device, getattr(torch, precision)).requires_grad_() for x in floats]
    targets = torch.randint(vocabulary - 1, (batch, labels))
    integers = [
        x.to(device, torch.int32) for x in (targets, *(torch.full((batch,), n) for n in (frames, labels)))
    ]

    def step(function):
        loss = function(*floats, *integers)
        return loss.detach(), *torch.autograd.grad(loss, floats)

    work = f"{name}, B {batch}, T {frames}, U {labels}, V {vocabulary}"
    headline = ours is rnnt_joint_loss and shape == "word-pieces"
    sides = (lambda: step(ours)), {"torchaudio": lambda: step(peer)}
    race(work, *sides, agree=agree, precision=precision, headline=headline)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype_name", PRECISIONS)
def test_joint_loss(race, device, shape, dtype_name):
    batch, frames, labels, vocabulary, hidden = SHAPES[shape]
    floats = [torch.randn(batch, frames, hidden), torch.randn(batch, labels + 1, hidden)]
    floats += [x.detach() for x in torch.nn.Linear(hidden, vocabulary).parameters()]
    compete(
        race, device, "joiner and transducer loss", rnnt_joint_loss, plain_joiner, floats, shape, dtype_name
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_loss(race, device, shape):
    batch, frames, labels, vocabulary, _ = SHAPES[shape]
    logits = torch.randn(batch, frames, labels + 1, vocabulary, device=device)
    compete(race, device, "transducer loss", rnnt_loss, plain_loss, [logits], shape)
