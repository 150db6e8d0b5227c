"""Steps with little work in them: a complex diagonal recurrence, and rows of a single number."""

import pytest
import torch

from benchmarks.machine import ON_GPU
from benchmarks.test_lstm import agree
from fusedrnn.functional import scan
from tests.scan.oracle import plain_loop

on_cpu = pytest.mark.skipif(ON_GPU, reason="these are the CPU's figures")


@pytest.mark.parametrize("T", [100, 1000])
@pytest.mark.parametrize("ends", ["real", "complex"])
def test_complex_diagonal(race, device, ends, T):
    """The layers of S4D and the LRU have real ends. With complex ones the step is only two ops."""
    B, H = 16, 64
    pole = torch.polar(0.9 * torch.rand(H), torch.randn(H)).to(device).requires_grad_()
    gain, readout = (torch.randn_like(pole, requires_grad=True) for _ in range(2))
    dtype = torch.float32 if ends == "real" else torch.complex64
    input = torch.randn(T, B, H, dtype=dtype, device=device, requires_grad=True)
    state, upstream = pole.new_zeros(B, H), torch.randn_like(input)

    def with_real_ends(z, x):
        z = pole * z + gain * x
        return z, (readout * z).real

    def with_complex_ends(z, x):
        z = pole * z + x
        return z, z

    step = with_real_ends if ends == "real" else with_complex_ends
    leaves = (input, pole, gain, readout) if ends == "real" else (input, pole)

    def training(run):
        def side():
            _, output = run(step, state, input)
            found = output.detach(), *torch.autograd.grad(output, leaves, upstream)
            return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in found]

        return side

    work = f"A complex diagonal recurrence with a {ends} input and output, T {T}, B {B}, H {H}"
    race(work, training(scan), {"a PyTorch loop": training(plain_loop)}, agree=agree)


@on_cpu
def test_discounted_returns(one_thread, race):
    rewards = torch.randn(2048, 512)

    def step(following, reward):
        total = reward + 0.99 * following
        return total, total

    def side(rewards):
        state = torch.zeros_like(rewards[0])
        return lambda: [scan(step, state, rewards, reverse=True)[1].view(2048, 512)]

    work = "Discounted returns, T 2048, a state of [512], on one thread"
    race(work, side(rewards), {"the same as [1, 512]": side(rewards.unsqueeze(1))}, agree=agree)


@on_cpu
def test_biquad(one_thread, race):
    signal = pytest.importorskip("scipy.signal")
    b, a = (each.astype("float32") for each in signal.butter(2, 0.2))
    (b0, b1, b2), (_, a1, a2) = b.tolist(), a.tolist()
    audio, state = torch.randn(48_000, 2), (torch.zeros(2), torch.zeros(2))
    by_row = audio.T.contiguous().numpy()  # SciPy gets each row's samples side by side

    def step(state, x):
        y = b0 * x + state[0]
        return (b1 * x - a1 * y + state[1], b2 * x - a2 * y), y

    peers = {"scipy.signal.lfilter": lambda: [torch.from_numpy(signal.lfilter(b, a, by_row)).T]}
    work = "A biquad, T 48,000, 2 rows, inference on one thread"
    race(work, lambda: [scan(step, state, audio)[1]], peers, agree=agree)
