"""Steps at the edge of what compiles. Each must run where it is expected to, and give the loop's result."""

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.cells import Problem, leaves
from tests.scan.checks import falling_back, problem_of
from tests.scan.checks import scan as any_scan

N = 4  # T, B and H


def scan(*args, **options):
    with running_on("cpu"):
        return any_scan(*args, **options)


def looping_scan(*args, **options):
    with falling_back():
        return any_scan(*args, **options)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v: v)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class ClipsItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v: v.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.2, 0.2))


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        product, positive = a * b, (a > 0).to(a.dtype)
        ctx.mark_non_differentiable(positive)
        ctx.save_for_backward(a, product)
        return product, positive, a + b

    @staticmethod
    def backward(ctx, first, _, third):
        a, product = ctx.saved_tensors
        return first * product + third, 3 * third * a


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.mark_dirty(v)
        return v.mul_(2)

    backward = staticmethod(lambda ctx, gradient: 0.3 * gradient)


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, v: v.sin())
    backward = staticmethod(lambda ctx, gradient: None)


def written_through_a_view(h, x, w):
    y = h + x
    left = y[:, :2]
    y.mul_(2)
    left.add_(w[0, :2])
    return y + left.repeat(1, 2)


def assembled_in_zeros(h, x, w):
    y = torch.zeros(N, N)
    y[:, :2] = h[:, 2:]
    y[:, 3] = x[:, 0]
    y[:, 1:3] += w[1, :2]
    return y


def input_product_used_and_then_changed(h, x, w):
    a = x @ w
    y = h + a
    a += 1
    return y * a


def constant_changed_through_a_view(h, x, w):
    y = torch.ones(N, N)
    view = y[:, :2]
    y += h
    return y * view.repeat(1, 2) + x


def changed_under_no_grad(h, x, w):
    y = h + x
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y


def changed_through_data(h, x, w):
    y = h + x
    y.data.mul_(0.5)
    return y


def changed_through_detach(h, x, w):
    y = h + x
    y.detach().add_(h.detach())
    return y


def assigned_by_a_mask(h, x, w):
    y = h + x
    y[y > 0.5] = 0.0
    return y


def product_under_no_grad(h, x, w):
    with torch.no_grad():
        gate = (h @ w + x @ w.t()).sigmoid()
    return gate * (h @ w + x)


