"""The attributes that a step assigns before it reads them, as a spiking neuron keeps `self.mem`.

While the step is recorded, its assignments go to a stand-in for the object, and so do its later reads. The
object itself is untouched until the scan has run. It then gets the values of the last step.
"""

import inspect
from collections.abc import Callable, Container, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.signatures import mapped, tensors_in
from fusedrnn.compiler.errors import Line, Unsupported

MISSING = object()
_PLAIN_SETTERS = (object.__setattr__, SimpleNamespace.__setattr__, nn.Module.__setattr__)


class _Target(NamedTuple):
    owner: Any
    name: str
    old: Any
    line: Line


class Assignments:
    """Objects go by their `id`. With `clips`, the last state cannot serve as an attribute's value."""

    def __init__(self, clips: bool = False) -> None:
        self.targets: dict[tuple[int, str], _Target] = {}
        self.stand_ins: dict[int, SimpleNamespace] = {}
        self.is_read_first: dict[tuple[int, str], bool] = {}  # for each attribute that the step has used
        self.exposed: set[int] = set()  # the objects of which the step may have read any attribute unseen
        self._clips, self._own_results = clips, 0
        self._places: dict[int, int] = {}  # of the tensors that differ from step to step, among the results

    def read(self, owner: int, name: str) -> SimpleNamespace | None:
        """Note a read. If the step has assigned the attribute, this returns the stand-in that has it."""
        if (owner, name) in self.targets:
            return self.stand_ins[owner]
        self.is_read_first.setdefault((owner, name), True)
        if name == "__dict__":
            self.exposed.add(owner)
        return None

    def assign(self, owner: Any, name: str, old: Any, line: Line) -> SimpleNamespace:
        """Note an assignment, and return the stand-in that is to take it."""
        is_new = self.is_read_first.get(key := (id(owner), name), True)
        self.targets.setdefault(key, _Target(owner, name, old if is_new else None, line))
        return self.stand_ins.setdefault(id(owner), SimpleNamespace())

    def check(self, used: Container[int]) -> None:
        """Raise if the step may have seen an old value. `used` has the real tensors that it has read."""
        kept = {*map(id, tensors_in(self._values()))}
        for owner, name, old, line in self.targets.values():
            holders = owner, vars(owner), torch_compat.buffers_of(owner)
            is_read = any(self.is_read_first.get((id(x), name)) or id(x) in self.exposed for x in holders)
            if is_read or any(id(x) in used or id(x) in kept for x in tensors_in(old)):
                reason = f"it reads the attribute {name} and then assigns it, which is a side effect"
                raise Unsupported(reason).at(line)

    def added_to(self, results: Sequence[Tensor], states: int, varies: Callable[[Tensor], bool]) -> Any:
        """The step's results, with each assigned tensor that is not yet among them as one more output."""
        self._own_results, results = len(results), list(results)
        known = {id(x): k for k, x in reversed([*enumerate(results)]) if k >= states or not self._clips}
        for tensor in filter(varies, tensors_in(self._values())):
            self._places[id(tensor)] = known.setdefault(id(tensor), len(results))
            results += [tensor] if known[id(tensor)] == len(results) else []
        return results

    def have_rows(self, rows: int, states: int, rowless: set[int]) -> bool:
        """Whether some assigned tensors vary, and all of those are [rows, ...] and no `rowless` output."""
        varying = [x for x in tensors_in(self._values()) if id(x) in self._places]
        by_chance = any(k - states in rowless for k in self._places.values())
        return bool(varying) and not by_chance and all(x.shape[:1] == (rows,) for x in varying)

    def added_outputs(self) -> list[Tensor]:
        """Those of `added_to`, read from the objects themselves after the step has run for real."""
        real = tensors_in([getattr(owner, name) for owner, name, _, _ in self.targets.values()])
        found = {
            self._places.get(id(x), -1): y for x, y in zip(tensors_in(self._values()), real, strict=True)
        }
        return [found[k] for k in sorted(found) if k >= self._own_results]

    def carry_out(self, results: list[Tensor], states: int, last: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Assign the values, and return the step's own results. `last` picks an output's last step."""
        found = {key: results[k] if k < states else last(results[k]) for key, k in self._places.items()}
        values = mapped(self._values(), lambda leaf: found.get(id(leaf), leaf))
        for (owner, name, _, _), value in zip(self.targets.values(), values, strict=True):
            setattr(owner, name, value)
        return results[: self._own_results]

    def _values(self) -> list[Any]:
        return [getattr(self.stand_ins[owner], name) for owner, name in self.targets]


def holds_tensors(value: Any) -> bool:
    """Whether this is a tensor or a tuple of them. A module would register a parameter or a buffer."""
    if isinstance(value, tuple):
        return all(x is None or holds_tensors(x) for x in value) and bool(tensors_in(value))
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter | nn.Buffer)


def can_stand_in(owner: Any, name: str, old: Any) -> bool:
    """Whether assigning only stores the value, and no code that is not watched will miss it."""
    kind: Any = type(owner)
    if isinstance(owner, Tensor | ModuleType) or isinstance(old, nn.Parameter | nn.Module):
        return False
    # PyTorch's modules are not watched. One that reads an old tensor shows that by using it.
    is_stock = any(base is not nn.Module and base.__module__.startswith("torch.") for base in kind.__mro__)
    return (
        kind.__setattr__ in _PLAIN_SETTERS
        and hasattr(owner, "__dict__")
        and not isinstance(kind.__getattribute__, FunctionType)
        and not inspect.isdatadescriptor(getattr(kind, name, None))
        and (old is MISSING or isinstance(old, Tensor) or not is_stock)
    )
