"""Problems for each kind of state and input that `scan` takes. T is 5, and B is 3 where there is a batch."""

import functools
from typing import NamedTuple

import torch

from tests.scan import oracle
from tests.scan.cells import Problem

H = 4


class Membrane(NamedTuple):
    v: torch.Tensor
    rest: list


def nests(new, w, T, B):
    def step(state, x):
        cell = state["cell"]
        v = torch.tanh(cell.v @ w + x["drive"][0] * cell.rest[0])
        trace = 0.5 * state["trace"] + v * x["gate"]
        new = {"trace": trace, "cell": Membrane(v, [cell.rest[0] * 0.9, None])}  # in another order
        return new, {"v": [v, None], "pair": Membrane(trace.sum(-1), ())}

    state = {"cell": Membrane(new(B, H), [new(B, 1), None]), "trace": new(B, H)}
    return step, state, {"none": None, "drive": (new(T, B, H),), "gate": new(T, B, 1)}


def refractory_count(new, w, T, B):
    def step(state, x):
        v, count = state
        v = torch.where(count > 0, 0, torch.tanh(v @ w) + x)
        spike = v > 0.3
        count = (count - 1).clamp(min=0).masked_fill(spike, 2)
        return (v * ~spike, count), (v, count, spike)

    return step, (new(B, H), (new(B, H) > 0).int()), new(T, B, H)


def running_mean(new, w, T, B):
    def step(state, x):
        count, mean = state
        count = count + 1
        mean = mean + (x @ w - mean) / count.unsqueeze(-1)
        return (count, mean), mean

    return step, (new(B).gt(0).long(), new(B, H)), new(T, B, H)


def latch(new, w, T, B):
    def step(state, x):
        done, h = state
        h = torch.where(done, h, torch.tanh(h @ w + x))
        return (done | (h.sum(-1, keepdim=True) > 0.5), h), h

    return step, (new(B, 1) > 1, new(B, H)), new(T, B, H)


def only_integers(new, w, T, B):
    def step(count, x):
        count = count * (1 - x.long()) + 7 * x.long() - 1
        return count, count

    return step, (3 * new(B, H)).long(), new(T, B, H) > 0


def shared_numbers(new, w, T, B):
    def step(h, inputs):
        dt, x, index = inputs
        h = h + dt * torch.tanh(h @ w + x * torch.sin(dt) + w[index] + index)
        return h, h

    return step, new(B, H), (new(T), new(T, B, H), new(T).gt(0).long())


def only_shared_numbers(new, w, T, B):
    return lambda h, t: (h + 0.3 * torch.tanh(h @ w) * t, h * t), new(B, H), new(T)


def no_input(new, w, T, B):
    return lambda h, x: (torch.tanh(h @ w), h), new(B, H), None


def no_state(new, w, T, B):
    return lambda _, x: (None, torch.tanh(x @ w) * x), None, new(T, B, H)


def one_number_a_row(new, w, T, B):
    def step(total, x):
        total = x[0] + w[0, 0] * x[1] * total
        return total, total

    return step, new(B), (new(T, B), new(T, B))


def scalar(new, w, T, B):
    def step(y, x):
        y = torch.tanh(w[0, 0] * y + x)
        return y, y

    return step, new(), new(T)


def scalar_and_vector(new, w, T, B):
    def step(state, dt):
        y, t = state
        return (y + dt * torch.tanh(y @ w + t), t + dt), y

    return step, (new(H), new()), new(T)


def scalar_of_vectors(new, w, T, B):
    return lambda total, x: (0.5 * total + (x @ w).sum(), total * x), new(), new(T, H)


BATCHED = [nests, refractory_count, running_mean, latch, only_integers]
BATCHED += [shared_numbers, only_shared_numbers, no_input, no_state, one_number_a_row]
UNBATCHED = [scalar, scalar_and_vector, scalar_of_vectors]


def build(kind, dtype=torch.float32, device="cpu", T=5, B=3):
    generator = torch.Generator().manual_seed(0)

    def new(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    w = new(H, H)
    return Problem(*kind(new, w, T, B), {"w": w})


def unbatched_loop(step, state, inputs, reset=None, **options):
    """The oracle's loop, on a batch of one row that the step does not see."""

    def along(method, axis, tree):
        return oracle.tree_map(functools.partial(method, dim=axis), tree)

    def on_one_row(state, x):
        return along(torch.unsqueeze, 0, step(*along(torch.squeeze, 0, (state, x))))

    state, (inputs, reset) = along(torch.unsqueeze, 0, state), along(torch.unsqueeze, 1, (inputs, reset))
    state, outputs = oracle.loop(on_one_row, state, inputs, reset=reset, **options)
    return along(torch.squeeze, 0, state), along(torch.squeeze, 1, outputs)
