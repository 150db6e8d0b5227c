"""Programs from `torch.export`. The manual's example also compiles one with AOTInductor, and loads it."""

import math

import pytest
import torch
from torch import nn

import fusedrnn
from tests.deployment.write_stored import FOLDER, Cells, formats_in
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches


def results(module, input, *others):
    input = input.clone().requires_grad_()
    output = module(input, *others)
    (output * torch.arange(output.numel()).view_as(output).cos() * 3).sum().backward()
    return {"output": output, "input": input.grad} | {name: x.grad for name, x in module.named_parameters()}


@pytest.mark.parametrize(("format", "graphs"), [(1, 3), (2, 1)])
def test_a_stored_program_trains_at_another_length(format, graphs):
    program, model = torch.export.load(FOLDER / f"graph-format-{format}.pt2"), Cells()
    assert formats_in(program) == [format] * graphs
    model.load_state_dict(program.state_dict)
    inputs = torch.randn(9, 2, 3), torch.tensor([6, 9])
    with running_on("cpu"):
        got = results(program.module(), *inputs)
    with running_on("reference"):
        assert_matches(got, results(model.double(), inputs[0].double(), inputs[1]))
    assert model.cell.clip_stats()["state"].clipped


class Unlimited(nn.Module):
    """Gives infinity to every op that takes a limit."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([fusedrnn.LSTMP(3, 3), fusedrnn.LSTM(3, 3)])
        self.layers.append(fusedrnn.GRU(3, 3, clip_threshold=math.inf))
        self.linear = fusedrnn.MaxChange(nn.Linear(3, 4), 1.0, lr=0.0)

    def forward(self, x, targets, frames, labels):
        for layer in self.layers:
            x, _ = layer(x)
        logits = self.linear(fusedrnn.functional.clip_gradient(x, math.inf))[None]
        return fusedrnn.functional.rnnt_loss(logits, targets, frames, labels, clamp=math.inf)


def test_no_op_is_given_an_infinite_number():
    """AOTInductor would write it as text, and the package would not load."""
    model, inputs = Unlimited(), (torch.randn(4, 2, 3), *map(torch.tensor, ([[1]], [4], [1])))
    program = torch.export.export(model, inputs)
    numbers = [x for node in program.graph.nodes for x in node.args if isinstance(x, float)]
    assert numbers and all(map(math.isfinite, numbers))
    got = results(program.module(), *inputs)
    model.zero_grad()
    assert_matches(got, results(model, *inputs))
