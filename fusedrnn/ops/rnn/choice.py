"""Describes a `StackCall` to `dispatch.backend.choose`. Running a call and `explain` both come here."""

import functools
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence

from fusedrnn import torch_compat
from fusedrnn.dispatch import autotune, backend, gpu, plans
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.options import OPTIONS
from fusedrnn.ops.rnn import layer, short
from fusedrnn.ops.rnn.call import StackCall, layer_name, result_dtypes
from fusedrnn.ops.rnn.rule import native_is_as_fast
from fusedrnn.ops.rnn.stacking import run
from fusedrnn.ops.scan.layout import layout_of
from fusedrnn.records.calls import Parameters

_MOST_TIMED_STEPS = 256  # by then the fixed cost of a call hardly counts


def choose(call: StackCall, *, cell: bool = False) -> backend.Choice:
    """With `cell` the call is `LSTMCell`'s, which PyTorch's own cell op keeps but for short inference."""
    input, obstacle = call.layout.data, call.native_obstacle
    if call.options and (lacking := [name for name in call.options if not OPTIONS[name].native]):
        kind = "cell" if cell else layer_name(call.mode)
        obstacle = obstacle or f"PyTorch's own {kind} has no {' or '.join(lacking)}"
    device = input.device
    on_gpu = device.type == gpu.DEVICE_TYPE
    is_short = not on_gpu and short.applies(call)
    return backend.choose(
        device,
        input.dtype,
        native_obstacle=obstacle,
        kernel_obstacle=call.subclass_obstacle(),
        transformed=torch_compat.under_transform(),
        prefer_native=not is_short and (cell or native_is_as_fast(call, on_gpu)),
        timed_winner=functools.partial(_timed_winner, call) if on_gpu and not cell else None,
        # Activation checkpointing's two passes differ in grad mode, and must draw the same dropout masks.
        # So where PyTorch's op could take over, a faulty backward kernel must rule out our forward in both.
        passes_check=functools.partial(_passes_check, call, call.training and not obstacle),
    )


def _passes_check(call: StackCall, backward: bool) -> bool:
    layout, data, options = call.layout, call.layout.data, call.options
    # Each bucket may get tiles of its own.
    sizes = [(steps, rows.stop - rows.start) for rows, steps in call.buckets()]
    sizes = sizes or [(int(layout.steps), int(layout.rows))]

    def check() -> bool:
        return all(layer.passes_check(call, steps, rows, backward) for steps, rows in sizes if rows)

    if "grad_window" in options or call.flags is not None or torch.jit.is_tracing():
        return check()
    # Describing each layer's scan takes long, so a call that is like an earlier one gets the same verdict.
    tensors = [(x.dtype, x.requires_grad) for x in (data, *(call.hx or ()))]
    weights = [(x.shape, x.dtype, x.requires_grad) for x in call.parameters()]
    modes = backward, torch.is_grad_enabled(), autocast_dtype(data.device), layout.packed is None
    on_gradients = call.bounds, options.get("clip_mode"), options.get("bptt_steps")
    settings = call.mode, len(call.layers), call.decay, *on_gradients
    key = *sizes, data.device, *tensors, *weights, modes, settings, *options
    return plans.remembered(key, data.device, check)


def _timed_winner(call: StackCall) -> str | None:
    """Time the whole stack on PyTorch's own op and on our kernels, once for each class of shape.

    Training and inference are told apart by `module.training`. Going by the grad mode could give the two
    passes of activation checkpointing different back ends.
    """
    input, first, packed = call.layout.data, call.layers[0][0], call.layout.packed is not None
    result_dtypes(input, call.hx, first)  # a wrong device or dtype must raise now, and not spoil the timing
    T, B = min(call.layout.steps, _MOST_TIMED_STEPS), call.layout.rows
    device, cast = input.device, autocast_dtype(input.device)
    sizes = 1 << (T - 1).bit_length(), 1 << (B - 1).bit_length(), input.shape[-1], *first.weight_hh.shape
    stack = first.weight_hr is not None, first.bias_ih is not None, len(call.layers), len(call.layers[0])
    settings = call.training, packed, input.dtype, cast, *gpu.precisions(), torch.backends.cudnn.enabled

    def cases() -> autotune.Cases:
        # The timed call shares the weights' memory, but not their gradients. It has no dropout.
        layers = [[_detached(direction, call.training) for direction in each] for each in call.layers]
        ones = torch.ones(T, B, input.shape[-1], device=device, dtype=input.dtype)
        lengths = torch.linspace(T, (T + 1) // 2, B, device="cpu").long()
        layout = layout_of(pack_padded_sequence(ones, lengths) if packed else ones, False, call.mode)
        sample = StackCall(layout, hx=None, layers=layers, options={}, mode=call.mode)
        autocast = torch.autocast(device.type, cast, enabled=cast is not None)

        def step(name: str) -> None:
            with autocast, torch.set_grad_enabled(call.training):
                output = run(name, sample)[0]
            if call.training:
                output = output.data if packed else output
                torch.autograd.grad(output, sample.parameters(), torch.ones_like(output))

        with autocast:
            names = ("native", "triton") if _passes_check(sample, call.training) else ()
        # A tie goes to the first, PyTorch's own op, which a later process need not check or compile.
        return {name: functools.partial(step, name) for name in names}

    return autotune.winner(device, (call.mode.lower(), *sizes, *stack, *settings), cases) if B else None


def _detached(parameters: Parameters, requires_grad: bool) -> Parameters:
    copies: Any = [None if x is None else x.detach().requires_grad_(requires_grad) for x in parameters]
    return Parameters(*copies)
