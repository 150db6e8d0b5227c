"""The zeros that `hx=None` stands for, in the shapes that `cell(x, None)` returns."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedrnn import torch_compat
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.python_state import Snapshot
from fusedrnn.compiler.record import record
from fusedrnn.ops import onnx_export
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.scan_step import Form, flatten

_StateShapes = tuple[Form, list[tuple[tuple[int, ...], torch.dtype]]]  # without the batch axis

# For each cell, what `cell(x, None)` returned, and the description of the call for which it did.
_state_shapes: weakref.WeakKeyDictionary[nn.Module, tuple[Any, _StateShapes]] = weakref.WeakKeyDictionary()


def zero_state(cell: nn.Module, sequence: Tensor) -> Any:
    description = sequence.shape[2:], sequence.dtype, autocast_dtype(sequence.device), _sizes(cell)
    known = _state_shapes.get(cell)
    if known is None or known[0] != description:
        known = _state_shapes[cell] = description, _find_state_shapes(cell, sequence)
    form, shapes = known[1]
    return form.holding(
        [sequence.new_zeros(sequence.shape[1], *shape, dtype=dtype) for shape, dtype in shapes]
    )


def _sizes(module: nn.Module) -> list[Any]:
    """All that may decide the shape of a module's state: its integers, and the shapes of its tensors."""
    sizes: list[Any] = []
    tables, called = torch_compat.module_contents(module)
    for table in tables:
        sizes += [value for value in table.values() if type(value) is int]
        sizes += [value.shape for value in table.values() if type(value) in (Tensor, nn.Parameter)]
    return sizes + [_sizes(child) for child in called if isinstance(child, nn.Module)]


def _find_state_shapes(cell: nn.Module, sequence: Tensor) -> _StateShapes:
    """Call `cell(x, None)` and leave no trace: on placeholders or else on copies of its buffers."""
    forms = []

    def first_step(_: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        states, form = flatten("the state that the cell returns", cell(inputs[0], None))
        forms.append(form)
        return states

    if onnx_export.is_running():  # placeholders would fix the exported batch size
        onnx_export.refuse_torchscript("a cell's loop over time")
    else:
        with contextlib.suppress(Unsupported):
            traced, _ = record(first_step, (), (sequence,), autocast_dtype(sequence.device) is not None, cell)
            specs = (traced.specs[number] for number in traced.results)
            return forms[0], [(spec.shape[1:], spec.dtype) for spec in specs]

    snapshot, buffers = Snapshot(cell), {name: buffer.clone() for name, buffer in cell.named_buffers()}
    try:
        with torch.random.fork_rng([sequence.device] if sequence.is_cuda else []):
            state = torch.func.functional_call(cell, buffers, (sequence[0].clone(), None))
    except (TypeError, AttributeError) as error:
        raise TypeError(f"pass hx: {type(cell).__name__} cannot take None for its state ({error})") from error
    finally:
        snapshot.restore()
    states, form = flatten("the state that the cell returns", state)
    return form, [(tuple(each.shape[1:]), each.dtype) for each in states]
