"""The reference, with its parameter gradients summed from `Rows`, so that a `GradientRule` applies to it too.

The reference adds zero offsets to its gates and its projection. Their gradients are those of each row.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fusedrnn.lstm_types import GradientRule, LayerCall, Rows, Weights
from fusedrnn.reference import lstm as reference


class _Offsets(torch.autograd.Function):
    """Makes the offsets, and has `finish` turn their gradients into those of the weights."""

    @staticmethod
    def forward(ctx: Any, finish: Any, shapes: Any, *weights: Any) -> tuple[Tensor, ...]:
        ctx.finish = finish
        return tuple(weights[0].new_zeros(shape) for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _finish, _shapes, *wants = ctx.needs_input_grad
        wanted = [name for name, want in zip(Weights._fields, wants, strict=True) if want]
        found = ctx.finish(*grads, wanted)
        return None, None, *(found[name] if name in wanted else None for name in Weights._fields)


def lstm(call: LayerCall, rule: GradientRule) -> tuple[Tensor, Tensor, Tensor]:
    (T, B, _), D, H, weights = call.input.shape, len(call.state), call.cell.shape[-1], call.weights
    projected = weights.projection is not None
    width = H if weights.projection is None else weights.projection.shape[1]
    seen: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    def finish(grad_gates: Tensor, grad_projection: Tensor, wanted: Collection[str]) -> dict[str, Any]:
        by_kind = zip(*(seen[d, t] for d in range(D) for t in range(T)), strict=True)
        tensors = [grad_gates, grad_projection, *(torch.stack(xs).unflatten(0, (D, T)) for xs in by_kind)]
        grad_gates, grad_projection, states, read, written, hidden = (
            x[:, call.options.start : call.options.stop].flatten(1, 2) for x in tensors
        )
        grad_peephole, live = None, call.live_rows()
        if weights.peephole is not None:
            i, f, _, o = grad_gates.chunk(4, -1)
            grad_peephole = torch.stack([i * read, f * read, o * written], 1).sum(2)
        rows = Rows(
            input=call.kept_rows(call.input.detach(), live),
            state=states,
            grad_gates=grad_gates,
            hidden=hidden if projected else None,
            grad_projection=grad_projection if projected else None,
            grad_bias=grad_gates.sum(1),
            grad_peephole=grad_peephole,
            cells=lambda: (read, written),
            live=live,
        )
        return rule(rows, wanted, lambda left, right, live_rows=None, live_depth=None: torch.bmm(left, right))

    gate_offsets, projection_offsets = _Offsets.apply(finish, [(D, T, B, 4 * H), (D, T, B, width)], *weights)
    constants: list[Any] = [None if weight is None else weight.detach() for weight in weights]
    probe = reference.Probe(gate_offsets, projection_offsets, seen)
    return reference.lstm(call._replace(weights=Weights(*constants)), probe)
