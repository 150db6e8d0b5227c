"""`scan` as a Python loop over the user's step, differentiated by autograd."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.records.scan import BOUNDARY, CLEAR, FROZEN, NO_CLIP, SKIP, VALUE, ScanOptions
from fusedrnn.reference.clip import Clipper, JointClipFunction

# Takes the state and one step's inputs. Returns the new state and then the outputs, in one sequence.
FlatStep = Callable[..., Sequence[Tensor]]
# Takes the number of a clipper and some tensors, and returns them with a joint limit on their gradients.
Clip = Callable[[int, Sequence[Tensor]], Sequence[Tensor]]


def scan(
    step: FlatStep,
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    flags: Tensor | None,
    options: ScanOptions,
    counts: Tensor | None,
    state_count: Callable[[], int] = int,
    places_clip: bool = False,
    rowless: Container[int] = (),
) -> list[Tensor]:
    """The last state, and then the outputs of all steps. `flags` is [T, B], and `counts` int64 [clippers, 3].

    With no `states`, the first step makes its own, and `state_count()` then says how many tensors that has.
    A step that `places_clip` gets a `Clip` as a third argument. Any other has its new state clipped.
    `rowless` has the places of outputs that have no rows, even though their first axis may be as long as B.
    """
    T, count, ties = len(inputs[0]), len(states), [*states, *inputs]
    by_step = list(zip(*(input.unbind() for input in inputs), strict=True))
    skip, clear, frozen = (
        [None] * T if flags is None else (flags & bit != 0).unbind() for bit in (SKIP, CLEAR, FROZEN)
    )

    def clip(t: int, number: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        floats = [] if options.clip_mode == NO_CLIP else _floats(tensors)
        if not (floats and options.start <= t < options.stop):
            return tensors
        counted = floats[0].new_ones(len(floats[0]), dtype=torch.bool)
        counted = where(skip[t], ~counted, where(frozen[t], ~counted, counted))
        clipper = Clipper(
            options.clip_threshold,
            options.clip_mode == VALUE,
            options.zeroing_threshold,
            boundary=None if flags is None else (flags[t] & BOUNDARY != 0).unsqueeze(1),
            counted=counted.unsqueeze(1),
            counts=None if counts is None else counts.view(-1, 3)[number],
        )
        clipped = list(JointClipFunction.apply(*clipper, *floats))
        ties.extend(clipped)
        results = [clipped.pop(0) if _floats([x]) else x for x in tensors]
        pairs = zip(tensors, results, strict=True)
        return [torch.complex(*y.unbind(-1)) if x.is_complex() else y for x, y in pairs]

    outputs: list[Sequence[Tensor]] = [()] * T
    attached = {k for k, x in enumerate(states) if x.requires_grad and flags is not None}  # among the results
    for t in reversed(range(T)) if options.reverse else range(T):
        later = t + 1 if options.reverse else t  # the later of the two steps that the state passes between
        if options.bptt_steps and 0 < later < T and later % options.bptt_steps == 0:
            states = [where(skip[later], x, x.detach()) for x in states]
        # The step gets copies, which it may change in place. A row that has ended takes no gradient from it.
        if flags is None:
            read = [x.clone() for x in states]
        else:
            read = [where(clear[t], torch.zeros_like(x), where(skip[t], x.detach(), x)) for x in states]

        inside = options.start <= t < options.stop
        ties_parameters = t == 0 and options.start == options.stop
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(inside or ties_parameters)):
            results = step(read, by_step[t], *[functools.partial(clip, t)] * places_clip)
        if not states:
            count = state_count()
            states = [torch.zeros_like(x) for x in results[:count]]
            if flags is not None or options.clip_mode != NO_CLIP:
                _check_rows(states, inputs[0].shape[1])
        attached.update(k for k, x in enumerate(results) if x.requires_grad)
        if not inside:
            ties += results if ties_parameters else ()
            results = [x.detach() for x in results]
        if places_clip:  # only our own layers freeze rows
            results = [where(frozen[t], x.detach(), x) for x in results]
        written = results[:count] if places_clip else clip(t, 0, results[:count])
        states = [where(skip[t], old, new) for old, new in zip(states, written, strict=True)]
        outputs[t] = [without_padding(skip[t], y, k in rowless) for k, y in enumerate(results[count:])]

    results = [*states, *(torch.stack(each) for each in zip(*outputs, strict=True))]
    if options.clip_mode == NO_CLIP and options.stop - options.start == T:
        return results
    # The results are tied to each clipper, so that it always counts. They are tied to the arguments too, so
    # that a backward pass may follow whatever the window.
    zero = tie(ties)
    # `requires_grad` says nothing under a transform, nor of the tensors that a stored program will get.
    is_stored = torch.compiler.is_exporting() or torch.jit.is_tracing()
    if not attached or is_stored or torch_compat.under_transform():
        attached = {k for k, x in enumerate(results) if _floats([x])}
    return [x + zero if k in attached else x.detach() for k, x in enumerate(results)]


def _check_rows(states: Sequence[Tensor], rows: int) -> None:
    if shapes := [list(x.shape) for x in states if x.shape[:1] != (rows,)]:
        raise ValueError(
            f"lengths, reset and the clip need a state of [{rows}, ...], but the cell made one of {shapes[0]}"
        )


def without_padding(skip: Tensor | None, output: Tensor, rowless: bool = False) -> Tensor:
    """A step's output with zeros in the rows to `skip`. One that has no rows is zero if all are skipped."""
    if skip is None:
        return output
    has_rows = not rowless and output.shape[:1] == skip.shape
    return where(skip if has_rows else skip.all(), torch.zeros_like(output), output)


def tie(tensors: Sequence[Tensor]) -> Tensor | int:
    """A zero that joins these tensors to the graph, and sends them no gradient."""
    floats = _floats(tensors)
    return _Tie.apply(*floats) if floats else 0


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that may have a gradient. A complex number counts as two real ones."""
    reals = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors)
    return [x for x in reals if x.is_floating_point()]


def where(rows: Tensor | None, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`chosen` in the rows that are true. `rows` has the leading axes, or is None for no row."""
    if rows is None:
        return otherwise
    rows = rows[(..., *[None] * (otherwise.dim() - rows.dim()))]
    if chosen.dtype == torch.bool:  # ONNX Runtime has no `Where` for bools
        return (rows & chosen) | (~rows & otherwise)
    return torch.where(rows, chosen, otherwise)


class _Tie(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return tensors[0].new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
        ctx.count = len(inputs)
        ctx.save_for_forward(output)
        ctx.save_for_backward(output)  # `vmap` needs the two to save the same

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count

    @staticmethod
    def jvp(ctx: Any, *_: Tensor) -> Tensor:
        return torch.zeros_like(*ctx.saved_tensors)
