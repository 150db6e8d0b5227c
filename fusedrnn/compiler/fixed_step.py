"""Compiles a step of our own. It cannot change and has no side effects, so it needs no recording."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import Call, Record
from fusedrnn.compiler.capture.signatures import Spec, isolated, signature_of
from fusedrnn.compiler.graph import Graph
from fusedrnn.compiler.lower.differentiate import differentiate
from fusedrnn.compiler.lower.hoist import Split
from fusedrnn.compiler.lower.lowering import Lowering

_ROWS = 2  # with a single row, the compiler could not tell a state from a vector


def compile_fixed(
    step: Callable[..., Sequence[Tensor]], inputs: Sequence[tuple[str, Sequence[int]]]
) -> Graph:
    """The graph of `step(*tensors)`, which returns the new states and then the outputs.

    `inputs` has the kind of each tensor, as in a graph, and its shape without a batch axis. The graph's
    inputs are in this order, which must start with the states and the steps' inputs.
    """

    def spec_of(tensor: Tensor) -> Spec:
        return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def work() -> Graph:
        kinds = [kind for kind, _ in inputs]
        shapes = [shape if kind in ("shared", "matrix") else (_ROWS, *shape) for kind, shape in inputs]
        tensors = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes]
        signature, _ = signature_of(step, tensors, {}, spec_of)
        assert signature.error is None, signature.error
        given, with_rows = tuple(range(len(inputs))), kinds.count("state") + kinds.count("step")
        results = tuple(range(len(inputs), len(inputs) + len(signature.outputs)))
        call = Call(signature, given, results, grad_enabled=True, line=None)
        record = Record(
            specs=(*signature.inputs, *(output.spec for output in signature.outputs)),
            states=kinds.count("state"),
            inputs=kinds.count("step"),
            closed_over=given[with_rows:],
            requires_grad=tuple(k for k in given if kinds[k] != "sequence"),
            calls=(call,),
            results=results,
        )
        return differentiate(Lowering(record, Split((), (call,), (), frozenset(given[:with_rows])), kinds))

    return isolated(work)
