"""A checkpoint whose parameter groups are not the optimizer's."""

import copy

import pytest
import torch
from torch import nn

import fusedrnn
from fusedrnn import optim
from tests.helpers.compare import assert_all_match


def make_model():
    """`components` reorders its parameters, and many have one shape, so only the values show a mix-up."""
    return nn.ModuleList([fusedrnn.LSTM(3, 3, 2, peephole=True), nn.Linear(3, 12)])


def step(model, optimizer, seed):
    torch.manual_seed(seed)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()


def split_by_decay(model):
    named = list(model.named_parameters())
    weights, biases = ([x for x in named if ("bias" in x[0]) == is_bias] for is_bias in (False, True))
    return [{"params": weights}, {"params": biases, "weight_decay": 0.0}]


@pytest.mark.parametrize(
    ("kind", "saved_groups", "decay_biases"),
    [
        (torch.optim.AdamW, nn.Module.parameters, True),
        (torch.optim.AdamW, lambda model: list(model.named_parameters())[::-1], True),
        (torch.optim.AdamW, split_by_decay, False),
        (optim.AdamW, nn.Module.parameters, True),
    ],
    ids=["in the model's order", "named", "split by decay", "ours"],
)
def test_each_moment_reaches_its_own_parameter(kind, saved_groups, decay_biases):
    model = make_model()
    source = kind(saved_groups(model), lr=0.1, betas=(0.8, 0.9))
    step(model, source, 1)
    twin = copy.deepcopy(model)
    target = optim.AdamW(optim.components(twin, decay_biases=decay_biases), max_change=100.0)
    layout = [(group["component"], group["names"]) for group in target.param_groups]
    for _ in range(2):  # the first load must not lose what the second needs
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert [(group["component"], group["names"]) for group in target.param_groups] == layout
    assert target.param_groups[0]["max_change"] == (None if kind is optim.AdamW else 100.0)
    step(model, source, 2)
    step(twin, target, 2)
    assert_all_match(list(twin.parameters()), list(model.parameters()))


@pytest.mark.parametrize("saved_groups", [nn.Module.parameters, optim.components])
def test_biases_stay_free_of_decay(saved_groups):
    model = make_model()
    target = optim.AdamW(optim.components(model, decay_biases=False), weight_decay=0.3)
    target.load_state_dict(optim.AdamW(saved_groups(model), lr=0.1, weight_decay=0.3).state_dict())
    found = {("bias" in x["names"][0], x["weight_decay"], x["lr"]) for x in target.param_groups}
    assert found == {(False, 0.3, 0.1), (True, 0.0, 0.1)}


@pytest.mark.parametrize(
    ("saved_groups", "message"),
    [
        (lambda model: list(model.parameters())[1:], "cannot match"),
        (lambda model: [{"params": part.parameters()} for part in model], "cannot match"),
        (lambda model: model.named_parameters(prefix="module"), "cannot match"),
        (
            lambda model: list(model.parameters())[::-1],
            r"0.weight_ih_l0 has shape \(12, 3\), but the exp_avg",
        ),
        (split_by_decay, "0.weight_ih_l0, .* differ in weight_decay"),
    ],
    ids=["fewer", "unnamed groups", "other names", "another order", "other settings"],
)
def test_an_uncertain_match_raises_and_changes_nothing(saved_groups, message):
    model = make_model()
    source, target = torch.optim.AdamW(saved_groups(model), lr=0.1), optim.AdamW(optim.components(model))
    step(model, source, 1)
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(source.state_dict())
    assert target.state_dict() == before


def test_a_users_hook_acts_before_the_match():
    model = make_model()
    optimizer = optim.AdamW(optim.components(model))
    optimizer.register_load_state_dict_pre_hook(lambda _, checkpoint: checkpoint["optimizer"])
    optimizer.load_state_dict({"optimizer": torch.optim.AdamW(model.parameters(), lr=0.1).state_dict()})
    assert {group["lr"] for group in optimizer.param_groups} == {0.1}
