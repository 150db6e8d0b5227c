"""Nests, states of integers and bools, inputs that all rows share, and calls with no batch or no steps."""

import collections
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_structure

import fusedrnn
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import forms, oracle
from tests.scan.cells import Problem
from tests.scan.checks import falling_back, scan
from tests.scan.test_cells import OPTIONS

KINDS = pytest.mark.parametrize("kind", forms.BATCHED + forms.UNBATCHED, ids=lambda kind: kind.__name__)


def assert_equals_loop(kind, backend, options):
    loop, options = oracle.loop, options | {"length": 5}
    if kind in forms.UNBATCHED:
        loop = forms.unbatched_loop
        options |= {"lengths": options["lengths"][1:2]} if "lengths" in options else {}
        options |= {"reset": options["reset"][:, 1]} if "reset" in options else {}
    problem = forms.build(kind, torch.float64)
    expected = oracle.run(loop, problem, **options)
    with running_on(backend) as device:
        got = oracle.run(scan, forms.build(kind, device=device), **options)
    assert_matches(got, expected)
    for name, tensor in expected.items():
        assert got[name].dtype == (torch.float32 if tensor.is_floating_point() else tensor.dtype)


@KINDS
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_with_each_option(kind, backend):
    for options in ({}, *OPTIONS.values()):
        assert_equals_loop(kind, backend, options)


@KINDS
def test_on_triton(kind):
    for options in ({}, OPTIONS["all"], OPTIONS["all_reverse"] | {"clip_mode": "value"}):
        assert_equals_loop(kind, "triton", options)


@KINDS
def test_no_steps(kind):
    step, state, inputs, _ = forms.build(kind, T=0)
    last, outputs = scan(step, state, inputs, length=0, reverse=True)
    step, some_state, inputs, _ = forms.build(kind)
    with fusedrnn.use_backend("reference"):
        _, some = scan(step, some_state, inputs, length=5)
    assert tree_structure(outputs) == tree_structure(some)
    assert_matches(oracle.named("state", last), oracle.named("state", state))
    for x, y in zip(oracle.tensors_of(outputs), oracle.tensors_of(some), strict=True):
        assert (x.shape, x.dtype, x.requires_grad) == ((0, *y.shape[1:]), y.dtype, y.requires_grad)


def test_no_steps_have_no_side_effects():
    seen = []
    with pytest.raises(ValueError, match="no steps.*side effect"):
        scan(lambda h, x: (h, seen.append(h)), torch.zeros(3, 2), None, length=0)
    last, _ = scan(lambda h, x: (h + x, h), torch.ones(3), torch.zeros(0, 3), lengths=[0, 0, 0])
    assert not seen and last.tolist() == [1, 1, 1]


def test_results_keep_their_nests_and_types():
    step, state, inputs, _ = forms.build(forms.nests)
    with running_on("cpu"):
        last, outputs = scan(step, state, inputs)
    assert tree_structure(last) == tree_structure(state)
    assert tree_structure(outputs) == tree_structure({"v": [0, None], "pair": forms.Membrane(0, ())})


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, lambda **x: collections.defaultdict(int, x)])
def test_step_may_change_the_containers_that_it_is_given(kind):
    def step(state, x):
        state["sums"][0] = state["sums"][0] + x.pop("x")
        return state, None

    state, x = kind(sums=[first := torch.zeros(3)]), torch.randn(5, 3)
    with running_on("cpu"):
        last, _ = scan(step, state, {"x": x})
    assert type(last) is type(state) and state["sums"][0] is first
    assert_matches(last["sums"][0], x.sum(0))


def test_times_in_float64_leave_the_state_in_float32():
    def step(h, t):
        return h + torch.sin(t) * torch.cos(h), h

    h, times = torch.randn(3, 4), 1e9 + torch.arange(5, dtype=torch.float64)
    with running_on("cpu"):
        got = scan(step, h, times)
    assert got[1].dtype == torch.float32
    assert_matches(got[1], oracle.plain_loop(step, h, times)[1])


def test_shared_input_as_an_index():
    def step(h, t):
        h = torch.tanh(h * table[0, t] + table[:, t - 5] + table[t % 3, t, None, 1:2])
        return h, h

    table, h = torch.randn(3, 5, 4, requires_grad=True), torch.randn(3, 4)
    problem = Problem(step, h, torch.arange(5), {"table": table})
    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem)

    rows = torch.zeros(5, 3, 4)
    with falling_back():
        scan(lambda h, t: (h + rows[t].add_(1), None), h, torch.arange(5))
    assert rows.eq(1).all()


def test_shared_input_may_hold_anything_past_the_longest_row():
    step, h, t, closed_over = forms.build(forms.only_shared_numbers)
    with running_on("cpu"):
        last, _ = scan(step, h, torch.cat([t, torch.tensor([torch.nan])]), lengths=[5, 2, 3])
        assert torch.autograd.grad(last.sum(), closed_over["w"])[0].isfinite().all()


