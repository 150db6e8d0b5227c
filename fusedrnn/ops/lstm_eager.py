"""The short path to the kernels for eager training, where the host can take as long as they do.

`LSTMFunction` takes weights that autograd's own ops have stacked, and calls the registered ops. This Function
takes the parameters themselves and calls the ops' code directly, which spares the host their overhead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.lstm_types import LayerCall, Saved, Weights
from fusedrnn.ops import lstm
from fusedrnn.ops.lstm_forward import run_forward
from fusedrnn.ops.lstm_gradients import ordinary_gradients
from fusedrnn.ops.plain_tensors import is_plain
from fusedrnn.ops.stack_call import Parameters

_EACH = len(Parameters._fields)


def applies(sources: list[Tensor | None]) -> bool:
    """Whether `EagerLayer` may run a call.

    It saves other tensors than `LSTMFunction` does, and the two passes of activation checkpointing must save
    the same ones. So `LSTMFunction` runs wherever saved tensors have hooks.
    """
    return is_plain(sources) and not torch_compat.saved_tensor_hooks(True)


class EagerLayer(torch.autograd.Function):
    """`sources` is the input, the state, the cell, and each direction's `Parameters` in turn."""

    @staticmethod
    def forward(
        ctx: Any, backend: str, assemble: Callable[..., LayerCall], *sources: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        with torch_compat.below_autograd():
            call = assemble(*sources)
            output, state, cell, *saved = run_forward(call, backend, keep=True)
        ctx.backend, ctx.assemble, ctx.output_shape = backend, assemble, output.shape
        ctx.settings = call.options, call.flags, call.state_mask, call.counts
        ctx.save_for_backward(*saved, *call.weights, *sources)
        ctx.set_materialize_grads(False)
        return output, state, cell

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        gates, cells, states, *rest = ctx.saved_tensors
        weights, sources = Weights(*rest[: len(Weights._fields)]), rest[len(Weights._fields) :]
        input, state, cell, *parameters = sources
        call = LayerCall(input, state, cell, weights, *ctx.settings)
        _, _, *wants = ctx.needs_input_grad
        grads = lstm.with_zeros(call, ctx.output_shape, *given)
        if torch.is_grad_enabled() or lstm.is_batched(grads):
            return None, None, *lstm.through_reference(ctx.assemble, sources, grads, wants)

        wants_input, wants_state, wants_cell, *wants_parameters = wants
        wanted = [wants_input, wants_state, wants_cell, *_wanted_weights(wants_parameters)]
        # Naming the rule bypasses the registered op, which only plain gradients may do.
        rule = ordinary_gradients if is_plain(grads) else None
        saved = lstm.donated_if_last(Saved(gates, cells, states))
        with torch_compat.below_autograd():
            found = lstm.run_backward(call, grads, saved, wanted, ctx.backend, rule)
            grad_input, grad_state, grad_cell, *grad_weights = found
            by_parameter = _unstack(grad_weights, parameters, wants_parameters)
        return None, None, grad_input, grad_state, grad_cell, *by_parameter


def _wanted_weights(wants: list[bool]) -> list[bool]:
    """For each of the `Weights`, whether one of the parameters that went into it wants a gradient."""
    weight_ih, weight_hh, bias_ih, bias_hh, *rest = [any(wants[index::_EACH]) for index in range(_EACH)]
    return [weight_ih, weight_hh, bias_ih or bias_hh, *rest]


def _unstack(grad_weights: list[Any], parameters: list[Any], wants: list[bool]) -> list[Tensor | None]:
    """Each parameter's gradient, from those of the `Weights`."""
    weight_ih, weight_hh, bias, *rest = grad_weights
    first, biases = Parameters(*parameters[:_EACH]), (bias, bias)
    if bias is not None and first.bias_ih is not None and first.bias_hh is not None:
        # Two `.grad`s must not share memory, or clipping would scale it twice.
        biases = bias.expand(2, -1, -1).to(first.bias_ih.dtype, copy=True).unbind()
    stacked = weight_ih, weight_hh, *biases, *rest
    return [stacked[index % _EACH][index // _EACH] if want else None for index, want in enumerate(wants)]
