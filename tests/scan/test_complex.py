"""Steps with complex64 values, beside their loops in complex128."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import falling_back, scan

T, B, H = 6, 3, 9
OPTIONS = [
    {"reverse": True, "lengths": [6, 0, 4], "reset": torch.arange(T * B).view(T, B) % 5 == 0},
    {"grad_window": (1, 5), "bptt_steps": 2, "clip_threshold": 1.0, "grad_scale": 2.0},
    {"lengths": [2, 6, 4], "clip_threshold": 0.5, "clip_mode": "value"},
]


def as_real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def loop(step, state, inputs, **options):
    """The oracle's loop on the two parts of the state, which is what the clip is said to see."""

    def on_parts(parts, x):
        new, y = step(torch.view_as_complex(parts.contiguous()), x)
        return as_real(new), y

    last, outputs = oracle.loop(on_parts, as_real(state), inputs, **options)
    return torch.view_as_complex(last.contiguous()), outputs


def results(run, step, dtype, device="cpu", row=(H,), rows=B, **options):
    """`step(z, x, r, p)` gets the state, a complex and a real input, and a dict of parameters."""
    generator = torch.Generator().manual_seed(0)

    def leaf(*shape, real=False):
        x = 0.4 * torch.randn(shape, generator=generator, dtype=torch.float32 if real else torch.complex64)
        return x.to(device, dtype.to_real() if real else dtype).requires_grad_()

    state, inputs = leaf(rows, *row), (leaf(T, rows, *row), leaf(T, rows, *row, real=True))
    p = {"a": leaf(*row), "W": leaf(H, H), "own": leaf(rows, *row), "one": leaf(), "g": leaf(H, real=True)}

    def with_output(z, inputs):
        result = step(z, *inputs, p)
        return result if isinstance(result, tuple) else (result, result)

    last, outputs = run(with_output, state, inputs, **options)
    assert last.dtype == dtype
    found = tree_map(as_real, {"last": last} | oracle.named("outputs", outputs))
    return tree_map(as_real, oracle.with_gradients(found, {"state": state} | oracle.named("x", inputs) | p))


def assert_like_loop(backend, step, **options):
    with running_on(backend) as device:
        got = results(scan, step, torch.complex64, device, **options)
    assert_matches(got, results(loop, step, torch.complex128, **options))


def lru(z, x, r, p):
    z = p["a"] * z + p["g"] * x
    return z, (z, (z @ p["W"]).real + r)


def in_place(z, x, r, p):
    z = z * p["a"]
    z.add_(x, alpha=0.5j).real.mul_(r)
    z[:, :2] = 1j
    return z


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return 0.5 * grad


STEPS = {
    "lru": lru,
    "numbers": lambda z, x, r, p: (0.3 - 0.4j) * z - (1j - x) / 2 + (2 - z) / (3 + 4j) + 0.5j * r,
    "with reals": lambda z, x, r, p: (r - z) * p["g"] + z / (2 + r) + r / (3 + z) - x + (r > 0) * z,
    "division": lambda z, x, r, p: x / (z + 2) + (z - 3j).reciprocal() * p["one"] + 0.1 * z**2,
    "a row's own": lambda z, x, r, p: (z / p["own"]).abs().tanh() * (r + p["own"]) + p["one"] * (r - 1j),
    "conjugates": lambda z, x, r, p: -z.conj() * p["a"].conj() + x.conj() * z.conj().imag + p["own"].conj(),
    "parts": lambda z, x, r, p: torch.complex(z.imag.tanh(), z.real * r) + x,
    "views": lambda z, x, r, p: torch.view_as_complex(torch.view_as_real(z + x).tanh()),
    "another dtype's view": lambda z, x, r, p: z.view(r.dtype)[:, :H] * z + x,
    "modrelu": lambda z, x, r, p: (u := z @ p["W"] + x) / u.abs() * F.relu(u.abs() + p["g"]),
    "exp": lambda z, x, r, p: torch.exp(r * p["a"] - z.abs()) * z + torch.exp(1j * z.real) * x,
    "polar": lambda z, x, r, p: torch.polar(z.real, z.imag + r) + x,
    "sums": lambda z, x, r, p: (z.mean(-1, keepdim=True) + x, (z * p["a"]).sum(-1)),
    "where": lambda z, x, r, p: torch.where(z.real > 0, z * x, r + 0j) + z.masked_fill(r > 0, 1 - 1j),
    "products": lambda z, x, r, p: F.linear(z.conj(), p["W"], p["a"]) / 2 + r.to(z.dtype) @ p["W"].mH,
    "joins": lambda z, x, r, p: torch.cat([z[:, 2:] * x[:, 2:], r[:, :2]], 1) + z.roll(1, 1) * p["own"],
    "in place": in_place,
    "detached": lambda z, x, r, p: torch.addcmul(x, z.detach(), z.conj(), value=0.5) + torch.zeros_like(z),
    "a Function of a part": lambda z, x, r, p: p["a"] * z - Spike.apply(z.imag) + x,
    "any op on inputs": lambda z, x, r, p: p["a"].sqrt() * z + torch.fft.fft(x).log(),
}


