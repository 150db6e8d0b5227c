"""Steps with a matrix for a state, or with a maximum or a softmax, compile and give their loop's results."""

import contextlib
import functools
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from fusedrnn.compiler import graph_text
from fusedrnn.compiler.lower import elements, rules
from fusedrnn.ops.scan import loops
from fusedrnn.records.loops import STRETCH
from fusedrnn.reference import scan_loop
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import cells, oracle
from tests.scan.checks import assert_compiles_and_matches, falling_back, scan
from tests.scan.matrix_cells import STEPS
from tests.scan.test_cells import OPTIONS

LONG = 2 * STRETCH + 3  # two whole stretches of replay, and a part of one
LONG_OPTIONS = {
    "lengths": [LONG, STRETCH + 1, 0],
    "reset": torch.arange(3 * LONG).view(LONG, 3) % 20 == 7,
    "grad_window": (2, None),
    "bptt_steps": 11,
}


def sized(name, **sizes):
    return functools.partial(cells.build, STEPS[name], **sizes)


@contextlib.contextmanager
def loops_that_run():
    """Yields a list that gains the buffers of each loop that is handed to a back end."""
    found, run_loop = [], loops.run_loop

    def recorded(directions, *args, **kwargs):
        found.append(directions[0])
        return run_loop(directions, *args, **kwargs)

    with mock.patch.object(loops, "run_loop", recorded):
        yield found


@pytest.mark.parametrize("name", STEPS)
def test_step_matches_its_loop_over_several_stretches_and_strips(name):
    assert_compiles_and_matches("cpu", sized(name, T=LONG, I=7, H=83))


@pytest.mark.parametrize("name", STEPS)
def test_step_matches_its_loop_where_the_sums_across_lanes_fill_whole_vectors(name):
    """They are then folded together. In reverse, the replay walks through its slices the other way."""
    assert_compiles_and_matches("cpu", sized(name, T=STRETCH + 2, B=2, I=32, H=48), reverse=True)


@pytest.mark.parametrize("op", ["sum", "amax"])
def test_rows_of_a_matrix_are_reduced_together(op):
    def step(h, x):
        h = torch.tanh(h + x[:, None, :])
        return h - getattr(h, op)(1, keepdim=True) / 16, getattr(h, op)(2)

    def make(dtype, device):
        torch.manual_seed(0)
        return cells.Problem(step, *cells.leaves((torch.randn(2, 16, 75), torch.randn(3, 2, 75)), dtype), {})

    assert_compiles_and_matches("cpu", make)


@pytest.mark.parametrize("size", [3, 35])
def test_a_gradient_with_an_infinite_factor_is_infinite_whatever_the_lanes_in_use(size):
    def step(h, x):
        h = h / 2 + (h + x[0][:, :, None]) * x[1][:, :, None]
        return h, h.sum(1)

    shift, scale = torch.ones(1, 1, 3, requires_grad=True), torch.tensor([[[torch.inf, -torch.inf, 2]]])
    with running_on("cpu"):
        scan(step, torch.ones(1, 3, size), (shift, scale))[0].sum().backward()
    assert torch.equal(shift.grad, size * scale)


@pytest.mark.parametrize("window", [None, (2, STRETCH + 3)])
def test_strips_read_inputs_that_are_batch_first_or_sliced_or_expanded_where_they_lie(window):
    from fusedrnn.cpu import scan as cpu_scan

    def make(dtype, device):
        problem = sized("gated_delta_rule", T=LONG, I=5, H=9)(dtype=dtype, device=device)
        q, k, v, *others = (x.detach() for x in problem.inputs)
        views = (
            q.transpose(0, 1).contiguous().transpose(0, 1),
            k[:, :1].expand_as(k),
            v.repeat(2, 2, 1, 1)[::2, 1::2],
        )
        return problem._replace(inputs=tuple(x.requires_grad_() for x in (*views, *others)))

    with mock.patch.object(cpu_scan, "run_strips", wraps=cpu_scan.run_strips) as run:
        assert_compiles_and_matches("cpu", make, grad_window=window)
    given = [x for x in run.call_args_list[0].args[1].tensors if isinstance(x, torch.Tensor)]
    assert sum(not x.is_contiguous() for x in given) == 3


