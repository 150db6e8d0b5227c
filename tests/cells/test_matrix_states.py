"""`selective_scan` and `gated_delta_rule` give what their equations give, and what transformers gives."""

import runpy

import pytest
import torch
import torch.nn.functional as F

from fusedrnn.functional import gated_delta_rule, selective_scan
from tests.helpers.backends import running_on
from tests.helpers.child import ROOT
from tests.helpers.compare import assert_matches
from tests.scan.cells import leaves
from tests.scan.oracle import with_gradients

B, T = 2, 27  # more than one stretch of replay
RAGGED = {"lengths": [T, 11], "reset": torch.arange(B * T).view(B, T) % 23 == 4}


def over_time(step, state, lengths=(T,) * B, reset=None):
    """`step(state, b, t)` takes one sequence. Returns outputs of [B, T, ...], and the last states."""
    outputs, last = [], []
    for b, h in enumerate(state):
        ys = []
        for t in range(lengths[b]):
            h, y = step(0 * h if reset is not None and reset[b, t] else h, b, t)
            ys.append(y)
        outputs.append(torch.stack(ys + [0 * y] * (T - len(ys))))
        last.append(h)
    return torch.stack(outputs), torch.stack(last)


def mamba_equations(u, delta, A, B, C, D=None, z=None, delta_bias=None, initial_state=None, **options):
    channels, softplus = len(A), options.pop("delta_softplus", False)
    B, C = (x.reshape(len(x), -1, *x.shape[-2:]) for x in (B, C))
    B, C = (x.repeat_interleave(channels // x.shape[1], 1) for x in (B, C))

    def step(h, b, t):
        size = delta[b, :, t] + (0 if delta_bias is None else delta_bias)
        size = (F.softplus(size) if softplus else size)[:, None]
        h = (size * A).exp() * h + size * B[b, :, :, t] * u[b, :, t, None]
        y = (h * C[b, :, :, t]).sum(1) + (0 if D is None else D * u[b, :, t])
        return h, y if z is None else y * F.silu(z[b, :, t])

    y, last = over_time(
        step, A.new_zeros(len(u), *A.shape) if initial_state is None else initial_state, **options
    )
    return y.mT, last


def delta_equations(
    q, k, v, g, beta, initial_state=None, scale=None, use_qk_l2norm_in_kernel=False, **options
):
    (heads, V), K = v.shape[2:], q.shape[3]

    def step(S, b, t):
        query, key = (x[b, t].repeat_interleave(heads // x.shape[2], 0)[:, None] for x in (q, k))
        if use_qk_l2norm_in_kernel:
            query, key = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        S = g[b, t, :, None, None].exp() * S
        S = S + key.mT @ (beta[b, t, :, None, None] * (v[b, t, :, None] - key @ S))
        return S, (query @ S)[:, 0] * (scale or K**-0.5)

    return over_time(step, v.new_zeros(B, heads, K, V) if initial_state is None else initial_state, **options)


def mamba_arguments(everything, D=18, N=5):
    found = {"u": torch.randn(B, D, T), "delta": torch.rand(B, D, T), "A": -torch.rand(D, N)}
    if not everything:
        return found | {"B": torch.randn(B, N, T), "C": torch.randn(B, N, T)}
    found |= {"B": torch.randn(B, 2, N, T), "C": torch.randn(B, 3, N, T), "z": torch.randn(B, D, T)}
    return found | {"D": torch.randn(D), "delta_bias": torch.randn(D), "initial_state": torch.randn(B, D, N)}


def delta_arguments(everything, heads=4, K=5, V=18):
    q, k = torch.randn(2, B, T, heads // 2 if everything else heads, K) / 3
    found = {"q": q, "k": k, "v": torch.randn(B, T, heads, V), "g": -torch.rand(B, T, heads)}
    return (
        found
        | {"beta": torch.rand(B, T, heads)}
        | ({"initial_state": torch.randn(B, heads, K, V)} if everything else {})
    )


def results(function, arguments, dtype, **options):
    arguments = leaves(arguments, dtype)
    y, last = function(**arguments, **options)
    return with_gradients({"y": y, "last state": last}, arguments)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("everything", [False, True])
def test_selective_scan(everything, backend):
    arguments, options = mamba_arguments(everything), {"delta_softplus": True, **RAGGED} if everything else {}
    expected = results(mamba_equations, arguments, torch.float64, **options)
    for name in ("u", "delta", "B", "C", "z") * everything:
        arguments[name][1, ..., 11:] = torch.nan
    with running_on(backend):
        got = results(selective_scan, arguments, torch.float32, **options, return_last_state=True)
    assert_matches(got, expected)


def test_selective_scan_of_channels_that_are_transposed_in_tiles():
    arguments = mamba_arguments(everything=False, D=48)
    with running_on("cpu"):
        got = results(selective_scan, arguments, torch.float32, return_last_state=True)
    assert_matches(got, results(mamba_equations, arguments, torch.float64))


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("everything", [False, True])
def test_gated_delta_rule(everything, backend):
    arguments = delta_arguments(everything)
    options = {"use_qk_l2norm_in_kernel": True, "scale": 0.3, **RAGGED} if everything else {}
    expected = results(delta_equations, arguments, torch.float64, **options)
    for name in ("q", "k", "v", "g", "beta") * everything:
        arguments[name][1, 11:] = torch.nan
    with running_on(backend):
        got = results(gated_delta_rule, arguments, torch.float32, **options, output_final_state=True)
    assert_matches(got, expected)


def test_half_precision_inputs_get_a_state_of_float32():
    mamba, delta = (leaves(make(False), torch.bfloat16) for make in (mamba_arguments, delta_arguments))
    with running_on("cpu"), torch.autocast("cpu"):
        ours = (
            selective_scan(**mamba, return_last_state=True),
            gated_delta_rule(**delta, output_final_state=True),
        )
    exact = mamba_equations(**leaves(mamba, torch.float64)), delta_equations(**leaves(delta, torch.float64))
    for (y, last), (exact_y, exact_last) in zip(ours, exact, strict=True):
        assert (y.dtype, last.dtype) == (torch.bfloat16, torch.float32)
        assert_matches(y, exact_y, torch.bfloat16)
        assert_matches(last, exact_last)


def test_the_last_state_is_returned_only_on_request():
    assert selective_scan(**mamba_arguments(False)).shape == (B, 18, T)
    assert gated_delta_rule(**delta_arguments(False))[1] is None


@pytest.mark.parametrize(
    ("function", "name", "shape", "message"),
    [
        (selective_scan, "delta", (B, 18, 1), r"delta .* \[2, 18, 1\] and u .* \[2, 18, 27\] disagree in T"),
        (selective_scan, "C", (B, 3, 4, T), r"C .* \[2, 3, 4, 27\] and A .* \[18, 5\] disagree in N"),
        (selective_scan, "B", (B, 4, 5, T), r"groups must divide .* \[2, 18, 27\], B of \[2, 4, 5, 27\]"),
        (selective_scan, "A", (18,), r"A must be \[D, N\], got \[18\]"),
        (selective_scan, "reset", (T, B), r"reset .* \[27, 2\] and u .* disagree in B"),
        (gated_delta_rule, "initial_state", (B, 4, 18, 5), r"\[2, 4, 18, 5\] and q .* disagree in K"),
        (gated_delta_rule, "beta", (B, T, 1), r"beta .* \[2, 27, 1\] and v .* disagree in heads"),
    ],
)
def test_shapes_that_disagree_are_both_named(function, name, shape, message):
    arguments = (mamba_arguments if function is selective_scan else delta_arguments)(True)
    with pytest.raises(ValueError, match=message):
        function(**arguments | {name: torch.zeros(shape)})


def test_a_complex_decay_is_refused():
    with pytest.raises(TypeError, match="A must be of a real"):
        selective_scan(**mamba_arguments(False) | {"A": torch.zeros(18, 5, dtype=torch.complex64)})


def test_transformers_models_give_the_same_loss_and_gradients():
    pytest.importorskip("transformers", minversion="5.27")
    example, tokens = runpy.run_path(ROOT / "examples" / "in_transformers.py"), torch.randint(100, (B, T))
    for model in example["small_models"]():
        parameters = dict(model.named_parameters())
        expected = with_gradients({"logits": model(tokens).logits}, parameters)
        with running_on("cpu"), example["compiled_scans"]():
            got = with_gradients({"logits": model(tokens).logits}, parameters)
        assert_matches(got, expected, tolerance=1e-4)  # both sides are float32
