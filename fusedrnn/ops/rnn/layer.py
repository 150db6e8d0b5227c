"""Turns one layer of an LSTM, a GRU or an RNN into a call of the scan, and runs that."""

import itertools

import torch
from torch import Tensor

from fusedrnn.dispatch.backend import with_products_in
from fusedrnn.ops.rnn import probes
from fusedrnn.ops.rnn.call import StackCall, cast, check_parameters, differentiable, result_dtypes
from fusedrnn.ops.scan import op
from fusedrnn.ops.scan.layout import States
from fusedrnn.records.calls import Layer, LayerInputs, Parameters, ScanCall
from fusedrnn.records.scan import ScanOptions


def run_layer(
    backend: str,
    call: StackCall,
    options: ScanOptions,
    flags: Tensor | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    layer: int,
    input: Tensor,
    hx: States,
) -> tuple[Tensor, States]:
    """`dtypes` is from `result_dtypes`."""
    for parameters in call.layers[layer]:
        check_parameters(parameters, input.shape[-1], hx[-1].shape[-1], hx[0].shape[-1], call.mode)
    # Only Triton takes 16-bit tensors. The CPU rounds a product's operands as it packs them.
    wide = torch.float64 if dtypes[0] == torch.float64 else torch.float32
    dtype, state_dtype = dtypes if backend == "triton" else (wide, wide)
    directions, state_mask = _with_dropouts(call, call.layers[layer], hx[0])
    given = LayerInputs([cast(x, state_dtype) for x in hx], cast(input, dtype), (), state_mask, directions)
    backend, counts = with_products_in(dtypes[0], backend), call.counts(layer, input)

    def run(given: LayerInputs) -> list[Tensor]:
        step, (T, B, _) = Layer.of(call.mode, given).text(), input.shape
        return list(op.run(ScanCall(step, given.flat(), flags, T, B, options, dtype, backend), counts))

    if _is_probed(call, layer):
        results = probes.run(run, call.options["natural_gradient"][layer], call.mode, given, flags, options)
    else:
        results = run(given)
    state, *cell, output = results
    return cast(output, dtypes[0]), (cast(state, dtypes[0]), *(cast(x, dtypes[1]) for x in cell))


def _is_probed(call: StackCall, layer: int) -> bool:
    return "natural_gradient" in call.options and any(differentiable(*each) for each in call.layers[layer])


def _with_dropouts(
    call: StackCall, directions: list[Parameters], state: Tensor
) -> tuple[list[Parameters], Tensor | None]:
    """The parameters after `weight_dropout`, and the mask of `recurrent_dropout`."""
    on_weights, on_state = call.options.get("weight_dropout"), call.options.get("recurrent_dropout")
    if not (on_weights or on_state):
        return directions, None
    # A seed fixes the order of the draws: an LSTM makes each for both directions at once.
    dropped, masks = [], []
    for group in [directions] if call.mode == "LSTM" else [[each] for each in directions]:
        weights = [each.weight_hh for each in group]
        if on_weights and len(group) == 1:
            weights = [torch.dropout(weights[0], on_weights, True)]
        elif on_weights:
            weights = list(torch.dropout(torch.stack(weights), on_weights, True).unbind())
        dropped += [
            Parameters(each[0], weight, *each[2:]) for each, weight in zip(group, weights, strict=True)
        ]
        if on_state:
            ones = state.new_ones(len(group), *state.shape[1:], dtype=torch.float32)
            masks.append(torch.dropout(ones, on_state, True))
    return dropped, None if not masks else masks[0] if len(masks) == 1 else torch.cat(masks)


def passes_check(call: StackCall, T: int, B: int, backward: bool) -> bool:
    """Whether the Triton kernels can be trusted with this call at these sizes, and with its backward pass."""
    data, used = call.layout.data, call.options
    backward = backward or differentiable(data, *(call.hx or ()))
    # The check reads only the dtypes of a call's states and input, and whether it has flags and a mask.
    dtypes = result_dtypes(data, call.hx, call.layers[0][0])
    input, state = [data if dtype == data.dtype else data.new_empty(0, dtype=dtype) for dtype in dtypes]
    ragged = call.layout.packed is not None or "lengths" in used
    flags = state if ragged or "reset" in used or call.flags is not None else None
    states = [state, state] if call.mode == "LSTM" else [state]
    state_mask = state if "recurrent_dropout" in used else None
    options = call.scan_options(False).within(T)
    for layer, directions in enumerate(call.layers):
        backward = backward or differentiable(*itertools.chain(*directions))
        own_probes = [input] * len(probes.widths(call.mode, directions[0])) if _is_probed(call, layer) else []
        given = LayerInputs(states, input, own_probes, state_mask, directions)
        step = Layer.of(call.mode, given).text()
        if not op.passes_check(
            ScanCall(step, given.flat(), flags, T, B, options, dtypes[0], "triton"), backward
        ):
            return False
    return True
