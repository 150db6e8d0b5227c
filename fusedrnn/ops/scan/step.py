"""The user's step, seen as a function of flat sequences of tensors; and the record of one call of `scan`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedrnn.records.scan import ScanOptions

_HALVES = (torch.float16, torch.bfloat16)


class Form(NamedTuple):
    """How some tensors are held: alone, in a tuple or a list, or as None if there are none."""

    type: Any
    size: int

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        if self.type is Tensor or self.type is None:
            return tensors[0] if tensors else None
        if type(tensors) is self.type:  # the recorder lets a step change the very list that it was given
            return tensors
        return self.type(*tensors) if hasattr(self.type, "_fields") else self.type(tensors)

    def __str__(self) -> str:
        return (
            "a tensor"
            if self.type is Tensor
            else "None"
            if self.type is None
            else f"{self.size} tensors in a tuple"
        )


ALONE, PAIR, NOTHING = Form(Tensor, 1), Form(tuple, 2), Form(None, 0)

# Each `forward` that takes None for zeros of [B, hidden_size], and so need not be recorded with None, and
# its state's form. For one that wraps a cell, this has that cell's name. `fusedrnn.cells` adds its own.
START_FROM_ZEROS: dict[Any, Form | str] = {
    nn.RNNCell.forward: ALONE,
    nn.GRUCell.forward: ALONE,
    nn.LSTMCell.forward: PAIR,
}


def flatten(name: str, value: Any) -> tuple[Sequence[Tensor], Form]:
    if isinstance(value, Tensor):
        return (value,), ALONE
    if not isinstance(value, (tuple, list)) or not all(isinstance(item, Tensor) for item in value):
        kinds = (
            [type(item).__name__ for item in value]
            if isinstance(value, (tuple, list))
            else type(value).__name__
        )
        raise TypeError(f"{name} must be a tensor or a tuple of tensors, got {kinds}")
    return value, Form(type(value), len(value))


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


class Step:
    """A `reference.scan.FlatStep` that checks what the user's step returns. Autocast's is made float32."""

    def __init__(self, function: Callable[..., Any], state: Form, inputs: Form, autocast: bool) -> None:
        self.function, self.state, self.inputs, self.autocast = function, state, inputs, autocast
        self.returned = self.outputs = NOTHING  # how the last call held its new state, and its outputs

    def __call__(self, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        before = [(x.shape, x.dtype) for x in states]
        result = self.function(self.state.holding(states) if states else None, self.inputs.holding(inputs))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            got = (
                f"{len(result)} values" if isinstance(result, (tuple, list)) else f"a {type(result).__name__}"
            )
            raise TypeError(
                f"the step must return (state, output), got {got.replace('Placeholder', 'Tensor')}"
            )
        new, form = flatten("the state that the step returns", result[0])
        outputs, self.outputs = (
            ((), NOTHING) if result[1] is None else flatten("the step's output", result[1])
        )
        self.returned = form
        if self.autocast:
            new, outputs = [*map(widened, new)], [*map(widened, outputs)]

        if not states:  # a cell has made its own first state
            self.state = form
            return [*new, *outputs]
        if form.size != self.state.size or (form.type is Tensor) != (self.state.type is Tensor):
            shapes = [list(shape) for shape, _ in before], [list(x.shape) for x in new]
            raise ValueError(
                f"the step was given a state of {self.state}, {shapes[0]}, and returned {form}, {shapes[1]}"
            )
        for index, (tensor, (shape, dtype)) in enumerate(zip(new, before, strict=True)):
            if tensor.shape != shape or tensor.dtype != dtype:
                raise ValueError(
                    f"the step must keep the shape and dtype of its state, but tensor {index} went from "
                    f"{list(shape)} of {dtype} to {list(tensor.shape)} of {tensor.dtype}"
                )
        return [*new, *outputs]


class StepCall(NamedTuple):
    """One call of `scan`, with its arguments checked."""

    step: Step
    states: Sequence[Tensor]  # [B, ...]. With none, the step gets None first, in a Python loop
    inputs: Sequence[Tensor]  # [T, B, ...]
    flags: Tensor | None  # [T, B]
    options: ScanOptions  # with a threshold that `grad_scale` has yet to multiply
    grad_scale: Any
    owner: Any  # the function or the module that gets one warning if the step does not compile
    recorded: Any = None  # the result of `record` or its exception, if this call has been recorded already
