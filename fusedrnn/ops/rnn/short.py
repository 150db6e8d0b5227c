"""Short inference on a CPU, as in streaming: the whole stack in one launch of the scan's engine.

A layer's `ShortCall` reads the parameters themselves at each call, so no copy of them can go stale.
A stream's `KeptCall` has a copy of its own, which it packs once.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.expressions import POSITIONS, Source
from fusedrnn.compiler.fixed_step import compile_fixed
from fusedrnn.compiler.schedule.forward import Variant, schedule_forward
from fusedrnn.compiler.schedule.loops import NUMBERS, BoundLoop
from fusedrnn.dispatch.backend import launchers, requested, use_backend
from fusedrnn.dispatch.short_calls import Route
from fusedrnn.ops.options import OPTIONS
from fusedrnn.ops.plain_tensors import is_readable
from fusedrnn.ops.rnn.call import StackCall, check_parameters
from fusedrnn.ops.scan import call as scan_call
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan.buffers import constants
from fusedrnn.ops.scan.graphs import parse
from fusedrnn.ops.scan.layout import States
from fusedrnn.records.calls import Parameters
from fusedrnn.reference import rnn as reference

_MOST_TOKENS = 4096
_CACHED_WEIGHTS = 400_000  # this many weights, the input's included, stay in the cache from step to step
_MOST_LAYERS = 16  # a deeper stack would pass the compiler's limits
_ENOUGH_STEPS = 1 << 20  # `auto` compiles a step for a call of this length
_INFERENCE = Variant(masked=False, keep=False, hoist=False)
_CPU = torch.device("cpu")

# A launch gets these tensors, then any reset, the parameters, the initial states if any, and the final ones.
_NUMBERS, _OUTPUT, _INPUT = range(3)


def applies(call: StackCall) -> bool:
    layout = call.layout
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not torch_compat.runs_eagerly():
        return False
    changes = {name for name in call.options if OPTIONS[name].changes_output != "never"}
    return (
        layout.data.is_cpu
        and layout.data.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and layout.packed is None
        and _is_short(layout.steps, layout.rows, call.weight_count())
        and len(call.layers) <= _MOST_LAYERS
        and len(call.layers[0]) == 1
        and changes <= {"peephole", "reset"}
        and not (call.dropout or call.flags is not None)
    )


def _is_short(T: int, B: int, weights: int) -> bool:
    """Whether one launch, which multiplies the input step by step, beats the usual path.

    That path multiplies the inputs of all steps at once, which is faster, but it costs more to set up.
    """
    if not 0 < T * B <= _MOST_TOKENS:
        return False
    return _reads_in_place(T, B) or weights <= _CACHED_WEIGHTS or (4 <= T <= 32 and T * B * weights <= 6e8)


def _reads_in_place(T: int, B: int) -> bool:
    """Whether the call is too short to repay packing the weights."""
    return T <= 8 and T * B <= 32


class ShortCall(NamedTuple):
    """All that is the same for the calls of one shape."""

    launch: Callable[[Sequence[int]], None]
    numbers: Tensor  # the constants of the equations
    parameter_shapes: list[torch.Size]
    output_shape: Sequence[int]  # as it lies in memory
    state_shapes: Sequence[Sequence[int]]
    transposes: bool  # between the caller's batch-first order and the launch's

    def __call__(
        self, input: Tensor, hx: States | None, reset: Tensor | None, parameters: Sequence[Any]
    ) -> tuple[Tensor, States] | None:
        """None if a tensor is unfit for the kernel. The caller checks all shapes but the parameters'."""
        if self.transposes:
            input, reset = input.transpose(0, 1), None if reset is None else reset.T
        given = [input, *(() if reset is None else [reset.to(_CPU, torch.float32)]), *parameters, *(hx or ())]
        for x in given:
            if not is_readable(x) or x.dtype is not torch.float32 or not x.is_cpu:
                return None
        if [x.shape for x in parameters] != self.parameter_shapes:
            return None
        given = [x.contiguous() for x in given]
        output = input.new_empty(*self.output_shape)
        states = tuple([input.new_empty(*shape) for shape in self.state_shapes])
        self.launch([*map(Tensor.data_ptr, (self.numbers, output, *given, *states))])
        return output.transpose(0, 1) if self.transposes else output, states


class _Stack(NamedTuple):
    """All that the compiled step depends on."""

    mode: str
    layers: tuple[tuple[torch.Size | None, ...], ...]  # the shapes of each layer's `Parameters`
    state_widths: tuple[int, ...]
    decay: float
    resets: bool


