"""Which back end runs an op. `choose` is the only place that decides."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch

from fusedrnn import torch_compat
from fusedrnn.dispatch import gpu

BACKENDS = ("auto", "triton", "cpu", "reference", "native")
_PACKAGES = {"triton": "fusedrnn.kernels", "cpu": "fusedrnn.cpu"}
_TOOLCHAINS = {"triton": "fusedrnn.kernels.runtime.device", "cpu": "fusedrnn.cpu.runtime.threads"}
CPU_IN_BFLOAT16 = "cpu_bfloat16"  # exported programs hold this name
_VARIABLE = "FUSEDRNN_BACKEND"
_KEY = os.environ.encodekey(_VARIABLE)
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Choice(NamedTuple):
    """The back end that runs a call, and why."""

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


class BackendError(RuntimeError):
    """A back end that was asked for cannot run the call."""


class UnknownBackendError(BackendError, ValueError):
    """The name that was asked for is not one of `BACKENDS`."""


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_UNDER_TRANSFORM = Choice("reference", "a torch.func transform or forward-mode differentiation is active")
_COUNTED = Choice("reference", "a FlopCounterMode is active, and cannot see into a kernel")
_NATIVE_BY_RULE = Choice("native", "PyTorch's own op is as fast for this call, by a fixed rule")

_forced = _Forced()
_warned: set[str] = set()


def _checked(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise UnknownBackendError(f"{source} must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one back end: auto, triton, cpu, reference or native.

    Overrides the FUSEDRNN_BACKEND environment variable. Backward uses what its forward used.
    """
    previous, _forced.name = _forced.name, _checked(name, "the back end")
    try:
        yield
    finally:
        _forced.name = previous


def requested() -> str:
    if _forced.name:
        return _forced.name
    # For a name that is not set, `os.environ.get` raises and catches an exception: a tenth of a short call.
    # Dynamo must not see `_data`: it would guard its length, and compile again for any new variable.
    if not torch.compiler.is_dynamo_compiling() and _KEY not in getattr(os.environ, "_data", [_KEY]):
        return "auto"
    return _checked(os.environ.get(_VARIABLE) or "auto", _VARIABLE)


def choose(
    device: torch.device,
    dtype: torch.dtype,
    *,
    native_obstacle: str | None = "PyTorch has no such op",
    kernel_obstacle: str | None = None,
    transformed: bool = False,
    prefer_native: bool = False,
    timed_winner: Callable[[], str | None] | None = None,
    passes_check: Callable[[], bool] | None = None,
) -> Choice:
    """Settle the back end of one call. One that was asked for and cannot run raises, with the reason.

    Args:
        native_obstacle: why PyTorch's own op cannot run this call, or None if it can.
        kernel_obstacle: likewise for our kernels, apart from the device and the dtype.
        transformed: the call is under a transform for which our kernels have no rule. The reference
            then takes their place, even if they were asked for.
        prefer_native: by a fixed rule, PyTorch's own op is at least as fast as our kernels.
        timed_winner: on a GPU, gives "native" or "triton" if both were timed, which overrules that rule.
        passes_check: on a GPU, says whether the kernels for this call match the reference.
    """
    name = requested()
    if name != "auto":
        if name in _PACKAGES:
            obstacle = kernel_obstacle or _obstacle(name, device.type, dtype)
        else:
            obstacle = native_obstacle if name == "native" else None
        if obstacle:
            raise BackendError(f"the {name!r} back end cannot run this call: {obstacle}")
        if name in _PACKAGES and _is_counted():
            return _COUNTED
        return _UNDER_TRANSFORM if transformed and name in _PACKAGES else Choice(name, "it was asked for")

    if torch_compat.transforms_active():
        return _UNDER_TRANSFORM
    if _is_counted():
        return _COUNTED
    compiling, on_gpu = torch.compiler.is_compiling(), device.type == gpu.DEVICE_TYPE
    if compiling:
        native_obstacle = "the call is being compiled or exported"
    if not native_obstacle:
        if torch.jit.is_tracing():
            return Choice("native", "a trace of PyTorch's own op loads without fusedrnn")
        if prefer_native and not (on_gpu and timed_winner is not None):
            return _NATIVE_BY_RULE

    ours, fallback = "triton" if on_gpu else "cpu", "reference" if native_obstacle else "native"
    if obstacle := kernel_obstacle or _obstacle(ours, device.type, dtype, warn=True):
        return Choice(fallback, obstacle)
    if transformed:
        return _UNDER_TRANSFORM

    choice = Choice(ours, native_obstacle or "our kernels suit this call better than PyTorch's own op")
    if on_gpu and timed_winner is not None and not native_obstacle:
        if winner := timed_winner():
            choice = Choice(winner, "it was the faster when both were timed for this class of shape")
        elif prefer_native:
            choice = _NATIVE_BY_RULE
    if choice.name == "triton" and passes_check is not None and not compiling and not passes_check():
        return Choice(fallback, "our kernels failed their check on this card")
    return choice


def _is_counted() -> bool:
    """Checkpointing's two passes must save the same tensors, and a counter may be round only one of them."""
    return torch_compat.counting_flops() and not torch_compat.saved_tensor_hooks(True)


def with_products_in(dtype: torch.dtype, backend: str) -> str:
    """The `backend` of a scan's call. The CPU's tensors are float32 in either case."""
    return CPU_IN_BFLOAT16 if backend == "cpu" and dtype == torch.bfloat16 else backend


@functools.cache
def launchers(backend: str, op: str) -> ModuleType:
    """The module with `op`'s launchers for "triton" or "cpu". Triton and Numba load on first use."""
    return importlib.import_module(f"{_PACKAGES[backend]}.{op}")


def _obstacle(backend: str, device_type: str, dtype: torch.dtype, warn: bool = False) -> str | None:
    """Why the kernels of "triton" or "cpu" cannot run on such tensors, if they cannot."""
    if dtype not in _KERNEL_DTYPES:
        return f"the kernels take float32, float16 and bfloat16, not {dtype}"
    if device_type not in (("cpu",) if backend == "cpu" else ("cuda", "cpu")):
        return f"the tensors are on {device_type}"
    if backend == "cpu" and torch.compiler.is_exporting() and importlib.util.find_spec("numba"):
        return None  # no kernel runs yet, and Numba cannot be imported while an export has replaced `max`
    failure = _import_failure(backend)
    if not failure and backend == "triton":
        failure = launchers(backend, "runtime.device").obstacle(device_type)
    if failure and warn and failure not in _warned:
        _warned.add(failure)
        warnings.warn(f"fusedrnn is using a slower path: {failure}", RuntimeWarning, stacklevel=2)
    return failure


torch_compat.constant_under_dynamo(_obstacle)


@functools.cache
def _import_failure(backend: str) -> str | None:
    try:
        importlib.import_module(_TOOLCHAINS[backend])
    except Exception as error:  # a broken install can raise anything
        return f"{'Triton' if backend == 'triton' else 'Numba'} failed to import ({error})"
    return None
