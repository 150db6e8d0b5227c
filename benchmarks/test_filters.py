"""Steps with little work in them: a complex diagonal recurrence, and rows of a single number."""

import torch

from benchmarks.test_lstm import agree
from fusedrnn.functional import scan
from tests.scan.oracle import plain_loop


def test_complex_diagonal(race, device):
    T, B, H = 100, 16, 64
    pole = torch.polar(0.9 * torch.rand(H), torch.randn(H)).to(device).requires_grad_()
    input = torch.randn(T, B, H, dtype=torch.complex64, device=device, requires_grad=True)
    state, upstream = torch.zeros_like(input[0]), torch.randn_like(input)

    def step(z, x):
        z = pole * z + x
        return z, z

    def training(run):
        def side():
            _, output = run(step, state, input)
            found = output.detach(), *torch.autograd.grad(output, (input, pole), upstream)
            return [*map(torch.view_as_real, found)]

        return side

    work = f"A complex diagonal recurrence, T {T}, B {B}, H {H}"
    race(work, training(scan), {"a PyTorch loop": training(plain_loop)}, agree=agree)
