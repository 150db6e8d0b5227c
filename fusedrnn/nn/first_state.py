"""Gives a cell None at the first step of each sequence: for `hx=None`, and after each `reset`.

Nearly every cell takes None for some state, such as zeros or a parameter, and the scan then starts from that.
Any other is called both with None and with the state, and each row takes the result that is its own.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.calls import Call
from fusedrnn.compiler.capture.frames import default_of_state, tests_for_none
from fusedrnn.compiler.capture.history import History, first_state
from fusedrnn.compiler.capture.record import run_with_history
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.dispatch import gpu
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.onnx import scan as onnx_scan
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan.nests import ALONE, NOTHING, Form, flatten, tuple_of
from fusedrnn.ops.scan.step import START_FROM_ZEROS, Step, StepCall, widened
from fusedrnn.records.scan import CLEAR, SKIP
from fusedrnn.reference.scan import where

Function = Callable[[Any, Any], Any]  # a step of `scan`: from a state and an input to a state and an output
Inputs = tuple[Any, Tensor, Tensor]  # a step's input, the rows that start, and the rows that go on


class NeedsState(TypeError):
    """The cell cannot take None."""


def with_first_state(call: StepCall, cell: nn.Module, resets: bool) -> StepCall:
    """`call` runs the cell, and has no states if `hx` is None. This never runs the cell for real."""
    has_hx, x, function = bool(call.states), call.inputs[0], call.step.function
    has_steps = x.shape[0] != 0
    if has_hx and not (resets and has_steps):
        return call
    starts_late = resets or (call.options.reverse and call.flags is not None)
    if stock := _stock_state(cell, hooks_get_none=not starts_late):
        form, width = stock
        return call if has_hx else _from(call, form, [x.new_zeros(x.shape[1], width)] * form.size)
    if not has_steps:
        raise ValueError(f"pass hx: with no steps, {type(cell).__name__} cannot make its own first state")

    checked = explaining_none(function, cell)
    step = Step(checked, NOTHING, call.step.inputs, call.step.autocast)
    from_none, with_none, with_state = call._replace(step=step, states=()), History(), History()
    if call.flags is None and scan_choice.loop_is_faster(x):
        return from_none._replace(recorded=Unsupported("it has too few steps"))
    if not (resets or onnx_export.is_running()) and (from_default := _from_default(call, cell)):
        return from_default
    try:
        _trace(from_none, with_none)
        new = with_none.results[: step.state.size]
        if not has_hx and any(each.shape[:1] != x.shape[1:2] for each in new):
            raise Unsupported("a tensor of its state is not [B, ...]")
        zeros = [x.new_zeros(x.shape[1], *each.shape[1:], dtype=each.dtype) for each in new]
        plain = call if has_hx else _from(call, step.state, zeros)
        recorded = _trace(plain, with_state)
        found, assigned = first_state(with_none, with_state), [*plain.step.assignments.targets]
        if assigned != [*step.assignments.targets] or (assigned and found is None):
            raise Unsupported("it assigns an attribute, and has another formula for its first step")
    except NeedsState:
        if has_hx:
            return call
        raise
    except Unsupported as failure:
        if has_hx and not with_none.results:  # the trace did not show whether it can take None
            if not _expects_none(cell):
                return call
        if call.flags is None:
            return from_none._replace(recorded=failure)
        starts = _Starts(call, has_hx, starts_late)
        return starts.told(call, _Restarting(checked, starts))._replace(recorded=failure)

    with_none.release()
    with_state.release()
    if found is None:
        return _with_both_branches(plain, _Starts(call, has_hx, starts_late))
    if all(each is None for each in found):
        return plain._replace(recorded=recorded)
    pairs = zip(found, plain.states, strict=True)
    first = [torch.zeros_like(like) if each is None else each.to(like).contiguous() for each, like in pairs]
    plain = plain if has_hx else plain._replace(states=first)
    if not resets:
        return plain._replace(recorded=recorded and (recorded[0].with_states(first), recorded[1]))
    restarting = functools.partial(_from_first, function, plain.step.state.holding(first))
    return _Starts(call, has_hx, starts_late).told(plain, restarting)


def _stock_state(cell: nn.Module, hooks_get_none: bool) -> tuple[Form, int] | None:
    """The form and the width of the state, if None is known to mean zeros."""
    before, after = torch_compat.has_forward_hooks(cell)
    if before or (after and hooks_get_none) or type(cell).__call__ is not nn.Module.__call__:
        return None
    form = START_FROM_ZEROS.get(getattr(cell.forward, "__func__", None))
    if isinstance(form, str):
        return _stock_state(cell.get_submodule(form), hooks_get_none)
    return form and (form, vars(cell)["hidden_size"])


def _from_default(call: StepCall, cell: nn.Module) -> StepCall | None:
    """Most cells begin `if h is None: h = ...`. Running only that spares a whole record with None."""
    bound: Any = cell.forward
    forward = getattr(bound, "__func__", None)
    if call.step.inputs is not ALONE:
        return None
    if type(forward) is not FunctionType or (code := default_of_state(forward.__code__)) is None:
        return None
    if any(torch_compat.has_forward_hooks(cell)) or type(cell).__call__ is not nn.Module.__call__:
        return None
    default = FunctionType(code, forward.__globals__, None, forward.__defaults__, forward.__closure__)
    default.__kwdefaults__, owner, (x,) = forward.__kwdefaults__, bound.__self__, call.inputs
    # This step has a state only so that the recorder will make zeros for real.
    step = Step(lambda state, x: (state, default(owner, x, None)), ALONE, ALONE, call.step.autocast)
    try:
        traced, constants = _trace(call._replace(step=step, states=[x[0]]))
        if traced.calls or not {*traced.results[1:]} <= {*traced.closed_over}:  # it differs from step to step
            return None
        if step.assignments.targets:
            return None
        first = [constants[traced.closed_over.index(number)] for number in traced.results[1:]]
        if not first or any((each.shape[:1], each.device) != (x.shape[1:2], x.device) for each in first):
            return None
        plain = _from(call, step.outputs, [each.contiguous() for each in first])
        recorded = _trace(plain)
    except Unsupported:
        return None
    # Work in place could tell the default's tensors from our copies, since they may share their memory.
    in_place = any(isinstance(each, Call) and each.signature.mutated for each in recorded[0].calls)
    return None if in_place or plain.step.returned != step.outputs else plain._replace(recorded=recorded)


def _from(call: StepCall, form: Form, states: Sequence[Tensor]) -> StepCall:
    step = Step(call.step.function, form, call.step.inputs, call.step.autocast)
    return call._replace(step=step, states=[*map(widened, states)] if step.autocast else states)


def _trace(call: StepCall, history: History | None = None) -> Any:
    """Fill `history` with no side effect. Returns the step's record, if there is to be one."""
    if history is None or not onnx_export.is_running():
        if torch_compat.under_transform() or torch.jit.is_tracing():
            raise Unsupported("it is under a transform or a trace")
        return scan_choice.record_of(call, history)
    onnx_export.refuse_torchscript("a cell's loop over time")
    history.varying = set()  # placeholders would fix the exported batch size
    step = functools.partial(onnx_scan.run_once, call.step)
    run_with_history(step, [x.clone() for x in call.states], [x[0].clone() for x in call.inputs], history)
    return None


