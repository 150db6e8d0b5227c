"""The LSTM and the GRU with layer normalisation (Ba, Kiros and Hinton, 2016)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fusedrnn.cells.base import Cell

# The first gain of the state's product. A norm undoes the small scale of new weights, so at a gain of 1 the
# recurrence would start out chaotic, with a gradient that grows exponentially with the sequence's length.
RECURRENT_GAIN = 0.1


class _LayerNormCell(Cell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        if not eps > 0:  # without it, the norm of a zero state is 0 / 0
            raise ValueError(f"eps must be positive, got {eps}")
        self.eps = float(eps)
        self._create_parameters(lambda *shape: nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))

    def _create_parameters(self, parameter: Callable[..., nn.Parameter]) -> None:
        """Create and initialise them. `parameter(*shape)` makes one on the cell's device and in its dtype."""
        raise NotImplementedError

    def _norm(self, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.layer_norm(x, gain.shape, gain, bias, self.eps)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.eps == 1e-5 else f", eps={self.eps}")


class LayerNormLSTMCell(_LayerNormCell):
    """An LSTM cell that normalises each product, over all four gates, and the cell state that tanh reads.

    The state is (h, c), and it carries c as it was before the norm. The gates are in the order i, f, g, o.
    """

    def _create_parameters(self, parameter: Callable[..., nn.Parameter]) -> None:
        self.weight_ih = parameter(4 * self.hidden_size, self.input_size)
        self.weight_hh = parameter(4 * self.hidden_size, self.hidden_size)
        self.gain_ih = parameter(4 * self.hidden_size)
        self.gain_hh = parameter(4 * self.hidden_size)
        self.bias = parameter(4 * self.hidden_size)
        self.gain_cell = parameter(self.hidden_size)
        self.bias_cell = parameter(self.hidden_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        # With a bias of zero, inputs of zero would hold the state at zero. A norm is steepest there, and a
        # few such steps would make the gradient overflow.
        self._draw_like_stock(self.weight_ih, self.weight_hh, self.bias)
        self.bias.chunk(4)[1].add_(1)  # the forget gate starts mostly open
        self.gain_ih.fill_(1)
        self.gain_hh.fill_(RECURRENT_GAIN)
        self.gain_cell.fill_(1)
        self.bias_cell.zero_()

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        h, c = self._state(input, hx, count=2)
        from_input = self._norm(F.linear(input, self.weight_ih), self.gain_ih, self.bias)
        from_state = self._norm(F.linear(h, self.weight_hh), self.gain_hh)
        i, f, g, o = (from_input + from_state).chunk(4, dim=-1)

        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self._norm(c, self.gain_cell, self.bias_cell).tanh()
        return h, c


class LayerNormGRUCell(_LayerNormCell):
    """PyTorch's GRU cell, with each product normalised over all three gates.

    The state is the tensor h. The gates are in the order r, z, n.
    """

    def _create_parameters(self, parameter: Callable[..., nn.Parameter]) -> None:
        self.weight_ih = parameter(3 * self.hidden_size, self.input_size)
        self.weight_hh = parameter(3 * self.hidden_size, self.hidden_size)
        self.gain_ih = parameter(3 * self.hidden_size)
        self.gain_hh = parameter(3 * self.hidden_size)
        self.bias_ih = parameter(3 * self.hidden_size)
        self.bias_hh = parameter(3 * self.hidden_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        # The biases are not zero, for the reason given in LayerNormLSTMCell.
        self._draw_like_stock(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        self.gain_ih.fill_(1)
        self.gain_hh.fill_(RECURRENT_GAIN)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        (h,) = self._state(input, None if hx is None else (hx,), count=1)
        from_input = self._norm(F.linear(input, self.weight_ih), self.gain_ih, self.bias_ih)
        from_state = self._norm(F.linear(h, self.weight_hh), self.gain_hh, self.bias_hh)
        input_r, input_z, input_n = from_input.chunk(3, dim=-1)
        state_r, state_z, state_n = from_state.chunk(3, dim=-1)

        r = (input_r + state_r).sigmoid()
        z = (input_z + state_z).sigmoid()
        n = (input_n + r * state_n).tanh()
        return n + z * (h - n)
