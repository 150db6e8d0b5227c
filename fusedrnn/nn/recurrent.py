"""`Recurrent`, which runs any cell over a sequence in a fused loop."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedrnn import torch_compat
from fusedrnn.nn.clip_counts import CountsClipping
from fusedrnn.nn.first_state import explaining_none, with_first_state
from fusedrnn.nn.recurrent_stack import RecurrentStack
from fusedrnn.nn.tracers import refuse_script
from fusedrnn.ops import options
from fusedrnn.ops.clip import ClipCounts
from fusedrnn.ops.limits import GradScale
from fusedrnn.ops.options import DEFAULTS
from fusedrnn.ops.scan import call as scan_call
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan import in_graph, plain_loop
from fusedrnn.ops.scan.buckets import Bucket, buckets_of, run_buckets
from fusedrnn.ops.scan.flags import GradWindow, Lengths
from fusedrnn.ops.scan.layout import Layout, layout_of_nest
from fusedrnn.ops.scan.nests import Form, flatten
from fusedrnn.ops.scan.step import START_FROM_ZEROS, StepCall


class Recurrent(CountsClipping):
    """Runs `state = cell(input[t], state)` for each step, compiled with its backward pass into one loop.

    The state is a tensor [B, ...], or any nest of them in tuples, lists and dicts. The output is the state's
    first tensor. A cell that does not compile runs as a Python loop, with a warning; `fusedrnn.explain` says
    why.

    Args:
        returns_output: the cell returns `(output, state)`, and the output may be any nest.
        reverse: run from each row's last step to its first.
        clip_threshold: for each row and step, limit the gradient that comes back to the state that the step
            wrote. The gradient of that step's output is added afterwards.
        clip_mode: "joint" takes one norm over the whole state, and "value" clamps its elements.
        bptt_steps: no gradient crosses a multiple of this many steps.
        grad_scale: the loss scale, or a callable that gives it, by which the threshold is multiplied.
    """

    _option_names = ("clip_threshold", "clip_mode", "bptt_steps", "grad_scale")
    __prepare_scriptable__ = refuse_script
    returns_output = False

    def __init__(
        self,
        cell: nn.Module,
        *,
        returns_output: bool = False,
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
        self.returns_output = returns_output
        options.of(self)  # this raises for a bad value
        scan_call.check_clip_mode(clip_mode)
        self._create_counts(1, 1, torch.device("cpu"))

    def _in_graph(self, input: Any, hx: Any = None, **keywords: Any) -> tuple[Any, Any]:
        """`forward` for Dynamo, which traces the cell with a state, and with None if it is to get that."""
        x, state = _examples(input, hx, self.batch_first)
        with_none = None
        if hx is None or keywords.get("reset") is not None:
            try:
                with_none = in_graph.trace(self.cell, x, None)
            except Exception:  # after a reset, a cell that cannot take None gets zeros
                if hx is None:
                    raise
        if hx is None and with_none is not None:
            state = in_graph.unseen_examples(with_none[1][1] if self.returns_output else with_none[1])
        traced = with_none, in_graph.trace(self.cell, x, state)
        counts = None if self.clip_threshold is None else self._counts_for(0, flatten("the input", x)[0][0])
        names = "returns_output", "reverse", "batch_first", *self._option_names
        settings = in_graph.with_scale_read({name: getattr(self, name) for name in names})
        return _forward_traced(traced, settings, counts, input, hx, keywords)

    @in_graph.under_fullgraph(_in_graph)
    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Lengths = None,
        reset: Tensor | None = None,
        grad_window: GradWindow = None,
        all_states: bool = False,
    ) -> tuple[Any, Any]:
        """Returns `output, state`. The input may be batched, unbatched or packed, as for `nn.LSTM`.

        Args:
            input: a tensor or a nest of them. In a nest, a tensor of [T] is the same for all rows.
            hx: the first state, with no axis for layers. With None, the cell gets None at its first step.
            lengths, reset, grad_window: as for `fusedrnn.LSTM`. After a reset the cell gets None, or zeros if
                it cannot take None.
            all_states: the output is the whole state at every step, in the state's form.
        """
        plain = lengths is reset is grad_window is self.clip_threshold is self.bptt_steps is None
        if plain and type(input) is Tensor and input.dim() == 3 and not (self.reverse or all_states):
            if results := self._loop_plainly(input, hx):
                return results
        layout = self._layout(input, lengths, reset)
        hx = None if hx is None else _batched_state(hx, layout)
        buckets = buckets_of(layout) if layout.nest is None else []
        if buckets and hx is None:  # the cell's own first state may differ from row to row
            whole = self._call(_first_rows(layout, layout.rows), None, None, None, None)
            hx = whole.step.state.holding(whole.states) if len(whole.inputs) == 1 else None
        if buckets and self._treats_rows_alike(buckets, layout, hx, all_states):
            output, state = self._run_buckets(buckets, layout, hx, grad_window, all_states)
        else:
            output, state = self._run(layout, hx, lengths, reset, grad_window, all_states)

        outputs, output_form = flatten("the output", output)
        states, state_form = flatten("the state", state)
        if layout.unbatched:
            states = [each.squeeze(0) for each in states]
        elif layout.packed is not None and layout.packed.unsorted_indices is not None:
            states = [each.index_select(0, layout.packed.unsorted_indices) for each in states]
        outputs = [layout.results(each, ())[0] for each in outputs]
        return output_form.holding(outputs), state_form.holding(states)

    def _loop_plainly(self, input: Tensor, hx: Any) -> tuple[Any, Any] | None:
        """None unless `auto` would run this call, which has no option, as a Python loop."""
        sequence = input.transpose(0, 1) if self.batch_first else input
        if not plain_loop.applies(self, hx, sequence):
            return None
        cell = torch_compat.bare_call(torch_compat.submodules(self)["cell"])
        step: Any = functools.partial(_step, cell, self.returns_output, False)
        step = explaining_none(step, self.cell) if hx is None else step
        is_stock = type(cell) is MethodType and type(START_FROM_ZEROS.get(cell.__func__)) is Form
        state, output = plain_loop.run(step, hx, sequence, is_stock and not self.returns_output)
        if self.batch_first:
            output = _laid_out(output, Layout(input, len(sequence), len(input), batch_first=True))
        return output, state

    def _layout(self, input: Any, lengths: Lengths, reset: Tensor | None) -> Layout:
        layout = layout_of_nest(input, self.batch_first)
        if layout.packed is not None and (lengths is not None or reset is not None):
            raise ValueError("lengths and reset cannot go with packed input: pad it instead")
        return layout

    def _run(self, layout: Layout, *arguments: Any) -> tuple[Any, Any]:
        """Takes the arguments of `_call`. The output is laid out as `layout.data` is."""
        counts = None if self.clip_threshold is None else self._counts_for(0, layout.data)[0, 0]
        state, output = scan_call.run(self._call(layout, *arguments), counts)
        return _laid_out(output, layout), state

    def _run_buckets(
        self, buckets: list[Bucket], layout: Layout, hx: Any, grad_window: GradWindow, all_states: bool
    ) -> tuple[Any, Any]:
        forms = {}

        def run(part: Layout, states: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            initial = None if hx is None else flatten("hx", hx)[1].holding(states)
            output, state = self._run(part, initial, None, None, grad_window, all_states)
            outputs, forms["output"] = flatten("the output", output)
            states, forms["state"] = flatten("the state", state)
            return outputs, states

        initial = None if hx is None else tuple(flatten("hx", hx)[0])
        outputs, states = run_buckets(run, buckets, layout, initial, batch_axis=0)
        return forms["output"].holding(outputs), forms["state"].holding(states)

    def _treats_rows_alike(self, buckets: list[Bucket], layout: Layout, hx: Any, all_states: bool) -> bool:
        def call_on(rows: int) -> StepCall:
            state = None
            if hx is not None:
                states, form = flatten("hx", hx)
                state = form.holding([x[:rows] for x in states])
            return self._call(_first_rows(layout, rows), state, None, None, None, all_states)

        sizes = {bucket.rows.stop - bucket.rows.start for bucket in buckets}
        return scan_choice.treats_rows_alike(map(call_on, (layout.rows, *sizes)))

    def _describe(
        self, input: Any, hx: Any, lengths: Lengths, reset: Tensor | None, grad_window: GradWindow
    ) -> StepCall:
        layout = self._layout(input, lengths, reset)
        hx = None if hx is None else _batched_state(hx, layout)
        return self._call(layout, hx, lengths, reset, grad_window)

    def _call(
        self,
        layout: Layout,
        hx: Any,
        lengths: Lengths,
        reset: Tensor | None,
        grad_window: GradWindow,
        all_states: bool = False,
    ) -> StepCall:
        """`hx` is from `_batched_state`."""
        sequence, lengths, reset = _time_major(layout, lengths, reset)
        given = options.of(self, lengths=lengths, reset=reset, grad_window=grad_window)
        call = scan_call.describe(self._function(all_states), hx, sequence, self.reverse, given, owner=self)
        return with_first_state(call, self.cell, resets=reset is not None)

    def _function(self, all_states: bool) -> Callable[[Any, Any], tuple[Any, Any]]:
        """The cell as a step of `scan`."""
        return functools.partial(_step, self.cell, self.returns_output, all_states)

    @classmethod
    def stack(
        cls,
        make_cell: Callable[[int, int], nn.Module],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        **options: Any,
    ) -> RecurrentStack:
        """Layers of a cell, which are arranged and called as those of `nn.LSTM` are.

        `make_cell(input_size, hidden_size)` is called for each layer and direction, so a cell's class will
        do. `options` are those of `Recurrent`, for every layer.
        """
        if isinstance(make_cell, nn.Module):
            raise TypeError(
                "make_cell must make a new cell for each layer: pass the cell's class, or a function"
            )
        if (reverse := options.pop("reverse", False)) and bidirectional:
            raise ValueError("reverse=True cannot go with bidirectional=True")

        def make_layer(width: int, second_direction: bool) -> nn.Module:
            return cls(make_cell(width, hidden_size), reverse=reverse or second_direction, **options)

        return RecurrentStack(make_layer, input_size, hidden_size, num_layers, bidirectional, dropout)

    def clip_stats(self, reset: bool = False) -> dict[str, ClipCounts]:
        """The clip's counts since the last reset, under the key "state"."""
        return self._stats([""], reset, clippers=["state"])

    def extra_repr(self) -> str:
        names = "returns_output", "reverse", "batch_first"
        switches = "".join(f", {name}=True" for name in names if getattr(self, name))
        return (switches + options.as_arguments(self)).removeprefix(", ")