STEPS = {
    **{
        step.__name__: step
        for step in (
            written_through_a_view,
            assembled_in_zeros,
            input_product_used_and_then_changed,
            constant_changed_through_a_view,
            changed_under_no_grad,
            changed_through_data,
            changed_through_detach,
            assigned_by_a_mask,
            product_under_no_grad,
        )
    },
    "function_returns_its_input": lambda h, x, w: Reverse.apply(h) * h + Reverse.apply(x),
    "function_of_a_function": lambda h, x, w: ClipsItsGradient.apply(Reverse.apply(h * x)) + h,
    "function_used_twice": lambda h, x, w: ClipsItsGradient.apply(h) * x + ClipsItsGradient.apply(h),
    "function_of_a_weight": lambda h, x, w: h @ ClipsItsGradient.apply(w) + x,
    "function_of_one_column": lambda h, x, w: ClipsItsGradient.apply(x[:, :1]) * h + x,
    "function_of_a_slice": lambda h, x, w: ClipsItsGradient.apply(h + x)[:, 1:3].repeat(1, 2),
    "function_with_three_results": lambda h, x, w: sum(TwoResults.apply(h, x)),
    "function_with_unused_results": lambda h, x, w: TwoResults.apply(h + x, w[0])[2],
    "function_in_place": lambda h, x, w: InPlace.apply(h + x),
    "function_without_a_gradient": lambda h, x, w: NoGradient.apply(h) + h * x,
    "detached_and_plain_weight": lambda h, x, w: h @ w.detach() + x @ w + h.data,
    "weight_as_matrix_and_as_rows": lambda h, x, w: h @ w + w * x + w[0] + w[:, :1] + w.t(),
    "weight_and_its_transpose": lambda h, x, w: (h @ w).sin() @ w.t() + x @ (w - w.t()),
    "state_on_the_right": lambda h, x, w: (w @ h.t()).t() + x,
    "rows_times_a_weight": lambda h, x, w: (w + x) @ w + h,
    "matrix_for_each_row": lambda h, x, w: torch.bmm(h.view(N, 2, 2), w.view(N, 2, 2)).view(N, N) + x,
    "outer_product": lambda h, x, w: (h[:, :, None] * x[:, None, :]).sin().sum(1),
    "matrix_times_vector": lambda h, x, w: (h @ w[0])[:, None] * x,
    "expanded_weight": lambda h, x, w: h @ w[:1].expand(N, N) + x,
    "addmm_with_factors": lambda h, x, w: torch.addmm(x, h, w, beta=0.5, alpha=-2),
    "row_number": lambda h, x, w: h * torch.arange(N).unsqueeze(1) + x * torch.eye(N),
    "every_other_column": lambda h, x, w: torch.stack([h[:, 1::2], x[:, ::2] * h[:, ::2]], -1).flatten(1),
    "flip_and_roll": lambda h, x, w: h.flip(1) * x.roll(1, 1) + h.roll(-1, -1),
    "pad": lambda h, x, w: F.pad(h[:, 1:], (0, 1), value=0.5) + x,
    "glu_and_prelu": lambda h, x, w: F.prelu(F.glu(torch.cat([h, x], 1)), w[0]),
    "group_norm": lambda h, x, w: F.group_norm(h + x, 2, w[0], w[1], 0.1),
    "norms": lambda h, x, w: F.normalize(h + x) + h.norm(1, 1, True) * (h * x).std(1, keepdim=True),
    "sum_of_a_broadcast": lambda h, x, w: 0.1 * w[0, 0] * h[:, :1].expand(N, N).sum(1, True) + x,
    "count_of_positives": lambda h, x, w: h * (h > 0).sum(1, keepdim=True) + x,
    "integer_cast": lambda h, x, w: h - (3 * h).long() + x,
    "integer_arithmetic": lambda h, x, w: h * ((h > 0).int() + (x > 0).int()) + x,
    "bool_arithmetic": lambda h, x, w: h * ((h > 0) + (x > 0)) + x * ((h > 0) * (x < 0)),
    "bool_plus_true": lambda h, x, w: h * ((h > 0) + True) + x,
    "rounded_to_half": lambda h, x, w: (h + x).bfloat16().float(),
    "filled_with_a_parameter": lambda h, x, w: h.masked_fill(x > 0, w[0, 0]) + (h * 1).fill_(w[1, 1]),
    "remainder": lambda h, x, w: (h + x) % 0.7 + torch.div(h, 0.3, rounding_mode="floor"),
    "infinite_bound": lambda h, x, w: h.clamp(-torch.inf, 0.5) + h.masked_fill(x > 0, -torch.inf).exp(),
    "any_op_on_the_input": lambda h, x, w: h * (x @ w).softmax(1).cumsum(1) + x.sort(1).values,
    "convolution_of_the_input": lambda h, x, w: h + F.conv1d(x[:, None], w[:1, None, :3], padding=1)[:, 0],
    "out_argument": lambda h, x, w: h + torch.mul(h.detach(), x.detach(), out=torch.empty(N, N)),
    "constant_state": lambda h, x, w: w * 1,
}
LOOPED = (
    "constant_changed_through_a_view",
    "changed_under_no_grad",
    "changed_through_data",
    "changed_through_detach",
    "function_of_a_weight",
    "function_in_place",
    "integer_cast",
    "rounded_to_half",
    "out_argument",
)


@pytest.mark.parametrize("options", [{}, {"lengths": [4, 2, 0, 3], "reverse": True, "bptt_steps": 3}])
@pytest.mark.parametrize("name", STEPS)
def test_step(name, options):
    def step(h, x):
        new = STEPS[name](h, x, w).tanh()
        return new, new + h

    w = torch.randn(N, N, requires_grad=True)
    run = looping_scan if name in LOOPED else scan
    oracle.assert_matches_loop(run, problem_of(step, {"w": w}, T=N, B=N, H=N), **options)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)], ids=str)
