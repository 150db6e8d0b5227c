"""Running a test on one back end, with proof that it was that one."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface

import fusedrnn

OURS = ("reference", "cpu", "triton")
SHARED = Path(__file__).parents[3] / "shared"  # optional: real data, and numbers from Kaldi


def device_of(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def triton_launches():
    """Yields a list that gains the name of each Triton kernel launched."""
    names = []
    bind_grid = KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.fn.__name__)
        return bind_grid(kernel, grid)

    with mock.patch.object(KernelInterface, "__getitem__", record):
        yield names


@contextlib.contextmanager
def poisoned_memory():
    """Fill what `torch.empty` and its kin return with NaN, or the largest integer."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point():
                tensor.data.fill_(torch.nan)
            elif tensor.dtype != torch.bool:
                tensor.data.fill_(torch.iinfo(tensor.dtype).max)
            return tensor

        return poisoned

    with (
        mock.patch.object(torch, "empty", poisoning(torch.empty)),
        mock.patch.object(torch, "empty_like", poisoning(torch.empty_like)),
        mock.patch.object(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty)),
    ):
        yield


@contextlib.contextmanager
def running_on(backend):
    """Force a back end, on poisoned memory, and yield its device. Fails if another one ran."""
    with fusedrnn.use_backend(backend), poisoned_memory(), triton_launches() as launches:
        yield device_of(backend)
    assert bool(launches) == (backend == "triton"), f"{backend} launched {launches}"