def prepare(call: StackCall) -> ShortCall:
    layout, widths = call.layout, tuple(shape[-1] for shape in call.state_shapes())
    inputs = layout.data.shape[-1]
    for (layer,) in call.layers:
        check_parameters(layer, inputs, widths[-1], widths[0], call.mode)
        inputs = widths[0] if layer.weight_hr is None else len(layer.weight_hr)
    shapes = tuple(tuple(None if x is None else x.shape for x in layer) for (layer,) in call.layers)
    stack = _Stack(call.mode, shapes, widths, call.decay, "reset" in call.options)
    order = layout.batch_first, call.reverse
    return _prepare(stack, layout.steps, layout.rows, *order, call.hx is not None, torch.get_num_threads())


def route(call: StackCall, suffixes: Sequence[str], output: Tensor, states: States) -> Route:
    """Repeats a module's call that gave these results, which may lack some axes of size one.

    `suffixes` ends the names of each layer's parameters.
    """
    short = prepare(call)._replace(state_shapes=[tuple(state.shape) for state in states])
    short = short if short.transposes else short._replace(output_shape=tuple(output.shape))
    names = []
    for suffix, (layer,) in zip(suffixes, call.layers, strict=True):
        names += [name + suffix for name, tensor in layer._asdict().items() if tensor is not None]
    parameters_of = operator.attrgetter(*names)
    return lambda module, input, hx, reset: short(input, hx, reset, parameters_of(module))


@functools.lru_cache(maxsize=1024)
def _prepare(
    stack: _Stack, T: int, B: int, batch_first: bool, reverse: bool, has_state: bool, threads: int
) -> ShortCall:
    cpu, bound, layers = launchers("cpu", "scan"), _compile(stack), len(stack.layers)
    shapes = [shape for layer in stack.layers for shape in layer if shape is not None]
    # The step's states are the first tensor of each layer's state, and then the second of each.
    states, others = layers * len(stack.state_widths), 1 + stack.resets + len(shapes)
    places = {NUMBERS: cpu.Place(_NUMBERS), Source("output"): cpu.Place(_OUTPUT)}
    places |= {Source("input", states + k): cpu.Place(_INPUT + k) for k in range(others)}
    ends = []
    for kind, width in enumerate(stack.state_widths):
        for layer in range(layers):
            initial = cpu.Place(_INPUT + others + kind, layer * B * width)
            final = initial._replace(tensor=initial.tensor + has_state * len(stack.state_widths))
            ends.append((initial if has_state else None, final))

    packing = cpu.Packing(ahead=not _reads_in_place(T, B), paired=False)
    launch = _launch(bound, places, ends, cpu.Shape(T, B, reverse, packing, threads))
    outputs = bound.loop.buffers[bound.sources.index(Source("output"))].width
    transposes = batch_first and T > 1 and B > 1
    return ShortCall(
        launch,
        torch.tensor(bound.numbers, dtype=torch.float32, device=_CPU),
        shapes,
        (B, T, outputs) if batch_first and not transposes else (T, B, outputs),
        [(layers, B, width) for width in stack.state_widths],
        transposes,
    )


def _launch(bound: BoundLoop, places: dict[Source, Any], ends: Sequence[tuple[Any, Any]], shape: Any) -> Any:
    """`places` says where the inputs and the output lie, and `ends` where each state starts and ends."""
    cpu = launchers("cpu", "scan")
    matrices = [
        cpu.MatrixPlace(places[Source("input", index)]._replace(offset=offset), *layout)
        for index, offset, *layout in bound.matrices
    ]
    carries = [cpu.Ends(bound.sources.index(Source("carry", k)), *each) for k, each in enumerate(ends)]
    buffers = [None if source is None else places.get(source) for source in bound.sources]
    return cpu.Launch(bound.loop, buffers, matrices, carries, shape)


@functools.cache
def _compile(stack: _Stack) -> BoundLoop:
    states = [("state", [width]) for width in stack.state_widths for _ in stack.layers]
    timed = [("step", [cast(torch.Size, stack.layers[0][0])[1]])] + [("step", [1])] * stack.resets
    named = [each for layer in stack.layers for each in zip(Parameters._fields, layer, strict=True)]
    parameters = [("matrix" if "weight" in name else "shared", shape) for name, shape in named if shape]

    def step(*tensors: Tensor) -> list[Tensor]:
        count, remaining = len(states), iter(tensors[len(states) + len(timed) :])
        weights = [Parameters._make(shape and next(remaining) for shape in layer) for layer in stack.layers]
        cells = [reference.Cell(stack.mode, each, decay=stack.decay) for each in weights]
        return reference.stack_step(cells, tensors[:count], tensors[count : count + len(timed)])

    graph = compile_fixed(step, [*states, *timed, *parameters])
    return schedule_forward(graph, _INFERENCE).loop