def test_the_replay_works_out_the_gradient_that_needs_none_from_later_steps():
    with loops_that_run() as ran:
        assert_compiles_and_matches("cpu", sized("mamba", I=7, H=9))
    bound = ran[-1].schedule.loop
    written = {x.buffer for stage in bound.loop.replay for work in stage.passes for x in work.stores}
    assert 7 in {bound.loop.buffers[k].width for k in written if bound.loop.buffers[k].kind == "step"}


@pytest.mark.parametrize("name", STEPS)
def test_step_matches_its_loop_with_each_option(name):
    for options in OPTIONS.values():
        assert_compiles_and_matches("cpu", sized(name, I=3, H=9), **options)
    for reverse in (False, True):
        assert_compiles_and_matches("cpu", sized(name, T=LONG, I=3, H=9), **LONG_OPTIONS, reverse=reverse)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 1, 5)], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_step_matches_where_sizes_coincide_or_are_one(name, sizes):
    assert_compiles_and_matches("cpu", sized(name, T=2, **dict(zip("BIH", sizes, strict=True))))


@pytest.mark.parametrize("name", STEPS)
def test_the_definition_of_a_loop_gives_the_same(name):
    options = LONG_OPTIONS | {"reverse": name in ("mamba", "mlstm")}
    expected = oracle.run(oracle.loop, sized(name, T=LONG, I=3, H=9)(dtype=torch.float64), **options)
    with (
        fusedrnn.use_backend("cpu"),
        mock.patch.object(loops, "on_cpu", return_value=False),
        mock.patch.object(loops, "matmul_of", return_value=lambda left, right, *_, **__: left @ right),
        mock.patch.object(loops.loop_trials, "trusted", return_value=scan_loop.run_loop) as trusted,
    ):
        got = oracle.run(scan, sized(name, T=LONG, I=3, H=9)(), **options)
    assert trusted.call_count >= 2
    assert_matches(got, expected)


@pytest.mark.parametrize(
    ("name", "strips"),
    [("mamba", (83,)), ("mamba2", (2, 83)), ("gated_delta_rule", (2, 83)), ("rwkv7", (2, 83)), ("crf", ())],
)
def test_both_loops_are_cut_along_the_axes_that_no_step_crosses(name, strips):
    with running_on("cpu"), loops_that_run() as ran:
        oracle.run(scan, sized(name, T=LONG, I=7, H=83)())
    assert [each.schedule.loop.loop.strips for each in ran] == [strips, strips]


@pytest.mark.parametrize("name", STEPS)
def test_the_program_does_not_grow_with_any_axis(name):
    def operations(**sizes):
        with running_on("cpu"), loops_that_run() as ran:
            oracle.run(scan, sized(name, **sizes)())
        return [len(work.values) for each in ran for work in each.schedule.loop.loop.passes]

    assert operations(T=LONG, I=7, H=83) == operations(I=3, H=9)


