"""The user's step, seen as a function of flat sequences of tensors; and the record of one call of `scan`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedrnn.compiler.capture import tracing
from fusedrnn.compiler.capture.assignments import Assignments
from fusedrnn.ops.scan.nests import ALONE, NOTHING, Form, flatten, tuple_of
from fusedrnn.records.scan import SKIP, ScanOptions

_HALVES = (torch.float16, torch.bfloat16)

PAIR = tuple_of(ALONE, ALONE)

# Each `forward` that takes None for zeros of [B, hidden_size], and so need not be recorded with None, and
# its state's form. None of these changes its state in place. For one that wraps a cell, this has that cell's
# name instead. `fusedrnn.cells` adds its own.
START_FROM_ZEROS: dict[Any, Form | str] = {
    nn.RNNCell.forward: ALONE,
    nn.GRUCell.forward: ALONE,
    nn.LSTMCell.forward: PAIR,
}


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


class Step:
    """A `reference.scan.FlatStep` that checks what the user's step returns. Autocast's is made float32.

    A scan's first input is always [T, B, ...], and it always has a state. Where the user's are otherwise, the
    sequences start with a stand-in, which the user's step does not see. An `unbatched` step does not see the
    batch axis either, which has one row.
    """

    def __init__(
        self, function: Callable[..., Any], state: Form, inputs: Form, autocast: bool, unbatched: bool = False
    ) -> None:
        self.function, self.state, self.inputs = function, state, inputs
        self.autocast, self.unbatched = autocast, unbatched
        self.outputs = NOTHING  # as its first call held them
        self.returned: Form | None = None  # how its last call held the new state
        self.assignments = Assignments()  # those of its last record

    def __call__(self, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        stand_ins, inputs = len(states) - self.state.size if states else 0, self.own_inputs(inputs)
        own, makes_state = states[stand_ins:], not states
        if self.unbatched:
            own, inputs = [x.squeeze(0) for x in own], [x.squeeze(0) if x.dim() else x for x in inputs]
        before = [(x.shape, x.dtype) for x in own]
        result = self.function(None if makes_state else self.state.holding(own), self.inputs.holding(inputs))
        watcher = tracing.current()
        tracing.switch(None)  # these checks are no part of the step, and are slow if they are watched
        try:
            results = self._checked(result, before, makes_state)
        finally:
            tracing.switch(watcher)
        return [*states[:stand_ins], *([x.unsqueeze(0) for x in results] if self.unbatched else results)]

    def own_inputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return inputs[len(inputs) - self.inputs.size :]

    def nests_of(self, results: Sequence[Tensor]) -> tuple[Any, Any]:
        """The last state and the outputs as the user gets them, from the results of the whole scan."""
        split = len(results) - self.outputs.size
        states, outputs = results[split - self.state.size : split], results[split:]
        if self.unbatched:
            states, outputs = [x.squeeze(0) for x in states], [x.squeeze(1) for x in outputs]
        return self.state.holding(states), self.outputs.holding(outputs)

    def _checked(self, result: Any, before: list[tuple[Any, Any]], makes_state: bool) -> list[Tensor]:
        """`before` has the shape and the dtype of each tensor of the old state."""
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            got = (
                f"{len(result)} values" if isinstance(result, (tuple, list)) else f"a {type(result).__name__}"
            )
            raise TypeError(
                f"the step must return (state, output), got {got.replace('Placeholder', 'Tensor')}"
            )
        outputs, output_form = flatten("the output", result[1])
        if self.returned is None:
            self.outputs = output_form
        new, self.returned = flatten("the state", result[0])
        if makes_state:  # a cell has been given None
            self.state = self.returned
        elif self.returned != self.state:
            new = self.state.tensors_of("the state", result[0])
        if output_form != self.outputs:
            outputs = self.outputs.tensors_of("the output", result[1])
        if self.autocast:
            new, outputs = [*map(widened, new)], [*map(widened, outputs)]

        for index, (tensor, (shape, dtype)) in enumerate(zip(new, before, strict=False)):
            if tensor.shape != shape or tensor.dtype != dtype:
                name = [*self.state.names("the state")][index]
                raise ValueError(
                    f"{name} must keep its shape and dtype, but it went from "
                    f"{list(shape)} of {dtype} to {list(tensor.shape)} of {tensor.dtype}"
                )
        return [*new, *outputs]


class StepCall(NamedTuple):
    """One call of `scan`, with its arguments checked."""

    step: Step
    states: Sequence[Tensor]  # [B, ...]. With none, the step gets None first, in a Python loop
    inputs: Sequence[Tensor]  # [T, B, ...], though any but the first may be [T]
    flags: Tensor | None  # [T, B]
    options: ScanOptions  # with a threshold that `grad_scale` has yet to multiply
    grad_scale: Any
    owner: Any  # the function or the module that gets one warning if the step does not compile
    recorded: Any = None  # the result of `record` or its exception, if this call has been recorded already

    def with_rows(self, rows: int) -> "StepCall":
        """A call of a copy of the step with another B, which is only to be recorded."""
        states = [x[:1].expand(rows, *x.shape[1:]) for x in self.states]
        inputs = [x[:, :1].expand(-1, rows, *x.shape[2:]) if x.dim() > 1 else x for x in self.inputs]
        return self._replace(step=copy.copy(self.step), states=states, inputs=inputs)

    def after_assignments(self, results: list[Tensor]) -> list[Tensor]:
        """Give the attributes that the step assigns their last values, and return the step's own results."""
        return self.step.assignments.carry_out(results, len(self.states), self._last_step)

    def _last_step(self, output: Tensor) -> Tensor:
        """Each row's last output, in memory of its own."""
        if self.options.reverse or self.flags is None:
            return output[0 if self.options.reverse else -1].clone()
        lengths = (self.flags & SKIP == 0).sum(0)
        return output[lengths - 1, torch.arange(output.shape[1], device=output.device)]
