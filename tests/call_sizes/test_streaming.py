"""Inference of a step or a few, which runs a whole stack in one launch."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import fusedrnn
from fusedrnn.ops.rnn import choice
from tests.helpers.backends import backends_that_run, poisoned_memory
from tests.helpers.compare import assert_matches
from tests.lstm.cases import map_state, random_state, states_of, with_peepholes

LAYERS = {
    "plain": lambda: fusedrnn.LSTM(5, 21),
    "one cell": lambda: fusedrnn.LSTM(1, 1, bias=False),
    "projected": lambda: fusedrnn.LSTM(19, 70, 3, proj_size=33, peephole=True, clip_threshold=1.0),
    "batch first": lambda: fusedrnn.LSTM(5, 21, 2, batch_first=True, dropout=0.5, recurrent_dropout=0.5),
    "GRU": lambda: fusedrnn.GRU(5, 21, 2),
    "RNN": lambda: fusedrnn.RNN(5, 21, nonlinearity="relu", batch_first=True),
    "Kaldi": lambda: fusedrnn.LSTMP(5, 21, 7, 3, decay_time=10),
    "Kaldi in reverse": lambda: fusedrnn.LSTMP(5, 21, delay=1),
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def by_name(results):
    return dict(enumerate([results[0], *states_of(results[1])]))


def expected_of(module, input, hx=None, **options):
    hx = None if hx is None else map_state(torch.Tensor.double, hx)
    with fusedrnn.use_backend("reference"):
        return by_name(copy.deepcopy(module).double()(input.double(), hx, **options))


def assert_one_launch_matches(module, input, hx=None, **options):
    """The second call takes the remembered route."""
    expected, before = expected_of(module, input, hx, **options), copy.deepcopy(hx)
    for _ in range(2):
        with poisoned_memory(), backends_that_run() as ran:
            got = by_name(module(input, hx, **options))
        assert ran == ["cpu"]
        assert_matches(got, expected)
        assert len({x.data_ptr() for x in got.values()}) == len(got)
    torch.testing.assert_close(hx, before, rtol=0, atol=0)


@pytest.mark.parametrize(("T", "B"), [(1, 1), (1, 7), (2, 1), (3, 5), (11, 4)])
@pytest.mark.parametrize("name", LAYERS)
def test_values(name, T, B):
    module = with_peepholes(LAYERS[name]()).eval()
    shape = (B, T) if getattr(module, "batch_first", False) else (T, B)
    input, hx = torch.randn(*shape, module.input_size), random_state(module, B)
    assert_one_launch_matches(module, input)
    assert_one_launch_matches(module, input, hx)
    assert {choice.name for choice in fusedrnn.explain(module, input).choices} == {"cpu"}
    if not isinstance(module, fusedrnn.LSTMP):
        assert_one_launch_matches(module, input, hx, reset=torch.rand(shape) < 0.5)
        unbatched = input[0] if module.batch_first else input[:, 0]
        assert_one_launch_matches(
            module, unbatched, map_state(lambda x: x[:, 0], hx), reset=torch.rand(T) < 0.5
        )


@pytest.mark.parametrize("options", [{}, {"peephole": True}, {"bias": False}])
def test_the_cell(options):
    cell, input = with_peepholes(fusedrnn.LSTMCell(5, 21, **options)), torch.randn(3, 5)
    for hx in (None, (torch.randn(3, 21), torch.randn(3, 21))):
        assert_one_launch_matches(cell, input, hx)
    assert_one_launch_matches(cell, input[0])


def test_a_reset_forgets_a_state_that_is_not_finite():
    module, input = fusedrnn.GRU(5, 21), torch.randn(1, 2, 5)
    got = module(input, torch.full((1, 2, 21), torch.nan), reset=torch.ones(1, 2, dtype=torch.bool))
    assert_matches(by_name(got), expected_of(module, input))


def test_a_repeated_call_is_not_described_again():
    module, input = fusedrnn.LSTM(5, 21), torch.randn(1, 2, 5)
    module(input)
    with mock.patch.object(choice, "choose", side_effect=AssertionError):
        module(input)


CHANGES = {
    "through .data": lambda module: module.weight_hh_l0.data.mul_(2),
    "replaced": lambda module: setattr(module, "weight_ih_l0", nn.Parameter(torch.randn(84, 5))),
    "transposed": lambda module: setattr(module, "weight_hh_l0", nn.Parameter(torch.randn(21, 84).T / 5)),
    "no bias": lambda module: setattr(module, "bias_hh_l0", None),
    "parametrized": lambda module: nn.utils.parametrizations.weight_norm(module, "weight_hh_l0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_weights_acts_at_the_next_call(change):
    module, input = fusedrnn.LSTM(5, 21), torch.randn(2, 3, 5)
    module(input)
    CHANGES[change](module)
    assert_matches(by_name(module(input)), expected_of(module, input))


@pytest.mark.parametrize("weight", [torch.zeros(84, 20), torch.zeros(84, 21, dtype=torch.float64)])
def test_a_weight_that_no_longer_fits_raises(weight):
    module, input = fusedrnn.LSTM(5, 21), torch.randn(1, 3, 5)
    module(input)
    module.weight_hh_l0 = nn.Parameter(weight)
    with pytest.raises(RuntimeError, match="weight_hh|dtype"):
        module(input)


def test_a_remembered_route_gives_way_to_training_and_to_forward_mode():
    module, input = fusedrnn.LSTM(5, 21, 2, dropout=0.5).eval(), torch.randn(1, 3, 5)
    plain = module(input)[0]
    with torch.enable_grad():
        assert module(input)[0].requires_grad
    with forward_ad.dual_level(), fusedrnn.use_backend("cpu"):
        assert forward_ad.unpack_dual(module(forward_ad.make_dual(input, input))[0]).tangent is not None
    assert not torch.allclose(module.train()(input)[0], plain)


def test_several_threads_serve_one_module():
    module, inputs = fusedrnn.LSTM(5, 70), torch.randn(40, 2, 3, 5)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(module), inputs))
    for input, got in zip(inputs, found, strict=True):
        assert_matches(by_name(got), expected_of(module, input))


@pytest.mark.filterwarnings("error")
def test_a_cell_of_the_users_own_is_looped_over_a_step_or_two():
    module = fusedrnn.Recurrent(nn.GRUCell(5, 21))
    for steps, backend in ((1, "reference"), (16, "cpu")):
        with backends_that_run() as ran:
            module(input := torch.randn(steps, 2, 5))
        assert set(ran) == {backend} == {fusedrnn.explain(module, input).choices[0].name}
