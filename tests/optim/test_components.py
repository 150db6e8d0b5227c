"""`components` and `report`."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fusedrnn
from fusedrnn import optim
from fusedrnn.nn.lstm import LSTM
from fusedrnn.nn.lstm_cell import LSTMCell
from fusedrnn.nn.lstmp import LSTMP
from fusedrnn.nn.max_change import MaxChange
from fusedrnn.optim.report import report
from tests.helpers.backends import OURS, running_on
from tests.optim.twins import assert_same_bits, parameters


def layout(model, **options):
    """Each component's chunks, and its parameters' names."""
    groups = optim.components(model, **options)
    members = [id(param) for group in groups for param in group["params"]]
    assert sorted(members) == sorted(map(id, model.parameters()))
    optim.SGD(groups)
    return {group["component"]: (group.get("chunks", 1), *sorted(group["names"])) for group in groups}


def table(text):
    return {name: rest for name, *rest in map(str.split, text.splitlines()[1:])}


@pytest.mark.parametrize(("per_gate", "gates", "peepholes"), [(False, 1, 1), (True, 4, 3)])
def test_kaldis_layer(per_gate, gates, peepholes):
    assert layout(LSTMP(3, 4, 2, 1), per_gate=per_gate) == {
        "gates": (gates, "bias", "weight_hh", "weight_ih"),
        "peephole": (peepholes, "peephole"),
        "projection": (1, "bias_hr", "weight_hr"),
    }


def test_each_layer_and_direction_is_apart():
    found = layout(LSTM(3, 4, 2, bidirectional=True, proj_size=2, peephole=True))
    ends = ("l0", "l0_reverse", "l1", "l1_reverse")
    assert set(found) == {f"{part}_{end}" for part in ("gates", "peephole", "projection") for end in ends}
    assert found["gates_l1"] == (1, "bias_hh_l1", "bias_ih_l1", "weight_hh_l1", "weight_ih_l1")


def test_other_modules_ties_and_wrappers():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(5, 2),
            "cell": LSTMCell(2, 2, bias=False),
            "gru": parametrizations.weight_norm(nn.GRU(2, 2, bias=False), "weight_hh_l0"),
            "hidden": prune.identity(nn.Linear(2, 2), "weight"),
            "out": nn.Linear(2, 5),
        }
    )
    model.out.weight = model.table.weight
    model.temperature = nn.Parameter(torch.ones(()))
    normed = "gru.parametrizations.weight_hh_l0.original"
    assert layout(model, per_gate=True) == {
        "temperature": (1, "temperature"),
        "table": (1, "table.weight"),
        "cell.gates": (4, "cell.weight_hh", "cell.weight_ih"),
        "gru.gates_l0": (3, f"{normed}0", f"{normed}1", "gru.weight_ih_l0"),
        "hidden": (1, "hidden.bias", "hidden.weight_orig"),
        "out": (1, "out.bias"),
    }
    assert layout(nn.Linear(1, 1)) == {"Linear": (1, "bias", "weight")}


@fusedrnn.use_backend("reference")
def test_report_shows_deviation_clipping_and_limits():
    model = nn.ModuleDict({"lstm": LSTM(2, 3, clip_threshold=0.5), "out": nn.Linear(3, 200)})
    optimizer = optim.SGD(optim.components(model), max_change=1e-3, global_max_change=1e-3)
    for scale in (100.0, 0.0, 0.0, torch.nan):
        optimizer.zero_grad()
        (model.out(model.lstm(torch.randn(5, 2, 2))[0]).sum() * scale).backward()
        optimizer.step()
    proportion = model.lstm.clip_stats()["cr_l0"].proportion
    deviation = nn.utils.parameters_to_vector(model.out.parameters()).std(correction=0)
    text = report(model, optimizer)
    assert proportion > 0 and table(text)["lstm.gates_l0"][2:4] == [f"{proportion:.1%}", "25.0%"]
    step = f"{optimizer.step_norms().components['out']:.3g}"  # only one step was neither zero nor skipped
    assert table(text)["out"] == ["800", f"{deviation:.4g}", "-", "25.0%", step, step]
    assert f"whole step: median {optimizer.step_norms().whole:.3g}, " in text
    assert text.endswith("steps 4, limited globally 1, skipped 1")
    assert report(model, optimizer) == text


def test_report_with_any_optimizer_or_none():
    model = nn.Sequential(MaxChange(LSTMP(2, 3, clip_mode="split"), 1.0, 0.1))
    assert report(model) == report(model, torch.optim.SGD(model.parameters()))
    assert table(report(model))["0.module.gates"][2:] == ["c", "0.0%", "r", "0.0%", "-", "-", "-"]
    by_tensor = table(report(model, optim.SGD(model.parameters(), max_change=1.0)))
    assert list(by_tensor)[:-1] == [name for name, _ in model.named_parameters()]
    by_gate = table(report(model, optim.SGD(optim.components(model, per_gate=True))))
    assert by_gate["0.module.peephole[2]"][:2] == [
        "3",
        f"{model[0].module.peephole[2].std(correction=0):.4g}",
    ]


def test_biases_can_skip_weight_decay():
    model = nn.ModuleDict({"lstm": LSTM(2, 3), "attention": nn.MultiheadAttention(2, 1)})
    optimizer = optim.AdamW(optim.components(model, True, decay_biases=False), weight_decay=0.3)
    decays = {name: group["weight_decay"] for group in optimizer.param_groups for name in group["names"]}
    assert decays == {name: 0 if "bias" in name else 0.3 for name, _ in model.named_parameters()}
    assert report(model, optimizer) == report(model, optim.AdamW(optim.components(model, True)))


@pytest.mark.parametrize("backend", OURS)
def test_a_component_over_two_groups_steps_as_one_group(backend):
    def run(arrange):
        torch.manual_seed(0)
        weight, other, bias = params = parameters((4, 3), (5,), (4,), device=device)
        optimizer = optim.Adam(arrange(weight, other, bias), lr=0.1, max_change=0.2, global_max_change=0.3)
        for _ in range(2):
            for param in params:
                param.grad = torch.randn(param.shape).to(device)
            optimizer.step()
        return params, optimizer.max_change_stats(), optimizer.step_norms()

    def layer(*params):
        return {"params": params, "component": "layer", "chunks": 2}

    with running_on(backend) as device:
        together = run(lambda weight, other, bias: [layer(weight, bias), {"params": other}])
        apart = run(lambda weight, other, bias: [layer(weight), {"params": other}, layer(bias)])
    assert_same_bits(apart[0], together[0])
    assert apart[1:] == together[1:] and apart[1].limited["layer[1]"] > 0


def test_a_limit_that_is_changed_in_one_of_two_groups_raises():
    optimizer = optim.SGD(optim.components(nn.Linear(2, 2), decay_biases=False), max_change=1.0)
    optimizer.param_groups[1]["max_change"] = 2.0
    with pytest.raises(ValueError, match="component 'Linear' differ in max_change: 1.0 and 2.0"):
        optimizer.step()


def test_per_gate_does_not_take_heads_for_gates():
    with pytest.raises(ValueError, match="per_gate cannot cut weight_hh"):
        optim.components(fusedrnn.cells.SLSTMCell(3, 8, num_heads=4), per_gate=True)
