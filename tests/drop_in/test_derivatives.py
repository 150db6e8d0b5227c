"""Second derivatives and `torch.func`."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, vmap

import fusedrnn
from tests.helpers.backends import OURS, device_of, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import KINDS, arguments_for, states_of, twins


def penalty_gradients(module, input):
    """The gradients of a gradient's norm, over two chained calls."""
    input = input.to(next(module.parameters())).requires_grad_()
    output, _ = module(input, module(input)[1])
    firsts = torch.autograd.grad(output.square().sum(), [input, module.weight_hh_l0], create_graph=True)
    seconds = torch.autograd.grad(sum(x.square().sum() for x in firsts), list(module.parameters()))
    return dict(enumerate(firsts + seconds))


@pytest.mark.parametrize("backend", (*OURS, "native"))
@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind, backend):
    ours, stock = twins(3, 4, kind=kind, bidirectional=True)
    input = torch.randn(3, 2, 3)
    with running_on(backend, also=["reference"]) as device:
        got = penalty_gradients(ours.to(device), input.clone())
    assert_matches(got, penalty_gradients(stock, input))


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("mode", ["joint", "split", "value"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_clipped_gradient_has_no_derivative(kind, backend, mode):
    with running_on(backend, also=["reference"]) as device:
        layer = getattr(fusedrnn, kind)
        module = layer(3, 4, clip_threshold=0.1, clip_mode=mode, recurrent_dropout=0.3, device=device)
        input = torch.randn(3, 2, 3, device=device, requires_grad=True)
        loss = states_of(module(input)[1])[-1].sum()
        (plain,), counts = torch.autograd.grad(loss, input, retain_graph=True), module.clip_stats(reset=True)
        (first,) = torch.autograd.grad(loss, input, create_graph=True)
    assert_matches(first, plain)
    assert module.clip_stats() == counts
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def test_nor_has_one_clipped_outside_the_cell():
    input = torch.randn(3, requires_grad=True)
    (first,) = torch.autograd.grad(fusedrnn.ClipGradient(0.1)(input.exp()).sum(), input, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(first.sum(), input)


@pytest.mark.parametrize("backend", ("auto", *OURS))
@pytest.mark.parametrize("options", [{}, {"peephole": True, "clip_threshold": 0.2, "bptt_steps": 2}])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_per_sample_gradients(kind, backend, options):
    module = getattr(fusedrnn, kind)(3, 4, **arguments_for(kind, **options)).to(device_of(backend))
    inputs = torch.randn(2, 3, 3, device=device_of(backend))

    def loss(parameters, input):
        return functional_call(module, parameters, (input,))[0].square().sum()

    parameters = dict(module.named_parameters())
    with fusedrnn.use_backend(backend):
        got = vmap(grad(loss), (None, 0))(parameters, inputs)
        for row, input in enumerate(inputs):
            expected = torch.autograd.grad(loss(parameters, input), list(parameters.values()))
            assert_matches({k: v[row] for k, v in got.items()}, dict(zip(parameters, expected, strict=True)))


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_vectorised_jacobian(kind, backend):
    ours, stock = twins(2, 3, kind=kind, proj_size=2)
    input, jacobian = torch.randn(3, 1, 2), torch.autograd.functional.jacobian
    with running_on(backend, also=["reference"]) as device:
        got = jacobian(lambda x: ours.to(device)(x)[0], input.to(device), vectorize=True)
    assert_matches(got, jacobian(lambda x: stock(x)[0], input.double()))


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("mode", ["joint", "split", "value"])
def test_a_vectorised_jacobian_is_clipped_row_by_row(mode, backend):
    input, jacobian = torch.randn(3, 2, 2), torch.autograd.functional.jacobian
    with running_on(backend, also=["reference"]) as device:
        module = fusedrnn.LSTM(2, 3, clip_threshold=0.1, clip_mode=mode, device=device)
        got, expected = (
            jacobian(lambda x: module(x)[0], input.to(device), vectorize=each) for each in (True, False)
        )
    assert_matches(got, expected)


def test_the_reference_passes_gradcheck():
    module = fusedrnn.LSTMP(2, 3, 2, 1, delay=2, decay_time=5, clip_threshold=None, dtype=torch.float64)
    input = nn.Parameter(torch.randn(5, 2, 2, dtype=torch.float64))
    assert torch.autograd.gradcheck(lambda x: module(x, lengths=[5, 2])[0], input)
    assert torch.autograd.gradgradcheck(lambda x: module(x, lengths=[5, 2])[0], input)


@pytest.mark.parametrize("grad_mode", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_dual_tensors(kind, grad_mode):
    ours, stock = twins(2, 3, kind=kind, proj_size=2)
    input, tangent = torch.randn(2, 3, 1, 2)
    with torch.set_grad_enabled(grad_mode), forward_ad.dual_level():
        got = forward_ad.unpack_dual(ours(forward_ad.make_dual(input, tangent))[0]).tangent
    assert_matches(got, torch.func.jvp(lambda x: stock(x)[0], (input.double(),), (tangent.double(),))[1])
