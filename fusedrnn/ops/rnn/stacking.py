"""Runs a `StackCall` on the back end that was chosen."""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.onnx import stack as onnx_stack
from fusedrnn.ops.plain_tensors import is_plain
from fusedrnn.ops.rnn import layer, native, short
from fusedrnn.ops.rnn.call import StackCall, differentiable, result_dtypes
from fusedrnn.ops.scan import as_loop
from fusedrnn.ops.scan.buckets import Bucket, run_buckets
from fusedrnn.ops.scan.flags import step_flags
from fusedrnn.ops.scan.layout import Layout, States, run_stack
from fusedrnn.records.calls import Parameters, zero_states

_ONNX = "onnx"  # in place of a back end


def run(backend: str, call: StackCall) -> tuple[Any, Any]:
    """The output and the tuple of final states, in the form of the caller's input."""
    layout, parameters = call.layout, call.parameters()
    hx = None if call.hx is None else layout.checked_state(call.hx, call.state_shapes())
    # The TorchScript exporter knows PyTorch's own op. The other exporter gets the same nodes on any back end.
    if onnx_export.is_running() and not (backend == "native" and torch.jit.is_tracing()):
        onnx_stack.check(call)
        return layout.results(*_by_layer(_ONNX, call, hx))
    if backend == "native":
        return layout.results(*_native(call.with_weights_dropped(), hx))
    if backend == "cpu" and short.applies(call):
        result_dtypes(layout.data, hx, parameters)  # these two raise for a bad dtype and a bad `grad_window`
        call.scan_options(False)
        reset = layout.checked_reset(call.options.get("reset"))
        if results := short.prepare(call)(layout.data, hx, reset, parameters):
            return layout.results(*results)
    if buckets := call.buckets():
        return layout.results(*_in_buckets(backend, call.with_weights_dropped(), hx, buckets))
    return layout.results(*_by_layer(backend, call, hx))


def _by_layer(backend: str, call: StackCall, hx: States | None) -> tuple[Tensor, States]:
    layout, parameters = call.layout, call.parameters()
    dtypes = result_dtypes(layout.data, hx, parameters)
    hx = hx or zero_states(layout.data, call.state_shapes(), dtypes[1])
    input, lengths, reset = layout.time_major(call.options.get("lengths"), call.options.get("reset"))
    reverse = [False, True] if len(call.layers[0]) == 2 else [call.reverse]
    flags = step_flags(input, lengths, reset, reverse) if call.flags is None else call.flags
    if backend == _ONNX:
        run_layer = functools.partial(onnx_stack.run_layer, call, flags, dtypes)
    else:
        options = call.scan_options(differentiable(input, *hx, *parameters))
        run_layer = functools.partial(layer.run_layer, backend, call, options, flags, dtypes)
    output, state = run_stack(run_layer, len(call.layers), input, hx, call.dropout)
    return layout.from_time_major(output), state


def _native(call: StackCall, hx: States | None) -> tuple[Tensor, States]:
    """The reference takes the second derivative that cuDNN lacks, unless cuDNN has drawn dropout masks."""
    data, parameters = call.layout.data, call.parameters()
    hx = hx or zero_states(data, call.state_shapes(), result_dtypes(data, None, ())[1])
    output, state = native.run(call, hx, parameters)
    drops = call.dropout and len(call.layers) > 1
    if drops or not (data.is_cuda and output.requires_grad and is_plain([data, *parameters])):
        return output, state

    def on_reference(*tensors: Tensor) -> list[Tensor]:
        data, *rest = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
        own = iter(rest[len(state) :])
        layers = [
            [Parameters._make(x if x is None else next(own) for x in y) for y in z] for z in call.layers
        ]
        twin = call._replace(layout=call.layout._replace(data=data), layers=layers)
        output, finals = _by_layer("reference", twin, tuple(rest[: len(state)]))
        return [output, *finals]

    output, *finals = as_loop.with_second_derivative(on_reference, [output, *state], [data, *hx, *parameters])
    return output, tuple(finals)


def _in_buckets(
    backend: str, call: StackCall, hx: States | None, buckets: list[Bucket]
) -> tuple[Any, States]:
    def run_bucket(layout: Layout, hx: States | None) -> tuple[list[Any], States]:
        output, state = _by_layer(backend, call._replace(layout=layout), hx)
        return [output], state

    (output,), state = run_buckets(run_bucket, buckets, call.layout, hx, batch_axis=1)
    return output, state