def test_state_that_is_not_a_row(shape):
    state, inputs = leaves((torch.randn(N, *shape), torch.randn(N, N, *shape)), torch.float32)
    problem = Problem(lambda h, x: (h.sin() * x + 1, h), state, inputs, {})
    oracle.assert_matches_loop(scan, problem, lengths=[4, 2, 0, 3], clip_threshold=0.5)


def test_tokens_with_padding_that_is_no_index():
    table, tokens = torch.randn(9, 5, requires_grad=True), torch.randint(9, (4, 3))
    tokens[2:, 1] = -100
    problem = problem_of(lambda h, x: (torch.tanh(h + F.embedding(x, table)), h), {"table": table})
    oracle.assert_matches_loop(scan, problem._replace(inputs=tokens), lengths=[4, 2, 4])


def test_integers_beyond_float32_are_compared_exactly():
    ids = 2**24 + torch.randint(2, (4, 3, 1))
    problem = problem_of(lambda h, x: (torch.where(x == 2**24, h.sin(), -h), h))
    oracle.assert_matches_loop(scan, problem._replace(inputs=ids))


LARGE = 2**24 + 1
# Each takes a mask of the state and integers from outside. With it is whether float32 holds it exactly.
ON_INTEGERS = {
    "product": (lambda on, n: on.long() * LARGE - (LARGE - 1), False),
    "sum": (lambda on, n: (on.long() * 2**23).sum(1, True) + 1 - (on.long() * 2**23).sum(1, True), False),
    "power": (lambda on, n: (on.long() + 4098) ** 2 - 4098**2, False),
    "in_place": (lambda on, n: on.long().add_(LARGE).sub_(LARGE), False),
    "large_input": (lambda on, n: on + (n + LARGE) - LARGE, False),
    "comparison": (lambda on, n: torch.where(on, n + LARGE, 0) == LARGE, False),
    "small_input": (lambda on, n: (on + n) * n - 1, True),
    "chosen": (lambda on, n: on * (n + LARGE) > on.sum(1, True), True),
    "filled": (lambda on, n: torch.full_like(on, 3, dtype=torch.int64) + on, True),
}


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integers_are_exact(name):
    formula, compiles = ON_INTEGERS[name]

    def step(h, inputs):
        h = torch.tanh(h + inputs[0])
        return h, formula(h > 0, inputs[1]).float()

    arguments = step, torch.zeros(3, 5), (torch.randn(4, 3, 5), torch.randint(-2, 2, (4, 3, 5)))
    assert torch.equal((scan if compiles else looping_scan)(*arguments)[1], oracle.loop(*arguments)[1])


@pytest.mark.parametrize("options", [{}, {"grad_window": (1, 3)}])
@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_gradient_that_is_scaled_by_the_ids_of_each_step(look_up, options):
    def step(h, ids):
        rows = look_up(ids, table, scale_grad_by_freq=True)
        return torch.tanh(h + rows.view(h.shape)), h

    table = torch.randn(3, 5, requires_grad=True)
    problem = problem_of(step, {"table": table})._replace(inputs=torch.randint(3, (4, 3, 1)))
    oracle.assert_matches_loop(scan, problem, lengths=[4, 4, 4], **options)


@pytest.mark.parametrize("backend", ["cpu", "reference", "auto"])
def test_gradient_that_is_scaled_by_the_ids_refuses_padding(backend):
    class Cell(fusedrnn.Embedding):
        def forward(self, ids, h):
            if backend == "auto":
                seen.append(0)
            return torch.tanh(h + super().forward(ids[:, 0]))

    layer, seen = fusedrnn.Recurrent(Cell(3, 5, scale_grad_by_freq=True)), []
    with fusedrnn.use_backend(backend), pytest.raises(ValueError, match="would count the padding"):
        layer(torch.randint(3, (4, 3, 1)), torch.zeros(3, 5), lengths=[4, 1, 2])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", [{}, {"bptt_steps": 3}, {"lengths": [4, 1, 2], "reverse": True}])
