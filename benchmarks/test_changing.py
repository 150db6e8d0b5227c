"""Training calls of a cell in which a Python number or the batch size is new at each call."""

import functools
import itertools

import pytest
import torch

import fusedrnn
from benchmarks.machine import ON_GPU
from benchmarks.test_cells import LOOP
from benchmarks.test_lstm import Stack, agree, training
from fusedrnn.cli.check_cases import loop_over
from fusedrnn.compiler import step as compiler
from fusedrnn.compiler.capture import recorder, signatures

pytestmark = pytest.mark.skipif(ON_GPU, reason="these are the CPU's figures")


class Damped(fusedrnn.cells.LayerNormLSTMCell):
    keep = 0.9

    def forward(self, input, hx=None):
        h, c = super().forward(input, hx)
        return h, self.keep * c


def sides(cell, T, B):
    """A training step of the layer, and one of the cell in a Python loop."""
    layer, input = Stack([fusedrnn.Recurrent(cell)]), torch.randn(T, B, cell.input_size, requires_grad=True)
    return training(layer, input), training(layer, input, functools.partial(loop_over, cell, state=None))


def test_number_that_changes(one_thread, race):
    cell = Damped(64, 64)

    def annealed(step):
        calls = itertools.count()

        def run():
            cell.keep = 0.9 + 1e-9 * next(calls)
            return step()

        return run

    ours, loop = map(annealed, sides(cell, T=50, B=8))
    work = "layer-norm LSTM, T 50, B 8, H 64, with a Python float that changes at each call"
    race(work, ours, {LOOP: loop}, agree=agree)


def test_new_batch_size(one_thread, race):
    """Small batch sizes would soon run out. So each call first forgets all that was learnt at its own."""
    from fusedrnn.cpu.scan import launch

    cell = fusedrnn.cells.LayerNormLSTMCell(64, 64)
    compiler._outcomes.clear()
    compiler._lowered.clear()
    sides(cell, T=30, B=5)[0]()
    step, loop = sides(cell, T=30, B=8)

    def ours():
        for cache in (signatures._signatures, compiler._outcomes, recorder._spares):
            cache.clear()
        launch._launch.cache_clear()
        return step()

    race("layer-norm LSTM, T 30, H 64, with a B of 8 that it has not seen", ours, {LOOP: loop}, agree=agree)
