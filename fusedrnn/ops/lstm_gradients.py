"""An LSTM layer's backward pass: the scan gives each row's gradients, and a rule sums them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.dispatch.backend import launchers
from fusedrnn.lstm_types import GradientRule, LayerCall, Rows, Saved, Weights
from fusedrnn.ops.plain_tensors import made_readable
from fusedrnn.scan import SKIP, Matmul

# The names of `LayerCall.differentiable()`.
DIFFERENTIABLE = ("sequence", "state", "cell", *Weights._fields)


def ordinary_gradients(rows: Rows, wanted: Collection[str], matmul: Matmul) -> dict[str, Any]:
    """The `GradientRule` that `NaturalGradient` replaces."""
    found = {"bias": rows.grad_bias, "peephole": rows.grad_peephole}
    grad_gates = rows.grad_gates.mT
    if "input" in wanted:
        found["input"] = matmul(grad_gates, rows.input, live_depth=rows.live)
    if "recurrent" in wanted:
        found["recurrent"] = matmul(grad_gates, rows.state, live_depth=rows.live)
    if rows.grad_projection is not None and rows.hidden is not None:
        if "projection" in wanted:
            found["projection"] = matmul(rows.grad_projection.mT, rows.hidden, live_depth=rows.live)
        if "projection_bias" in wanted:
            found["projection_bias"] = rows.grad_projection.sum(1, dtype=torch.float32)
    return found


def gradients(
    call: LayerCall,
    grads: list[Tensor],
    saved: Saved,
    wants: list[bool],
    backend: str,
    rule: GradientRule,
) -> list[Tensor]:
    """The clip counts, and then the gradient of each of `DIFFERENTIABLE` for which `wants` is true."""
    if rule is not ordinary_gradients:  # such a call has come round the dispatcher unchecked
        grads = [*map(made_readable, grads)]
        call = call._replace(weights=Weights(*map(made_readable, call.weights)))
        saved = Saved(made_readable(saved.gates), made_readable(saved.cell), made_readable(saved.state))
    run, weights, options = launchers(backend, "lstm"), call.weights, call.options
    wanted = [name for name, want in zip(DIFFERENTIABLE, wants, strict=True) if want]
    (T, B, inputs), (D, _, R), steps = call.input.shape, call.state.shape, options.stop - options.start
    grad_output, grad_state, grad_cell = grads
    live = call.live_rows()

    # The projection's last P rows do not recur, so their part of the gradient is taken outside the scan.
    grad_rest = grad_hidden = None
    if weights.projection is not None and weights.projection.shape[1] > R:
        grad_output, grad_rest = grad_output[..., :R], call.kept_rows(grad_output[..., R:], live)
        grad_hidden = run.matmul(grad_rest, weights.projection[:, R:], live)

    ends = _window_ends(call)
    if ends is not None:
        grad_state, grad_cell = (ends.into_last_window(grad) for grad in (grad_state, grad_cell))
    result = run.backward_scan(
        call.kept_steps(grad_output),
        grad_hidden,
        grad_state,
        grad_cell,
        saved,
        weights,
        call.flags,
        call.state_mask,
        options,
    )
    found: dict[str, Any] = {"state": result.grad_state, "cell": result.grad_cell}
    if ends is not None:
        found = {name: ends.from_first_window(grad) for name, grad in found.items() if name in wanted}

    grad_gates = result.grad_gates.flatten(1, 2)
    if "sequence" in wanted:
        by_direction = run.matmul(grad_gates, weights.input, live)
        grad_input = (by_direction if D == 1 else by_direction[0] + by_direction[1]).view(steps, B, inputs)
        if steps < T:
            grad_input = F.pad(grad_input, (0, 0, 0, 0, options.start, T - options.stop))
        found["sequence"] = grad_input

    hidden = grad_projection = None
    if weights.projection is not None:
        hidden, grad_projection = result.hidden.flatten(1, 2), result.grad_projection.flatten(1, 2)
        if grad_rest is not None:
            grad_projection = torch.cat([grad_projection, grad_rest], -1)

    def cells() -> tuple[Tensor, Tensor]:
        (i, f, g, _), read = saved.gates.flatten(1, 2).chunk(4, -1), saved.cell.flatten(1, 2)
        return read, f * read + i * g

    rows = Rows(
        input=call.kept_rows(call.input, live),
        state=saved.state.flatten(1, 2),
        grad_gates=grad_gates,
        hidden=hidden,
        grad_projection=grad_projection,
        grad_bias=result.grad_bias,
        grad_peephole=result.grad_peephole,
        cells=cells,
        live=live,
    )
    found |= rule(rows, wanted, run.matmul)
    if weights.peephole is not None and "peephole" in wanted:
        found["peephole"] = found["peephole"].to(weights.peephole.dtype)
    return [result.counts, *[found[name] for name in wanted]]


class _WindowEnds(NamedTuple):
    """Both are bool [D, windows, B, 1]. A row has no such window if `grad_window` leaves out that end."""

    writes_final_state: Tensor
    reads_initial_state: Tensor

    def into_last_window(self, grad: Tensor) -> Tensor:
        """From [D, B, width] to [D, windows * B, width]."""
        return torch.where(self.writes_final_state, grad.unsqueeze(1), 0).flatten(1, 2)

    def from_first_window(self, grad: Tensor) -> Tensor:
        by_window = grad.unflatten(1, self.reads_initial_state.shape[1:3])
        return torch.where(self.reads_initial_state, by_window, 0).sum(1)


def _window_ends(call: LayerCall) -> _WindowEnds | None:
    """None if one window spans all the steps."""
    options, windows = call.options, call.options.windows()
    T, (D, B, _), device = call.input.shape[0], call.state.shape, call.state.device
    if windows.number == 1 and windows.length == T:
        return None
    lengths = torch.full((B,), T, device=device) if call.flags is None else (call.flags[0] & SKIP == 0).sum(0)
    last_time, window = lengths - 1, torch.arange(windows.number, device=device).unsqueeze(1)
    empty = (lengths == 0) & (window == 0)  # such a row skips every step, so any window will do
    has_time_zero = empty | ((window == 0) & (options.start == 0) & (options.stop > 0))
    last_is_kept = (last_time >= options.start) & (last_time < options.stop)
    has_last_time = empty | (
        last_is_kept & (window == (last_time - windows.origin) // max(windows.length, 1))
    )
    reversed_directions = [options.reverse or d == 1 for d in range(D)]
    writes = torch.stack([has_time_zero if reverse else has_last_time for reverse in reversed_directions])
    reads = torch.stack([has_last_time if reverse else has_time_zero for reverse in reversed_directions])
    return _WindowEnds(writes.unsqueeze(-1), reads.unsqueeze(-1))
