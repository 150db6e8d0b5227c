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
from fusedrnn.ops.scan.nests import flatten

_SEQUENCES = (Tensor, PackedSequence)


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
        states, form = flatten("hx", hx)
        count = self.num_layers * len(self._names(0))
        if any(state.shape[:1] != (count,) for state in states):
            shapes = ", ".join(str(list(state.shape)) for state in states)
            raise ValueError(f"hx must be [{count}, ...], for layers times directions; got {shapes}")
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                input = _each(lambda x: torch.dropout(x, self.dropout, x.is_floating_point()), input)
            whole_state, outputs = all_states and layer == self.num_layers - 1, []
            for name in self._names(layer):
                start = None if hx is None else form.holding([x[len(finals)] for x in states])
                output, final = getattr(self, name)(input, start, all_states=whole_state, **keywords)
                form = form if form.size else flatten("the state", final)[1]
                finals.append(form.tensors_of("the state", final))
                outputs.append(output)
            input = _side_by_side(input, *outputs) if self.bidirectional else outputs[0]
        return input, form.holding([*map(torch.stack, zip(*finals, strict=True))])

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


def _each(function: Callable[..., Tensor], *nests: Any) -> Any:
    """Apply the function to the nests' tensors, or to their data where they are packed."""
    leaves, forms = zip(*(flatten("the output", nest, _SEQUENCES) for nest in nests), strict=True)
    results = [
        PackedSequence(function(*(x.data for x in each)), *each[0][1:])
        if isinstance(each[0], PackedSequence)
        else function(*each)
        for each in zip(*leaves, strict=True)
    ]
    return forms[0].holding(results)


def _side_by_side(input: Any, forward: Any, reverse: Any) -> Any:
    """Join the directions' outputs along their last axis, or a new one if they have only time and batch."""
    leaves = flatten("the input", input, _SEQUENCES)[0]
    leading = 2 if any(isinstance(x, Tensor) and x.dim() > 2 for x in leaves) else 1
    return _each(
        lambda *pair: (torch.cat if pair[0].dim() > leading else torch.stack)(pair, -1), forward, reverse
    )
