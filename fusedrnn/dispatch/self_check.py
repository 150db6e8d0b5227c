"""`auto` checks a Triton kernel against the reference before its first use, on the card at hand.

A trial is a function that draws small inputs from a `Draw`, runs an op, and returns the results.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.dispatch import gpu
from fusedrnn.dispatch.backend import use_backend

# Errors are measured against a tensor's largest value. Rounding stays well below these.
TOLERANCES = {"float32": 2e-4, "tf32": 1e-2, "float16": 2e-2, "bfloat16": 8e-2}
# The user's settings may have a float32 kernel multiply in TF32.
_PRECISIONS = {torch.float32: "tf32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_verdicts: dict[Hashable, bool] = {}


class Draw:
    """A trial's inputs, from a generator of its own. Both sides get values that `dtype` holds exactly."""

    def __init__(self, device: torch.device, dtype: torch.dtype, oracle: bool) -> None:
        self.device, self.dtype, self.oracle = device, dtype, oracle
        self._generator = torch.Generator(device).manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device, dtype=torch.float32)

    def normal(self, *shape: int, deviation: float = 1.0, wide: bool = False) -> Tensor:
        """A tensor that requires a gradient. `wide` is for what the kernels take in float32 in any case."""
        values = torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.float32)
        held = torch.float64 if self.oracle else torch.float32 if wide else self.dtype
        return (deviation * values).to(self.dtype).to(held).requires_grad_()

    def upstream(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [self.normal(*output.shape).to(output.dtype) for output in outputs]

    def gradients(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
        return list(torch.autograd.grad(outputs, leaves, self.upstream(outputs)))


Trial = Callable[[Draw], Sequence[Tensor]]


def passes(kernel: str, key: Hashable, device: torch.device, dtype: torch.dtype, trial: Trial) -> bool:
    """The verdict on the configuration `key`, reached once. Nothing is tried during graph capture."""
    verdict = _verdicts.get((kernel, key, device, dtype))
    if verdict is None:
        if gpu.capturing(device):
            return True
        fault = fault_of(lambda: difference(trial, device, dtype), device)
        verdict = _verdicts[kernel, key, device, dtype] = fault is None
        if fault:
            report(kernel, device, fault)
    return verdict


def report(kernel: str, device: torch.device, fault: str) -> None:
    message = (
        f"fusedrnn's {kernel} kernel failed its check on {gpu.hardware(device)}, so a slower path "
        f"runs: {fault}. Please report this, with the output of `fusedrnn check`."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def tolerance(dtype: torch.dtype) -> float:
    return TOLERANCES[_PRECISIONS[dtype]]


def check_of(
    kernel: str, like: Tensor, trial: Callable[..., Sequence[Tensor]], *sizes: Any
) -> Callable[[], bool]:
    """The `passes_check` for `choose` that runs `trial(draw, *sizes)` in `like`'s device and dtype."""
    return lambda: passes(kernel, sizes, like.device, like.dtype, lambda draw: trial(draw, *sizes))


def difference(trial: Trial, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the trial's results on Triton differ from those on the reference, if they do."""

    def results(oracle: bool) -> Sequence[Tensor]:
        with use_backend("reference" if oracle else "triton"):
            return [result.detach() for result in trial(Draw(device, dtype, oracle))]

    for got, expected in zip(results(oracle=False), results(oracle=True), strict=True):
        error = float((got - expected).abs().max() / expected.abs().max().clamp(min=1e-3))
        if not error <= tolerance(dtype):
            return f"it differs from the reference by {error:.1e}"
    return None


def fault_of(compare: Callable[[], str | None], device: torch.device) -> str | None:
    """The fault that `compare` returns or raises. It runs apart from the caller's modes."""
    try:
        return gpu.run_isolated(compare, device)
    except torch.OutOfMemoryError:  # the kernel is not at fault, and the reference would need even more
        warnings.warn("fusedrnn had no memory to check a kernel before use", RuntimeWarning, stacklevel=2)
        return None
    except Exception as error:  # a compiler or a driver can raise anything
        return f"{type(error).__name__}: {error}"
