"""Any step as ONNX's `Scan` node, which the exporter makes of PyTorch's scan operator."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedrnn import torch_compat
from fusedrnn.compiler.capture import tracing
from fusedrnn.compiler.capture.side_effects import Watch
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.ops.onnx.export import ExportError
from fusedrnn.records.scan import CLEAR, SKIP
from fusedrnn.reference.scan import FlatStep, where, without_padding

_FROM_DATA = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


def scan(
    step: FlatStep,
    states: Sequence[Tensor],
    inputs: Sequence[Tensor],
    flags: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """The results of `reference.scan.scan`, without gradients."""
    closed_over, constants = _other_tensors(step, states, inputs)
    masks = [] if flags is None else [flags & SKIP != 0, flags & CLEAR != 0]
    count, sequences = len(states), [*inputs, *masks]

    def body(*tensors: Tensor) -> list[Tensor]:
        old, (*now,) = tensors[:count], tensors[count : count + len(sequences)]
        others = iter(tensors[count + len(sequences) :])
        stand_ins = {id(x): next(others) for x in closed_over}
        read = old
        if masks:
            *now, skip, clear = now
            read = tuple(where(clear, torch.zeros_like(x), x) for x in old)
        with _Replacing(lambda x: stand_ins.get(id(x), x), constants=others):
            results = _copies(step(_copies(read), _copies(now)))
        if masks:
            new = [where(skip, x, result) for x, result in zip(old, results, strict=False)]
            results = [*new, *(without_padding(skip, y) for y in results[count:])]
        return results

    sequences = [x.flip(0) for x in sequences] if reverse else sequences
    results = torch_compat.scan_operator()(body, *map(_copies, (states, sequences, closed_over + constants)))
    return [*results[:count], *(x.flip(0) if reverse else x for x in results[count:])]


def run_once(
    step: FlatStep, states: Sequence[Tensor], inputs: Sequence[Tensor], read: Container[int] = ()
) -> Sequence[Tensor]:
    """Raises at a side effect in Python. `read` has the `id` of each tensor that the step has used so far."""
    try:
        return Watch(lambda new, old: id(old) not in read).run(step, states, inputs)
    except Unsupported as failure:
        raise ExportError(f"the step cannot be a Scan node, since {failure}") from None


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The operator refuses tensors that share memory or change their strides. ONNX drops the copies."""
    return [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]


class _Replacing(TorchFunctionMode):
    """Gives each PyTorch call `replace(tensor)` for every tensor, and keeps the tensors that calls return.

    The operator's body cannot make a tensor from Python's numbers. Such a call gets the next of `constants`.
    """

    def __init__(
        self, replace: Callable[[Tensor], Tensor], constants: Iterator[Tensor] | None = None
    ) -> None:
        self.replace, self.constants = replace, constants
        self.made_from_numbers: list[Tensor] = []
        self.made: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher = tracing.current()
        tracing.switch(None)  # the exporter's work is no side effect of the step's
        try:
            return self.call(func, args, kwargs or {})
        finally:
            tracing.switch(watcher)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = torch_compat.map_tensors(self.replace, (args, kwargs))
        from_numbers = func in _FROM_DATA and not (args and isinstance(args[-1], Tensor))
        if from_numbers and self.constants is not None:
            return next(self.constants).clone()
        result = func(*args, **kwargs)
        if from_numbers:
            self.made_from_numbers.append(result.clone())
        torch_compat.map_tensors(lambda x: self.made.setdefault(id(x), x), result)
        return result


def _other_tensors(
    step: FlatStep, states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that the step closes over, and its constants. The operator needs both as arguments.

    This runs one step, whose results are unused and so leave the graph. A side effect raises, because the
    node would not repeat it.
    """
    arguments = _copies(states), _copies([x[0] for x in inputs])
    given = {id(x) for tensors in arguments for x in tensors}
    found: dict[int, Tensor] = {}
    versions: dict[int, int] = {}

    def note(x: Tensor) -> Tensor:
        if id(x) not in given and id(x) not in mode.made and id(x) not in found:
            found[id(x)], versions[id(x)] = x, torch_compat.version_of(x)
        return x

    mode = _Replacing(note)
    with mode:
        # The step may return a tensor that it closes over, and not read it.
        _copies(run_once(step, *arguments, read=found))
    if any(torch_compat.version_of(x) != versions[key] for key, x in found.items()):
        raise ExportError("the step writes to a tensor from outside it, which is a side effect")
    if any(x.is_complex() for x in (*states, *inputs, *found.values(), *mode.made.values())):
        raise ExportError("the step has complex tensors, and ONNX has no complex arithmetic")
    return list(found.values()), mode.made_from_numbers
