"""The ready-made cells compile, and give what a float64 loop of their equations gives."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedrnn
from fusedrnn import cells
from tests.cells import equations
from tests.helpers.backends import device_of, running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle

T, B, INPUT, H = 4, 3, 4, 6

# For each cell: how to make it, its equations, and the number of tensors in its state.
CELLS = {
    "layer_norm_lstm": (lambda: cells.LayerNormLSTMCell(INPUT, H), equations.layer_norm_lstm, 2),
    "layer_norm_gru": (
        lambda: cells.LayerNormGRUCell(INPUT, H, eps=1e-3),
        functools.partial(equations.layer_norm_gru, eps=1e-3),
        1,
    ),
    "slstm": (lambda: cells.SLSTMCell(INPUT, H), equations.slstm, 4),
    "slstm_heads": (lambda: cells.SLSTMCell(INPUT, H, num_heads=2), equations.slstm, 4),
    "zoneout_eval": (
        lambda: cells.Zoneout(cells.LayerNormGRUCell(INPUT, H), 0.25).eval(),
        equations.expected_zoneout(equations.layer_norm_gru, 0.25),
        1,
    ),
}


def perturbed(cell):
    """Gains of one and biases of zero would hide a parameter that is used in the wrong place."""
    for parameter in cell.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return cell


def assert_follows(backend, cell, step, input, state, *, only_output=False, **options):
    """Compare the output, the last state and every gradient with those of `step` in a float64 loop."""

    def results(output, last, input, state, parameters):
        values = {"output": output} | ({} if only_output else oracle.named("last state", last))
        first = {} if only_output else oracle.named("first state", state)
        return oracle.with_gradients(values, {"input": input} | first | parameters)

    def leaf(tensor, *where):
        return tensor.detach().to(*where).requires_grad_()

    def loop_step(state, x):
        state = step(parameters, state, x)
        return state, state[0]

    parameters = {name: leaf(value, torch.float64) for name, value in cell.named_parameters()}
    x, first = leaf(input, torch.float64), tuple(leaf(each, torch.float64) for each in state)
    last, output = oracle.loop(loop_step, first, x, **options)
    expected = results(output, last, x, first, parameters)

    with running_on(backend) as device:
        x, first = leaf(input, device), tuple(leaf(each, device) for each in state)
        options = {name: value.to(device) for name, value in options.items()}
        output, last = fusedrnn.Recurrent(cell).to(device)(
            x, first if len(first) > 1 else first[0], **options
        )
        got = results(output, last, x, first, dict(cell.named_parameters()))
    assert_matches(got, expected)


def resets():
    reset = torch.zeros(T, B, dtype=torch.bool)
    reset[0, 0] = reset[2, 1] = reset[3, 1] = True
    return reset


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("name", CELLS)
def test_follows_its_equations(name, backend):
    make, step, count = CELLS[name]
    state = torch.randn(count, B, H)
    if count == 4:  # the sLSTM's n is a sum of weights, and zero in a row that has not started
        state[2] = state[2].abs() + 1
        state[2, 2] = 0
    options = {"reset": resets(), "lengths": torch.tensor([T, T, 2])}
    assert_follows(backend, perturbed(make()), step, torch.randn(T, B, INPUT), state, **options)


@pytest.mark.parametrize("name", CELLS)
def test_inference_from_no_state(name):
    make, step, count = CELLS[name]
    cell, input = perturbed(make()).eval(), torch.randn(T, B, INPUT)
    with running_on("cpu"), torch.inference_mode():
        _, last = fusedrnn.Recurrent(cell)(input)
    parameters = {name: value.double() for name, value in cell.named_parameters()}
    state = torch.zeros(count, B, H, dtype=torch.float64)
    for x in input.double():
        state = step(parameters, state, x)
    assert_matches(oracle.named("state", last), oracle.named("state", state))


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("gates", ["ordinary", "tied", "tiny", "huge"])
def test_the_slstms_stabiliser_changes_neither_output_nor_gradient(gates, backend):
    cell = perturbed(cells.SLSTMCell(INPUT, H, num_heads=2))
    input_gate, forget_gate = cell.bias.data.chunk(4)[:2]
    if gates != "ordinary":
        # The input gate is a constant, so that float32 holds it exactly however large it is.
        cell.weight_ih.data[:H], cell.weight_hh.data[:, 0] = 0, 0
        input_gate.fill_({"tied": 1, "tiny": -128, "huge": 128}[gates])  # exp(128) is beyond float32
    if gates == "tied":  # nothing is forgotten, so at every step both gates have the same logarithm
        forget_gate.fill_(40)
    step, input, state = equations.slstm_without_stabiliser, torch.randn(T, B, INPUT), torch.zeros(4, B, H)
    assert_follows(backend, cell, step, input, state, only_output=True, reset=resets())


@pytest.mark.parametrize("kind", [cells.LayerNormLSTMCell, cells.LayerNormGRUCell])
def test_leading_silence_leaves_a_new_cells_gradient_finite(kind):
    """With biases of zero the state would stay at zero, where each norm multiplies the gradient by 316."""
    cell, state = kind(INPUT, 32), None
    for x in torch.cat([torch.zeros(100, B, INPUT), torch.randn(5, B, INPUT)]):
        state = cell(x, state)
    tree_leaves(state)[0].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in cell.parameters())


def test_a_new_layer_norm_lstms_gradient_does_not_grow_with_the_length():
    def gradient_norm(steps):
        output, _ = layer(torch.randn(steps, 2, 16))
        return torch.autograd.grad(output[-1].sum(), layer.cell.weight_ih)[0].norm()

    layer = fusedrnn.Recurrent(cells.LayerNormLSTMCell(16, 64))
    with running_on("reference"):
        assert gradient_norm(300) < 3 * gradient_norm(20)


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_zoneout_in_training_follows_the_masks_that_it_drew(backend):
    steps, rows, p = 6, 16, 0.25
    cell = cells.Zoneout(perturbed(cells.LayerNormLSTMCell(INPUT, H)), p).to(device_of(backend))
    input, first = torch.randn(steps, rows, INPUT), torch.randn(2, rows, H)
    with running_on(backend) as device:
        states, _ = fusedrnn.Recurrent(cell)(input.to(device), tuple(first.to(device)), all_states=True)
        got = oracle.with_gradients(oracle.named("states", states), dict(cell.cell.named_parameters()))

    # An element that was kept has the very bits that it had a step before.
    history = torch.cat([first[None], torch.stack(states, dim=1).cpu()])
    kept = history[1:] == history[:-1]  # [T, 2, B, H]
    assert abs(kept.float().mean() - p) < 0.05
    for axis in range(4):  # a mask that was shared along an axis would agree with itself there
        agreement = (kept == kept.roll(1, axis)).float().mean()
        assert abs(agreement - (p**2 + (1 - p) ** 2)) < 0.08

    def step(state, inputs):
        new = equations.layer_norm_lstm(parameters, state, inputs[0])
        state = tuple(map(torch.where, inputs[1].unbind(1), state, new))
        return state, state

    parameters = {
        name: x.detach().cpu().double().requires_grad_() for name, x in cell.cell.named_parameters()
    }
    _, states = oracle.loop(step, tuple(first.double()), (input.double(), kept.transpose(1, 2)))
    assert_matches(got, oracle.with_gradients(oracle.named("states", states), parameters))
