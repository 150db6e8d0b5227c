"""All that the self-check and autotuning know about CUDA. Tests replace it, to run the rest on a CPU."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

DEVICE_TYPE = "cuda"

_CUDNN_LAYERS: Any = torch.backends.cudnn.rnn
_MATMUL = torch.backends.cuda.matmul


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def hardware(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.multi_processor_count} SMs, cuDNN {torch.backends.cudnn.version()}"


def precisions() -> tuple[str, str]:
    """PyTorch's settings for float32 in cuDNN's layers and in `torch.matmul`. "tf32" allows that format."""
    return _CUDNN_LAYERS.fp32_precision, _MATMUL.fp32_precision


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def run_isolated(work: Callable[[], Result], device: torch.device) -> Result:
    """Run `work` on a new thread, and wait for it.

    Grad mode, autocast, dispatch modes and the hooks of activation checkpointing all belong to a
    thread, so the work neither sees the caller's nor disturbs them.
    """

    def run() -> Result:
        # The caller may be autograd's own thread for this device, so backward must not queue work for it.
        with current(device), torch.autograd.set_multithreading_enabled(False):
            return work()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
