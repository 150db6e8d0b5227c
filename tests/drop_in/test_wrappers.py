"""What people do to an `nn.LSTM`, `nn.GRU` or `nn.RNN`, done to ours."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fusedrnn
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import KINDS, arguments_for, results, results_on, states_of, with_peepholes


def drop_weights(module):
    """As AWD-LSTM's wrapper does: delete the parameter, and assign a plain tensor before each call."""
    module.raw = module._parameters.pop("weight_hh_l0")
    module.register_forward_pre_hook(lambda m, _: setattr(m, "weight_hh_l0", m.raw * (m.raw > 0)))


WRAPPERS = {
    "weight_norm": lambda m: parametrizations.weight_norm(m, "weight_hh_l0"),
    "old weight_norm": lambda m: nn.utils.weight_norm(m, "weight_ih_l0"),
    "orthogonal": lambda m: parametrizations.orthogonal(m, "weight_hh_l0", use_trivialization=False),
    "pruning": lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
    "weight drop": drop_weights,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("backend", (*OURS, "native"))
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", KINDS)
def test_wrappers_that_replace_a_weight(kind, wrapper, backend):
    input, found = torch.randn(3, 2, 3), []
    with running_on(backend) as device:
        for home in (fusedrnn, nn):
            torch.manual_seed(1)
            module = getattr(home, kind)(3, 5, device=device)
            WRAPPERS[wrapper](module)
            for _ in range(2):  # the second call must see the changed weights
                latest = results(module, input)
                torch.optim.SGD(module.parameters(), lr=0.1).step()
            found.append(latest)
    assert_matches(*found)


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_activation_checkpointing(kind, backend, reentrant):
    module = getattr(fusedrnn, kind)(
        3, 5, 2, dropout=0.3, weight_dropout=0.3, recurrent_dropout=0.3, clip_threshold=0.3
    )
    input = torch.randn(3, 2, 3)
    torch.manual_seed(1)
    expected, counts = results_on(backend, module, input)

    def flat(x):
        output, state = module(x)
        return output, *states_of(state)

    def checkpointed(x, hx):
        output, *state = checkpoint(flat, x, use_reentrant=reentrant)
        return output, state

    torch.manual_seed(1)
    with running_on(backend) as device:
        assert_matches(results(module.to(device), input, call=checkpointed), expected)
    assert module.clip_stats() == counts


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(
    ("kind", "arguments", "clipper"),
    [
        ("LSTMP", {"proj_size": 2}, "cr"),
        *((kind, {"clip_threshold": 1.0}, "h_l0") for kind in ("GRU", "RNN")),
    ],
)
def test_inference_mode_then_training(kind, arguments, clipper, backend):
    with running_on(backend) as device:
        module = getattr(fusedrnn, kind)(3, 5, **arguments, device=device)
        input = torch.randn(3, 2, 3, device=device)
        with torch.inference_mode():
            inferred = module(input, lengths=[3, 1])[0]
        output = module(input, lengths=[3, 1])[0]
        output.add_(0).sum().backward()
    assert torch.equal(inferred, output) and module.clip_stats()[clipper].processed == 4


@pytest.mark.parametrize(
    ("module", "input"),
    [
        (fusedrnn.LSTM(3, 5, 2, peephole=True, clip_threshold=1.0), torch.ones(2, 2, 3)),
        (fusedrnn.GRU(3, 5, 2, clip_threshold=1.0), torch.ones(2, 2, 3)),
        (fusedrnn.RNN(3, 5, 1, "relu", bptt_steps=2), torch.ones(2, 2, 3)),
        (fusedrnn.LSTMP(3, 5, 2), torch.ones(2, 2, 3)),
        (fusedrnn.LSTMCell(3, 5, peephole=True), torch.ones(2, 3)),
        (fusedrnn.MaxChange(fusedrnn.Embedding(3, 5), 1.0, 0.1), torch.tensor([2])),
        (fusedrnn.ClipGradient(1.0), torch.ones(2)),
    ],
)
def test_deepcopy_and_safe_pickles(module, input):
    expected, file = with_peepholes(module)(input)[0], io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    for twin in (copy.deepcopy(module), torch.load(file, weights_only=True)):
        assert repr(twin) == repr(module) and torch.equal(twin(input)[0], expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_meta_device(kind, assign):
    arguments = arguments_for(kind, bidirectional=True, proj_size=2, peephole=True, clip_threshold=0.1)
    real, input = getattr(fusedrnn, kind)(3, 5, **arguments), torch.randn(4, 2, 3)
    with torch.device("meta"):
        module = getattr(fusedrnn, kind)(3, 5, **arguments)
        assert module(torch.empty(4, 2, 3), lengths=[4, 1])[0].shape == (4, 2, 2 * (real.proj_size or 5))
    (module if assign else module.to_empty(device="cpu")).load_state_dict(real.state_dict(), assign=assign)
    assert_matches(results(module, input), results(real, input))
    assert module.clip_stats() == real.clip_stats()


@pytest.mark.parametrize("kind", KINDS)
def test_flatten_parameters_is_silent(
    kind,
):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            getattr(fusedrnn, kind)(3, 5, **arguments_for(kind, peephole=True)).flatten_parameters() is None
        )
