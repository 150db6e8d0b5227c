"""Before `auto` uses a cell's generated Triton kernels, it compares each with the loop's interpreter.

A cell may be any function, so random inputs can leave its domain, and rounding can flip a spike. Neither may
fail a sound kernel. So a result counts only where the interpreter's is finite, and it may be off by as much
as a slight change of the inputs moves it. A flip lands somewhere else with each draw of the inputs, while a
faulty kernel spoils the same rows or columns every time, or gives other bits when it is run again.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler.schedule.backward import Backward
from fusedrnn.compiler.schedule.forward import Forward
from fusedrnn.compiler.schedule.loops import NUMBERS, BoundLoop
from fusedrnn.dispatch import gpu, plans, self_check
from fusedrnn.dispatch.backend import launchers, requested
from fusedrnn.dispatch.self_check import Draw
from fusedrnn.ops.scan import graphs
from fusedrnn.ops.scan.buffers import dtype_of
from fusedrnn.records.calls import ScanCall
from fusedrnn.records.loops import STRETCH, Load
from fusedrnn.reference import scan_loop as reference

MOST_OPERATIONS = 1200  # in one kernel. Triton takes about a minute to compile that many

_FEWEST_ROWS, _MOST_ROWS = 33, 1025
_STRIP_ROWS = 5  # a row of matrices is large, and has programs of its own
_DRAWS = 4  # a row or a column must be spoiled in this many to show a fault
_SPOILED_SHARE = 0.2  # a row or a column is spoiled if more than this share of its elements is wrong

Dtypes = tuple[torch.dtype | None, ...]  # of each of a loop's tensors, or None for its scratch memory

_under_auto: dict[Hashable, bool] = {}  # whether `auto` ran a step's last forward pass
_obstacles: dict[Hashable, str] = {}  # for a step, why `auto` has given up on its kernels


def obstacle(graph: str, device: torch.device) -> str | None:
    """Why `auto` no longer tries this cell's kernels, if an earlier call did not pass."""
    return _obstacles.get((graph, device)) if _obstacles and requested() == "auto" else None


def _key(call: ScanCall) -> Hashable:
    """The op asks for each direction of a layer by itself, so the directions are left out."""
    if call.layer is None:
        return call.step, call.inputs[0].device
    sizes = [x.shape for x in call.inputs[-len(call.layer.parameters) :]]
    return call.layer._replace(directions=1), call.inputs[0].device, *sizes


def passes(call: ScanCall, backward: bool) -> bool:
    """Whether a call's kernels pass, while the caller still has a faster path than the interpreter."""
    if requested() != "auto" or torch.compiler.is_compiling():
        return True
    forward = graphs.forward_schedule(call, keep=backward)
    return _pass(call, [forward, graphs.backward_schedule(call, forward, None)] if backward else [forward])


def trusted(call: ScanCall, schedule: Forward | Backward) -> Callable[..., None]:
    """Triton's `run_loop`, or the interpreter's if this loop's kernel does not pass.

    The op asks as it runs, so a compiled or exported graph is checked too. A back end that was named is not.
    """
    if call.inputs[0].device.type == gpu.DEVICE_TYPE:
        if isinstance(schedule, Forward):  # backward may run on another thread, or outside `use_backend`
            _under_auto[_key(call)] = requested() == "auto"
        if _under_auto.get(_key(call)) and not _pass(call, [schedule]):
            return reference.run_loop
    return functools.partial(launchers("triton", "scan").run_loop, like=call.tf32_like)


