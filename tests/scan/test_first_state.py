"""A cell gets None at the first step of each sequence, and may start from a state of its own."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fusedrnn
from tests.call_sizes.test_ragged import small_buckets
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import falling_back

T, B, H = 5, 3, 4
LENGTHS = [5, 1, 3]
RESET = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 1], [0, 0, 0], [1, 1, 1]]).bool()


class Starts(nn.Module):
    """Its slope at a state of zeros is infinite, unless it starts from zeros."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.cell, self.from_input = kind, nn.GRUCell(2, H), nn.Linear(2, H)
        self.start = nn.Parameter(torch.randn(H))

    def forward(self, x, h=None):
        if h is None and self.kind == "another step":
            return self.from_input(x).tanh()
        rate = 0.9 if h is None and self.kind == "another number" else 0.5
        if h is None and self.kind == "zeros":
            h = torch.zeros(len(x), H).to(x)
        elif h is None and self.kind == "from the input":
            h = self.from_input(x)
        elif h is None and self.kind == "filled":
            h = x.new_zeros(len(x), H).add_(self.start)
        elif h is None:
            h = self.start.tanh().expand(len(x), H)
        return rate * self.cell(x, h if self.kind == "zeros" else h / h.square().sum(1, True).sqrt())


KINDS = ["zeros", "learned", "filled", "from the input", "another step", "another number"]


def row_by_row(cell, x, hx, reverse, lengths=(T,) * B, reset=None):
    outputs, last = torch.zeros(T, B, H), []
    for row, length in enumerate(lengths):
        h = None if hx is None else hx[row, None]
        for t in reversed(range(length)) if reverse else range(length):
            edge = t + reverse
            h = cell(x[t, row, None], None if reset is not None and edge < length and reset[edge, row] else h)
            outputs[t, row] = h[0]
        last.append(h)
    return outputs, torch.cat(last)


def results(output, state, cell, x):
    return oracle.with_gradients({"output": output, "state": state}, {"x": x} | dict(cell.named_parameters()))


CALLS = {
    "plain": (False, False, {}),
    "reverse with lengths": (True, False, {"lengths": LENGTHS}),
    "reset": (False, False, {"reset": RESET}),
    "all, after hx": (True, True, {"lengths": LENGTHS, "reset": RESET}),
}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_sequence_starts_as_the_cell_does(kind, call, hooked):
    cell, x, (reverse, has_hx, options) = Starts(kind), torch.randn(T, B, 2, requires_grad=True), CALLS[call]
    hx, seen = torch.randn(B, H) if has_hx else None, []
    expected = results(*row_by_row(cell, x, hx, reverse, **options), cell, x)
    if hooked:
        cell.register_forward_hook(lambda *_: seen.append(0))
    with falling_back() if hooked else running_on("cpu"):
        got = fusedrnn.Recurrent(cell, reverse=reverse)(x, hx, **options)
    assert_matches(results(*got, cell, x), expected)
    if hooked and not has_hx and (kind == "zeros" or call == "plain"):
        assert len(seen) == T


@pytest.mark.parametrize("kind", ["learned", "from the input"])
@pytest.mark.parametrize("divided", [False, True])
def test_packed_input(divided, kind):
    cell, x = Starts(kind), torch.randn(T, B, 2, requires_grad=True)
    with running_on("cpu"), small_buckets() if divided else contextlib.nullcontext():
        output, state = fusedrnn.Recurrent(cell, reverse=True)(pack_padded_sequence(x, [5, 1, 1]))
    got = results(pad_packed_sequence(output)[0], state, cell, x)
    assert_matches(got, results(*row_by_row(cell, x, None, True, [5, 1, 1]), cell, x))


@pytest.mark.parametrize("kind", ["learned", "another step"])
def test_row_with_no_steps_has_a_state_of_zeros(kind):
    cell, x = Starts(kind), torch.randn(T, B, 2, requires_grad=True)
    with running_on("cpu"):
        got = results(*fusedrnn.Recurrent(cell)(x, lengths=[5, 0, 2]), cell, x)
    assert not got["state"][1].any() and all(each.isfinite().all() for each in got.values())


