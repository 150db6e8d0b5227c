"""The kernels hold integers in float32. This bounds each one, to tell whether float32 could round any."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from fusedrnn.compiler.capture.calls import Record
from fusedrnn.compiler.capture.signatures import has_gradients, leaves, memory_of
from fusedrnn.compiler.errors import Unsupported

TOO_LARGE = "computes integers that may pass 2^24, where the kernels' float32 would round them"

_EXACT_BELOW = 2**24
# A result of these is one of their arguments, up to its sign, or 0 or 1. So a large integer that is rounded
# beforehand gives what PyTorch gives when it casts the result to float32.
_CHOOSES = frozenset(
    "where masked_fill index_put maximum minimum clamp clamp_min clamp_max relu abs neg sign sgn floor ceil "
    "round trunc cat stack clone flip roll repeat _to_copy copy constant_pad_nd fill full full_like new_full "
    "scalar_tensor zero zeros zeros_like new_zeros ones ones_like new_ones empty empty_like new_empty".split()
)
COMPARES = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])


class _Op(NamedTuple):
    name: str
    operands: list[int | float]  # the address of a dummy, as an int, or else a bound, as a float
    result: int
    limits: list[float]  # for each operand, the magnitude beyond which a cast to the op's dtype wraps it


class IntegerWork:
    """The ATen ops of a step that work on integers. Their tensors are known by their dummies' addresses."""

    def __init__(self) -> None:
        self.given: dict[int, int] = {}  # for those from outside the loop, their numbers in the record
        self._ops: list[_Op] = []

    def add(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        arguments = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor | int | float)]
        if result.is_floating_point() or (result.dtype == torch.bool and name not in COMPARES):
            return
        if name == "sum":  # it is bounded as a product is
            name, arguments = "add up", [args[0], args[0].numel() // result.numel()]
        if name == "remainder" and not isinstance(args[1], Tensor):  # a tensor's zeros must raise
            name = "wrap"
        if name not in (*COMPARES, *_CHOOSES, "wrap", "add", "sub", "rsub", "mul", "add up", "pow"):
            raise Unsupported(f"uses aten.{name} on integers in a way that does not compile")
        operands = [memory_of(x) if holds_integers(x) else _bound(x) for x in arguments]
        dtype = torch.result_type(*args[:2]) if name in COMPARES else result.dtype
        limit = math.inf if has_gradients(dtype) or dtype == torch.bool else torch.iinfo(dtype).max
        limits = [math.inf if getattr(x, "dtype", None) == dtype else limit for x in arguments]
        self._ops.append(_Op(name, operands, memory_of(result), limits))

    def keep(self, tensor: Tensor) -> None:
        """These are returned as integers, so no later cast would round them as the kernels do."""
        self.add("add", (tensor, 0), {}, tensor)

    def is_exact(self, largest: Mapping[int, float]) -> bool:
        """`largest` has the greatest magnitude in each of the tensors `given`, by its number."""
        known = {address: float(largest[number]) for address, number in self.given.items()}
        for name, operands, result, limits in self._ops:
            bounds = [known.get(x, math.inf) if type(x) is int else x for x in operands]
            if name in COMPARES:
                bound, exact = 1.0, min(bounds) < _EXACT_BELOW
            elif name == "wrap":
                bound, exact = bounds[1], max(bounds) <= _EXACT_BELOW
            elif name in _CHOOSES or (name == "mul" and min(bounds) <= 1):
                bound, exact = max(bounds, default=1), True
            else:
                bound = _arithmetic(name, bounds)
                exact = bound <= _EXACT_BELOW
            if not exact or any(map(operator.gt, bounds, limits)):
                return False
            known[result] = max(bound, known.get(result, 1))  # it may have written only a part
        return True


def integer_states(record: Record) -> list[int]:
    dtypes = (spec.dtype for spec in record.specs[: record.states])
    return [k for k, dtype in enumerate(dtypes) if not has_gradients(dtype) and dtype != torch.bool]


def showing_integer_states(record: Record) -> Record:
    """The record with each state of integers as a further output, since only a run shows how far it grows.

    If a step is exact for the largest values that its states ever had, then every step was exact.
    """
    shown = tuple(record.results[k] for k in integer_states(record))
    return record._replace(results=record.results + shown) if shown else record


def holds_integers(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not has_gradients(value.dtype) and value.dtype != torch.bool


def _bound(value: Tensor | float) -> float:
    """Of a number or of bools. Floats have no say: PyTorch too compares with them in floating point."""
    return 1.0 if isinstance(value, Tensor) else float(abs(value))


def _arithmetic(name: str, bounds: list[float]) -> float:
    if name in ("add", "sub", "rsub"):  # a third argument is `alpha`
        return sum(bounds[:2]) * max([1, *bounds[2:]])
    if name in ("mul", "add up"):
        return math.prod(bounds)
    return bounds[0] ** bounds[1] if bounds[1] <= 4 else math.inf
