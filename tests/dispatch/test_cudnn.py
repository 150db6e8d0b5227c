"""What the "native" back end hands to cuDNN. With no GPU, the CPU's tensors are taken for CUDA ones."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fusedrnn
from fusedrnn import torch_compat
from fusedrnn.ops.rnn import native
from fusedrnn.records.calls import GATES
from tests.helpers.compare import assert_matches
from tests.lstm.cases import penalty_gradients, twins

pytestmark = pytest.mark.filterwarnings("error:RNN module weights", "ignore:LSTM with projections")


def flatten(weights, each, input_size, mode, hidden_size, proj_size, layers, batch_first, bidirectional):
    """Does to the tensors what PyTorch's function does on a card, and checks the sizes that it is told."""
    name = next(name for name in GATES if torch.backends.cudnn.rnn.get_cudnn_mode(name) == mode)
    described = nn.RNNBase(
        name, input_size, hidden_size, layers, each >= 4, bidirectional=bidirectional, proj_size=proj_size
    )
    assert [weight.shape for weight in weights] == [weight.shape for weight in described.parameters()]
    buffer = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))


@pytest.fixture
def calls(monkeypatch):
    """A list that gains the input, state, weights and autocast setting of each call of PyTorch's op."""
    found = []

    def record(op, input, hx, weights, *settings):
        found.append(
            mock.Mock(
                input=input, hx=hx, weights=weights, autocast=torch.is_autocast_enabled(input.device.type)
            )
        )
        return op(input, hx, weights, *settings)

    for name in map(str.lower, GATES):
        monkeypatch.setattr(torch, name, functools.partial(record, getattr(torch, name)))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(torch.cuda, "device_of", lambda tensor: mock.MagicMock(__exit__=lambda *_: None))
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        monkeypatch.setattr(native, "_cudnn_takes", lambda weights: True)
        monkeypatch.setattr(torch_compat, "_flatten_cudnn_weights", flatten)
    with fusedrnn.use_backend("native"):
        yield found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_computes_in_the_dtype_that_it_asks_for(calls, dtype):
    """Left to autocast, cuDNN would get float16 either way, and with no loss scaling would underflow."""
    module, input = fusedrnn.LSTM(3, 5), torch.randn(4, 2, 3)
    with torch.autocast(input.device.type, dtype):
        output, (h, c) = module(input)
    (call,) = calls
    assert not call.autocast and {x.dtype for x in (call.input, *call.hx, *call.weights)} == {dtype}
    assert (output.dtype, h.dtype, c.dtype) == (dtype, dtype, torch.float32)
    assert_matches(output, module(input)[0], dtype)


def as_function(module):
    weights = module.weight_ih_l0, module.weight_hh_l0, module.bias_ih_l0
    return lambda input: fusedrnn.functional.lstm(input, None, *weights, weight_hr=module.weight_hr_l0)


@pytest.mark.parametrize(
    ("arguments", "wrap"),
    [
        ({"weight_dropout": 1.0, "num_layers": 2, "bidirectional": True}, lambda module: module),
        (
            {"bias": False, "proj_size": 2},
            lambda module: parametrizations.weight_norm(module, "weight_hh_l0"),
        ),
        ({"proj_size": 2}, as_function),
        ({"kind": fusedrnn.GRU, "weight_dropout": 1.0, "num_layers": 2}, lambda module: module),
        ({"kind": fusedrnn.RNN, "weight_dropout": 1.0, "bias": False}, lambda module: module),
    ],
    ids=["weight_dropout", "parametrization", "function", "GRU", "RNN"],
)
def test_weights_arrive_in_one_buffer_and_the_users_stay_as_they_are(calls, arguments, wrap):
    arguments = dict(arguments)
    module, input = arguments.pop("kind", fusedrnn.LSTM)(3, 5, **arguments), torch.randn(4, 2, 3)
    run = wrap(module)

    def gradients():
        found = torch.autograd.grad(run(input)[0].sum(), list(module.parameters()), materialize_grads=True)
        return dict(enumerate(found))

    before = [(weight.data_ptr(), weight._version) for weight in module.parameters()]
    got = gradients()
    assert len({weight.untyped_storage().data_ptr() for weight in calls[0].weights}) == 1
    assert [(weight.data_ptr(), weight._version) for weight in module.parameters()] == before
    with fusedrnn.use_backend("reference"):
        assert_matches(got, gradients())


def test_a_deep_copy_is_flattened_once(calls):
    module = fusedrnn.LSTM(3, 5)
    with mock.patch.object(
        nn.RNNBase, "flatten_parameters", autospec=True, wraps=nn.RNNBase.flatten_parameters
    ) as spy:
        twin = copy.deepcopy(module)
    spy.assert_called_once_with(twin)
    assert twin._flat_weights[0] is twin.weight_ih_l0 is not module.weight_ih_l0
    input = torch.randn(4, 2, 3)
    assert torch.equal(twin(input)[0], module(input)[0])


def test_a_strided_state_arrives_contiguous(calls):
    hx = tuple(torch.randn(2, 3, 2, 5).transpose(1, 2))
    fusedrnn.LSTM(3, 5, num_layers=2)(torch.randn(4, 3, 3), hx)
    assert not hx[0].is_contiguous() and all(x.is_contiguous() for x in calls[0].hx)


def test_ops_that_wait_for_the_device_stay_out_of_cuda_graphs():
    names = [
        name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if "fusedrnn::" in name
    ]
    unsafe = {
        name for name in names if torch.Tag.cudagraph_unsafe in getattr(torch.ops.fusedrnn, name).default.tags
    }
    assert unsafe == {
        "embedding_bag_sparse_backward",
        "embedding_sparse_backward",
        "max_change_backward",
        "rnnt_labels",
        "rnnt_joint_loss",
        "rnnt_joint_loss_backward",
    }


class FirstDerivativeOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        return input.clone()

    @staticmethod
    def backward(ctx, grad):
        assert grad is None or not torch.is_grad_enabled() or not grad.any(), "cuDNN has no second derivative"
        return grad


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_second_derivative_goes_round_cudnn(calls, kind, monkeypatch):
    ours, stock = twins(3, 5, 2, kind=kind, bidirectional=True, batch_first=True)
    input = torch.randn(2, 4, 3)
    with torch.backends.cudnn.flags(enabled=False):
        expected = penalty_gradients(stock, input.double())
    op = getattr(torch, kind.lower())
    monkeypatch.setattr(torch, kind.lower(), lambda *args: tuple(map(FirstDerivativeOnly.apply, op(*args))))
    assert_matches(penalty_gradients(ours, input), expected)
    assert len(calls) == 1
