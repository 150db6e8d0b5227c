"""Gives a cell None at the first step of each sequence: for `hx=None`, and after each `reset`.

Nearly every cell takes None for some state, such as zeros or a parameter, and the scan then starts from that.
Any other is called both with None and with the state, and each row takes the result that is its own.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.capture.history import History, first_state
from fusedrnn.compiler.capture.record import record, run_with_history
from fusedrnn.compiler.errors import TracingError, Unsupported
from fusedrnn.ops.onnx import export as onnx_export
from fusedrnn.ops.onnx import scan as onnx_scan
from fusedrnn.ops.scan import choice as scan_choice
from fusedrnn.ops.scan.step import (
    ALONE,
    NOTHING,
    PAIR,
    START_FROM_ZEROS,
    Form,
    Step,
    StepCall,
    flatten,
    widened,
)
from fusedrnn.records.scan import CLEAR, SKIP

Cell = Callable[[Any, Any], Any]  # takes the input and the state
StepOf = Callable[[Cell], Callable[..., Any]]  # makes a step of `scan` from a cell


class _NeedsState(TypeError):
    """The cell cannot take None."""


def with_first_state(call: StepCall, cell: nn.Module, step_of: StepOf, resets: bool) -> StepCall:
    """`call` runs `step_of(cell)`, and has no states if `hx` is None. This never runs the cell for real."""
    has_hx, (x,) = bool(call.states), call.inputs
    if has_hx and not resets:
        return call
    starts_late = resets or (call.options.reverse and call.flags is not None)
    if stock := _stock_state(cell, hooks_get_none=not starts_late):
        form, width = stock
        return call if has_hx else _from(call, form, [x.new_zeros(x.shape[1], width)] * form.size)

    step = Step(step_of(functools.partial(_called, cell)), NOTHING, ALONE, call.step.autocast)
    from_none, with_none, with_state = call._replace(step=step, states=()), History(), History()
    if call.flags is None and scan_choice.loop_is_faster(x):
        return from_none._replace(recorded=Unsupported("it has too few steps"))
    try:
        _trace(from_none, with_none)
        new = with_none.results[: step.state.size]
        zeros = [x.new_zeros(x.shape[1], *each.shape[1:], dtype=each.dtype) for each in new]
        plain = call if has_hx else _from(call, step.state, zeros)
        recorded = _trace(plain, with_state)
    except _NeedsState:
        if has_hx:
            return call
        raise
    except Unsupported as failure:
        if has_hx and not with_none.results:  # the trace did not show whether it can take None
            if isinstance(failure, TracingError) or not _defaults_to_none(cell):
                return call
        if not starts_late:
            return from_none._replace(recorded=failure)
        restarting = step_of(_Restarting(cell, _plan(call, has_hx), has_hx))
        return _told_of_starts(call, restarting, has_hx)._replace(recorded=failure)

    found = first_state(with_none, with_state)
    with_none.release()
    with_state.release()
    if found is None:
        return _told_of_starts(plain, step_of(functools.partial(_either, cell)), has_hx)
    if all(each is None for each in found):
        return plain._replace(recorded=recorded)
    pairs = zip(found, plain.states, strict=True)
    first = [torch.zeros_like(like) if each is None else each.to(like).contiguous() for each, like in pairs]
    if call.flags is None:
        return plain._replace(states=first)
    return _told_of_starts(plain, step_of(functools.partial(_from_first, cell, first)), has_hx)


def _stock_state(cell: nn.Module, hooks_get_none: bool) -> tuple[Form, int] | None:
    """The form and the width of the state, if None is known to mean zeros."""
    before, after = torch_compat.has_forward_hooks(cell)
    if before or (after and hooks_get_none) or type(cell).__call__ is not nn.Module.__call__:
        return None
    form = START_FROM_ZEROS.get(getattr(cell.forward, "__func__", None))
    if isinstance(form, str):
        return _stock_state(cell.get_submodule(form), hooks_get_none)
    return form and (form, vars(cell)["hidden_size"])


def _from(call: StepCall, form: Form, states: Sequence[Tensor]) -> StepCall:
    step = Step(call.step.function, form, ALONE, call.step.autocast)
    return call._replace(step=step, states=[*map(widened, states)] if step.autocast else states)


def _told_of_starts(call: StepCall, function: Callable[..., Any], has_hx: bool) -> StepCall:
    """The call with another step, whose second input is `_starts`."""
    step = Step(function, call.step.state, PAIR, call.step.autocast)
    return call._replace(step=step, inputs=[call.inputs[0], _starts(call, has_hx)])


def _trace(call: StepCall, history: History) -> Any:
    """Fill `history` with no side effect. Returns the step's record, if there is to be one."""
    if not onnx_export.is_running():
        if torch_compat.under_transform() or torch.jit.is_tracing():
            raise Unsupported("it is under a transform or a trace")
        return record(call.step, call.states, call.inputs, call.step.autocast, history)
    onnx_export.refuse_torchscript("a cell's loop over time")
    # Placeholders would fix the exported batch size.
    step = functools.partial(onnx_scan.run_once, call.step)
    run_with_history(step, [x.clone() for x in call.states], [call.inputs[0][0].clone()], history)
    return None


