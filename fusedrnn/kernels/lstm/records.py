"""What the LSTM's scans take and give.

T is steps, B rows, D directions, H cells, R the state's width (H with no projection) and P the outputs that
do not recur. Gates are in PyTorch's order: i, f, g, o.
"""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """The matrices have the input's dtype, and the biases are float32."""

    input: Tensor  # [D, 4H, I]
    recurrent: Tensor  # [D, 4H, R]
    bias: Tensor | None = None  # [D, 4H]
    projection: Tensor | None = None  # [D, R + P, H]
    projection_bias: Tensor | None = None  # [D, R + P]
    peephole: Tensor | None = None  # [D, 3, H]


class Saved(NamedTuple):
    """All that backward needs of the steps from `start` to `stop`.

    All is zero at a step that is SKIP, and so is `state` at one that is FROZEN.
    """

    gates: Tensor  # [D, steps, B, 4H] float32, after their nonlinearities
    cell: Tensor  # [D, steps, B, H] float32, as the step read it
    state: Tensor  # [D, steps, B, R], as it entered the recurrent product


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
