"""Picks the plans that a call may run on.

A user's cell may need any number of registers. So this compiles the plan that should be fastest, looks at
the result, and takes smaller tiles if it spills.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from fusedrnn.kernels.runtime.device import INTERPRETED, Card
from fusedrnn.kernels.runtime.launch import spilled_bytes
from fusedrnn.kernels.runtime.tiling import STREAMING, Plan, power_of_two
from fusedrnn.kernels.scan import plan as planner
from fusedrnn.kernels.scan.axes_source import AxesPrinter
from fusedrnn.kernels.scan.local_source import LocalPrinter
from fusedrnn.kernels.scan.schedule import Schedule
from fusedrnn.kernels.scan.source import KernelPrinter
from fusedrnn.kernels.scan.source_files import kernel_from
from fusedrnn.kernels.scan.strip_source import StripPrinter
from fusedrnn.kernels.scan.tiles import LOCAL, STRIPS, Tiles
from fusedrnn.records.loops import Apply

_FEW = 3  # the plans that are timed
_MOST_ATTEMPTS = 4  # each takes a few seconds
_SINE_BYTES = 32  # the local memory that CUDA's sine and cosine keep for huge arguments, which is no spill


class Problem(NamedTuple):
    """A call, as `runtime.plan_choice` takes it."""

    shape: planner.Shape
    dtypes: tuple[torch.dtype, ...]  # of the kernel's buffers

    @property
    def item_bytes(self) -> int:
        return self.shape.item_bytes

    def shape_class(self) -> tuple[Any, ...]:
        """Problems whose rows round up to the same power of two are timed as one."""
        schedule, rows, *precision = self.shape
        return schedule.digest, power_of_two(rows), *precision

    def plans(self, card: Card | None, first: str | None = None) -> tuple[Plan, ...]:
        return plans(self, card, first)

    def rivals(self, card: Card | None) -> list[Plan]:
        """The model's choice, and the next best that fit the card. The clock says what their spills cost."""
        chosen = plans(self, card)[0]
        others = [plan for plan in planner.ranked(self.shape, card) if plan.name != chosen.name][: _FEW - 1]
        return [chosen, *(x for x in others if INTERPRETED or math.isfinite(_spills_of(self, x, card)))]


@functools.lru_cache(maxsize=4096)
def plans(problem: Problem, card: Card | None, first: str | None = None) -> tuple[Plan, ...]:
    """The best plan and, in case the card refuses it, a small streaming one and a stepwise one.

    The best is the one that `first` names, and otherwise the model's choice.
    """
    ranked = planner.ranked(problem.shape, card)
    chosen = [plan for plan in ranked if plan.name == first]
    chosen = chosen or (ranked[:1] if INTERPRETED else _least_spilling(problem, ranked, card))
    if streaming := [plan for plan in ranked if plan.tiles.MODE == STREAMING]:
        chosen.append(min(streaming, key=planner.pressure))
    return *dict.fromkeys(chosen), planner.stepwise(problem.shape, card)


@functools.cache
def kernel_of(schedule: Schedule, tiles: Tiles) -> Any:
    usual = KernelPrinter if schedule.loop.plain else AxesPrinter
    printer = {LOCAL: LocalPrinter, STRIPS: StripPrinter}.get(tiles.MODE, usual)
    return kernel_from(printer(schedule, tiles).source())


def _least_spilling(problem: Problem, ranked: list[Plan], card: Card | None) -> list[Plan]:
    """The fastest plan that spills nothing, or else the one that spills least. Empty if none fits."""
    spills = {}
    for plan in (plan for plan in ranked if plan.tiles.MODE == LOCAL):
        if not _spills_of(problem, plan, card):
            return [plan]
    ranked = [plan for plan in ranked if plan.tiles.MODE != LOCAL]
    for attempt in range(_MOST_ATTEMPTS):
        if not ranked:
            break
        plan = ranked[0]
        spills[plan] = _spills_of(problem, plan, card)
        if not spills[plan]:
            break
        # Nothing says which tile is to blame, so shrink the slices and the tiles of whole rows in turn.
        ranked = [other for other in ranked if _needs_less(other, plan)]
        held = planner.pressure(plan)[attempt % 2]
        ranked = [other for other in ranked if planner.pressure(other)[attempt % 2] < held] or ranked
    fitting = [plan for plan, size in spills.items() if math.isfinite(size)]
    return sorted(fitting, key=spills.__getitem__)[:1]


def _needs_less(plan: Plan, than: Plan) -> bool:
    """Whether a thread holds less in one way, and no more in any."""
    ours, theirs = ((x.tiles.RESIDENT, *planner.pressure(x)) for x in (plan, than))
    return ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def _spills_of(problem: Problem, plan: Plan, card: Card | None) -> float:
    return _spills(problem.shape.schedule, problem.dtypes, plan.tiles, plan.warps, plan.stages, card)


@functools.cache
def _spills(
    schedule: Schedule,
    dtypes: tuple[torch.dtype, ...],
    tiles: Tiles,
    warps: int,
    stages: int,
    card: Card | None,
) -> float:
    """In bytes. The card is an argument only so that each has its own answer."""
    kernel = kernel_of(schedule, tiles)
    try:
        local_bytes = spilled_bytes(kernel, dtypes, (0,) * 6, tiles, warps, stages, tiles.has_barriers)
    except OutOfResources:
        return math.inf
    ops = {x.op for work in schedule.loop.passes for x in work.values if isinstance(x, Apply)}
    return max(0, local_bytes - _SINE_BYTES) if ops & {"sin", "cos"} else local_bytes
