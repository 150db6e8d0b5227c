"""`LSTMCell`, the drop-in for `nn.LSTMCell`."""

import math
import operator

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.types import Device

from fusedrnn.dispatch import short_calls
from fusedrnn.nn.tracers import fx_call, refuse_script
from fusedrnn.ops import options
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.rnn import choice, native, short, stacking
from fusedrnn.ops.rnn.call import StackCall, result_dtypes
from fusedrnn.ops.rnn.probes import GradientRule
from fusedrnn.ops.scan.layout import Layout
from fusedrnn.records.calls import Parameters, State


class LSTMCell(nn.LSTMCell):
    """`nn.LSTMCell`, with an optional `peephole` [3, H] for the gates i, f and o, starting at zero."""

    peephole: Tensor | None
    _option_names = ("peephole",)
    _short_call_settings = operator.attrgetter("input_size", "hidden_size", "_parameters_in_use")
    _rules: list[GradientRule] | None = None  # NaturalGradient sets this

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        peephole: bool = DEFAULTS["peephole"],
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        vars(self).update(peephole=peephole)
        self._add_extras()

    def _add_extras(self) -> None:
        """Turn the option `peephole` into the parameter of that name, or None. `convert` calls this too."""
        zeros = next(self.parameters()).new_zeros(3, self.hidden_size)
        self.register_parameter("peephole", nn.Parameter(zeros) if vars(self).pop("peephole") else None)

    def reset_parameters(self) -> None:
        reset_like_stock(self, self.hidden_size)

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        key = None if self._rules else short_calls.key_of(self, input, hx)
        if (route := short_calls.recall(key)) and (results := route(self, input, hx, None)):
            return results[1]
        if isinstance(input, Proxy):
            return fx_call(self, "_fused_forward", input, hx)
        if input.dim() != 2 or (hx is not None and not hx[0].dim() == hx[1].dim() == 2):
            tensors = (input,) if hx is None else (input, *hx)
            for name, x in zip(("input", "hx[0]", "hx[1]"), tensors, strict=False):
                if x.dim() not in (1, 2):
                    raise ValueError(f"LSTMCell: Expected {name} to be 1D or 2D, got {x.dim()}D instead")
            if input.dim() == 1:
                hx = None if hx is None else (hx[0][None], hx[1][None])
                state, cell = LSTMCell.forward(self, input[None], hx)
                return state[0], cell[0]
        call = self._describe(input, hx)
        backend = choice.choose(call, cell=True).name
        if backend == "native":
            if key is not None and not call.subclass_obstacle():
                short_calls.remember(key, LSTMCell._repeat_native)  # PyTorch's cell checks its arguments
            if hx is None:
                dtype = result_dtypes(input, None, ())[1]
                hx = (input.new_zeros(input.shape[0], self.hidden_size, dtype=dtype),) * 2
            return native.lstm_cell(input, hx, call.layers[0][0])
        self._check_sizes(input, hx)
        layout = Layout(input[None], 1, input.shape[0])
        call = call._replace(layout=layout, hx=None if hx is None else (hx[0][None], hx[1][None]))
        _, (state, cell) = stacking.run(backend, call)
        hx = state[0].clone(), cell[0].clone()  # a view could not be detached in place
        if backend == "cpu" and key is not None and short.applies(call):
            short_calls.remember(key, short.route(call, [""], state, hx))
        return hx

    _fused_forward = forward  # for `torch.fx`, since a subclass may override `forward`
    __prepare_scriptable__ = refuse_script

    @property
    def _parameters_in_use(self) -> tuple[bool, ...]:
        return self.bias_ih is None, self.bias_hh is None, self.peephole is None

    def _repeat_native(self, input: Tensor, hx: State | None, reset: None) -> tuple[None, State]:
        hx = (input.new_zeros(input.shape[0], self.hidden_size),) * 2 if hx is None else hx
        return None, torch.lstm_cell(input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)

    def _describe(self, input: Tensor, hx: State | None) -> StackCall:
        """The call without a time axis, which the choice of back end and PyTorch's own cell do not need."""
        given = Parameters(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, peephole=self.peephole)
        used = options.in_use({"peephole": given.peephole, "natural_gradient": self._rules})
        return StackCall(Layout(input, 1, input.shape[0]), hx, [[given]], used)

    def _check_sizes(self, input: Tensor, hx: State | None) -> None:
        rows, width = input.shape
        if width != self.input_size:
            raise RuntimeError(f"input has inconsistent input_size: got {width} expected {self.input_size}")
        for k, x in enumerate(hx or ()):
            if x.shape[0] != rows:
                raise RuntimeError(f"Input batch size {rows} doesn't match hidden{k} batch size {x.shape[0]}")
            if x.shape[1:] != (self.hidden_size,):
                sizes = f"got {x.shape[-1]}, expected {self.hidden_size}"
                raise RuntimeError(f"hidden{k} has inconsistent hidden_size: {sizes}")

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.peephole is None else ", peephole=True")


def reset_like_stock(module: nn.Module, hidden_size: int) -> None:
    """Peepholes start at zero and draw nothing, so that a seed gives the stock module's weights."""
    bound = 1 / math.sqrt(hidden_size) if hidden_size > 0 else 0
    for name, parameter in module.named_parameters():
        if "peephole" in name:
            nn.init.zeros_(parameter)
        else:
            nn.init.uniform_(parameter, -bound, bound)
