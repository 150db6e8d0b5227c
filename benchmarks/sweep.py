"""Seeded random calls of small and medium layers, through `auto`, beside the stock modules.

python -m benchmarks.sweep --seed 7              # each case's ratio, and the worst and the median
python -m benchmarks.sweep --seed 7 --each-side  # also with `native` and `cpu` named, to refit the rule

The rule in `ops/stack_rule.py` was fitted on seeds below `FIRST_UNSEEN_SEED`.
"""

import argparse
import copy
import math
import random
import statistics
import time
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fusedrnn
from tests.helpers.compare import assert_matches

FIRST_UNSEEN_SEED = 100
MOST_MULTIPLY_ADDS = 1e9  # in a forward pass
CASE_SECONDS, LEAST_ROUNDS = 0.8, 7


class Case(NamedTuple):
    kind: str
    T: int
    B: int
    inputs: int
    H: int
    layers: int
    bidirectional: bool
    projection: int
    packed: bool
    training: bool

    def __str__(self):
        switches = [name for name in ("bidirectional", "packed") if getattr(self, name)]
        cells = f"{self.layers} × " * (self.layers > 1) + str(self.H)
        cells += f" projected to {self.projection}" * bool(self.projection)
        sizes = f"{self.kind}, T {self.T}, B {self.B}, input {self.inputs}, H {cells}"
        return ", ".join([sizes, *switches, "training" if self.training else "inference"])


def cases(seed, count):
    draw, found = random.Random(seed), []

    def size(low, high):
        """Log-uniform, and a power of two half the time, as people choose."""
        power = draw.uniform(math.log2(low), math.log2(high))
        return round(2 ** (round(power) if draw.random() < 0.5 else power))

    while len(found) < count:
        kind, T, B, H = draw.choice(["LSTM"] * 4 + ["GRU", "RNN"]), size(1, 300), size(1, 128), size(16, 1024)
        projection = H // 2 if kind == "LSTM" and draw.random() < 0.15 else 0
        stack = draw.choice([1, 1, 2, 3]), draw.random() < 0.25, projection
        case = Case(kind, T, B, size(8, 512), H, *stack, draw.random() < 0.3, draw.random() < 0.5)
        if T * B * 4 * H * (case.inputs + H) * case.layers * (1 + case.bidirectional) < MOST_MULTIPLY_ADDS:
            found.append(case)
    return found


def step_of(module, input, training):
    leaves = list(module.train(training).parameters())

    def step():
        with torch.set_grad_enabled(training):
            output = module(input)[0]
        output = output if isinstance(output, torch.Tensor) else output.data
        return torch.autograd.grad(output.sum(), leaves)[0] if training else output

    return step


def measure(case, backends=("auto",)):
    """The back end that `auto` takes, and the median seconds of "stock" and of each of `backends`."""
    torch.manual_seed(0)
    arguments = {"bidirectional": case.bidirectional} | (
        {"proj_size": case.projection} if case.projection else {}
    )
    stock = getattr(nn, case.kind)(case.inputs, case.H, case.layers, **arguments)
    input = torch.randn(case.T, case.B, case.inputs)
    if case.packed:
        lengths = torch.cat([torch.tensor([case.T]), torch.randint(1, case.T + 1, (case.B - 1,))])
        input = pack_padded_sequence(input, lengths, enforce_sorted=False)
    # Both sides share the parameters, since their place in memory can move a time by a tenth.
    ours = fusedrnn.convert(copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}))
    steps = {name: step_of(ours, input, case.training) for name in backends}
    steps["stock"] = step_of(stock, input, case.training)

    assert_matches(steps["auto"](), steps["stock"](), tolerance=1e-3)

    def seconds(name):
        with fusedrnn.use_backend(name.replace("stock", "auto")):
            start = time.perf_counter()
            steps[name]()
            return time.perf_counter() - start

    times, order = {name: [] for name in steps}, list(steps)
    for name in order * 2:
        seconds(name)
    deadline = time.perf_counter() + CASE_SECONDS
    while time.perf_counter() < deadline or len(times["stock"]) < LEAST_ROUNDS:
        order.reverse()
        for name in order:
            times[name].append(seconds(name))
    with torch.set_grad_enabled(case.training):
        backend = fusedrnn.explain(ours, input).choices[0].name
    return backend, {name: statistics.median(each) for name, each in times.items()}


def summary(seed, count=40, backends=("auto",)):
    ratios = {}
    for case in cases(seed, count):
        backend, times = measure(case, backends)
        ratios[str(case)] = times["stock"] / times["auto"]
        others = "".join(f", {name} {times['stock'] / times[name]:.2f}×" for name in backends[1:])
        print(f"{case}: {ratios[str(case)]:.2f}× on {backend}{others}", flush=True)
    worst, median = min(ratios, key=ratios.get), statistics.median(ratios.values())
    return {"seed": seed, "cases": count, "worst_case": worst, "worst": ratios[worst], "median": median}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=FIRST_UNSEEN_SEED)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--each-side", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "LSTM with projections")
    sides = ("auto", "native", "cpu") if arguments.each_side else ("auto",)
    print(summary(arguments.seed, arguments.count, sides))
