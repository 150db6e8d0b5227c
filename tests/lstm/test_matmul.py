"""The matrix products outside the time loop."""

import itertools

import pytest
import torch

from fusedrnn.cpu.matmul import matmul
from fusedrnn.kernels.matmul import own_matmul, pad_into
from tests.helpers.backends import device_of, poisoned_memory
from tests.helpers.compare import assert_matches


def operands(M, K, N, device="cpu"):
    """Each side plain, transposed, and shared by the two directions."""

    def layouts(rows, columns):
        plain = torch.randn(2, rows, columns, device=device)
        return plain, plain.mT.contiguous().mT, plain[:1].expand(2, -1, -1)

    return itertools.product(layouts(M, K), layouts(K, N))


# Sizes of one, ragged edges, and more than one block of each axis.
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 40, 70), (7, 1, 17), (103, 300, 1), (205, 1100, 41), (13, 270, 600)]
)
def test_cpu(shape):
    for left, right in operands(*shape):
        with poisoned_memory():
            assert_matches(matmul(left, right), left.double() @ right.double())


@pytest.mark.parametrize("shape", [(1, 1, 1), (65, 33, 70)])
def test_triton(shape):
    for left, right in operands(*shape, device_of("triton")):
        out = left.new_full((2, shape[0], shape[2]), torch.nan)
        assert_matches(own_matmul(left, right, out, tf32=False), left.double() @ right.double())


def test_rounding_to_tf32_is_to_nearest_and_keeps_what_is_not_finite():
    nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # the one that a GPU makes
    source = torch.tensor([1 + 0.4 / 1024, 1 + 0.6 / 1024, -1 - 0.6 / 1024, torch.inf, 0])
    source[4] = nan
    target = torch.ones(1, 1, 1, 6, device=device_of("triton"))
    pad_into(source.to(target).view(1, 1, 1, 5), target, tf32=True)
    expected = torch.tensor([1, 1 + 1 / 1024, -1 - 1 / 1024, torch.inf, torch.nan, 0])
    torch.testing.assert_close(target.flatten().cpu(), expected, rtol=0, atol=0, equal_nan=True)
