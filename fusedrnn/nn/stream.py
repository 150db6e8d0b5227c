"""`Stream`, which runs a copy of a layer on input that arrives a frame at a time."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.nn import stream_layers
from fusedrnn.ops.rnn import short
from fusedrnn.ops.scan.flags import is_integer
from fusedrnn.ops.scan.nests import NOTHING, flatten


class Stream:
    """Inference with a recurrent layer, a frame or a piece at a time. It carries the state from call to call.

    It gives what the layer gave in eval mode when the stream was made, and never overwrites a result.

    Args:
        layer: an `LSTM`, `LSTMP`, `GRU`, `RNN`, `Recurrent` or `Recurrent.stack` that runs forward in time.
        batch_size: the number of rows, each of which is a sequence of its own.
        state: the first state, as the layer takes it.
    """

    def __init__(self, layer: nn.Module, batch_size: int = 1, state: Any = None) -> None:
        stream_layers.check(layer)
        if not is_integer(batch_size) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, got {batch_size!r}")
        self._layer, self._rows = _copy_of(layer).eval(), int(batch_size)
        self._batch_first = stream_layers.is_batch_first(layer)
        self._frame: Tensor | None = None  # one step of input, [B, I], once its width and dtype are known
        self._states, self._form = list[Tensor](), NOTHING  # the kernel updates these tensors in place
        self._first: Sequence[Tensor] | None = None  # the state that None stands for, if there is one
        self._waiting: Tensor | None = None  # if there is none, bool [B]: the rows that have yet to start
        self._kernel: short.KeptCall | None = None
        self._repeat: Callable[[Any], Tensor | None] | None = None  # runs an input like the last one
        frame = stream_layers.likely_frame(self._layer, self._rows)
        if frame is not None and (first := stream_layers.first_state(self._layer, frame)) is not None:
            self.state = first
            self._compile(frame, first)
        self.state = state

    def __call__(self, input: Tensor) -> Any:
        """The output for one step, [B, I], or for a piece, [T, B, I], or [B, T, I] with `batch_first`."""
        if not torch.compiler.is_dynamo_compiling() and (repeat := self._repeat) is not None:
            if (output := repeat(input)) is not None:
                return output
        return self._run(input)

    def __getstate__(self) -> dict[str, Any]:
        """A kernel holds addresses, so a copy or a pickle leaves it out, and has a state of its own."""
        return vars(self) | {"_kernel": None, "_repeat": None, "_states": [x.clone() for x in self._states]}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if self._frame is not None:
            self._compile(self._frame, None)

    @property
    def state(self) -> Any:
        """A copy of the state, as the layer returns it. It is None while a cell has yet to make its own."""
        if not self._states or (self._waiting is not None and self._waiting.all()):
            return None
        return self._form.holding([x.clone() for x in self._states])

    @state.setter
    def state(self, state: Any) -> None:
        if state is None:
            self.reset()
            return
        if self._frame is None:  # the layer will check it at the first call
            given, self._form = flatten("the state", state)
            self._states = [x.detach().clone(memory_format=torch.contiguous_format) for x in given]
        else:
            given = self._form.tensors_of("the state", state)
            for name, own, new in zip(self._form.names("the state"), self._states, given, strict=True):
                if (new.shape, new.dtype) != (own.shape, own.dtype):
                    got = f"{list(new.shape)} of {new.dtype}"
                    raise ValueError(f"{name} must be {list(own.shape)} of {own.dtype}, got {got}")
            given = [x.to(self._frame.device) for x in given]  # if this fails, nothing has changed
            with torch.inference_mode():
                for own, new in zip(self._states, given, strict=True):
                    own.copy_(new)
        self._waiting = None

    def reset(self, rows: Any = None) -> None:
        """Start a new sequence in these rows, given as indices or as a bool mask [B]. None means all."""
        chosen = torch.full((self._rows,), rows is None, device="cpu")
        if rows is not None:
            chosen[rows.cpu() if isinstance(rows, Tensor) else (rows,)] = True
        if self._first is not None:
            axis = stream_layers.batch_axis(self._layer)
            with torch.inference_mode():
                for own, first in zip(self._states, self._first, strict=True):
                    own.movedim(axis, 0)[chosen] = first.movedim(axis, 0)[chosen]
        elif self._states and chosen.any():
            self._waiting, self._repeat = chosen if self._waiting is None else chosen | self._waiting, None

    @torch_compat.outside_dynamo
    def _run(self, input: Tensor) -> Any:
        piece = self._time_major(input)
        if self._kernel is not None and self._waiting is None:
            transposes = input.dim() == 3 and self._batch_first and min(input.shape[:2]) > 1
            given = piece if transposes else input
            run = self._kernel.for_input(given.shape)
            if (output := run(given.contiguous())) is not None:
                self._repeat = None if transposes else run
                return output.transpose(0, 1) if transposes else output
        outputs, form = flatten("the output", self._through_layer(piece))
        axis = int(self._batch_first)
        return form.holding([x.squeeze(axis) for x in outputs] if input.dim() == 2 else outputs)

    def _time_major(self, input: Tensor) -> Tensor:
        """The input as [T, B, I]. This raises if it does not fit the stream."""
        if not isinstance(input, Tensor):
            raise TypeError(f"a stream's input must be a tensor, got {type(input).__name__}")
        piece = input.transpose(0, 1) if input.dim() == 3 and self._batch_first else input
        piece, frame, B = piece.unsqueeze(0) if input.dim() == 2 else piece, self._frame, self._rows
        fits = piece.dim() == 3 and piece.shape[0] > 0 and piece.shape[1] == B
        if not fits or (frame is not None and piece.shape[1:] != frame.shape):
            width = "I" if frame is None else frame.shape[1]
            axes = f"{B}, T" if self._batch_first else f"T, {B}"
            shapes = f"a step of [{B}, {width}], or a piece of [{axes}, {width}] with T above 0"
            raise ValueError(f"this stream takes {shapes}; got {list(input.shape)}")
        if frame is not None and (input.dtype, input.device) != (frame.dtype, frame.device):
            raise ValueError(
                f"this stream takes {frame.dtype} on {frame.device}, got {input.dtype} on {input.device}"
            )
        return piece

    def _through_layer(self, piece: Tensor) -> Any:
        """Call the copied layer, and return its output. If it raises, the state stays as it was."""
        input, state = piece.transpose(0, 1) if self._batch_first else piece, self._form.holding(self._states)
        with stream_layers.inference_on(piece.device):
            if self._waiting is None:
                output, new = self._layer(input, state)
            else:
                output, new = stream_layers.restarted(self._layer, input, state, self._waiting)
        self.state = new
        if self._frame is None:
            frame = torch.zeros_like(piece[0], memory_format=torch.contiguous_format)
            self._compile(frame, stream_layers.first_state(self._layer, frame))
        return output

    def _compile(self, frame: Tensor, first: Any) -> None:
        """Fix the shapes of the input and of the state, and make the kernel if there can be one."""
        self._frame = frame
        if first is not None:
            self._first = [x.detach().clone() for x in self._form.tensors_of("the state", first)]
        with stream_layers.inference_on(frame.device):
            self._kernel = stream_layers.kernel(self._layer, self._states, self._form, frame)


def _copy_of(layer: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a computed tensor, such as pruning or a spiking neuron leaves behind."""
    attributes = (x for module in layer.modules() for x in (*vars(module).values(), *module.buffers(False)))
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(layer, computed)
