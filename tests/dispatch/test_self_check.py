"""The check of a kernel before `auto` first uses it."""

import warnings
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedrnn
from fusedrnn.dispatch import autotune, gpu, plans, self_check
from fusedrnn.kernels import clip, embedding, embedding_bag, rnnt
from fusedrnn.kernels import optimizer_step as step
from fusedrnn.kernels.lstm import launch
from tests.helpers.backends import backends_that_run, triton_launches
from tests.helpers.compare import assert_matches

pytestmark = pytest.mark.filterwarnings("error:fusedrnn")
MODES = ("resident", "streaming", "stepwise")


def results(module, input, backend="auto"):
    with fusedrnn.use_backend(backend):
        output = module(input)[0]
    return dict(enumerate([output, *torch.autograd.grad(output.sum(), list(module.parameters()))]))


def clipped():
    return fusedrnn.LSTM(3, 5, peephole=True, clip_threshold=0.5)


def test_a_configuration_is_checked_once_whatever_its_steps_and_rows(checks):
    module = clipped()
    results(module, torch.randn(1, 2, 3))
    assert len(checks) == 2  # forward, then backward
    results(module, torch.randn(2, 3, 3))
    assert len(checks) == 2
    with torch.no_grad():
        module(torch.randn(1, 2, 3))
    assert len(checks) == 3, "inference compiles another kernel"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_alone_fails_no_check(checks, dtype):
    kaldi = fusedrnn.LSTMP(3, 20, 6, 2, clip_mode="split", dtype=dtype)
    both = fusedrnn.LSTM(3, 5, bidirectional=True, recurrent_dropout=0.1, bptt_steps=1, dtype=dtype)
    module = kaldi if dtype == torch.bfloat16 else both
    module(torch.randn(2, 3, 3, dtype=dtype), lengths=[2, 1, 2])
    assert len(checks) == 2 and not any(plans._faults.values())


@pytest.mark.parametrize(
    ("faults", "modes"),
    [
        ({("resident", "forward"): "refused", ("streaming", "forward"): 1.05}, ["stepwise", "resident"]),
        ({("resident", "backward"): torch.nan}, ["resident", "streaming"]),
        ({(mode, "backward"): 1.05 for mode in MODES}, []),
    ],
)
def test_a_fault_warns_once_and_the_next_plan_runs(card, faults, modes):
    card.faults, module, input = faults, clipped(), torch.randn(1, 2, 3)
    expected = results(module, input, "reference")
    with pytest.warns(RuntimeWarning, match="failed its check") as caught:
        assert_matches(results(module, input), expected)
    assert sum("failed its check" in str(warning.message) for warning in caught) == 1
    card.ran.clear()
    assert_matches(results(module, input), expected)
    assert [mode for mode, _ in card.ran] == modes


def test_pytorch_takes_over_a_call_that_it_can_run(card):
    card.faults = {(mode, "forward"): "refused" for mode in MODES}
    with pytest.warns(RuntimeWarning, match="shared memory"):
        explained = fusedrnn.explain(fusedrnn.LSTM(3, 5, proj_size=2), torch.randn(1, 2, 3))
    assert explained.choices == (("native", "our kernels failed their check on this card"),)


@pytest.mark.parametrize(
    "make",
    [clipped, lambda: fusedrnn.LSTMP(3, 5), lambda: fusedrnn.LSTMCell(3, 5, peephole=True)],
    ids=["LSTM", "LSTMP", "LSTMCell"],
)
def test_explain_names_the_reference_when_that_takes_over(card, make):
    card.faults, module = {(mode, "forward"): "refused" for mode in MODES}, make()
    input = torch.randn(2, 3) if isinstance(module, fusedrnn.LSTMCell) else torch.randn(1, 2, 3)
    with pytest.warns(RuntimeWarning, match="shared memory"):
        (choice,) = fusedrnn.explain(module, input).choices
    with backends_that_run() as ran:
        module(input)
    assert ran == [choice.name] == ["reference"]


