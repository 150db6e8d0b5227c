"""Takes the tensors out of a nest of tuples, lists, dicts and named tuples, and puts others in their places.

PyTorch's pytree would not do: to it, a dict whose keys come in another order is another nest, and a subclass
of a container is a leaf.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedrnn.compiler.capture.side_effects import may_be_changed


class Form(NamedTuple):
    """A nest without its tensors. The `type` of a leaf is `Tensor` or None."""

    type: Any
    size: int  # the number of its tensors
    parts: tuple["Form", ...] = ()
    keys: tuple[Any, ...] = ()  # a dict's keys, a named tuple's fields, or else the places of the parts
    arguments: tuple[Any, ...] = ()  # what `type` takes before the items: the factory of a defaultdict

    def holding(self, tensors: Sequence[Any]) -> Any:
        """A new nest of the first of these tensors."""
        if self.type is Tensor or self.type is None:
            return tensors[0] if self.size else None
        if self.type is tuple and self.parts.count(ALONE) == len(self.parts):
            return tuple(tensors[: self.size])
        items, start = [], 0
        for part in self.parts:
            items.append(tensors[start] if part is ALONE else part.holding(tensors[start:]))
            start += part.size
        if issubclass(self.type, tuple):
            return self.type._make(items) if hasattr(self.type, "_fields") else self.type(items)
        contents = dict(zip(self.keys, items, strict=True)) if issubclass(self.type, dict) else items
        return may_be_changed(self.type(*self.arguments, contents))

    def tensors_of(self, name: str, nest: Any) -> list[Tensor]:
        """The tensors of a nest that must have this form, in this form's order.

        A tuple may stand for a list or a named tuple, and the keys of a dict may come in any order.
        """
        tensors, form = flatten(name, nest)
        if form == self:
            return tensors
        if self.type in (Tensor, None) or form.type in (Tensor, None):
            fits = False
        elif issubclass(self.type, dict) or isinstance(nest, dict):
            fits = issubclass(self.type, dict) and isinstance(nest, dict) and {*self.keys} == {*form.keys}
        else:
            both_named = hasattr(self.type, "_fields") and hasattr(nest, "_fields")
            fits = self.keys == form.keys if both_named else len(self.parts) == len(nest)
        if not fits:
            raise ValueError(f"{name} must keep its form, but it went from {self} to {form}")
        items = [nest[key] for key in self.keys] if isinstance(nest, dict) else nest
        each = zip(self.parts, self.keys, items, strict=True)
        return [x for part, key, item in each for x in part.tensors_of(_name(name, self.type, key), item)]

    def names(self, name: str) -> Iterator[str]:
        """How the user would spell each tensor of the nest that is called `name`."""
        if self.type is Tensor:
            yield name
        for part, key in zip(self.parts, self.keys, strict=True):
            yield from part.names(_name(name, self.type, key))

    def __repr__(self) -> str:
        if self.type is Tensor or self.type is None:
            return "Tensor" if self.size else "None"
        pairs = zip(self.keys, self.parts, strict=True)
        items = (repr(part) if type(key) is int else f"{key}={part!r}" for key, part in pairs)
        return f"{self.type.__name__}({', '.join(items)})"


ALONE, NOTHING = Form(Tensor, 1), Form(None, 0)


def tuple_of(*parts: Form) -> Form:
    return Form(tuple, sum(part.size for part in parts), parts, tuple(range(len(parts))))


def flatten(name: str, nest: Any, leaf: Any = Tensor) -> tuple[list[Any], Form]:
    """The tensors of a nest, or whatever is a `leaf`, and its form. `name` is for errors."""
    if isinstance(nest, leaf):
        return [nest], ALONE
    if nest is None:
        return [], NOTHING
    if type(nest) is tuple and all(isinstance(item, leaf) for item in nest):  # the usual state
        return list(nest), Form(tuple, len(nest), (ALONE,) * len(nest), tuple(range(len(nest))))
    if isinstance(nest, dict):
        keys, items = tuple(nest), list(nest.values())
    elif isinstance(nest, (tuple, list)):
        keys, items = tuple(getattr(nest, "_fields", range(len(nest)))), list(nest)
    else:
        raise TypeError(
            f"{name} must be a tensor, None, or a tuple, list or dict of those, got {type(nest).__name__}"
        )
    tensors, parts = [], []
    for key, item in zip(keys, items, strict=True):
        found, part = flatten(_name(name, nest, key), item, leaf)
        tensors += found
        parts.append(part)
    arguments = (nest.default_factory,) if isinstance(nest, collections.defaultdict) else ()
    return tensors, Form(type(nest), len(tensors), tuple(parts), keys, arguments)


def _name(name: str, holder: Any, key: Any) -> str:
    """`holder` is the container or its type."""
    return f"{name}.{key}" if hasattr(holder, "_fields") else f"{name}[{key!r}]"