class _TracedCell(nn.Module):
    """Stands for a cell that Dynamo has traced."""

    def __init__(self, with_none: in_graph.Traced | None, with_state: in_graph.Traced) -> None:
        super().__init__()
        self.forward = later = in_graph.as_step(with_state)
        if with_none is not None:
            first = in_graph.as_step(with_none)
            self.forward = lambda input, state=None: (first if state is None else later)(input, state)


@in_graph.unseen
def _examples(input: Any, hx: Any, batch_first: bool) -> tuple[Any, Any]:
    layout = layout_of_nest(input, batch_first)
    state = None if hx is None else _batched_state(hx, layout)
    return in_graph.examples(_time_major(layout, None, None)[0], 1), in_graph.examples(state)


@in_graph.unseen
def _forward_traced(traced: Any, settings: Any, counts: Any, input: Any, hx: Any, keywords: Any) -> Any:
    layer = Recurrent(_TracedCell(*traced), **settings)
    layer._clip_counts = [counts]
    return layer.forward(input, hx, **keywords)


def _time_major(layout: Layout, lengths: Lengths, reset: Tensor | None) -> tuple[Any, Any, Any]:
    sequence, lengths, reset = layout.time_major(lengths, reset)
    if layout.nest is not None:
        leaves, form = flatten("the input", layout.nest, (Tensor, PackedSequence))
        sequence = form.holding([*map(layout.time_major_like, leaves)])
    return sequence, lengths, reset


