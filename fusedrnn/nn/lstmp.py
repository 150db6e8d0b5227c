"""`LSTMP`, Kaldi's projected LSTM layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fusedrnn.nn.clip_counts import CountsClipping
from fusedrnn.nn.tracers import refuse_script
from fusedrnn.ops import options
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.limits import GradScale, check_limit
from fusedrnn.ops.rnn import choice, stacking
from fusedrnn.ops.rnn.call import StackCall, check_input
from fusedrnn.ops.rnn.probes import GradientRule
from fusedrnn.ops.scan.flags import GradWindow, Lengths, as_flag, checked_lengths, is_integer, window_bounds
from fusedrnn.ops.scan.layout import Layout, check_state
from fusedrnn.records import scan
from fusedrnn.records.calls import Parameters, State


class LSTMP(CountsClipping):
    """One time-major layer of Kaldi's LSTM, with peepholes, one bias and Kaldi's initial values.

    Args:
        proj_size: R, the part of the projection that recurs. Zero for no projection.
        nonrec_proj_size: P, the part that is only output.
        delay: frame t reads the state of frame t + delay. A positive one runs back in time.
        decay_time: multiply the state passed on by 1 - |delay| / decay_time.
        clip_threshold, clip_mode, grad_scale: as in `fusedrnn.LSTM`.
        zeroing_threshold: on a boundary, zero a state's gradient whose norm is above this.
        zeroing_interval: frame t of row n is a boundary if (t - n) mod this is below |delay|.
    """

    weight_hr: Tensor | None
    bias_hr: Tensor | None
    _option_names = ("clip_threshold", "zeroing_threshold", "grad_scale", "clip_mode")
    __prepare_scriptable__ = refuse_script
    _rules: list[GradientRule] | None = None  # NaturalGradient sets this

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        proj_size: int = 0,
        nonrec_proj_size: int = 0,
        *,
        delay: int = -1,
        decay_time: float | None = None,
        clip_threshold: float | None = 30.0,
        clip_mode: str = "joint",
        zeroing_threshold: float | None = None,
        zeroing_interval: int = 20,
        grad_scale: GradScale = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.proj_size, self.nonrec_proj_size = proj_size, nonrec_proj_size
        self.delay, self.decay_time = delay, decay_time
        self.clip_threshold, self.clip_mode, self.grad_scale = clip_threshold, clip_mode, grad_scale
        self.zeroing_threshold, self.zeroing_interval = zeroing_threshold, zeroing_interval
        self._check_options()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        H, outputs = hidden_size, proj_size + nonrec_proj_size
        self.weight_ih, self.weight_hh = parameter(4 * H, input_size), parameter(4 * H, proj_size or H)
        self.bias, self.peephole = parameter(4 * H), parameter(3, H)
        self.register_parameter("weight_hr", parameter(outputs, H) if proj_size else None)
        self.register_parameter("bias_hr", parameter(outputs) if proj_size else None)
        self._create_counts(1, 1, self.bias.device)
        self.reset_parameters()

    def _check_options(self) -> None:
        lowest = {
            "input_size": 1,
            "hidden_size": 1,
            "proj_size": 0,
            "nonrec_proj_size": 0,
            "zeroing_interval": 1,
        }
        for name, least in lowest.items():
            if not is_integer(value := getattr(self, name)) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
        if self.nonrec_proj_size and not self.proj_size:
            raise ValueError(f"nonrec_proj_size={self.nonrec_proj_size} needs a proj_size above zero")
        if not is_integer(self.delay) or self.delay == 0:
            raise ValueError(f"delay must be an integer other than zero, got {self.delay!r}")
        options.of(self)  # this raises for a bad value
        if self.clip_mode == "value" and self.zeroing_threshold is not None:
            raise ValueError("zeroing_threshold tests a norm, so it cannot go with clip_mode='value'")
        check_limit("decay_time", self.decay_time)
        if self.decay_time is not None and self.decay_time <= abs(self.delay):
            raise ValueError(f"decay_time must exceed |delay| = {abs(self.delay)}, got {self.decay_time!r}")
        if self.decay_time is not None and self.clip_mode != "joint":
            raise ValueError(f"decay_time needs clip_mode='joint', got {self.clip_mode!r}")

    def reset_parameters(self) -> None:
        """Normal: weights with a deviation of 1 / sqrt(fan-in), biases and peepholes with 1."""
        gate_inputs = self.input_size + (self.proj_size or self.hidden_size)
        fan_in = {"weight_ih": gate_inputs, "weight_hh": gate_inputs, "weight_hr": self.hidden_size}
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=fan_in.get(name, 1) ** -0.5)

    def forward(
        self,
        input: Tensor,
        hx: State | None = None,
        *,
        lengths: Lengths = None,
        grad_window: GradWindow = None,
        first_frame_time: int = 0,
    ) -> tuple[Tensor, State]:
        """Takes `input` [T, B, I], and returns the output [T, B, R + P] and the state `(r, c)`.

        The state, like `hx`, is [|delay|, B, R] and [|delay|, B, H]: the last frames that each row
        computed, in time order and already decayed. `first_frame_time` is Kaldi's t of `input[0]`,
        and only places the zeroing boundaries. `lengths` and `grad_window` are as in `fusedrnn.LSTM`.
        """
        call, end = self._checked_call(input, hx, lengths, grad_window, first_frame_time)
        (T, B, _), chains = input.shape, abs(self.delay)
        output, (state, cell) = stacking.run(choice.choose(call).name, call)
        # These are copies, because a view could not be detached in place.
        hx = state[0].unflatten(0, (chains, B)).clone(), cell[0].unflatten(0, (chains, B)).clone()
        output = output.reshape(call.layout.steps * chains, B, output.shape[-1])[:T]
        return output, hx if self.delay > 0 else _rotated(hx, end)

    def _checked_call(
        self,
        input: Tensor,
        hx: State | None,
        lengths: Lengths,
        grad_window: GradWindow,
        first_frame_time: int,
    ) -> tuple[StackCall, Tensor | int]:
        """The call that `forward`'s arguments stand for, and the frame at which each row ends."""
        self._check_options()
        if input.dim() != 3:
            raise ValueError(f"LSTMP: Expected input to be 3D, got {input.dim()}D instead")
        (T, B, _), chains = input.shape, abs(self.delay)
        check_input(input, T, self.input_size)
        lengths = None if lengths is None else checked_lengths(lengths, input)
        end = T if lengths is None else lengths  # the frame `end + j` belongs to chain (end + j) mod |d|
        if hx is not None:
            check_state(hx, [(chains, B, self.proj_size or self.hidden_size), (chains, B, self.hidden_size)])
            state, cell = _rotated(hx, -end) if self.delay > 0 else hx
            hx = state.flatten(0, 1)[None], cell.flatten(0, 1)[None]
        return self._describe(input, hx, lengths, grad_window, first_frame_time), end

    def _describe(
        self,
        input: Tensor,
        hx: State | None,
        lengths: Tensor | None,
        grad_window: GradWindow,
        first_frame_time: int,
    ) -> StackCall:
        """A delay of d makes |d| chains that never meet: chain j has the frames j, j + |d|, and so on.

        Each chain runs as B more rows of one layer with a delay of one.
        """
        (T, B, width), chains = input.shape, abs(self.delay)
        steps, (start, stop) = (T + chains - 1) // chains, window_bounds(grad_window, T)
        flags = None
        if chains > 1 or lengths is not None or self.zeroing_threshold is not None:
            t = torch.arange(steps * chains, device=input.device).unsqueeze(1)
            rows = torch.arange(B, device=input.device)
            since_boundary = (t + first_frame_time - rows) % self.zeroing_interval
            flags = (
                as_flag(t >= (T if lengths is None else lengths), scan.SKIP)
                | as_flag((t < start) | (t >= stop), scan.FROZEN)
                | as_flag(since_boundary < chains, scan.BOUNDARY)
            ).reshape(1, steps, chains * B)
        padded = input if chains == 1 else F.pad(input, (0, 0, 0, 0, 0, steps * chains - T))
        optional = {"weight_hr": self.weight_hr, "bias_hr": self.bias_hr, "peephole": self.peephole}
        return StackCall(
            Layout(padded.reshape(steps, chains * B, width), steps, chains * B),
            hx,
            [[Parameters(self.weight_ih, self.weight_hh, self.bias, **optional)]],
            options.of(self, natural_gradient=self._rules),
            reverse=self.delay > 0,
            counts_for=self._counts_for,
            native_obstacle="PyTorch has no Kaldi layer",
            flags=flags,
            bounds=(start // chains, (stop + chains - 1) // chains),
            decay=1.0 if self.decay_time is None else 1 - chains / self.decay_time,
        )

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """Each clipper's counts since the last reset: "cr" for "joint", else "c" and "r"."""
        return self._stats([""], reset)

    def extra_repr(self) -> str:
        names = "proj_size", "nonrec_proj_size", "delay", "decay_time", "clip_threshold", "clip_mode"
        settings = [f"{name}={getattr(self, name)!r}" for name in (*names, "zeroing_threshold")]
        return ", ".join([str(self.input_size), str(self.hidden_size), *settings])


def _rotated(hx: State, shift: Tensor | int) -> State:
    """Slot j of row b gets slot (j + shift[b]) mod |delay|."""
    chains = hx[0].shape[0]
    if chains == 1:
        return hx
    slots = ((torch.arange(chains, device=hx[0].device).unsqueeze(1) + shift) % chains).unsqueeze(-1)
    return hx[0].gather(0, slots.expand_as(hx[0])), hx[1].gather(0, slots.expand_as(hx[1]))
