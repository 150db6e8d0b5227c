"""Corners where a step could fall back for no reason, or compile to the wrong thing."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from fusedrnn.compiler import expressions, graph_text
from fusedrnn.compiler.capture import signatures
from fusedrnn.compiler.capture.record import record
from fusedrnn.compiler.step import compile_step
from tests.helpers.backends import running_on
from tests.scan import oracle
from tests.scan.checks import falling_back, problem_of, scan
from tests.scan.test_unusual_steps import ClipsItsGradient, InPlace, N, assigned_by_a_mask


class SpikeByMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        spikes = torch.zeros_like(v)
        spikes[v > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 1] = 0
        return gradient


class CastsItsInput(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v: 2 * v.float())
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


class EnablesGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        with torch.enable_grad():
            return v.detach().sin()

    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class ReturnsFromAList(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v, values: values[0])
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


def function_of_a_tensor_made_under_no_grad(h, x, w):
    with torch.no_grad():
        y = 0.5 * x
    y += h
    return ClipsItsGradient.apply(y)


def function_of_a_sum_into_zeros(h, x, w):
    y = torch.zeros(N, N)
    y.add_(h * x)
    return ClipsItsGradient.apply(y)


def function_casts_the_result_of_another(h, x, w):
    y = ClipsItsGradient.apply(h + x)
    return y * h + CastsItsInput.apply(y)


def shape_changed_in_place(h, x, w):
    y = h + x
    y.unsqueeze_(2)
    return (y / y.shape[-1]).reshape(N, N)


COMPILES = {
    "variable_detaches": lambda h, x, w: torch.autograd.Variable(h) * x + h,
    "spike_by_mask": lambda h, x, w: SpikeByMask.apply(h + x) + h,
    "assigned_by_a_mask": assigned_by_a_mask,
    "function_casts_the_result_of_another": function_casts_the_result_of_another,
    "function_of_a_tensor_made_under_no_grad": function_of_a_tensor_made_under_no_grad,
    "function_of_a_sum_into_zeros": function_of_a_sum_into_zeros,
    "vectors_as_columns": lambda h, x, w: (w @ x.T + w.T @ h.T).T,
    "norm_with_a_dtype": lambda h, x, w: x * torch.linalg.vector_norm(h, 2, 1, True, dtype=torch.float32),
}
FALLS_BACK = {
    "function_enables_grad": lambda h, x, w: EnablesGrad.apply(h + x),
    "function_returns_what_it_did_not_make": lambda h, x, w: ReturnsFromAList.apply(h, [(h * x).detach()]),
    "function_in_place_on_another": lambda h, x, w: InPlace.apply(ClipsItsGradient.apply(h + x)),
    "sum_as_a_bool": lambda h, x, w: h + x * (h > 0).sum(1, True, dtype=torch.bool),
    "bools_filled_with_two": lambda h, x, w: h * (h > 0).masked_fill(x > 0, 2) + x,
    "bools_padded_with_two": lambda h, x, w: h * F.pad(h[:, 1:] > 0, (0, 1), value=2) + x,
    "integers_filled_with_a_float": lambda h, x, w: h * (h > 0).long().fill_(torch.tensor(1.5)) + x,
    "shape_changed_in_place": shape_changed_in_place,
    "second_result_of_an_op": lambda h, x, w: x + torch.native_layer_norm(h, [N], None, None, 0.1)[1],
    "bytes_that_wrap_around": lambda h, x, w: h + 0.01 * ((h > 0).byte() - (x > 0).byte()),
}


def problem_with(formula):
    def step(h, x):
        new = formula(h, x, w).tanh()
        return new, new + h

    w = torch.randn(N, N, requires_grad=True)
    return problem_of(step, {"w": w}, T=N, B=N, H=N)


@pytest.mark.parametrize("name", COMPILES)
def test_step_compiles(name):
    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem_with(COMPILES[name]))


@pytest.mark.parametrize("name", FALLS_BACK)
def test_step_falls_back(name):
    with falling_back():
        oracle.assert_matches_loop(scan, problem_with(FALLS_BACK[name]))


def test_erfc_keeps_its_relative_accuracy():
    x = torch.linspace(-3, 9, 200)[None]
    with running_on("cpu"):
        got, _ = scan(lambda h, _: (h.erfc(), None), x, x[None])
    torch.testing.assert_close(got.double(), x.double().erfc(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("call", [("cuda",), ("to", "cuda:7"), ("to", 7)], ids=str)
def test_move_to_a_gpu_is_traced_without_one(call):
    name, *arguments = call
    spec = signatures.Spec((2,), (1,), torch.float32)
    signature, _ = signatures.signature_of(
        getattr(torch.Tensor, name), (torch.ones(2), *arguments), {}, lambda _: spec
    )
    assert signature.error is None and signature.outputs[0].spec == spec


def test_threads_that_meet_a_call_together_share_its_signature():
    """With one each, a thread's two records of a step would differ, and the step would fall back."""
    both_missed, try_on_dummies = threading.Barrier(2, timeout=60), signatures._try_on_dummies

    def try_together(*arguments):
        both_missed.wait()
        try_on_dummies(*arguments)

    def new_function():
        pass

    with mock.patch.object(signatures, "_try_on_dummies", try_together), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: signatures.signature_of(new_function, (), {}, None)[0], range(2))
    assert first is second


