"""Natural gradient against Kaldi's numbers, and against rows that a plain loop collects."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from fusedrnn.optim import NaturalGradient
from fusedrnn.optim.preconditioner import Preconditioner
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.helpers.kaldi import KaldiNetwork, kaldi_case

WITH_LSTM = ["fast", "fast_low_rank", "split"]
FILES = [("affine", "reference"), ("affine_short_history", "reference")]
FILES += [(name, backend) for name in WITH_LSTM for backend in OURS]


@pytest.mark.parametrize("name, backend", FILES)
def test_kaldi_takes_the_same_steps(name, backend):
    case = kaldi_case(f"natural_gradient_{name}")
    dtype, tolerance = (torch.float64, case["tolerance"]) if backend == "reference" else (torch.float32, 1e-4)
    expected = {step["step"]: step["params"] for step in case["expected"]["steps"]}
    options = case["components"][0]["natural_gradient"] if name == "affine_short_history" else {}
    if name == "split":
        options = {"rank_peephole": 2}
    limits = {each["members"][0][0]: each["max_change"] or None for each in case["components"]}
    kaldi = case["optimizer"]
    with running_on(backend) as device:
        network = KaldiNetwork(case).to(device, dtype)
        named = network.kaldi_parameters()
        groups = fusedrnn.optim.components(network, per_gate=name == "split")
        for group in groups:
            group["max_change"] = next(limits[key] for key in limits if named[key] is group["params"][0])
        rate, overall = kaldi["lr"] * (1 - kaldi["momentum"]), kaldi["max_param_change"] or None
        optimizer = fusedrnn.optim.SGD(groups, rate, kaldi["momentum"], global_max_change=overall)
        NaturalGradient(network, **options)
        for step, batch in enumerate(case["batches"][: 2 if backend == "triton" else None], 1):
            optimizer.zero_grad()
            network(torch.tensor(batch["input"], dtype=dtype, device=device), batch["labels"])[0].backward()
            optimizer.step()
            for key, values in expected.get(step, {}).items():
                want = torch.tensor(values, dtype=torch.float64)
                error = (named[key].detach().cpu() - want).abs().max() / want.abs().max().clamp(min=1)
                assert error <= tolerance, f"{key} after step {step}: {error:.1e}"


def test_the_estimate_finds_a_covariance_and_inverts_it():
    width, alpha = 12, 4.0
    turn = torch.linalg.qr(torch.randn(width, width, dtype=torch.float64)).Q
    variances = torch.tensor([400.0, 100, 25] + [1] * 9, dtype=torch.float64)
    rows = torch.linalg.qr(torch.randn(50, width, dtype=torch.float64)).Q * (50 * variances).sqrt() @ turn
    preconditioner = Preconditioner(1, width, 3, 1, 10, alpha)
    for _ in range(30):
        got = preconditioner(rows[None])[0]
    covariance = rows.T @ rows / 50
    expected = rows @ (covariance + alpha * covariance.trace() / width * torch.eye(width)).inverse()
    assert_matches(got, expected * rows.norm() / expected.norm(), tolerance=1e-6)


def rows_of_a_loop(lstm, suffix, x, lengths, window, upstream):
    """One direction, sequence by sequence: for each live row, what each component met and its gradient."""
    w = {name.removesuffix(suffix): p for name, p in lstm.named_parameters() if name.endswith(suffix)}
    steps = []
    for b, length in enumerate(lengths):
        r, c = x.new_zeros(lstm.proj_size), x.new_zeros(lstm.hidden_size)
        for t in range(length)[:: -1 if "reverse" in suffix else 1]:
            with torch.set_grad_enabled(t in window):
                a = w["weight_ih"] @ x[t, b] + w["weight_hh"] @ r + w["bias_ih"] + w["bias_hh"]
                (a_i, a_f, a_g, a_o), (w_i, w_f, w_o) = a.chunk(4), w["peephole"]
                new = (a_f + w_f * c).sigmoid() * c + (a_i + w_i * c).sigmoid() * a_g.tanh()
                m = (a_o + w_o * new).sigmoid() * new.tanh()
                y = w["weight_hr"] @ m
            if t in window:
                steps.append(
                    (F.pad(torch.cat([x[t, b], r]), (0, 1), value=1), m, c, new, a, y, upstream[t, b])
                )
            r, c = y, new
    *seen, gates, outputs, upstream = zip(*steps, strict=True)
    grads = torch.autograd.grad(outputs, gates + outputs, upstream)
    return [torch.stack(each).detach() for each in (*seen, grads[: len(steps)], grads[len(steps) :])]


def expected_gradients(lstm, suffix, rows, limit):
    inputs, hidden, read, written, gates, outputs = rows

    def fresh(x, rank, history=2000):
        return Preconditioner(1, x.shape[1], rank, 4, history, 4.0)(x[None])[0]

    def affine(x, g, fan_in):
        x, g = fresh(x, min(20, math.ceil(fan_in / 2))), fresh(g, min(80, math.ceil(g.shape[1] / 2)))
        return g.T @ x * min(1, limit * len(x) / (x.norm(dim=1) * g.norm(dim=1)).sum())

    split = lstm.clip_mode != "joint"
    whole = torch.cat([affine(inputs, g, inputs.shape[1] - 1) for g in gates.chunk(4 if split else 1, 1)])
    i, f, _, o = gates.chunk(4, 1)
    peephole = torch.stack([(fresh(x, 8) if split else x).sum(0) for x in (i * read, f * read, o * written)])
    found = {
        "weight_ih": whole[:, : lstm.input_size],
        "weight_hh": whole[:, lstm.input_size : -1],
        "bias_ih": whole[:, -1],
        "bias_hh": whole[:, -1],
        "weight_hr": affine(hidden, outputs, lstm.hidden_size),
        "peephole": peephole if split else fresh(peephole, 20, 1000),
    }
    return {name + suffix: value for name, value in found.items()}


CASES = {
    "whole": ("joint", [6] * 5, (0, 6), (), None),
    "lengths-window-limit": ("split", [6, 0, 3, 5, 6], (1, 5), (), 0.05),
    "frozen": ("joint", [4, 6, 1, 6, 5], (2, 6), ("weight_ih", "bias_hh", "weight_hr_l0_reverse"), 0.05),
}


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("mode, lengths, window, frozen, limit", CASES.values(), ids=CASES)
def test_a_bidirectional_layer_is_preconditioned_on_its_live_rows(
    backend, mode, lengths, window, frozen, limit
):
    options = {"bidirectional": True, "proj_size": 2, "peephole": True, "clip_threshold": 1e9}
    lstm = fusedrnn.LSTM(3, 4, clip_mode=mode, **options)
    for weight in lstm.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    x, upstream = torch.randn(6, 5, 3), torch.randn(6, 5, 4)
    x[torch.arange(6)[:, None] >= torch.tensor(lengths)] = torch.nan
    oracle, expected = copy.deepcopy(lstm).double(), {}
    for suffix, part in zip(("_l0", "_l0_reverse"), upstream.double().chunk(2, 2), strict=True):
        rows = rows_of_a_loop(oracle, suffix, x.double(), lengths, range(*window), part)
        expected |= expected_gradients(oracle, suffix, rows, limit or math.inf)
    for name, weight in lstm.named_parameters():
        if name.startswith(frozen):
            weight.requires_grad, expected[name] = False, None

    def input_gradient():
        lstm.zero_grad()
        source = x.to(device, copy=True).requires_grad_()
        given = None if min(lengths) == 6 else lengths
        lstm(source, lengths=given, grad_window=window)[0].backward(upstream.to(device))
        return source.grad

    with running_on(backend) as device:
        lstm.to(device)
        plain = input_gradient()
        NaturalGradient(lstm, max_change_per_sample=limit and limit / 2, lr=0.5)
        assert_matches(input_gradient(), plain)
    assert_matches({name: weight.grad for name, weight in lstm.named_parameters()}, expected, tolerance=1e-4)


MODULES = {
    "stack": lambda: fusedrnn.LSTM(3, 4, 2, bias=False, recurrent_dropout=0.3, bptt_steps=2, peephole=True),
    "delayed": lambda: fusedrnn.LSTMP(3, 4, 2, 1, delay=2, clip_mode="value", clip_threshold=0.3),
    "cell": lambda: fusedrnn.LSTMCell(3, 4, peephole=True),
}


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_endless_smoothing_gives_the_plain_gradient(backend, make):
    module, x = make(), torch.randn(5, 3, 3)

    def gradients():
        module.zero_grad()
        torch.manual_seed(1)
        if isinstance(module, fusedrnn.LSTMCell):
            output = module(x[1], module(x[0]))[0]
        else:
            output = module(x, lengths=[5, 2, 4], grad_window=(1, None))[0]
        output.sin().sum().backward()
        return {name: weight.grad for name, weight in module.named_parameters()}

    with running_on(backend) as device:
        module, x = module.to(device), x.to(device)
        plain = gradients()
        natural = NaturalGradient(module, alpha=1e12)
        assert_matches(gradients(), plain)
    calls = {each["calls"] for each in natural.state_dict().values()}
    assert calls == {2 if isinstance(module, fusedrnn.LSTMCell) else 1}


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_each_product_of_a_gru_or_an_rnn_is_preconditioned(backend, kind):
    layer, lengths = getattr(fusedrnn, kind)(3, 4), [5, 2, 4]
    x, upstream = torch.randn(5, 3, 3), torch.randn(5, 3, 4)
    w = {
        name.removesuffix("_l0"): p.detach().double().requires_grad_() for name, p in layer.named_parameters()
    }
    steps = []
    for b, length in enumerate(lengths):
        h = torch.zeros(4, dtype=torch.float64)
        for t in range(length):
            a, q = w["weight_ih"] @ x[t, b].double() + w["bias_ih"], w["weight_hh"] @ h + w["bias_hh"]
            new = (a + q).tanh()
            if kind == "GRU":
                reset, update = (a + q)[:8].sigmoid().chunk(2)
                new = torch.lerp((a[8:] + reset * q[8:]).tanh(), h, update)
            steps.append((x[t, b].double(), h.detach(), a, q, new, upstream[t, b].double()))
            h = new
    inputs, states, a, q, outputs, given = zip(*steps, strict=True)
    grad_a, grad_q = torch.stack(torch.autograd.grad(outputs, a + q, given)).chunk(2)

    def affine(rows, g):
        ranks = math.ceil(rows.shape[1] / 2), math.ceil(g.shape[1] / 2)
        rows = F.pad(rows, (0, 1), value=1)
        rows, g = (
            Preconditioner(1, y.shape[1], k, 4, 2000, 4.0)(y[None])[0]
            for y, k in zip((rows, g), ranks, strict=True)
        )
        return (g.T @ rows)[:, :-1], (g.T @ rows)[:, -1]

    if kind == "GRU":
        (weight_ih, bias_ih), (weight_hh, bias_hh) = (
            affine(torch.stack(inputs), grad_a),
            affine(torch.stack(states), grad_q),
        )
    else:
        both, bias_ih = affine(torch.cat([torch.stack(inputs), torch.stack(states)], 1), grad_a)
        (weight_ih, weight_hh), bias_hh = both.split([3, 4], 1), bias_ih
    with running_on(backend) as device:
        NaturalGradient(layer.to(device))
        layer(x.to(device), lengths=lengths)[0].backward(upstream.to(device))
    got = dict(enumerate(p.grad for p in layer.parameters()))
    assert_matches(got, dict(enumerate([weight_ih, weight_hh, bias_ih, bias_hh])), tolerance=1e-4)
