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


@pytest.mark.parametrize(
    ("backend", "seed"), [*(("cpu", seed) for seed in range(30)), *(("triton", seed) for seed in range(4))]
)
def test_gru_and_rnn(backend, seed):
    kind, rows = "RNN" if seed % 3 == 2 else "GRU", (1, 2, 19) if backend == "cpu" else (1, 2, 5)
    # With one cell, a whole gradient can be a single 1 - tanh² near zero, of which float32 keeps few digits.
    module, input, hx, options = random_case(seed, kind=kind, sizes=(3, 16, 21), rows=rows, most_steps=6)
    assert_like_reference(backend, module, input, hx, **options)
