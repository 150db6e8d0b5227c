"""`Recurrent` and its stack with nests as state, input and output, and cells that return an output."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map, tree_map_only, tree_structure

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_all_match, assert_matches
from tests.scan import oracle
from tests.scan.checks import falling_back

T, B, H = 6, 3, 5
LENGTHS = [4, 6, 2]


class Neuron(NamedTuple):
    current: torch.Tensor
    extra: dict


class Cell(nn.Module):
    """Its input and its output are dicts. With `own_start`, its first step has another formula."""

    def __init__(self, input_size=H, hidden_size=H, own_start=False):
        super().__init__()
        self.linear, self.own_start = nn.Linear(input_size, hidden_size), own_start

    def forward(self, input, state=None):
        drive = self.linear(input["x"]) * input["gain"].unsqueeze(-1)
        if state is None and self.own_start:
            return {"x": drive.sin(), "gain": input["gain"]}, Neuron(drive, {"v": drive.cos(), "no": None})
        if state is None:
            state = Neuron(torch.zeros_like(drive), {"v": torch.zeros_like(drive), "no": None})
        current = 0.5 * state.current + drive
        v = torch.tanh(state.extra["v"] + current)
        return {"gain": input["gain"], "x": v * current}, Neuron(current, {"no": None, "v": v})


def inputs_of(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = {"gain": (T, B), "x": (T, B, H)}
    return {k: torch.randn(s, generator=generator).to(dtype).requires_grad_() for k, s in shapes.items()}


def in_order(output, state):
    return [output["x"], output["gain"], state.current, state.extra["v"]]


def row_by_row(cell, input, lengths=(T,) * B, reset=None):
    rows = []
    for b, length in enumerate(lengths):
        state, outputs = None, []
        for t in range(length):
            starts = reset is not None and reset[t, b]
            output, state = cell({k: x[t, b : b + 1] for k, x in input.items()}, None if starts else state)
            outputs.append(output)
        outputs += [tree_map(torch.zeros_like, output)] * (T - length)
        rows.append(in_order({k: torch.stack([y[k] for y in outputs]) for k in output}, state))
    return [torch.cat(each, axis) for axis, each in zip((1, 1, 0, 0), zip(*rows, strict=True), strict=True)]


def with_gradients(results, module, input):
    return oracle.with_gradients(dict(enumerate(results)), dict(module.named_parameters()) | input)


RESET = torch.arange(T * B).view(T, B) % 4 == 1


@pytest.mark.parametrize("own_start", [False, True])
@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS, "reset": RESET}], ids=["plain", "masks"])
@pytest.mark.parametrize("backend", ["cpu", "loop"])
def test_cell_with_nests(backend, options, own_start):
    cell, input = Cell(own_start=own_start), inputs_of()
    twin, exact = copy.deepcopy(cell).double(), inputs_of(torch.float64)
    if backend == "loop":
        calls = []
        cell.register_forward_hook(lambda *_: calls.append(1))
    with falling_back() if backend == "loop" else running_on(backend):
        output, state = fusedrnn.Recurrent(cell, returns_output=True)(input, **options)
        got = with_gradients(in_order(output, state), cell, input)
    assert type(state) is Neuron and state.extra["no"] is None
    assert_matches(got, with_gradients(row_by_row(twin, exact, **options), twin, exact))


def test_nested_input_in_each_layout():
    cell, input = Cell(), inputs_of()
    layer = fusedrnn.Recurrent(cell, returns_output=True)
    transposed = fusedrnn.Recurrent(cell, returns_output=True, batch_first=True)
    with running_on("cpu"):
        x, gain, *state = row_by_row(cell, input)
        got = transposed(tree_map(lambda x: x.transpose(0, 1), input))
        assert_all_match(in_order(*got), [x.transpose(0, 1), gain.T, *state])

        packed = tree_map(lambda x: pack_padded_sequence(x, LENGTHS, enforce_sorted=False), input)
        output, state = layer(packed)
        padded = {key: pad_packed_sequence(each)[0] for key, each in output.items()}
        assert_all_match(in_order(padded, state), row_by_row(cell, input, LENGTHS))

        output, state = layer(input, all_states=True)
        assert tree_structure(output) == tree_structure(state)
        assert_matches(output.current[-1], state.current)

    with pytest.raises(ValueError, match="same lengths"):
        layer(packed | {"gain": pack_padded_sequence(input["gain"], [6, 3, 3])})


def test_stack_with_nests():
    class OneGain(Cell):
        def forward(self, input, state=None):
            gain = input["gain"] if input["gain"].dim() == 1 else input["gain"].mean(-1)
            return super().forward(input | {"gain": gain}, state)

    stack = fusedrnn.Recurrent.stack(OneGain, H, H, 2, bidirectional=True, returns_output=True)
    input = expected = inputs_of()
    hx = Neuron(torch.randn(4, B, H), {"v": torch.randn(4, B, H), "no": None})
    with running_on("cpu"):
        output, state = stack(input, hx)
        finals = []
        for layers in ((stack.l0, stack.l0_reverse), (stack.l1, stack.l1_reverse)):
            outputs = []
            for layer in layers:
                y, final = layer(expected, tree_map_only(torch.Tensor, lambda x: x[len(finals)], hx))
                outputs.append(y)
                finals.append(final)
            expected = {
                "x": torch.cat([y["x"] for y in outputs], -1),
                "gain": torch.stack([y["gain"] for y in outputs], -1),
            }
    assert tree_structure(state) == tree_structure(hx)
    last = torch.stack([x.current for x in finals]), torch.stack([x.extra["v"] for x in finals])
    assert_all_match(in_order(output, state), [expected["x"], expected["gain"], *last])


def test_returns_output_needs_a_pair():
    layer = fusedrnn.Recurrent(nn.GRUCell(H, H), returns_output=True)
    with pytest.raises(ValueError, match=r"must return \(output, state\), got Tensor"):
        layer(torch.zeros(T, B, H))


@pytest.mark.parametrize("own_start", [False, True])
def test_input_that_all_rows_share(own_start):
    cell, input = Cell(own_start=own_start), inputs_of()
    times, options = torch.randn(T), {"lengths": LENGTHS, "reset": RESET}
    layer = fusedrnn.Recurrent(cell, returns_output=True)
    cell.register_forward_pre_hook(
        lambda _, given: (given[0] | {"x": given[0]["x"] * given[0]["t"]}, given[1])
    )
    with running_on("cpu"):
        got = in_order(*layer({"t": times} | input, **options))
    expected = row_by_row(cell, input | {"t": times.view(T, 1, 1).expand(T, B, 1)}, **options)
    assert_matches(with_gradients(got, cell, input), with_gradients(expected, cell, input))


class Counting(nn.Module):
    """Its count and its second output have no rows."""

    def forward(self, input, state=None):
        total, count = (0, torch.tensor(0)) if state is None else state
        return (total + input, input.sum(0)), (total + input, count + 1)


def test_a_cell_whose_own_state_has_no_rows():
    layer, x = fusedrnn.Recurrent(Counting(), returns_output=True), torch.randn(T, B, B)
    with falling_back():
        (totals, sums), (_, count) = layer(x)
    assert count.tolist() == T
    assert_all_match([totals, sums], [x.cumsum(0), x.sum(1)])
    with pytest.raises(ValueError, match=r"need a state of \[3, ...\], but the cell made one of \[\]"):
        layer(x, lengths=LENGTHS)


@pytest.mark.parametrize("steps", [2, T])
def test_batch_first_needs_outputs_with_rows(steps):
    layer = fusedrnn.Recurrent(Counting(), returns_output=True, batch_first=True)
    with pytest.raises(ValueError, match=r"the output\[1\] must be \[3, ...\].*returned \[5\]"):
        with fusedrnn.use_backend("auto" if steps == 2 else "reference"):
            layer(torch.randn(B, steps, H))


def test_hx_without_a_tensor_is_not_taken_for_none():
    for layer in fusedrnn.Recurrent(nn.LSTMCell(H, H)), fusedrnn.Recurrent.stack(nn.LSTMCell, H, H):
        with pytest.raises(ValueError, match=r"hx must be None or hold a tensor, got tuple\(None, None\)"):
            layer(torch.randn(T, B, H), (None, None))


def test_no_steps():
    layer, inputs = fusedrnn.Recurrent(Cell(), returns_output=True), inputs_of()
    empty, (_, hx) = {key: x[:0] for key, x in inputs.items()}, layer.cell(tree_map(lambda x: x[0], inputs))
    output, state = layer(empty, hx, reset=torch.zeros(0, B), lengths=[0] * B)
    assert {key: x.shape for key, x in output.items()} == {"gain": (0, B), "x": (0, B, H)}
    assert_all_match(oracle.tensors_of(state), oracle.tensors_of(hx))
    with pytest.raises(ValueError, match="pass hx: with no steps"):
        layer(empty)

    stack = fusedrnn.Recurrent.stack(nn.GRUCell, 2, H, 2, bidirectional=True, batch_first=True)
    output, state = stack(torch.randn(B, 0, 2))
    assert output.shape == (B, 0, 2 * H) and torch.equal(state, torch.zeros(4, B, H))
