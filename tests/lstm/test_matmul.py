"""The matrix products outside the time loop."""

import itertools

import pytest
import torch

from fusedrnn.cpu.runtime import matmul as cpu
from fusedrnn.cpu.runtime.matmul import matmul, multiply_into
from fusedrnn.kernels.runtime.matmul import own_matmul
from fusedrnn.kernels.runtime.workspace import Packing, Workspace
from tests.helpers.backends import device_of, poisoned_memory
from tests.helpers.compare import assert_matches


def operands(M, K, N):
    """Each side plain and transposed."""
    sides = torch.randn(M, K), torch.randn(K, N)
    return itertools.product(*((x, x.T.contiguous().T) for x in sides))


def batches(M, K, N, device):
    """Each side plain, transposed, and shared by the two directions."""
    sides = torch.randn(2, M, K, device=device), torch.randn(2, K, N, device=device)
    return itertools.product(*((x, x.mT.contiguous().mT, x[:1].expand(2, -1, -1)) for x in sides))


# Sizes of one, ragged edges, few rows and many, and more than one block of each axis.
SHAPES = [
    (1, 1, 1),
    (9, 1, 1),
    (1, 40, 70),
    (7, 1, 17),
    (103, 300, 1),
    (205, 1100, 41),
    (13, 870, 600),
    (21, 870, 300),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_cpu(shape):
    for left, right in operands(*shape):
        with poisoned_memory():
            assert_matches(matmul(left, right), left.double() @ right.double())


def test_cpu_with_a_right_matrix_of_several_parts(monkeypatch):
    monkeypatch.setattr(cpu, "_PART_FLOATS", 80_000)
    monkeypatch.setattr(cpu, "_plan", cpu._plan.__wrapped__)
    for left, right in operands(131, 1700, 150):
        plan = cpu._plan(131, 1700, 150, left.stride(1) != 1, 1, False)
        assert plan.slabs * plan.slab < 1700 and plan.panels * cpu.PANEL < 150
        with poisoned_memory():
            assert_matches(matmul(left, right), left.double() @ right.double())


@pytest.mark.parametrize("share", [0, 0.3, 0.9])
@pytest.mark.parametrize("shape", SHAPES)
def test_cpu_skips_what_the_hints_leave_out(shape, share):
    """A NaN there would show if it were multiplied."""
    rows, terms = (torch.rand(size) < share for size in shape[:2])
    for left, right in operands(*shape):
        for hint, kept in ({"live_rows": rows}, rows[:, None]), ({"live_depth": terms}, terms):
            with poisoned_memory():
                got = matmul(left.where(kept, torch.nan), right, **hint)
            assert_matches(got, left.where(kept, 0).double() @ right.double())


@pytest.mark.parametrize("shape", SHAPES)
def test_cpu_adds_to_a_row_or_to_the_result(shape):
    row = torch.randn(2 * shape[2])[::2]
    for left, right in operands(*shape):
        product, out = left.double() @ right.double(), torch.full((shape[0], shape[2]), torch.nan)
        for base, expected in (None, product), (row, product + row), (out, 2 * product + row):
            multiply_into(left, right, base, out)
            assert_matches(out, expected)


def test_cpu_takes_operands_with_gaps_or_repeats():
    left, right = torch.randn(1, 50).expand(140, 50), torch.randn(100, 60)[::2, ::2]
    assert_matches(matmul(left, right), left.double() @ right.double())


@pytest.mark.parametrize("shape", [(1, 1, 1), (65, 33, 70), (3, 520, 5)])
def test_triton(shape):
    """The last shape is deep enough for its depth to be split."""
    for left, right in batches(*shape, device_of("triton")):
        out = left.new_full((2, shape[0], shape[2]), torch.nan)
        assert_matches(own_matmul(left, right, out, tf32=False), left.double() @ right.double())
    assert_matches(own_matmul(left[0], right[0], out[1], tf32=False), left[0].double() @ right[0].double())


def test_rounding_to_tf32_is_to_nearest_and_keeps_what_is_not_finite():
    nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # the one that a GPU makes
    source = torch.tensor([1 + 0.4 / 1024, 1 + 0.6 / 1024, -1 - 0.6 / 1024, torch.inf, 0])
    source[4] = nan
    packing = Packing(1, 1, 5, 1, 6, STORED_ROWS=1, TRANSPOSED=False, TF32=True)
    with poisoned_memory():
        workspace = Workspace(1, [packing], {"zeros": ((5000,), torch.float16)})
        (target,), zeroed = workspace.set_up([source.to(device_of("triton"))])
    assert len(zeroed["zeros"]) >= 5000 and not zeroed["zeros"].any()
    expected = torch.tensor([1, 1 + 1 / 1024, -1 - 1 / 1024, torch.inf, torch.nan, 0])
    torch.testing.assert_close(target.flatten().cpu(), expected, rtol=0, atol=0, equal_nan=True)
