"""The timing of our layers against cuDNN, and of our launch plans. The clock is made up: nothing is timed."""

import shutil
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fusedrnn
from fusedrnn.dispatch import autotune, gpu, plans
from fusedrnn.ops.scan import loop_trials, lstm_trials
from tests.helpers.backends import triton_launches

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture
def seconds(monkeypatch):
    """What each back end takes."""
    seconds = {"triton": 1.0, "native": 2.0}
    monkeypatch.setattr(autotune, "_seconds", lambda name, case, device: seconds[name])
    monkeypatch.setattr(lstm_trials, "passes", lambda *_: True)
    monkeypatch.setattr(loop_trials, "_pass", lambda *_: True)
    return seconds


@pytest.fixture
def races(monkeypatch):
    """A list that gains an item whenever a class of shape is timed."""
    found, fastest = [], autotune._fastest
    monkeypatch.setattr(autotune, "_fastest", lambda *args: found.append(args) or fastest(*args))
    return found


def chosen(T=3, B=3, training=True, kind=fusedrnn.LSTM, **arguments):
    module = kind(3, 5, **arguments).train(training)
    return fusedrnn.explain(module, torch.zeros(T, B, 3)).choices[0].name


def test_a_class_of_shape_is_timed_once(seconds, races):
    assert chosen() == "triton"
    seconds["triton"] = 3.0
    assert chosen(T=4, B=4) == "triton" and len(races) == 1
    assert {chosen(T=5), chosen(B=5), chosen(training=False), chosen(proj_size=2)} == {"native"}
    assert chosen(peephole=True) == "triton" and len(races) == 5


def test_each_kind_of_cell_is_a_class_of_its_own(seconds, races):
    assert chosen(kind=fusedrnn.GRU) == chosen(kind=fusedrnn.RNN) == "triton"
    seconds["triton"] = 3.0
    assert chosen(kind=fusedrnn.RNN, nonlinearity="relu") == chosen() == "native"
    assert (
        chosen(kind=fusedrnn.GRU) == chosen(kind=fusedrnn.GRU, bptt_steps=2) == "triton" and len(races) == 4
    )


def test_a_later_process_remembers_the_winner_of_its_own_card(seconds, races, monkeypatch):
    chosen()
    seconds["triton"] = 3.0
    autotune._winners.clear()
    assert chosen() == "triton" and len(races) == 1
    autotune._winners.clear()
    monkeypatch.setattr(autotune, "_setup_digest", autotune._setup_digest.__wrapped__)
    monkeypatch.setattr(gpu, "hardware", lambda device: "another card")
    assert chosen() == "native"


def test_a_change_to_the_kernels_source_forgets_the_winners(seconds, races, monkeypatch, tmp_path):
    kernels = shutil.copytree(autotune._KERNELS, tmp_path / "kernels")
    monkeypatch.setattr(autotune, "_KERNELS", kernels)
    monkeypatch.setattr(autotune, "_setup_digest", autotune._setup_digest.__wrapped__)
    chosen()
    seconds["triton"] = 3.0
    autotune._winners.clear()
    monkeypatch.setattr(fusedrnn, "__version__", "another version")
    assert chosen() == "triton"
    autotune._winners.clear()
    (kernels / "scan" / "source.py").write_text("")
    assert chosen() == "native"


def test_a_cache_that_cannot_be_written_costs_only_the_memory_of_it(seconds, races, tmp_path):
    (tmp_path / "auto").touch()
    assert chosen() == chosen() == "triton" and len(races) == 1