def test_one_thread_at_a_time_makes_an_expression():
    """Two threads could otherwise both miss it, and one of them would later get a second, unequal copy."""
    with ThreadPoolExecutor(1) as pool:
        with expressions._making:
            made = pool.submit(expressions.constant, 0.123)
            assert wait([made], timeout=0.05).not_done
        assert made.result() is expressions.constant(0.123)


@pytest.mark.parametrize("kind", ["state", "step", "matrix"])
def test_stored_graph_that_would_read_past_a_tensor_is_refused(kind):
    w, (_, h, x, _) = torch.randn(5, 5, requires_grad=True), problem_of(None)
    recorded, _ = record(lambda states, inputs: [states[0] @ w + inputs[0]], [h], [x], False)
    content = json.loads(compile_step(recorded).graph)
    graph_text.from_text(json.dumps(content))
    next(input for input in content["inputs"] if input[0] == kind)[1] -= 1
    with pytest.raises(RuntimeError, match="damaged"):
        graph_text.from_text(json.dumps(content))


def transposed_back_and_changed_in_place(h, x, w):
    columns = (x @ w).view(N, 2, 2).transpose(1, 2)
    product = columns.reshape(N, N) @ w
    flat = columns.flatten(1)
    flat += h
    return product + flat * (columns * h.view(N, 2, 2)).flatten(1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_copy_that_only_the_strides_call_for():
    oracle.assert_matches_loop(scan, problem_with(transposed_back_and_changed_in_place))


@pytest.mark.parametrize(
    "formula",
    [
        lambda h, x, w: torch.cat(h.tensor_split(torch.tensor([1]), 1)[::-1], 1) + x,
        lambda h, x, w: torch.add(h, x, alpha=torch.tensor(3.0)),
    ],
    ids=["tensor_split", "alpha"],
)
def test_tensor_that_stands_for_a_number(formula):
    with falling_back():
        oracle.assert_matches_loop(scan, problem_with(formula))


def test_constant_index_that_is_a_tensor():
    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem_with(lambda h, x, w: h[:, torch.tensor(2), None] * x))


def test_product_that_the_step_keeps_out_of_autocast():
    def formula(h, x, w):
        with torch.autocast("cpu", enabled=False):
            return h + (x @ w).cumsum(1)

    problem = problem_with(formula)
    with falling_back(), torch.autocast("cpu"):
        got = scan(*problem[:3])[1]
    torch.testing.assert_close(got, oracle.loop(*problem[:3])[1])


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(N, N))

    def forward(self, x, h):
        with torch.no_grad():
            gate = x.softmax(1)
        return ClipsItsGradient.apply(gate * h @ self.weight.tanh() + x).tanh()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_exported_program_has_gradients_whatever_mode_it_was_exported_in(mode):
    layer, x, h = fusedrnn.Recurrent(Gated()), torch.randn(5, 3, N), torch.randn(3, N)
    with mode(), fusedrnn.use_backend("cpu"):
        exported = torch.export.export(layer, (x, h)).module()
    with torch.no_grad():
        assert not exported(x, h)[0].requires_grad
    sources = {"x": x.requires_grad_(), "h": h.requires_grad_()}
    got, expected = (
        oracle.with_gradients({"output": each(x, h)[0]}, sources | dict(each.named_parameters()))
        for each in (exported, layer)
    )
    torch.testing.assert_close(got, expected)
