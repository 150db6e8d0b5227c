"""Stacks recurrent layers of any cell, in one or two directions, over any of PyTorch's input forms.

A state is a tuple of any number of tensors, each [layers * directions, B, width].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.ops.scan import flags
from fusedrnn.ops.scan.nests import ALONE, flatten

States = tuple[Tensor, ...]


class Layout(NamedTuple):
    data: Tensor  # the input as PyTorch's own op takes it: with a batch axis, or packed
    steps: int
    rows: int
    batch_first: bool = False
    unbatched: bool = False
    packed: PackedSequence | None = None
    nest: Any = None  # the caller's input, if `data` is only one of its tensors

    def checked_state(self, hx: States, shapes: Sequence[tuple[int, ...]]) -> States:
        """`batched_state`, for a state that must have these shapes once it has a batch axis."""
        axes = 2 if self.unbatched else 3
        if any(tensor.dim() != axes for tensor in hx):
            kind, found = "unbatched" if self.unbatched else "batched", ", ".join(f"{x.dim()}-D" for x in hx)
            names, found = ("hx", f"{found} tensor") if len(hx) == 1 else ("hx and cx", f"({found}) tensors")
            raise RuntimeError(f"For {kind} {axes}-D input, {names} should also be {axes}-D but got {found}")
        check_state(self.batched_state(hx) if self.unbatched else hx, shapes)
        return self.batched_state(hx)

    def batched_state(self, hx: States) -> States:
        """The caller's state, with a batch axis, and with its rows in the order that packing gave them."""
        if self.unbatched:
            return tuple(tensor.unsqueeze(1) for tensor in hx)
        return hx if self.packed is None else _permuted(hx, self.packed.sorted_indices)

    def checked_reset(self, reset: Tensor | None) -> Tensor | None:
        """As bools, with the two leading axes of `data`."""
        if reset is None:
            return None
        flags.check_reset(reset, (self.steps,) if self.unbatched else self.data.shape[:2])
        reset = reset.bool()
        return reset.unsqueeze(0 if self.batch_first else 1) if self.unbatched else reset

    def time_major(
        self, lengths: flags.Lengths, reset: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The input [T, B, I], with its checked lengths [B] and reset [T, B]."""
        if self._is_full():
            return self.data.unflatten(0, (self.steps, self.rows)), None, None
        if self.packed is not None:
            padded = self.data.new_zeros(self.steps * self.rows, *self.data.shape[1:])
            input = padded.index_copy_(0, self._places(), self.data).unflatten(0, (self.steps, self.rows))
            filled = torch.arange(self.rows, device="cpu") < self.packed.batch_sizes.unsqueeze(1)
            return input, flags.checked_lengths(filled.sum(0), input), None
        input, reset = self.data, self.checked_reset(reset)
        if self.batch_first:
            input, reset = input.transpose(0, 1), None if reset is None else reset.T
        return input, None if lengths is None else flags.checked_lengths(lengths, input), reset

    def time_major_like(self, other: Tensor | PackedSequence) -> Tensor:
        """Another tensor of the caller's input as [T, B, ...], or as [T] if all rows share it."""
        if isinstance(other, PackedSequence):
            return self._replace(data=other.data).time_major(None, None)[0]
        if other.dim() < 2:
            return other
        return other.unsqueeze(1) if self.unbatched else other.transpose(0, 1) if self.batch_first else other

    def from_time_major(self, output: Tensor) -> Tensor:
        if self._is_full():
            return output.flatten(0, 1)
        if self.packed is not None:
            return output.flatten(0, 1).index_select(0, self._places())
        return output.transpose(0, 1) if self.batch_first else output

    def results(self, output: Tensor, state: States) -> tuple[Any, Any]:
        """The output and the final state, in the caller's form."""
        if self.packed is not None:
            state = _permuted(state, self.packed.unsorted_indices)
            return PackedSequence._make((output, *self.packed[1:])), state
        if self.unbatched:
            return output.squeeze(0 if self.batch_first else 1), tuple(tensor.squeeze(1) for tensor in state)
        return output, state

    def _is_full(self) -> bool:
        """Whether packed rows have one length, and so need no padding. A GPU would compile for that anew."""
        if self.packed is None or torch.compiler.is_compiling() or not torch_compat.runs_eagerly():
            return False
        return self.data.is_cpu and self.data.shape[0] == self.steps * self.rows

    def _places(self) -> Tensor:
        """Where each packed row lies among the T * B padded ones."""
        assert self.packed is not None
        sizes = self.packed.batch_sizes
        gaps = self.rows - sizes  # the padding at each step
        before = (gaps.cumsum(0) - gaps).repeat_interleave(sizes, output_size=len(self.data))
        return (torch.arange(len(self.data), device="cpu") + before).to(self.data.device, non_blocking=True)


def layout_of(input: Tensor | PackedSequence, batch_first: bool, layer_name: str) -> Layout:
    if isinstance(input, PackedSequence):
        if input.data.dim() != 2:
            raise RuntimeError(f"input must have 2 dimensions, got {input.data.dim()}")
        rows = int(input.batch_sizes[0]) if input.sorted_indices is None else input.sorted_indices.shape[0]
        if torch.compiler.is_compiling():
            torch_compat.assume(rows > 0)  # the compiler cannot work this out
        return Layout(input.data, input.batch_sizes.shape[0], rows, packed=input)
    axes = input.dim()
    if axes not in (2, 3):
        raise ValueError(f"{layer_name}: Expected input to be 2D or 3D, got {axes}D instead")
    data = input if axes == 3 else input.unsqueeze(0 if batch_first else 1)
    first, second, _ = data.shape
    steps, rows = (second, first) if batch_first else (first, second)
    return Layout(data, steps, rows, batch_first, axes == 2)


def layout_of_nest(input: Any, batch_first: bool) -> Layout:
    """For `Recurrent`. The tensor that has the most axes says whether the input has a batch."""
    leaves, form = flatten("the input", input, (Tensor, PackedSequence))
    if not leaves:
        raise ValueError(f"the input must hold a tensor, got {form}")
    if any(isinstance(x, PackedSequence) for x in leaves):
        if not all(_packed_alike(x, leaves[0]) for x in leaves[1:]):
            raise ValueError(
                "if one tensor of the input is packed, all must be, with the same lengths and order"
            )
        layout = layout_of(max(leaves, key=lambda x: x.data.dim() == 2), batch_first, "Recurrent")
    elif (first := max(leaves, key=Tensor.dim)).dim() > 3:
        steps, rows = first.shape[1::-1] if batch_first else first.shape[:2]
        layout = Layout(first, steps, rows, batch_first)
    else:
        layout = layout_of(first, batch_first, "Recurrent")
    return layout if form is ALONE else layout._replace(nest=input)


def _packed_alike(first: Any, second: Any) -> bool:
    if not (isinstance(first, PackedSequence) and isinstance(second, PackedSequence)):
        return False
    pairs = zip(first[1:3], second[1:3], strict=True)  # the batch sizes and the order
    return all(x is y or (x is not None and y is not None and torch.equal(x, y)) for x, y in pairs)


def check_state(hx: States, shapes: Sequence[tuple[int, ...]]) -> None:
    if len(hx) != len(shapes):
        raise RuntimeError(f"Expected {len(shapes)} hidden states, got {len(hx)}")
    for index, (tensor, shape) in enumerate(zip(hx, shapes, strict=True)):
        if tensor.shape != shape:
            name = "hidden" if len(hx) == 1 else f"hidden[{index}]"
            raise RuntimeError(f"Expected {name} size {shape}, got {list(tensor.shape)}")


def run_stack(
    run_layer: Callable[..., Any], layers: int, input: Tensor, state: States, dropout: float
) -> tuple[Tensor, States]:
    """Chain `run_layer(layer, input [T, B, I], state) -> output, state`, with dropout between the layers.

    With an empty `state`, every layer gets an empty one.
    """
    if layers == 1:  # splitting and joining the state would cost launches
        return run_layer(0, input, state)
    finals, by_layer = [], [tensor.chunk(layers) for tensor in state]
    for layer in range(layers):
        initial = tuple([chunks[layer] for chunks in by_layer])
        input, final = run_layer(layer, torch.dropout(input, dropout, True) if layer else input, initial)
        finals.append(final)
    return input, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))


def _permuted(hx: States, order: Tensor | None) -> States:
    return hx if order is None else tuple([tensor.index_select(1, order) for tensor in hx])
