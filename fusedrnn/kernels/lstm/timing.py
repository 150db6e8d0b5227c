"""Launches one scan on a given plan, and nothing else, so that plans can be timed against each other."""

from collections.abc import Callable
from typing import cast

import torch

from fusedrnn.kernels.lstm.launch import backward_scan, forward_scan
from fusedrnn.kernels.lstm.passes import weights_of
from fusedrnn.kernels.lstm.records import ForwardResult
from fusedrnn.kernels.runtime.plan_choice import pinned
from fusedrnn.kernels.runtime.tiling import Plan
from fusedrnn.records.calls import Layer, ScanCall


def scan_to_time(call: ScanCall, forward_plan: Plan | None) -> Callable[[Plan], object]:
    """A function that runs a plan of the forward scan or, given forward's plan, of the backward scan."""
    given = cast(Layer, call.layer).take(call.inputs)
    with torch.no_grad():
        shared = weights_of(call, given)[0], call.flags, given.state_mask, call.options
    gates = given.input.new_zeros(
        len(given.parameters), call.steps, call.rows, len(given.parameters[0].weight_hh)
    )

    def forward(plan: Plan) -> ForwardResult:
        with torch.no_grad(), pinned([plan]):
            return forward_scan(gates, given.states[0], given.states[1], *shared)

    if forward_plan is None:
        return forward
    done = forward(forward_plan)

    def backward(plan: Plan) -> None:
        with torch.no_grad(), pinned([plan]):  # forward's results serve as their own gradients
            backward_scan(done.output, done.hidden, done.state, done.cell, done.saved, *shared)

    return backward
