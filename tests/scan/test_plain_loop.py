"""Short calls, and steps that keep failing to compile, run as a loop with nothing described or recorded."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedrnn
from fusedrnn.functional import scan
from fusedrnn.ops.scan import call, choice
from tests.helpers.backends import backends_that_run
from tests.helpers.compare import assert_all_match


class InPlace(nn.Linear):
    def forward(self, x, h=None):
        return super().forward(x) if h is None else h.mul_(0.5).add_(super().forward(x)).tanh_()


class Nests(nn.Linear):
    def forward(self, x, state=None):
        h = super().forward(x) + (0 if state is None else state["h"][0].neg_())
        return {"twice": 2 * h, "nothing": None}, {"h": [h]}


class ReturnsAList(nn.LSTMCell):
    def forward(self, x, state=None):
        return list(super().forward(x, state))


def not_described():
    return mock.patch.object(call, "describe", side_effect=AssertionError("the call was described"))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "states"),
    [(nn.GRUCell, 0), (nn.LSTMCell, 2), (InPlace, 0), (InPlace, 1), (Nests, 0), (ReturnsAList, 2)],
)
def test_a_short_call_gives_the_references_results_and_gradients(kind, states, batch_first):
    layer = fusedrnn.Recurrent(kind(4, 5), batch_first=batch_first, returns_output=kind is Nests)
    input = torch.randn(2, 3, 4, requires_grad=True)
    given = [torch.randn(2 if batch_first else 3, 5, requires_grad=True) for _ in range(states)]

    def results():
        output, state = layer(input, tuple(given) if states > 1 else next(iter(given), None))
        loss = (output["twice"] if kind is Nests else output).square().sum()
        return output, state, torch.autograd.grad(loss, [input, *given, *layer.parameters()])

    with fusedrnn.use_backend("reference"):
        expected = results()
    with not_described():
        got = results()
    assert_all_match(got, expected)
    assert [type(x) for x in got] == [type(x) for x in expected]


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda h, x: (h[:, :1], x), ValueError, "must keep its shape and dtype"),
        (lambda h, x: (h.double(), x), ValueError, "must keep its shape and dtype"),
        (lambda h, x: ((h,), x), ValueError, "must keep its form"),
        (lambda h, x: h, TypeError, r"must return \(state, output\)"),
        (lambda h, x: (h, 1.0), TypeError, "the output must be a tensor"),
    ],
)
def test_a_short_call_still_names_a_steps_mistake(step, error, message):
    with not_described(), pytest.raises(error, match=message):
        scan(step, torch.zeros(2, 3), torch.zeros(2, 2, 3))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("on_all_modules", [False, True])
def test_a_short_call_runs_the_cells_hooks(kind, on_all_modules):
    layer, called = fusedrnn.Recurrent(nn.GRUCell(4, 5)), []
    owner, name = (nn.modules.module, f"module_{kind}") if on_all_modules else (layer.cell, kind)
    with not_described(), getattr(owner, f"register_{name}_hook")(lambda module, *_: called.append(module)):
        layer(torch.randn(2, 3, 4, requires_grad=True), torch.zeros(3, 5))[0].sum().backward()
    assert called.count(layer.cell) == 2


def test_a_hook_may_change_a_stock_cells_state_in_place():
    layer, input, h = fusedrnn.Recurrent(nn.GRUCell(4, 5)), torch.randn(2, 3, 4), torch.ones(3, 5)
    first = layer.cell(input[0], 2 * h)
    expected = torch.stack([first, layer.cell(input[1], 2 * first)])
    layer.cell.register_forward_pre_hook(lambda _, args: (args[0], args[1].mul_(2)))
    with not_described():
        assert_all_match([layer(input, h)[0], h], [expected, torch.ones(3, 5)])


@pytest.mark.parametrize("steps", [2, 3])
def test_a_mistake_that_needs_a_state_is_named_after_a_first_step_from_none(steps):
    class Grows(nn.Module):
        def forward(self, x, h):
            return x if h is None else torch.cat([h, x], 1)

    with not_described(), pytest.raises(ValueError, match="must keep its shape and dtype"):
        fusedrnn.Recurrent(Grows())(torch.zeros(steps, 2, 3))


def test_a_single_step_from_none_has_its_state_checked():
    class Counts(nn.Module):
        def forward(self, x, state):
            return x, 1

    with not_described(), pytest.raises(TypeError, match=r"the state\[1\] must be a tensor"):
        fusedrnn.Recurrent(Counts())(torch.zeros(1, 2, 3))


@pytest.mark.parametrize("mode", choice.FEWEST_STEPS)
def test_auto_compiles_from_the_fewest_steps_on(mode):
    layer, fewest = fusedrnn.Recurrent(nn.GRUCell(4, 5)), choice.FEWEST_STEPS[mode]
    for steps, backend in [(fewest - 1, "reference"), (fewest, "cpu")]:
        input = torch.randn(steps, 2, 4)
        with torch.set_grad_enabled(mode == "training"), backends_that_run() as ran:
            layer(input)
            assert set(ran) == {backend} and fusedrnn.explain(layer, input).choices[0].name == backend


class Switched(nn.GRUCell):
    compiles = False

    def forward(self, x, h):
        h = nn.functional.dropout(super().forward(x, h), 0.5, self.training)
        return h if self.compiles else h.cumsum(1) / 5


def failing_layer():
    layer, input, h = (
        fusedrnn.Recurrent(Switched(4, 5)),
        torch.randn(6, 2, 4, requires_grad=True),
        torch.zeros(2, 5),
    )
    with pytest.warns(RuntimeWarning, match="cumsum"):
        for _ in range(3):
            layer(input, h)
    return layer, input, h


def ran_on(layer, *arguments):
    with backends_that_run() as ran:
        layer(*arguments)
    return ran[0]


def test_a_step_that_keeps_failing_is_seldom_recorded_and_compiles_once_it_can():
    layer, input, h = failing_layer()
    with not_described():
        assert ran_on(layer, input, h) == "reference"
    with fusedrnn.use_backend("cpu"), pytest.raises(fusedrnn.BackendError, match="cumsum"):
        layer(input, h)
    layer.cell.compiles = True
    assert [ran_on(layer, input, h) for _ in range(62)] == ["reference"] * 60 + ["cpu"] * 2

    layer, input, h = failing_layer()
    layer.cell.compiles = True
    assert ran_on(layer.eval(), input, h) == "cpu"


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_two_passes_of_checkpointing_draw_the_same_masks(reentrant):
    """The first has no gradients if it is reentrant, and the second would be the call that tries again."""
    layer, input, h = failing_layer()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(60):
            layer(input, h)
    layer.cell.compiles = True
    torch.manual_seed(0)
    output = checkpoint(lambda x: layer(x, h)[0], input, use_reentrant=reentrant)
    output.sum().backward()
    torch.manual_seed(0)
    expected = copy.deepcopy(layer)(input, h)[0]
    assert_all_match((output, input.grad), (expected, *torch.autograd.grad(expected.sum(), input)))
