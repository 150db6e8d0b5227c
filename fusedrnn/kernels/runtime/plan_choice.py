"""Which of its plans a scan runs on: the first that this card has neither refused nor got wrong."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from triton.runtime.errors import OutOfResources

from fusedrnn.kernels.runtime.device import current_card
from fusedrnn.kernels.runtime.tiling import Plan

Result = TypeVar("Result")


class _Pinned(threading.local):
    plan: Plan | None = None


_pinned = _Pinned()
_set_aside: set[tuple[torch.device, int, Plan]] = set()  # the int is the size of an element, in bytes
_fastest: dict[tuple[torch.device, Hashable], str] = {}  # for a class of problem, the name of a plan


def usable_plans(problem: Any, device: torch.device) -> list[Plan]:
    """The problem's plans, best first, without those set aside. The stepwise one always stays, and is last.

    `problem` has `item_bytes`, `shape_class()`, `plans(card, first)` and `rivals(card)`.
    """
    timed = _fastest and not torch.are_deterministic_algorithms_enabled()
    first = _fastest.get((device, problem.shape_class())) if timed else None
    *plans, stepwise = problem.plans(current_card(), first)
    return [*_not_set_aside(plans, problem, device), stepwise]


def rival_plans(problem: Any, device: torch.device) -> Sequence[Plan]:
    """The plans that are worth timing, with the model's choice first."""
    return _not_set_aside(problem.rivals(current_card()), problem, device)


def _not_set_aside(plans: Sequence[Plan], problem: Any, device: torch.device) -> Sequence[Plan]:
    return [x for x in plans if (device, problem.item_bytes, x) not in _set_aside] if _set_aside else plans


def prefer(problem: Any, device: torch.device, name: str) -> None:
    """From now on, put the plan of this name first for problems of this class."""
    _fastest[device, problem.shape_class()] = name


def set_aside(problem: Any, device: torch.device, plan: Plan) -> None:
    _set_aside.add((device, problem.item_bytes, plan))


def revision() -> int:
    """A number that changes whenever `usable_plans` may have a new answer."""
    return len(_set_aside) + len(_fastest)


@contextlib.contextmanager
def pinned(plan: Plan) -> Iterator[None]:
    """Give this thread's scans this plan, at any B."""
    _pinned.plan = plan
    try:
        yield
    finally:
        _pinned.plan = None


def on_best_plan(run: Callable[[Plan], Result], problem: Any, device: torch.device) -> Result:
    """`run(plan)`, or the next plan's if the card refuses the launch. Nothing has run after a refusal.

    A card refuses a cooperative launch when other processes hold some of its SMs. Triton reports that as
    it does any CUDA error, so a plan is blamed only if a later plan then runs.
    """
    if _pinned.plan is not None:
        return run(_pinned.plan)
    *plans, stepwise = usable_plans(problem, device)
    refusals = []
    for plan in plans:
        try:
            result = run(plan)
            break
        except torch.OutOfMemoryError:
            raise
        except (OutOfResources, RuntimeError) as error:
            refusals.append((plan, str(error)))
    else:
        result = run(stepwise)
    for plan, reason in refusals:
        set_aside(problem, device, plan)
        message = f"the card refused fusedrnn's {plan.tiles.MODE} kernel, so a slower one runs: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result
