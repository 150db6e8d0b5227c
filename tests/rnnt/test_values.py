import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from fusedrnn.dispatch.backend import launchers
from fusedrnn.nn.rnnt import RNNTLoss
from fusedrnn.ops.rnnt import rnnt_joint_loss, rnnt_loss
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.rnnt.cases import LOSSES, exact, make, results

KERNELS = ("cpu", "triton")
# The interpreter computes in NumPy, which warns of the infinities that stand for log 0.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
every_backend = pytest.mark.parametrize("backend", OURS)
both_kernels = pytest.mark.parametrize("backend", KERNELS)
both_losses = pytest.mark.parametrize("kind", LOSSES)


def every_alignment(logits, targets, frames, labels, reduction):
    losses = []
    for scores, target, num_frames, num_labels in zip(
        logits.log_softmax(-1), targets, frames.tolist(), labels.tolist(), strict=True
    ):
        paths = []
        for emitting in itertools.combinations(range(num_frames + num_labels - 1), num_labels):
            t = u = total = 0
            for step in range(num_frames + num_labels):
                total = total + scores[t, u, target[u] if step in emitting else -1]
                t, u = (t, u + 1) if step in emitting else (t + 1, u)
            paths.append(total)
        losses.append(-torch.stack(paths).logsumexp(0))
    return torch.stack(losses)


def joined(loss, activation=torch.tanh):
    def run(encoder, predictor, weight, bias, *integers, **options):
        logits = F.linear(activation(encoder[:, :, None] + predictor[:, None]), weight, bias)
        return loss(logits, *integers, **options)

    return run


@every_backend
@both_losses
def test_loss_is_the_sum_over_every_alignment(backend, kind):
    # An empty transcript, more labels than frames, one frame, and a single node.
    floats, integers = make(kind, frames=(4, 3, 2, 1, 1), labels=(3, 0, 4, 2, 0))
    oracle = every_alignment if kind == "plain" else joined(every_alignment)
    expected = results(oracle, [x.double() for x in floats], integers)
    assert_matches(results(LOSSES[kind], floats, integers, backend), expected)


@every_backend
@pytest.mark.parametrize("name", ["relu", "leaky_relu"])
def test_rectifying_joiner(backend, name):
    floats, integers = make("joint", hidden=19)
    expected = results(joined(every_alignment, getattr(torch.nn.functional, name)), floats, integers)
    assert_matches(results(rnnt_joint_loss, floats, integers, backend, activation=name), expected)


@every_backend
@pytest.mark.parametrize("options", [{}, {"blank": 0}, {"clamp": 0.1}, {"fused_log_softmax": False}], ids=str)
def test_matches_torchaudio(backend, options):
    peer = pytest.importorskip("torchaudio.functional").rnnt_loss
    floats, integers = make("plain", frames=(7, 4, 5), labels=(2, 4, 1), vocabulary=21)
    expected = results(peer, floats, [x.int() for x in integers], **options)
    assert_matches(results(rnnt_loss, floats, integers, backend, **options), expected)


@both_kernels
@pytest.mark.parametrize("fused", [True, False])
def test_clamp_acts_before_the_upstream_gradient(backend, fused):
    case, options = make("plain"), {"clamp": 0.125, "fused_log_softmax": fused}
    got = results(rnnt_loss, *case, backend, **options)
    assert_matches(got, exact(rnnt_loss, *case, **options))
    assert got["grad 0"][0].abs().max() == 0.125 * 1.5


@both_kernels
@both_losses
@pytest.mark.parametrize(
    "sizes",
    [
        {"vocabulary": 1025, "hidden": 1027, "frames": (2,), "labels": (1,)},  # past a tile
        {"vocabulary": 3, "hidden": 1},
        {"vocabulary": 32, "hidden": 16},  # whole vectors
    ],
    ids=str,
)
def test_sizes(backend, kind, sizes):
    case = make(kind, **sizes)
    assert_matches(results(LOSSES[kind], *case, backend), exact(LOSSES[kind], *case))


