"""A cell of each kind in each launch mode, with its programs interleaved at random; or on the card."""

import functools
from unittest import mock

import pytest
import torch

from fusedrnn.kernels.runtime import plan_choice
from fusedrnn.kernels.runtime.device import Card
from fusedrnn.kernels.scan import launch
from fusedrnn.kernels.scan import plan as planner
from fusedrnn.kernels.scan.source import KernelPrinter
from fusedrnn.kernels.scan.source_files import kernel_from
from tests.helpers.dry_gpu import CARDS
from tests.scan import cells
from tests.scan.checks import assert_compiles_and_matches
from tests.scan.triton_loops import (
    KINDS,
    assert_like_interpreter,
    divided_as,
    forced_local,
    gated,
    interleaved,
    schedule_in_float32,
)

# The programs' own threads meet 0 / 0 in a tile's padding.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def check(name, H=20, **options):
    make = functools.partial(cells.build, name, T=3, B=2, H=H)
    assert_compiles_and_matches("triton", make, lengths=[3, 2], **options)


@pytest.mark.parametrize("kind", KINDS)
def test_triton_cell_is_resident(kind):
    with interleaved("resident"), divided_as(kind):
        check(KINDS[kind], H=34 if kind == "heads" else 20)  # that is two heads of two slices


@pytest.mark.parametrize("kind", KINDS)
def test_triton_cell_streams(kind):
    with interleaved("streaming", sm_count=3 if kind == "heads" else 2, seed=1), divided_as(kind):
        check(KINDS[kind], H=34 if kind == "independent columns" else 18, reverse=True)


@pytest.mark.parametrize("kind", KINDS)
def test_triton_cell_runs_stepwise(kind):
    with interleaved("stepwise"), divided_as(kind):
        check(KINDS[kind], H=10)


@pytest.mark.parametrize("one_row", [True, False])
@pytest.mark.parametrize("name", [*KINDS.values(), "projected_rms_lstm", "mogrifier", cells.RungeKutta])
def test_triton_cell_fits_one_program(name, one_row):
    with forced_local(one_row):
        check(name, H=6, clip_threshold=1.0, reverse=one_row)


def test_triton_clip_takes_whole_rows():
    with interleaved("resident", seed=2):
        check("gru", clip_threshold=1.0)


@pytest.mark.parametrize(
    ("mode", "repeats"), [("resident", True), ("streaming", True), ("resident", False), ("stepwise", False)]
)
def test_triton_projected_cell_with_a_clip(mode, repeats):
    with (
        interleaved(mode, sm_count=2 if mode == "streaming" else 8, repeats=repeats),
        mock.patch.object(launch, "kernel_of", wraps=launch.kernel_of) as kernel_of,
    ):
        check(cells.ProjectedLSTM, H=36, clip_threshold=1.0)
    schedule, tiles = kernel_of.call_args.args
    assert schedule.rows_first and tiles.REPEATS == repeats


@pytest.mark.parametrize("mode", ["resident", "streaming"])
def test_triton_cell_takes_three_products_for_full_float32(mode):
    with (
        interleaved(mode, any_dtype=False),
        mock.patch.object(launch, "kernel_of", wraps=launch.kernel_of) as kernel_of,
    ):
        check("gru")
    assert {call.args[1].PRODUCTS[0].PARTS for call in kernel_of.call_args_list} == {2}


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card need not show a race")
@pytest.mark.parametrize(
    ("norm", "sound", "broken"),
    [
        (False, "passed = wait(counters_ptr, passed, TILES)", "pass"),
        (False, "* 2 + step % 2", "* 2"),  # an operand with a single slot
        (True, "passed = wait(counters_ptr, passed, TILES)", "pass"),
    ],
)
def test_triton_proof_fails_on_a_broken_kernel(norm, sound, broken, monkeypatch, tmp_path):
    def kernel_of(schedule, tiles):
        return kernel_from(
            broken.join(KernelPrinter(schedule, tiles).source().rsplit(sound, 1 if norm else -1))
        )

    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path))
    monkeypatch.setattr(launch, "kernel_of", kernel_of)
    with pytest.raises(AssertionError, match="relative error"):
        for seed in range(20):
            with interleaved("resident", seed=seed):
                assert_like_interpreter(gated(40, gates=1, norm=norm))


def test_triton_takes_the_next_plan_if_the_card_refuses_one(monkeypatch):
    launch_scan = launch.launch_scan

    def refuse(kernel, plan, *args):
        if plan.tiles.COOPERATIVE:
            raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")
        launch_scan(kernel, plan, *args)

    monkeypatch.setattr(plan_choice, "_set_aside", set())
    with mock.patch.object(launch, "launch_scan", refuse), pytest.warns(RuntimeWarning, match="refused"):
        assert_like_interpreter(gated(5))


@pytest.mark.parametrize("card", CARDS)
def test_triton_has_a_plan_that_the_card_can_hold_for_every_shape(card):
    card = Card(*vars(CARDS[card]).values())
    for loop in (gated(1), gated(250), gated(20000, 4), gated(1150, 4, norm=True), gated(64, 4, heads=12)):
        schedule = schedule_in_float32(loop)
        for rows, (size, tf32) in zip((1, 100, 10**7), ((2, False), (4, True), (4, False)), strict=True):
            shape, heads = planner.Shape(schedule, rows, size, tf32), 1 + len(schedule.heads.others)
            plans = planner.ranked(shape, card)
            assert any(plan.tiles.MODE == "streaming" for plan in plans)
            waiting = [plan for plan in plans if plan.tiles.has_barriers]
            assert all(heads * plan.group_size * plan.groups <= card.sm_count for plan in waiting)
            assert all(plan.groups <= 65535 for plan in plans)
            assert planner.stepwise(shape, card).groups <= 65535
