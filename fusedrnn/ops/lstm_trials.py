"""What `dispatch.plans` needs to check and time the LSTM's Triton kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import scan
from fusedrnn.dispatch import gpu, plans, self_check
from fusedrnn.dispatch.backend import BackendError, launchers, requested
from fusedrnn.dispatch.self_check import Draw
from fusedrnn.lstm_types import LayerCall, State, Weights
from fusedrnn.ops import lstm
from fusedrnn.ops.flags import step_flags
from fusedrnn.ops.library import register
from fusedrnn.ops.stack_call import StackCall, differentiable, result_dtypes


class KernelVariant(NamedTuple):
    """Together with the launch plans, this decides which binaries a layer runs.

    Exported programs store it as a list of integers, so a new field goes last, and has a default.
    """

    input_size: int
    directions: int
    H: int
    R: int
    projection_rows: int  # R + P, or zero
    backward: int  # this field and the later ones, apart from `clip_mode`, are truth values
    bias: int
    flags: int
    projection_bias: int
    peephole: int
    state_mask: int
    clip_mode: int
    narrow_state: int = False  # the state, the cell and the peepholes have the input's 16 bits


def _variants(call: StackCall) -> tuple[list[KernelVariant], torch.dtype]:
    """Each layer's variant, and the dtype of the products."""
    dtype, cell_dtype = result_dtypes(call.layout.data, call.hx, call.layers[0][0])
    flags = call.flags is not None or call.layout.packed is not None
    variants, backward = [], differentiable(call.layout.data, *(call.hx or ()))
    for layer in call.layers:
        first, backward = layer[0], backward or any(differentiable(*direction) for direction in layer)
        variant = KernelVariant(  # under torch.jit.trace sizes are tensors, hence each `int`
            input_size=int(first.weight_ih.shape[1]),
            directions=len(layer),
            H=int(first.weight_hh.shape[0]) // 4,
            R=int(first.weight_hh.shape[1]),
            projection_rows=0 if first.weight_hr is None else int(first.weight_hr.shape[0]),
            backward=backward,
            bias=first.bias_ih is not None or first.bias_hh is not None,
            flags=flags or "lengths" in call.options or "reset" in call.options,
            projection_bias=first.bias_hr is not None,
            peephole=first.peephole is not None,
            state_mask="recurrent_dropout" in call.options,
            clip_mode=call.clip_mode(),
            narrow_state=cell_dtype.itemsize == 2,
        )
        variants.append(variant)
    return variants, dtype


def passes(call: StackCall, backward: bool) -> bool:
    """Whether the kernels can be trusted with this call, and with a backward pass if `backward`."""
    layout, (variants, dtype) = call.layout, _variants(call)
    if backward:
        variants += [variant._replace(backward=True) for variant in variants if not variant.backward]
    windows = call.scan_options(False).within(int(layout.steps)).windows().number
    return all(ready(variant, layout.data.device, dtype, int(layout.rows), windows) for variant in variants)


def ready(variant: KernelVariant, device: torch.device, dtype: torch.dtype, rows: int, windows: int) -> bool:
    """Whether the kernels can be trusted with this call. If so, its scans now get the fastest sound plans."""
    if not rows:
        return True
    plan = plans.settle(_Kernel(variant, device, dtype), rows)
    if plan is not None and variant.backward:
        plan = plans.settle(_Kernel(variant, device, dtype, plan), rows * windows)
    return plan is not None


