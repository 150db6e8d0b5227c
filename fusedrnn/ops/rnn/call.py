"""The record into which every LSTM, GRU and RNN turns a call, and the checks that they share."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.ops.limits import autocast_dtype, threshold_scale
from fusedrnn.ops.plain_tensors import subclass_obstacle
from fusedrnn.ops.scan.buckets import Bucket, buckets_of
from fusedrnn.ops.scan.flags import window_bounds
from fusedrnn.ops.scan.layout import Layout, States
from fusedrnn.records.calls import GATES, Parameters
from fusedrnn.records.scan import CLIP_MODES, JOINT, NO_CLIP, SPLIT, ScanOptions


class StackCall(NamedTuple):
    """One call of a stack of layers."""

    layout: Layout
    hx: States | None  # as `layout.checked_state` takes it
    layers: list[list[Parameters]]  # for each layer, those of each direction
    options: dict[str, Any]  # from `options.in_use`
    training: bool = False
    dropout: float = 0.0  # between the layers
    reverse: bool = False  # of the first direction
    counts_for: Callable[[int, Tensor], Tensor] | None = None  # a layer's clip counts, on a tensor's device
    native_obstacle: str | None = None  # why PyTorch's own op cannot run it, whatever its options
    # `LSTMP` folds its delay into the batch, and so gives these in place of `lengths` and `grad_window`.
    flags: Tensor | None = None
    bounds: tuple[int, int] | None = None  # the `start` and `stop` of the `ScanOptions`
    decay: float = 1.0
    mode: str = "LSTM"  # a key of `GATES`

    def parameters(self) -> list[Tensor]:
        """In the order that PyTorch's own op takes them."""
        return [x for layer in self.layers for direction in layer for x in direction if x is not None]

    def subclass_obstacle(self) -> str | None:
        """Why no kernel may be given this call's tensors, if none may."""
        steps = self.flags, self.options.get("lengths"), self.options.get("reset")
        others = [x for x in (*(self.hx or ()), *steps) if isinstance(x, Tensor)]
        return subclass_obstacle(self.layout.data, *others, *self.parameters())

    def weight_count(self) -> int:
        return sum(x.numel() for x in self.parameters())

    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of the state and, in an LSTM, that of the cell."""
        first, leading = self.layers[0][0], (len(self.layers) * len(self.layers[0]), self.layout.rows)
        H = first.weight_hh.shape[0] // GATES[self.mode]
        R = H if first.weight_hr is None else first.weight_hh.shape[1]
        return ((*leading, R), (*leading, H)) if self.mode == "LSTM" else ((*leading, H),)

    def with_weights_dropped(self) -> "StackCall":
        """The call with `weight_dropout` already applied to its parameters."""
        options = dict(self.options)
        if not (p := options.pop("weight_dropout", None)):
            return self
        layers = [
            [each._replace(weight_hh=torch.dropout(each.weight_hh, p, True)) for each in layer]
            for layer in self.layers
        ]
        return self._replace(layers=layers, options=options)

    def buckets(self) -> list[Bucket]:
        """Natural gradient learns from the rows of a whole call, so it keeps them together."""
        return [] if "natural_gradient" in self.options else buckets_of(self.layout)

    def counts(self, layer: int, input: Tensor) -> Tensor | None:
        """The layer's clip counts [D, 2, 3], if this call adds to them."""
        # A transform may not write to a tensor from outside it, so under one nothing is counted.
        if self.counts_for is None or self.clip_mode() == NO_CLIP or torch_compat.under_transform():
            return None
        return self.counts_for(layer, input)

    def clip_mode(self) -> int:
        clips = "clip_threshold" in self.options or "zeroing_threshold" in self.options
        mode = CLIP_MODES.index(self.options.get("clip_mode", "joint")) if clips else NO_CLIP
        return JOINT if mode == SPLIT and self.mode != "LSTM" else mode  # one state has nothing to split

    def scan_options(self, backward_follows: bool) -> ScanOptions:
        """The thresholds act on the scaled gradient, so they take on `grad_scale`."""
        given, mode, scale = self.options, self.clip_mode(), 1.0
        if mode != NO_CLIP:
            name = "clip_threshold" if "clip_threshold" in given else "zeroing_threshold"
            scale = threshold_scale(name, given.get("grad_scale"), self.layout.data.device, backward_follows)
        start, stop = self.bounds or window_bounds(given.get("grad_window"), self.layout.steps)
        bptt_steps = given.get("bptt_steps", 0)
        # A user may give NumPy's integers, which Triton does not take. A tracer's sizes must stay symbolic.
        if not torch.compiler.is_compiling() and not isinstance(self.layout.steps, torch.SymInt):
            start, stop, bptt_steps = int(start), int(stop), int(bptt_steps)
        clip_threshold = scale * given.get("clip_threshold", math.inf)
        zeroing_threshold = scale * given.get("zeroing_threshold", math.inf)
        return ScanOptions(
            start, stop, self.reverse, bptt_steps, self.decay, mode, clip_threshold, zeroing_threshold
        )


def layer_name(mode: str) -> str:
    return "RNN" if mode.startswith("RNN") else mode


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """`to`, which takes microseconds even when it has nothing to do. None stays None."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def differentiable(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def check_input(input: Tensor, T: int, input_size: int) -> None:
    if input.shape[-1] != input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {input_size}, got {input.shape[-1]}"
        )
    if T == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")


def check_parameters(given: Parameters, inputs: int, H: int, R: int, mode: str = "LSTM") -> None:
    """The kernels trust these shapes, and a wrapper can assign a weight of any shape."""
    gates = GATES[mode] * H
    if given.weight_hr is None and R != H:
        raise RuntimeError(f"without weight_hr, weight_hh must be [4H, H], got {[gates, R]}")
    outputs = R if given.weight_hr is None else max(R, given.weight_hr.shape[0])
    shapes = (gates, inputs), (gates, R), (gates,), (gates,), (outputs, H), (outputs,), (3, H)
    for name, tensor, shape in zip(Parameters._fields, given, shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            name = "bias" if name == "bias_ih" and given.bias_hh is None else name
            raise RuntimeError(f"Expected {name} size {list(shape)}, got {list(tensor.shape)}")


def result_dtypes(
    input: Tensor, hx: States | None, parameters: Iterable[Tensor | None]
) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of the output and the state, and that of an LSTM's cell. This checks devices and dtypes."""
    dtype, device = input.dtype, input.device
    asked = None if dtype == torch.float64 else autocast_dtype(device)
    if not dtype.is_floating_point:
        raise RuntimeError(f"a recurrent layer needs floating-point input, got {dtype}")
    cell = hx[1] if hx is not None and len(hx) == 2 else None
    for kind, tensors in (("parameter", parameters), ("hidden", hx or ())):
        for x in tensors:
            if x is None or (x.dtype == dtype and x.device == device):
                continue
            if x.device != device:
                raise RuntimeError(
                    f"Input and {kind} tensors are not at the same device, "
                    f"found input tensor at {device} and {kind} tensor at {x.device}"
                )
            castable = asked is not None and x.is_floating_point() and x.dtype != torch.float64
            if not castable and not (x.dtype == torch.float32 and x is cell):
                raise RuntimeError(
                    f"Input and {kind} tensors are not the same dtype, "
                    f"found input tensor with {dtype} and {kind} tensor with {x.dtype}"
                )
    if asked is not None:
        return asked, torch.float32
    return dtype, dtype if cell is None else torch.promote_types(dtype, cell.dtype)
