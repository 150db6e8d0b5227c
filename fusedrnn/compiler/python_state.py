"""Notices, and undoes, what a step does to Python's objects: a counter, say, or a list that it appends to."""

import functools
import operator
from collections.abc import Callable, Container
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from fusedrnn import torch_compat

_LONGEST = 1000  # a container with more items is data, and only its length is watched
_INERT = frozenset([int, float, bool, str, type(None), Tensor, nn.Parameter])


class Snapshot:
    """A shallow copy of what a step can reach: its modules, its closure and the globals that it names."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[list[Any], int, list[Any]]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        seen, pending = set(), [step]
        while pending:
            value = pending.pop()
            if type(value) not in _INERT and id(value) not in seen:
                seen.add(id(value))
                pending += self._watch(value)

    def _watch(self, value: Any) -> list[Any]:
        """Copy one object, and return those that it leads to."""
        if isinstance(value, nn.Module):
            tables, called = torch_compat.module_contents(value)
            self._dicts += [(table, table.copy()) for table in tables if isinstance(table, dict)]
            own = vars(value).keys() - torch_compat.MODULE_INTERNALS
            forward = next(vars(cls)["forward"] for cls in type(value).__mro__ if "forward" in vars(cls))
            return [*called, forward, *(vars(value)[name] for name in own)]
        if isinstance(value, FunctionType):
            return self._watch_function(value)
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, list):
            self._lists.append((value, len(value), items := value[:_LONGEST]))
            return _callables(items)
        if isinstance(value, tuple):
            return _callables(value[:_LONGEST])
        if isinstance(value, type) or type(value).__name__ == "module":
            return []
        table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if not isinstance(table, dict) or len(table) > _LONGEST:
            return []
        self._dicts.append((table, dict(table)))
        return [item for item in table.values() if type(item) is list]

    def _watch_function(self, function: FunctionType) -> list[Any]:
        reached = []
        for cell in function.__closure__ or ():
            if cell != CellType():  # the variable has been assigned
                self._cells.append((cell, cell.cell_contents))
                reached.append(cell.cell_contents)
        scope = function.__globals__
        if not scope.get("__name__", "").startswith(("torch.", "fusedrnn.")):
            for name in function.__code__.co_names:
                if name in scope:
                    self._globals.append((scope, name, scope[name]))
                    reached.append(scope[name])
        return reached

    def changed(self, read_tensors: Container[int]) -> bool:
        """A tensor that is replaced without being read is no change. `weight_norm` does that at each call."""
        for table, before in self._dicts:
            if len(table) != len(before):
                return True
            if not all(map(operator.is_, table.values(), before.values())):
                for name, old in before.items():
                    new = table.get(name)
                    recomputed = (
                        isinstance(old, Tensor) and type(new) is Tensor and id(old) not in read_tensors
                    )
                    if new is not old and not recomputed:
                        return True
        return (
            any(len(now) != size or not all(map(operator.is_, now, old)) for now, size, old in self._lists)
            or any(cell.cell_contents is not old for cell, old in self._cells)
            or any(scope.get(name) is not old for scope, name, old in self._globals)
        )

    def restore(self) -> None:
        for table, before in self._dicts:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)
        for items, size, old in self._lists:
            del items[size:]
            items[: len(old)] = old
        for cell, old in self._cells:
            cell.cell_contents = old
        for scope, name, old in self._globals:
            scope[name] = old


def _callables(items: Any) -> list[Any]:
    return [item for item in items if callable(item)]
