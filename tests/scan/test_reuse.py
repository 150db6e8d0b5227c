"""A number or a batch size that changes reuses the traced step, unless the step then does something else."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from fusedrnn.compiler import step as compiler
from fusedrnn.compiler.capture import signatures
from fusedrnn.cpu.scan import launch
from fusedrnn.ops.scan import choice
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import cells, oracle
from tests.scan.checks import KERNELS, falling_back, problem_of, scan


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(compiler, "_outcomes", {})
    monkeypatch.setattr(compiler, "_lowered", {})


@contextlib.contextmanager
def nothing_compiles():
    with (
        mock.patch.object(compiler, "_outcome", wraps=compiler._outcome) as lowered,
        mock.patch.object(launch, "compile_row_work", wraps=launch.compile_row_work) as emitted,
    ):
        yield
    assert (lowered.call_count, emitted.call_count) == (0, 0)


def check(update, **sizes):
    def step(h, x):
        h = torch.tanh(update(h) + x)
        return h, h

    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem_of(step, **sizes))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, slope):
        ctx.slope = slope
        return h.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None


OPERANDS = {
    "operators": lambda h, n: (n - h) * n + n / (2 + h * h) - h / n + (n + n * h) - n,
    "in_place": lambda h, n: h.sin().mul_(n).add_(n).sub_(n / 2).div_(n + 1),
    "alpha": lambda h, n: torch.add(h, h.sin(), alpha=n) + h.sub(0.25, alpha=n),
    "compare": lambda h, n: (h > n) * h + (h <= n / 2) * n + torch.where(h < -n, n, h),
    "fill": lambda h, n: h.masked_fill(h >= 0, n) * torch.full_like(h, n) * torch.tensor(n),
    "lerp": lambda h, n: torch.lerp(h, h.sin(), n),
    "power": lambda h, n: (h.abs() + 0.5) ** n + torch.pow(n, h.tanh()) - 2,
    "slope": lambda h, n: F.leaky_relu(h, n),
    "eps": lambda h, n: F.layer_norm(h, [5], eps=n) + F.group_norm(h, 1, eps=n),
    "backward": Scaled.apply,
}


@pytest.mark.parametrize("spelling", OPERANDS)
def test_new_number(spelling):
    check(lambda h: OPERANDS[spelling](h, 0.3))
    with nothing_compiles():
        check(lambda h: OPERANDS[spelling](h, 0.7))
        check(lambda h: OPERANDS[spelling](h, 1.9), B=7)


def test_default_slope_serves_another():
    check(lambda h: OPERANDS["slope"](h, 0.01))
    with nothing_compiles():
        check(lambda h: OPERANDS["slope"](h, 0.3))


def test_alpha_scales_a_tensor_with_rows():
    rows = torch.randn(3, 5)
    for n in (0.5, 0.7):
        check(lambda h, n=n: torch.sub(h, rows, alpha=n) + torch.sub(1, h.sin(), alpha=n))


def test_numpys_numbers():
    def check_with(n):
        check(lambda h: torch.add(h, np.float32(0.5), alpha=n) * np.float32(n + 0.1))

    check_with(0.5)
    check_with(0.7)
    with nothing_compiles():
        check_with(0.8)


def test_zero_keeps_its_sign():
    for n, sign in [(0.0, 1), (-0.0, -1)]:
        for update in (lambda h, n=n: h / n, lambda h, n=n: h / torch.full_like(h, n)):
            with running_on("cpu"):
                last, _ = scan(lambda h, x, f=update: (f(h).tanh(), x), torch.ones(2, 3), torch.ones(1, 2, 3))
            assert last.unique().tolist() == [sign]


def test_new_integer_and_the_batch_size_as_a_number():
    def update(h):
        return h * n / len(h)

    n = 3
    check(update)
    n = 4
    with nothing_compiles():
        check(update, B=6)


def test_new_probability_of_dropout():
    def kept(p):
        with running_on("cpu"):
            return scan(lambda h, x: (h, F.dropout(h * x, p)), torch.ones(50, 9), torch.ones(40, 50, 9))[1]

    kept(0.2)
    with nothing_compiles():
        found = kept(0.75)
    assert found.unique().tolist() == [0, 4] and 0.2 < found.bool().float().mean() < 0.3


@pytest.mark.parametrize("backend", KERNELS)
def test_second_derivative_reads_the_new_number(backend):
    for rate in (0.3, 0.8):
        with running_on(backend) as device:
            h, x = (torch.randn(*shape, device=device, requires_grad=True) for shape in ([2, 3], [4, 2, 3]))
            runs = scan, oracle.plain_loop
            lasts = [run(lambda h, x, rate=rate: (torch.tanh(rate * h + x), h), h, x)[0] for run in runs]
        grads = [torch.autograd.grad(last.sum(), h, create_graph=True)[0] for last in lasts]
        found = [torch.autograd.grad(grad.square().sum(), x)[0] for grad in grads]
        assert_matches(*found)


def test_numbers_of_an_inference_call_serve_a_training_call():
    with torch.inference_mode(), running_on("cpu"):
        scan(lambda h, x: (torch.tanh(h * 0.4321 + x), h), torch.ones(3, 5), torch.ones(4, 3, 5))
    check(lambda h: h * 0.4321)


SELECTING = {
    "branch": (lambda h, n: h.sin() * n if n > 1 else h.cos() * n, [0.5, 1.5]),
    "power": (lambda h, n: h**n, [2, 3, 5, 4.0]),
    "size": (lambda h, n: h * h[:, :n].sum(1, keepdim=True), [2, 3]),
    "shift": (lambda h, n: h.roll(n, 1), [2, 4]),
    "equal_numbers": (lambda h, n: torch.add(h, 0.5, alpha=n), [0.5, 0.7, 0.5]),
    "bound": (lambda h, n: h.clamp(max=n), [0.2, 0.4]),
}


@pytest.mark.parametrize("kind", SELECTING)
def test_number_that_selects_the_code(kind):
    update, numbers = SELECTING[kind]
    for n in numbers:
        check(lambda h, n=n: update(h, n))


@pytest.mark.parametrize("name", ["ln_lstm_haste", "gru", "lem"])
@pytest.mark.parametrize("first", [3, 6], ids=["apart", "as_wide_as_the_state"])
def test_new_batch_size(name, first):
    with running_on("cpu"):
        oracle.assert_matches_loop(scan, cells.build(name, B=first, H=6))
        with nothing_compiles():
            for B in (2, 6, 7, 24):
                oracle.assert_matches_loop(scan, cells.build(name, B=B, H=6))


def test_new_batch_size_with_heads():
    weight = torch.randn(2, 4, 4)

    def update(h):
        heads = h.view(len(h), 2, 4).transpose(0, 1)
        return (heads @ weight).transpose(0, 1).reshape(-1, 4).softmax(1).view(h.shape)

    check(update, B=2, H=8)
    with nothing_compiles():
        check(update, B=5, H=8)


def test_new_batch_size_tries_no_call_again():
    layer = fusedrnn.Recurrent(fusedrnn.cells.LayerNormLSTMCell(4, 6))
    with fusedrnn.use_backend("cpu"):
        layer(torch.randn(5, 3, 4))
        with nothing_compiles(), mock.patch.object(signatures, "isolated", side_effect=AssertionError):
            layer.cell.eps = 0.0123
            got = layer(x := torch.randn(5, 41, 4))
    with fusedrnn.use_backend("reference"):
        torch.testing.assert_close(got, layer(x))


WEIGHTS = torch.randn(9, 5)
BY_BATCH = {
    "branch": lambda h: h.sin() if len(h) > 2 else h.cos(),
    "column": lambda h: h * h[:, len(h) - 1, None],
    "columns": lambda h: h * h[:, : len(h)].sum(1, keepdim=True),
    "weights": lambda h: (h[:, None] * WEIGHTS[: len(h)]).sum(1),
    "by_row": lambda h: h * WEIGHTS[: len(h)],
}


@pytest.mark.parametrize("kind", BY_BATCH)
def test_step_that_depends_on_the_batch_size(kind):
    for B in (2, 5, 1, 3):
        check(BY_BATCH[kind], B=B)


def with_ones(h, index):
    h[index] = 1
    return h


def test_new_batch_size_with_work_along_a_row():
    def update(h):
        return with_ones(h.roll(-2, 1).flip(-1), (..., 0)) + F.pad(h[:, None, 1:], (1, 0))[:, 0]

    check(update, B=2)
    with nothing_compiles():
        check(update, B=4)


MIXING_LATER = {
    "roll": lambda h: h.roll(2, 0),
    "view": lambda h: F.layer_norm(h.view(2, -1), h.view(2, -1).shape[1:]).view(h.shape),
    "softmax": lambda h: h.view(2, -1).softmax(1).view(h.shape),
    "slice": lambda h: torch.cat([h[:2], 2 * h[2:]]),
    "repeat": lambda h: h[:2].repeat(len(h) // 2, 1),
    "flip": lambda h: h.flip(0).roll(dims=-2, shifts=1),
    "pad": lambda h: h + F.pad(h, (0, 0, 2, -2)),
    "stride": lambda h: torch.cat([h, h, h])[::3],
    "assign": lambda h: with_ones(h.sin(), slice(2)),
    "assign_after_ellipsis": lambda h: with_ones(h.sin(), (..., slice(2, None), slice(None))),
}


@pytest.mark.parametrize("kind", MIXING_LATER)
def test_step_that_keeps_only_two_rows_apart(kind):
    def step(h, x):
        return MIXING_LATER[kind](h) + x, h

    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem_of(step, B=2, H=2))
    with falling_back():
        oracle.assert_matches_loop(scan, problem_of(step, B=4, H=2))


def test_step_that_does_not_compile_is_not_lowered_again_for_a_number():
    def run(n):
        with falling_back():
            oracle.assert_matches_loop(scan, problem_of(lambda h, x: (h.sort().values * n + x, h)))

    run(0.3)
    with nothing_compiles():
        run(0.4)


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_REMEMBERED", 4)
    monkeypatch.setattr(signatures, "_MOST_SIGNATURES", 20)

    def update(h):
        return h * (1 / len(h))

    check(update)
    with nothing_compiles():
        for B in range(2, 40):
            check(update, B=B)
    assert (
        len(compiler._outcomes) <= 4 and max(map(len, (signatures._signatures, signatures._families))) <= 20
    )


BY_ROW = torch.arange(35.0).view(7, 5) / 35


@pytest.mark.parametrize(
    "update, rows",
    [(torch.sin, [2]), (lambda h: h * BY_ROW.to(h.dtype), [7]), (lambda h: h if len(h) < 3 else -h, [2, 7])],
    ids=["any batch", "closes over rows", "branches on B"],
)
def test_large_state_is_lowered_on_a_few_rows(monkeypatch, update, rows):
    monkeypatch.setattr(choice, "_MOST_LOWERED_ELEMENTS", 30)
    with mock.patch.object(compiler, "_outcome", wraps=compiler._outcome) as lowered:
        check(update, B=7)
    assert sorted({call.args[0].specs[0].shape[0] for call in lowered.call_args_list}) == rows


def test_lowering_on_a_few_rows_leaves_no_trace_in_the_cell(monkeypatch):
    class Cell(torch.nn.Module):
        def forward(self, x, h=None):
            if h is None:
                h = torch.zeros_like(x)
            self.rows = torch.tensor(float(len(x)))
            return h + x

    monkeypatch.setattr(choice, "_MOST_LOWERED_ELEMENTS", 5)
    cell = Cell()
    cell.rows = torch.tensor(0.0)
    with fusedrnn.use_backend("cpu"):
        fusedrnn.Recurrent(cell)(torch.ones(5, 7, 3))
    assert cell.rows == 7
