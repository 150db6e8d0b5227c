"""The check of a cell's generated kernels before `auto` first uses them."""

import contextlib
import io
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from triton.runtime.errors import OutOfResources

import fusedrnn
from fusedrnn.dispatch import autotune
from fusedrnn.kernels import scan as kernels
from fusedrnn.kernels.runtime.device import Card
from fusedrnn.kernels.runtime.plan_choice import on_best_plan
from fusedrnn.kernels.scan import launch, pass_source, problem
from fusedrnn.kernels.scan import plan as planner
from fusedrnn.kernels.scan.source import KernelPrinter
from fusedrnn.kernels.scan.source_files import kernel_from
from fusedrnn.kernels.scan.spans import written_buffers
from fusedrnn.ops.scan import loop_trials
from fusedrnn.reference import scan_loop
from tests.helpers.backends import backends_that_run
from tests.helpers.compare import assert_matches
from tests.lstm.plans import renamed
from tests.scan import cells, matrix_cells, oracle

pytestmark = pytest.mark.filterwarnings("error:fusedrnn")


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    """Records each trial."""
    monkeypatch.setattr(loop_trials, "_fault", mock.Mock(wraps=loop_trials._fault))
    return loop_trials._fault


def results(module, input, backend="auto"):
    with fusedrnn.use_backend(backend):
        output = module(input)[0]
    return dict(enumerate([output, *torch.autograd.grad(output.sum(), list(module.parameters()))]))


@contextlib.contextmanager
def spoiling(spoil, modes=("resident", "streaming", "stepwise")):
    """The reference stands in for the kernels, and in these modes spoils its results. Yields what ran."""
    ran = []

    def faulty(loop, tensors, matrices, steps, rows, reverse, dtype, like="matmul"):
        def run(plan):
            ran.append((plan.tiles.MODE, steps))
            scan_loop.run_loop(loop, tensors, matrices, steps, rows, reverse, dtype)
            for index in written_buffers(loop) if plan.tiles.MODE in modes else ():
                if loop.buffers[index].kind == "step":
                    spoil(tensors[index])

        given = [tensor for tensor in tensors if tensor is not None]
        problem = kernels.problem_of(loop, [x.dtype for x in given], rows, dtype, like)
        on_best_plan(run, problem, given[0].device)

    with mock.patch.object(kernels, "run_loop", faulty):
        yield ran


@pytest.mark.parametrize("own_cell", [False, True])
def test_triton_checks_the_binaries_that_the_call_runs_once(trials, own_cell):
    options = {"recurrent_dropout": 0.5, "clip_threshold": 1.0, "grad_scale": 1.0, "bptt_steps": 2}
    module = fusedrnn.Recurrent(nn.GRUCell(3, 5)) if own_cell else fusedrnn.GRU(3, 5, **options)
    input = torch.randn(2, 3, 3)
    with (
        mock.patch.object(launch, "problem_of", wraps=launch.problem_of) as problem_of,
        mock.patch.object(launch, "_workspace", wraps=launch._workspace) as workspace,
        torch.autocast(input.device.type, torch.float16),
    ):
        results(module, input)
        results(module, torch.randn(1, 2, 3))
    assert trials.call_count == 2  # forward, then backward
    assert len({(call.args[0].digest, *call.args[1]) for call in problem_of.call_args_list}) == 2
    assert len({(call.args[0], call.args[3]) for call in workspace.call_args_list}) == 2, "a layout differs"


def test_triton_checks_the_backward_kernel_of_a_loss_on_the_last_state():
    module, input = fusedrnn.Recurrent(nn.RNNCell(3, 8)), torch.randn(2, 3, 3)
    weights = list(module.parameters())
    with fusedrnn.use_backend("reference"):
        expected = torch.autograd.grad(module(input)[1].sum(), weights)
    loss = module(input)[1].sum()
    with spoiling(lambda x: x.mul_(1.05)), pytest.warns(RuntimeWarning, match="failed its check"):
        got = torch.autograd.grad(loss, weights)
    assert_matches(dict(enumerate(got)), dict(enumerate(expected)))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_triton_is_left_out_of_a_layer_whose_kernel_failed_as_the_op_ran(bidirectional):
    module, input = fusedrnn.GRU(3, 5, bidirectional=bidirectional, bptt_steps=2), torch.randn(2, 3, 3)
    loss = module(input)[1].sum()  # with no gradient for the output, backward is another kernel
    with spoiling(lambda x: x.mul_(1.05)), pytest.warns(RuntimeWarning, match="failed its check"):
        loss.backward()
    assert fusedrnn.explain(module, input).choices[0].reason == "our kernels failed their check on this card"


def test_triton_is_left_out_of_a_layer_whose_kernel_did_not_compile_as_the_op_ran():
    """No plan is set aside then, and the layer's earlier verdict must go all the same."""
    module, input = fusedrnn.GRU(3, 5, bptt_steps=2), torch.randn(2, 3, 3)
    loss = module(input)[1].sum()
    assert fusedrnn.explain(module, input).choices[0].name == "triton"
    with mock.patch.object(problem.Problem, "plans", side_effect=ValueError("it does not compile")):
        with pytest.warns(RuntimeWarning, match="it does not compile"):
            loss.backward()
    assert fusedrnn.explain(module, input).choices[0].name == "reference"


