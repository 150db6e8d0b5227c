"""The fixed rule by which `auto` picks between PyTorch's own op and our kernels, where both can run a call.

Our call costs more to set up, and a CPU call repays that in three ways: by many steps, by large weights,
or by many gates to compute. The table was fitted with `benchmarks/sweep.py`, on AVX2 and AVX-512 together.
"""

import math
from typing import NamedTuple

import torch

from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.rnn.call import StackCall


class _Enough(NamedTuple):
    """How much of each would repay the set-up alone. Shares of them add up."""

    steps: float
    weights: float  # of one layer and direction
    gates: float  # of one layer and direction, over all tokens


# By what PyTorch would run, and by whether a backward pass may follow.
_ENOUGH = {
    ("oneDNN", False): _Enough(96, math.inf, 2**24),
    ("oneDNN", True): _Enough(128, 2**19, 2**20),
    ("a loop over gates", False): _Enough(12, 2**20, 2**20),
    ("a loop over gates", True): _Enough(5, 2**20, 2**17),
    ("an RNN's loop", False): _Enough(32, 2**20, 2**17),
    ("an RNN's loop", True): _Enough(16, 2**20, 2**17),
}
_PACKED_COST = 2  # padding the input and packing the output double the set-up


def native_is_as_fast(call: StackCall, on_gpu: bool) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # a test would tie the graph to these sizes
        return False
    layout, first = call.layout, call.layers[0][0]
    if on_gpu:  # for a projection or packed input, cuDNN has no persistent kernel
        return first.weight_hr is None and layout.packed is None

    ragged = layout.packed is not None and len(layout.data) < layout.steps * layout.rows
    # oneDNN has only the plain LSTM. Under autocast we give it float32, which our bfloat16 soon overtakes.
    fused = call.mode == "LSTM" and first.weight_hr is None and not ragged
    if fused and autocast_dtype(layout.data.device) != torch.bfloat16:
        peer = "oneDNN"
    else:
        peer = "an RNN's loop" if call.mode.startswith("RNN") else "a loop over gates"
    # Activation checkpointing's two passes differ in grad mode, and must draw the same dropout masks.
    enough = _ENOUGH[peer, torch.is_grad_enabled() or bool(call.dropout) or "weight_dropout" in call.options]
    weights = call.weight_count() / (len(call.layers) * len(call.layers[0]))
    gates = layout.steps * layout.rows * len(first.weight_hh) / (2 if ragged else 1)
    gain = layout.steps / enough.steps + weights / enough.weights + gates / enough.gates
    return bool(gain < (1 if layout.packed is None else _PACKED_COST))
