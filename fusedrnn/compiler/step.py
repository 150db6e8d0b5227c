"""The compiler's entry: from a record to a graph."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from fusedrnn import torch_compat
from fusedrnn.compiler import graph_text, reuse
from fusedrnn.compiler.capture import symbolic
from fusedrnn.compiler.capture.calls import Record
from fusedrnn.compiler.capture.signatures import isolated
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.graph import Input
from fusedrnn.compiler.lower import hoist
from fusedrnn.compiler.lower.differentiate import differentiate
from fusedrnn.compiler.lower.gradient_flow import Sources
from fusedrnn.compiler.lower.inputs import Binding
from fusedrnn.compiler.lower.integers import TOO_LARGE, IntegerWork
from fusedrnn.compiler.lower.lowering import Lowering
from fusedrnn.compiler.schedule.before import multiplies_in_loop, with_products_before

MOST_CALLS = 1000  # of PyTorch, in a step
MOST_EXPRESSIONS = 5000  # in a step and its derivative
_MOST_REMEMBERED = 2000  # a number that changes at every call makes a new record each time
_MOST_ALIKE = 16  # lowered records with one outline, as the same cell has at several widths


class CompiledStep(NamedTuple):
    split: hoist.Split
    bindings: tuple[Binding, ...]  # one for each of the graph's inputs
    inputs: tuple[Input, ...]
    graph: str  # as text
    sources: tuple[Sources, ...]  # for each result
    integers: IntegerWork | None  # if only the values of a call can tell whether its integers are exact
    has_axes: bool
    multiplies_state: bool  # whether a product by a weight stays in the loop


_outcomes: dict[Record, CompiledStep | Unsupported] = {}
_lowered: dict[Hashable, list[tuple[Record, CompiledStep | Unsupported]]] = {}  # by their outline


def compile_step(record: Record) -> CompiledStep:
    """Raises `Unsupported`. Both outcomes are remembered."""
    if torch.compiler.is_compiling():
        with torch_compat.outside_program():
            example = symbolic.example_of(record)
            step = _remembered(example)
            if not _serves(example, step, record):
                symbolic.fix(record.specs)
        return _with_calls_of(record, example, step)
    return _remembered(record)


def _remembered(record: Record) -> CompiledStep:
    outcome = _outcomes.get(record)
    if outcome is None:
        if len(_outcomes) >= _MOST_REMEMBERED:
            _outcomes.clear()
        outcome = _outcomes[record] = _reused(record)
    if isinstance(outcome, Unsupported):
        raise Unsupported(*outcome.args).at(outcome.line)
    return outcome


def _reused(record: Record) -> CompiledStep | Unsupported:
    """Lower the record, unless an earlier one differs only in its numbers or its batch size."""
    if len(_lowered) >= _MOST_REMEMBERED:
        _lowered.clear()
    alike = _lowered.setdefault(reuse.outline(record), [])
    for old, outcome in alike[:]:
        if _serves(old, outcome, record):
            return outcome if isinstance(outcome, Unsupported) else _with_calls_of(record, old, outcome)
    outcome = _outcome(record)
    alike[:] = [(record, outcome), *alike][:_MOST_ALIKE]
    return outcome


def _serves(old: Record, outcome: CompiledStep | Unsupported, new: Record) -> bool:
    if isinstance(outcome, Unsupported):  # it may compile at another size
        return old.specs == new.specs
    return reuse.holds_for_batch(old, [*zip(outcome.bindings, outcome.inputs, strict=True)], new)


def _with_calls_of(new: Record, old: Record, step: CompiledStep) -> CompiledStep:
    """The hoisted calls run in PyTorch, so they need the new record's own arguments."""
    twins: dict[Any, Any] = dict(zip(old.calls, new.calls, strict=True))
    hoisted, core = (tuple(twins[call] for call in calls) for calls in step.split[:2])
    return step._replace(split=step.split._replace(hoisted=hoisted, core=core))


def _outcome(record: Record) -> CompiledStep | Unsupported:
    if len(record.calls) > MOST_CALLS:
        return Unsupported(f"it makes {len(record.calls)} calls of PyTorch, and the limit is {MOST_CALLS}")
    # A few heads are best as pieces of a row, each with a product of its own. A matrix that meets no weights,
    # or work that pieces cannot express, is lowered by axes.
    has_matrix = any(hoist.is_matrix(spec.shape) for spec in record.specs[: record.states])
    first = _attempt(record, by_axes=has_matrix)
    if isinstance(first, CompiledStep) and not (has_matrix and first.multiplies_state):
        return first
    second = _attempt(record, by_axes=not has_matrix)
    return second if isinstance(second, CompiledStep) or not has_matrix else first


def _attempt(record: Record, by_axes: bool) -> CompiledStep | Unsupported:
    # If work on the inputs cannot be lowered, the second try leaves all of it to PyTorch.
    for everything in (False, True):
        try:
            return isolated(functools.partial(_compile, record, everything, by_axes))
        except Unsupported as error:
            failure = Unsupported(*error.args).at(error.line)  # the traceback would keep the dummies alive
        except RecursionError:
            failure = Unsupported("its chain of operations is longer than Python's limit on recursion")
        except Exception as error:  # a loop may still run what the compiler did not foresee
            failure = Unsupported(f"the compiler failed with {error!r}; please report this")
    return failure


def _compile(record: Record, hoist_everything: bool, by_axes: bool) -> CompiledStep:
    split = hoist.split(record, hoist_everything, by_axes)
    hoist.check_hoisted(record, split)
    lowered = Lowering(record, split, by_axes=by_axes)
    result = differentiate(lowered)
    if (size := len(result.expressions())) > MOST_EXPRESSIONS:
        raise Unsupported(
            f"with its derivative it has {size} operations, and the limit is {MOST_EXPRESSIONS}"
        )
    integers = lowered.integers
    if not integers.is_exact(dict.fromkeys(integers.given.values(), 1)):
        raise Unsupported(f"it {TOO_LARGE}")
    unsure = None if integers.is_exact(dict.fromkeys(integers.given.values(), math.inf)) else integers
    bindings, text = tuple(lowered.inputs.bindings), graph_text.to_text(result)
    multiplies = multiplies_in_loop(with_products_before(result)[0])
    return CompiledStep(
        split, bindings, result.inputs, text, lowered.sources, unsure, result.has_axes(), multiplies
    )