@pytest.mark.parametrize(
    "setting", ["float16", "float16 with a float32 cell", "autocast", "frozen first layer"]
)
def test_the_check_runs_the_binaries_that_the_call_will(monkeypatch, setting):
    def variant(kernel, plan, directions, steps, buffers, scalars):
        launched.append((plan.tiles, *(None if x is None else x.dtype for x in buffers)))
        launch_scan(kernel, plan, directions, steps, buffers, scalars)

    launched, launch_scan = [], launch.launch_scan
    monkeypatch.setattr(launch, "launch_scan", variant)
    dtype = torch.float16 if "float16" in setting else torch.float32
    module = fusedrnn.LSTM(5, 5, 2, peephole=True, dtype=dtype)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_("l1" in name or "frozen" not in setting)
    input, state = torch.randn(1, 2, 5, dtype=dtype), torch.zeros(2, 2, 5, dtype=dtype)

    def train():
        with torch.autocast(input.device.type, torch.bfloat16, enabled=setting == "autocast"):
            output, _ = module(input, (state, state.float() if "cell" in setting else state))
        output.sum().backward()

    train()
    first_call = launched.copy()
    launched.clear()
    train()
    assert set(launched) == set(first_call[: -len(launched)])


@pytest.mark.parametrize("setting", ["no_grad", "frozen", "empty window"])
def test_a_module_in_training_mode_that_saves_nothing_is_checked(monkeypatch, setting):
    def spoil_inference(kernel, plan, directions, steps, buffers, scalars):
        launch_scan(kernel, plan, directions, steps, buffers, scalars)
        if not plan.tiles.BACKWARD and buffers.saved_gates_ptr is None:
            buffers.output_ptr.mul_(1.05)

    launch_scan = launch.launch_scan
    monkeypatch.setattr(launch, "launch_scan", spoil_inference)
    monkeypatch.setattr(autotune, "winner", lambda _, key, cases: "triton" if key[0] == "lstm" else None)
    module, input = fusedrnn.LSTM(3, 5).requires_grad_(setting != "frozen"), torch.randn(2, 2, 3)
    options = {"grad_window": (2, None)} if setting == "empty window" else {}
    with fusedrnn.use_backend("reference"):
        expected = module(input)[0]
    with torch.set_grad_enabled(setting != "no_grad"), pytest.warns(RuntimeWarning, match="failed its check"):
        assert_matches(module(input, **options)[0], expected)


def test_a_verdict_from_a_call_of_one_row_holds_for_more(monkeypatch):
    def spoil_later_rows(kernel, plan, directions, steps, buffers, scalars):
        launch_scan(kernel, plan, directions, steps, buffers, scalars)
        buffers.output_ptr[:, 1:].mul_(1.05)

    launch_scan = launch.launch_scan
    monkeypatch.setattr(launch, "launch_scan", spoil_later_rows)
    module, input = clipped().requires_grad_(False), torch.randn(2, 3, 3)
    with fusedrnn.use_backend("reference"):
        expected = module(input)[0]
    with pytest.warns(RuntimeWarning, match="failed its check"):
        module(input[:, :1])
    assert_matches(module(input)[0], expected)


def test_a_compiled_graph_checks_when_it_runs(card, new_process):
    card.faults, module, input = {("resident", "forward"): 1.05}, clipped(), torch.randn(2, 2, 3)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    with pytest.warns(RuntimeWarning, match="resident LSTM forward"):
        assert_matches(results(compiled, input), results(module, input, "reference"))
    new_process()
    card.faults = {(mode, "forward"): "refused" for mode in MODES}
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="FUSEDRNN_BACKEND=reference"):
        compiled(input)


