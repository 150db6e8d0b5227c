"""`scan` as a Python loop over the user's step, differentiated by autograd."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedrnn.reference.clip import ClipGradientFunction
from fusedrnn.scan import CLEAR, NO_CLIP, SKIP, VALUE, ScanOptions

# Takes the state and one step's inputs. Returns the new state and then the outputs, in one sequence.
FlatStep = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def scan(
    step: FlatStep,
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    flags: Tensor | None,
    options: ScanOptions,
    counts: Tensor | None,
    state_count: Callable[[], int] = int,
) -> list[Tensor]:
    """The last state, and then the outputs of all steps. `flags` is [T, B], and `counts` int64 [3].

    With no `states`, the first step makes its own, and `state_count()` then says how many tensors that has.
    """
    T, count, ties = len(inputs[0]), len(states), [*states, *inputs]
    by_step = list(zip(*(input.unbind() for input in inputs), strict=True))
    skip, clear = ([None] * T if flags is None else (flags & bit != 0).unbind() for bit in (SKIP, CLEAR))
    outputs: list[Sequence[Tensor]] = [()] * T
    attached = {k for k, x in enumerate(states) if x.requires_grad and flags is not None}  # among the results
    for t in reversed(range(T)) if options.reverse else range(T):
        later = t + 1 if options.reverse else t  # the later of the two steps that the state passes between
        if options.bptt_steps and 0 < later < T and later % options.bptt_steps == 0:
            states = [_where(skip[later], x, x.detach()) for x in states]
        # The step gets copies, which it may change in place. A row that has ended takes no gradient from it.
        read = [_where(clear[t], torch.zeros_like(x), _where(skip[t], x.detach(), x)) for x in states]
        read = read if flags is not None else [x.clone() for x in read]

        inside = options.start <= t < options.stop
        ties_parameters = t == 0 and options.start == options.stop
        with torch.set_grad_enabled(torch.is_grad_enabled() and (inside or ties_parameters)):
            results = step(read, by_step[t])
        if not states:
            count = state_count()
            states = [torch.zeros_like(x) for x in results[:count]]
        attached.update(k for k, x in enumerate(results) if x.requires_grad)
        if not inside:
            ties += results if ties_parameters else ()
            results = [x.detach() for x in results]
        written = results[:count]
        if inside and options.clip_mode != NO_CLIP:
            written = _clipped(written, skip[t], options, counts)
            ties += written
        states = [_where(skip[t], old, new) for old, new in zip(states, written, strict=True)]
        outputs[t] = [
            y if flags is None else _where(skip[t], torch.zeros_like(y), y) for y in results[count:]
        ]

    results = [*states, *(torch.stack(each) for each in zip(*outputs, strict=True))]
    if options.clip_mode == NO_CLIP and options.stop - options.start == T:
        return results
    # Empty sums tie the results to more of the graph: to each clipper, so that it always counts, and to the
    # arguments, so that what a window leaves out gets a gradient of zero, not None.
    tie = sum(x.flatten()[:0].sum() for x in ties if x.requires_grad)
    attached = attached or {k for k, x in enumerate(results) if x.is_floating_point()}
    return [x + tie if k in attached else x.detach() for k, x in enumerate(results)]


def _where(rows: Tensor | None, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the rows that are true. None stands for no row."""
    return (
        otherwise
        if rows is None
        else torch.where(rows.view(-1, *[1] * (chosen.dim() - 1)), chosen, otherwise)
    )


def _clipped(
    states: Sequence[Tensor], skip: Tensor | None, options: ScanOptions, counts: Tensor | None
) -> list[Tensor]:
    """The same state, whose gradient is limited as one row."""
    rows = [x.unsqueeze(-1).flatten(1) for x in states if x.is_floating_point()]
    joined = torch.cat(rows, 1)
    counted = torch.ones_like(joined[:, :1], dtype=torch.bool) if skip is None else ~skip.unsqueeze(1)
    limits = options.clip_threshold, options.clip_mode == VALUE, math.inf
    joined = ClipGradientFunction.apply(joined, *limits, None, counted, counts)
    parts = iter(joined.split([row.shape[1] for row in rows], 1))
    return [next(parts).reshape(x.shape).to(x.dtype) if x.is_floating_point() else x for x in states]
