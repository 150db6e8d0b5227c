"""An LSTM layer's forward pass: the product of the input for many steps at once, and then the scan."""

import torch
from torch import Tensor

from fusedrnn.cpu.runtime.memory import on_huge_pages
from fusedrnn.dispatch.backend import launchers
from fusedrnn.lstm_types import LayerCall
from fusedrnn.ops.flags import active_rows
from fusedrnn.ops.pieces import piece_steps
from fusedrnn.scan import SKIP


def run_forward(call: LayerCall, backend: str, keep: bool) -> tuple[Tensor, ...]:
    """The output, the last state and cell, and the tensors of `Saved`, which are empty unless `keep`."""
    (T, B, _), (D, gates, _), weights = call.input.shape, call.weights.recurrent.shape, call.weights
    if not keep:
        size = weights.input.numel() + weights.recurrent.numel()
        if (steps := piece_steps(call.input.device, T, D * B * gates, size)) < T:
            return _in_pieces(call, backend, steps)
    return _whole(call, backend, keep)


def _in_pieces(call: LayerCall, backend: str, steps: int) -> tuple[Tensor, ...]:
    """Two directions still run together, each on the next piece from its own end."""
    (T, B, _), (D, _, R), projection = call.input.shape, call.state.shape, call.weights.projection
    width = R if projection is None else projection.shape[1]
    output = on_huge_pages(call.input.new_empty(T, B, D * width))
    state, cell = call.state, call.cell
    for start in range(0, T, steps):
        stop = min(start + steps, T)
        onward, backward = slice(start, stop), slice(T - stop, T - start)
        times = [backward if call.options.reverse else onward, backward][:D]
        input = call.input[times[0]] if D == 1 else torch.stack([call.input[each] for each in times])
        flags = None
        if call.flags is not None:
            flags = torch.stack([call.flags[d, each] for d, each in enumerate(times)])
        piece = call._replace(input=input, state=state, cell=cell, flags=flags)
        result, state, cell, *saved = _whole(piece, backend, keep=False)
        for d, each in enumerate(times):
            columns = slice(d * width, (d + 1) * width)
            output[each, :, columns] = result[:, :, columns]
    return output, state, cell, *saved


def _whole(call: LayerCall, backend: str, keep: bool) -> tuple[Tensor, ...]:
    """Within a piece of inference, each direction may have its own input, as [D, T, B, I]."""
    run = launchers(backend, "lstm")
    (T, B, inputs), (D, _, R), weights = call.input.shape[-3:], call.state.shape, call.weights

    shared = call.input.dim() == 3
    filled = active_rows(call.flags, SKIP) if call.flags is not None and shared else None
    rows = call.input.reshape(1 if shared else D, T * B, inputs).expand(D, -1, -1)
    gates = run.matmul(rows, weights.input.mT, filled).view(D, T, B, weights.input.shape[1])
    options = call.options if keep else call.options.within(0)
    result = run.forward_scan(gates, call.state, call.cell, weights, call.flags, call.state_mask, options)

    output = result.output
    if result.hidden is not None:  # the projection's last P rows do not recur, so they run outside the scan
        assert weights.projection is not None and D == 1
        rest = run.matmul(result.hidden.flatten(1, 2), weights.projection[:, R:].mT, filled)[0]
        if weights.projection_bias is not None:
            rest += weights.projection_bias[0, R:]
        if filled is not None:
            rest.masked_fill_(~filled.unsqueeze(1), 0)
        output = torch.cat([output, rest.unflatten(0, (T, B))], -1)
    return output, result.state, result.cell, result.saved.gates, result.saved.cell, result.saved.state
