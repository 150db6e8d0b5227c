"""Records the backward pass of each custom `autograd.Function` in a step.

A Function is no call of PyTorch, so the recorder sees only the calls inside its `forward`. It is found
afterwards, as the `grad_fn` of their results. Its `backward` then runs on placeholders too, at every call of
the scan, so that a slope that is annealed there cannot go stale.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.calls import FunctionCall
from fusedrnn.compiler.capture.recorder import Recorder
from fusedrnn.compiler.errors import Line, Unsupported


def function_calls(recorder: Recorder, made: list[tuple[Tensor, Line]]) -> list[FunctionCall]:
    """One for each Function that has returned some of the tensors `made`."""
    by_node: dict[Any, tuple[dict[int, Tensor], Line]] = {}
    for tensor, line in made:
        if isinstance(tensor.grad_fn, BackwardCFunction):
            outputs, _ = by_node.setdefault(tensor.grad_fn, ({}, line))
            outputs[tensor.output_nr] = tensor
    calls = []
    for node, (outputs, line) in by_node.items():
        recorder.noted_nodes.add(id(node))
        try:
            calls.append(_function_call(recorder, node, outputs, line))
        except Unsupported as failure:
            raise failure.at(line) from None
    return calls


def check_all_noted(recorder: Recorder) -> None:
    """A Function is missed if `forward` did not make its result, or made it under `enable_grad`."""
    for placeholder in recorder.placeholders:
        node = placeholder.grad_fn
        if isinstance(node, BackwardCFunction) and id(node) not in recorder.noted_nodes:
            name = type(node).__name__.removesuffix("Backward")
            raise Unsupported(f"{name} returns a tensor that its forward did not make without gradients")


def _function_call(recorder: Recorder, node: Any, outputs: dict[int, Tensor], line: Line) -> FunctionCall:
    name = node.name().removesuffix("Backward")
    # A real tensor that `forward` filled in place, such as `zeros_like(x)`, has become a placeholder.
    outputs = {
        k: x if id(x) in recorder.closed_over else recorder.replaced.get(id(x), x) for k, x in outputs.items()
    }
    if any(id(output) in recorder.read for output in outputs.values()):
        # Run once, its backward would get the sum over the steps, which differs if it clips, say.
        raise Unsupported(f"{name} returns a tensor that is the same at all steps; apply it before the scan")
    forward, recorder.calls = recorder.calls, []
    with torch_compat.unrecorded_no_grad():
        grads = [
            recorder.placeholder(recorder.spec_of(outputs[k]))
            if k in outputs
            else torch.zeros(other.shape, dtype=other.dtype, device=recorder.device)
            for k, other in enumerate(torch_compat.outputs_of(node))
        ]
        returned = recorder.run_python(node.apply, *grads)
        # Autograd saves a result as a detached copy, through which a second derivative must still pass.
        saved = (
            x for x in node.saved_tensors if x is not None and x.grad_fn is node and x.output_nr in outputs
        )
        same = {recorder.number_of(x): recorder.number_of(outputs[x.output_nr]) for x in saved}
    calls = (call._replace(inputs=tuple(same.get(k, k) for k in call.inputs)) for call in recorder.calls)
    backward = tuple(calls)
    recorder.calls = forward

    returned = returned if isinstance(returned, tuple) else (returned,)
    wanted = [grad for grad, needed in zip(returned, node.needs_input_grad, strict=False) if needed]
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    given = [(edge, grad) for edge, grad in zip(edges, wanted, strict=True) if grad is not None]
    return FunctionCall(
        inputs=tuple(recorder.number_of(_tensor_at(recorder, edge, name)) for edge, _ in given),
        outputs=tuple(map(recorder.number_of, outputs.values())),
        grad_outputs=tuple(recorder.number_of(grads[k]) for k in outputs),
        backward=backward,
        grad_inputs=tuple(recorder.number_of(grad) for _, grad in given),
        line=line,
    )


def _tensor_at(recorder: Recorder, edge: tuple[Any, int], name: str) -> Tensor:
    """The tensor whose gradient goes along this edge of autograd's graph."""
    node, output_nr = edge
    if hasattr(node, "variable"):
        return node.variable
    for tensor in (*recorder.placeholders, *recorder.read.values()):
        if tensor.grad_fn is node and tensor.output_nr == output_nr:
            return tensor
    raise Unsupported(f"{name} gives a gradient to a tensor that it never uses")
