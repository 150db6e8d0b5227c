"""What the tests of `scan` ask of a problem: that kernels run it, or that it falls back."""

import contextlib
import warnings

import pytest
import torch

import fusedrnn
from tests.helpers.backends import backends_that_run, running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.cells import Problem, leaves

KERNELS = ("cpu", "triton")


def scan(*args, **options):
    return fusedrnn.functional.scan(*args, **options)


def problem_of(step, closed_over=None, *, T=4, B=3, H=5):
    """For a step whose state and input are each one tensor of width H."""
    state, inputs = leaves((torch.randn(B, H), torch.randn(T, B, H)), torch.float32)
    return Problem(step, state, inputs, closed_over or {})


def assert_compiles_and_matches(backend, make, *, tolerance=None, **options):
    """`make(dtype=, device=)` gives the problem. The loop runs in float64."""
    expected = oracle.run(oracle.loop, make(dtype=torch.float64, device="cpu"), **options)
    with running_on(backend) as device:
        got = oracle.run(scan, make(dtype=torch.float32, device=device), **options)
    assert_matches(got, expected, tolerance=tolerance)


@contextlib.contextmanager
def recorded_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@contextlib.contextmanager
def falling_back():
    """No kernel may run, and there must be one warning. Yields a list that gains its text on leaving."""
    texts = []
    with recorded_warnings() as caught, backends_that_run() as ran:
        yield texts
    texts += [
        str(w.message) for w in caught if not issubclass(w.category, (DeprecationWarning, FutureWarning))
    ]
    assert not set(ran) & set(KERNELS)
    assert len(texts) == 1, texts


def assert_refused(backend, problem):
    with fusedrnn.use_backend(backend), pytest.raises(fusedrnn.BackendError):
        oracle.run(scan, problem)
