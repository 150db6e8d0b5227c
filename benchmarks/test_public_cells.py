"""Cells of other packages, untouched, beside their loops."""

import functools

import pytest
import torch

from benchmarks.machine import ON_GPU
from benchmarks.test_cells import LOOP
from benchmarks.test_lstm import agree, training
from fusedrnn.functional import scan
from tests.scan.oracle import plain_loop
from tests.scan.public_cells import CELLS

T, B, H = 100, 16, 64


@pytest.mark.parametrize("name", CELLS)
def test_public_cell(race, device, name):
    torch.manual_seed(0)
    module, step, state = CELLS[name](H, functools.partial(torch.zeros, B, H, device=device))
    input = torch.randn(T, B, H, device=device, requires_grad=True)
    trained = torch.nn.ParameterList(x for x in module.to(device).parameters() if x.requires_grad)
    race(
        f"{name}, T {T}, B {B}, H {H}",
        training(trained, input, lambda input: scan(step, state, input)[1]),
        {LOOP: training(trained, input, lambda input: plain_loop(step, state, input)[1])},
        agree=agree,
        graphed=LOOP if ON_GPU else None,
    )
