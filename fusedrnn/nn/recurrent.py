"""`Recurrent`, which runs any cell over a sequence in a fused loop."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.python_state import Snapshot
from fusedrnn.compiler.record import record
from fusedrnn.nn.clip_counts import CountsClipping
from fusedrnn.ops import options, scan_call
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.flags import GradWindow, Lengths
from fusedrnn.ops.layout import Layout, layout_of
from fusedrnn.ops.limits import GradScale, autocast_dtype
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.scan_step import Form, StepCall, flatten

_StateShapes = tuple[Form, list[tuple[tuple[int, ...], torch.dtype]]]  # without the batch axis

# For each cell, what `cell(x, None)` returned, and the description of the call for which it did.
_state_shapes: weakref.WeakKeyDictionary[nn.Module, tuple[Any, _StateShapes]] = weakref.WeakKeyDictionary()


class Recurrent(CountsClipping):
    """Runs `state = cell(input[t], state)` for each step, compiled with its backward pass into one loop.

    The state is a tensor [B, ...] or a tuple of them. The output is the state, or its first tensor. A cell
    that does not compile runs as a Python loop, with a warning; `fusedrnn.explain` says why.

    Args:
        reverse: run from each row's last step to its first.
        clip_threshold: for each row and step, limit the gradient that comes back to the state that the step
            wrote. The gradient of that step's output is added afterwards.
        clip_mode: "joint" takes one norm over the whole state, and "value" clamps its elements.
        bptt_steps: no gradient crosses a multiple of this many steps.
        grad_scale: the loss scale, or a callable that gives it, by which the threshold is multiplied.
    """

    _option_names = ("clip_threshold", "clip_mode", "bptt_steps", "grad_scale")

    def __init__(
        self,
        cell: nn.Module,
        *,
        reverse: bool = False,
        batch_first: bool = False,
        clip_threshold: float | None = DEFAULTS["clip_threshold"],
        clip_mode: str = DEFAULTS["clip_mode"],
        bptt_steps: int | None = DEFAULTS["bptt_steps"],
        grad_scale: GradScale = DEFAULTS["grad_scale"],
    ) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(
                f"cell must be an nn.Module, got {type(cell).__name__}: use functional.scan for a function"
            )
        self.cell, self.reverse, self.batch_first, self.bptt_steps = cell, reverse, batch_first, bptt_steps
        self.clip_threshold, self.clip_mode, self.grad_scale = clip_threshold, clip_mode, grad_scale
        options.of(self)  # this raises for a bad value
        scan_call.check_clip_mode(clip_mode)
        self._create_counts(1, 1, torch.device("cpu"))

    @torch_compat.outside_dynamo
    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | Sequence[Tensor] | None = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        grad_window: GradWindow = None,
        all_states: bool = False,
    ) -> tuple[Any, Any]:
        """Returns `output, state`. The input may be batched, unbatched or packed, as for `nn.LSTM`.

        Args:
            hx: the first state, with no axis for layers. None is zeros, shaped as `cell(x, None)` returns.
            lengths, reset, grad_window: as for `fusedrnn.LSTM`.
            all_states: the output is the whole state at every step, in the state's form.
        """
        layout, call = self._describe(input, hx, lengths, reset, grad_window, all_states)
        counts = None if self.clip_threshold is None else self._counts_for(0, layout.data)[0, 0]
        state, output = scan_call.run(call, counts)

        outputs, output_form = flatten("the output", output)
        outputs = [layout.results(layout.from_time_major(each), ())[0] for each in outputs]
        states = flatten("the state", state)[0]
        if layout.unbatched:
            states = [each.squeeze(0) for each in states]
        elif layout.packed is not None and layout.packed.unsorted_indices is not None:
            states = [each.index_select(0, layout.packed.unsorted_indices) for each in states]
        return output_form.holding(outputs), call.step.state.holding(states)

    def _describe(
        self,
        input: Tensor | PackedSequence,
        hx: Any,
        lengths: Lengths,
        reset: Tensor | None,
        grad_window: GradWindow,
        all_states: bool = False,
    ) -> tuple[Layout, StepCall]:
        layout = layout_of(input, self.batch_first, "Recurrent")
        if layout.packed is not None and (lengths is not None or reset is not None):
            raise ValueError("lengths and reset cannot go with packed input: pad it instead")
        if layout.steps == 0:
            raise ValueError(f"Recurrent needs at least one step, got an input of {list(layout.data.shape)}")
        sequence, lengths, reset = layout.time_major(lengths, reset)
        state = _zero_state(self.cell, sequence) if hx is None else _batched_state(hx, layout)
        given = options.of(self, lengths=lengths, reset=reset, grad_window=grad_window)
        step = functools.partial(_step, self.cell, all_states)
        return layout, scan_call.describe(step, state, sequence, self.reverse, given, owner=self)

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """The clip's counts since the last reset, under the key "state"."""
        return self._stats([""], reset, clippers=["state"])

    def extra_repr(self) -> str:
        switches = "".join(f", {name}=True" for name in ("reverse", "batch_first") if getattr(self, name))
        return (switches + options.as_arguments(self)).removeprefix(", ")


