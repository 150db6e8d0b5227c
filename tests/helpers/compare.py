"""One measure of error, and one tolerance for each dtype."""

import torch
from torch.utils._pytree import tree_leaves

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def assert_matches(got, expected, dtype=torch.float32, *, tolerance=None):
    """Compare tensors, or dicts of them by name: the largest error over the largest expected value."""
    if not isinstance(expected, dict):
        got, expected = {"result": got}, {"result": expected}
    assert got.keys() == expected.keys()
    for name, want in expected.items():
        have = got[name]
        assert (have is None) == (want is None), f"{name}: only one side is None"
        if want is None:
            continue
        assert have.shape == want.shape, f"{name}: shape {have.shape}, expected {want.shape}"
        if want.numel():
            have, want = have.detach().cpu().double(), want.detach().cpu().double()
            error = (have - want).abs().max() / want.abs().max().clamp(min=1e-3)
            assert error <= (tolerance or TOLERANCE[dtype]), f"{name}: relative error {error:.2e}"


def assert_all_match(got, expected):
    """`assert_matches`, for tensors in nested tuples and lists."""
    assert_matches(dict(enumerate(tree_leaves(got))), dict(enumerate(tree_leaves(expected))))
