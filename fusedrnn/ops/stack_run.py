"""Runs a `StackCall` on the back end that was chosen."""

import functools
from typing import Any

import torch

from fusedrnn.ops import (
    lstm,
    lstm_run,
    lstm_trials,
    onnx_export,
    onnx_stack,
    rnn_run,
    stack_native,
    stack_short,
)
from fusedrnn.ops.buckets import Bucket, run_buckets
from fusedrnn.ops.flags import step_flags
from fusedrnn.ops.layout import Layout, States, run_stack
from fusedrnn.ops.stack_call import StackCall, cast, differentiable, result_dtypes


def run(backend: str, call: StackCall) -> tuple[Any, Any]:
    """The output and the tuple of final states, in the form of the caller's input."""
    layout, parameters = call.layout, call.parameters()
    hx: Any = None if call.hx is None else layout.checked_state(call.hx, call.state_shapes())
    # The TorchScript exporter knows PyTorch's own op. The other exporter gets the same nodes on any back end.
    to_onnx = onnx_export.is_running() and not (backend == "native" and torch.jit.is_tracing())
    if to_onnx:
        onnx_stack.check(call)
    elif backend == "native":
        hx = _zero_state(call, result_dtypes(layout.data, None, ())[1]) if hx is None else hx
        return layout.results(*stack_native.run(call, hx, parameters))

    dtype, cell_dtype = result_dtypes(layout.data, hx, parameters)
    if backend == "cpu" and stack_short.applies(call):
        reset = layout.checked_reset(call.options.get("reset"))
        call.scan_options(False)  # this raises for a bad `grad_window`
        if results := stack_short.prepare(call)(layout.data, hx, reset, parameters):
            return layout.results(*results)
    if buckets := call.buckets():
        return layout.results(*_in_buckets(backend, call.with_weights_dropped(), hx, buckets))

    hx = _zero_state(call, cell_dtype) if hx is None else hx
    if call.mode == "LSTM":
        hx = hx[0], cast(hx[1], cell_dtype)
        if torch.compiler.is_compiling() and not to_onnx:
            hx = lstm_trials.check_when_run(backend, call, hx)
    input, lengths, reset = layout.time_major(call.options.get("lengths"), call.options.get("reset"))
    reverse = [False, True] if len(call.layers[0]) == 2 else [call.reverse]
    flags = step_flags(input, lengths, reset, reverse) if call.flags is None else call.flags
    if to_onnx:
        run_layer = functools.partial(onnx_stack.run_layer, call, flags, dtype)
    else:
        options = call.scan_options(differentiable(input, *hx, *parameters))
        layers: Any = lstm_run if call.mode == "LSTM" else rnn_run
        run_layer = functools.partial(layers.run_layer, backend, call, options, flags, dtype)
    output, state = run_stack(run_layer, len(call.layers), input, hx, call.dropout)
    return layout.results(layout.from_time_major(output), state)


def _in_buckets(
    backend: str, call: StackCall, hx: States | None, buckets: list[Bucket]
) -> tuple[Any, States]:
    def run_bucket(layout: Layout, hx: States | None) -> tuple[list[Any], States]:
        output, state = run(backend, call._replace(layout=layout, hx=hx))
        return [output.data], state

    (output,), state = run_buckets(run_bucket, buckets, call.layout, hx, batch_axis=1)
    return output, state


def _zero_state(call: StackCall, dtype: torch.dtype) -> States:
    like, shapes = call.layout.data, call.state_shapes()
    if call.mode == "LSTM":
        return lstm.zero_state(like, shapes[0], shapes[1], dtype)
    return (like.new_zeros(shapes[0], dtype=dtype),)
