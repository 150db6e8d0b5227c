"""Bad options are refused by name, and the back end is the one that was asked for."""

import re
import threading
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn import LSTM, LSTMP
from fusedrnn.dispatch import backend
from tests.helpers.child import in_child

INPUT = torch.zeros(4, 2, 3)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((kind, "clip_mode", "norm") for kind in (LSTM, LSTMP)),
        *(
            (kind, "clip_threshold", value)
            for kind in (LSTM, LSTMP)
            for value in (0, -1.0, float("nan"), "30")
        ),
        *((LSTM, "bptt_steps", value) for value in (0, -2, 1.5, True)),
        (LSTM, "weight_dropout", 1.5),
        (LSTM, "recurrent_dropout", -0.1),
        (LSTM, "grad_scale", 0),
        (LSTMP, "delay", 0),
        (LSTMP, "decay_time", 1),
        (LSTMP, "zeroing_threshold", 0),
        (LSTMP, "zeroing_interval", 0),
        (LSTMP, "nonrec_proj_size", 2),
        (LSTMP, "proj_size", -1),
    ],
)
def test_bad_option(kind, name, value):
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(repr(value))}"):
        kind(3, 5, **{name: value})


def test_options_that_do_not_combine():
    with pytest.raises(ValueError, match="None switches it off"):
        LSTM(3, 5, clip_threshold=0)
    with pytest.raises(ValueError, match="decay_time needs clip_mode='joint'"):
        LSTMP(3, 5, decay_time=20, clip_mode="split")
    with pytest.raises(ValueError, match="zeroing_threshold.*'value'"):
        LSTMP(3, 5, zeroing_threshold=15, clip_mode="value")
    with pytest.raises(ValueError, match="mode.*'joint'"):
        fusedrnn.ClipGradient(1.0, "joint")
    packed = torch.nn.utils.rnn.pack_padded_sequence(INPUT, [4, 2])
    for option in ({"lengths": [4, 2]}, {"reset": torch.zeros(4, 2, dtype=torch.bool)}):
        with pytest.raises(ValueError, match="packed"):
            LSTM(3, 5)(packed, **option)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("grad_window", (-1, 2), "(-1, 2)"),
        ("grad_window", (None, -1), "(None, -1)"),
        ("grad_window", (2, 2), "(2, 2)"),
        ("grad_window", (None, 0), "(None, 0)"),
        ("grad_window", 3, "3"),
        ("lengths", [5, 1], "[5]"),
        ("lengths", torch.tensor([2, -1]), "[-1]"),
        ("lengths", [1], "[1]"),
        ("lengths", [1.0, 2.0], "float32"),
        ("reset", torch.zeros(2, 4, dtype=torch.bool), "[2, 4]"),
        ("reset", [[0, 0]] * 4, "list"),
    ],
)
def test_bad_call(name, value, shown):
    module = LSTM(3, 5)
    weights = module.weight_ih_l0, module.weight_hh_l0
    for call in (module, lambda x, **option: fusedrnn.functional.lstm(x, None, *weights, **option)):
        with pytest.raises((ValueError, TypeError), match=f"{name}.*{re.escape(shown)}"):
            call(INPUT, **{name: value})


def test_lengths_that_cannot_be_checked_are_clamped():
    """As on a GPU, where a check would wait for the device: under vmap there is none either."""
    module, input = LSTM(3, 5), torch.randn(4, 2, 3)
    clamped = torch.vmap(lambda lengths: module(input, lengths=lengths)[0])(torch.tensor([[9, -3]]))
    torch.testing.assert_close(clamped[0], module(input, lengths=[4, 0])[0])


@pytest.mark.parametrize(
    ("name", "module", "reason"),
    [
        ("native", LSTM(3, 5, peephole=True, bptt_steps=2), "no peephole or bptt_steps"),
        ("native", LSTMP(3, 5), "no Kaldi layer"),
        ("cpu", LSTM(3, 5).double(), "not torch.float64"),
        ("triton", LSTM(3, 5).double(), "not torch.float64"),
        ("cpu", LSTM(3, 5, device="meta"), "on meta"),
    ],
)
def test_a_forced_back_end_says_why_it_cannot_run(name, module, reason):
    with fusedrnn.use_backend(name), pytest.raises(RuntimeError, match=f"'{name}'.*{reason}"):
        module(INPUT.to(next(module.parameters())))


def triton_on_cpu_tensors():
    with pytest.raises(RuntimeError) as error:
        LSTM(3, 5)(INPUT)
    return str(error.value)


def test_triton_needs_a_card_or_the_interpreter():
    assert "needs a CUDA device" in in_child(triton_on_cpu_tensors, env={"FUSEDRNN_BACKEND": "triton"})


def test_use_backend_nests_and_belongs_to_its_thread(monkeypatch):
    seen = []
    with fusedrnn.use_backend("reference"):
        with fusedrnn.use_backend("cpu"):
            thread = threading.Thread(target=lambda: seen.append(backend.requested()))
            thread.start()
            thread.join()
        seen.append(backend.requested())
    assert seen == ["auto", "reference"]
    with pytest.raises(ValueError, match="'cuda'"), fusedrnn.use_backend("cuda"):
        pass
    monkeypatch.setenv("FUSEDRNN_BACKEND", "fast")
    with pytest.raises(ValueError, match="FUSEDRNN_BACKEND.*'fast'"):
        LSTM(3, 5)(INPUT)


def test_explain():
    lines = fusedrnn.explain(LSTM(3, 5, 2, peephole=True), INPUT).splitlines()
    assert lines == [f"layer {k}: cpu (PyTorch's own LSTM has no peephole)" for k in range(2)]
    assert "native" in fusedrnn.explain(LSTM(3, 5), INPUT)
    assert "cpu" in fusedrnn.explain(LSTM(3, 5), INPUT, lengths=[4, 1])
    assert "cpu" in fusedrnn.explain(LSTM(3, 1024, device="cpu"), INPUT)
    assert re.search("reference.*float64", fusedrnn.explain(LSTMP(3, 5).double(), INPUT.double()))
    with pytest.raises(TypeError, match="explain takes"):
        fusedrnn.explain(torch.lstm, INPUT)


@pytest.mark.parametrize(
    ("T", "B", "H", "ours"),
    [
        (4, 2, 5, False),
        (64, 1, 256, True),
        (1, 64, 256, False),
        (1, 1, 800, True),
        (100, 8, 64, True),
        (32, 8, 128, False),
    ],
)
@pytest.mark.parametrize("batch_first", [False, True])
def test_what_runs_is_what_explain_says(T, B, H, ours, batch_first):
    module, input = LSTM(3, H, batch_first=batch_first), torch.zeros((B, T, 3) if batch_first else (T, B, 3))
    with mock.patch.object(torch, "lstm", wraps=torch.lstm) as native:
        module(input)
    assert native.called == ("native" in fusedrnn.explain(module, input)) == (not ours)
