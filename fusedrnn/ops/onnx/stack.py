"""A stack of LSTM, GRU or RNN layers for ONNX: its own node where that can express a layer, else a scan."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.ops.onnx import scan as onnx_scan
from fusedrnn.ops.onnx.export import ExportError, refuse_torchscript
from fusedrnn.ops.options import OPTIONS
from fusedrnn.ops.rnn.call import StackCall, cast, check_parameters, layer_name
from fusedrnn.ops.scan.layout import States
from fusedrnn.records.calls import GATES, Parameters
from fusedrnn.records.scan import SKIP
from fusedrnn.reference import rnn

# PyTorch's gates in ONNX's order, which is i, o, f, g for an LSTM and update, reset, new for a GRU.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}
_PEEPHOLE_ORDER = (0, 2, 1)


def check(call: StackCall) -> None:
    """Raise if the call cannot be exported."""
    options = " or ".join(name for name in call.options if not OPTIONS[name].native)
    refuse_torchscript(options or "a layer that PyTorch's own op does not run")
    if call.layout.packed is not None:
        raise ExportError("ONNX has no packed input. Pass the padded input and lengths")
    if call.dropout or any(OPTIONS[name].changes_output == "in training" for name in call.options):
        raise ExportError("the layer is in training mode and has dropout. Call eval() first")


def run_layer(
    call: StackCall,
    flags: Tensor | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    layer: int,
    input: Tensor,
    hx: States,
) -> tuple[Tensor, States]:
    """As on a CPU, 16-bit layers compute in float32."""
    wide, directions = torch.promote_types(dtypes[0], torch.float32), []
    for given in call.layers[layer]:
        check_parameters(given, input.shape[-1], hx[-1].shape[-1], hx[0].shape[-1], call.mode)
        directions.append(Parameters._make(cast(x, wide) for x in given))
    # ONNX Runtime has the recurrent nodes only for float32.
    has_node = wide == torch.float32 and directions[0].weight_hr is None
    run = _as_node if has_node and call.decay == 1 and "reset" not in call.options else _as_scans
    output, (state, *cell) = run(call, directions, flags, cast(input, wide), [cast(x, wide) for x in hx])
    return cast(output, dtypes[0]), (cast(state, dtypes[0]), *(cast(x, dtypes[1]) for x in cell))


def _as_node(
    call: StackCall, directions: list[Parameters], flags: Tensor | None, input: Tensor, hx: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    (T, B, _), (D, _, H), order = input.shape, hx[0].shape, _GATE_ORDER[call.mode]

    def stacked(name: str, order: Sequence[int]) -> Tensor:
        tensors = [getattr(each, name) for each in directions]
        blocks = [input.new_zeros(GATES[call.mode] * H) if x is None else x for x in tensors]
        return torch.stack([torch.cat([x.chunk(len(order))[k] for k in order]) for x in blocks])

    live = None if flags is None else flags[0] & SKIP == 0
    lengths = None if live is None else live.long().sum(0)
    inputs = [
        input,
        stacked("weight_ih", order),
        stacked("weight_hh", order),
        torch.cat([stacked("bias_ih", order), stacked("bias_hh", order)], 1),
        None if lengths is None else lengths.clamp(min=1).int(),
        *hx,
    ]
    if directions[0].peephole is not None:
        inputs.append(stacked("peephole", _PEEPHOLE_ORDER).flatten(1))
    direction = "bidirectional" if D == 2 else "reverse" if call.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": H, "direction": direction}
    if call.mode == "GRU":
        attributes["linear_before_reset"] = 1
    elif call.mode != "LSTM":
        attributes["activations"] = ["Relu" if call.mode == "RNN_RELU" else "Tanh"] * D
    shapes = [(T, D, B, H), *(x.shape for x in hx)]
    output, *finals = torch.onnx.ops.symbolic_multi_out(
        layer_name(call.mode), inputs, attributes, dtypes=[input.dtype] * len(shapes), shapes=shapes
    )
    output = torch.cat(output.unbind(1), 2)
    if live is None or lengths is None:
        return output, finals
    # ONNX does not say what the padding gets, nor the state of a row with no steps.
    finals = [torch.where(lengths[:, None] > 0, last, first) for first, last in zip(hx, finals, strict=True)]
    return torch.where(live[:, :, None], output, 0.0), finals


def _as_scans(
    call: StackCall, directions: list[Parameters], flags: Tensor | None, input: Tensor, hx: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    runs = []
    for d, given in enumerate(directions):
        step = functools.partial(_step, rnn.Cell(call.mode, given, decay=call.decay))
        states, sequence = [x[d] for x in hx], F.linear(input, given.weight_ih, given.bias_ih)
        own_flags = None if flags is None else flags[d]
        runs.append(onnx_scan.scan(step, states, [sequence], own_flags, call.reverse or d == 1))
    *finals, outputs = zip(*runs, strict=True)
    return torch.cat(outputs, 2), [torch.stack(each) for each in finals]


def _step(cell: rnn.Cell, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The input has already been multiplied by `weight_ih`, for all steps at once."""
    done = rnn.advance(cell, states, inputs[0])
    return [*done.states, done.output]
