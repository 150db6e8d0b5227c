"""Seeded random shapes and options, against the float64 reference."""

import pytest

from tests.lstm.cases import assert_like_reference, random_case


@pytest.mark.parametrize("seed", range(150))
def test_cpu_kernels(seed):
    module, input, hx, options = random_case(seed, sizes=(1, 3, 16, 21, 40, 70), most_steps=9)
    assert_like_reference("cpu", module, input, hx, **options)


@pytest.mark.parametrize("seed", range(36))
def test_triton_kernels(seed):
    module, input, hx, options = random_case(seed, sizes=(1, 3, 16, 21), rows=(1, 2, 5), most_steps=6)
    assert_like_reference("triton", module, input, hx, **options)
