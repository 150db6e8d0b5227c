"""What `dispatch.plans` needs to check and time the hand-written LSTM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fusedrnn.dispatch import gpu, plans, self_check
from fusedrnn.dispatch.backend import BackendError, launchers, requested
from fusedrnn.dispatch.self_check import Draw
from fusedrnn.ops.scan import as_loop, pieces
from fusedrnn.ops.scan.flags import step_flags
from fusedrnn.records import scan
from fusedrnn.records.calls import Layer, LayerInputs, Parameters, ScanCall


class _Variant(NamedTuple):
    """Together with the launch plans, this decides which binaries a layer runs."""

    layer: Layer
    shapes: tuple[torch.Size, ...]  # of one direction's parameters
    device: torch.device
    dtype: torch.dtype
    narrow_state: bool  # the state, the cell and the peepholes have the input's 16 bits
    flagged: bool
    clip_mode: int
    backward: bool


def passes(call: ScanCall, backward: bool) -> bool:
    """Whether the kernels can be trusted with this call. If so, its scans now get the fastest sound plans.

    A module in training mode asks about `backward` even if the call saves nothing, and so runs other code.
    """
    parameters = call.inputs[-len(cast(Layer, call.layer).parameters) :]
    may_infer = backward and not (torch.is_grad_enabled() and any(x.requires_grad for x in parameters))
    return _settles(call, backward) and (not may_infer or _settles(call, backward=False))


def _settles(call: ScanCall, backward: bool) -> bool:
    backward = backward and call.options.start < call.options.stop  # an empty window saves nothing
    layer, state, rows = cast(Layer, call.layer), call.inputs[0], int(call.rows)
    shapes = tuple([x.shape for x in call.inputs[-len(layer.parameters) :]])
    if torch.jit.is_tracing():  # it makes tensors of sizes
        shapes = tuple(torch.Size(map(int, shape)) for shape in shapes)
    narrow, flagged = state.dtype.itemsize == 2, call.flags is not None
    variant = _Variant(
        layer, shapes, state.device, call.dtype, narrow, flagged, call.options.clip_mode, backward
    )
    if narrow and pieces.piece_steps(call) < call.steps:  # inference would run in pieces, with a wide state
        if plans.settle(_Kernel(variant._replace(narrow_state=False, backward=False)), rows) is None:
            return False
    plan = plans.settle(_Kernel(variant), rows)
    if plan is not None and backward:
        plan = plans.settle(_Kernel(variant, plan), rows * call.options.windows().number)
    return plan is not None


def check_in_graph(call: ScanCall, backward: bool) -> None:
    """One compiled or exported graph serves every B, so `auto` checks as the op runs."""
    if call.inputs[0].device.type == gpu.DEVICE_TYPE and requested() == "auto" and call.rows:
        if not _settles(call, backward):
            raise BackendError(
                "every LSTM kernel failed its check on this card, and a compiled graph has no other path: "
                "compile it under FUSEDRNN_BACKEND=reference, or run the LSTM uncompiled"
            )


class _Kernel(NamedTuple):
    """A `plans.Kernel`: the forward scan or, given that one's plan, the backward scan."""

    variant: _Variant
    forward_plan: Any = None

    @property
    def device(self) -> torch.device:
        return self.variant.device

    @property
    def name(self) -> str:
        return "LSTM backward" if self.forward_plan else "LSTM forward"

    def problem(self, rows: int) -> Any:
        variant, backward = self.variant, self.forward_plan is not None
        gates, R = variant.shapes[1]
        sizes = variant.layer.directions, rows, gates // 4, R, "weight_hr" in variant.layer.parameters
        clip_mode = variant.clip_mode if backward else scan.NO_CLIP
        return launchers("triton", "lstm.launch").problem_of(backward, *sizes, variant.dtype, clip_mode)

    def fault(self, plan: Any) -> str | None:
        # These rows fill every group of programs, and give one group a second batch tile.
        rows = plan.groups * plan.tiles.BLOCK_B + 1

        def trial(draw: Draw) -> Sequence[Tensor]:
            call = _draw_call(self.variant, plans.CHECKED_STEPS, rows, draw)
            if not draw.oracle:
                return self._work(call, draw)(plan)
            results = as_loop.run(call._replace(dtype=torch.float64), None)
            leaves = [x for x in call.inputs if x.requires_grad]
            return draw.gradients(results, leaves) if self.forward_plan else results

        return self_check.difference(trial, self.device, self.variant.dtype)

    def timed_work(self, rows: int) -> Callable[[Any], object]:
        steps = plans.timed_steps(self.variant.layer.directions * rows * self.variant.shapes[1][0])
        draw = Draw(self.device, self.variant.dtype, oracle=False)
        return self._work(_draw_call(self.variant, steps, rows, draw), draw)

    def _work(self, call: ScanCall, draw: Draw) -> Callable[[Any], Sequence[Tensor]]:
        """A function that runs this pass on a given plan, and returns its results or its gradients."""
        kernel, wanted = launchers("triton", "lstm.passes"), [x.requires_grad for x in call.inputs]

        def forward(plan: Any, count: int | None = 3) -> Sequence[Tensor]:
            with plans.pinned(plan), torch.no_grad():
                return kernel.forward(call, self.variant.backward)[:count]

        if self.forward_plan is None:
            return forward
        state, cell, output, *saved = forward(self.forward_plan, count=None)
        upstream = draw.upstream([state, cell, output])

        def backward(plan: Any) -> Sequence[Tensor]:
            with plans.pinned(plan), torch.no_grad():
                _, *grads = kernel.backward(call, upstream, saved, wanted, last=False)
                return kernel.by_input(call, grads, wanted)

        return backward


def _draw_call(variant: _Variant, T: int, B: int, draw: Draw) -> ScanCall:
    layer, ((_, inputs), (gates, R), *_) = variant.layer, variant.shapes
    D, wide = layer.directions, not variant.narrow_state

    def parameter(name: str, shape: torch.Size) -> Tensor:
        return draw.normal(*shape, deviation=shape[1] ** -0.5 if name.startswith("weight") else 0.5)

    given = LayerInputs(
        states=[draw.normal(D, B, width, deviation=0.5, wide=wide) for width in (R, gates // 4)],
        input=draw.normal(T, B, inputs),
        probes=(),
        state_mask=2.0 * (draw.uniform(D, B, R) < 0.5).float() if layer.masked else None,
        parameters=[
            Parameters(**{k: parameter(k, x) for k, x in zip(layer.parameters, variant.shapes, strict=True)})
            for _ in range(D)
        ],
    )
    flags = None
    if variant.flagged:
        lengths = T - torch.arange(B, device=draw.device) % plans.CHECKED_STEPS
        flags = step_flags(given.input, lengths, draw.uniform(T, B) < 0.1, [d == 1 for d in range(D)])
    threshold = 0.5 if variant.clip_mode == scan.VALUE else R**0.5  # about a gradient's own size
    stop = T if variant.backward else 0
    options = scan.ScanOptions(0, stop, clip_mode=variant.clip_mode, clip_threshold=threshold)
    return ScanCall(layer.text(), given.flat(), flags, T, B, options, variant.dtype, "triton")