@pytest.mark.parametrize("wanted", ["first", "input", "weight"])
def test_result_requires_a_gradient_only_if_the_loops_does(wanted, options, backend):
    def step(state, x):
        first, second, third = state  # a gradient takes two steps to reach the third
        with torch.no_grad():
            gate = third.sigmoid()
        outputs = third.detach(), gate, (first > 0).float(), x.cumsum(1), x.detach() @ w, third * 2
        return (x.detach().sin(), first + 1, second + Reverse.apply(x)), outputs

    def cut_loop(step, state, inputs, bptt_steps=None):
        """The oracle would join each state to the one before, in case a row had ended."""
        outputs = []
        for t, x in enumerate(inputs):
            state, y = step([s.detach() for s in state] if t == bptt_steps else state, x)
            outputs.append(y)
        return state, [*map(torch.stack, zip(*outputs, strict=True))]

    def needs(run):
        state, outputs = run(step, (first, zeros, zeros), x, **options)
        return [result.requires_grad for result in (*state, *outputs)]

    zeros, first, x, w = torch.zeros(3, 5), torch.randn(3, 5), torch.randn(4, 3, 5), torch.randn(5, 5)
    {"first": first, "input": x, "weight": w}[wanted].requires_grad_()
    with running_on(backend):
        got = needs(any_scan)
    assert any(got) and not any(got[3:6])
    assert got == needs(oracle.loop if "lengths" in options else cut_loop)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", [{"clip_threshold": 1.0}, {"grad_window": (1, 3)}])
def test_limits_leave_a_detached_result_detached(options, backend):
    _, h, x, _ = problem_of(None)
    with running_on(backend):
        state, outputs = any_scan(
            lambda s, x: ((s[0] + x, s[0].detach()), (s[0], s[1])), (h, h.detach()), x, **options
        )
    assert [each.requires_grad for each in (*state, outputs[0])] == [True, False, True]


def test_step_that_closes_over_its_first_state_and_its_inputs():
    problem = problem_of(lambda h, x: (torch.tanh(h * problem.state + x * problem.inputs[0]), h))
    oracle.assert_matches_loop(scan, problem)


def test_step_that_changes_its_state_in_place():
    problem = problem_of(lambda h, x: (h.mul_(0.5).add_(x), h.clone()))
    expected = oracle.run(oracle.loop, problem._replace(step=lambda h, x: (0.5 * h + x,) * 2))
    assert_matches(oracle.run(scan, problem), expected)


@pytest.mark.parametrize("result", [0, 1], ids=["state", "output"])
def test_result_that_the_loss_leaves_out_sends_back_no_nan(result):
    """The root of a rectified state has an infinite slope, but autograd never visits an unused result."""

    def step(state, x):
        h = torch.tanh(state[0] + x)
        root = (h * (h > 0)).sqrt()
        return ((h, root), h) if result == 0 else ((h, h), root)

    _, h, x, _ = problem_of(step)
    got, expected = (
        torch.autograd.grad(run(step, (h, h), x)[0][0].sum(), x)[0] for run in (scan, oracle.plain_loop)
    )
    assert_matches(got, expected)


@pytest.mark.parametrize("options", [{"lengths": [4, 2, 1]}, {"lengths": [4, 2, 1], "reverse": True}])
def test_finished_row_does_not_divide_by_a_zero_state(options):
    w = torch.randn(5, 5, requires_grad=True)

    def step(h, x):
        h = torch.tanh((h / h.square().sum(1, keepdim=True).sqrt()) @ w + x)
        return h, h

    oracle.assert_matches_loop(scan, problem_of(step, {"w": w}), **options)


def test_steps_outside_the_window_send_back_nothing():
    w = torch.randn(5, 5, requires_grad=True)
    step, state, inputs, _ = problem_of(lambda h, x: (torch.tanh(h + (x @ w).sin() @ w), h))
    inputs.data[3] = torch.nan
    _, outputs = scan(step, state, inputs, grad_window=(0, 3))
    _, expected = oracle.plain_loop(step, state, inputs[:3])
    assert_matches(*(torch.autograd.grad(y.sum(), w)[0] for y in (outputs[:3], expected)))
