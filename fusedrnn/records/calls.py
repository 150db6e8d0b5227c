"""One call of a recurrence, as every kernel takes it. T is steps, B rows and D directions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn.records.scan import ScanOptions

State = tuple[Tensor, Tensor]  # (h, c), as in nn.LSTM

# The number of blocks of H rows in a layer's weights, by PyTorch's name for the cell: a module's `mode`.
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}

# A layer's clip counts, int64 [D, 2, 3], have a row for each clipper. Only the split clip uses the second.
CELL_CLIPPER, STATE_CLIPPER = range(2)


class Parameters(NamedTuple):
    """Those of one layer and direction, under PyTorch's names.

    R is the state's width, which is H with no projection, and P counts the outputs that do not recur.
    """

    weight_ih: Tensor  # [gates * H, I]
    weight_hh: Tensor  # [gates * H, R]
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None  # [R + P, H]
    bias_hr: Tensor | None = None
    peephole: Tensor | None = None  # [3, H], for the gates i, f and o


class LayerInputs(NamedTuple):
    """The inputs of a call of a `Layer`, or something about each of them."""

    states: Sequence[Any]  # [D, B, R] and, in an LSTM, [D, B, H]
    input: Any  # [T, B, I], or [D, T, B, I] if each direction has its own
    probes: Sequence[Any]  # [D, T, B, width]: see `reference.rnn.step`
    state_mask: Any  # [D, B, R] or None: the draw of `recurrent_dropout`
    parameters: Sequence[Parameters]  # of each direction

    def flat(self) -> list[Any]:
        given = itertools.chain([self.state_mask], *self.parameters)
        return [*self.states, self.input, *self.probes, *[x for x in given if x is not None]]


class Layer(NamedTuple):
    """A layer of our LSTM, GRU or RNN, whose step is `reference.rnn.step`. Its sizes are its parameters'."""

    mode: str  # a key of `GATES`
    directions: int
    probes: int
    masked: bool
    parameters: tuple[str, ...]  # the names of those that it has

    @staticmethod
    def of(mode: str, given: LayerInputs) -> "Layer":
        pairs = zip(Parameters._fields, given.parameters[0], strict=True)
        names = tuple([name for name, x in pairs if x is not None])
        return Layer(mode, len(given.parameters), len(given.probes), given.state_mask is not None, names)

    def text(self) -> str:
        """Exported programs hold this."""
        return f"{self.mode} {self.directions} {self.probes} {int(self.masked)} {' '.join(self.parameters)}"

    def take(self, flat: Sequence[Any]) -> LayerInputs:
        """Undoes `LayerInputs.flat`."""
        states = 2 if self.mode == "LSTM" else 1
        first = states + 1 + self.probes + self.masked
        padded, parameters = [*flat, None], []
        for pick in _pickers(self.parameters, first, len(flat)):
            parameters.append(Parameters._make(pick(padded)))
        probes = flat[states + 1 : states + 1 + self.probes]
        state_mask = flat[first - 1] if self.masked else None
        return LayerInputs(flat[:states], flat[states], probes, state_mask, parameters)


@functools.cache
def _pickers(names: tuple[str, ...], first: int, stop: int) -> list[Callable[[Sequence[Any]], Any]]:
    """What picks each direction's `Parameters` from a flat list. The last item stands for missing ones."""
    return [
        itemgetter(*(start + names.index(name) if name in names else -1 for name in Parameters._fields))
        for start in range(first, stop, len(names))
    ]


@functools.lru_cache(maxsize=1024)
def layer_from(step: str) -> Layer | None:
    """Undoes `Layer.text`. None for the text of a graph."""
    if step.startswith("{"):
        return None
    mode, directions, probes, masked, *parameters = step.split()
    return Layer(mode, int(directions), int(probes), masked == "1", tuple(parameters))


class ScanCall(NamedTuple):
    """A kernel's results are the last states, the outputs [T, B, D * width], and then what it saves.

    A graph's states are [B, width], and its results are float32. A layer's states are returned in the shape
    and dtype in which they came, and its first output has `dtype`.
    """

    step: str  # a compiled step's graph as text, or the `text` of a `Layer`
    inputs: Sequence[Tensor]  # one for each of a graph's, of any shape; or `LayerInputs.flat`
    flags: Tensor | None  # [D, T, B]
    steps: int
    rows: int
    options: ScanOptions
    dtype: torch.dtype  # of the products' operands
    backend: str

    @property
    def layer(self) -> Layer | None:
        return layer_from(self.step)

    @property
    def tf32_like(self) -> str:
        """Our own layers use TF32 when cuDNN would, and any other step when its loop would."""
        return "matmul" if self.layer is None else "cudnn"

    def counts_shape(self) -> tuple[int, ...]:
        return (3,) if self.layer is None else (self.layer.directions, 2, 3)

    def check(self) -> None:
        """The kernels trust these shapes."""
        if self.steps == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        if self.layer is None:
            return
        given, T, B, D = self.layer.take(self.inputs), self.steps, self.rows, self.layer.directions
        (gates, R), inputs = given.parameters[0].weight_hh.shape, given.parameters[0].weight_ih.shape[1]
        expected = (
            ("input", given.input, (T, B, inputs)),
            ("hidden[0]", given.states[0], (D, B, R)),
            ("hidden[1]", given.states[-1], (D, B, gates // GATES[self.layer.mode])),
            ("lengths or reset", self.flags, (D, T, B)),
            ("recurrent dropout", given.state_mask, (D, B, R)),
        )
        for name, tensor, shape in expected:
            if tensor is not None and tensor.shape != shape:
                raise RuntimeError(f"Expected {name} size {list(shape)}, got {list(tensor.shape)}")

    def by_direction(self) -> list["ScanCall"]:
        """A call for each direction."""
        layer = self.layer
        if layer is None or layer.directions == 1:
            return [self]
        given, step, calls = layer.take(self.inputs), layer._replace(directions=1).text(), []
        for d, parameters in enumerate(given.parameters):
            own = LayerInputs(
                states=[x[d : d + 1] for x in given.states],
                input=given.input[d] if given.input.dim() == 4 else given.input,
                probes=[x[d : d + 1] for x in given.probes],
                state_mask=given.state_mask[d : d + 1] if layer.masked else None,
                parameters=[parameters],
            )
            flags = None if self.flags is None else self.flags[d : d + 1]
            options = self.options._replace(reverse=self.options.reverse or d == 1)
            calls.append(self._replace(step=step, inputs=own.flat(), flags=flags, options=options))
        return calls


def joined(results: Sequence[Sequence[Tensor]], states: int, outputs: int) -> list[Tensor]:
    """The results of a call, from those of `ScanCall.by_direction`."""
    if len(results) == 1:
        return list(results[0])
    axes = [0] * states + [2] * outputs
    whole = [torch.cat([each[k] for each in results], axis) for k, axis in enumerate(axes)]
    return whole + [x for each in results for x in each[states + outputs :]]


def zero_states(like: Tensor, shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Tensors [D, B, width] of zeros, only to be read. They share memory if they can, to save a launch."""
    last = like.new_zeros(shapes[-1], dtype=dtype)
    (_, B, R), H = shapes[0], shapes[-1][-1]
    if R == H:
        return (last,) * len(shapes)
    if R < H and type(B) is int:
        return last.as_strided(shapes[0], (B * R, R, 1)), last
    return like.new_zeros(shapes[0], dtype=dtype), last
