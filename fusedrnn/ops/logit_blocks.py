"""An output layer that makes its logits a block of rows at a time, for the joiner and the cross-entropy.

`kernels` is a back end's launchers for the transducer loss, which `fusedrnn.ops.rnnt_passes` describes.
"""

from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor


def as_rows(kernels: ModuleType, tensor: Tensor) -> Tensor:
    """The tensor as a contiguous matrix, in the dtype that the kernels compute in."""
    return tensor.to(kernels.compute_dtype(tensor.dtype)).contiguous().flatten(0, -2)


class BlockedLinear:
    """`linear(hidden, weight, bias)` and its gradients, for `num_rows` rows in all, in reused buffers."""

    def __init__(self, kernels: ModuleType, weight: Tensor, bias: Tensor | None, num_rows: int) -> None:
        self.kernels, self.num_rows = kernels, num_rows
        self.weight = as_rows(kernels, weight)
        self.bias = None if bias is None else bias.to(self.weight.dtype)
        # With few rows a product is bound by reading the weights. A multiple of 256 keeps blocks aligned.
        self.block_rows = 256 * max(1, kernels.BLOCK_ELEMENTS // (256 * max(weight.shape)))
        self._logits = self.new_buffer(len(weight))

    def new_buffer(self, columns: int) -> Tensor:
        """A matrix with the rows of the largest block."""
        return self.weight.new_empty(min(self.block_rows, self.num_rows), columns)

    def blocks(self) -> Iterator[slice]:
        for start in range(0, self.num_rows, self.block_rows):
            yield slice(start, min(start + self.block_rows, self.num_rows))

    def logits(self, hidden: Tensor) -> Tensor:
        """One block's logits, which the next call overwrites."""
        logits = self._logits[: len(hidden)]
        self.kernels.multiply_into(hidden, self.weight.T, self.bias, logits)
        return logits

    def backward(
        self,
        grad_logits: Tensor,
        hidden: Tensor,
        grad_hidden: Tensor | None,
        grad_weight: Tensor | None,
        grad_bias: Tensor | None,
    ) -> None:
        """Fill one block's `grad_hidden`, and add its share to the other two, which are float32."""
        if grad_hidden is not None:
            self.kernels.multiply_into(grad_logits, self.weight, None, grad_hidden)
        if grad_weight is not None:
            self.kernels.multiply_into(grad_logits.T, hidden, grad_weight, grad_weight)
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=torch.float32)
