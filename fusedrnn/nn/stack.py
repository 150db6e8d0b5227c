"""What `LSTM`, `GRU` and `RNN` share: the way from a module's call to a back end."""

import copy
import operator
from types import NoneType
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.dispatch import short_calls
from fusedrnn.nn.clip_counts import CountsClipping
from fusedrnn.nn.tracers import fx_call
from fusedrnn.ops import options
from fusedrnn.ops.rnn import choice, native, short, stacking
from fusedrnn.ops.rnn.call import StackCall, check_input, layer_name
from fusedrnn.ops.rnn.probes import GradientRule
from fusedrnn.ops.scan.flags import GradWindow, Lengths
from fusedrnn.ops.scan.layout import States, layout_of
from fusedrnn.records.calls import Parameters

Input = TypeVar("Input", Tensor, PackedSequence)


class Stack(CountsClipping, nn.RNNBase):
    """A stack of layers with PyTorch's parameters. Its state is a tuple here, even if it is one tensor."""

    _option_names: ClassVar[tuple[str, ...]] = (
        "clip_threshold",
        "clip_mode",
        "bptt_steps",
        "weight_dropout",
        "recurrent_dropout",
        "grad_scale",
    )
    # Gets all that `short_calls` must compare between two calls: the stock arguments, the mode, the options.
    _short_call_settings = operator.attrgetter(*nn.RNNBase.__constants__, "training", *_option_names)
    _rules: list[GradientRule] | None = None  # NaturalGradient sets one for each layer of an LSTM

    def _take_options(self, arguments: dict[str, Any]) -> None:
        """Set and check the options, from a constructor's `locals()`."""
        for name in self._option_names:
            setattr(self, name, arguments[name])
        options.of(self)  # this raises for a bad value
        self._add_extras()

    def _add_extras(self) -> None:
        """Create what the options need and the stock module lacks. `convert` calls this too."""
        self._create_counts(self.num_layers, 2 if self.bidirectional else 1, next(self.parameters()).device)

    def _suffixes(self) -> list[list[str]]:
        """How PyTorch ends the names of the parameters, for each layer and direction."""
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [[f"_l{layer}{direction}" for direction in directions] for layer in range(self.num_layers)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stack":
        """Each parameter is copied alone, so put the copies back into the one buffer that cuDNN needs."""
        twin = memo[id(self)] = object.__new__(type(self))
        if is_parametrized(self):  # its weights are computed anew at each call, and `__getstate__` refuses it
            vars(twin).update(copy.deepcopy(vars(self), memo))
        else:
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
            twin.flatten_parameters()
        return twin

    def _run(
        self, input: Any, hx: States | None, lengths: Lengths, reset: Tensor | None, grad_window: GradWindow
    ) -> tuple[Any, Any]:
        key = None
        if lengths is None and grad_window is None and self._rules is None:
            key = short_calls.key_of(self, input, hx, reset)
        if (route := short_calls.recall(key)) and (results := route(self, input, hx, reset)):
            return results

        if isinstance(input, Proxy):
            return fx_call(self, "_run", input, hx, lengths, reset, grad_window)
        call = self._describe(input, hx, lengths, reset, grad_window)
        data, dtype = call.layout.data, call.layers[0][0].weight_ih.dtype
        if data.dtype != dtype and not torch_compat.any_autocast_enabled():
            raise ValueError(
                f"RNN input dtype ({data.dtype}) does not match weight dtype ({dtype}). "
                f"Convert input: input.to({dtype}), or convert model: model.to({data.dtype})"
            )
        check_input(data, call.layout.steps, self.input_size)
        backend = choice.choose(call).name
        if backend == "native" and data.is_cuda and not is_parametrized(self):
            torch_compat.flatten_replaced_weights(self)  # as after `load_state_dict(assign=True)`
        results = stacking.run(backend, call)
        if backend == "native" and key is not None and not call.options and not call.subclass_obstacle():
            short_calls.remember(key, Stack._repeat_native)
        elif backend == "cpu" and key is not None and short.applies(call):
            suffixes = [suffix for (suffix,) in self._suffixes()]
            short_calls.remember(key, short.route(call, suffixes, *results))
        return results

    def _repeat_native(self, input: Any, hx: States | None, reset: None) -> tuple[Any, Any] | None:
        """A call just like one that has passed the checks and gone to PyTorch's own op."""
        weight_ih, weight_hh, *_ = weights = torch_compat.rnn_weights(self)
        # The key says nothing of the weights, and any of them may have been replaced or set to None.
        if NoneType in map(type, weights):
            return None
        state_size = self.proj_size or self.hidden_size
        if weight_ih.dtype is not torch.float32 or weight_hh.shape[-1] != state_size:
            return None
        layout = layout_of(input, self.batch_first, self.mode)
        if hx is None:
            leading = self.num_layers * (1 + self.bidirectional), layout.rows
            zeros = layout.data.new_zeros(*leading, self.hidden_size)
            state = layout.data.new_zeros(*leading, self.proj_size) if self.proj_size else zeros
            hx = (state, zeros) if self.mode == "LSTM" else (state,)
        else:
            hx = layout.batched_state(hx)
        dropout = self.dropout if self.training else 0.0
        stack = self.bias, self.num_layers, dropout, self.training, self.bidirectional, self.batch_first
        results = native.torch_op(self.mode, layout.data, hx, weights, *stack, layout.packed)
        return layout.results(results[0], results[1:])

    def _describe(
        self, input: Any, hx: States | None, lengths: Lengths, reset: Tensor | None, grad_window: GradWindow
    ) -> StackCall:
        layout, training = layout_of(input, self.batch_first, layer_name(self.mode)), self.training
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
        return StackCall(
            layout, hx, layers, used, training, dropout, counts_for=self._counts_for, mode=self.mode
        )

    def _direction(self, suffix: str) -> Parameters:
        weight_ih, weight_hh = getattr(self, "weight_ih" + suffix), getattr(self, "weight_hh" + suffix)
        bias_ih = bias_hh = None
        if self.bias:
            bias_ih, bias_hh = getattr(self, "bias_ih" + suffix), getattr(self, "bias_hh" + suffix)
            # A user may have set a bias to None, but the back ends need the same ones in every direction.
            bias_ih = weight_hh.new_zeros(weight_hh.shape[0]) if bias_ih is None else bias_ih
            bias_hh = weight_hh.new_zeros(weight_hh.shape[0]) if bias_hh is None else bias_hh
        weight_hr = getattr(self, "weight_hr" + suffix) if self.proj_size else None
        return Parameters(weight_ih, weight_hh, bias_ih, bias_hh, weight_hr)

    def extra_repr(self) -> str:
        return super().extra_repr() + options.as_arguments(self)


# For modules that derive from `nn.LSTM`, `nn.GRU` or `nn.RNN`. Where torch.compile refuses one, it would
# go on to compile each function that we call.
run_outside_dynamo = torch_compat.outside_dynamo(Stack._run)
