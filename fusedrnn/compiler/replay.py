"""Runs a record's calls on real tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.calls import Call, FunctionCall
from fusedrnn.compiler.signatures import Signature, tensors_in

Tensors = dict[int, Tensor]  # by their numbers in the record


def run_call(
    call: Call, tensors: Tensors, run: Callable[[Signature, Sequence[Tensor]], Any] = Signature.run
) -> None:
    """Add the call's results to `tensors`."""
    arguments = [tensors[number] for number in call.inputs]
    if call.grad_enabled or not (torch.is_grad_enabled() or torch.compiler.is_exporting()):
        results = tensors_in(run(call.signature, arguments))
    else:
        with torch.no_grad():
            results = tensors_in(run(call.signature, arguments))
        # A view that is made under no_grad passes no gradient, but claims to require one.
        results = [x if k in call.inputs else x.detach() for k, x in zip(call.outputs, results, strict=True)]
    tensors.update(zip(call.outputs, results, strict=True))


def replay(calls: Iterable[Call | FunctionCall], tensors: Tensors) -> None:
    """Run the calls under autograd, to any order of derivative."""
    for call in calls:
        if isinstance(call, Call):
            run_call(call, tensors)
        else:
            results = _Replayed.apply(call, tensors, *(tensors[number] for number in call.inputs))
            tensors.update(zip(call.outputs, results, strict=True))


class _Replayed(torch.autograd.Function):
    """A custom Function, rebuilt from its record."""

    @staticmethod
    def forward(ctx: Any, call: FunctionCall, tensors: Tensors, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(tensors[number].clone() for number in call.outputs)
        ctx.call, ctx.tensors = call, dict(tensors)
        ctx.save_for_backward(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        call = ctx.call
        given = zip((*call.outputs, *call.grad_outputs), (*ctx.saved_tensors, *grads), strict=True)
        tensors = ctx.tensors | dict(given)
        for each in call.backward:
            run_call(each._replace(grad_enabled=True), tensors)
        return None, None, *(tensors[number] for number in call.grad_inputs)