def _laid_out(output: Any, layout: Layout) -> Any:
    """The outputs of all steps, laid out as `layout.data` is."""
    outputs, form = flatten("the output", output)
    if layout.batch_first or layout.unbatched or layout.packed is not None:
        for name, x in zip(form.names("the output"), outputs, strict=True):
            if x.shape[1:2] != (layout.rows,):
                raise ValueError(
                    f"{name} must be [{layout.rows}, ...] for input that is batch first, unbatched or "
                    f"packed, but the cell returned {list(x.shape[1:])}"
                )
    return form.holding([*map(layout.from_time_major, outputs)])


def _step(cell: Any, returns_output: bool, all_states: bool, state: Any, input: Any) -> tuple[Any, Any]:
    result = cell(input, state)
    if not returns_output:
        first = result[0] if type(result) is tuple and result else result
        output = first if isinstance(first, Tensor) else next(iter(flatten("the state", result)[0]), None)
        state = result
    elif isinstance(result, tuple | list) and len(result) == 2:
        output, state = result
    else:
        got = flatten("the cell's result", result)[1]
        raise ValueError(f"with returns_output=True the cell must return (output, state), got {got}")
    return state, state if all_states else output


def _first_rows(packed: Layout, rows: int) -> Layout:
    """Padded input with the shape of the first rows of packed input, for a call that will not be run."""
    return Layout(packed.data[:1].expand(packed.steps, rows, -1), packed.steps, rows)


def _batched_state(hx: Any, layout: Layout) -> Any:
    """The caller's state, with a batch axis, and with its rows in the order that packing gave them."""
    states, form = flatten("hx", hx)
    if not states:
        raise ValueError(f"hx must be None or hold a tensor, got {form}")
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
