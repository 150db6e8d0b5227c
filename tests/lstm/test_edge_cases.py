"""Unusual calls that the host code must get right on whichever path they take."""

import copy
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedrnn
from fusedrnn.ops.scan import op as scan
from tests.helpers.backends import backends_that_run, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import random_state, results, with_peepholes

INPUT = torch.linspace(-1, 1, 24).view(4, 2, 3)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("training", [False, True])
def test_a_trace_of_pytorchs_op_passes_its_own_check(training):
    module = fusedrnn.LSTM(3, 5).train(training)
    assert torch.equal(torch.jit.trace(module, INPUT)(INPUT)[0], module(INPUT)[0])


class WithLock(fusedrnn.LSTM):
    def __getstate__(self):
        return super().__getstate__() | {"lock": None}


def test_deep_copies_of_a_parametrized_module_and_of_a_subclass():
    locked = WithLock(3, 5)
    locked.lock = threading.Lock()
    for module in (parametrizations.weight_norm(fusedrnn.LSTM(3, 5), "weight_hh_l0"), locked):
        twin = copy.deepcopy(module)
        assert type(twin) is type(module) and twin.weight_ih_l0 is not module.weight_ih_l0
        assert torch.equal(twin(INPUT)[0], module(INPUT)[0])


def test_a_module_of_16_bits_under_autocast_to_the_other_16():
    module = fusedrnn.LSTM(3, 5, peephole=True, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = module(INPUT.half())
    assert_matches(output, module.float()(INPUT)[0], torch.bfloat16)


def test_weight_dropout_spares_an_input_weight_that_is_tied_to_the_recurrent_one():
    module = fusedrnn.LSTM(3, 3, weight_dropout=1.0)
    module.weight_ih_l0 = module.weight_hh_l0
    with running_on("reference"):
        expected = module(INPUT)[0]
    with running_on("native"):
        assert_matches(module(INPUT)[0], expected)


def test_the_function_names_a_wrong_dtype_on_pytorchs_op_too():
    with pytest.raises(RuntimeError, match="torch.float32 and parameter tensor with torch.float64"):
        fusedrnn.functional.lstm(INPUT, None, torch.ones(20, 3), torch.ones(20, 5), torch.ones(20).double())


def test_the_forms_of_a_state():
    cell, stacked = fusedrnn.LSTMCell(3, 5), torch.randn(2, 5)
    assert torch.equal(cell(INPUT[0, 0], stacked)[0], cell(INPUT[0, 0], tuple(stacked))[0])
    with pytest.raises(RuntimeError, match="Expected 2 hidden states, got 3"):
        fusedrnn.LSTM(3, 5)(INPUT, tuple(torch.zeros(3, 1, 2, 5)))


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("frozen", ["nothing", "bias_ih", "_reverse", "weight"])
def test_the_short_triton_path_gives_the_bits_of_the_registered_op(dtype, frozen):
    """A dispatch mode must see the op, so under one the call takes the longer path."""
    with (
        running_on("triton") as device,
        mock.patch.object(scan, "scan_op", wraps=scan.scan_op) as registered,
    ):
        module = fusedrnn.LSTM(3, 5, bidirectional=True, proj_size=2, peephole=True, clip_threshold=0.5)
        with_peepholes(module).to(device, dtype)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(frozen not in name)
        hx = random_state(module, 2)
        got, counts = results(module, INPUT[:2], hx), module.clip_stats(reset=True)
        with Watching():
            expected = results(module, INPUT[:2], hx)
    assert registered.call_count == 1 and module.clip_stats() == counts
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_the_short_triton_path_takes_a_gradient_that_has_no_memory():
    """The derivative of `sgn` is a zero tensor, whose address is null."""
    with running_on("triton") as device:
        module = fusedrnn.LSTM(3, 5, device=device)
        output, (h, _) = module(INPUT.to(device))
        got = torch.autograd.grad(output.sgn().sum() + h.sum(), module.weight_hh_l0, retain_graph=True)
        assert torch.equal(*got, *torch.autograd.grad(h.sum(), module.weight_hh_l0))


def test_the_short_triton_path_takes_numpys_integers():
    def gradient(integer):
        module.bptt_steps = integer(2)
        output, _ = module(INPUT.to(device), grad_window=(integer(1), integer(4)))
        return torch.autograd.grad(output.sum(), module.weight_hh_l0)[0]

    with running_on("triton") as device:
        module = fusedrnn.LSTM(3, 5, device=device)
        assert torch.equal(gradient(np.int64), gradient(int))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_dispatch_mode_around_backward_alone_sees_the_triton_op(checkpointed):
    def loss(input):
        with fusedrnn.use_backend("triton"):
            return module(input)[0].sum()

    with running_on("triton") as device:
        module, input = fusedrnn.LSTM(3, 5, device=device), INPUT[:2].to(device)
        expected = torch.autograd.grad(loss(input), list(module.parameters()))
        total = checkpoint(loss, input, use_reentrant=False) if checkpointed else loss(input)
        with (
            FlopCounterMode(display=False),
            mock.patch.object(scan, "scan_backward_op", wraps=scan.scan_backward_op) as op,
        ):
            got = torch.autograd.grad(total, list(module.parameters()))
    assert op.call_count == 1
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_the_short_triton_path_notices_a_weight_that_changed_before_backward():
    with running_on("triton") as device:
        module = fusedrnn.LSTM(3, 5, device=device)
        output, _ = module(INPUT.to(device))
    nn.init.zeros_(module.weight_hh_l0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "clip_threshold", 1.0),
        lambda module: module.train(),
        lambda module: fusedrnn.optim.NaturalGradient(module),
    ],
    ids=["an option", "the mode", "natural gradient"],
)
def test_a_repeated_short_call_sees_a_change(change):
    module = fusedrnn.LSTM(3, 5, recurrent_dropout=0.5).eval()
    with backends_that_run() as ran:
        first, second = module(INPUT), module(INPUT)
    assert ran == ["native", "native"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    change(module)
    with backends_that_run() as ran:
        module(INPUT)
    assert set(ran) == {"cpu"}


def test_a_repeated_short_call_is_checked_like_the_first():
    hx = torch.zeros(1, 2, 5), torch.zeros(1, 2, 5)
    fusedrnn.LSTM(3, 5)(INPUT, hx)
    with pytest.raises(RuntimeError, match=r"Expected hidden.1. size"):
        fusedrnn.LSTM(3, 5)(INPUT, (hx[0], hx[1][:, :1]))
    with pytest.raises(RuntimeError, match=r"Expected hidden.0. size"):
        fusedrnn.LSTM(3, 5, 2)(INPUT, hx)
    with pytest.raises(ValueError, match="does not match weight dtype"):
        doubles = dict(fusedrnn.LSTM(3, 5).double().named_parameters())
        torch.func.functional_call(fusedrnn.LSTM(3, 5), doubles, (INPUT, hx))


@pytest.mark.parametrize("backend", ["auto", "cpu", "reference"])
@pytest.mark.parametrize(
    ("arguments", "removed"),
    [
        ({}, "bias_hh_l0"),
        ({}, "bias_ih_l0"),
        ({"num_layers": 2}, "bias_hh_l1"),
        ({"bidirectional": True}, "bias_hh_l0"),
    ],
)
def test_a_bias_that_is_set_to_none_acts_as_zeros_in_every_call(backend, arguments, removed):
    module = fusedrnn.LSTM(3, 5, **arguments)
    nn.init.zeros_(getattr(module, removed))
    with running_on(backend):
        expected = module(INPUT)
        setattr(module, removed, None)
        for _ in range(2):
            torch.testing.assert_close(module(INPUT), expected, rtol=0, atol=0)


def test_a_grad_scale_that_has_no_hash():
    class Scale(list):
        def __call__(self):
            return 2.0

    scale = Scale()
    assert fusedrnn.LSTM(3, 5, grad_scale=scale)(INPUT)[0].shape == (4, 2, 5)
