"""The one table of the options that our modules add to PyTorch's.

It gives their defaults and checks, and drives `repr`, `convert`, `revert` and the choice of back end.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fusedrnn.ops.limits import check_grad_scale, check_limit
from fusedrnn.ops.scan.flags import is_integer
from fusedrnn.records.scan import CLIP_MODES


def check_probability(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1, got {value!r}")


def _check_steps(name: str, value: int | None) -> None:
    if value is not None and not (is_integer(value) and value > 0):
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def _check_clip_mode(name: str, value: str) -> None:
    if value == "none" or value not in CLIP_MODES:
        raise ValueError(f"{name} must be 'joint', 'split' or 'value', got {value!r}")


class Option(NamedTuple):
    default: Any = None
    check: Callable[[str, Any], None] | None = None
    changes_output: Literal["never", "in training", "always"] = "never"  # else it acts on gradients alone
    native: bool = False  # a call that uses it can still go to PyTorch's own op


OPTIONS = {
    "peephole": Option(False, changes_output="always"),
    "clip_threshold": Option(None, check_limit),
    "clip_mode": Option("joint", _check_clip_mode, native=True),  # it acts only with a threshold
    "grad_scale": Option(None, lambda _, value: check_grad_scale(value), native=True),  # so does this
    "zeroing_threshold": Option(None, check_limit),
    "bptt_steps": Option(None, _check_steps),
    "weight_dropout": Option(0.0, check_probability, "in training", native=True),
    "recurrent_dropout": Option(0.0, check_probability, "in training"),
    "row_dropout": Option(0.0, check_probability, "in training"),
    "natural_gradient": Option(),
    # These belong to a call, and `ops.flags` checks them against its input.
    "lengths": Option(changes_output="always"),
    "reset": Option(changes_output="always"),
    "grad_window": Option(),
}
DEFAULTS = {name: option.default for name, option in OPTIONS.items()}


def in_use(values: Mapping[str, Any], training: bool = True) -> dict[str, Any]:
    """Check these options, and return those that are not at their defaults and that act in this mode."""
    used = {}
    for name, value in values.items():
        option = OPTIONS[name]
        if value is option.default:
            continue
        if option.check is not None:
            option.check(name, value)
        changed = option.default is None or isinstance(value, Tensor) or (value and value != option.default)
        if changed and (training or option.changes_output != "in training"):
            used[name] = value
    return used


def of(module: Any, training: bool = True, **call_options: Any) -> dict[str, Any]:
    """`in_use`, for the options that a module names in `_option_names` and for those of one call."""
    return in_use({name: getattr(module, name) for name in module._option_names} | call_options, training)


def as_arguments(module: Any) -> str:
    """A module's options that are in use, as text to append to its `extra_repr`."""
    return "".join(f", {name}={value!r}" for name, value in of(module).items())
