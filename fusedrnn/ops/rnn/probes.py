"""Lets a rule, such as natural gradient's, work out a layer's parameters' gradients from its rows.

The layer runs on detached parameters, with a probe of zeros added to each product. A probe's gradient is
that of its product in each row. So no kernel knows of rules.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.ops.library import storing_program
from fusedrnn.records.calls import LayerInputs, Parameters
from fusedrnn.records.scan import FROZEN, SKIP, ScanOptions
from fusedrnn.reference.no_derivative import NoDerivative

_NO_DERIVATIVE = "a layer under NaturalGradient has no second derivative: call remove() to take one"


class Rows(NamedTuple):
    """Each is [D, N, width], at the N tokens that have a gradient. `reference.rnn.step` describes them."""

    grads: Sequence[Tensor]  # of the probes
    input: Tensor
    observed: Sequence[Tensor]


# Given the names of the `Parameters` that are wanted, a rule returns at least their gradients [D, ...].
GradientRule = Callable[[Rows, Collection[str]], dict[str, Any]]


def widths(mode: str, parameters: Parameters) -> list[int]:
    gates = parameters.weight_hh.shape[0]
    if parameters.weight_hr is not None:
        return [gates, parameters.weight_hr.shape[0]]
    return [gates] * (2 if mode == "GRU" else 1)


@torch_compat.outside_dynamo
def run(
    run_layer: Callable[[LayerInputs], list[Tensor]],
    rule: GradientRule,
    mode: str,
    given: LayerInputs,
    flags: Tensor | None,
    options: ScanOptions,
) -> list[Tensor]:
    """The last states and the output, as `run_layer(given)` returns them."""
    if storing_program():  # a program cannot hold the rule, so it gets the ordinary gradients
        return run_layer(given)
    (T, B, _), D, count = given.input.shape, len(given.parameters), len(given.states)
    window, seen = slice(options.start, options.stop), list[Tensor]()

    def finish(grads: Sequence[Tensor], wanted: Collection[str]) -> dict[str, Any]:
        live: Any = slice(None)
        if flags is not None:
            live = (flags[0, window] & (SKIP | FROZEN) == 0).flatten().nonzero()[:, 0]
        input, *observed = seen
        by_direction = [
            *grads,
            input.expand(D, -1, -1, -1),
            *(x.unflatten(2, (D, -1)).movedim(2, 0) for x in observed),
        ]
        rows = [x[:, window].flatten(1, 2)[:, live] for x in by_direction]
        if not torch_compat.backward_retains_graph():
            seen.clear()
        return rule(Rows(rows[: len(grads)], rows[len(grads)], rows[len(grads) + 1 :]), wanted)

    shapes = [(D, T, B, width) for width in widths(mode, given.parameters[0])]
    probes = _Probes.apply(finish, shapes, given.input.dtype, *(x for each in given.parameters for x in each))
    constants = [
        Parameters._make(None if x is None else x.detach() for x in each) for each in given.parameters
    ]
    input, *states = map(_differentiable_once, (given.input, *given.states))
    results = run_layer(LayerInputs(states, input, probes, given.state_mask, constants))
    seen += [x.detach() for x in (given.input, *results[count + 1 :])]
    return results[: count + 1]


def _differentiable_once(tensor: Tensor) -> Tensor:
    """A second derivative would lack the terms of the detached parameters, so it must raise."""
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(_without_derivative)
    return tensor


def _without_derivative(grad: Tensor | None, *anchors: Tensor) -> Tensor | None:
    if grad is None or not torch.is_grad_enabled():
        return grad
    return NoDerivative.apply(_NO_DERIVATIVE, grad, *anchors)


class _Probes(torch.autograd.Function):
    """Makes the probes, and has `finish` turn their gradients into those of each direction's `Parameters`."""

    @staticmethod
    def forward(
        ctx: Any, finish: Any, shapes: Any, dtype: torch.dtype, *parameters: Any
    ) -> tuple[Tensor, ...]:
        ctx.finish = finish
        return tuple(parameters[0].new_zeros((), dtype=dtype).expand(shape) for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wants, each = ctx.needs_input_grad[3:], len(Parameters._fields)
        places = [(Parameters._fields[index % each], index // each) for index in range(len(wants))]
        found = ctx.finish(grads, {name for (name, _), want in zip(places, wants, strict=True) if want})
        own = (found[name][d] if want else None for (name, d), want in zip(places, wants, strict=True))
        return None, None, None, *(_without_derivative(grad, *grads) for grad in own)
