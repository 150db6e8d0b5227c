"""Before `auto` uses a cell's generated Triton kernels, it compares each with the loop's interpreter.

A cell may be any function, so random inputs can leave its domain, and rounding can flip a spike. Neither may
fail a sound kernel. So a result counts only where the interpreter's is finite, and it may be off by as much
as a slight change of the inputs moves it. A flip lands somewhere else with each draw of the inputs, while a
faulty kernel spoils the same rows or columns every time, or gives other bits when it is run again.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler.loops import NUMBERS, BoundLoop
from fusedrnn.compiler.schedule import Schedule
from fusedrnn.dispatch import gpu, self_check
from fusedrnn.dispatch.backend import launchers, requested
from fusedrnn.dispatch.self_check import Draw
from fusedrnn.loop_types import Load
from fusedrnn.ops.scan_buffers import GraphCall
from fusedrnn.reference import scan_loop as reference

MOST_OPERATIONS = 1200  # in one kernel. Triton takes about a minute to compile that many

_STEPS = 4  # so that each half of a carry, and each slot of an operand, is used twice
_FEWEST_ROWS, _MOST_ROWS = 33, 1025
_DRAWS = 4  # a row or a column must be spoiled in this many to show a fault
_SPOILED_SHARE = 0.2  # a row or a column is spoiled if more than this share of its elements is wrong

Dtypes = tuple[torch.dtype | None, ...]  # of each of a loop's tensors, or None for its scratch memory


class _Kernel(NamedTuple):
    """Together with a plan, this decides which binary a loop runs."""

    digest: str
    dtypes: Dtypes
    device: torch.device
    dtype: torch.dtype  # of the products' operands
    precision: str

    @property
    def given_dtypes(self) -> list[torch.dtype]:
        return [dtype for dtype in self.dtypes if dtype is not None]


_ready: set[tuple[Any, ...]] = set()
_faults: dict[tuple[Any, ...], str | None] = {}  # of each plan that has been tried
_checked: set[tuple[str, torch.device]] = set()  # the graphs whose kernels `auto` has compared
_obstacles: dict[tuple[str, torch.device], str] = {}  # for a graph, why `auto` has given up on its kernels


def obstacle(graph: str, device: torch.device) -> str | None:
    """Why `auto` no longer tries this cell's kernels, if an earlier call did not pass."""
    return _obstacles.get((graph, device)) if requested() == "auto" else None


def passes(call: GraphCall) -> bool:
    """Whether the kernels compile in good time and can be trusted. If so, the call now gets sound plans.

    A back end that was named is not checked, and nothing is tried during export or graph capture.
    """
    device = call.inputs[0].device
    if requested() != "auto" or torch.compiler.is_compiling() or gpu.capturing(device):
        return True
    schedule = call.schedule(keep=torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs))
    loops = [bound for bound in (schedule.forward, schedule.backward) if bound is not None]
    kernels = [(bound, _kernel(call, schedule, bound)) for bound in loops]
    schedule_of = launchers("triton", "scan.launch").schedule_of
    size = max(schedule_of(bound.loop, kernel.given_dtypes).operations for bound, kernel in kernels)
    if size > MOST_OPERATIONS:
        reason = f"its GPU kernel would have {size} operations, and the limit is {MOST_OPERATIONS}"
        _obstacles[call.graph, device] = reason
        message = f"fusedrnn is running this scan as a Python loop: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False

    _checked.add((call.graph, device))
    return _are_sound(call, kernels)


def backward_passes(call: GraphCall, schedule: Schedule) -> bool:
    """The same for a backward loop that leaves out the results with no gradient, unknown to forward."""
    device, bound = call.inputs[0].device, schedule.backward
    if bound is None or (call.graph, device) not in _checked or gpu.capturing(device):
        return True
    return _are_sound(call, [(bound, _kernel(call, schedule, bound))])


