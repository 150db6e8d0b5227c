"""Compiles the equations of the GRU and the RNN, once for each size of layer.

A user's cell is recorded at every call, in case it has changed. Ours cannot change, so one graph serves every
T and B, with or without gradients, and `torch.compile` can take it for a constant.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.record import record
from fusedrnn.compiler.signatures import isolated
from fusedrnn.compiler.step import compile_step
from fusedrnn.ops.scan_buffers import GraphCall
from fusedrnn.ops.stack_call import GATES
from fusedrnn.reference import rnn as reference
from fusedrnn.reference.rnn import Operands
from fusedrnn.scan import ScanOptions

# For each of a graph's inputs: its place among the `Operands`, and whether the graph takes it transposed.
Places = tuple[tuple[int, bool], ...]

_RECORDED_ROWS = 2  # with a single row, the compiler could not tell the mask from a vector


def graph_call(
    mode: str, given: Operands, flags: Tensor | None, options: ScanOptions, dtype: torch.dtype
) -> tuple[GraphCall, Places]:
    """One direction of a layer, as a call of a compiled cell whose products take `dtype`."""
    sizes = int(given.weight_ih.shape[1]), int(given.weight_hh.shape[1])  # a trace makes tensors of sizes
    graph, places = _graph(mode, *sizes, given.bias_ih is not None, given.state_mask is not None)
    tensors: Any = given
    inputs = [tensors[place].T if transposed else tensors[place] for place, transposed in places]
    steps, rows, _ = given.input.shape
    return GraphCall(graph, inputs, flags, steps, rows, options, dtype), places


def as_reference(mode: str, places: Places, call: GraphCall, counts: Tensor | None) -> list[Tensor]:
    """With its first two arguments bound, this is the `Recompute` of what `graph_call` returned."""
    tensors = {
        Operands._fields[place]: tensor.T if transposed else tensor
        for (place, transposed), tensor in zip(places, call.inputs, strict=True)
    }
    return reference.rnn(mode, Operands(**tensors), call.flags, call.options, counts)


def _graph(mode: str, input_size: int, H: int, bias: bool, masked: bool) -> tuple[str, Places]:
    """Dynamo would trace through a cache, so it is this plain function that is marked as constant."""
    return _compile(mode, input_size, H, bias, masked)


torch_compat.constant_under_dynamo(_graph)


@functools.cache
def _compile(mode: str, input_size: int, H: int, bias: bool, masked: bool) -> tuple[str, Places]:
    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu", requires_grad=True)

    def work() -> tuple[str, Places]:
        B, gates = _RECORDED_ROWS, GATES[mode] * H
        given = Operands(
            state=empty(B, H),
            input=empty(1, B, input_size),
            weight_ih=empty(gates, input_size),
            weight_hh=empty(gates, H),
            bias_ih=empty(gates) if bias else None,
            bias_hh=empty(gates) if bias else None,
            state_mask=empty(B, H).detach() if masked else None,
        )
        step = functools.partial(reference.step, mode, given)
        recorded, closed_over = record(step, [given.state], [given.input], False)
        compiled = compile_step(recorded)
        tensors = {0: given.state, 1: given.input} | dict(zip(recorded.closed_over, closed_over, strict=True))
        place_of = {id(tensor): place for place, tensor in enumerate(given)}
        places = ((place_of[id(tensors[number])], form == "transposed") for number, form in compiled.bindings)
        return compiled.graph, tuple(places)

    return isolated(work)
