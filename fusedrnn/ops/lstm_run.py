"""Runs one layer of an LSTM, on the reference or on our kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.dispatch.backend import with_products_in
from fusedrnn.lstm_types import LayerCall, State, Weights
from fusedrnn.ops import lstm, lstm_eager
from fusedrnn.ops.stack_call import (
    Parameters,
    StackCall,
    cast,
    check_parameters,
    differentiable,
)
from fusedrnn.scan import ScanOptions


def run_layer(
    backend: str,
    call: StackCall,
    options: ScanOptions,
    flags: Tensor | None,
    dtype: torch.dtype,
    layer: int,
    input: Tensor,
    hx: State,
) -> tuple[Tensor, State]:
    state, cell = hx
    for parameters in call.layers[layer]:
        check_parameters(parameters, input.shape[-1], cell.shape[-1], state.shape[-1])
    # The weights will take the input's dtype, and the peepholes the cell's. The back ends other than
    # Triton get everything in float32.
    wide = torch.promote_types(dtype, torch.float32)
    input_dtype, state_dtype = (dtype, cell.dtype) if backend == "triton" else (wide, wide)
    sources = [cast(input, input_dtype), cast(state, state_dtype), cast(cell, state_dtype)]
    sources += [tensor for direction in call.layers[layer] for tensor in direction]
    assemble = functools.partial(_assemble, options, flags, call.counts(layer, input))

    dropouts = {name: p for name, p in call.options.items() if name.endswith("_dropout")}
    rule = call.options["natural_gradient"][layer] if "natural_gradient" in call.options else None
    keep = differentiable(*sources)
    backend = with_products_in(dtype, backend)
    if backend != "reference" and keep and not dropouts and rule is None and lstm_eager.applies(sources):
        output, last_state, last_cell = lstm_eager.EagerLayer.apply(backend, assemble, *sources)
    else:
        output, last_state, last_cell, *_ = lstm.apply(backend, assemble(*sources, **dropouts), keep, rule)
    return cast(output, dtype), (cast(last_state, dtype), cast(last_cell, cell.dtype))


def _assemble(
    options: ScanOptions,
    flags: Tensor | None,
    counts: Tensor | None,
    input: Tensor,
    state: Tensor,
    cell: Tensor,
    *parameters: Any,
    weight_dropout: float | None = None,
    recurrent_dropout: float | None = None,
) -> LayerCall:
    """Stack the parameters, which come one direction after the other, and draw the dropout masks."""
    count, wide = len(Parameters._fields), torch.promote_types(input.dtype, torch.float32)
    by_kind: Any = [parameters[index::count] for index in range(count)]
    each = Parameters(*by_kind)
    recurrent = _stacked(each.weight_hh)
    if weight_dropout:
        recurrent = torch.dropout(recurrent, weight_dropout, True)
    weights = Weights(
        input=cast(_stacked(each.weight_ih), input.dtype),
        recurrent=cast(recurrent, input.dtype),
        bias=cast(_total_bias(each.bias_ih, each.bias_hh), wide),
        projection=cast(_stacked(each.weight_hr), input.dtype),
        projection_bias=cast(_stacked(each.bias_hr), wide),
        peephole=cast(_stacked(each.peephole), cell.dtype),
    )
    state_mask = None
    if recurrent_dropout:
        state_mask = torch.dropout(state.new_ones(state.shape, dtype=torch.float32), recurrent_dropout, True)
    return LayerCall(input, state, cell, weights, options, flags, state_mask, counts)


def _stacked(tensors: Any) -> Any:
    if tensors[0] is None:
        return None
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _total_bias(first: Any, second: Any) -> Tensor | None:
    """The sum of two biases, each given for every direction, in float32 or wider.

    After a plain sum their two `.grad`s can share one buffer, which clipping or a second backward pass then
    changes twice. In 16 bits the cast on the way back gives each its own, and otherwise the negation does.
    """
    if first[0] is None or second[0] is None:
        return _stacked(second if first[0] is None else first)
    casts_may_change = torch.compiler.is_compiling() or torch_compat.any_autocast_enabled()
    if first[0].dtype.itemsize == second[0].dtype.itemsize == 2 and not casts_may_change:
        return torch.cat([*first, *second]).view(2, len(first), -1).sum(0, dtype=torch.float32)
    wide = torch.promote_types(first[0].dtype, torch.float32)
    return cast(_stacked(first), wide) - _stacked(second).neg()