def _step(cell: nn.Module, all_states: bool, state: Any, input: Tensor) -> tuple[Any, Any]:
    state = cell(input, state)
    return state, state[0] if isinstance(state, tuple | list) and state and not all_states else state


def _batched_state(hx: Any, layout: Layout) -> Any:
    """The caller's state, with a batch axis, and with its rows in the order that packing gave them."""
    states, form = flatten("hx", hx)
    if layout.unbatched:
        return form.holding([state.unsqueeze(0) for state in states])
    for state in states:
        if state.shape[:1] != (layout.rows,):
            raise ValueError(
                f"hx must be [{layout.rows}, ...], with no axis for layers, for an input of "
                f"{list(layout.data.shape)}; got {list(state.shape)}"
            )
    if layout.packed is None or layout.packed.sorted_indices is None:
        return hx
    return form.holding([state.index_select(0, layout.packed.sorted_indices) for state in states])


def _zero_state(cell: nn.Module, sequence: Tensor) -> Any:
    description = sequence.shape[2:], sequence.dtype, autocast_dtype(sequence.device), _sizes(cell)
    known = _state_shapes.get(cell)
    if known is None or known[0] != description:
        known = _state_shapes[cell] = description, _find_state_shapes(cell, sequence)
    form, shapes = known[1]
    return form.holding(
        [sequence.new_zeros(sequence.shape[1], *shape, dtype=dtype) for shape, dtype in shapes]
    )


def _sizes(module: nn.Module) -> list[Any]:
    """All that may decide the shape of a module's state: its integers, and the shapes of its tensors."""
    sizes: list[Any] = []
    tables, called = torch_compat.module_contents(module)
    for table in tables:
        sizes += [value for value in table.values() if type(value) is int]
        sizes += [value.shape for value in table.values() if type(value) in (Tensor, nn.Parameter)]
    return sizes + [_sizes(child) for child in called if isinstance(child, nn.Module)]


def _find_state_shapes(cell: nn.Module, sequence: Tensor) -> _StateShapes:
    """Call `cell(x, None)` and leave no trace: on placeholders or else on copies of its buffers."""
    forms = []

    def first_step(_: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        states, form = flatten("the state that the cell returns", cell(inputs[0], None))
        forms.append(form)
        return states

    try:
        traced, _ = record(first_step, (), (sequence,), autocast_dtype(sequence.device) is not None, cell)
        specs = (traced.specs[number] for number in traced.results)
        return forms[0], [(spec.shape[1:], spec.dtype) for spec in specs]
    except Unsupported:
        pass

    snapshot, buffers = Snapshot(cell), {name: buffer.clone() for name, buffer in cell.named_buffers()}
    try:
        with torch.random.fork_rng([sequence.device] if sequence.is_cuda else []):
            state = torch.func.functional_call(cell, buffers, (sequence[0].clone(), None))
    except (TypeError, AttributeError) as error:
        raise TypeError(f"pass hx: {type(cell).__name__} cannot take None for its state ({error})") from error
    finally:
        snapshot.restore()
    states, form = flatten("the state that the cell returns", state)
    return form, [(tuple(each.shape[1:]), each.dtype) for each in states]
