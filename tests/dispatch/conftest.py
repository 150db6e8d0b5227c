from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

from fusedrnn.dispatch import autotune, gpu, plans, self_check, short_calls
from fusedrnn.kernels.lstm import launch
from fusedrnn.kernels.lstm import plan as planner
from fusedrnn.kernels.runtime import plan_choice
from fusedrnn.kernels.scan import problem
from fusedrnn.ops.scan import choice, loop_trials
from tests.lstm.plans import renamed

MODES = ("resident", "streaming", "stepwise")


@pytest.fixture
def new_process(monkeypatch):
    """A function that makes `auto` forget all but what it has stored on disk."""

    def forget():
        monkeypatch.setattr(self_check, "_verdicts", {})
        monkeypatch.setattr(short_calls, "_routes", {})
        monkeypatch.setattr(autotune, "_winners", {})
        monkeypatch.setattr(plans, "_faults", {})
        monkeypatch.setattr(plans, "_settled", {})
        monkeypatch.setattr(loop_trials, "_obstacles", {})
        monkeypatch.setattr(plan_choice, "_set_aside", set())
        monkeypatch.setattr(plan_choice, "_fastest", {})

    return forget


@pytest.fixture(autouse=True)
def _a_new_card(monkeypatch, tmp_path, new_process):
    """`auto` knows nothing yet. With no GPU it takes the CPU for one, and kernels are interpreted."""
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path))
    new_process()
    if not torch.cuda.is_available():
        monkeypatch.setattr(gpu, "DEVICE_TYPE", "cpu")
        # A GPU compiles a call of any length.
        monkeypatch.setattr(choice, "FEWEST_STEPS", dict.fromkeys(choice.FEWEST_STEPS, 0))
        yield
        return
    # A card would offer several plans, and timing them would add to the checks that the tests count.
    monkeypatch.setattr(problem, "_FEW", 1)
    offered = planner.plans
    monkeypatch.setattr(planner, "plans", lambda *args: (offered(*args)[0], offered(*args)[-1]))
    with torch.device("cuda"):
        yield


@pytest.fixture
def checks(monkeypatch):
    """A list that gains an item for each self-check."""
    found, difference = [], self_check.difference
    monkeypatch.setattr(self_check, "difference", lambda *args: found.append(args) or difference(*args))
    return found


@pytest.fixture
def card(monkeypatch):
    """Offers a plan in each launch mode, for a layer of one slice.

    `faults` spoils some, `ran` lists the launches, and `seconds` is what a timing of each mode gives.
    """
    card = mock.Mock(faults={}, ran=[], timed=[], seconds={"resident": 1.0, "streaming": 2.0})
    plans, launch_scan = planner.plans, launch.launch_scan

    def offered(problem, device_card, first=None):
        each = [renamed(plans(problem, device_card)[-1], mode) for mode in MODES]
        return sorted(each, key=lambda plan: plan.name != first)

    def faulty(kernel, plan, directions, steps, buffers, scalars):
        which = plan.tiles.MODE, "backward" if plan.tiles.BACKWARD else "forward"
        if card.faults.get(which) == "refused":
            raise OutOfResources(2, 1, "shared memory")
        card.ran.append(which)
        launch_scan(kernel, plan, directions, steps, buffers, scalars)
        if which in card.faults:
            (buffers.grad_gates_ptr if plan.tiles.BACKWARD else buffers.output_ptr).mul_(card.faults[which])

    def seconds(name, case, device):
        card.timed.append(name)
        return card.seconds[name.partition("-")[0]]

    monkeypatch.setattr(planner, "plans", offered)
    monkeypatch.setattr(launch, "launch_scan", faulty)
    monkeypatch.setattr(autotune, "_seconds", seconds)
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    return card