@both_kernels
@both_losses
@pytest.mark.parametrize("sizes", [{"frames": (40, 3), "labels": (40, 2)}], ids=["40-labels"])
def test_diagonal_longer_than_a_warp(backend, kind, sizes):
    """A node then reads one that another warp wrote, which on a GPU needs the kernel's block barrier."""
    case = make(kind, **sizes)
    assert_matches(results(LOSSES[kind], *case, backend), exact(LOSSES[kind], *case))


def test_diagonal_longer_than_a_tile(monkeypatch):
    monkeypatch.setattr(launchers("triton", "rnnt"), "_DIAGONAL_TILE", 2)
    case = make("plain", frames=(6,), labels=(4,))
    assert_matches(results(rnnt_loss, *case, "triton"), exact(rnnt_loss, *case))


@both_kernels
def test_joiner_in_several_blocks_with_negligible_nodes(backend, monkeypatch):
    monkeypatch.setattr(launchers(backend, "rnnt"), "BLOCK_ELEMENTS", 1)
    floats, integers = make("joint", frames=(40, 25), labels=(14, 20))
    floats[2] *= 8
    got = results(rnnt_joint_loss, floats, integers, backend)
    assert_matches(got, exact(rnnt_joint_loss, floats, integers))


@both_losses
def test_long_utterances_on_two_threads(kind):
    case = make(kind, frames=(500, 310, 77), labels=(20, 31, 9), vocabulary=37, hidden=40)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        got = results(LOSSES[kind], *case, "cpu")
    finally:
        torch.set_num_threads(threads)
    assert_matches(got, exact(LOSSES[kind], *case))


@both_losses
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(name, torch.float16) for name in OURS] + [("cpu", torch.bfloat16), ("reference", torch.bfloat16)],
)
def test_sixteen_bits(kind, backend, dtype):
    case = make(kind, dtype=dtype)
    got = results(LOSSES[kind], *case, backend)
    assert {value.dtype for value in got.values()} == {dtype}
    assert_matches(got, exact(LOSSES[kind], *case), dtype)


@every_backend
def test_autocast_takes_mixed_dtypes_and_returns_float32(backend):
    floats, integers = make("joint")
    floats[0] = floats[0].half()
    with torch.autocast(
        "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu", torch.float16
    ):
        got = results(rnnt_joint_loss, floats, integers, backend)
    assert got["losses"].dtype == got["grad 2"].dtype == torch.float32
    assert_matches(got, exact(rnnt_joint_loss, floats, integers), torch.float16)


@every_backend
@both_losses
def test_padding_and_strides_change_nothing(backend, kind):
    floats, (targets, frames, labels) = make(kind, padding=2)
    expected = exact(LOSSES[kind], floats, [targets, frames, labels])
    for b in range(len(frames)):
        floats[0][b, frames[b] :] = math.nan
        (floats[0][b].transpose(0, 1) if kind == "plain" else floats[1][b])[labels[b] + 1 :] = math.nan
        targets[b, labels[b] :] = -100
    floats = [torch.stack([x.transpose(0, -1)] * 2, -1)[..., 0].transpose(0, -1) for x in floats]
    for width in (3, 9):  # narrower and wider than the lattice
        integers = [F.pad(targets, (0, width - 5), value=99).T.contiguous().T, frames.int(), labels.short()]
        assert_matches(results(LOSSES[kind], floats, integers, backend), expected)


@every_backend
def test_masked_classes_and_large_logits(backend):
    (logits,), integers = make("plain", vocabulary=20)
    logits = logits * 10 + 100
    logits[..., 0] = logits[0, 1, 1, -1] = -math.inf
    expected = results(every_alignment, [logits.double()], integers)
    assert_matches(results(rnnt_loss, [logits], integers, backend), expected)


@every_backend
@both_losses
def test_a_nan_reaches_its_own_utterance_only(backend, kind):
    floats, integers = make(kind)
    floats[0][0, 1, ..., 0] = math.nan
    got = results(LOSSES[kind], floats, integers, backend)
    assert got["losses"].isnan().tolist() == [True, False, False]
    assert got["grad 0"].flatten(1).isnan().any(1).tolist() == [True, False, False]