def _pass(call: ScanCall, schedules: Sequence[Forward | Backward]) -> bool:
    """Whether these loops' kernels compile in good time and are sound. If so, they now get the best plans."""
    key, device, kernels = _key(call), call.inputs[0].device, []
    if key in _obstacles:
        return False
    for schedule in schedules:
        dtypes = tuple(source and dtype_of(call, schedule, source) for source in schedule.loop.sources)
        bound = schedule.loop
        kernels.append(_Kernel(bound, bound.loop.digest, dtypes, call.tf32_like, device, call.dtype))
    if (size := max(kernel.operations for kernel in kernels)) > MOST_OPERATIONS:
        reason = f"its GPU kernel would have {size} operations, and the limit is {MOST_OPERATIONS}"
        _obstacles[key] = reason
        message = f"fusedrnn is running this scan as a Python loop: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    elif not all(plans.settle(kernel, int(call.rows)) for kernel in kernels):  # a trace makes it a tensor
        _obstacles[key] = "our kernels failed their check on this card"
    if key in _obstacles:
        plans.forget()  # a layer may have passed with other kernels, and now has only the interpreter
    return key not in _obstacles


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A `plans.Kernel`: one loop of a cell."""

    bound: BoundLoop = dataclasses.field(compare=False)
    digest: str
    dtypes: Dtypes
    tf32_like: str
    device: torch.device
    dtype: torch.dtype  # of the products' operands
    name = "generated scan"

    @property
    def operations(self) -> int:
        schedule_of = launchers("triton", "scan.launch").schedule_of
        return int(schedule_of(self.bound.loop, [*filter(None, self.dtypes)]).operations)

    def problem(self, rows: int) -> Any:
        dtypes = [*filter(None, self.dtypes)]
        problem_of = launchers("triton", "scan").problem_of
        return problem_of(self.bound.loop, dtypes, rows, self.dtype, self.tf32_like)

    def fault(self, plan: Any) -> str | None:
        return _fault(self, plan)

    def timed_work(self, rows: int) -> Callable[[Any], None]:
        loop, draw = self.bound.loop, Draw(self.device, self.dtype, oracle=False)
        steps = plans.timed_steps(rows * sum(each.width for each in loop.buffers if each.kind == "step"))
        tensors, matrices = _draw_tensors(self, steps, rows, draw), _draw_matrices(self.bound, draw)

        def run(plan: Any) -> None:
            with plans.pinned(plan):
                launchers("triton", "scan").run_loop(loop, tensors, matrices, steps, rows, False, self.dtype)

        return run


def _fault(kernel: _Kernel, plan: Any) -> str | None:
    bound, dtype = kernel.bound, kernel.dtype
    steps = max(plans.CHECKED_STEPS, plan.tiles.STEPS_AHEAD + 1)  # later inputs are loaded by other code
    # These rows fill every group of programs, and give one group a second batch tile.
    rows = min(max(plan.groups * plan.tiles.BLOCK_B + 1, _FEWEST_ROWS), _MOST_ROWS)
    if bound.loop.strips is not None:
        rows, steps = _STRIP_ROWS, steps + STRETCH  # replay begins a second stretch
    draw, tolerance, suspects = Draw(kernel.device, dtype, oracle=False), self_check.tolerance(dtype), None

    def results(backend: Any, tensors: Sequence[Tensor | None], matrices: Sequence[Tensor]) -> list[Tensor]:
        copies = [None if tensor is None else tensor.clone() for tensor in tensors]
        with plans.pinned(plan):  # the plan also says whether to use TF32
            backend.run_loop(bound.loop, copies, matrices, steps, rows, False, dtype)
        return [  # a carry that stays in registers is stored only once
            (copy[steps % 2] if buffer.kind == "carry" else copy).float()
            for copy, buffer in zip(copies, bound.loop.buffers, strict=True)
            if copy is not None and buffer.kind != "shared"
        ]

    def nudged(tensor: Tensor) -> Tensor:
        return tensor.float() * (1 + tolerance / 2 * (draw.uniform(*tensor.shape) - 0.5))

    for attempt in range(_DRAWS):
        tensors, matrices = _draw_tensors(kernel, steps, rows, draw), _draw_matrices(bound, draw)
        got = results(launchers("triton", "scan"), tensors, matrices)
        if attempt == 0:
            again = results(launchers("triton", "scan"), tensors, matrices)
            if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(got, again, strict=True)):
                return "two runs on the same inputs differ"
        expected = results(reference, tensors, matrices)
        moved = results(reference, [x if x is None else nudged(x) for x in tensors], [*map(nudged, matrices)])
        spoiled = torch.cat([_spoiled(*each, tolerance) for each in zip(got, expected, moved, strict=True)])
        suspects = spoiled if suspects is None else suspects & spoiled
        if not suspects.any():
            return None
    return "it differs from the reference"


def _spoiled(got: Tensor, expected: Tensor, moved: Tensor, tolerance: float) -> Tensor:
    """For each row of a tensor [..., rows, columns], and then for each column, whether it is spoiled."""
    allowed = tolerance * (expected.abs() + 0.1) + 4 * (moved - expected).abs()
    counted = allowed.isfinite().reshape(-1, *got.shape[-2:])
    wrong = counted & ~((got - expected).abs() <= allowed)
    return torch.cat([wrong.sum(axes) > _SPOILED_SHARE * counted.sum(axes) for axes in ((0, 2), (0, 1))])


def _draw_tensors(kernel: _Kernel, steps: int, rows: int, draw: Draw) -> list[Tensor | None]:
    """Vectors and every other row are positive, which is inside the domain of most functions."""
    bound, loop = kernel.bound, kernel.bound.loop
    values = [value for work in loop.passes for value in work.values]
    scalars = {value.buffer for value in values if isinstance(value, Load) and value.broadcast}
    leading = {"shared": (), "sequence": (rows,), "step": (steps, rows), "carry": (2, rows)}
    leading["kept"] = -(-steps // STRETCH), rows
    tensors: list[Tensor | None] = []
    for index, (buffer, dtype) in enumerate(zip(loop.buffers, kernel.dtypes, strict=True)):
        if dtype is None:
            tensors.append(None)
            continue
        if bound.sources[index] == NUMBERS:  # a random threshold could cut off all that is to be checked
            tensors.append(torch.tensor(bound.numbers, dtype=torch.float64, device=draw.device).float())
            continue
        tensor = 0.25 + 0.75 * draw.uniform(*leading[buffer.kind], buffer.width)
        if buffer.kind != "shared":
            tensor[..., 1::2, :] = 2 * draw.uniform(*tensor[..., 1::2, :].shape) - 1
        if buffer.kind == "step" and index in scalars:  # it may be a mask
            tensor *= draw.uniform(*tensor.shape) < 0.9
        tensors.append(tensor.to(dtype))
    return tensors


def _draw_matrices(bound: BoundLoop, draw: Draw) -> list[Tensor]:
    """Each has just enough entries to use every row and column, so that a flipped spike does not spread."""
    loop = bound.loop
    products = {product.matrix: product for stage in loop.stages for product in stage.products}
    matrices = [torch.empty(0)] * (1 + max(products, default=-1))
    for index, product in products.items():
        depth, width = loop.buffers[product.operand].width, loop.buffers[product.result].width
        count = max(depth, width)
        rows, columns = (draw.uniform(count).argsort() % size for size in (depth, width))
        matrix = torch.zeros(depth, width, dtype=torch.float32, device=draw.device)
        signs = torch.where(draw.uniform(count) < 0.5, -1.0, 1.0)
        matrix[rows, columns] = signs * (0.5 + 0.5 * draw.uniform(count)) * (width / count) ** 0.5
        if bound.matrices[index].depth_stride == 1:  # this layout is packed by another kernel
            matrix = matrix.T.contiguous().T
        matrices[index] = matrix.to(draw.dtype)
    return matrices