def _are_sound(call: GraphCall, kernels: Sequence[tuple[BoundLoop, _Kernel]]) -> bool:
    device, fatal = call.inputs[0].device, None
    faults: list[str] = []
    for bound, kernel in kernels:
        if (kernel, call.rows, _plan_choice().revision()) in _ready:
            continue
        # Finding the plans compiles a kernel, which can fail too.
        settle = functools.partial(_settle_plan, bound, kernel, call.rows, faults)
        if fatal := self_check.fault_of(settle, device):
            _obstacles[call.graph, device] = "our kernels failed their check on this card"
            break
        _ready.add((kernel, call.rows, _plan_choice().revision()))
    if fatal or faults:
        self_check.report("generated scan", device, fatal or faults[0])
    return not fatal


def _kernel(call: GraphCall, schedule: Schedule, bound: BoundLoop) -> _Kernel:
    dtypes = tuple(source and call.dtype_of(schedule, source) for source in bound.sources)
    return _Kernel(bound.loop.digest, dtypes, call.inputs[0].device, call.dtype, gpu.cudnn_precision())


def _settle_plan(bound: BoundLoop, kernel: _Kernel, rows: int, faults: list[str]) -> str | None:
    """Set plans aside until one is sound, and add new faults to `faults`. Returns a fault if none is."""
    problem = launchers("triton", "scan.launch").problem_of(
        bound.loop, kernel.given_dtypes, rows, kernel.dtype
    )
    for plan in _plan_choice().usable_plans(problem, kernel.device):
        if (kernel, plan) not in _faults:
            trial = functools.partial(_fault, bound, kernel, plan)
            _faults[kernel, plan] = self_check.fault_of(trial, kernel.device)
            faults.extend(filter(None, [_faults[kernel, plan]]))
        if _faults[kernel, plan] is None:
            return None
        _plan_choice().set_aside(problem, kernel.device, plan)
    return _faults[kernel, plan]


def _plan_choice() -> Any:
    return launchers("triton", "runtime.plan_choice")


def _fault(bound: BoundLoop, kernel: _Kernel, plan: Any) -> str | None:
    loop, dtype = bound.loop, kernel.dtype
    # These rows fill every group of programs, and give one group a second batch tile.
    rows = min(max(plan.groups * plan.tiles.BLOCK_B + 1, _FEWEST_ROWS), _MOST_ROWS)
    draw, tolerance, suspects = Draw(kernel.device, dtype, oracle=False), self_check.tolerance(dtype), None

    def results(backend: Any, tensors: Sequence[Tensor | None], matrices: Sequence[Tensor]) -> list[Tensor]:
        copies = [None if tensor is None else tensor.clone() for tensor in tensors]
        with _plan_choice().pinned([plan]):
            backend.run_loop(loop, copies, matrices, _STEPS, rows, False, dtype)
        return [copy.float() for copy in copies if copy is not None and copy.dim() > 1]

    def nudged(tensor: Tensor) -> Tensor:
        return tensor.float() * (1 + tolerance / 2 * (draw.uniform(*tensor.shape) - 0.5))

    for attempt in range(_DRAWS):
        tensors, matrices = _draw_tensors(bound, kernel.dtypes, rows, draw), _draw_matrices(bound, draw)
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


def _draw_tensors(bound: BoundLoop, dtypes: Dtypes, rows: int, draw: Draw) -> list[Tensor | None]:
    """Vectors and every other row are positive, which is inside the domain of most functions."""
    loop = bound.loop
    values = [value for stage in loop.stages for work in stage.passes for value in work.values]
    scalars = {value.buffer for value in values if isinstance(value, Load) and value.broadcast}
    leading = {"shared": (), "sequence": (rows,), "step": (_STEPS, rows), "carry": (2, rows)}
    tensors: list[Tensor | None] = []
    for index, (buffer, dtype) in enumerate(zip(loop.buffers, dtypes, strict=True)):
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