@pytest.mark.parametrize("name", ["mamba", "gated_delta_rule", "rwkv7", "mlstm"])
def test_forward_keeps_one_state_for_each_stretch_and_nothing_else_that_large(name):
    problem, saved = sized(name, T=LONG, I=7, H=83)(), []
    matrix = problem.state[0] if name == "mlstm" else problem.state
    with (
        running_on("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
    ):
        scan(problem.step, problem.state, problem.inputs)
    one_output = LONG * matrix.numel() // 7
    assert 3 * matrix.numel() in [x.numel() for x in saved] and max(x.numel() for x in saved) <= one_output


@pytest.mark.parametrize("step", ["mamba", "gated_delta_rule"])
@pytest.mark.parametrize(("threads", "B"), [(2, 1), (3, 2)])
def test_threads_share_the_strips_of_a_sequence_and_give_the_same_bits_again(threads, B, step, monkeypatch):
    """Two threads get a head of the delta rule each, and three must share one."""
    from fusedrnn.cpu.scan import strips

    monkeypatch.setattr(strips, "_WORK_PER_THREAD", 1)
    before, make = torch.get_num_threads(), sized(step, T=LONG, B=B, I=7, H=200)
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(strips.strips, "start", wraps=strips.strips.start) as start:
            with fusedrnn.use_backend("cpu"):
                first, second = (oracle.run(scan, make()) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert {call.args[1] for call in start.call_args_list} == {threads}
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert_matches(first, oracle.run(oracle.loop, make(dtype=torch.float64)))


def test_an_output_of_which_each_thread_has_a_copy_keeps_the_sign_of_a_zero(monkeypatch):
    from fusedrnn.cpu.scan import strips

    def step(S, v):
        return S * v[:, None], v * S.amax(1)

    monkeypatch.setattr(strips, "_WORK_PER_THREAD", 1)
    before, state, inputs = torch.get_num_threads(), torch.ones(1, 5, 64), torch.full((1, 1, 64), -0.0)
    torch.set_num_threads(2)
    try:
        with mock.patch.object(strips.strips, "start", wraps=strips.strips.start) as start, running_on("cpu"):
            _, outputs = scan(step, state, inputs)
    finally:
        torch.set_num_threads(before)
    assert start.call_args.args[1] == 2 and outputs.signbit().all()


CORNERS = {
    "amax": lambda x: x.amax(2),
    "max": lambda x: x.max(2).values,
    "min": lambda x: x.min(2).values,
    "argmax": lambda x: x.argmax(2),
    "index_of_min": lambda x: x.min(1).indices,
    "logsumexp": lambda x: x.logsumexp(2),
    "softmax": lambda x: x.softmax(2),
    "log_softmax": lambda x: x.log_softmax(2),
}


@pytest.mark.parametrize("name", CORNERS)
def test_ties_infinities_and_nan_come_out_as_in_pytorch(name):
    inf, nan = torch.inf, torch.nan
    rows = [[1, 2, 2], [0, 0, 0], [-inf, 1, -inf], [-inf, -inf, -inf], [1, inf, 0], [3, nan, nan]]
    state = torch.tensor([rows, rows[::-1]], requires_grad=True)
    problem = cells.Problem(lambda h, x: (h, CORNERS[name](h)), state, torch.zeros(1, 2, 1), {})
    with running_on("cpu"):
        got = oracle.run(scan, problem)
    torch.testing.assert_close(got, oracle.run(oracle.loop, problem), equal_nan=True)


@pytest.mark.parametrize("output_size", [1, 30], ids=["replayed", "saved"])
def test_backward_finds_the_maximum_among_the_very_sums_that_forward_compared(output_size):
    """A sum that was added up a second time, in another way, would differ in its last bit."""

    def make(dtype, device):
        def step(h, x):
            largest = (h[:, :, None] * (h + x[:, None])[:, None]).sum(3).amax(2, keepdim=True)
            return (h + largest / 5).tanh(), largest[:, :1, 0].expand(-1, output_size)

        torch.manual_seed(0)
        return cells.Problem(
            step, *cells.leaves((torch.randn(3, 4, 5), torch.randn(2, 3, 5)), dtype, device), {}
        )

    assert_compiles_and_matches("cpu", make, lengths=[2, 2, 1])


def test_any_op_may_work_on_the_inputs_and_an_outer_product_still_stays_in_the_loop():
    def step(S, x):
        k, v = F.conv1d(x.unsqueeze(1), filters, padding=1).cumsum(2).unbind(1)
        S = 0.9 * S + F.normalize(k).unsqueeze(2) * v.unsqueeze(1)
        return S, S.sum(1)

    filters, state, inputs = cells.leaves(
        (torch.randn(2, 1, 3), torch.randn(2, 9, 9), torch.randn(4, 2, 9)), torch.float32
    )
    problem = cells.Problem(step, state, inputs, {"filters": filters})
    with running_on("cpu"), loops_that_run() as ran:
        oracle.assert_matches_loop(scan, problem)
    assert {x.width for x in ran[0].schedule.graph.inputs if x.kind == "step"} == {9}


@pytest.mark.parametrize("name", ["mamba2", "gated_delta_rule", "attention"])
def test_a_large_batch_is_found_from_a_sample_of_its_elements(name, monkeypatch):
    monkeypatch.setattr(elements, "_SAMPLED_ABOVE", 0)
    assert_compiles_and_matches("cpu", sized(name, B=4, I=4, H=4))


def test_backward_replays_the_same_dropout():
    def step(h, x):
        h = F.dropout(h, 0.3) * 0.7 * x.unsqueeze(2)
        return h, h.sum(2)

    state, inputs = torch.rand(2, 40, 500), torch.ones(STRETCH + 2, 2, 40, requires_grad=True)
    with running_on("cpu"):
        outputs = scan(step, state, inputs)[1]
        outputs[-1].sum().backward()
    assert outputs[-1].any()
    assert_matches(inputs.grad, outputs[-1].expand_as(inputs))  # the last output is linear in each input


@pytest.mark.parametrize("name", ["gated_delta_rule", "best_path", "attention"])
def test_second_derivative(name):
    def second(function, dtype):
        problem = sized(name, T=3, I=3, H=9)(dtype=dtype)
        first = oracle.run(function, problem, create_graph=True)
        loss = sum(x.square().sum() for key, x in first.items() if "gradient" in key or "last" in key)
        return torch.autograd.grad(loss, problem.state)[0]

    with running_on("cpu", also=["reference"]):
        got = second(scan, torch.float32)
    assert_matches(got, second(oracle.loop, torch.float64))


def test_an_exported_program_takes_any_length_and_has_gradients():
    class Model(torch.nn.Module):
        def forward(self, h, x):
            return scan(step, h, x)[1]

    def step(h, x):
        h = (h + x.unsqueeze(2) * x.unsqueeze(1)).tanh()
        return h, h.max(1).values

    state, dynamic = torch.randn(2, 3, 3), (None, {0: torch.export.Dim.DYNAMIC})
    program = torch.export.export(Model(), (state, torch.randn(5, 2, 3)), dynamic_shapes=dynamic).module()
    problem = cells.Problem(step, state, torch.randn(LONG, 2, 3, requires_grad=True), {})
    with running_on("cpu"):
        got = oracle.run(lambda _, h, x: ((), program(h, x)), problem)
    assert_matches(got, oracle.run(lambda *args: ((), oracle.loop(*args)[1]), problem))


@pytest.mark.parametrize("kind", ["view", "reduce"])
def test_a_stored_graph_whose_index_reaches_too_far_is_refused(kind):
    with running_on("cpu"), loops_that_run() as ran:
        oracle.run(scan, sized("mamba", I=3, H=9)())
    content = json.loads(ran[0].call.step)
    data = next(data for name, _, _, data in content["expressions"] if name == kind)
    (data if kind == "view" else data[0])[0] += 1
    with pytest.raises(RuntimeError, match="damaged"):
        graph_text.from_text(json.dumps(content))


@pytest.mark.parametrize(
    "mix", [lambda h: h.softmax(0), lambda h: h - h.amax((0, 2), True), lambda h: h.transpose(0, 1) @ h]
)
def test_work_along_the_batch_runs_as_a_loop(mix):
    state, inputs = cells.leaves((torch.randn(3, 3, 3), torch.randn(4, 3, 3, 1)), torch.float32)
    with falling_back() as texts:
        oracle.assert_matches_loop(
            scan, cells.Problem(lambda h, x: (mix(h * x).tanh(), h), state, inputs, {})
        )
    assert "mixes the rows" in texts[0]


def test_a_state_beyond_the_limit_runs_as_a_loop(monkeypatch):
    assert elements.MOST_COLUMNS == 128 * 256 * 256  # as the manual says
    monkeypatch.setattr(elements, "MOST_COLUMNS", 5 * 300 - 1)
    with falling_back() as texts:
        oracle.assert_matches_loop(scan, sized("mamba", I=5, H=300)())
    assert "1500 elements a row, and the limit is 1499" in texts[0]


def test_a_product_of_matrices_with_too_many_terms_in_the_batch_runs_as_a_loop(monkeypatch):
    assert rules.MOST_TERMS == 1 << 25  # as the manual says
    monkeypatch.setattr(rules, "MOST_TERMS", 7)
    state, inputs = cells.leaves((torch.randn(3, 2, 5), torch.randn(4, 3, 5, 5)), torch.float32)
    with falling_back() as texts:
        oracle.assert_matches_loop(scan, cells.Problem(lambda h, x: ((h @ x).tanh(), h), state, inputs, {}))
    assert "150 terms in all, and the limit is 7" in texts[0]
    with running_on("cpu"):
        by_vector = cells.Problem(lambda h, x: ((h + h @ x[:, :, :1]).tanh(), h), state, inputs, {})
        oracle.assert_matches_loop(scan, by_vector)
