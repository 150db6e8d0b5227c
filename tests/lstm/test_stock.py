"""With no extra option, the modules are `nn.LSTM`, `nn.GRU`, `nn.RNN` and `nn.LSTMCell`."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedrnn
from tests.helpers.backends import OURS, device_of, running_on, triton_launches
from tests.helpers.compare import assert_matches
from tests.lstm.cases import (
    KINDS,
    map_state,
    random_state,
    results,
    results_on,
    states_of,
    twins,
)

ALL = (*OURS, "native", "auto")
SHAPES = {  # T, B, and the arguments
    "one of everything": (1, 1, {"input_size": 1, "hidden_size": 1}),
    "deep": (3, 2, {"input_size": 5, "hidden_size": 17, "num_layers": 3, "bidirectional": True}),
    "projected": (
        3,
        7,
        {"input_size": 5, "hidden_size": 33, "proj_size": 9, "num_layers": 2, "bidirectional": True},
    ),
    "no bias": (3, 17, {"input_size": 4, "hidden_size": 16, "bias": False}),
    "encoder": (4, 8, {"input_size": 80, "hidden_size": 250, "bidirectional": True}),
    "awd": (3, 3, {"input_size": 400, "hidden_size": 1150}),
    "long": (40, 2, {"input_size": 3, "hidden_size": 8}),
}


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *(("LSTM", shape) for shape in SHAPES),
        *(("GRU", shape) for shape in ("one of everything", "deep", "no bias", "long")),
        *(("RNN", shape) for shape in ("deep", "long")),
    ],
)
def test_outputs_and_every_gradient(kind, backend, shape):
    T, B, arguments = SHAPES[shape]
    ours, stock = twins(kind=kind, **arguments)
    input, hx = torch.randn(T, B, ours.input_size), random_state(ours, B)
    assert_matches(results_on(backend, ours, input, hx)[0], results(stock, input, hx))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("form", ["batch first", "unbatched", "packed", "strided", "no state"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_input_forms(kind, backend, form):
    ours, stock = twins(
        4, 6, kind=kind, bidirectional=True, proj_size=3, batch_first=form in ("batch first", "packed")
    )
    input, hx = torch.randn(3, 3, 4), random_state(ours, 3)
    options = {"pack": [1, 3, 2]} if form == "packed" else {}
    if form == "unbatched":
        input, hx = input[:, 0], map_state(lambda x: x[:, 0], hx)
    if form == "strided":
        input = torch.randn(4, 3, 6).permute(1, 2, 0)[:, ::2]
        hx = map_state(lambda x: x.mT.contiguous().mT, hx)
    hx = None if form == "no state" else hx
    assert_matches(results_on(backend, ours, input, hx, **options)[0], results(stock, input, hx, **options))


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_tiny_and_saturated_gates(kind, backend, scale):
    ours, stock = twins(4, 8, kind=kind, bias=False)
    input = torch.randn(4, 3, 4) * scale
    input[:, 0] /= scale if scale > 1 else 1  # one ordinary row, so that the gradients are not all zero
    got, expected = results_on(backend, ours, input)[0], results(stock, input)
    assert_matches(got, expected)
    assert_matches(got["output"] * 1e4, expected["output"] * 1e4)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_empty_batch(kind, backend):
    module = twins(4, 6, 2, kind=kind, bidirectional=True, proj_size=3)[0].to(device_of(backend))
    with fusedrnn.use_backend(backend):
        found = results(module, torch.zeros(20, 0, 4))
    expected = [(20, 0, 6), (4, 0, 3), (4, 0, 6)] if kind == "LSTM" else [(20, 0, 12), (4, 0, 6)]
    assert [x.shape for name, x in found.items() if "grad" not in name] == expected
    assert not any(grad.any() for name, grad in found.items() if "grad" in name)


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_16_bits(kind, backend, dtype):
    ours, stock = twins(5, 20, 2, kind=kind, proj_size=8, dtype=dtype)
    input, hx = torch.randn(3, 2, 5).to(dtype), map_state(lambda x: x.to(dtype), random_state(ours, 2))
    got = results_on(backend, ours, input, hx, dtype=dtype)[0]
    assert {x.dtype for x in got.values()} == {dtype}
    assert_matches(got, results(stock, input, hx), dtype)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_the_cell_in_float32(backend, dtype):
    ours, stock = twins(5, 12)
    input = torch.randn(3, 2, 5)
    with torch.autocast(device_of(backend), dtype):
        got = results_on(backend, ours, input)[0]
        with running_on(backend) as device:
            _, hx = ours.to(device)(input[:2].to(device))
            _, (_, streamed) = ours(input[2:].to(device, dtype), hx)
    assert [got[name].dtype for name in ("output", "h_n", "c_n")] == [dtype, dtype, torch.float32]
    assert (got["c_n"] != got["c_n"].to(dtype)).any()
    assert_matches(got, results(stock, input), dtype)
    assert_matches(streamed, got["c_n"], dtype)


@pytest.mark.parametrize("backend", ALL)
def test_a_16_bit_module_takes_a_float32_cell(backend):
    with running_on(backend) as device:
        module = fusedrnn.LSTM(3, 4, device=device, dtype=torch.float16)
        state, cell = torch.zeros(1, 2, 4, device=device).half(), torch.zeros(1, 2, 4, device=device)
        output, (h, c) = module(torch.ones(2, 2, 3, device=device).half(), (state, cell))
    assert (output.dtype, h.dtype, c.dtype) == (torch.float16, torch.float16, torch.float32)


@pytest.mark.parametrize("backend", ["auto", "native", "reference"])
@pytest.mark.parametrize("kind", KINDS)
def test_float64(kind, backend):
    ours, stock = twins(3, 6, kind=kind, proj_size=2, dtype=torch.float64)
    input = torch.randn(3, 2, 3)
    with fusedrnn.use_backend(backend):
        assert_matches(results(ours, input), results(stock, input), torch.float64)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_backward_after_eval_repeatedly_with_frozen_weights(kind, backend):
    """Stale scratch memory has been known to spoil nothing but the bias gradients."""
    ours, stock = twins(3, 10, 2, kind=kind, dropout=0.5, proj_size=4)
    input = torch.randn(3, 2, 3)
    for module in (ours, stock):
        module.eval().weight_hh_l0.requires_grad_(False)
        module.bias_ih_l1.requires_grad_(False)
    stock(input.double())[0].sum().backward()
    with running_on(backend) as device:
        loss = ours.to(device)(input.to(device))[0].sum()
        for turn in (1, 2, 3):
            loss.backward(retain_graph=True)
            got = {name: None if p.grad is None else p.grad / turn for name, p in ours.named_parameters()}
            assert_matches(got, {name: p.grad for name, p in stock.named_parameters()})


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_dropout_between_layers_draws_the_stock_masks(kind, backend):
    ours, stock = twins(3, 10, 3, kind=kind, dropout=0.4)
    input = torch.randn(3, 2, 3)
    torch.manual_seed(1)
    expected = results(stock, input)
    torch.manual_seed(1)
    assert_matches(results_on(backend, ours, input)[0], expected)


@pytest.mark.parametrize(
    ("name", "arguments", "peephole"),
    [
        *(("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}, on) for on in (False, True)),
        *(("LSTMCell", {}, on) for on in (False, True)),
        ("GRU", {"num_layers": 2, "bidirectional": True}, False),
        ("RNN", {"nonlinearity": "relu"}, False),
    ],
)
def test_a_seed_gives_the_stock_parameters(name, arguments, peephole):
    modules = []
    for kind, extra in (
        (getattr(nn, name), {}),
        (getattr(fusedrnn, name), {"peephole": True} if peephole else {}),
    ):
        torch.manual_seed(3)
        modules.append(kind(3, 5, **arguments, **extra))
        modules[-1].reset_parameters()
    stock, ours = (module.state_dict() for module in modules)
    assert [key for key in ours if "peephole" not in key] == list(stock)
    assert all(torch.equal(value, stock.get(key, torch.zeros(3, 5))) for key, value in ours.items())
    assert (len(ours) > len(stock)) == peephole


def _moved(value, **where):
    if isinstance(value, torch.Tensor | PackedSequence):
        return value.to(**where)
    return tuple(_moved(x, **where) for x in value) if isinstance(value, tuple) else value


def _leaves(value):
    if isinstance(value, torch.Tensor | PackedSequence):
        return [value.data]
    return [leaf for x in value for leaf in _leaves(x)]


def _pytorchs_tests():
    pytest.importorskip("expecttest")
    with mock.patch("torch.backends.disable_global_flags"):  # the import would freeze them for other tests
        from torch.testing._internal import common_modules
    return common_modules


def _module_info(name):
    return next(info for info in _pytorchs_tests().module_db if info.module_cls is getattr(nn, name))


SAMPLE_SETTINGS = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("name", [*KINDS, "LSTMCell"])
def test_pytorchs_own_samples(name, backend):
    info = _module_info(name)
    samples = info.module_inputs_func(info, **SAMPLE_SETTINGS)
    assert samples
    for sample in samples:
        given = sample.constructor_input
        ours, stock = (getattr(home, name)(*given.args, **given.kwargs) for home in (fusedrnn, nn))
        stock.load_state_dict(ours.state_dict())
        args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
        with running_on(backend) as device, torch.no_grad():
            got = ours.to(device)(
                *_moved(args, device=device), **{k: _moved(v, device=device) for k, v in kwargs.items()}
            )
        assert_matches(dict(enumerate(_leaves(got))), dict(enumerate(_leaves(stock(*args, **kwargs)))))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("name", [*KINDS, "LSTMCell"])
def test_pytorchs_own_error_cases(name, backend):
    info = _module_info(name)
    cases = info.module_error_inputs_func(info, **SAMPLE_SETTINGS)
    assert cases
    for case in cases:
        given, call = case.module_error_input.constructor_input, case.module_error_input.forward_input
        with fusedrnn.use_backend(backend), pytest.raises(case.error_type, match=case.error_regex):
            module = getattr(fusedrnn, name)(*given.args, **given.kwargs)
            assert case.error_on == _pytorchs_tests().ModuleErrorEnum.FORWARD_ERROR
            module(*call.args, **call.kwargs)


def _state(*shape, **options):
    return torch.zeros(*shape, **options), torch.zeros(*shape, **options)


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(
    "args",
    [
        (torch.zeros(3),),
        (torch.zeros(2, 2, 2, 3),),
        (torch.zeros(2, 2, 4),),
        (torch.zeros(0, 2, 3),),
        (torch.zeros(2, 2, 3, dtype=torch.int64),),
        (torch.zeros(2, 2, 3), _state(2, 5)),
        (torch.zeros(2, 3), _state(1, 1, 5)),
        (torch.zeros(2, 2, 3), _state(1, 3, 5)),
        (torch.zeros(2, 2, 3), _state(2, 2, 5)),
        (torch.zeros(2, 2, 3), _state(1, 2, 5, dtype=torch.float64)),
        (torch.zeros(2, 2, 3), _state(1, 2, 5, device="meta")),
        (pack_padded_sequence(torch.zeros(2, 2, 4), [2, 1]),),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_bad_input_raises_what_stock_raises_before_any_kernel(kind, backend, args):
    if kind != "LSTM" and len(args) == 2:
        args = args[0], args[1][0]
    with pytest.raises((ValueError, RuntimeError)) as stock:
        getattr(nn, kind)(3, 5)(*args)
    with fusedrnn.use_backend(backend), triton_launches() as launches, pytest.raises(stock.type):
        getattr(fusedrnn, kind)(3, 5)(*args)
    assert not launches


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_of_the_wrong_shape_is_refused(kind, backend):
    module = getattr(fusedrnn, kind)(3, 5, device=device_of(backend))
    gates = len(module.weight_hh_l0)
    module.weight_hh_l0 = nn.Parameter(module.weight_hh_l0[:, :4])
    with (
        fusedrnn.use_backend(backend),
        pytest.raises(RuntimeError, match=rf"weight_hh size \[{gates}, 5\], got \[{gates}, 4\]"),
    ):
        module(torch.zeros(2, 2, 3, device=device_of(backend)))


@pytest.mark.parametrize("backend", OURS)
def test_cell_with_peepholes_is_one_step_of_the_layer(backend):
    layer, cell = fusedrnn.LSTM(3, 20, peephole=True), fusedrnn.LSTMCell(3, 20, peephole=True)
    nn.init.normal_(layer.peephole_l0)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})
    input, hx = torch.randn(3, 2, 3), random_state(layer, 2)

    def stepped(input, hx):
        outputs, state = [], (hx[0][0], hx[1][0])
        for x in input:
            state = cell(x, state)
            outputs.append(state[0])
        return torch.stack(outputs), (state[0][None], state[1][None])

    with running_on(backend) as device:
        got = results(cell.to(device), input, hx, call=stepped)
    expected = results_on("reference", layer, input, hx, dtype=torch.float64)[0]
    assert_matches(got, {name.removesuffix("_l0"): value for name, value in expected.items()})


@pytest.mark.parametrize("backend", ALL)
def test_the_function_is_one_direction_of_the_module(backend):
    _, stock = twins(3, 6, bidirectional=True, proj_size=2)
    w = {
        name.split("_l0")[0]: p
        for name, p in copy.deepcopy(stock).float().named_parameters()
        if "reverse" in name
    }
    input, hx = torch.randn(4, 2, 3), random_state(stock, 2)
    output, (h, c) = stock(input.double(), _moved(hx, dtype=torch.float64))
    with running_on(backend) as device:
        args = _moved(
            (input, (hx[0][1], hx[1][1]), w["weight_ih"], w["weight_hh"], w["bias_ih"] + w["bias_hh"]),
            device=device,
        )
        got = fusedrnn.functional.lstm(*args, weight_hr=w["weight_hr"].to(device), reverse=True)
    assert_matches(dict(enumerate(_leaves(got))), dict(enumerate([output[..., 2:], h[1], c[1]])))


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_final_state_may_be_changed_in_place(kind, backend):
    """As programs do to clear the rows whose episode has ended."""

    def gradients(module, input):
        output, hx = module(input)
        for state in states_of(hx):
            state[:, 0] = 0
        loss = output.sum() + sum(state.square().sum() for state in states_of(hx))
        found = dict(enumerate(torch.autograd.grad(loss, list(module.parameters()))))
        assert not any(state.detach_().requires_grad for state in states_of(hx))
        return found

    (ours, stock), input = twins(4, 6, kind=kind), torch.randn(3, 2, 4)
    with running_on(backend) as device:
        got = gradients(ours.to(device), input.to(device))
    assert_matches(got, gradients(stock.double(), input.double()))
