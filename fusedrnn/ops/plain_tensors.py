"""Which tensors a kernel may be given. It trusts its pointers, so each must have memory of its own."""

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat


def being_traced() -> bool:
    """Whether ops are being recorded. In torch 2.11 only the modes show that while backward is traced."""
    return torch.compiler.is_compiling() or torch_compat.dispatch_modes() > 0


def subclass_obstacle(*tensors: Tensor | None) -> str | None:
    """A `kernel_obstacle` for `choose`. The subclasses that a compiler traces with never reach a kernel."""
    if not being_traced():
        for tensor in tensors:
            if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
                return f"a tensor is a {type(tensor).__name__}, which may have no memory of its own"
    return None


def backward_needs_reference(*grads: Tensor) -> bool:
    """Whether this backward pass will itself be differentiated, or has gradients that no kernel can read."""
    if torch.is_grad_enabled() or torch_compat.transforms_active() or subclass_obstacle(*grads):
        return True
    return not torch.compiler.is_compiling() and any(map(torch_compat.is_legacy_batched, grads))
