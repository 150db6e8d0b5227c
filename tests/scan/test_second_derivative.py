"""A second derivative is the same on every back end, and in an exported or traced program."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from tests.deployment.write_stored import FOLDER
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import KINDS, penalty_gradients, twins
from tests.scan import cells, oracle
from tests.scan.checks import scan


def second_derivatives(run, problem, **options):
    first = oracle.run(run, problem, create_graph=True, **options)
    slopes = {name: x for name, x in first.items() if name.startswith("gradient of")}
    sources = oracle.named("state", problem.state) | oracle.named("inputs", problem.inputs)
    return oracle.with_gradients(slopes, sources | problem.closed_over)


@pytest.mark.parametrize("options", [{}, {"lengths": [5, 2, 0], "bptt_steps": 2, "reverse": True}])
@pytest.mark.parametrize("name", ["gru", "ln_lstm_haste", "slstm", "lif", "cho_gru"])
def test_a_cell_has_its_loops(name, options):
    expected = second_derivatives(oracle.loop, cells.build(name, dtype=torch.float64), **options)
    with running_on("cpu", also=["reference"]):
        assert_matches(second_derivatives(scan, cells.build(name), **options), expected, tolerance=1e-4)


class Softened(torch.autograd.Function):
    """Its backward reads both its input and its own result."""

    @staticmethod
    def forward(ctx, input):
        result = input.tanh()
        ctx.save_for_backward(input, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        input, result = ctx.saved_tensors
        return grad * (0.5 + result * input.sin())


class Odd(torch.nn.Module):
    """The derivative of each part differs from that of its values."""

    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)

    def forward(self, x, h):
        h = Softened.apply(self.mix(h) + x) * h.detach().cos() + F.linear(x * h, self.mix.weight.detach())
        return torch.where(h > 0, F.softplus(h), F.layer_norm(h, [4])).relu() - 0.2


class Model(torch.nn.Module):
    def __init__(self, layer, hx=None):
        super().__init__()
        self.layer, self.hx = layer, hx

    def forward(self, input):
        return (self.layer(input, self.hx)[0],)


def reloaded(module, input):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (input,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def test_an_exported_cell_has_its_loops():
    model, input = Model(fusedrnn.Recurrent(Odd()), torch.full((2, 4), 0.3)), torch.randn(5, 2, 4)
    with running_on("reference"):
        expected = penalty_gradients(model, input)
    with running_on("cpu", also=["reference"]):
        assert_matches(penalty_gradients(model, input), expected)
        assert_matches(penalty_gradients(reloaded(model, input), input), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_has_stocks(kind):
    (ours, stock), input = twins(3, 5, 2, kind=kind, bidirectional=True), torch.randn(4, 2, 3)
    expected, model = penalty_gradients(Model(stock), input.double()), Model(ours)
    with running_on("native"):
        assert_matches(penalty_gradients(model, input), expected)
    with running_on("cpu", also=["reference"]):
        for each in (model, reloaded(copy.deepcopy(model), input), torch.jit.trace(model, input)):
            assert_matches(penalty_gradients(each, input), expected)


def test_a_program_in_graph_format_1_says_that_it_has_none():
    program, input = torch.export.load(FOLDER / "graph-format-1.pt2").module(), torch.randn(5, 2, 3)
    with pytest.raises(RuntimeError, match="export it again"):
        output = program(input.requires_grad_(), torch.tensor([5, 3]))
        torch.autograd.grad(output.sum(), input, create_graph=True)
