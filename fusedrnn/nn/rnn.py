"""`GRU` and `RNN`, the drop-ins for `nn.GRU` and `nn.RNN`."""

import copy
import itertools
import warnings
from typing import Any

from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.nn.stack import Input, Stack, run_outside_dynamo
from fusedrnn.ops import options
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.limits import GradScale
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.scan.flags import GradWindow, Lengths


class _OneStateStack(Stack):
    """All that `GRU` and `RNN` add to their twins. PyTorch's attribute `mode` names the cell."""

    def __init__(
        self,
        *args: Any,
        clip_threshold: float | None = DEFAULTS["clip_threshold"],
        clip_mode: str = DEFAULTS["clip_mode"],
        bptt_steps: int | None = DEFAULTS["bptt_steps"],
        weight_dropout: float = DEFAULTS["weight_dropout"],
        recurrent_dropout: float = DEFAULTS["recurrent_dropout"],
        grad_scale: GradScale = DEFAULTS["grad_scale"],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._take_options(locals())

    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        grad_window: GradWindow = None,
    ) -> tuple[Input, Tensor]:
        """Returns `output, h_n`, as the stock module does. The keywords are those of `fusedrnn.LSTM`."""
        run = Stack._run if torch_compat.dynamo_is_tracing_rnns() else run_outside_dynamo
        output, (state,) = run(self, input, None if hx is None else (hx,), lengths, reset, grad_window)
        return output, state

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot compile our `forward`, so it gets a stock module with the same parameters."""
        stock = nn.GRU if self.mode == "GRU" else nn.RNN
        if used := options.of(self):
            raise RuntimeError(
                f"torch.jit.script needs nn.{stock.__name__}, which has no {' or '.join(used)}"
            )
        if type(self).forward is not _OneStateStack.forward:
            raise RuntimeError(f"torch.jit.script cannot compile a subclass of fusedrnn.{stock.__name__}")
        # PyTorch puts the result in our place in the parent module, so the eager model changes too.
        warnings.warn(f"torch.jit.script is replacing fusedrnn.{stock.__name__} with PyTorch's", stacklevel=2)
        twin: nn.Module = copy.copy(self)
        for name in (*self._option_names, "_clip_counts"):
            delattr(twin, name)
        twin.__class__ = stock
        return twin

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """The clip's counts since the last reset, for each layer and direction: "h_l0", "h_l0_reverse"."""
        return self._stats(itertools.chain(*self._suffixes()), reset, clippers=["h"])


class GRU(_OneStateStack, nn.GRU):
    """`nn.GRU` on fused kernels, with its arguments, parameters and input forms, and these options.

    Args:
        clip_threshold: for each sequence and step, limit the gradient of the state that the step wrote.
        clip_mode: "joint" limits its norm, and so does "split". "value" clamps its elements.
        bptt_steps: no gradient crosses a multiple of this many steps.
        weight_dropout: DropConnect on `weight_hh`, with one mask a call.
        recurrent_dropout: dropout on the state entering `weight_hh`, with one mask a call. The state that
            the update gate carries over is not masked.
        grad_scale: the loss scale, or a callable that gives it, by which the threshold is multiplied.
    """


class RNN(_OneStateStack, nn.RNN):
    """`nn.RNN` on fused kernels, with its arguments, parameters and input forms, and the options of `GRU`."""
