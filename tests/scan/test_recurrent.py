"""`Recurrent` takes what PyTorch's layers take, and gives what they give."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle

T, B, H = 5, 3, 6


def twins(kind, **options):
    """Our layer round PyTorch's cell, and PyTorch's layer on the same parameters."""
    cell, stock = getattr(nn, f"{kind}Cell")(4, H), getattr(nn, kind)(4, H, **options)
    for name, parameter in cell.named_parameters():
        setattr(stock, f"{name}_l0", parameter)
    return fusedrnn.Recurrent(cell, **options), stock


def results(output, state, layer, input):
    output = output.data if isinstance(output, PackedSequence) else output
    values = oracle.named("output", output) | oracle.named("state", state)
    return oracle.with_gradients(values, {"input": input} | dict(layer.named_parameters()))


def as_step(cell):
    def step(state, x):
        state = cell(x, state)
        return state, state

    return step


@pytest.mark.parametrize("given_hx", [False, True])
@pytest.mark.parametrize("form", ["batched", "batch_first", "unbatched", "packed", "packed_batch_first"])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_matches_pytorchs_layer(kind, form, given_hx):
    ours, stock = twins(kind, batch_first="batch_first" in form)
    x = torch.randn({"unbatched": (T, 4), "batch_first": (B, T, 4)}.get(form, (T, B, 4)), requires_grad=True)
    h, c = torch.randn(2, H) if form == "unbatched" else torch.randn(2, B, H)
    hx, stock_hx = (h, h[None]) if kind == "GRU" else ((h, c), (h[None], c[None]))

    def input():
        return pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False) if "packed" in form else x

    with running_on("cpu"):
        output, state = ours(input(), hx if given_hx else None)
    expected, last = stock(input(), stock_hx if given_hx else None)
    last = last[0] if kind == "GRU" else (last[0][0], last[1][0])
    assert type(output) is type(expected) and type(state) is type(last)
    if "packed" in form:
        torch.testing.assert_close(tuple(output)[1:], tuple(expected)[1:])
    assert_matches(results(output, state, ours, x), results(expected, last, ours, x))


@pytest.mark.parametrize("batch_first", [False, True])
def test_all_states_with_every_option(batch_first):
    options = {"reverse": True, "clip_threshold": 0.4, "bptt_steps": 3, "grad_scale": 2.0}
    layer = fusedrnn.Recurrent(nn.LSTMCell(4, H), batch_first=batch_first, **options)
    x, reset = torch.randn(T, B, 4, requires_grad=True), torch.rand(T, B) < 0.3
    call = {"lengths": [5, 2, 4], "grad_window": (0, 4)}

    def turned(x):
        return x.transpose(0, 1) if batch_first else x

    with running_on("cpu"):
        (h, c), state = layer(turned(x), reset=turned(reset), all_states=True, **call)
    zeros = torch.zeros(B, H), torch.zeros(B, H)
    last, expected = oracle.loop(as_step(layer.cell), zeros, x, reset=reset, **options, **call)
    assert_matches(results((turned(h), turned(c)), state, layer, x), results(expected, last, layer, x))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("bptt_steps", [None, 2])
def test_clip_stats_count_the_rows_that_have_a_gradient(bptt_steps, backend):
    options = {"clip_threshold": 1.2, "bptt_steps": bptt_steps}
    layer, x, clipped = fusedrnn.Recurrent(nn.GRUCell(4, H), **options), torch.randn(T, B, 4), []
    call = {"lengths": [5, 2, 4], "grad_window": (1, None)}
    with running_on(backend):
        results(*layer(x, **call), layer, x)
    last, output = oracle.loop(as_step(layer.cell), torch.zeros(B, H), x, **options, **call, clipped=clipped)
    results(output, last, layer, x)

    stats = layer.clip_stats(reset=True)
    assert list(stats) == ["state"] and 0 < sum(clipped) < 8
    assert (stats["state"].clipped, stats["state"].processed) == (sum(clipped), 8)
    assert layer.clip_stats()["state"].processed == 0


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("clip_mode", ["joint", "value"])
@pytest.mark.parametrize("size", [1e30, torch.inf])
def test_clip_limits_a_huge_gradient_and_keeps_an_infinite_one(size, clip_mode, backend):
    layer = fusedrnn.Recurrent(nn.GRUCell(4, H), clip_threshold=1.0, clip_mode=clip_mode)
    x = torch.randn(T, B, 4, requires_grad=True)
    with running_on(backend):
        _, state = layer(x)
    (gradient,) = torch.autograd.grad(state, x, torch.full_like(state, size))
    assert not gradient.isfinite().all() if size == torch.inf else 0.01 < gradient.abs().max() < 10


def test_chained_calls_equal_one_long_call():
    layer = fusedrnn.Recurrent(nn.LSTMCell(4, H), clip_threshold=0.5)
    x = torch.randn(T, B, 4, requires_grad=True)
    with running_on("cpu"):
        first, state = layer(x[:2])
        second, state = layer(x[2:], state)
        assert_matches(results(torch.cat([first, second]), state, layer, x), results(*layer(x), layer, x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copy_of_a_layer_that_has_run_uses_its_own_parameters(clone):
    layer, x = fusedrnn.Recurrent(nn.GRUCell(4, H), reverse=True), torch.randn(T, B, 4)
    with running_on("cpu"):
        expected = results(*layer(x), layer, x)
        other = clone(layer)
        nn.init.zeros_(layer.cell.weight_hh)
        assert_matches(results(*other(x), other, x), expected)


def test_state_dict_is_the_cells():
    cell = nn.GRUCell(4, H)
    layer = fusedrnn.Recurrent(cell, clip_threshold=1.0)
    assert layer.cell is cell
    assert list(layer.state_dict()) == [f"cell.{name}" for name in cell.state_dict()]


class Sorting(nn.RNNCell):
    def forward(self, x, h=None):
        return super().forward(x, h).sort(-1).values


def test_explain_names_the_back_end():
    assert "cpu" in fusedrnn.explain(fusedrnn.Recurrent(nn.GRUCell(4, H)), torch.randn(T, B, 4))


def test_explain_names_the_op_and_line_that_did_not_compile():
    text = fusedrnn.explain(fusedrnn.Recurrent(Sorting(4, H)), torch.randn(T, B, 4))
    line = Sorting.forward.__code__.co_firstlineno + 1
    assert all(part in text for part in ("reference", "sort", "test_recurrent.py", str(line))), text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_finding_the_shape_of_the_state_leaves_no_trace():
    class Normalised(nn.RNNCell):
        def forward(self, x, h=None):
            return self.norm(super().forward(x, h))

    layer = fusedrnn.Recurrent(Normalised(4, H))
    layer.cell.norm = nn.BatchNorm1d(H)
    layer(torch.randn(T, B, 4))
    assert layer.cell.norm.num_batches_tracked == T
