"""Before `auto` uses a scan's Triton kernel, it checks the few best launch plans on the card, and times them.

The LSTM's kernels and the generated ones both come here.
"""

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, Protocol

import torch

from fusedrnn.dispatch import autotune, gpu, self_check
from fusedrnn.dispatch.backend import launchers

CHECKED_STEPS = 4  # so that each of the two slots through which a state passes is used twice
_MOST_REMEMBERED = 4096
_TIMED_STEPS = 64
_TIMED_ELEMENTS = 2**26  # a timing takes fewer steps if its tensors would have more elements than this


class Kernel(Hashable, Protocol):
    """All that decides, together with a plan, which binary a scan runs. Equal kernels share verdicts."""

    @property
    def device(self) -> torch.device: ...

    @property
    def name(self) -> str:
        """What a warning calls it."""

    def problem(self, rows: int) -> Any:
        """A call of this many rows, as `kernels.runtime.plan_choice` takes it."""

    def fault(self, plan: Any) -> str | None:
        """How the plan's results differ from the reference's, if they do. The verdict holds for any B."""

    def timed_work(self, rows: int) -> Callable[[Any], object]:
        """A function that runs the scan on a given plan."""


_faults: dict[tuple[Kernel, Any], str | None] = {}  # of each plan that has been tried
_settled: dict[Hashable, Any] = {}


def remembered(key: Hashable, device: torch.device, check: Callable[[], Any]) -> Any:
    """`check()`, which runs again only if other plans may now be chosen. A capturing device tries none."""
    key = key, gpu.precisions(), torch.are_deterministic_algorithms_enabled(), _plan_choice().revision()
    try:
        return _settled[key]  # in one step, since another thread may `forget` at any moment
    except KeyError:
        pass
    result = check()
    if len(_settled) >= _MOST_REMEMBERED:
        forget()
    return result if gpu.capturing(device) else _settled.setdefault(key, result)


def forget() -> None:
    """Have every remembered check run again. No plan is tried or timed a second time."""
    _settled.clear()


def settle(kernel: Kernel, rows: int) -> Any:
    """The fastest sound plan, which calls of this size get from now on, or None if every plan is faulty."""

    def find() -> Any:
        new_faults: list[tuple[str, str]] = []
        try:
            with gpu.current(kernel.device):
                plan = _fastest_sound_plan(kernel, rows, new_faults)
        except Exception as error:  # finding a generated kernel's plans compiles it, which can raise anything
            plan = None
            new_faults.append((kernel.name, f"{type(error).__name__}: {error}"))
        for name, fault in new_faults[:1]:
            self_check.report(name, kernel.device, fault)
        return plan

    return remembered((kernel, rows), kernel.device, find)


def _fastest_sound_plan(kernel: Kernel, rows: int, new_faults: list[tuple[str, str]]) -> Any:
    device, problem, plan_choice = kernel.device, kernel.problem(rows), _plan_choice()

    def is_sound(plan: Any) -> bool:
        if (kernel, plan) not in _faults and not gpu.capturing(device):
            _faults[kernel, plan] = self_check.fault_of(functools.partial(kernel.fault, plan), device)
            if fault := _faults[kernel, plan]:
                new_faults.append((f"{plan.tiles.MODE} {kernel.name}", fault))
        if _faults.get((kernel, plan)):
            plan_choice.set_aside(problem, device, plan)
            return False
        return True

    def cases() -> autotune.Cases:
        rivals = plan_choice.rival_plans(problem, device)
        if len(rivals) < 2:
            return {}
        sound, run = list(filter(is_sound, rivals)), kernel.timed_work(rows)
        return {plan.name: functools.partial(run, plan) for plan in sound}

    if fastest := autotune.winner(device, ("plan", *problem.shape_class()), cases):
        plan_choice.prefer(problem, device, fastest)
    return next(filter(is_sound, plan_choice.usable_plans(problem, device)), None)


def timed_steps(elements_per_step: int) -> int:
    return max(CHECKED_STEPS, min(_TIMED_STEPS, _TIMED_ELEMENTS // max(1, elements_per_step)))


def pinned(plan: Any) -> Any:
    """A context in which this thread's scans get this plan."""
    return _plan_choice().pinned(plan)


def _plan_choice() -> ModuleType:
    return launchers("triton", "runtime.plan_choice")