def _expects_none(cell: nn.Module) -> bool:
    """Whether None is the default of the cell's state, or `forward` tests for it."""
    try:
        parameters = list(inspect.signature(cell.forward).parameters.values())
    except ValueError:  # it is not written in Python
        return False
    code = getattr(inspect.unwrap(cell.forward), "__code__", None)
    return len(parameters) > 1 and (
        parameters[1].default is None or (code is not None and tests_for_none(code, parameters[1].name))
    )


class _Starts:
    """Which rows of each step get None, and which go on from their state. Padding does neither."""

    def __init__(self, call: StepCall, has_hx: bool, starts_late: bool) -> None:
        self.inputs, self.form, self.reverse = call.inputs, call.step.inputs, call.options.reverse
        self.has_hx, self.starts_late, self.has_flags = has_hx, starts_late, call.flags is not None
        zeros = call.inputs[0].new_zeros(call.inputs[0].shape[:2], dtype=torch.uint8)
        flags = zeros if call.flags is None else call.flags
        live, self.start = flags & SKIP == 0, flags & CLEAR != 0
        if not has_hx:
            before = F.pad(live, (0, 0, 0, 1))[1:] if self.reverse else F.pad(live, (0, 0, 1, 0))[:-1]
            self.start = self.start | (live & ~before)
        self.go_on = live & ~self.start
        is_recorded = torch.compiler.is_compiling() or gpu.capturing(zeros.device)
        self.readable = torch_compat.runs_eagerly() and not is_recorded

    def told(self, call: StepCall, function: Function) -> StepCall:
        """The call with another step, which gets `Inputs`."""
        step = Step(function, call.step.state, tuple_of(self.form, ALONE, ALONE), call.step.autocast)
        return call._replace(step=step, inputs=[*self.inputs, self.start, self.go_on])

    def an_input(self, rows: Tensor) -> Any:
        """What the cell gets in one of these rows, [T, B], as an input of one row."""
        place = rows.flatten().int().argsort(descending=True)[:1]
        return self.form.holding(
            [
                x.detach().flatten(0, 1).index_select(0, place)
                if x.dim() > 1
                else x.detach().index_select(0, place // rows.shape[1]).squeeze(0)
                for x in self.inputs[-self.form.size :]
            ]
        )

    def plan(self) -> list[tuple[bool, bool]]:
        """For each step, in the loop's order: whether any row starts, and whether any goes on."""
        if not self.starts_late:
            return [(True, False), *[(False, True)] * (len(self.start) - 1)]
        if not self.readable:
            return [(True, True)] * len(self.start)
        plan = list(zip(self.start.any(1).tolist(), self.go_on.any(1).tolist(), strict=True))
        return plan[::-1] if self.reverse else plan

    def refuse_empty_rows(self) -> None:
        if self.has_flags and not self.has_hx:
            message = "pass hx: a row of length 0 has no last state, since this cell makes its own first one"
            all_start = torch.func.debug_unwrap(self.start.any(0)).all()  # in each of `vmap`'s batches
            if not self.readable:
                torch_compat.assert_async(all_start, message)
            elif not all_start:
                raise ValueError(message)


def _with_both_branches(call: StepCall, starts: _Starts) -> StepCall:
    """A branch that no row takes is left out, so that its parameters get no gradient."""
    starts.refuse_empty_rows()
    if starts.readable and starts.has_hx and not starts.start.any():
        return call
    if starts.readable and (not starts.go_on.any() if starts.has_flags else len(starts.go_on) == 1):
        return starts.told(call, lambda _, inputs: call.step.function(None, inputs[0]))
    return starts.told(call, _Branches(call.step.function, starts))


def _where(rows: Tensor, chosen: Any, otherwise: Any) -> Any:
    """For two nests of one form. A tensor that has no rows belongs to all, and is chosen if any row is."""
    tensors, form = flatten("the state", chosen)
    pairs = zip(tensors, form.tensors_of("the state", otherwise), strict=True)
    return form.holding([where(rows if x.shape[:1] == rows.shape else rows.any(), x, y) for x, y in pairs])


def _from_first(step: Function, first: Any, state: Any, inputs: Inputs) -> Any:
    x, _, go_on = inputs
    return step(_where(go_on, state, first), x)


def explaining_none(step: Function, cell: nn.Module) -> Function:
    """The same step, which tells the user to pass `hx` if it fails on None."""
    return functools.partial(_called, step, type(cell).__name__)


def _called(step: Function, cell_name: str, state: Any, x: Any) -> Any:
    try:
        return step(state, x)
    except (TypeError, AttributeError) as error:
        if state is not None:
            raise
        raise NeedsState(f"pass hx: {cell_name} cannot take None for its state ({error})") from error


class _Branches:
    """Calls the cell with None and with the state, and gives each row the result that is its own.

    A NaN in a result that is dropped would still reach the gradients. So the rows that do not take a branch
    give it an input that it really gets at some step, and a state that the cell has really made.
    """

    def __init__(self, step: Function, starts: _Starts) -> None:
        self.step, self.starts = step, starts
        self.first_input, self.later_input = map(starts.an_input, (starts.start, starts.go_on))

    def __call__(self, state: Any, inputs: Inputs) -> Any:
        started = self.step(None, self.starting(inputs))
        return _where(inputs[2], self.step(*self.going_on(state, inputs, started)), started)

    def starting(self, inputs: Inputs) -> Any:
        x, start, _ = inputs
        return _where(start, x, self.first_input)

    def going_on(self, state: Any, inputs: Inputs, started: Any) -> tuple[Any, Any]:
        """`started` is the step's result for None."""
        (x, _, go_on), (made, form) = inputs, flatten("the state", started[0])
        state = _where(go_on, state, form.holding([y.detach() for y in made]))
        return state, _where(go_on, x, self.later_input)


class _Restarting(_Branches):
    """The cell for a Python loop, which may have side effects, and so is called as seldom as can be."""

    def __init__(self, step: Function, starts: _Starts) -> None:
        super().__init__(step, starts)
        self.plan = starts.plan()[::-1]
        self.started: Any = ()  # what the step last returned for None
        self.with_none = History()
        self.takes_zeros: bool | None = None  # whether None means zeros, once that is known

    def __call__(self, state: Any, inputs: Inputs) -> Any:
        """The loop has cleared the state of the rows that start."""
        new = self._next(state, inputs, *self.plan.pop())
        if not (self.plan or self.takes_zeros):
            self.starts.refuse_empty_rows()
        return new

    def _next(self, state: Any, inputs: Inputs, some_start: bool, some_go_on: bool) -> Any:
        x, _, go_on = inputs
        all_start = some_start and not some_go_on and self.started  # None then costs no second call
        if (self.takes_zeros and not all_start) or not (state is None or some_start or self.started):
            return self.step(state, x)
        if some_start and some_go_on and self.started and self.takes_zeros is None:
            new = self._comparing(state, x)  # this may spare the call with None
            if self.takes_zeros:
                return new
        if some_start or state is None:
            try:
                self.started, self.with_none = self._with_history(None, self.starting(inputs))
            except NeedsState:
                if not self.starts.has_hx:
                    raise
                self.takes_zeros = True
                return self.step(state, x)
            if not self.with_none.makes_zeros():
                self.takes_zeros = False
            if state is None or not some_go_on:
                return self.started
        run = self._comparing if self.takes_zeros is None else self.step
        new = run(*self.going_on(state, inputs, self.started))
        return _where(go_on, new, self.started) if some_start else new

    def _comparing(self, state: Any, x: Any) -> Any:
        """Call the cell, and see whether it does just what it did with the zeros that it made for None."""
        new, with_state = self._with_history(state, x)
        self.takes_zeros = first_state(self.with_none, with_state) is not None
        return new

    def _with_history(self, state: Any, x: Any) -> tuple[Any, History]:
        new, history = [], History()

        def step(*_: Any) -> Sequence[Tensor]:
            new.append(self.step(state, x))
            return flatten("the cell's result", new[0])[0]

        run_with_history(step, flatten("the state", state)[0], flatten("the input", x)[0], history)
        return new[0], history
