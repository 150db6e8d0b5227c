"""The Python loop of a call that uses no option, which costs little more than the user's own loop would.

Describing a call takes longer than a step does, so such a call comes here first. It gives what
`reference.scan` gives, and `Step` still checks any result that is not plainly right.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.dispatch.backend import requested
from fusedrnn.ops.scan import choice
from fusedrnn.ops.scan.nests import NOTHING, flatten
from fusedrnn.ops.scan.step import Step


def applies(owner: Any, state: Any, input: Tensor) -> bool:
    """`input` is [T, B, ...], and no subclass. A call with a mistake takes the usual way, which names it."""
    shape = input.shape
    is_short = shape[0] < choice.FEWEST_STEPS["training"]
    if not is_short and not choice.skips_recording(owner, shape[0]):
        return False
    for x in () if state is None else state if type(state) is tuple and state else (state,):
        if type(x) is not Tensor or not (x.is_cpu and (own := x.shape) and own[0] == shape[1]):
            return False
    if not (shape[0] and input.is_cpu and input.dtype is torch.float32) or requested() != "auto":
        return False
    if torch_compat.any_autocast_enabled() or torch_compat.is_tracing():
        return False
    if not is_short:
        choice.note_skipped(owner, shape[0])
    return True


def run(
    step: Callable[[Any, Tensor], Any], state: Any, input: Tensor, known: bool = False
) -> tuple[Any, Any]:
    """The last state and the outputs.

    A step gets copies of its state, which it may change in place. One that is `known` does no such thing,
    and checks its own arguments. Any other is trusted once it has been plainly right when given a state.
    """
    outputs: list[Any] = []
    nested, trusted = False, known
    for x in (steps := input.unbind()):
        result = step(state if known else state.clone() if type(state) is Tensor else _copied(state), x)
        if not trusted and (state is not None or x is steps[-1]):
            is_pair = type(result) is tuple and len(result) == 2 and type(result[1]) is Tensor
            if not (is_pair and _is_like(result[0], result[0] if state is None else state)):
                result, nested = _checked(result, state), True
            trusted = not nested
        state, output = result
        outputs.append(output)
    if not nested:
        return state, torch.stack(outputs)
    form = flatten("the output", outputs[0])[1]
    by_leaf = zip(*(form.tensors_of("the output", each) for each in outputs), strict=True)
    return state, form.holding([*map(torch.stack, by_leaf)])


def _copied(state: Any) -> Any:
    if type(state) is tuple:
        return tuple([x.clone() if type(x) is Tensor else _copied(x) for x in state])
    tensors, form = flatten("the state", state)
    return form.holding([x.clone() for x in tensors])


def _is_like(new: Any, old: Any) -> bool:
    if type(old) is tuple:
        return type(new) is tuple and len(new) == len(old) and all(map(_is_like, new, old))
    return type(new) is type(old) is Tensor and new.shape == old.shape and new.dtype is old.dtype


def _checked(result: Any, state: Any) -> tuple[Any, Any]:
    tensors, form = flatten("the state", state)
    step = Step(lambda *_: result, form, NOTHING, autocast=False)
    return step.nests_of(step(tensors, ()))
