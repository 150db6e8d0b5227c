"""Launches one scan on a given plan, and nothing else, so that plans can be timed against each other."""

from collections.abc import Callable

import torch

from fusedrnn.kernels.lstm.launch import backward_scan, forward_scan
from fusedrnn.kernels.runtime.plan_choice import pinned
from fusedrnn.kernels.runtime.tiling import Plan
from fusedrnn.lstm_types import ForwardResult, LayerCall


def scan_to_time(call: LayerCall, forward_plan: Plan | None) -> Callable[[Plan], object]:
    """A function that runs a plan of the forward scan or, given forward's plan, of the backward scan."""
    shared = call.weights, call.flags, call.state_mask, call.options
    gates = call.input.new_zeros(len(call.state), *call.input.shape[:2], call.weights.recurrent.shape[1])

    def forward(plan: Plan) -> ForwardResult:
        with torch.no_grad(), pinned([plan]):
            return forward_scan(gates, call.state, call.cell, *shared)

    if forward_plan is None:
        return forward
    done = forward(forward_plan)

    def backward(plan: Plan) -> None:
        with torch.no_grad(), pinned([plan]):  # forward's results serve as their own gradients
            backward_scan(done.output, done.hidden, done.state, done.cell, done.saved, *shared)

    return backward