class _Kernel(NamedTuple):
    """A `plans.Kernel`: the forward scan or, given that one's plan, the backward scan."""

    variant: KernelVariant
    device: torch.device
    dtype: torch.dtype
    forward_plan: Any = None

    @property
    def name(self) -> str:
        return "LSTM backward" if self.forward_plan else "LSTM forward"

    def problem(self, rows: int) -> Any:
        variant, backward = self.variant, self.forward_plan is not None
        sizes = variant.directions, rows, variant.H, variant.R, variant.projection_rows > 0
        clip_mode = variant.clip_mode if backward else scan.NO_CLIP
        return launchers("triton", "lstm.launch").problem_of(backward, *sizes, self.dtype, clip_mode)

    def fault(self, plan: Any, rows: int) -> str | None:
        # These rows fill every group of programs, and give one group a second batch tile.
        rows = min(rows, plan.groups * plan.tiles.BLOCK_B + 1)

        def trial(draw: Draw) -> Sequence[Tensor]:
            call = _draw_call(self.variant, plans.CHECKED_STEPS, rows, draw)
            with plans.pinned(self.forward_plan or plan, plan):
                results = lstm.apply(requested(), call, keep=bool(self.variant.backward))[:3]
                leaves = [x for x in call.differentiable() if x is not None]
                return draw.gradients(results, leaves) if self.forward_plan else results

        return self_check.difference(trial, self.device, self.dtype)

    def timed_work(self, rows: int) -> Any:
        steps = plans.timed_steps(self.variant.directions * rows * 4 * self.variant.H)
        call = _draw_call(self.variant, steps, rows, Draw(self.device, self.dtype, oracle=False))
        return launchers("triton", "lstm.timing").scan_to_time(call, self.forward_plan)


def _draw_call(variant: KernelVariant, T: int, B: int, draw: Draw) -> LayerCall:
    D, H, R, outputs = variant.directions, variant.H, variant.R, variant.projection_rows

    def matrix(rows: int, columns: int) -> Tensor:
        return draw.normal(D, rows, columns, deviation=columns**-0.5)

    def vectors(*shape: int, wide: bool = not variant.narrow_state) -> Tensor:
        return draw.normal(D, *shape, deviation=0.5, wide=wide)

    input, state, cell = draw.normal(T, B, variant.input_size), vectors(B, R), vectors(B, H)
    weights = Weights(
        input=matrix(4 * H, variant.input_size),
        recurrent=matrix(4 * H, R),
        bias=vectors(4 * H, wide=True) if variant.bias else None,
        projection=matrix(outputs, H) if outputs else None,
        projection_bias=vectors(outputs, wide=True) if variant.projection_bias else None,
        peephole=vectors(3, H) if variant.peephole else None,
    )
    flags = None
    if variant.flags:
        lengths = T - torch.arange(B, device=draw.device) % plans.CHECKED_STEPS
        flags = step_flags(input, lengths, draw.uniform(T, B) < 0.1, [d == 1 for d in range(D)])
    state_mask = 2.0 * (draw.uniform(D, B, R) < 0.5).float() if variant.state_mask else None
    threshold = 0.5 if variant.clip_mode == scan.VALUE else R**0.5  # about a gradient's own size
    options = scan.ScanOptions(
        0, T if variant.backward else 0, clip_mode=variant.clip_mode, clip_threshold=threshold
    )
    return LayerCall(input, state, cell, weights, options, flags, state_mask)


def check_when_run(backend: str, call: StackCall, hx: State) -> State:
    """Under `torch.compile` one graph serves every B, so `auto` puts its check into the graph."""
    state, cell = hx
    if backend == "triton" and state.device.type == gpu.DEVICE_TYPE and requested() == "auto":
        (variants, dtype), options = _variants(call), call.scan_options(False)
        for variant in variants:
            fields = [int(field) for field in variant]
            # Adding the op's zero makes the scan depend on the check, and so run after it.
            state = state + _check_op(
                state.detach(), dtype, fields, options.start, options.stop, options.bptt_steps
            )
    return state, cell


def _check(
    state: Tensor, dtype: torch.dtype, layer: list[int], start: int, stop: int, bptt_steps: int
) -> Tensor:
    windows = scan.ScanOptions(start, stop, bptt_steps=bptt_steps).windows().number
    if not ready(KernelVariant(*layer), state.device, dtype, state.shape[1], windows):
        raise BackendError(
            "every LSTM kernel failed its check on this card, and a compiled graph has no other path: "
            "compile it under FUSEDRNN_BACKEND=reference, or run the LSTM uncompiled"
        )
    return state.new_zeros(())


_check_op = register("lstm_check", _check, lambda state, *_: state.new_empty(()), waits_for_device=True)