def test_the_caller_notices_nothing(checks):
    module, input = clipped(), torch.randn(2, 3, 3, requires_grad=True)
    before = torch.get_rng_state()
    with torch.autocast(input.device.type, torch.bfloat16):
        output = checkpoint(module, input, use_reentrant=False)[0]
    assert checks and torch.equal(torch.get_rng_state(), before)
    assert all(parameter.grad is None for parameter in module.parameters())
    output.sum().backward()
    assert module.clip_stats()["cr_l0"].processed == 2 * 3


def test_nothing_is_tried_when_forced_or_during_capture(checks):
    module, input = clipped(), torch.randn(1, 2, 3)
    with torch.inference_mode():
        with fusedrnn.use_backend("triton"):
            module(input)
        with mock.patch.object(gpu, "capturing", return_value=True):
            module(input)
        assert not checks
        module(input)
        assert checks


def test_a_lack_of_memory_is_not_blamed_on_the_kernel():
    with mock.patch.object(self_check, "Draw", side_effect=torch.OutOfMemoryError):
        with pytest.warns(RuntimeWarning, match="no memory"), triton_launches() as launches:
            results(clipped(), torch.randn(1, 2, 3))
    assert "lstm_backward_kernel" in launches


def lookup():
    weight = torch.randn(4, 3, requires_grad=True)
    return torch.autograd.grad(fusedrnn.functional.embedding(torch.arange(70) % 4, weight).sum(), weight)[0]


def limited_step():
    weight = torch.randn(5, requires_grad=True)
    weight.grad = torch.randn(5)
    fusedrnn.optim.SGD([weight], lr=1.0, max_change=0.1).step()
    return weight


def lattice():
    return torch.tensor([[0]]), torch.tensor([2]), torch.tensor([1])


def loss():
    return fusedrnn.functional.rnnt_loss(torch.randn(1, 2, 2, 3), *lattice())


def joint_loss():
    floats = torch.randn(1, 2, 4), torch.randn(1, 2, 4), torch.randn(3, 4), None
    return fusedrnn.functional.rnnt_joint_loss(*floats, *lattice())


def bag():
    return fusedrnn.functional.embedding_bag(torch.arange(600).view(2, 300) % 4, torch.randn(4, 3))


def limited_gradient(limit):
    weight = torch.randn(2, 5, requires_grad=True)
    return torch.autograd.grad(limit(weight).square().sum(), weight)[0]


def cross_entropy():
    return fusedrnn.functional.linear_cross_entropy(torch.randn(9, 2), torch.randn(4000, 2), torch.arange(9))


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.parametrize(
    ("call", "module", "launcher"),
    [
        (lookup, embedding, "sum_runs"),
        (limited_step, step, "step"),
        (loss, rnnt, "sum_paths"),
        (joint_loss, rnnt, "join_backward"),
        (bag, embedding_bag, "reduce_bags"),
        (lambda: limited_gradient(fusedrnn.ClipGradient(0.1)), clip, "clipped"),
        (lambda: limited_gradient(lambda x: fusedrnn.functional.max_change(x, 0.1, 1.0)), step, "step"),
        (cross_entropy, rnnt, "differentiate_rows"),
    ],
)
def test_the_other_ops(monkeypatch, checks, call, module, launcher, broken):
    with fusedrnn.use_backend("reference"):
        expected = call()
    if broken:
        monkeypatch.setattr(module, launcher, lambda *_: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(0)
            with triton_launches() as launches:
                assert_matches(call(), expected)
    assert len(checks) == 1 and bool(launches) != broken
    assert sum("failed its check" in str(warning.message) for warning in caught) == broken


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_call_that_is_being_traced_is_checked_too(checks):
    module, input = fusedrnn.LSTM(3, 6, peephole=True, bptt_steps=2), torch.randn(5, 2, 3)
    traced = torch.jit.trace(module, input[:3], check_trace=False)
    assert checks and "fusedrnn::scan" in str(traced.graph)
    assert_matches(traced(input)[0], module(input)[0])
