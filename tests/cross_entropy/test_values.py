"""`linear_cross_entropy` against PyTorch's two ops, on every back end."""

import math

import pytest
import torch

import fusedrnn
from fusedrnn.dispatch.backend import launchers
from fusedrnn.functional import linear_cross_entropy
from tests.cross_entropy.cases import assert_like_pytorch, make, ours, plain, results, smoothed_and_weighted
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy, on the NaNs that we feed


@pytest.fixture(params=["reference", "cpu", "cpu by slabs", "triton"])
def backend(request, monkeypatch):
    """Each of the CPU's two paths is made to take every vocabulary."""
    least = 0 if request.param == "cpu by slabs" else math.inf
    monkeypatch.setattr(launchers("cpu", "cross_entropy"), "_CLASSES_PER_THREAD", least)
    return request.param.split()[0]


@pytest.fixture(params=["plain", "smoothed and weighted"])
def options(request):
    return {} if request.param == "plain" else smoothed_and_weighted()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions(backend, reduction, options):
    assert_like_pytorch(backend, *make(), reduction=reduction, **options)


@pytest.mark.parametrize(("label_smoothing", "weighted"), [(0.1, False), (1, False), (0.0, True)])
def test_smoothing_or_weights_alone_and_a_class_that_weighs_nothing(backend, label_smoothing, weighted):
    weight = torch.arange(11.0) if weighted else None
    assert_like_pytorch(backend, *make(30), label_smoothing=label_smoothing, weight=weight)


@pytest.mark.parametrize("name", ["native", "cpu"])
def test_smoothing_and_weights_under_autocast(name):
    (floats, target), options = make(), smoothed_and_weighted()
    with running_on(name), torch.autocast("cpu", torch.bfloat16):
        got = results(ours, floats, target, **options)
    assert_matches(got, results(plain, floats, target, **options), torch.bfloat16)


@pytest.mark.parametrize("shape", [(1, 1, 2), (3, 2, 1), (300, 3, 5), (5, 131, 1100)], ids=str)
def test_sizes_below_and_above_a_block(backend, shape, monkeypatch):
    if backend != "reference":
        monkeypatch.setattr(launchers(backend, "rnnt"), "BLOCK_ELEMENTS", 1)
    assert_like_pytorch(backend, *make(*shape))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_large_vocabulary_is_divided_among_threads(threads, reduction):
    floats, target = make(340, 70, 1001)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert launchers("cpu", "cross_entropy").suits(340, 1001)
        assert_like_pytorch("cpu", floats, target, reduction=reduction)
        with running_on("cpu"):
            first, second = (results(ours, floats, target, reduction=reduction) for _ in range(2))
    finally:
        torch.set_num_threads(previous)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("learning", [(0,), (1,), (2,), ()], ids=str)
def test_frozen_arguments(backend, learning, options):
    floats, target = make()
    floats = [x.requires_grad_(i in learning) for i, x in enumerate(floats)]
    assert_like_pytorch(backend, floats, target, **options)


def test_no_bias_strided_arguments_and_a_class_that_is_ignored(backend, options):
    (input, weight, _), target = make()
    floats = [input.T.contiguous().T, weight.T.contiguous().T, None]
    assert_like_pytorch(
        backend, floats, target.clamp(min=0).repeat_interleave(2)[::2], ignore_index=0, **options
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits(backend, dtype, options):
    assert_like_pytorch(backend, *make(dtype=dtype), **options)


@pytest.mark.parametrize("scale", [300.0, 1e15])
def test_logits_that_would_overflow(backend, scale):
    floats, target = make(vocabulary=200)
    assert_like_pytorch(backend, [scale * x for x in floats], target)


def test_classes_that_a_bias_rules_out(backend):
    floats, target = make(vocabulary=200)
    floats[2].data[:150] = -math.inf
    assert_like_pytorch(backend, floats, target.clamp(min=150))
    with running_on(backend) as device:
        got = results(ours, floats, target.clamp(min=150), device, label_smoothing=0.1)
    expected = results(plain, floats, target.clamp(min=150), label_smoothing=0.1)
    assert got.pop("loss").item() == expected.pop("loss").item() == math.inf
    assert_matches(got, expected)


def test_a_nan_reaches_the_loss_and_the_gradients(backend):
    floats, target = make()
    floats[1].data[4, 2] = math.nan
    with running_on(backend) as device:
        assert all(x.isnan().any() for x in results(ours, floats, target, device).values())


@pytest.mark.parametrize("rows", [7, 0])
def test_every_target_ignored(backend, rows, options):
    floats, target = make(rows)
    with fusedrnn.use_backend(backend):
        device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
        mean, *grads = results(ours, floats, target.fill_(-100), device, **options).values()
        assert results(ours, floats, target, device, reduction="sum", **options)["loss"] == 0
    assert mean.isnan() and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("name", ["auto", "native", "reference", "cpu"])
@pytest.mark.parametrize("bad", [-1, 11, 2**40])
def test_a_target_out_of_range(name, bad):
    floats, target = make()
    target[4] = bad
    with fusedrnn.use_backend(name), pytest.raises(IndexError, match=str(bad)):
        ours(*floats, target)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(7)}, TypeError, "integers"),
        ({"target": torch.zeros(6, dtype=torch.int64)}, ValueError, "do not agree"),
        ({"bias": torch.zeros(10)}, ValueError, "do not agree"),
        ({"linear_weight": torch.zeros(11, 4)}, ValueError, "do not agree"),
        ({"linear_weight": torch.zeros(0, 5), "bias": None}, ValueError, "empty"),
        ({"bias": torch.zeros(11).double()}, ValueError, "one dtype"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
        *[({"label_smoothing": bad}, ValueError, "label_smoothing") for bad in (-0.1, 1.1, math.nan)],
        ({"weight": torch.ones(10)}, ValueError, "one for each class"),
        ({"weight": torch.ones(11, dtype=torch.int64)}, TypeError, "weight must be floating"),
        ({"weight": torch.ones(11, requires_grad=True)}, RuntimeError, "not differentiable"),
    ],
)
def test_bad_arguments(change, error, message):
    floats, target = make()
    with pytest.raises(error, match=message):
        ours(
            **dict(zip(["input", "linear_weight", "bias", "target"], [*floats, target], strict=True)) | change
        )