@every_backend
def test_impossible_transcript_costs_infinity(backend):
    (logits,), integers = make("plain")
    logits[0, ..., integers[0][0, 0]] = -math.inf
    got = results(rnnt_loss, [logits], integers, backend, clamp=1)
    assert got["losses"].isposinf().tolist() == [True, False, False]
    assert not got["grad 0"][0].isfinite().all()


@every_backend
@both_losses
def test_empty_batch(backend, kind):
    floats, integers = make(kind)
    floats[:2] = [x[:0] for x in floats[:2]]
    got = results(LOSSES[kind], floats, [x[:0] for x in integers], backend)
    assert got["losses"].shape == (0,)
    assert not any(value.any() for value in got.values())


def test_module_and_reductions():
    floats, integers = make("plain")
    losses = rnnt_loss(*floats, *integers, blank=0, reduction="none")
    assert_matches(RNNTLoss(blank=0)(*floats, *integers), losses.mean())
    assert_matches(RNNTLoss(-5, reduction="sum")(*floats, *integers), losses.sum())


def test_joiner_without_bias():
    (*floats, bias), integers = make("joint")
    with running_on("cpu"):
        assert rnnt_joint_loss(*floats, None, *integers) == rnnt_joint_loss(*floats, bias * 0, *integers)


@both_losses
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({1: [4, 0, 3]}, "from 1 to T = 4, but utterance 1 has 0"),
        ({1: [5, 2, 3]}, "from 1 to T = 4, but utterance 0 has 5"),
        ({2: [2, 4, 0]}, "from 0 to U = 3, but utterance 1 has 4"),
        ({2: [2, 3, -1]}, "utterance 2 has -1"),
        ({0: [[1, 1]] * 3}, "from 0 to U = 2"),
        ({0: [[1, 5, 1]] * 3}, "targets must be from 0 to 4 .* has 5"),
        ({0: [[1, 4, 1]] * 3}, "not the blank, 4"),
        ({0: [1, 1, 1]}, r"targets must be \[B, U\]"),
        ({1: [4, 2]}, "B = 3"),
        ({1: [4.0, 2.0, 3.0]}, "integer tensor"),
        ({"blank": 5}, "there are 5 classes"),
        ({"reduction": "all"}, "reduction must be"),
    ],
)
def test_bad_arguments(kind, change, message):
    floats, integers = make(kind)
    integers = [torch.tensor(change[index]) if index in change else x for index, x in enumerate(integers)]
    options = {key: value for key, value in change.items() if isinstance(key, str)}
    with pytest.raises((ValueError, TypeError), match=message):
        LOSSES[kind](*floats, *integers, **options)


def test_bad_joiner():
    (encoder, predictor, weight, bias), integers = make("joint")
    with pytest.raises(ValueError, match="do not agree"):
        rnnt_joint_loss(encoder, predictor, weight.T, bias, *integers)
    with pytest.raises(ValueError, match="one dtype"):
        rnnt_joint_loss(encoder.half(), predictor, weight, bias, *integers)
    with pytest.raises(ValueError, match="activation must be"):
        rnnt_joint_loss(encoder, predictor, weight, bias, *integers, activation="gelu")


@every_backend
@both_losses
@pytest.mark.parametrize("offset", [1e5, -1e5])
def test_logits_that_share_a_large_offset(backend, kind, offset):
    """Whole numbers make the logits exact, so any error is the softmax's."""
    floats, integers = make(kind, vocabulary=21)
    floats = [x.round() for x in floats]
    floats[-1] += offset  # the logits, or the joiner's bias
    options = {"activation": "relu"} if kind == "joint" else {}
    expected = exact(LOSSES[kind], floats, integers, **options)
    assert_matches(results(LOSSES[kind], floats, integers, backend, **options), expected)


@both_kernels
def test_the_joint_loss_has_the_same_bits_on_every_run(backend):
    """Each row of the encoder and of the predictor gets a sum over many nodes."""
    inputs = make("joint", frames=(12, 9), labels=(8, 5))
    first, second = (results(rnnt_joint_loss, *inputs, backend) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
