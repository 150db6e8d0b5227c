"""`torch.jit.trace`, whose result must serve lengths other than its example's."""

import io

import pytest
import torch

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import KINDS

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")

LAYERS = {
    "peepholes": lambda: fusedrnn.LSTM(3, 6, peephole=True, clip_threshold=0.4, bptt_steps=4),
    "deep": lambda: fusedrnn.LSTM(3, 6, 2, bidirectional=True, proj_size=4, peephole=True),
    "gru": lambda: fusedrnn.GRU(3, 6, 2, bidirectional=True, clip_threshold=0.4, bptt_steps=4),
    "rnn": lambda: fusedrnn.RNN(3, 6, clip_threshold=0.4),
    "kaldi": lambda: fusedrnn.LSTMP(3, 6, 4, 2, delay=-2, zeroing_threshold=0.3),
}


class Model(torch.nn.Module):
    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, input):
        return self.layer(input, **self.options)[0]


def traced_and_loaded(model, example, grad):
    file = io.BytesIO()
    with torch.set_grad_enabled(grad):
        torch.jit.save(torch.jit.trace(model, example), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def assert_same(traced, model, input):
    found = []
    for each in (traced, model):
        output, named = each(input), dict(each.named_parameters())
        grads = torch.autograd.grad(output.square().sum(), list(named.values()), allow_unused=True)
        found.append({"output": output, **dict(zip(named, grads, strict=True))})
    assert_matches(*found)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("window", [None, (2, None), (3, 9)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_at_other_lengths(name, window, grad):
    model = Model(LAYERS[name](), grad_window=window)
    with running_on("cpu"):
        traced = traced_and_loaded(model, torch.randn(7, 2, 3), grad)
        for T in (2, 4, 7, 12):
            assert_same(traced, model, torch.randn(T, 2, 3))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_plain_modules_are_traced_as_stock(kind, grad):
    model = torch.nn.Sequential(fusedrnn.Embedding(9, 3), Model(getattr(fusedrnn, kind)(3, 128)))
    assert "cpu" in fusedrnn.explain(model[1].layer, torch.zeros(100, 8, 3))
    traced = traced_and_loaded(model, torch.randint(9, (100, 8)), grad)
    assert "fusedrnn::" not in str(traced.inlined_graph)
    assert_same(traced, model, torch.randint(9, (150, 8)))


@pytest.mark.parametrize("name", ["peepholes", "rnn"])
@pytest.mark.parametrize(
    ("shape", "cause"),
    [((7, 2, 50), "input size"), ((7, 40, 3), r"hidden\[0\] size"), ((0, 2, 3), "larger than 0")],
)
def test_a_trace_refuses_shapes_that_do_not_fit(name, shape, cause):
    hx = torch.zeros(1, 2, 6)
    model = Model(LAYERS[name](), hx=hx if name == "rnn" else (hx, hx))
    traced = traced_and_loaded(model, torch.randn(7, 2, 3), grad=False)
    with pytest.raises(RuntimeError, match=cause):
        traced(torch.randn(shape))


def test_a_sparse_table():
    table = fusedrnn.Embedding(9, 3, padding_idx=-1, sparse=True)
    traced = traced_and_loaded(table, torch.randint(9, (5,)), grad=True)
    traced(torch.tensor([4, 8, 4, 1])).sum().backward()
    grad = traced.weight.grad.coalesce()
    assert grad.indices().tolist() == [[1, 4]] and grad.values().tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("way", ["trace", "export"])
@pytest.mark.parametrize("limit", ["ClipGradient", "MaxChange"])
def test_a_stored_program_keeps_its_limit_whatever_the_grad_mode(limit, way, grad):
    layer, input = torch.nn.Linear(3, 4), torch.randn(1, 3)
    if limit == "ClipGradient":
        model = torch.nn.Sequential(layer, fusedrnn.ClipGradient(0.25, grad_scale=2.0))
    else:
        layer.weight.requires_grad_(False)
        model = fusedrnn.MaxChange(layer, 0.25, lr=1.0, grad_scale=2.0)
    file = io.BytesIO()
    with torch.set_grad_enabled(grad):
        if way == "trace":
            torch.jit.save(torch.jit.trace(model, input), file)
            program = torch.jit.load(io.BytesIO(file.getvalue()))
        else:
            program = torch.export.export(model, (input,)).module()
    (bias,) = (weight for weight in program.parameters() if weight.dim() == 1)
    assert_matches(torch.autograd.grad(program(input).sum(), bias)[0], torch.full((4,), 0.25))