@pytest.mark.parametrize("name", [*OURS[:2], "native"])
def test_any_leading_axes(name):
    (input, weight, _), target = make(6)
    expected = plain(input, weight, None, target, reduction="none")
    with running_on(name):
        grid = linear_cross_entropy(input.view(2, 3, 5), weight, target.view(2, 3), reduction="none")
        assert_matches(grid, expected.view(2, 3))
        assert_matches(linear_cross_entropy(input[0], weight, target[0], reduction="none"), expected[0])


def test_autocast_gives_a_float32_loss():
    floats, target = make()
    with running_on("cpu"), torch.autocast("cpu", torch.bfloat16):
        got = results(ours, floats, target)
    assert {x.dtype for x in got.values()} == {torch.float32}
    assert_matches(got, results(plain, floats, target), torch.bfloat16)


def test_backward_twice_batched_and_differentiated(options):
    floats, target = make()

    def derivatives(function):
        loss = function(*floats, target, **options)
        first, again = (torch.autograd.grad(loss, floats, retain_graph=True) for _ in range(2))
        batched = torch.autograd.grad(
            loss, floats, torch.arange(3.0), retain_graph=True, is_grads_batched=True
        )
        (grad,) = torch.autograd.grad(loss, floats[0], create_graph=True)
        second = torch.autograd.grad(grad.square().sum(), floats)
        transformed = torch.func.grad(function)(*floats, target, **options)
        return dict(enumerate([*first, *again, *batched, *second, transformed]))

    with running_on("cpu", also=["reference"]):
        got = derivatives(ours)
    assert_matches(got, derivatives(plain))


@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_graphs(way, reduction, options):
    class Loss(torch.nn.Module):
        def forward(self, input, weight, bias, target):
            return ours(input, weight, bias, target, reduction=reduction, **options)

    floats, target = make()
    with running_on("cpu"):
        if way == "compile":
            graph = torch.compile(Loss(), fullgraph=True, backend="aot_eager")
        else:  # a program that was exported without gradients can still be trained
            graph = torch.export.export(Loss(), (*(x.detach() for x in floats), target)).module()
        got = results(graph, floats, target)
    assert_matches(got, results(plain, floats, target, reduction=reduction, **options))


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "weight": torch.ones(3000)}], ids=["plain", "smoothed"]
)
def test_the_logits_are_never_whole(options):
    floats, target = make(1120, 8, 3000)
    with torch.profiler.profile(profile_memory=True) as profile, running_on("cpu"):
        results(ours, floats, target, **options)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 4 * 1120 * 3000 / 4


@pytest.mark.parametrize("offset", [1e5, -1e5])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_logits_that_share_a_large_offset(backend, reduction, offset, options):
    """Whole numbers make the logits exact, so any error is the softmax's."""
    floats, target = make()
    input, weight, bias = (x.detach().round() for x in floats)
    floats = [x.requires_grad_() for x in (input, weight, bias + offset)]
    assert_like_pytorch(backend, floats, target, reduction=reduction, **options)
