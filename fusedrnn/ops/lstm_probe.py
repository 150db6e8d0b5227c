"""The reference with its parameter gradients made from rows, so that a `Rule` applies to it too."""

from typing import Any

import torch
from torch import Tensor

from fusedrnn.ops.lstm_gradients import Rows, Rule, input_rows, live_rows
from fusedrnn.reference import lstm as reference
from fusedrnn.scan import Options, Weights


class _Offsets(torch.autograd.Function):
    """Gives the offsets of a `Probe`, and hands their gradients to `finish` for the weights' own."""

    @staticmethod
    def forward(ctx: Any, finish: Any, shapes: Any, *weights: Any) -> tuple[Tensor, ...]:
        ctx.finish = finish
        return tuple(weights[0].new_zeros(shape) for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted = list(ctx.needs_input_grad[2:])
        found = ctx.finish(*grads, wanted)
        return None, None, *(grad if want else None for grad, want in zip(found, wanted, strict=True))


def run(
    rule: Rule,
    input: Tensor,
    state: Tensor,
    cell: Tensor,
    weights: Weights,
    flags: Tensor | None,
    state_mask: Tensor | None,
    counts: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    (T, B, _), D, H = input.shape, len(state), cell.shape[-1]
    projected = weights.projection is not None
    width = H if weights.projection is None else weights.projection.shape[1]
    seen: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    def finish(grad_gates: Tensor, grad_projection: Tensor, wanted: list[bool]) -> list[Tensor | None]:
        by_step = zip(*(seen[d, t] for d in range(D) for t in range(T)), strict=True)
        tensors = [grad_gates, grad_projection, *(torch.stack(xs).unflatten(0, (D, T)) for xs in by_step)]
        grad_gates, grad_projection, states, read, written, hidden = (
            x[:, options.start : options.stop].flatten(1, 2) for x in tensors
        )
        i, f, _, o = grad_gates.chunk(4, -1)
        live = live_rows(flags, options)
        rows = Rows(
            input=input_rows(input.detach(), live, options).expand(D, -1, -1),
            state=states,
            grad_gates=grad_gates,
            hidden=hidden if projected else None,
            grad_projection=grad_projection if projected else None,
            grad_bias=grad_gates.sum(1),
            grad_peephole=None
            if weights.peephole is None
            else torch.stack([i * read, f * read, o * written], 1).sum(2),
            cells=lambda: (read, written),
            live=live,
        )
        return rule(rows, wanted, _matmul)

    gate_offsets, projection_offsets = _Offsets.apply(finish, [(D, T, B, 4 * H), (D, T, B, width)], *weights)
    constants: list[Any] = [None if weight is None else weight.detach() for weight in weights]
    probe = reference.Probe(gate_offsets, projection_offsets, seen)
    return reference.lstm(input, state, cell, Weights(*constants), flags, state_mask, counts, options, probe)


def _matmul(left: Tensor, right: Tensor, rows: Tensor | None = None, terms: Tensor | None = None) -> Tensor:
    return torch.bmm(left, right)
