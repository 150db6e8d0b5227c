"""The mark on a gradient that has been limited, and so is not the derivative of anything."""

from typing import Any

import torch
from torch import Tensor


class NoDerivative(torch.autograd.Function):
    """`apply(message, value, *anchors)` is `value`, and raises if, and only if, that is differentiated.

    The anchors tie it to the graph, even where it looks like a constant.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, value: Tensor, *anchors: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(ctx.message)
