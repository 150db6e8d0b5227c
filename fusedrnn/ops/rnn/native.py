"""The "native" back end: PyTorch's own recurrent ops, which run cuDNN or oneDNN where they can."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.rnn.call import StackCall, cast, result_dtypes
from fusedrnn.ops.scan.layout import States
from fusedrnn.records.calls import GATES, Parameters, State


def torch_op(
    mode: str,
    input: Tensor,
    hx: States,
    weights: list[Tensor] | tuple[Tensor, ...],
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    packed: PackedSequence | None = None,
) -> tuple[Tensor, ...]:
    """The one call of `torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`, on checked arguments of one dtype."""
    op, state = getattr(torch, mode.lower()), hx if mode == "LSTM" else hx[0]
    # cuDNN keeps what backward needs only in training mode, which differs in nothing else but dropout.
    # A trace must not depend on the grad mode.
    training = training or (torch.is_grad_enabled() and not torch.jit.is_tracing())
    if packed is not None:
        return op(input, packed.batch_sizes, state, weights, bias, layers, dropout, training, bidirectional)
    return op(input, state, weights, bias, layers, dropout, training, bidirectional, batch_first)


def run(call: StackCall, hx: States, weights: list[Tensor]) -> tuple[Tensor, States]:
    """PyTorch's op, with our dtypes for the results. `weights` is `call.parameters()`."""
    layout, first = call.layout, call.layers[0][0]
    if first.bias_ih is not None and first.bias_hh is None:  # `functional.lstm` has one layer and one bias
        weights = [x for x in first._replace(bias_hh=torch.zeros_like(first.bias_ih)) if x is not None]
    stack = first.bias_ih is not None, len(call.layers), call.dropout, call.training, len(call.layers[0]) == 2

    def op(input: Tensor, hx: States, *weights: Tensor) -> Any:
        if input.is_cuda:
            hx, weights = tuple(x.contiguous() for x in hx), _in_one_buffer(weights, call)
        return torch_op(call.mode, input, hx, weights, *stack, layout.batch_first, layout.packed)

    input = layout.data.flip(0) if call.reverse else layout.data
    output, *state = _in_one_dtype(op, input, hx, weights, sixteen_bits=input.is_cuda)
    return output.flip(0) if call.reverse else output, tuple(state)


def lstm_cell(input: Tensor, hx: State, given: Parameters) -> Any:
    """`torch.lstm_cell`, with our dtypes for the results."""
    weights = [given.weight_ih, given.weight_hh, given.bias_ih, given.bias_hh]
    return _in_one_dtype(torch.lstm_cell, input, hx, weights, sixteen_bits=False)


def _in_one_dtype(
    op: Callable[..., tuple[Tensor, ...]], input: Tensor, hx: States, weights: list[Any], sixteen_bits: bool
) -> tuple[Tensor, ...]:
    """Call an op that has one dtype for everything. If `hx` has a cell, so has the last result.

    That dtype is the cell's or, with `sixteen_bits`, the one that autocast asks for. The casts are made here
    because autocast itself gives cuDNN float16 even when it was asked for bfloat16.
    """
    autocasting = autocast_dtype(input.device) is not None and input.dtype != torch.float64
    if input.dtype == hx[0].dtype == hx[-1].dtype == weights[0].dtype and not autocasting:
        return op(input, hx, *weights)
    dtype, cell_dtype = result_dtypes(input, hx, weights)
    working = dtype if autocasting and sixteen_bits else cell_dtype
    with torch.autocast(input.device.type, enabled=False):
        hx = tuple(cast(x, working) for x in hx)
        *results, last = op(cast(input, working), hx, *[cast(weight, working) for weight in weights])
    return *(cast(result, dtype) for result in results), cast(last, cell_dtype if len(hx) == 2 else dtype)


def _in_one_buffer(weights: tuple[Tensor, ...], call: StackCall) -> tuple[Tensor, ...]:
    """The weights as cuDNN wants them. It would pack any others itself, and warn at every call.

    A module's own parameters are in one buffer already. Those that dropout, a parametrization or a cast has
    just made are not, and nor are the arguments of `functional.lstm`.
    """
    traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
    subclassed = any(type(weight) not in (Tensor, torch.nn.Parameter) for weight in weights)
    if traced or subclassed or torch_compat.under_transform():
        return weights  # these may have no memory of their own
    if len({weight.untyped_storage().data_ptr() for weight in weights}) == 1 or not _cudnn_takes(weights):
        return weights
    return _PackForCudnn.apply(call, *weights)


def _cudnn_takes(weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    if any(weight.dtype != first.dtype or weight.device != first.device for weight in weights):
        return False  # PyTorch's op will name the one that differs
    if first.dtype == torch.bfloat16:  # PyTorch's op gives this dtype to cuDNN 9.13 and later, from Ampere on
        recent = torch.backends.cudnn.enabled and (torch.backends.cudnn.version() or 0) >= 91300
        return (
            recent and torch.version.hip is None and torch.cuda.get_device_capability(first.device) >= (8, 0)
        )
    return torch.backends.cudnn.is_acceptable(first)


class _PackForCudnn(torch.autograd.Function):
    """Copies of the weights, in one buffer of cuDNN's layout."""

    @staticmethod
    def forward(ctx: Any, call: StackCall, *weights: Tensor) -> tuple[Tensor, ...]:
        # PyTorch repoints the tensors that it is given. `.data` makes tensors that the caller does not share.
        copies = [weight.data.contiguous() for weight in weights]
        torch_compat.flatten_for_cudnn_(
            copies, call.mode, GATES[call.mode], len(call.layers), len(call.layers[0])
        )
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grads
