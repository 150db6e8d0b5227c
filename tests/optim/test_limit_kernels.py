"""The kernels of `clip_gradient` and `max_change`, against their definitions in float64."""

import math

import pytest
import torch

from fusedrnn import ClipGradient, use_backend
from fusedrnn.functional import clip_gradient, max_change
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.optim.twins import sparse_gradient

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # NumPy, on the NaNs that we feed
    pytest.mark.parametrize("backend", OURS),
]


def gradients(backend, function, upstream):
    with running_on(backend) as device:
        leaves = [torch.zeros(x.shape, dtype=x.dtype, device=device, requires_grad=True) for x in upstream]
        given = [x.to(device) for x in upstream]
        before = [x.clone() for x in given]
        found = torch.autograd.grad(function(leaves), leaves, given)
    torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)
    return [x.cpu() for x in found]


def clipped(backend, upstream, threshold, mode="norm"):
    return gradients(backend, lambda leaves: clip_gradient(leaves[0], threshold, mode), [upstream])[0]


def limited(backend, upstream, limit):
    return gradients(backend, lambda leaves: max_change(leaves, limit, lr=1.0), upstream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(), (3,), (2, 40, 17), (3, 2100)], ids=str)
def test_clip_gradient(backend, shape, dtype):
    upstream = torch.randn(shape[::-1]).to(dtype).permute(*range(len(shape))[::-1] or [()])
    exact, threshold = upstream.double(), math.prod(shape[-1:]) ** 0.5
    factor = (threshold / exact.norm(dim=-1, keepdim=True)).clamp(max=1)
    assert_matches(clipped(backend, upstream, threshold), exact * factor, dtype)
    assert torch.equal(clipped(backend, upstream, 0.5, "value"), upstream.clamp(-0.5, 0.5))


@pytest.mark.parametrize(("mode", "expected"), [("norm", [0.6, 0.8]), ("value", [1.0, 1.0])])
def test_without_a_copy_the_result_is_a_view(backend, mode, expected):
    def clip(leaves):
        output = ClipGradient(1.0, mode, copy=False)(leaves[0])
        assert output.data_ptr() == leaves[0].data_ptr()
        return output

    assert_matches(gradients(backend, clip, [torch.tensor([3.0, 4.0])])[0], torch.tensor(expected))


def test_a_change_in_place_raises_without_a_copy_and_is_right_with_one(backend):
    def doubled(leaves, copy, changed):
        input = leaves[0] * 1
        output = clip_gradient(input, 1.0, copy=copy)
        part = output[:]
        {"input": input, "output": output, "part": part}[changed].mul_(2)
        return input + part

    upstream = [torch.tensor([3.0, 4.0])]
    for changed in ("input", "output", "part"):
        with pytest.raises(RuntimeError, match="modified inplace"):
            gradients(backend, lambda leaves, changed=changed: doubled(leaves, False, changed), upstream)
    (got,) = gradients(backend, lambda leaves: doubled(leaves, True, "output"), upstream)
    assert_matches(got, torch.tensor([3.6, 4.8]))


def test_a_transform_gets_a_copy_so_that_a_change_in_place_is_right(backend):
    def loss(leaf):
        input = leaf * 1
        return (clip_gradient(input, 9.0, copy=False).mul_(2) + input.square()).sum()

    with use_backend(backend):
        assert torch.func.grad(loss)(torch.tensor([3.0])).tolist() == [8.0]


def test_rows_that_are_huge_tiny_or_not_finite(backend):
    upstream = torch.tensor([[3e30, -4e30], [3e-25, 4e-25], [0, 0], [math.inf, 9], [9, math.nan]])
    for threshold, first_two in [(1.0, [[0.6, -0.8], [3e-25, 4e-25]]), (math.inf, upstream[:2].tolist())]:
        expected = torch.cat([torch.tensor(first_two), upstream[2:]])
        torch.testing.assert_close(
            clipped(backend, upstream, threshold), expected, rtol=1e-5, atol=0, equal_nan=True
        )
    tiny = clipped(backend, upstream[1], 1e-25)
    torch.testing.assert_close(tiny, torch.tensor([0.6e-25, 0.8e-25]), rtol=1e-5, atol=0)
    expected = torch.tensor([[math.inf, 2], [2, math.nan]])
    torch.testing.assert_close(clipped(backend, upstream[3:], 2, "value"), expected, equal_nan=True)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e30])
def test_max_change(backend, scale):
    upstream = [scale * torch.randn(shape) for shape in ((130, 131), (), (0, 2), (3, 4), (5,))]
    upstream[3], upstream[4] = upstream[3].T, upstream[4].bfloat16()
    upstream.append(scale * sparse_gradient(torch.empty(9, 4), [5, 1, 5]))
    exact = [x.to_dense().double() for x in upstream]
    factor = min(1, 20 / math.hypot(*(x.norm() for x in exact)))
    for got, given, value in zip(limited(backend, upstream, 20.0), upstream, exact, strict=True):
        assert (got.dtype, got.layout) == (given.dtype, given.layout)
        assert_matches(got.to_dense(), factor * value, got.dtype)


@pytest.mark.parametrize(
    "limit",
    [lambda x: clip_gradient(x, 1.0), ClipGradient(1.0, copy=False), lambda x: max_change(x, 1.0, 1.0)],
)
def test_a_compiled_backward_keeps_the_back_end(backend, limit):
    torch.compiler.reset()
    compiled = torch.compile(limit, fullgraph=True, backend="aot_eager")
    (got,) = gradients(backend, lambda leaves: compiled(leaves[0]), [torch.tensor([3.0, 4.0])])
    assert_matches(got, torch.tensor([0.6, 0.8]))


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_max_change_passes_on_all_gradients_if_one_is_not_finite(backend, poison):
    upstream = [torch.tensor([poison, 7.0]), torch.randn(5)]
    torch.testing.assert_close(limited(backend, upstream, 0.1), upstream, rtol=0, atol=0, equal_nan=True)