class KeptCall:
    """A compiled step with a copy of all that it reads. Each call moves the same `states` on, in place."""

    def __init__(self, compiled: scan_choice.Compiled, states: Sequence[Tensor]) -> None:
        record, step, closed_over = compiled
        cpu, count, B = launchers("cpu", "scan"), len(states), len(states[0])
        bound = _stream_loop(step.graph, count)
        read = dict(zip(record.closed_over, closed_over, strict=True))
        tensors = {Source("input", k): state for k, state in enumerate(states)}
        for k, (number, form) in enumerate(step.bindings[count + 1 :], count + 1):
            given = read[number].T if form == "transposed" else read[number]
            tensors[Source("input", k)] = states[0].new_empty(given.shape).copy_(given)
        tensors[NUMBERS] = constants(bound.numbers, _CPU)
        for source in (x for x in bound.sources if x is not None and x.role == POSITIONS):
            tensors[source] = torch.arange(source.number, dtype=torch.float32, device=_CPU)

        changing = Source("input", count), Source("output")  # each call gives these their addresses
        places = {source: cpu.Place(k) for k, source in enumerate([*tensors, *changing])}
        ends = [(cpu.Place(k), cpu.Place(k)) for k in range(count)]
        shape = cpu.Shape(1, B, False, cpu.Packing(ahead=True, paired=False), torch.get_num_threads())
        launch = _launch(bound, places, ends, shape)
        self._addresses, self._prepare = launch.kept([*map(Tensor.data_ptr, tensors.values()), 0, 0])
        self._output = bound.sources.index(changing[1])
        self._input = bound.sources.index(changing[0]) if changing[0] in bound.sources else self._output
        self._rows, self._row_shape = B, record.specs[record.results[count + 1]].shape[1:]
        self._tensors, self._lock = tensors, threading.Lock()
        self._prepare(1)  # this loads the engine

    def for_input(self, shape: torch.Size) -> Callable[[Any], Tensor | None]:
        """A function that runs input which lies in memory as [T, B, I]. For any other it returns None."""
        launch = self._prepare(math.prod(shape[:-1]) // self._rows)
        output_shape = *shape[:-1], *self._row_shape

        def run(input: Any) -> Tensor | None:
            if not (torch_compat.runs_eagerly() and is_readable(input) and input.shape == shape):
                return None
            if input.dtype is not torch.float32 or not (input.is_cpu and input.is_contiguous()):
                return None
            output = input.new_empty(*output_shape)
            with self._lock:  # without it, two threads on one stream could write to each other's memory
                self._addresses[self._input] = input.data_ptr()
                self._addresses[self._output] = output.data_ptr()
                launch.run()
            return output

        return run


def keep(
    step: Callable[..., list[Tensor]], states: Sequence[Tensor], frame: Tensor, owner: Any
) -> KeptCall | None:
    """Compile `step(states, frame)`, which returns the new states and one output, if that is possible."""
    all_fit = all(x.dtype == torch.float32 and x.is_cpu for x in (frame, *states))
    if requested() not in ("auto", "cpu") or not all_fit:
        return None

    # The frame passes for one more state. The compiler would leave work on an input alone to PyTorch, to be
    # done for all steps at once, but a stream is better off with all of it in the launch.
    def on_states(given: Sequence[Tensor], _: Tensor) -> tuple[list[Tensor], Tensor]:
        *new, output = step(given[:-1], given[-1])
        return [*new, given[-1]], output

    unused = frame.expand(_ENOUGH_STEPS, *frame.shape)
    with use_backend("auto"):
        choice, compiled, warns = scan_choice.choose(
            scan_call.describe(on_states, [*states, frame], unused, False, {}, owner)
        )
    if compiled is None:
        if warns:
            scan_choice.warn_of_loop(owner, choice.reason)
        return None
    # PyTorch may still have work at each call: to draw random numbers, to check integers, or to convert.
    record, lowered, closed_over = compiled
    output_dtype = record.specs[record.results[len(states) + 1]].dtype
    converts = output_dtype != torch.float32 or any(x.is_complex() for x in closed_over)
    if lowered.split.handed_over or lowered.integers is not None or converts:
        return None
    return KeptCall(compiled, states)


@functools.lru_cache(maxsize=256)
def _stream_loop(text: str, states: int) -> BoundLoop:
    """The loop of a graph from `keep`, in which the frame becomes an input again."""
    graph = parse(text)
    inputs = tuple(x._replace(kind="step") if k == states else x for k, x in enumerate(graph.inputs))
    graph = graph._replace(inputs=inputs, new_states=graph.new_states[:states], outputs=graph.outputs[:1])
    return schedule_forward(graph, _INFERENCE).loop
