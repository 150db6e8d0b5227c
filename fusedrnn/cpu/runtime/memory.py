"""Allocation of large buffers. Modules and optimizers import this file too, so it must not import Numba."""

import ctypes
import functools
import mmap

import torch

LINE = 16  # floats in a cache line
GAP = 2048  # floats between two threads' memory, or one core would prefetch the lines that the other writes
_HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")
_madvise = None
if hasattr(mmap, "MADV_HUGEPAGE"):
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask Linux for huge pages under a tensor that is new and not yet written, and return it.

    The allocator hands large buffers back to the system, and faulting them in again 4 KB at a
    time can take as long as the arithmetic. Huge pages also spare the scattered reads of an
    embedding table many TLB misses.
    """
    if _madvise and type(tensor) is torch.Tensor and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(start, size, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 60 MB of freed memory, rather than fault a call's buffers in again at each call.

    It keeps twice the largest block that has been freed, of those under 32 MB. This one is never touched.
    """
    bytes(30 << 20)


def floats(*shape: int) -> torch.Tensor:
    """An uninitialised float32 tensor."""
    return on_huge_pages(torch.empty(shape, dtype=torch.float32, device=_CPU))
