"""Which tensors a kernel may be given. It trusts its pointers, so each must have memory of its own.

A tensor subclass, such as a `DTensor`, goes to PyTorch's own op or the reference. A lazy tensor (autograd's
zeros that have no memory, or a negated view) is filled in by the dispatcher on its way to a registered op.
So only two kinds of code must look out for one: what goes round the dispatcher, and an op that takes a
`Tensor?[]`, into which the dispatcher does not look.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat

PLAIN_TYPES = (Tensor, nn.Parameter)


def being_traced() -> bool:
    """Whether ops are being recorded. In torch 2.11 only the modes show that while backward is traced."""
    return torch.compiler.is_compiling() or torch_compat.dispatch_modes() > 0


def subclass_obstacle(*tensors: Tensor | None) -> str | None:
    """A `kernel_obstacle` for `choose`.

    The subclasses that a compiler traces with never reach a kernel. Dynamo hides them, and shows the user's.
    """
    if torch.compiler.is_dynamo_compiling() or not being_traced():
        for tensor in tensors:
            if tensor is not None and type(tensor) not in PLAIN_TYPES:
                return f"a tensor is a {type(tensor).__name__}, which may have no memory of its own"
    return None


def backward_needs_reference(*grads: Tensor) -> bool:
    """Whether this backward pass will itself be differentiated, or has gradients that no kernel can read."""
    if torch.is_grad_enabled() or torch_compat.transforms_active() or subclass_obstacle(*grads):
        return True
    return not torch.compiler.is_compiling() and any(map(torch_compat.is_legacy_batched, grads))


def is_readable(x: Tensor) -> bool:
    """Whether the tensor's values are what lies at its address."""
    if type(x) not in PLAIN_TYPES or x.is_sparse or x.is_neg() or torch_compat.is_zero_tensor(x):
        return False
    return bool(x.data_ptr()) or not x.numel()


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether a kernel may read these by address, and no tracer or dispatch mode needs to see the op."""
    return not (being_traced() or torch.jit.is_tracing()) and all(map(is_readable, tensors))


def made_readable(x: Any) -> Any:
    """The tensor, or a plain copy of it if a kernel cannot read it. None stays None."""
    if x is None or is_readable(x):
        return x
    copy = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    copy.copy_(x)
    if not is_readable(copy):
        raise RuntimeError(
            f"the kernels need the values of a {type(x).__name__} on {x.device}, which has none"
        )
    return copy


def may_overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether the stretches of memory that any two of these readable tensors span have a byte in common."""
    end = 0
    for start, size in sorted([(x.data_ptr(), _span(x)) for x in tensors]):
        if size and start < end:
            return True
        end = max(end, start + size)
    return False


def _span(x: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if x.is_contiguous():
        return x.nbytes
    return x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)))
