"""`LSTM`, the drop-in for `nn.LSTM`."""

import itertools
import operator

import torch
from torch import Tensor, nn
from torch.types import Device

from fusedrnn.nn.lstm_cell import reset_like_stock
from fusedrnn.nn.stack import Input, Stack
from fusedrnn.nn.tracers import refuse_script
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.limits import GradScale
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.scan.flags import GradWindow, Lengths
from fusedrnn.records.calls import Parameters, State


# This does not derive from nn.LSTM, because torch.compile refuses every subclass of that.
class LSTM(Stack):
    """`nn.LSTM` on fused kernels, with its arguments, parameters and input forms, and these options.

    Args:
        peephole: add `peephole_l{k}[_reverse]`, [3, H] for the gates i, f and o, starting at zero.
        clip_threshold: for each sequence and step, limit the gradient of the state that the step wrote.
        clip_mode: "joint" takes one norm over cell and state, "split" a norm of each, and "value"
            clamps their elements.
        bptt_steps: no gradient crosses a multiple of this many steps.
        weight_dropout: DropConnect on `weight_hh`, with one mask a call.
        recurrent_dropout: dropout on the state entering `weight_hh`, with one mask a call.
        grad_scale: the loss scale, or a callable that gives it, by which the threshold is multiplied.
    """

    peephole: bool
    _option_names = ("peephole", *Stack._option_names)
    _short_call_settings = operator.attrgetter(*nn.RNNBase.__constants__, "training", *_option_names)

    # nn.LSTM's public helpers, for programs that call them.
    get_expected_cell_size = nn.LSTM.get_expected_cell_size
    check_forward_args = nn.LSTM.check_forward_args  # type: ignore[assignment]
    permute_hidden = nn.LSTM.permute_hidden  # type: ignore[assignment]

    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = DEFAULTS["peephole"],
        clip_threshold: float | None = DEFAULTS["clip_threshold"],
        clip_mode: str = DEFAULTS["clip_mode"],
        bptt_steps: int | None = DEFAULTS["bptt_steps"],
        weight_dropout: float = DEFAULTS["weight_dropout"],
        recurrent_dropout: float = DEFAULTS["recurrent_dropout"],
        grad_scale: GradScale = DEFAULTS["grad_scale"],
    ) -> None:
        stock = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, proj_size
        nn.RNNBase.__init__(self, "LSTM", *stock, device, dtype)  # `super()` may be an nn.LSTM
        self._take_options(locals())

    def _add_extras(self) -> None:
        super()._add_extras()
        if self.peephole:
            like = next(self.parameters())
            for suffix in itertools.chain(*self._suffixes()):
                self.register_parameter(
                    "peephole" + suffix, nn.Parameter(like.new_zeros(3, self.hidden_size))
                )

    def reset_parameters(self) -> None:
        reset_like_stock(self, self.hidden_size)

    def forward(
        self,
        input: Input,
        hx: State | None = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        grad_window: GradWindow = None,
    ) -> tuple[Input, State]:
        """Returns `output, (h_n, c_n)`, as `nn.LSTM` does.

        Args:
            lengths: [B] steps in each row, in any order, zero allowed. The same as packing.
            reset: shaped like the input without its last axis. Anything but zero starts a new sequence.
            grad_window: (start, stop). Steps outside start <= t < stop run as under `no_grad`.
        """
        return self._run(input, hx, lengths, reset, grad_window)

    def _direction(self, suffix: str) -> Parameters:
        stock = super()._direction(suffix)
        peephole = getattr(self, "peephole" + suffix) if self.peephole else None
        # Dynamo in torch 2.11 cannot carry the result of a NamedTuple's `_replace` across a graph break.
        return Parameters(*stock[:-1], peephole)

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """Each clipper's counts since the last reset: "cr_l0" for "joint", else "c_l0" and "r_l0"."""
        return self._stats(itertools.chain(*self._suffixes()), reset)