# A step, the first state, and whether float32 holds all that it computes in six steps.
COUNTERS = {
    "just_fits": (lambda n: n + 1, 2**24 - 7, True),
    "wraps": (lambda n: (n - 3) % 1000 * 16001, 5, True),
    "grows_past": (lambda n: n + 1, 2**24 - 3, False),
    "falls_past": (lambda n: n - 1, 3 - 2**24, False),
    "starts_past": (lambda n: n - 1, 2**40 + 1, False),
    "squares": (lambda n: n * n, 3, False),
    "is_only_carried": (lambda n: n, 2**24 + 1, False),
    "is_replaced": (lambda n: (n > 0).long(), 2**24 + 1, False),
    "passes_and_returns": (lambda n: torch.where(n > 10**6, 1, n * 4099), 1, False),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_integer_states_are_exact(name):
    update, first, compiles = COUNTERS[name]
    arguments = lambda n, _: (update(n), n), torch.full((2, 3), first), None
    options = {"length": 6, "lengths": [6, 0]}
    with running_on("cpu") if compiles else pytest.warns(RuntimeWarning, match=re.escape("2^24")):
        got = scan(*arguments, **options)
    assert all(map(torch.equal, got, oracle.loop(*arguments, **options)))


def test_a_wide_integer_wraps_where_it_meets_a_narrow_one():
    limit = torch.tensor(2**32 + 3)
    arguments = lambda n, _: (n + 1, n < limit), torch.zeros(2, 3, dtype=torch.int32), None
    with pytest.warns(RuntimeWarning, match=re.escape("2^24")):
        got = scan(*arguments, length=6)
    assert got[1][:, 0, 0].tolist() == [True] * 3 + [False] * 3


def test_a_python_integer_wraps_too():
    arguments = lambda n, _: (n + 1, ((n > 2).int() * (2**32 + 3)).float()), torch.zeros(2, 3).int(), None
    with pytest.warns(RuntimeWarning, match=re.escape("2^24")):
        got = scan(*arguments, length=6)
    assert got[1][:, 0, 0].tolist() == [0] * 3 + [3] * 3


def test_a_narrow_input_does_not_limit_a_wide_state():
    first, input = torch.full((2, 3), 300), torch.ones(6, 2, 3, dtype=torch.uint8)
    with fusedrnn.use_backend("cpu"):
        assert torch.equal(scan(lambda n, x: (n + x, n), first, input)[0], first + 6)


@pytest.mark.parametrize("B", [2, 3])
def test_a_sum_over_the_batch_has_no_rows_even_if_it_is_as_long_as_the_batch(B):
    with falling_back():
        _, (sums, rows) = scan(
            lambda h, x: (h, (h.sum(0), h[:, 0])),
            torch.ones(B, 3),
            torch.ones(5, B, 3),
            lengths=[4, 2, 1][:B],
        )
    assert sums[3:].tolist() == [[B] * 3, [0] * 3]
    assert rows[3].tolist() == [1, 0, 0][:B]


@pytest.mark.parametrize("B", [2, 4])
@pytest.mark.parametrize("spelling", ["view", "slice", "stack", "labels"])
def test_an_output_has_rows_even_if_the_step_has_its_batch_size_in_a_variable(spelling, B):
    rows, labels = torch.arange(B), torch.zeros(B, dtype=torch.long)
    output = {
        "view": lambda h: h.view(B, -1),
        "slice": lambda h: h[:B],
        "stack": lambda h: torch.stack([h[k] for k in range(B)]),
        "labels": lambda h: h[rows, labels],
    }[spelling]
    with fusedrnn.use_backend("reference"):
        arguments = lambda h, x: (h, output(h)), torch.ones(B, 4), torch.ones(3, B, 4)
        _, got = scan(*arguments, lengths=[3] + [1] * (B - 1))
    assert got[2].view(B, -1)[:, 0].tolist() == [1] + [0] * (B - 1)


def test_trying_other_batch_sizes_warns_of_nothing():
    def step(h, x):
        return h, torch.nn.functional.mse_loss(h, target)

    target = torch.zeros(3, 5)
    with falling_back():
        filters = [*warnings.filters]
        scan(step, torch.ones(3, 5), torch.ones(4, 3, 5), lengths=[4, 2, 1])
        assert warnings.filters == filters


@pytest.mark.parametrize("H", [3, 4])
def test_an_assigned_mean_over_the_batch_is_left_as_it_is(H):
    class Cell(torch.nn.Module):
        def forward(self, x, h):
            self.mean = h.mean(0)
            return h + x

    with falling_back():
        fusedrnn.Recurrent(cell := Cell())(torch.ones(5, 3, H), torch.ones(3, H), lengths=[4, 1, 1])
    assert cell.mean.tolist() == [3] * H


def test_exported_program_checks_its_integers():
    class Counter(torch.nn.Module):
        def forward(self, first, x):
            return scan(lambda n, x: (n + 1, n * x), first, x)

    first, x = torch.tensor([0, 5, 9]), torch.randn(9)
    any_length = None, {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Counter(), (first, x[:6].clone()), dynamic_shapes=any_length).module()
    with running_on("cpu"):
        last, outputs = program(first, x)
    assert torch.equal(last, first + 9)
    assert_matches(outputs, (first + torch.arange(9).unsqueeze(1)) * x.unsqueeze(1))
    with pytest.raises(RuntimeError, match=re.escape("2^24")):
        program(first + 2**24 - 12, x)


def test_nests_and_integers_in_a_step_that_runs_as_a_loop():
    def step(state, t):
        return {"n": state["n"] + 1, "h": state["h"].cumsum(-1) * t}, state["n"]

    state, times = {"h": torch.randn(3, 4), "n": torch.zeros(3, dtype=torch.int64)}, torch.randn(5)
    with falling_back():
        last, counts = scan(step, state, times)
    expected = oracle.plain_loop(step, state, times)
    assert_matches(last | {"counts": counts}, expected[0] | {"counts": expected[1]})


def test_under_autocast_a_state_of_halves_is_widened_and_integers_stay():
    step, (count, mean), x, _ = forms.build(forms.running_mean)
    with running_on("cpu"), torch.autocast("cpu", torch.bfloat16):
        (last_count, last_mean), _ = scan(step, (count, mean.bfloat16()), x)
    assert last_mean.dtype == torch.float32 and torch.equal(last_count, count + 5)


def test_integers_wrap_exactly_on_triton():
    arguments = lambda n, _: ((n + 1) % 1009 * -16001, n), torch.arange(64), None
    with running_on("triton") as device:
        got = scan(arguments[0], arguments[1].to(device), None, length=6)
    assert torch.equal(got[1].cpu(), oracle.loop(*arguments, length=6)[1])


def test_integers_stay_exact_when_a_number_changes():
    def count(size):
        return scan(lambda n, _: (n + size, None), torch.zeros(3, dtype=torch.int64), None, length=5)[0]

    with running_on("cpu"):
        assert count(2).tolist() == [10] * 3 and count(3).tolist() == [15] * 3
    with falling_back():
        assert count(2**24 + 1).tolist() == [5 * (2**24 + 1)] * 3


# A step that float32 would get wrong, its first state, and its inputs.
LATE = 1e9 + torch.arange(5, dtype=torch.float64)
OTHER_DTYPES = {
    "sum_in_float64": (lambda s, t: (s + 1, (s + t - 1e9).float()), torch.tensor(0.0), LATE),
    "comparison_in_float64": (lambda s, t: (s, s < t), torch.tensor(1e9), LATE),
    "count_against_float64": (lambda n, t: (n, n < t), torch.ones(3).long(), 1 + LATE * 1e-18),
    "number_that_wraps": (lambda n, t: (n, n == -3), torch.full((3,), 253).byte(), LATE),
    "bound_that_wraps": (lambda n, t: (n, n > -3), torch.full((3,), 9).byte(), LATE),
    "index_that_wraps": (lambda n, t: (n, n == t), torch.ones(3).byte(), torch.arange(255, 260)),
}


@pytest.mark.parametrize("name", OTHER_DTYPES)
def test_work_in_a_dtype_that_the_kernels_lack(name):
    with falling_back():
        got = scan(*OTHER_DTYPES[name])
    assert all(map(torch.equal, got, oracle.plain_loop(*OTHER_DTYPES[name])))


def test_bytes_are_compared_in_the_kernels_only_with_numbers_that_fit():
    def above(bound):
        return scan(lambda n, _: (n, n > bound), torch.full((3,), 9).byte(), None, length=5)[1]

    with running_on("cpu"):
        assert above(2).all()
    with falling_back():
        assert not above(-3).any()


def test_outputs_without_rows_keep_their_shapes():
    def step(h, t):
        return h + t, (t, h.sum(0), h.sum(0, keepdim=True))

    h, times = torch.randn(3, 4), torch.randn(5)
    with fusedrnn.use_backend("reference"):
        _, expected = scan(step, h, times)
        _, got = scan(step, h, times, reset=torch.zeros(5, 3))
        _, (ended, *_) = scan(step, h, times, lengths=[2, 4, 0])
    assert [x.shape for x in got] == [(5,), (5, 4), (5, 1, 4)] and all(map(torch.equal, got, expected))
    assert ended.tolist() == [*times[:4].tolist(), 0]
