"""A call as a Python loop under autograd: the reference of our layers, and every second derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.expressions import Source
from fusedrnn.compiler.interpret import Interpreter
from fusedrnn.ops.scan import graphs
from fusedrnn.records.calls import ScanCall
from fusedrnn.reference import rnn, scan


def run(call: ScanCall, counts: Tensor | None) -> list[Tensor]:
    """A user's step runs from its graph, since the step itself may have changed or be long gone."""
    if call.layer is not None:
        return rnn.layer(call, counts)
    graph, T, B = graphs.parse(call.step), call.steps, call.rows
    if (step := graph.step) is None:
        raise RuntimeError("this program's compiled cell has no second derivative: export it again")
    leading = {"state": (B,), "sequence": (B,), "step": (T, B)}
    tensors = [
        x.float().contiguous().view(*leading.get(kind, (1,)), width)
        for x, (kind, width) in zip(call.inputs, graph.inputs, strict=True)
    ]
    # A matrix that the step detaches is an input of its own, and its tensor may well require a gradient.
    tensors = [
        x.detach() if kind == "constant matrix" else x
        for x, (kind, _) in zip(tensors, graph.inputs, strict=True)
    ]
    count, timed = len(graph.new_states), graphs.timed_inputs(call.step)

    def interpreted(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        given = dict(enumerate(tensors)) | dict(enumerate(states)) | dict(zip(timed, inputs, strict=False))
        values = Interpreter(step, {Source("input", k): x for k, x in given.items()}, B)
        return [values.row(row) for row in step.results]

    inputs = [tensors[k] for k in timed] or [tensors[0].new_empty(T, B, 0)]
    flags = None if call.flags is None else call.flags.view(T, B)
    return scan.scan(interpreted, tensors[:count], inputs, flags, call.options, counts)


def gradients(
    call: ScanCall, counts: Tensor | None, grads: Sequence[Tensor | None], wanted: Sequence[bool]
) -> Sequence[Tensor]:
    """Gradients that can be differentiated again, or that are taken under `vmap`."""
    return _gradients(lambda *inputs: run(call._replace(inputs=inputs), counts), call.inputs, grads, wanted)


def _gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> Sequence[Tensor]:
    """Run `function(*inputs)` again, and return the gradient of each input that is wanted."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # A copy of its own keeps each input's gradient to this call, even where one descends from another.
        copies = [x.clone() for x in inputs]
        live = [
            (x, grad.reshape(x.shape).to(x.dtype))
            for x, grad in zip(function(*copies), grads, strict=True)
            if grad is not None and x.requires_grad
        ]
        chosen = [x for x, want in zip(copies, wanted, strict=True) if want]
        if not (live and chosen):
            return [torch.zeros_like(x) for x in chosen]
        outputs, upstream = zip(*live, strict=True)
        return torch.autograd.grad(
            outputs, chosen, upstream, create_graph=create_graph, materialize_grads=True
        )


def with_second_derivative(
    function: Callable[..., Sequence[Tensor]], results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The same `results`, of an op that has only a first derivative. `function(*inputs)` gives them too."""
    return _SecondDerivative.apply(function, len(results), *results, *inputs)


class _SecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors[:count])  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2 + len(grads) :]
        if not torch.is_grad_enabled():
            return None, None, *grads, *[None] * len(wanted)
        found = iter(_gradients(ctx.function, ctx.saved_tensors, grads, wanted))
        return None, None, *[None] * len(grads), *(next(found) if want else None for want in wanted)
