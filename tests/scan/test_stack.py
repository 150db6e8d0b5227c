"""`Recurrent.stack`, against the stock layers."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import fusedrnn
from fusedrnn import Recurrent
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_all_match

LENGTHS = [3, 5, 1]


def twins(kind, layers=2, **arguments):
    ours = Recurrent.stack(getattr(nn, f"{kind}Cell"), 8, 4, layers, **arguments)
    stock = getattr(nn, kind)(8, 4, layers, **arguments)
    for name, weight in stock.state_dict().items():
        attribute, _, place = name.partition("_l")
        ours.get_parameter(f"l{place}.cell.{attribute}").data.copy_(weight)
    return ours, stock


def results(module, input, hx, form, **keywords):
    """The output, the state, and the gradients of the input, the first state and every weight."""
    given = pack_padded_sequence(input, LENGTHS, enforce_sorted=False) if form == "packed" else input
    output, state = module(given, hx, **keywords)
    found = [pad_packed_sequence(output)[0] if form == "packed" else output, *tree_leaves(state)]
    upstream = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in found]
    leaves = [input, *([] if hx is None else tree_leaves(hx)), *module.parameters()]
    return found, torch.autograd.grad(found, leaves, upstream)


def arguments_for(stock, shape):
    input = torch.randn(shape, requires_grad=True)
    return input, tree_map(lambda x: torch.randn_like(x).requires_grad_(), stock(input)[1])


@pytest.mark.parametrize("has_hx", [False, True])
@pytest.mark.parametrize("form", ["padded", "lengths", "packed"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_equals_the_stock_layer(kind, form, has_hx):
    ours, stock = twins(kind, bidirectional=True)
    input, hx = arguments_for(stock, (5, 3, 8))
    hx = hx if has_hx else None
    with running_on("cpu"):
        got = results(ours, input, hx, form, lengths=LENGTHS if form == "lengths" else None)
    assert_all_match(got, results(stock, input, hx, "packed" if form == "lengths" else form))


@pytest.mark.parametrize(
    ("layers", "arguments", "shape"),
    [
        (1, {}, (5, 3, 8)),
        (3, {"batch_first": True}, (3, 5, 8)),
        (1, {"bidirectional": True}, (5, 8)),
        (2, {"dropout": 1.0}, (5, 3, 8)),
    ],
    ids=["one layer", "batch first", "unbatched", "dropout"],
)
@pytest.mark.parametrize("training", [True, False])
def test_other_arrangements(layers, arguments, shape, training):
    ours, stock = (each.train(training) for each in twins("LSTM", layers, **arguments))
    input, hx = arguments_for(stock, shape)
    with running_on("reference"):
        got = results(ours, input, hx, "padded")
    assert_all_match(got, results(stock, input, hx, "padded"))


@fusedrnn.use_backend("reference")
def test_options_and_keywords_reach_every_layer():
    options = {"bidirectional": True, "clip_threshold": 0.1, "bptt_steps": 3}
    ours, layer = Recurrent.stack(nn.GRUCell, 8, 4, 2, **options), fusedrnn.GRU(8, 4, 2, **options)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(ours.parameters()), layer.parameters())
    input, hx = arguments_for(layer, (5, 3, 8))
    keywords = {"reset": torch.eye(5, 3).roll(1, 0), "grad_window": (1, None)}
    assert_all_match(*(results(module, input, hx, "padded", **keywords) for module in (ours, layer)))
    stats = ours.clip_stats()
    assert list(stats) == ["state_l0", "state_l0_reverse", "state_l1", "state_l1_reverse"]
    assert list(stats.values()) == list(layer.clip_stats().values())
    assert f"{stats['state_l1'].proportion:.1%}" in fusedrnn.report(ours).splitlines()[3]


@fusedrnn.use_backend("reference")
def test_all_states_are_the_last_layers():
    ours = Recurrent.stack(nn.LSTMCell, 8, 4, 2, bidirectional=True)
    input = pack_padded_sequence(torch.randn(5, 3, 8), LENGTHS, enforce_sorted=False)
    (outputs, cells), (_, last_cells) = ours(input, all_states=True)
    assert_all_match(outputs.data, ours(input)[0].data)
    assert_all_match(pad_packed_sequence(cells)[0][0, :, 4:], last_cells[3])


@fusedrnn.use_backend("reference")
def test_reverse_and_a_pickle():
    ours, input = (
        Recurrent.stack(fusedrnn.cells.LayerNormGRUCell, 8, 4, 2, reverse=True),
        torch.randn(5, 3, 8),
    )
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded.l0.reverse = loaded.l1.reverse = False
    assert_all_match(loaded(input.flip(0))[0].flip(0), ours(input)[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_layers": 0}, ValueError, "num_layers"),
        ({"dropout": 1.5}, ValueError, "dropout"),
        ({"bidirectional": True, "reverse": True}, ValueError, "reverse"),
        ({"make_cell": nn.GRUCell(8, 4)}, TypeError, "the cell's class"),
        ({"peephole": True}, TypeError, "peephole"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        Recurrent.stack(**{"make_cell": nn.GRUCell, "input_size": 8, "hidden_size": 4} | change)


def test_dropout_with_one_layer_warns_and_a_state_needs_an_axis_for_layers():
    with pytest.warns(UserWarning, match="dropout acts between layers"):
        ours = Recurrent.stack(nn.GRUCell, 8, 4, dropout=0.5)
    with pytest.raises(ValueError, match=r"hx must be \[1, ...\], for layers"):
        ours(torch.randn(5, 3, 8), torch.zeros(3, 4))
