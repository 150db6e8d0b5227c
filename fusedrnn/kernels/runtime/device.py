"""The card that Triton would launch on."""

import contextlib
import functools
from typing import Any, Literal, NamedTuple

import torch
import triton
from triton.backends.driver import DriverBase

INTERPRETED: bool = triton.knobs.runtime.interpret  # Triton too reads this as the kernels are imported

Like = Literal["cudnn", "matmul"]  # whose setting for TF32 a product follows


class Card(NamedTuple):
    arch: int  # compute capability: 90 for an H100
    sm_count: int
    shared_bytes: int  # the most that one program may use


def current_card() -> Card | None:
    """The current device's limits, or None if no card will run the kernels. Call it under `on_device`."""
    driver = _driver()
    # The interpreter runs programs in turn, so the first would wait at a barrier for ever.
    if driver is None or (INTERPRETED and isinstance(driver, DriverBase)):
        return None
    return _card(driver, driver.get_current_device())


def uses_tf32(dtype: torch.dtype, like: Like) -> bool:
    """Whether `nn.LSTM`, or else `torch.matmul`, would multiply in TF32 on the current card."""
    if dtype != torch.float32 or INTERPRETED:
        return False
    settings = torch.backends.cudnn.rnn if like == "cudnn" else torch.backends.cuda.matmul
    card = current_card() if settings.fp32_precision == "tf32" else None
    return card is not None and card.arch >= 80


def on_device(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Make the tensor's device current: Triton launches on the current device's current stream."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def obstacle(device_type: str) -> str | None:
    """Why the kernels cannot run on tensors of this device type, if they cannot."""
    if INTERPRETED:
        return None
    if device_type != "cuda":
        driver = _driver()
        if driver is not None and not isinstance(driver, DriverBase):
            return None  # the tests' driver compiles without running, so it takes tensors from anywhere
        return f"the tensors are on {device_type}; Triton needs a CUDA device, or TRITON_INTERPRET=1"
    if failure := _driver_failure():
        return failure
    target = _driver().get_current_target()
    if target.backend != "cuda":
        return "the kernels are written for NVIDIA cards"
    if target.arch < 70:
        return f"Triton needs a card of compute capability 7.0 or more, and this one has {target.arch / 10}"
    return None


def _driver() -> Any:
    try:
        return triton.runtime.driver.active
    except Exception:  # there is no card, or the driver failed to load: see `_driver_failure`
        return None


@functools.cache
def _driver_failure() -> str | None:
    """Why Triton's driver does not load. The answer is cached, since each attempt runs the C compiler."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # a failed build and a missing libcuda raise types of their own
        return f"Triton could not load its driver, which needs a C compiler and Python's headers ({error})"
    return None


@functools.lru_cache(maxsize=64)
def _card(driver: Any, index: int) -> Card:
    limits = driver.utils.get_device_properties(index)
    return Card(driver.get_current_target().arch, limits["multiprocessor_count"], limits["max_shared_mem"])
