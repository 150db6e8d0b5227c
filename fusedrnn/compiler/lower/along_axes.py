"""The ATen ops that are built on a maximum along some axes: extrema and their indices, and the softmaxes.

Each takes the op's own arguments, with labels for its tensors, as the methods of `Rules` do.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.lower.elements import DETACHED, Layout, mixes_rows
from fusedrnn.compiler.lower.rules import Rules


def _amax(rules: Rules, x: Tensor, axes: Any = None, keepdim: bool = True) -> Tensor:
    return rules.reduce("max", x, axes)


def _amin(rules: Rules, x: Tensor, axes: Any = None, keepdim: bool = True) -> Tensor:
    return rules.map("neg", _amax(rules, rules.map("neg", x), axes))


def _positions(rules: Rules, x: Tensor, axis: int) -> Tensor:
    """0, 1, 2... along this axis of `x`."""
    count = x.shape[axis]
    row = (ex.load(ex.Source(ex.POSITIONS, count), 0, count),)
    shape = (count, *[1] * (x.dim() - 1 - axis % x.dim()))
    return rules.elements.label(row, Layout(1, 0, count), shape) | DETACHED


def _index(extremum: Any, rules: Rules, x: Tensor, axis: int | None = None, keepdim: bool = True) -> Tensor:
    """As in PyTorch, the first of those that tie, and a NaN beats any number."""
    if axis is None or not x.dim():
        raise mixes_rows()
    x = x | DETACHED
    wins = rules.map("logical_or", rules.map("eq", x, extremum(rules, x, [axis])), rules.map("isnan", x))
    places = rules.map("where", wins, _positions(rules, x, axis), rules.elements.constant(math.inf))
    return _amin(rules, places, [axis])


def _with_index(extremum: Any, rules: Rules, x: Tensor, axis: int | None = None, keepdim: bool = True) -> Any:
    """`max` or `min`. The whole gradient goes to the index that it returns."""
    if axis is None:
        return extremum(rules, x)
    index = _index(extremum, rules, x, axis) | DETACHED
    others = rules.map("ne", _positions(rules, x, axis), index) | DETACHED
    return rules.sum(rules.map("masked_fill", x, others, 0), [axis]), index


def _logsumexp(rules: Rules, x: Tensor, axes: Any, keepdim: bool = True) -> Tensor:
    """The result does not depend on the shift, which therefore needs no gradient."""
    largest = _amax(rules, x | DETACHED, axes)
    shift = rules.map("masked_fill", largest, rules.map("isinf", largest), 0) | DETACHED
    total = rules.sum(rules.map("exp", rules.map("sub", x, shift)), axes)
    return rules.map("add", rules.map("log", total), shift)


def _shifted(rules: Rules, x: Tensor, axis: int) -> Tensor:
    return rules.map("sub", x, _amax(rules, x | DETACHED, [axis]) | DETACHED)


def _softmax(rules: Rules, x: Tensor, axis: int, half_to_float: bool = False) -> Tensor:
    terms = rules.map("exp", _shifted(rules, x, axis))
    return rules.map("div", terms, rules.sum(terms, [axis]))


def _log_softmax(rules: Rules, x: Tensor, axis: int, half_to_float: bool = False) -> Tensor:
    shifted = _shifted(rules, x, axis)
    return rules.map("sub", shifted, rules.map("log", rules.sum(rules.map("exp", shifted), [axis])))


ALONG_AXES: dict[str, Callable[..., Any]] = {
    "amax": _amax,
    "amin": _amin,
    "argmax": functools.partial(_index, _amax),
    "argmin": functools.partial(_index, _amin),
    "max": functools.partial(_with_index, _amax),
    "min": functools.partial(_with_index, _amin),
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
}