@pytest.mark.parametrize("name", STEPS)
def test_arithmetic(name):
    assert_like_loop("cpu", STEPS[name])


@pytest.mark.parametrize("backend", ["cpu", "triton", "reference"])
@pytest.mark.parametrize("options", OPTIONS, ids=["masks", "truncation", "value clip"])
def test_options(backend, options):
    assert_like_loop(backend, lru, **options)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_state_with_more_axes(backend):
    def s4d(z, x, r, p):
        z = p["a"] * z + r[:, :, :1]
        return z, 2 * (z * p["own"]).sum(-1).real

    assert_like_loop(backend, s4d, row=(8, 4), lengths=[6, 1, 4])


@pytest.mark.parametrize(("row", "rows"), [((), B), ((H,), 1), ((2,), 2), ((300,), 2)])
def test_shapes(row, rows):
    assert_like_loop("cpu", lambda z, x, r, p: p["a"] * z * p["own"] + p["one"] * x, row=row, rows=rows)


def test_a_new_number_or_batch_size_acts():
    for rows, number in [(3, 0.5), (3, 0.7), (5, 0.7), (2, 0.7j)]:
        assert_like_loop("cpu", lambda z, x, r, p, k=number: k * z * p["own"] + x * (k * r), rows=rows)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_abs_and_division_keep_float32s_range(size):
    def run(scan):
        x = torch.full((4, 1, 8), size * (3 + 4j), requires_grad=True)
        _, (sizes, ratios) = scan(lambda z, x: (z, ((z + x).abs(), x / (z + x))), torch.zeros_like(x[0]), x)
        return sizes, ratios, *torch.autograd.grad(sizes.sum(), x)

    with running_on("cpu"):
        got = run(scan)
    torch.testing.assert_close(got, run(oracle.loop), atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda z, x, r, p: torch.tanh(z) + x, "aten.tanh"),
        (lambda z, x, r, p: z**0.5 + x, "aten.pow"),
        (lambda z, x, r, p: torch.where(z == x, z, z * x), "torch.bool"),
        (lambda z, x, r, p: x + z * torch.linalg.vector_norm(z, dim=1, keepdim=True) / 4, "vector_norm"),
        (lambda z, x, r, p: Spike.apply(z) * x, "complex tensor"),
    ],
)
def test_other_work_runs_as_a_loop(step, cause):
    with falling_back() as warned:
        got = results(scan, step, torch.complex64)
    assert cause in warned[0]
    assert_matches(got, results(loop, step, torch.complex128))


def test_complex128_runs_as_a_loop():
    with falling_back():
        got = results(scan, lru, torch.complex128)
    assert_matches(got, results(loop, lru, torch.complex128), torch.float64)


def test_autocast_leaves_a_complex_product_in_float32():
    with torch.autocast("cpu", torch.bfloat16), running_on("triton") as device, torch.autocast(device):
        got = results(scan, lru, torch.complex64, device)
    assert_matches(got, results(loop, lru, torch.complex128))


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.pole = nn.Parameter(0.5 * torch.randn(H, dtype=torch.complex64))

    def forward(self, x, z=None):
        z = torch.zeros_like(x, dtype=torch.complex64) if z is None else z
        return self.pole * z + x


def test_a_cell_with_a_second_derivative():
    layer, x = fusedrnn.Recurrent(Oscillator()), torch.randn(T, B, H, requires_grad=True)

    def run():
        output, _ = layer(x, reset=OPTIONS[0]["reset"])
        (slope,) = torch.autograd.grad(output.abs().sum(), x, create_graph=True)
        return as_real(torch.autograd.grad(slope.square().sum(), layer.cell.pole)[0])

    with running_on("cpu", also=["reference"]):
        got = run()
    with running_on("reference"):
        assert_matches(got, run())


def test_an_exported_program():
    layer, x = fusedrnn.Recurrent(Oscillator()), torch.randn(T, B, H)
    program = torch.export.export(layer, (x,)).module()
    with running_on("cpu"):
        got = program(x)[0]
    expected = oracle.plain_loop(lambda z, x: (layer.cell(x, z),) * 2, None, x)[1]
    assert_matches(as_real(got), as_real(expected))


def test_onnx_is_refused_with_the_cause():
    pytest.importorskip("onnxscript")
    with pytest.raises(Exception, match="the step has complex tensors"):
        torch.onnx.export(fusedrnn.Recurrent(Oscillator()).eval(), (torch.randn(T, B, H),), dynamo=True)
