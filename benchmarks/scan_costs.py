"""What a compiled cell costs apart from its kernels, and how it scales.

python -m benchmarks.scan_costs
"""

import functools
import statistics
import time
from unittest import mock

import torch
from torch import nn

import fusedrnn
from benchmarks import machine
from fusedrnn import cells
from fusedrnn.cpu.runtime.kernel import Kernel

CPU = torch.device("cpu")
CELLS = {
    "nn.LSTMCell": nn.LSTMCell,
    "layer-norm LSTM": cells.LayerNormLSTMCell,
    "sLSTM with 4 heads": lambda inputs, hidden: cells.SLSTMCell(inputs, hidden, 4),
}


def training(layer, T, B):
    input = torch.randn(T, B, 80, requires_grad=True)
    return lambda: torch.autograd.grad(layer(input)[0].sum(), [input, *layer.parameters()])


def median_ms(step, rounds):
    return 1e3 * statistics.median(machine.seconds(step, CPU) for _ in range(rounds))


def host_ms(*layers):
    """Each layer's forward call, in turn, with kernels that return at once."""
    input = torch.randn(4, 8, 80)
    calls = [functools.partial(layer, input) for layer in layers]
    with mock.patch.object(Kernel, "start", lambda *_: None):
        rounds = [[machine.seconds(call, CPU) for call in calls] for _ in range(1000)]
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def main():
    training(fusedrnn.Recurrent(nn.RNNCell(80, 16)), 4, 8)()  # this loads the engine
    for name, make in CELLS.items():
        layer, start = fusedrnn.Recurrent(make(80, 256)), time.perf_counter()
        training(layer, 4, 8)()
        print(f"{name}: ready in {time.perf_counter() - start:.2f} s")
        ours, built_in = host_ms(layer, fusedrnn.LSTM(80, 256))
        print(f"  {ours:.2f} ms of Python a call, {ours - built_in:.2f} more than fusedrnn.LSTM's")
        for T, B in ((200, 8), (2000, 8), (200, 80)):
            step = training(layer, T, B)
            print(f"  T {T}, B {B}: {median_ms(step, 7):.0f} ms, {machine.peak_megabytes(step, CPU):.0f} MB")


if __name__ == "__main__":
    with fusedrnn.use_backend("cpu"):
        main()