def test_triton_check_reaches_the_inputs_that_are_loaded_during_the_loop(monkeypatch):
    """The first stretch's inputs are loaded before the loop, by other code."""

    def kernel_of(schedule, tiles):
        return kernel_from(KernelPrinter(schedule, tiles).source().replace("(stretch + ", "(0 + "))

    card = Card(90, 8, 200_000)
    monkeypatch.setattr(problem, "plans", lambda call, *_: planner.ranked(call.shape, card)[:1])
    monkeypatch.setattr(launch, "kernel_of", kernel_of)
    call = cells.build("min_gru", T=12, device=torch.get_default_device())
    with pytest.warns(RuntimeWarning, match="failed its check"):
        oracle.assert_matches_loop(fusedrnn.functional.scan, call)


def test_triton_is_not_checked_when_it_was_named(trials):
    results(fusedrnn.Recurrent(nn.RNNCell(3, 5)), torch.randn(2, 3, 3), "triton")
    assert not trials.called


class Touchy(cells.Cell):
    """It leaves its domain, and its sawtooth turns any rounding into an error of 1."""

    def setup(self, inputs, H):
        self.u, self.w = nn.Linear(H, H), nn.Linear(inputs, H)

    def forward(self, h, x):
        z = self.u(h) + self.w(x)
        h = (30 * z - (30 * z).floor()) * h.abs().sqrt() + torch.log(z + 0.5) / z
        return h, h


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [("rleaky", torch.bfloat16), ("sligru", torch.float16), (Touchy, torch.float16)],
)
def test_triton_fails_no_check_for_spikes_or_nan(trials, cell, dtype):
    device = torch.get_default_device()
    oracle.run(fusedrnn.functional.scan, cells.build(cell, T=1, H=24, dtype=dtype, device=device))
    assert trials.call_count == 2


def refuse(*_):
    raise OutOfResources(2, 1, "shared memory")


FAULTS = {
    "scaled": lambda: spoiling(lambda x: x.mul_(1.05)),
    "last column": lambda: spoiling(lambda x: x[..., -1].zero_()),
    "last row": lambda: spoiling(lambda x: x[:, -1].fill_(torch.nan)),
    "race": lambda: spoiling(lambda x: x[0, 0, 0].add_(1e-3 * torch.rand(()))),
    "launch": lambda: mock.patch.object(launch, "launch_scan", refuse),
    "compilation": lambda: mock.patch.object(problem, "plans", side_effect=RuntimeError("ptxas died")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_triton_gives_way_to_the_loop_with_one_warning(fault):
    module, input = fusedrnn.Recurrent(nn.RNNCell(3, 8)), torch.randn(2, 3, 3)
    expected = results(module, input, "reference")
    with FAULTS[fault](), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # NumPy's, in Triton 3.6's interpreter
        assert_matches(results(module, input), expected)
        with backends_that_run() as ran:
            results(module, input[:, :2])
    assert len(caught) == 1 and "failed its check" in str(caught[0].message)
    assert set(ran) == {"reference"}
    assert fusedrnn.explain(module, input).choices[0].reason == "our kernels failed their check on this card"


def test_triton_is_not_asked_to_compile_a_huge_kernel(monkeypatch, trials):
    monkeypatch.setattr(loop_trials, "MOST_OPERATIONS", 5)
    module, input = fusedrnn.Recurrent(nn.RNNCell(3, 8)), torch.randn(2, 3, 3)
    with pytest.warns(RuntimeWarning, match="the limit is 5") as caught, backends_that_run() as ran:
        results(module, input)
        results(module, input)
    assert len(caught) == 1 and set(ran) == {"reference"} and not trials.called


def test_triton_takes_the_next_plan_after_a_fault():
    module, input = fusedrnn.Recurrent(nn.RNNCell(3, 8)), torch.randn(2, 3, 3)
    expected = results(module, input, "reference")
    with spoiling(lambda x: x.mul_(1.05), modes=("resident", "streaming")):
        with pytest.warns(RuntimeWarning, match="failed its check") as caught, backends_that_run() as ran:
            assert_matches(results(module, input), expected)
    assert len(caught) == 2 and "reference" not in ran, "forward and backward each warn once"


@pytest.mark.parametrize("cell", ["rnn", "ln_lstm_haste", "slstm", "rleaky"])
def test_triton_check_sees_a_wrong_product_in_either_loop(cell):
    verdicts, fault = [], loop_trials._fault

    def wrong_product(loop, tensors, matrices, *rest, like=None):
        scan_loop.run_loop(loop, tensors, [matrix.roll(1, 1) for matrix in matrices], *rest)

    with (
        mock.patch.object(kernels, "run_loop", wrong_product),
        mock.patch.object(loop_trials, "_fault", lambda *args: verdicts.append(fault(*args))),
    ):
        call = cells.build(cell, T=1, H=32, device=torch.get_default_device())
        oracle.run(fusedrnn.functional.scan, call, lengths=[1, 1, 0], clip_threshold=1.0)
    assert verdicts == ["it differs from the reference"] * 2


@pytest.mark.parametrize(("options", "fallback"), [({}, "native"), ({"bptt_steps": 2}, "reference")])
def test_triton_is_left_out_of_a_stock_layer_once_it_has_failed(options, fallback):
    module, input = fusedrnn.RNN(3, 5, **options), torch.randn(2, 3, 3)
    with spoiling(lambda buffer: buffer.mul_(1.5)), pytest.warns(RuntimeWarning, match="failed its check"):
        assert fusedrnn.explain(module, input).choices[0].name == fallback
    with backends_that_run() as ran:
        results(module, input)
    assert set(ran) == {fallback}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_triton_is_checked_while_a_layer_is_traced(trials):
    module, input = fusedrnn.GRU(3, 6, bptt_steps=2), torch.randn(3, 2, 3)
    traced = torch.jit.trace(module, input, check_trace=False)
    assert trials.called and "fusedrnn::scan" in str(traced.graph)


def shipped(form, module, input):
    if form == "compiled":
        return torch.compile(module, backend="aot_eager", fullgraph=True)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (input,)), file)
    file.seek(0)
    return torch.export.load(file).module()


