"""The records that the LSTM's back ends agree on. Nothing here depends on a tile or a device.

T is steps, B rows, D directions, I inputs, H cells, R the state's width (H with no projection) and P the
outputs that do not recur. Gates are in PyTorch's order: i, f, g, o. `kernels.lstm` and `cpu.lstm` each
give `matmul`, `forward_scan` and `backward_scan` over these records.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn.scan import FROZEN, SKIP, Matmul, ScanOptions

State = tuple[Tensor, Tensor]  # (h, c), as in nn.LSTM

# A layer's clip counts, int64 [D, 2, 3], have a row for each clipper. The joint clipper uses the cell's.
CELL_CLIPPER, STATE_CLIPPER = range(2)


class Weights(NamedTuple):
    """One layer's parameters. The matrices have the input's dtype, and the biases are float32 or wider."""

    input: Tensor  # [D, 4H, I]
    recurrent: Tensor  # [D, 4H, R]
    bias: Tensor | None = None  # [D, 4H]
    projection: Tensor | None = None  # [D, R + P, H]
    projection_bias: Tensor | None = None  # [D, R + P]
    peephole: Tensor | None = None  # [D, 3, H]


class LayerCall(NamedTuple):
    """The arguments of one layer."""

    input: Tensor  # [T, B, I]
    state: Tensor  # [D, B, R]
    cell: Tensor  # [D, B, H]
    weights: Weights
    options: ScanOptions
    flags: Tensor | None = None  # [D, T, B]
    state_mask: Tensor | None = None  # [D, B, R]  recurrent dropout
    counts: Tensor | None = None  # [D, 2, 3]  backward adds its clip counts here

    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The arguments that can have a gradient."""
        return self.input, self.state, self.cell, *self.weights

    def kept_steps(self, sequence: Tensor) -> Tensor:
        """The steps of a sequence [T, B, width] through which gradients flow."""
        start, stop = self.options.start, self.options.stop
        return sequence if stop - start == sequence.shape[0] else sequence[start:stop]

    def live_rows(self) -> Tensor | None:
        """bool [steps * B]: the rows of those steps that have a gradient, or None for all."""
        if self.flags is None:
            return None
        return (self.kept_steps(self.flags[0]) & (SKIP | FROZEN) == 0).flatten()

    def kept_rows(self, sequence: Tensor, live: Tensor | None) -> Tensor:
        """Those steps as [D, steps * B, width]. Padding is replaced, since zero times NaN is NaN."""
        rows = self.kept_steps(sequence).flatten(0, 1)
        rows = rows if live is None else torch.where(live.unsqueeze(1), rows, 0)
        return rows.expand(self.state.shape[0], -1, -1)


class Saved(NamedTuple):
    """All that backward needs of the steps from `start` to `stop`.

    All is zero at a step that is SKIP, and so is `state` at one that is FROZEN.
    """

    gates: Tensor  # [D, steps, B, 4H] float32, after their nonlinearities
    cell: Tensor  # [D, steps, B, H] float32, as the step read it
    state: Tensor  # [D, steps, B, R], as it entered the recurrent product
    donated: bool = False  # no later backward pass will read these, so this one may write over `gates`


class ForwardResult(NamedTuple):
    output: Tensor  # [T, B, D * R]
    state: Tensor  # [D, B, R], in the initial state's dtype
    cell: Tensor  # [D, B, H], in the initial cell's dtype
    hidden: Tensor | None  # [D, T, B, H]  o * tanh(c), where P > 0
    saved: Saved


class BackwardResult(NamedTuple):
    """The results for each row are zero at a step that is SKIP or FROZEN."""

    grad_gates: Tensor  # [D, steps, B, 4H], before their nonlinearities
    grad_projection: Tensor | None  # [D, steps, B, R]
    hidden: Tensor | None  # [D, steps, B, H], the projection's input again
    grad_bias: Tensor  # [D, 4H] float32
    grad_peephole: Tensor | None  # [D, 3, H] float32
    grad_state: Tensor  # [D, windows * B, R], for the state that each window read first
    grad_cell: Tensor  # [D, windows * B, H]
    counts: Tensor  # [D, 2, 3]


class Rows(NamedTuple):
    """What each parameter met, and the gradient of what it gave, at the N = steps * B rows."""

    input: Tensor  # [D, N, I]
    state: Tensor  # [D, N, R]
    grad_gates: Tensor  # [D, N, 4H]
    hidden: Tensor | None  # [D, N, H]
    grad_projection: Tensor | None  # [D, N, R + P]
    grad_bias: Tensor  # [D, 4H], already summed
    grad_peephole: Tensor | None  # [D, 3, H], already summed
    cells: Callable[[], tuple[Tensor, Tensor]]  # [D, N, H] each, as read and as written
    live: Tensor | None  # [N] bool: the rows that have a gradient, or None for all


# Given the names of the `Weights` that are wanted, a rule returns at least their gradients, by name.
GradientRule = Callable[[Rows, Collection[str], Matmul], dict[str, Any]]
