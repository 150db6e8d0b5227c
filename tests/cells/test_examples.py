"""The examples that use compiled cells learn their tasks, on our kernels."""

import runpy

import torch

from tests.helpers.backends import running_on
from tests.helpers.child import ROOT
from tests.helpers.compare import assert_matches


def example(name):
    return runpy.run_path(ROOT / "examples" / f"{name}.py")


def test_the_policy_learns_to_follow_the_sign():
    with running_on("cpu"):
        successes = example("recurrent_policy")["train"]()
    assert successes[0] < 0.7 and min(successes[-3:]) > 0.9


def test_the_policy_replays_what_it_did():
    """The task can be learnt even if the replay ignores the resets, so they need a test of their own."""
    names = example("recurrent_policy")
    policy, corridors, state = names["Policy"](32), names["Corridors"](16), torch.randn(16, 32)
    (observations, starts, actions, log_probs, _), _ = names["roll_out"](policy, corridors, state, 32)
    with running_on("cpu"):
        assert_matches(policy(observations, state, starts).log_prob(actions), log_probs)


def test_the_oscillators_learn_to_tell_frequencies():
    with running_on("cpu"):
        accuracies = example("own_cell")["train"]()
    assert accuracies[0] < 0.6 and sum(accuracies[-10:]) / 10 > 0.9