def _defaults_to_none(cell: nn.Module) -> bool:
    try:
        parameters = list(inspect.signature(cell.forward).parameters.values())
    except ValueError:  # it is not written in Python
        return False
    return len(parameters) > 1 and parameters[1].default is None


def _starts(call: StepCall, has_hx: bool) -> Tensor:
    """bool [T, B]: the steps that get None, and the padding, whose results are dropped."""
    x = call.inputs[0]
    flags = x.new_zeros(x.shape[:2], dtype=torch.uint8) if call.flags is None else call.flags
    starts, live = flags & (CLEAR | SKIP) != 0, flags & SKIP == 0
    if has_hx:
        return starts
    return starts | ~(
        F.pad(live, (0, 0, 0, 1))[1:] if call.options.reverse else F.pad(live, (0, 0, 1, 0))[:-1]
    )


def _where(rows: Tensor, chosen: Sequence[Tensor], state: Any) -> Any:
    tensors, form = flatten("the state", state)
    pairs = zip(chosen, tensors, strict=True)
    return form.holding([torch.where(rows[(..., *[None] * (x.dim() - 1))], x, y) for x, y in pairs])


def _from_first(cell: Cell, first: Sequence[Tensor], inputs: tuple[Tensor, Tensor], state: Any) -> Any:
    x, starts = inputs
    return cell(x, _where(starts, first, state))


def _either(cell: Cell, inputs: tuple[Tensor, Tensor], state: Any) -> Any:
    started = cell(inputs[0], None)
    return _where(inputs[1], _tensors(started), _go_on(cell, inputs, state, started))


def _go_on(cell: Cell, inputs: tuple[Tensor, Tensor], state: Any, started: Any) -> Any:
    """The other rows may hold zeros, where the cell's slope may be infinite. They get `started` instead."""
    return _from_first(cell, [each.detach() for each in _tensors(started)], inputs, state)


def _tensors(state: Any) -> Sequence[Tensor]:
    return flatten("the state that the cell returns", state)[0]


def _called(cell: Cell, x: Tensor, state: Any) -> Any:
    try:
        return cell(x, state)
    except (TypeError, AttributeError) as error:
        if state is not None:
            raise
        raise _NeedsState(
            f"pass hx: {type(cell).__name__} cannot take None for its state ({error})"
        ) from error


def _plan(call: StepCall, has_hx: bool) -> Iterator[tuple[bool, bool]]:
    """For each step of the loop in turn: whether any row starts a sequence, and whether all do."""
    starts = _starts(call, has_hx)
    if call.flags is None or torch.compiler.is_compiling() or not torch_compat.runs_eagerly():
        plan = [(True, False)] * len(starts)  # the flags cannot be read
    else:
        some = (starts & (call.flags & SKIP == 0)).any(1)
        plan = list(zip(some.tolist(), (some & starts.all(1)).tolist(), strict=True))
    yield from reversed(plan) if call.options.reverse else plan


class _Restarting:
    """The cell for a Python loop, which may have side effects, and so is called as seldom as can be."""

    def __init__(self, cell: Cell, plan: Iterator[tuple[bool, bool]], has_hx: bool) -> None:
        self.cell, self.plan, self.has_hx = cell, plan, has_hx
        self.started: Any = None  # what the cell last returned for None
        self.with_none = History()
        self.takes_zeros: bool | None = None  # whether None means zeros, once that is known

    def __call__(self, inputs: tuple[Tensor, Tensor], state: Any) -> Any:
        """The loop has cleared the state of the rows that start."""
        (x, _), (some_start, all_start) = inputs, next(self.plan)
        if state is None or (not self.takes_zeros and some_start and (all_start or self.started is None)):
            try:
                self.started, self.with_none = self._with_history(x, None)
            except _NeedsState:
                if not self.has_hx:
                    raise
                self.takes_zeros = True
                return self.cell(x, state)
            if not self.with_none.makes_zeros():
                self.takes_zeros = False
            if state is None or all_start:
                return self.started
        if some_start and self.takes_zeros is None:
            new, with_state = self._with_history(x, state)
            self.takes_zeros = first_state(self.with_none, with_state) is not None
            if self.takes_zeros:
                return new
        if self.takes_zeros or self.started is None:
            return self.cell(x, state)
        return (
            _either(self.cell, inputs, state)
            if some_start
            else _go_on(self.cell, inputs, state, self.started)
        )

    def _with_history(self, x: Tensor, state: Any) -> tuple[Any, History]:
        new, history = [], History()

        def step(*_: Any) -> Sequence[Tensor]:
            new.append(_called(self.cell, x, state))
            return _tensors(new[0])

        run_with_history(step, () if state is None else _tensors(state), [x], history)
        return new[0], history
