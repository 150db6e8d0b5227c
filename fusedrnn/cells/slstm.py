"""The sLSTM of the xLSTM paper (Beck and others, 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fusedrnn.cells.base import Cell, check_size

State = tuple[Tensor, Tensor, Tensor, Tensor]


class SLSTMCell(Cell):
    """An LSTM cell whose input gate is an exponential, and whose units recur only within their own head.

    The state is (h, c, n, m). The cell c is a weighted sum of candidates and n is the sum of the weights, so
    c / n is their average. Both are stored divided by exp(m), which keeps them from overflowing.

    The gates are in the order i, f, z, o. For K heads of D units each, `weight_hh` is [K, 4, D, D]: head,
    gate, the unit written and the unit read.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_heads: int = 1,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        check_size("num_heads", num_heads)
        if hidden_size % num_heads:
            raise ValueError(f"num_heads must divide hidden_size ({hidden_size}), got {num_heads}")
        self.num_heads, self.head_size = int(num_heads), int(hidden_size // num_heads)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight_ih = parameter(4 * hidden_size, input_size)
        self.weight_hh = parameter(num_heads, 4, self.head_size, self.head_size)
        self.bias = parameter(4 * hidden_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self._draw_like_stock(self.weight_ih, self.weight_hh)
        self.bias.zero_()
        # Each head gets a range of memories, from about 150 steps in its first unit to 1 in its last.
        forget_bias = self.bias.view(4, self.num_heads, self.head_size)[1]
        forget_bias.copy_(torch.linspace(5, -2, self.head_size))

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        h, c, n, m = self._state(input, hx, count=4)
        heads = h.unflatten(-1, (self.num_heads, self.head_size))
        from_state = torch.einsum("...kd,kged->...gke", heads, self.weight_hh).flatten(-3)
        log_i, f, z, o = (F.linear(input, self.weight_ih, self.bias) + from_state).chunk(4, dim=-1)

        # The new m is the larger gate's logarithm, so that one gate becomes 1 and the other at most 1. Where
        # the cell is empty, as at the start or after a reset, the 1 must go to the input gate: else that
        # gate could round to zero, and c / n would be 0 / 0.
        log_f = F.logsigmoid(f) + m
        log_f = torch.where(n == 0, torch.minimum(log_f, log_i), log_f)
        m = torch.maximum(log_i, log_f)
        i, f = (log_i - m).exp(), (log_f - m).exp()

        c = f * c + i * z.tanh()
        n = f * n + i
        return o.sigmoid() * c / n, c, n, m

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.num_heads == 1 else f", num_heads={self.num_heads}")
