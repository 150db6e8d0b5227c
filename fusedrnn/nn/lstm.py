"""`LSTM`, the drop-in for `nn.LSTM`."""

import copy
import itertools
import operator
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from fusedrnn import torch_compat
from fusedrnn.dispatch import short_calls
from fusedrnn.lstm_types import GradientRule, State
from fusedrnn.nn.clip_counts import CountsClipping
from fusedrnn.nn.lstm_cell import reset_like_stock
from fusedrnn.ops import lstm_choice, lstm_native, lstm_run, options
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.flags import GradWindow, Lengths
from fusedrnn.ops.layout import layout_of
from fusedrnn.ops.limits import GradScale
from fusedrnn.ops.lstm_call import Parameters, StackCall, check_input
from fusedrnn.ops.options import DEFAULTS

Input = TypeVar("Input", Tensor, PackedSequence)


# This does not derive from nn.LSTM, because torch.compile refuses every subclass of that.
class LSTM(CountsClipping, nn.RNNBase):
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

    _option_names = (
        "peephole",
        "clip_threshold",
        "clip_mode",
        "bptt_steps",
        "weight_dropout",
        "recurrent_dropout",
        "grad_scale",
    )
    # All that `short_calls` must compare between two calls. `__constants__` names nn.LSTM's arguments.
    _short_call_settings = operator.attrgetter(*nn.RNNBase.__constants__, "training", *_option_names)
    _rules: list[GradientRule] | None = None  # NaturalGradient sets one for each layer

    # nn.LSTM's public helpers, for programs that call them.
    get_expected_cell_size = nn.LSTM.get_expected_cell_size
    check_forward_args = nn.LSTM.check_forward_args  # type: ignore[assignment]
    permute_hidden = nn.LSTM.permute_hidden  # type: ignore[assignment]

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
        super().__init__("LSTM", *stock, device, dtype)
        self.peephole, self.bptt_steps = peephole, bptt_steps
        self.clip_threshold, self.clip_mode, self.grad_scale = clip_threshold, clip_mode, grad_scale
        self.weight_dropout, self.recurrent_dropout = weight_dropout, recurrent_dropout
        options.of(self)  # this raises for a bad value
        self._add_extras()

    def _add_extras(self) -> None:
        """Create what the options need and `nn.LSTM` lacks. `convert` calls this too."""
        like = next(self.parameters())
        self._create_counts(self.num_layers, 2 if self.bidirectional else 1, like.device)
        if self.peephole:
            for suffix in itertools.chain(*self._suffixes()):
                self.register_parameter(
                    "peephole" + suffix, nn.Parameter(like.new_zeros(3, self.hidden_size))
                )

    def _suffixes(self) -> list[list[str]]:
        """How PyTorch ends the names of the parameters, for each layer and direction."""
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [[f"_l{layer}{direction}" for direction in directions] for layer in range(self.num_layers)]

    def reset_parameters(self) -> None:
        reset_like_stock(self, self.hidden_size)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LSTM":
        """Each parameter is copied alone, so put the copies back into the one buffer that cuDNN needs."""
        twin = memo[id(self)] = object.__new__(type(self))
        if is_parametrized(self):  # its weights are computed anew at each call, and `__getstate__` refuses it
            vars(twin).update(copy.deepcopy(vars(self), memo))
        else:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
            twin.flatten_parameters()
        return twin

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
            reset: bool, shaped like the input without its last axis. True starts a new sequence.
            grad_window: (start, stop). Steps outside start <= t < stop run as under `no_grad`.
        """
        key = None
        if lengths is None and reset is None and grad_window is None and self._rules is None:
            key = short_calls.key_of(self, input, hx)
        if short_calls.went_native(key):
            weight_ih, weight_hh, *_ = weights = torch_compat.rnn_weights(self)
            # The key says nothing of the weights, and any of them may have been replaced or set to None.
            complete = NoneType not in map(type, weights)
            if complete and weight_ih.dtype is torch.float32 and weight_hh.shape[-1] == self.hidden_size:
                return self._repeat_native(input, hx, weights)

        call = self._describe(input, hx, lengths, reset, grad_window)
        data, dtype = call.layout.data, call.layers[0][0].weight_ih.dtype
        if data.dtype != dtype and not torch_compat.any_autocast_enabled():
            raise ValueError(
                f"RNN input dtype ({data.dtype}) does not match weight dtype ({dtype}). "
                f"Convert input: input.to({dtype}), or convert model: model.to({data.dtype})"
            )
        check_input(data, call.layout.steps, self.input_size)
        backend = lstm_choice.choose(call).name
        if backend == "native" and data.is_cuda and not is_parametrized(self):
            torch_compat.flatten_replaced_weights(self)  # as after `load_state_dict(assign=True)`
        results = lstm_run.run(backend, call)
        # `_repeat_native` handles no option, and only a batch of states whose two tensors have one shape.
        if backend == "native" and not (call.options or call.layout.unbatched or self.proj_size):
            short_calls.remember(key)
        return results

    def _repeat_native(self, input: Any, hx: State | None, weights: list[Tensor]) -> tuple[Any, State]:
        """A call just like one that has passed the checks and gone to PyTorch's own op."""
        if hx is None:
            zeros = input.new_zeros(self.get_expected_hidden_size(input, None))
            hx = zeros, zeros
        dropout = self.dropout if self.training else 0.0
        stack = self.bias, self.num_layers, dropout, self.training, self.bidirectional, self.batch_first
        output, state, cell = lstm_native.torch_lstm(input, hx, weights, *stack)
        return output, (state, cell)

    def _describe(
        self, input: Any, hx: State | None, lengths: Lengths, reset: Tensor | None, grad_window: GradWindow
    ) -> StackCall:
        layout, training = layout_of(input, self.batch_first, "LSTM"), self.training
        if layout.packed is not None and (lengths is not None or reset is not None):
            raise ValueError("lengths and reset cannot go with packed input: pad it instead")
        layers = [[self._direction(suffix) for suffix in layer] for layer in self._suffixes()]
        used = options.of(
            self,
            training,
            natural_gradient=self._rules,
            lengths=lengths,
            reset=reset,
            grad_window=grad_window,
        )
        dropout = self.dropout if training else 0.0
        return StackCall(layout, hx, layers, used, training, dropout, counts_for=self._counts_for)

    def _direction(self, suffix: str) -> Parameters:
        weight_ih, weight_hh = getattr(self, "weight_ih" + suffix), getattr(self, "weight_hh" + suffix)
        bias_ih = bias_hh = None
        if self.bias:
            bias_ih, bias_hh = getattr(self, "bias_ih" + suffix), getattr(self, "bias_hh" + suffix)
            # A user may have set a bias to None, but the back ends need the same ones in every direction.
            bias_ih = weight_hh.new_zeros(weight_hh.shape[0]) if bias_ih is None else bias_ih
            bias_hh = weight_hh.new_zeros(weight_hh.shape[0]) if bias_hh is None else bias_hh
        weight_hr = getattr(self, "weight_hr" + suffix) if self.proj_size else None
        peephole = getattr(self, "peephole" + suffix) if self.peephole else None
        return Parameters(weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, peephole=peephole)

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """Each clipper's counts since the last reset: "cr_l0" for "joint", else "c_l0" and "r_l0"."""
        return self._stats(itertools.chain(*self._suffixes()), reset)

    def extra_repr(self) -> str:
        return super().extra_repr() + options.as_arguments(self)
