"""What the cells share, so that each of them is left with its parameters and its equations."""

import math
from collections.abc import Sequence
from numbers import Integral

from torch import Tensor, nn


class Cell(nn.Module):
    """A cell with an input of width I, whose state is one or more tensors of width H."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        check_size("input_size", input_size)
        check_size("hidden_size", hidden_size)
        self.input_size, self.hidden_size = int(input_size), int(hidden_size)

    def _draw_like_stock(self, *parameters: Tensor) -> None:
        """Fill the parameters as PyTorch's cells do, uniformly between -1/sqrt(H) and 1/sqrt(H)."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in parameters:
            nn.init.uniform_(parameter, -bound, bound)

    def _state(self, input: Tensor, hx: Sequence[Tensor] | None, count: int) -> Sequence[Tensor]:
        """The state's `count` tensors, which are zeros if `hx` is None.

        A wrong shape raises the type of exception that `nn.LSTMCell` raises, and never broadcasts.
        """
        name, shape = type(self).__name__, list(input.shape)
        if len(shape) not in (1, 2):
            raise ValueError(f"{name}: the input must be 1D or 2D, got {len(shape)}D")
        if shape[-1] != self.input_size:
            raise RuntimeError(f"{name}: the input must have a width of {self.input_size}, got {shape}")
        expected = [*shape[:-1], self.hidden_size]
        if hx is None:
            return [input.new_zeros(expected)] * count

        if not isinstance(hx, tuple | list) or not all(isinstance(tensor, Tensor) for tensor in hx):
            raise TypeError(
                f"{name}: hx must be {'a tensor' if count == 1 else f'a tuple of {count} tensors'}"
            )
        if len(hx) != count:
            raise RuntimeError(f"{name}: hx must have {count} tensors, got {len(hx)}")
        for tensor in hx:
            if (got := list(tensor.shape)) != expected:
                error = RuntimeError if len(got) in (1, 2) else ValueError
                raise error(f"{name}: a state must be {expected} for an input of {shape}, got {got}")
        return hx

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


def check_size(name: str, size: int) -> None:
    if not isinstance(size, Integral) or isinstance(size, bool):
        raise TypeError(f"{name} must be an integer, got {size!r}")
    if size <= 0:
        raise ValueError(f"{name} must be positive, got {size}")
