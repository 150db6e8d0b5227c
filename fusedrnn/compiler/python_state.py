"""Notices, and undoes, what a step does to Python's objects: a counter, say, or a list that it appends to."""

import collections
import functools
import operator
import random
from collections.abc import Callable, Container, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.signatures import leaves

Names = tuple[str, ...]  # the globals and the attributes that a function's code mentions

_LONGEST = 256  # a container with more items is data: at most its length is watched
_INERT = frozenset([int, float, bool, str, type(None), Tensor, nn.Parameter])
_LIBRARIES = ("torch", "fusedrnn")  # their code keeps no state of this kind


class Snapshot:
    """A shallow copy of what a step can reach from its closure, through the names that its code mentions."""

    def __init__(self, step: Any) -> None:
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._sequences: list[tuple[Any, int, list[Any]]] = []
        self._attributes: list[tuple[Any, str, Any]] = []  # of cells, slots, classes and Python modules
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = []
        self._long_dicts: list[tuple[dict[Any, Any], int]] = []
        self._sets: list[tuple[set[Any], set[Any]]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._seen: set[tuple[int, int]] = set()
        self.has_iterator = False  # one cannot be copied, nor put back
        self._visit(step, ())

    def _visit(self, value: Any, names: Names) -> None:
        if type(value) in _INERT or (id(value), id(names)) in self._seen:
            return
        self._seen.add((id(value), id(names)))
        reached: Any = ()
        if isinstance(value, nn.Module):
            self._visit_object(value, names)
        elif isinstance(value, functools.partial):
            reached = value.func, *value.args, *value.keywords.values()
        elif isinstance(value, FunctionType):
            self._visit_function(value, None)
        elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            self._visit_function(value.__func__, value.__self__)
        elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            reached = () if isinstance(value.__self__, ModuleType) else (value.__self__,)
        elif isinstance(value, tuple):
            reached = value if len(value) <= _LONGEST else ()
        elif isinstance(value, list | collections.deque):
            reached = list(value) if len(value) <= _LONGEST else []
            self._sequences.append((value, len(value), reached))
        elif isinstance(value, dict):
            if len(value) <= _LONGEST:
                self._dicts.append((value, dict(value)))
                reached = value.values()
            else:
                self._long_dicts.append((value, len(value)))
        elif isinstance(value, set) and len(value) <= _LONGEST:
            self._sets.append((value, set(value)))
        elif isinstance(value, np.ndarray) and value.size <= _LONGEST:
            self._arrays.append((value, value.copy()))
        elif isinstance(value, Iterator):
            self.has_iterator = True
        elif not self._watch_generator(value):
            self._visit_object(value, names)
        for item in reached:
            self._visit(item, names)

    def _visit_function(self, function: FunctionType, owner: Any) -> None:
        scope, names = function.__globals__, _names_in(function.__code__)
        if (id(function), id(owner)) in self._seen:
            return
        self._seen.add((id(function), id(owner)))
        in_library = _in_library(scope.get("__name__", ""))
        self._visit(owner, () if in_library else names)
        for cell in function.__closure__ or ():
            if cell != CellType():  # the variable has been assigned
                self._attributes.append((cell, "cell_contents", cell.cell_contents))
                self._visit(cell.cell_contents, names)
        if in_library:
            return
        self._visit(function.__defaults__, names)
        self._visit(function.__kwdefaults__, names)
        self._visit(vars(function), names)
        for name in names:
            if name in scope:
                self._globals.append((scope, name, scope[name]))
                self._visit(scope[name], names)

    def _visit_object(self, value: Any, names: Names) -> None:
        table = getattr(value, "__dict__", {})
        if isinstance(value, type | ModuleType):
            package = value.__module__ if isinstance(value, type) else value.__name__
            for name in () if _in_library(package) else names:
                if name in table:
                    if not hasattr(table[name], "__get__"):  # a method or a property is no state
                        self._attributes.append((value, name, table[name]))
                    if isinstance(value, type) and (method := _function_behind(table[name])):
                        self._visit_function(method, value)
                    else:
                        self._visit(table[name], names)
            return

        classes = [cls for cls in type(value).__mro__[:-1] if not _in_library(cls.__module__)]
        tables, called = (
            torch_compat.module_contents(value) if isinstance(value, nn.Module) else ([table], [])
        )
        if classes or called:  # nothing else changes a stock module
            self._dicts += [(each, each.copy()) for each in tables if type(each) is dict]
        for each in called:
            self._visit(each, names)
        for name in names:
            self._visit(table.get(name), names)
        for cls in classes:
            members = vars(cls)
            for name in ("forward", "__call__", *names):
                if name not in members:
                    continue
                if method := _function_behind(members[name]):
                    self._visit_function(method, value)
                elif name in members.get("__slots__", ()) and hasattr(value, name):
                    self._attributes.append((value, name, getattr(value, name)))
                    self._visit(getattr(value, name), names)
            self._visit(cls, names)

    def _watch_generator(self, value: Any) -> bool:
        """Watch the state of a generator of random numbers, if that is what this is."""
        if value is random or type(value) is random.Random:
            get, put = value.getstate, value.setstate
        elif value is np.random or isinstance(value, np.random.RandomState):
            get, put = value.get_state, value.set_state
        elif isinstance(value, np.random.Generator):
            get = functools.partial(getattr, value.bit_generator, "state")
            put = functools.partial(setattr, value.bit_generator, "state")
        else:
            return False
        self._generators.append((get, put, get()))
        return True

    def check(self, read_tensors: Container[int]) -> None:
        """Raise `Unsupported` if anything has changed. `read_tensors` holds the `id` of each one read."""
        for get, _, before in self._generators:
            if not _equal(get(), before):
                raise Unsupported("it draws a random number in Python or NumPy; use torch.rand")
        if any(self._changes(read_tensors)):
            raise Unsupported("it changes a Python object, which is a side effect")

    def _changes(self, read_tensors: Container[int]) -> Iterator[bool]:
        """For each thing that is watched, whether it has changed."""
        for table, before in self._dicts:
            yield _dict_changed(table, before, read_tensors)
        for items, size, old in self._sequences:
            yield len(items) != size or not all(map(operator.is_, items, old))
        for table, size in self._long_dicts:
            yield len(table) != size
        for members, old_members in self._sets:
            yield members != old_members
        for array, old_array in self._arrays:
            yield array.tobytes() != old_array.tobytes()
        for owner, name, old in self._attributes:
            yield getattr(owner, name, None) is not old
        for scope, name, old in self._globals:
            yield scope.get(name) is not old

    def restore(self) -> None:
        for table, before in self._dicts:
            for name in table.keys() - before.keys():
                del table[name]
            table.update(before)
        for items, size, old in self._sequences:
            while len(items) > size:
                items.pop()
            if len(old) == size:
                items.clear()
                items.extend(old)
        for table, size in self._long_dicts:
            while len(table) > size:
                table.popitem()
        for members, old_members in self._sets:
            members.intersection_update(old_members)
            members.update(old_members)
        for array, old_array in self._arrays:
            if array.flags.writeable:
                array[...] = old_array
        for owner, name, old in self._attributes:
            if getattr(owner, name, None) is not old:
                setattr(owner, name, old)
        for scope, name, old in self._globals:
            scope[name] = old
        for _, put, before in self._generators:
            put(before)


@functools.cache
def _in_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Names:
    """With those of the functions, lambdas and comprehensions inside it."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _function_behind(member: Any) -> FunctionType | None:
    """The Python function that a method or a property of a class runs."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    return member if isinstance(member, FunctionType) else None


def _equal(state: Any, other: Any) -> bool:
    """Compare two states of a generator. NumPy's hold arrays, which `==` compares element by element."""
    pairs = zip(leaves(state), leaves(other), strict=True)
    return all(np.array_equal(x, y) if isinstance(x, np.ndarray) else x == y for x, y in pairs)


def _dict_changed(table: dict[Any, Any], before: dict[Any, Any], read_tensors: Container[int]) -> bool:
    if len(table) != len(before):
        return True
    if all(map(operator.is_, table.values(), before.values())):
        return False
    # A tensor that is replaced without being read is no change. `weight_norm` does that at each call.
    return any(
        table.get(name) is not old
        and not (isinstance(old, Tensor) and type(table.get(name)) is Tensor and id(old) not in read_tensors)
        for name, old in before.items()
    )
