"""The record of a step: its PyTorch calls, without the values of its tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler.capture.signatures import Signature, Spec
from fusedrnn.compiler.errors import Line


class Call(NamedTuple):
    """The tensors of a step are numbered: first its state, then its inputs, then the rest as they appear."""

    signature: Signature
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    grad_enabled: bool
    line: Line
    first_number: int = 0  # where its signature's `numbers` start among the record's


class FunctionCall(NamedTuple):
    """Gives a custom `autograd.Function`'s gradient to `outputs`, which earlier calls have computed."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    grad_outputs: tuple[int, ...]
    backward: tuple[Call, ...]
    grad_inputs: tuple[int, ...]
    line: Line


class Record(NamedTuple):
    specs: tuple[Spec, ...]  # of each tensor
    states: int
    inputs: int
    closed_over: tuple[int, ...]
    requires_grad: tuple[int, ...]  # among the state, the inputs and the tensors closed over
    calls: tuple[Call | FunctionCall, ...]
    results: tuple[int, ...]  # the new state, and then the outputs
    numbers: tuple[float, ...] = ()  # those of all the calls' signatures

    def closing_over_numbers(self) -> "Record":
        """The record that is lowered. The last tensor that it closes over holds its `numbers`."""
        spec = Spec((len(self.numbers),), (1,), torch.float32)
        return self._replace(specs=(*self.specs, spec), closed_over=(*self.closed_over, len(self.specs)))

    def with_states(self, states: Sequence[Tensor]) -> "Record":
        """A record of zeros, as it would have been for these states of the same shapes."""
        wanting = (k for k, x in enumerate(states) if x.requires_grad and torch.is_grad_enabled())
        return self._replace(requires_grad=tuple(sorted({*wanting, *self.requires_grad})))


def reached_from(numbers: Iterable[int], calls: Iterable[Call | FunctionCall]) -> set[int]:
    """These tensors, and all that the calls compute from them."""
    reached = set(numbers)
    for call in calls:
        reached.update(() if reached.isdisjoint(call.inputs) else call.outputs)
    return reached


def per_step_copy(tensor: Tensor) -> Tensor:
    """The call that stands before a step changes, in place, a tensor that it made: `zeros(B, H)`, say."""
    return tensor.clone()
