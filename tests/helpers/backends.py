"""Running a test on one back end, with proof that it was that one."""

import contextlib
from pathlib import Path
from unittest import mock

import torch
from triton.compiler import CompiledKernel
from triton.runtime.jit import KernelInterface

import fusedrnn
from fusedrnn import reference
from fusedrnn.ops.rnn import native
from fusedrnn.ops.scan import plain_loop

OURS = ("reference", "cpu", "triton")
SHARED = Path(__file__).parents[3] / "shared"  # optional: real data, and numbers from Kaldi


def device_of(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def _recording(owner, attribute, names, name_of):
    """A patch under which each call of `owner.attribute` adds a name to `names`."""
    original = getattr(owner, attribute)

    def recorded(*args, **kwargs):
        names.append(name_of(*args))
        return original(*args, **kwargs)

    return mock.patch.object(owner, attribute, recorded)


@contextlib.contextmanager
def triton_launches():
    """Yields a list that gains the name of each Triton kernel launched."""
    names = []
    with (
        _recording(KernelInterface, "__getitem__", names, lambda kernel, grid: kernel.fn.__name__),
        _recording(CompiledKernel, "__getitem__", names, lambda kernel, grid: kernel.name),
    ):
        yield names


@contextlib.contextmanager
def backends_that_run():
    """Yields a list that gains a back end's name whenever that back end computes something."""
    from fusedrnn.cpu.runtime.kernel import Kernel  # some tests set the CPU kernels up before they load

    names = []
    entry_points = {
        "triton": [(KernelInterface, "__getitem__"), (CompiledKernel, "__getitem__")],
        "cpu": [(Kernel, "prepare")],
        "native": [(native, "torch_op"), (torch, "lstm_cell")],
        "reference": [
            (reference.scan, "scan"),
            (plain_loop, "run"),
            (reference.embedding, "gradient"),
            (reference.embedding_bag, "reduce_bags"),
            (reference.cross_entropy, "row_losses"),
            (reference.max_change, "limited"),
            (reference.optimizer_step, "step"),
            (reference.rnnt, "rnnt_loss"),
            (reference.rnnt, "rnnt_joint_loss"),
        ],
    }
    with contextlib.ExitStack() as stack:
        for backend, places in entry_points.items():
            for owner, attribute in places:
                stack.enter_context(_recording(owner, attribute, names, lambda *_, name=backend: name))
        yield names


@contextlib.contextmanager
def poisoned_memory():
    """Fill what `torch.empty` and its kin return with NaN, or the largest integer."""

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if tensor.is_floating_point() or tensor.is_complex():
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
def running_on(backend, *, also=()):
    """Force a back end, on poisoned memory, and yield its device.

    This fails if a back end ran that is not this one or in `also`, or if kernels were asked for and none ran.
    """
    with fusedrnn.use_backend(backend), poisoned_memory(), backends_that_run() as ran:
        yield device_of(backend)
    allowed = {"cpu", "native"} if backend == "auto" else {backend, *also}
    assert set(ran) <= allowed, f"{backend} was asked for, and {set(ran)} ran"
    assert backend in ran or backend not in ("cpu", "triton"), f"no {backend} kernel ran"