@torch._dynamo.config.patch(allow_rnn=True)
@pytest.mark.parametrize(("form", "own_cell"), [("exported", True), ("exported", False), ("compiled", False)])
def test_triton_is_checked_inside_a_graph_and_the_interpreter_takes_over(trials, new_process, form, own_cell):
    module = fusedrnn.Recurrent(nn.RNNCell(3, 8)) if own_cell else fusedrnn.GRU(3, 8)
    input = torch.randn(2, 3, 3)
    expected, graph = results(module, input, "reference"), shipped(form, module, input)
    assert not trials.called
    with spoiling(None, modes=()) as ran:
        assert_matches(results(graph, input), expected)
    assert trials.call_count == (2 if form == "compiled" else 3), "an exported program runs forward again"
    assert sum(steps == len(input) for _, steps in ran) == trials.call_count

    new_process()
    with spoiling(lambda x: x.mul_(1.05)) as ran:
        with pytest.warns(RuntimeWarning, match="failed its check") as caught:
            assert_matches(results(graph, input), expected)
        ran.clear()
        assert_matches(results(graph, input), expected)
    assert sum("failed its check" in str(each.message) for each in caught) == 1 and not ran


def test_triton_runs_the_fastest_plan_and_remembers_it(monkeypatch, trials, new_process):
    def offered(shape, card):
        plan = planner.stepwise(shape, card)
        return [renamed(plan, mode) for mode in ("resident", "streaming")]

    def seconds(name, case, device):
        ran.clear()
        case()
        timed.extend(ran)
        return 1.0 if name.startswith("streaming") else 2.0

    def modes_that_run(B):
        results(module, torch.randn(2, B, 3))
        ran.clear()
        results(module, torch.randn(2, B, 3))
        return [mode for mode, _ in ran]

    monkeypatch.setattr(planner, "ranked", offered)
    monkeypatch.setattr(problem, "plans", problem.plans.__wrapped__)
    monkeypatch.setattr(problem, "_spills_of", lambda *_: 0)
    monkeypatch.setattr(problem, "_FEW", 3)
    monkeypatch.setattr(autotune, "_seconds", seconds)
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    module, timed = fusedrnn.Recurrent(nn.RNNCell(3, 8)), []
    with spoiling(None, modes=()) as ran:
        assert modes_that_run(B=3) == ["streaming", "streaming"]
        assert timed == [("resident", 64), ("streaming", 64)] * 2 and trials.call_count == 4
        new_process()
        assert modes_that_run(B=4) == ["streaming", "streaming"]
        assert len(timed) == 4 and trials.call_count == 6, "a later process checks only the winners"
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
            assert modes_that_run(B=4) == ["resident", "resident"]


@pytest.mark.parametrize("sound", [True, False])
def test_triton_check_of_strips_reaches_the_second_stretch(trials, sound, monkeypatch):
    if not sound:
        rows = pass_source._ROWS | {"kept": ("rows", "rows")}  # every stretch uses the first one's state
        monkeypatch.setattr(pass_source, "_ROWS", rows)
        monkeypatch.setattr(launch, "kernel_of", launch.kernel_of.__wrapped__)
    call = cells.build(matrix_cells.LinearAttention, T=2, I=3, H=5, device=torch.get_default_device())
    with contextlib.nullcontext() if sound else pytest.warns(RuntimeWarning, match="failed its check"):
        with backends_that_run() as ran:
            oracle.assert_matches_loop(fusedrnn.functional.scan, call)
    assert trials.called and ("reference" not in ran) == sound
