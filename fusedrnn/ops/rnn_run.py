"""Runs one layer of a GRU or an RNN, on the reference or as a compiled cell."""

import functools

import torch
from torch import Tensor

from fusedrnn.dispatch.backend import TRITON_LIKE_CUDNN, with_products_in
from fusedrnn.ops import rnn_graph, scan_trials
from fusedrnn.ops.layout import States
from fusedrnn.ops.scan import run_graph
from fusedrnn.ops.stack_call import StackCall, cast, check_parameters, differentiable, result_dtypes
from fusedrnn.reference import rnn as reference
from fusedrnn.reference.rnn import Operands
from fusedrnn.scan import SKIP, ScanOptions


def run_layer(
    backend: str,
    call: StackCall,
    options: ScanOptions,
    flags: Tensor | None,
    dtype: torch.dtype,
    layer: int,
    input: Tensor,
    hx: States,
) -> tuple[Tensor, States]:
    (state,), H = hx, hx[0].shape[-1]
    for parameters in call.layers[layer]:
        check_parameters(parameters, input.shape[-1], H, H, call.mode)
    if flags is not None and layer == 0 and "lengths" in call.options:
        # A NaN in the padding would reach the weights' gradients. Later layers get zeros there already.
        input = input.masked_fill((flags[0] & SKIP != 0).unsqueeze(2), 0)
    counts = call.counts(layer, input)

    states, outputs = [], []
    for direction, parameters in enumerate(call.layers[layer]):
        weight_hh, state_mask = parameters.weight_hh, None
        if dropout := call.options.get("weight_dropout"):
            weight_hh = torch.dropout(weight_hh, dropout, True)
        if dropout := call.options.get("recurrent_dropout"):
            state_mask = torch.dropout(state.new_ones(state.shape[1:], dtype=torch.float32), dropout, True)
        biases = parameters.bias_ih, parameters.bias_hh
        last_state, output = _run_direction(
            backend,
            call.mode,
            Operands(state[direction], input, parameters.weight_ih, weight_hh, *biases, state_mask),
            None if flags is None else flags[direction],
            options._replace(reverse=direction == 1),
            None if counts is None else counts[direction, 0],
            dtype,
        )
        states.append(cast(last_state, dtype))
        outputs.append(cast(output, dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2), (torch.stack(states),)


def _run_direction(
    backend: str,
    mode: str,
    given: Operands,
    flags: Tensor | None,
    options: ScanOptions,
    counts: Tensor | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The last state [B, H] and the output [T, B, H]."""
    if backend == "reference" or given.input.shape[1] == 0:  # the kernels need at least one row
        return reference.rnn(mode, given, flags, options, counts)
    operands = dtype if backend == "triton" else torch.float32  # the CPU rounds them as it packs them
    call, places = rnn_graph.graph_call(mode, given, flags, options, operands)
    recompute = functools.partial(rnn_graph.as_reference, mode, places)
    backend = TRITON_LIKE_CUDNN if backend == "triton" else with_products_in(dtype, backend)
    return list(run_graph(call, backend, counts, recompute))


def passes(call: StackCall, backward: bool) -> bool:
    """Whether the Triton kernels can be trusted with this call, and with a backward pass if `backward`."""
    layout, (dtype, _) = call.layout, result_dtypes(call.layout.data, call.hx, call.layers[0][0])
    backward = backward or differentiable(layout.data, *(call.hx or ()), *call.parameters())
    # The check reads only the sizes and dtypes of a call's tensors, so one element stands in for each.
    input = layout.data.new_empty(()).expand(int(layout.steps), int(layout.rows), 1)
    state = torch.empty((), dtype=torch.float32, device=input.device, requires_grad=backward)
    flagged = layout.packed is not None or "lengths" in call.options or "reset" in call.options
    flags, state_mask = state if flagged else None, state if "recurrent_dropout" in call.options else None
    # The layers after the first all have the same sizes, and so do a layer's two directions.
    for (weight_ih, weight_hh, bias_ih, bias_hh, *_), *_ in call.layers[:2] if layout.rows else ():
        with torch.inference_mode(False), torch.set_grad_enabled(backward):
            given = Operands(state, input, weight_ih, weight_hh, bias_ih, bias_hh, state_mask)
            sample, _ = rnn_graph.graph_call(call.mode, given, flags, call.scan_options(False), dtype)
            if not scan_trials.passes(sample, TRITON_LIKE_CUDNN):
                return False
        input = cast(input, dtype)
    return True