def test_a_timing_that_fails_is_neither_repeated_nor_stored(seconds, races, monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "_seconds", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert chosen() == chosen() == "native" and len(races) == 1 and not list(tmp_path.iterdir())


def test_a_fixed_rule_decides_under_deterministic_algorithms(seconds, races):
    assert chosen() == "triton"
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert (chosen(), chosen(proj_size=2), len(races)) == ("native", "triton", 1)


def test_capture_takes_what_is_known_and_times_nothing(seconds, races):
    with mock.patch.object(gpu, "capturing", return_value=True):
        assert chosen() == "native" and not races
    assert chosen() == "triton"
    with mock.patch.object(gpu, "capturing", return_value=True):
        assert chosen() == "triton"


def test_grad_mode_does_not_change_a_module_s_back_end(seconds):
    """Else a checkpoint's second pass could draw other dropout masks than its first."""
    with torch.no_grad():
        assert chosen() == "triton"
    seconds["triton"] = 3.0
    assert chosen() == "triton"


@pytest.mark.parametrize("form", ["packed stack", "autocast", "function", "gru"])
def test_both_sides_really_run_and_the_caller_notices_nothing(monkeypatch, form):
    ran, seconds = {}, autotune._seconds

    def untimed(backend, step, device):
        with triton_launches() as ran[backend]:
            seconds(backend, step, device)
        return 1.0

    monkeypatch.setattr(autotune, "_seconds", untimed)
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    monkeypatch.setattr(lstm_trials, "passes", lambda *_: True)
    monkeypatch.setattr(loop_trials, "_pass", lambda *_: True)
    module, input = fusedrnn.LSTM(3, 5, 2, dropout=0.5, proj_size=2), torch.randn(1, 2, 3)
    module = fusedrnn.GRU(3, 5, 2, dropout=0.5) if form == "gru" else module
    before = torch.get_rng_state()
    if form == "function":
        weights = module.weight_ih_l0, module.weight_hh_l0, module.bias_ih_l0
        fusedrnn.functional.lstm(input, None, *weights, weight_hr=module.weight_hr_l0)
    else:
        with torch.autocast(input.device.type, enabled=form == "autocast"):
            fusedrnn.explain(
                module,
                input
                if form == "autocast"
                else pack_padded_sequence(input, torch.tensor([1, 1], device="cpu")),
            )
    assert ran["triton"] if form == "gru" else "lstm_backward_kernel" in ran["triton"]
    assert not ran["native"]
    assert list(autotune._winners.values()) == ["native"], "a tie goes to PyTorch"
    assert torch.equal(torch.get_rng_state(), before)
    assert all(parameter.grad is None for parameter in module.parameters())


def modes_that_run(card, B=3):
    """The launch modes of a call that cuDNN cannot do, after any checks and timings."""
    module, input = fusedrnn.LSTM(3, 5, peephole=True), torch.randn(1, B, 3)
    fusedrnn.explain(module, input)
    card.ran.clear()
    module(input)[0].sum().backward()
    return [mode for mode, _ in card.ran]


def test_the_fastest_plan_runs_and_is_remembered(card, checks, new_process):
    card.seconds["resident"] = 3.0
    assert modes_that_run(card) == ["streaming", "streaming"]
    assert len(card.timed) == len(checks) == 4, "each scan has two rivals, and each is checked first"
    new_process()
    assert modes_that_run(card, B=4) == ["streaming", "streaming"]
    assert len(card.timed) == 4 and len(checks) == 6, "a later process checks only the winners"
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert modes_that_run(card) == ["resident", "resident"]


def test_a_faulty_plan_cannot_win(card):
    card.seconds["resident"], card.faults = 3.0, {("streaming", "backward"): 1.05}
    with pytest.warns(RuntimeWarning, match="streaming LSTM backward"):
        assert modes_that_run(card) == ["streaming", "resident"]


def test_a_timing_runs_one_scan_on_its_own_plan(card, monkeypatch):
    ran = []

    def run_case(name, case, device):
        card.ran.clear()
        case()
        ran.extend(card.ran)
        return 1.0

    monkeypatch.setattr(autotune, "_seconds", run_case)
    monkeypatch.setattr(plans, "_TIMED_STEPS", 4)
    fusedrnn.explain(fusedrnn.LSTMP(3, 5, 2, 1, delay=-2), torch.randn(1, 2, 3))
    assert ran == [(mode, scan) for scan in ("forward", "backward") for mode in ("resident", "streaming")]


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_op_is_timed_in_the_modules_mode(monkeypatch, training):
    def run_native(name, case, device):
        if name == "native":
            case()
        return 1.0

    monkeypatch.setattr(autotune, "_seconds", run_native)
    monkeypatch.setattr(lstm_trials, "passes", lambda *_: True)
    with mock.patch.object(torch, "lstm", wraps=torch.lstm) as op:
        chosen(training=training)
    *_, train, _bidirectional, _batch_first = op.call_args.args
    assert train == training


def test_a_module_on_the_wrong_device_raises_before_anything_is_timed(seconds, races):
    with pytest.raises(RuntimeError, match="not at the same device"):
        fusedrnn.LSTM(3, 5, device="meta")(torch.zeros(3, 3, 3))
    assert not races and chosen() == "triton"
