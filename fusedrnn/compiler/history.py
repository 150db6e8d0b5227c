"""Compares what a cell does with None and with a state, to find the state that None stands for.

Most cells make a state when they get None, of zeros or from a parameter, and then go on as with any other.
Their calls of PyTorch are then the same in both cases, but for a few more that make the state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fusedrnn.compiler.signatures import Signature, tensors_in

MAKE_ZEROS = frozenset(["zeros", "zeros_like", "new_zeros"])
_KEEP_ZEROS = frozenset(
    "to type_as cuda float clone detach contiguous expand chunk unbind __getitem__".split()
)


class Event(NamedTuple):
    signature: Signature
    tensors: Sequence[Tensor]  # among its arguments
    result: Any
    grad_enabled: bool
    is_constant: bool  # known to be the same at all steps


@dataclass
class History:
    """One call of a step, with all its calls of PyTorch."""

    states: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()
    events: list[Event] = field(default_factory=list)
    results: Sequence[Tensor] = ()
    varying: set[int] | None = None  # the `id` of each tensor that differs from step to step, if known
    release: Callable[[], None] = lambda: None  # to call when its placeholders are needed no more

    def makes_zeros(self) -> bool:
        return any(event.signature.name in MAKE_ZEROS for event in self.events)


def first_state(with_none: History, with_state: History) -> list[Tensor | None] | None:
    """The state with which the step does just what it does with None, if any. Its zeros are given as None."""
    twins = {id(x): twin for x, twin in zip(with_state.inputs, with_none.inputs, strict=True)}
    states, zeros, varying = {id(x) for x in with_state.states}, set[int](), with_none.varying

    def pair(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
        """Whether `others` can be the twins of these. A state takes the first that it is offered."""
        offered: dict[int, Tensor] = {}
        for x, other in zip(tensors, others, strict=False):
            if id(x) in states and id(x) not in twins and x.shape == other.shape:
                if id(other) in zeros or (varying is not None and id(other) not in varying):
                    offered.setdefault(id(x), other)
            if offered.get(id(x), twins.get(id(x), x)) is not other:
                return False
        twins.update(offered)
        return len(tensors) == len(others)

    matched, changes_zeros = 0, False
    for event in with_none.events:
        twin = with_state.events[matched] if matched < len(with_state.events) else None
        if twin is not None and _is_same_call(twin, event) and pair(twin.tensors, event.tensors):
            if event.signature.mutated and event.is_constant and not twin.is_constant:
                return None  # it has overwritten the state that it made
            if event.signature.mutated and id(event.tensors[0]) in zeros:
                changes_zeros = True
            twins.update(zip(map(id, tensors_in(twin.result)), tensors_in(event.result), strict=False))
            matched += 1
        elif (name := event.signature.name) in MAKE_ZEROS or (
            name in _KEEP_ZEROS and event.tensors and id(event.tensors[0]) in zeros
        ):
            zeros.update(map(id, tensors_in(event.result)))
        elif not event.is_constant or (event.signature.mutated and matched):
            return None
        elif event.signature.mutated:
            zeros.clear()
    if matched < len(with_state.events) or not pair(with_state.results, with_none.results):
        return None
    found = [twins.get(id(x)) for x in with_state.states]
    if changes_zeros and len({*map(id, found)}) < len(found):  # the change would show in two of its tensors
        return None
    return [None if id(x) in zeros else x for x in found]


def _is_same_call(first: Event, second: Event) -> bool:
    """The tensors' strides may differ, since a state is often a vector that has been expanded."""
    one, other = first.signature, second.signature
    if one is not other:
        if one.function != other.function or one.arguments != other.arguments:
            return False
        if [(x.shape, x.dtype) for x in one.inputs] != [(x.shape, x.dtype) for x in other.inputs]:
            return False
    return first.grad_enabled == second.grad_enabled
