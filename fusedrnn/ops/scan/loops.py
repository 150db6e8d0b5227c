"""Hands a generated loop, and the large products around it, to a back end."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.expressions import POSITIONS, Source
from fusedrnn.compiler.masks import MASKS
from fusedrnn.compiler.schedule.loops import NUMBERS, BoundLoop
from fusedrnn.dispatch.backend import CPU_IN_BFLOAT16, launchers
from fusedrnn.ops.scan import loop_trials
from fusedrnn.ops.scan.buffers import Buffers, constants, dense, flags_with_cuts
from fusedrnn.records.calls import ScanCall
from fusedrnn.records.loops import Carry, Columns, Direction
from fusedrnn.records.scan import Matmul, Windows

_ENOUGH_ROWS = 64  # with this many, a CPU gains nothing from more windows side by side


def on_cpu(call: ScanCall) -> bool:
    """The CPU's engine skips padding, runs directions and windows together, and can write over a buffer."""
    return call.backend != "triton"


def matmul_of(call: ScanCall) -> Matmul:
    if not on_cpu(call):
        return functools.partial(launchers("triton", "scan").matmul, like=call.tf32_like)
    return functools.partial(launchers("cpu", "scan").matmul, bfloat16=call.backend == CPU_IN_BFLOAT16)


def windows_of(call: ScanCall, bound: BoundLoop) -> Windows | None:
    """The windows that a backward loop runs side by side, counted from its first step."""
    if not call.options.bptt_steps or not on_cpu(call) or bound.loop.strips is not None or bound.loop.narrow:
        return None
    origin, length, number = call.options.windows()
    joined = -(-number // -(-_ENOUGH_ROWS // call.rows))  # the masks make the cuts inside a joined window
    if joined >= number:
        return None
    return Windows(origin - call.options.start, length * joined, -(-number // joined))


def run_loop(
    directions: Sequence[Buffers],
    carried: Sequence[Tensor | None],
    shared: dict[Source, Tensor],
    backward: bool = False,
    windows: Windows | None = None,
) -> list[Tensor]:
    """Run a schedule's loop from these states or their gradients, and return those that it ends with.

    Args:
        carried: each is None for zeros, or has the elements of [B, width], or of a layer's [D, B, width].
        shared: step buffers in which the directions lie side by side.
    """
    first, D = directions[0], len(directions)
    call, bound, steps = first.call, first.schedule.loop, first.stop - first.start
    like, carries = call.inputs[0], list[Carry]()
    for x, (_, width) in zip(carried, first.schedule.graph.inputs, strict=False):
        shape = (D, call.rows, width) if call.layer else (call.rows, width)
        initial = x if x is None else dense(x, torch.float32, shape)
        carries.append(Carry(initial, like.new_empty(*shape, dtype=torch.float32)))

    by_strips = on_cpu(call) and bound.loop.strips is not None

    def given(d: int, source: Source) -> Any:
        if source.role == "carry":
            initial, final = carry = carries[source.number]
            return carry if D == 1 else Carry(None if initial is None else initial[d], final[d])
        if source == MASKS and on_cpu(call) and bound.loop.narrow:
            return first.in_window(flags_with_cuts(call))
        if source.role == POSITIONS:
            return torch.arange(source.number, dtype=torch.float32, device=call.inputs[0].device)
        if source in shared:
            return shared[source] if D == 1 else Columns(shared[source], d * shared[source].shape[2] // D)
        if source == NUMBERS:
            return constants(bound.numbers, call.inputs[0].device)
        return directions[d].in_place(source) if by_strips else directions[d][source]

    runs = [
        Direction(
            [source and given(d, source) for source in bound.sources],
            [matrix.view_of(tensors[Source("input", matrix.input)]) for matrix in bound.matrices],
            tensors.call.options.reverse != backward,
        )
        for d, tensors in enumerate(directions)
    ]
    masks = bound.sources.index(MASKS) if MASKS in bound.sources else None
    if on_cpu(call) and bound.loop.narrow:  # with no product it is no layer's, and so has one direction
        launchers("cpu", "scan.narrow").run_narrow(bound.loop, *runs, steps, call.rows, masks)
    elif by_strips:
        for each in runs:
            launchers("cpu", "scan").run_strips(bound.loop, each, steps, call.rows)
    elif on_cpu(call):
        bfloat16 = call.backend == CPU_IN_BFLOAT16
        launchers("cpu", "scan").run_loops(bound.loop, runs, steps, call.rows, masks, windows, bfloat16)
    else:
        run = loop_trials.trusted(call, first.schedule)
        for each in runs:
            _run_alone(run, call, bound, each, steps)
    return [carry.final for carry in carries]


def _run_alone(run: Any, call: ScanCall, bound: BoundLoop, direction: Direction, steps: int) -> None:
    """Triton's kernels and the interpreter take one direction, and a contiguous tensor for each buffer."""
    tensors, copies = [], []
    for given, buffer, source in zip(direction.tensors, bound.loop.buffers, bound.sources, strict=True):
        if isinstance(given, Carry):
            initial = torch.zeros_like(given.final) if given.initial is None else given.initial
            tensor = torch.stack([initial.view(call.rows, -1)] * 2)
            copies.append((given.final, tensor[steps % 2]))
        elif isinstance(given, Columns) and source is not None:
            part = given.tensor.narrow(2, given.start, buffer.width)
            tensor = part.new_empty(part.shape) if source.role == "output" else part.contiguous()
            copies += [(part, tensor)] * (source.role == "output")
        tensors.append(tensor if isinstance(given, Carry | Columns) else given)
    run(bound.loop, tensors, direction.matrices, steps, call.rows, direction.reverse, call.dtype)
    for target, result in copies:
        target.copy_(result)