def test_zeros_that_two_tensors_of_the_state_share():
    class Shares(nn.Module):
        def forward(self, x, state=None):
            h, c = (x.new_zeros(x.shape),) * 2 if state is None else state
            h += x
            return h.tanh(), c.sin()

    cell, x = Shares(), torch.randn(T, B, H)
    with running_on("cpu"):
        _, got = fusedrnn.Recurrent(cell)(x)
    assert_matches(got[1], oracle.plain_loop(lambda state, x: (cell(x, state), x), None, x)[0][1])


class Wraps(nn.LSTMCell):
    def forward(self, x, state=None):
        x = x.sin()
        return super().forward(x, self.start(self, x) if state is None else state)


STARTS = {
    "left to PyTorch": lambda cell, x: None,
    "unbound": lambda cell, x: tuple(x.new_zeros(2, len(x), H)),
    "like a parameter": lambda cell, x: (next(cell.parameters()).new_zeros(len(x), H),) * 2,
    "as of old": lambda cell, x: (torch.autograd.Variable(x.data.new(len(x), H).zero_()),) * 2,
    "repeated": lambda cell, x: (
        cell.bias_hh[:H].repeat(len(x), 1),
        torch.full_like(x[:, :1], -1).expand(-1, H),
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_state_that_none_stands_for_spares_the_second_branch(start):
    cell, x = fusedrnn.cells.Zoneout(Wraps(2, H), 0.0).eval(), torch.randn(T, B, 2)
    cell.cell.start = STARTS[start]
    cell = cell if start == "left to PyTorch" else cell.cell
    with running_on("cpu"), mock.patch("fusedrnn.nn.first_state._either", side_effect=AssertionError):
        _, got = fusedrnn.Recurrent(cell)(x)
    assert_matches(got[1], oracle.plain_loop(lambda state, x: (cell(x, state), x), None, x)[0][1])


def test_short_call():
    cell, x = Starts("learned"), torch.randn(2, B, 2)
    assert_matches(fusedrnn.Recurrent(cell)(x)[1], cell(x[1], cell(x[0])))


def test_change_to_the_start_acts_at_the_next_call():
    layer, x = fusedrnn.Recurrent(Starts("zeros")), torch.randn(T, B, 2)
    for layer.cell.kind in KINDS:
        with running_on("cpu"):
            assert_matches(layer(x)[0], row_by_row(layer.cell, x, None, False)[0])


def test_hook_that_gives_a_stock_cell_its_start():
    def fill_in(_, arguments):
        x, h = arguments
        return x, start.expand(len(x), H) if h is None else h

    cell, x, start = nn.GRUCell(2, H), torch.randn(T, B, 2), torch.randn(1, H)
    cell.register_forward_pre_hook(fill_in)
    with running_on("cpu"):
        got = fusedrnn.Recurrent(cell)(x, reset=RESET)[0]
    assert_matches(got, row_by_row(cell, x, None, False, reset=RESET)[0])


@pytest.mark.parametrize("hooked", [False, True])
def test_cell_that_cannot_take_none_restarts_from_zeros(hooked):
    class Adds(nn.Module):
        def forward(self, x, h):
            return (h + x).tanh()

    cell, x, hx, seen = Adds(), torch.randn(T, B, H), torch.randn(B, H), []
    _, expected = oracle.loop(lambda h, x: (cell(x, h),) * 2, hx, x, reset=RESET)
    if hooked:
        cell.register_forward_pre_hook(lambda *_: seen.append(0))
    with falling_back() if hooked else running_on("cpu"):
        assert_matches(fusedrnn.Recurrent(cell)(x, hx, reset=RESET)[0], expected)
    assert len(seen) == T * hooked


@pytest.mark.parametrize("kind", ["learned", "another step"])
def test_exported_program(kind):
    layer, x = fusedrnn.Recurrent(Starts(kind)), torch.randn(7, B, 2)
    with fusedrnn.use_backend("cpu"):
        program = torch.export.export(
            layer, (x,), dynamic_shapes=({0: torch.export.Dim("T", min=2)},)
        ).module()
    x = torch.randn(T, B, 2, requires_grad=True)
    expected = results(*row_by_row(layer.cell, x, None, False), layer.cell, x)
    assert_matches(results(*program(x), program.cell, x), expected)
