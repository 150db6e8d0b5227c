"""The module that `Recurrent.stack` returns: layers of any cell, in one or two directions."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedrnn.nn.tracers import refuse_script
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.options import check_probability
from fusedrnn.ops.scan.flags import is_integer
from fusedrnn.ops.scan.layout import States, run_stack
from fusedrnn.ops.scan.step import flatten


class RecurrentStack(nn.Module):
    """Its children are `Recurrent` modules named `l0`, `l0_reverse`, `l1` and so on, in the state's order."""

    __prepare_scriptable__ = refuse_script

    def __init__(
        self,
        make_layer: Callable[[int, bool], nn.Module],  # takes the input's size, and whether it is the reverse
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bidirectional: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        if not is_integer(num_layers) or num_layers < 1:
            raise ValueError(f"num_layers must be a positive integer, got {num_layers!r}")
        check_probability("dropout", dropout)
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=3)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bidirectional, self.dropout = bidirectional, dropout
        for layer in range(num_layers):
            names = self._names(layer)
            for direction, name in enumerate(names):
                self.add_module(
                    name, make_layer(len(names) * hidden_size if layer else input_size, direction > 0)
                )

    def _names(self, layer: int) -> list[str]:
        return [f"l{layer}", f"l{layer}_reverse"] if self.bidirectional else [f"l{layer}"]

    def forward(
        self, input: Any, hx: Any = None, *, all_states: bool = False, **keywords: Any
    ) -> tuple[Any, Any]:
        """Returns `output, state`. Each tensor of `hx` and of `state` is [layers * directions, B, ...].

        The keywords are those of `Recurrent`. `all_states` applies to the last layer, whose output this is.
        """
        states, form = ((), None) if hx is None else flatten("hx", hx)
        count = self.num_layers * len(self._names(0))
        if any(state.shape[:1] != (count,) for state in states):
            shapes = ", ".join(str(list(state.shape)) for state in states)
            raise ValueError(f"hx must be [{count}, ...], for layers times directions; got {shapes}")
        packed = isinstance(input, PackedSequence)

        def run_layer(layer: int, data: Any, initial: States) -> tuple[Any, States]:
            nonlocal form
            sequence = PackedSequence(data, *input[1:]) if packed else data
            is_last, outputs, finals = layer == self.num_layers - 1, [], []
            for direction, name in enumerate(self._names(layer)):
                start = None if hx is None or form is None else form.holding([x[direction] for x in initial])
                output, final = getattr(self, name)(
                    sequence, start, all_states=all_states and is_last, **keywords
                )
                final, form = flatten("the state", final)
                outputs.append(output)
                finals.append(final)
            output = _side_by_side(*outputs) if self.bidirectional else outputs[0]
            return output.data if packed and not is_last else output, tuple(
                map(torch.stack, zip(*finals, strict=True))
            )

        dropout = self.dropout if self.training else 0.0
        output, states = run_stack(
            run_layer, self.num_layers, input.data if packed else input, tuple(states), dropout
        )
        assert form is not None
        return output, form.holding(states)

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """Each clip's counts since the last reset, as "state_l0", "state_l0_reverse" and so on."""
        layers: Any = self.named_children()
        return {
            f"{key}_{name}": counts
            for name, layer in layers
            for key, counts in layer.clip_stats(reset).items()
        }

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}" if self.dropout else ""


def _side_by_side(forward: Any, reverse: Any) -> Any:
    """The outputs of the two directions, with each of their tensors joined along its last axis."""
    if isinstance(forward, Tensor):
        return torch.cat([forward, reverse], -1)
    if isinstance(forward, PackedSequence):
        return PackedSequence(_side_by_side(forward.data, reverse.data), *forward[1:])
    if isinstance(forward, dict):
        return type(forward)({key: _side_by_side(forward[key], reverse[key]) for key in forward})
    if forward is None:
        return None
    parts = map(_side_by_side, forward, reverse)
    return type(forward)(*parts) if hasattr(forward, "_fields") else type(forward)(parts)
