"""The card that Triton would launch on."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.driver import DriverBase

INTERPRETED: bool = triton.knobs.runtime.interpret  # fixed at import, as it is for the kernels


class Card(NamedTuple):
    arch: int  # compute capability: 90 for an H100
    sm_count: int
    shared_bytes: int  # the most that one program may use


def current_card() -> Card | None:
    """The limits of the current device, or None with no driver. Call it under `on_device`."""
    driver = _driver()
    return None if driver is None else _card(driver, driver.get_current_device())


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Make the tensor's device current: Triton launches on the current device's current stream."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def obstacle(device_type: str) -> str | None:
    """Why the kernels cannot run on tensors of this device type, if they cannot."""
    if INTERPRETED:
        return None
    driver = _driver()
    if driver is not None and not isinstance(driver, DriverBase):
        return None  # a stand-in that compiles without running takes tensors from anywhere
    if device_type != "cuda":
        return f"the tensors are on {device_type}; Triton needs a CUDA device, or TRITON_INTERPRET=1"
    if driver is None:
        return "Triton could not load its CUDA driver, for which it needs a C compiler"
    if driver.get_current_target().backend != "cuda":
        return "the kernels are written for NVIDIA cards"
    return None


def _driver() -> Any:
    try:
        return triton.runtime.driver.active
    except RuntimeError:
        return None


@functools.lru_cache(maxsize=64)
def _card(driver: Any, index: int) -> Card:
    limits = driver.utils.get_device_properties(index)
    return Card(driver.get_current_target().arch, limits["multiprocessor_count"], limits["max_shared_mem"])
