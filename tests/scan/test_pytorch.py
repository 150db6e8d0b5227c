"""A compiled cell works with the rest of PyTorch: precision, autograd's modes, export and compile."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import cells, oracle
from tests.scan.checks import KERNELS, problem_of, scan


def results(call, layer, x):
    output, state = call(x)
    values = oracle.named("output", output) | oracle.named("state", state)
    return oracle.with_gradients(values, {"input": x} | dict(layer.named_parameters()))


def layer_and_input():
    return fusedrnn.Recurrent(nn.GRUCell(4, 6)), torch.randn(5, 3, 4, requires_grad=True)


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
@pytest.mark.parametrize("name", ["rnn", "ln_lstm_haste", "lem"])
def test_autocast_keeps_states_in_float32(name, backend):
    def scan_under_autocast(step, state, inputs):
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return scan(step, state, inputs)

    with running_on(backend) as device:
        got = oracle.run(scan_under_autocast, cells.build(name, T=3, device=device))
    assert {x.dtype for key, x in got.items() if not key.startswith("outputs")} == {torch.float32}
    assert_matches(got, oracle.run(oracle.loop, cells.build(name, T=3, dtype=torch.float64)), torch.bfloat16)


def test_autocast_does_not_round_a_state_between_steps():
    with running_on("cpu"), torch.autocast("cpu", torch.bfloat16):
        state, _ = scan(lambda h, x: (h + x, h), torch.ones(2, 3), torch.full((64, 2, 3), 2.0**-12))
    assert_matches(state, torch.full((2, 3), 1 + 2.0**-6))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_module(dtype, backend):
    with running_on(backend) as device:
        got = oracle.run(scan, cells.build("gru", dtype=dtype, device=device))
    assert {x.dtype for x in got.values()} == {dtype}
    assert_matches(got, oracle.run(oracle.loop, cells.build("gru", dtype=torch.float64)), dtype)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_kept_without_gradients(mode):
    (layer, x), saved = layer_and_input(), []
    with running_on("cpu"):
        with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            output, state = layer(x)
        assert not saved and not output.requires_grad and not state.requires_grad
        assert output.untyped_storage().nbytes() < 2 * output.nbytes
        assert_matches(results(layer, layer, x)["output[0]"], output)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_draws(reentrant):
    def outputs(x):
        return scan(lambda h, x: (cell(x, nn.functional.dropout(h, 0.3)), h), torch.ones(3, 6), x)[1]

    cell, x, gradients = nn.GRUCell(4, 6), torch.randn(5, 3, 4, requires_grad=True), []
    with running_on("cpu"):
        for call in (lambda x: checkpoint(outputs, x, use_reentrant=reentrant), outputs):
            torch.manual_seed(1)
            x.grad = cell.weight_hh.grad = None
            call(x).square().sum().backward()
            gradients.append({"input": x.grad, "weight": cell.weight_hh.grad})
    assert_matches(*gradients)


@pytest.mark.parametrize("backend", KERNELS)
def test_backward_twice_with_retain_graph(backend):
    with running_on(backend) as device:
        problem = cells.build("ea_lstm", device=device)
        loss = scan(*problem[:3], clip_threshold=1.0)[1][0].sum()
        sources = [problem.inputs, *problem.state, *problem.closed_over.values()]
        first = [g.clone() for g in torch.autograd.grad(loss, sources, retain_graph=True)]
        torch.testing.assert_close(torch.autograd.grad(loss, sources), first)


def test_output_may_be_changed_in_place():
    def scan_then_relu(run):
        def call(*args):
            state, outputs = run(*args)
            return state, outputs.relu_()

        return call

    problem = cells.build("gru")
    with running_on("cpu"):
        got = oracle.run(scan_then_relu(scan), problem)
    assert_matches(got, oracle.run(scan_then_relu(oracle.loop), problem))


def test_strided_and_expanded_tensors():
    def rearranged(run):
        return lambda step, h, x: run(step, h[:1].expand(4, 4), x.permute(2, 0, 1))

    problem = problem_of(lambda h, x: (torch.tanh(h * x + x), h), T=4, B=4, H=4)
    with running_on("cpu"):
        got = oracle.run(rearranged(scan), problem)
    assert_matches(got, oracle.run(rearranged(oracle.loop), problem))


def test_empty_batch():
    layer, _ = layer_and_input()
    output, state = layer(torch.zeros(5, 0, 4))
    output.sum().backward()
    assert (output.shape, state.shape) == ((5, 0, 6), (0, 6)) and not layer.cell.weight_hh.grad.any()


def test_export_with_a_dynamic_length_survives_saving():
    layer, x = layer_and_input()
    program = torch.export.export(layer, (x.detach(),), dynamic_shapes=({0: torch.export.Dim("T", min=2)},))
    assert "fusedrnn.scan" in str(program.graph)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for exported in (program.module(), torch.export.load(file).module()):
        for T in (2, 9):
            x = torch.randn(T, 3, 4)
            torch.testing.assert_close(exported(x), layer(x))


def test_torch_compile():
    layer, _ = layer_and_input()
    other = copy.deepcopy(layer)
    compiled = torch.compile(lambda x: other(x.sin()), backend="aot_eager")
    for T in (5, 3):
        x = torch.randn(T, 3, 4, requires_grad=True)
        with fusedrnn.use_backend("cpu"):
            assert_matches(results(compiled, other, x), results(lambda x: layer(x.sin()), layer, x))
