"""Compares what a cell does with None and with a state, to find the state that None stands for.

Most cells make a state when they get None, of zeros or from a parameter, and then go on as with any other.
Their calls of PyTorch are then the same in both cases, but for a few more that make the state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fusedrnn.compiler.capture.signatures import Signature, tensors_in

MAKE_ZEROS = frozenset(["zeros", "zeros_like", "new_zeros"])
_KEEP_ZEROS = frozenset(
    "to type_as cuda float clone detach contiguous view reshape squeeze unsqueeze expand repeat chunk unbind "
    "__getitem__".split()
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
    match = _Match(with_none, with_state)
    if not all(map(match.take, with_none.events)) or match.count < len(with_state.events):
        return None
    if not match.pair(with_state.results, with_none.results):
        return None
    found = [match.twins.get(id(x)) for x in with_state.states]
    if match.changed_zeros and len({*map(id, found)}) < len(found):  # the change would show in two tensors
        return None
    return [None if id(x) in match.zeros else x for x in found]


class _Match:
    """Pairs each call with a state with its twin among the calls with None. Tensors go by their `id`."""

    def __init__(self, with_none: History, with_state: History) -> None:
        self.events, self.varying = with_state.events, with_none.varying
        self.count = 0  # of the events that have their twins
        self.twins = {id(x): twin for x, twin in zip(with_state.inputs, with_none.inputs, strict=True)}
        self.states = {id(x) for x in with_state.states}
        self.zeros, self.changed_zeros = set[int](), False
        self.spare = set[int]()  # made by calls that have no twin

    def pair(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
        """Whether `others` can be the twins of these. A state takes the first constant that it is offered."""
        offered: dict[int, Tensor] = {}
        for x, other in zip(tensors, others, strict=False):
            twin = offered.get(id(x), self.twins.get(id(x), x))
            if twin is x and id(x) in self.states and x.shape == other.shape:
                if id(other) in self.zeros or (self.varying is not None and id(other) not in self.varying):
                    twin = offered[id(x)] = other
            if twin is not other and (self.changed_zeros or not {id(twin), id(other)} <= self.zeros):
                return False
        self.twins.update(offered)
        return len(tensors) == len(others)

    def take(self, event: Event) -> bool:
        """Take the next call with None. False if that shows the step to do something else with None."""
        signature, results = event.signature, tensors_in(event.result)
        first = id(event.tensors[0]) if event.tensors else None
        twin = self.events[self.count] if self.count < len(self.events) else None
        if twin is not None and _is_same_call(twin, event) and self.pair(twin.tensors, event.tensors):
            self.twins.update(zip(map(id, tensors_in(twin.result)), results, strict=False))
            self.changed_zeros |= bool(signature.mutated) and first in self.zeros
            self.count += 1
            # A call that ran for real, where its twin did not, may have overwritten the state that we want.
            return not (signature.mutated and event.is_constant and not twin.is_constant)
        if signature.name in MAKE_ZEROS or (signature.name in _KEEP_ZEROS and first in self.zeros):
            self.zeros.update(map(id, results))
            return True
        if not signature.mutated:  # no harm is done unless a later call uses it, and that one has no twin
            pairs = zip(results, signature.outputs, strict=False)
            self.spare.update(id(x) for x, output in pairs if output.aliases is None)
            return self.varying is not None  # in a Python loop, the call may be part of a side effect
        if signature.name != "zero_":
            self.zeros.clear()
        is_unused = first in self.spare and first not in map(id, self.twins.values())
        return event.is_constant and (is_unused or not self.count)


def _is_same_call(first: Event, second: Event) -> bool:
    """The tensors' strides may differ, since a state is often a vector that has been expanded."""
    one, other = first.signature, second.signature
    if one is not other:
        if one.function != other.function or one.arguments != other.arguments:
            return False
        if [(x.shape, x.dtype) for x in one.inputs] != [(x.shape, x.dtype) for x in other.inputs]:
            return False
    return first.grad_enabled == second.grad_enabled
