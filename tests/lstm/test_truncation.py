"""Truncation, lengths and resets, against `nn.LSTM` driven by hand."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fusedrnn
from tests.helpers.backends import OURS, device_of, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import random_state, results, results_on, twins, with_peepholes

pytestmark = pytest.mark.parametrize("backend", OURS)
T, B = 7, 3


def by_hand(stock, *, cut=lambda t: False, frozen=lambda t: False, reset=None):
    """A bidirectional stack, one step of `nn.LSTM` at a time. `cut(t)` parts the steps t - 1 and t."""

    def direction(x, state, layer, reverse):
        single = nn.LSTM(x.shape[-1], stock.hidden_size, proj_size=stock.proj_size).double()
        names = [name for name, _ in single.named_parameters()]
        weights = {name: getattr(stock, f"{name[:-1]}{layer}{'_reverse' * reverse}") for name in names}
        outputs = [None] * T
        for t in range(T)[:: -1 if reverse else 1]:
            later = t + reverse
            if 0 < later < T and cut(later):
                state = tuple(s.detach() for s in state)
            if reset is not None and later < T:
                state = tuple(s * ~reset[later, :, None] for s in state)
            with torch.no_grad() if frozen(t) else contextlib.nullcontext():
                outputs[t], state = torch.func.functional_call(single, weights, (x[t : t + 1], state))
        return torch.cat(outputs), *state

    def call(x, hx):
        finals = []
        for layer in range(stock.num_layers):
            runs = [direction(x, tuple(s[2 * layer + d][None] for s in hx), layer, d) for d in (0, 1)]
            x, finals = torch.cat([run[0] for run in runs], -1), finals + runs
        return x, (torch.cat([run[1] for run in finals]), torch.cat([run[2] for run in finals]))

    return call


def stack(**options):
    ours, stock = twins(3, 6, 2, bidirectional=True, proj_size=4, options=options)
    return ours, stock, torch.randn(T, B, 3), random_state(ours, B)


@pytest.mark.parametrize("steps", [1, 3, 7])
def test_bptt_steps_detaches(backend, steps):
    ours, stock, *inputs = stack(bptt_steps=steps)
    expected = results(stock, *inputs, call=by_hand(stock, cut=lambda t: t % steps == 0))
    assert_matches(results_on(backend, ours, *inputs)[0], expected)


@pytest.mark.parametrize(
    ("start", "stop", "steps"), [(2, None, None), (None, 3, None), (1, 6, 2), (6, 99, 4)]
)
def test_grad_window_is_no_grad(backend, start, stop, steps):
    ours, stock, *inputs = stack(bptt_steps=steps)
    call = by_hand(stock, cut=lambda t: t % (steps or T) == 0, frozen=lambda t: t not in range(T)[start:stop])
    got = results_on(backend, ours, *inputs, grad_window=(start, stop))[0]
    assert_matches(got, results(stock, *inputs, call=call))


def test_a_window_past_the_end_gives_zero_gradients(backend):
    ours, stock, *inputs = stack()
    got = results_on(backend, ours, *inputs, grad_window=(T, None))[0]
    assert_matches(got, {name: x * ("grad" not in name) for name, x in results(stock, *inputs).items()})


def test_reset_starts_a_new_sequence(backend):
    ours, stock, *inputs = stack()
    reset = torch.zeros(T, B, dtype=torch.bool)
    reset[0, 0] = reset[3, 0] = reset[4, 0] = reset[T - 1, 1] = True
    expected = results(stock, *inputs, call=by_hand(stock, reset=reset))
    assert_matches(results_on(backend, ours, *inputs, reset=reset)[0], expected)


@pytest.mark.parametrize("poisoned", [slice(0, 3), slice(3, T)])
def test_nan_does_not_cross_a_reset(backend, poisoned):
    module = with_peepholes(fusedrnn.LSTM(3, 6, bidirectional=True, peephole=True, clip_threshold=0.5))
    input, reset = torch.randn(T, B, 3), (torch.arange(T) == 3)[:, None].expand(T, B)
    clean = results_on(backend, module, input, reset=reset)[0]
    input[poisoned] = torch.nan
    got, other = results_on(backend, module, input, reset=reset)[0], input[:, 0, 0].isfinite()
    for name in ("output", "grad of input"):
        assert torch.equal(got[name][other], clean[name][other])


def test_lengths_equal_packing_whatever_the_padding_holds(backend):
    ours, stock, input, hx = stack()
    lengths = torch.tensor([4, T, 1])

    def packed(x, hx):
        output, hx = stock(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        return pad_packed_sequence(output)[0], hx

    expected = results(stock, input, hx, call=packed)
    padding = torch.arange(T)[:, None] >= lengths
    input[padding] = torch.nan
    assert_matches(results_on(backend, ours, input, hx, lengths=lengths, reset=padding)[0], expected)


def test_nan_in_the_gradient_of_the_padding_reaches_nothing(backend):
    with running_on(backend) as device:
        module = fusedrnn.LSTMP(3, 6, 2, 2, device=device)
        output, _ = module(torch.randn(3, 2, 3, device=device), lengths=[3, 1])
        upstream = torch.ones_like(output)
        upstream[1:, 1] = torch.nan
        assert all(
            grad.isfinite().all() for grad in torch.autograd.grad(output, list(module.parameters()), upstream)
        )


def test_a_row_of_length_zero_returns_its_initial_state(backend):
    ours, _, input, hx = stack(clip_threshold=0.01, bptt_steps=2)
    with running_on(backend) as device:
        hx = tuple(x.to(device).requires_grad_() for x in hx)
        output, final = ours.to(device)(input.to(device), hx, lengths=[2, 0, T], grad_window=(1, 5))
        grads = torch.autograd.grad(final[0].sum() + final[1].sum(), hx)
    assert not output[:, 1].any()
    for before, after, grad in zip(hx, final, grads, strict=True):
        assert torch.equal(after[:, 1], before[:, 1]) and (grad[:, 1] == 1).all()


CHAINED = {
    "joint": lambda: fusedrnn.LSTM(3, 6, 2, peephole=True, clip_threshold=0.5),
    "split": lambda: fusedrnn.LSTM(3, 6, proj_size=2, clip_threshold=0.5, clip_mode="split"),
    "value": lambda: fusedrnn.LSTM(3, 6, clip_threshold=0.2, clip_mode="value"),
    "delay": lambda: fusedrnn.LSTMP(3, 6, 2, 1, delay=-3, decay_time=9, clip_threshold=0.5),
    "backwards": lambda: fusedrnn.LSTMP(3, 6, delay=2, zeroing_threshold=0.7, zeroing_interval=3),
}


@pytest.mark.parametrize("chunk", [1, 4])
@pytest.mark.parametrize("name", CHAINED)
def test_chained_calls_equal_one_long_call(backend, name, chunk):
    module = with_peepholes(CHAINED[name]())
    input, hx, lengths = torch.randn(T, B, 3), random_state(module, B), torch.tensor([T, 2, 5])
    expected, counts = results_on("reference", module, input, hx, lengths=lengths, dtype=torch.float64)

    def chained(input, hx):
        outputs = {}
        for start in range(0, T, chunk)[:: -1 if name == "backwards" else 1]:
            piece = input[start : start + chunk]
            time = {"first_frame_time": start} if isinstance(module, fusedrnn.LSTMP) else {}
            outputs[start], hx = module(piece, hx, lengths=(lengths - start).clamp(0, len(piece)), **time)
        return torch.cat([outputs[start] for start in sorted(outputs)]), hx

    with running_on(backend) as device:
        assert_matches(results(module.to(device), input, hx, call=chained), expected)
    assert module.clip_stats() == counts


def test_dropout_masks_are_held_for_the_call_and_off_in_eval(backend):
    ours, stock = twins(3, 8, options={"weight_dropout": 0.5, "recurrent_dropout": 0.25})
    input = torch.randn(T, 1, 3)
    torch.manual_seed(1)
    masks = [torch.ones(shape, device=device_of(backend)) for shape in ((32, 8), (1, 8))]
    mask = (nn.functional.dropout(masks[0], 0.5) * nn.functional.dropout(masks[1], 0.25)).cpu()

    def masked(input, hx):  # with one row, a mask on the state is a mask on the weights' columns
        return torch.func.functional_call(stock, {"weight_hh_l0": stock.weight_hh_l0 * mask}, (input, hx))

    torch.manual_seed(1)
    assert_matches(results_on(backend, ours, input)[0], results(stock, input, call=masked))
    assert_matches(results_on(backend, copy.deepcopy(ours).eval(), input)[0], results(stock, input))
