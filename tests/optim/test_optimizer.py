"""They are ordinary optimizers, and they refuse what they cannot do."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

import fusedrnn
from fusedrnn import optim
from fusedrnn.nn.embedding import Embedding
from tests.helpers.compare import assert_matches
from tests.optim.twins import RULES, assert_same_bits, build, parameters, snapshot, sparse_gradient

NAMES = ["SGD", "Adam", "AdamW"]


def take_steps(optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn_like(param)
        optimizer.step()


@pytest.mark.parametrize("name", [*NAMES, "Adagrad"])
def test_has_torchs_arguments(name):
    def arguments(package):
        signature = inspect.signature(getattr(package, name))
        return {key: (each.kind, each.default) for key, each in signature.parameters.items()}

    limits = dict.fromkeys(["max_change", "global_max_change"], (inspect.Parameter.KEYWORD_ONLY, None))
    assert arguments(optim) == arguments(torch.optim) | limits


@pytest.mark.parametrize("name", NAMES)
def test_schedulers_closures_and_added_groups(name):
    def run(package):
        torch.manual_seed(0)
        first, second = parameters((3,), (2,))
        optimizer = getattr(package, name)([first], lr=torch.tensor(0.1))
        optimizer.add_param_group({"params": second, "weight_decay": 0.5, "lr": 0.2})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=9)  # momentum too

        def closure():
            optimizer.zero_grad()
            loss = first.square().sum() * second.sum()
            loss.backward()
            return loss

        for _ in range(5):
            loss = optimizer.step(closure)
            schedule.step()
        return {"first": first, "second": second, "loss": loss}

    assert_matches(run(optim), run(torch.optim))


def test_grad_scaler_unscales_before_the_limits_and_skips_an_overflow():
    def run(scaler, factors):
        torch.manual_seed(0)
        model = nn.Sequential(Embedding(6, 3, sparse=True), nn.Linear(3, 1))
        optimizer = optim.SGD(optim.components(model), lr=0.1, momentum=0.9, max_change=0.3)
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([1, 4, 1])).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return snapshot(optimizer)

    scaled = run(torch.amp.GradScaler("cpu"), [1, torch.inf, 2])
    assert_same_bits(scaled, run(torch.amp.GradScaler("cpu", enabled=False), [1, 2]))


@pytest.mark.parametrize("table", [Embedding, nn.Embedding])
@pytest.mark.parametrize("clip", [None, optim.clip_grad_norm_, optim.clip_grad_value_])
def test_plain_sgd_ends_the_same_with_sparse_and_dense_gradients(table, clip):
    def run(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(table(9, 4, padding_idx=0, sparse=sparse), nn.Tanh(), nn.Linear(4, 9))
        optimizer = optim.SGD(optim.components(model), lr=0.5, max_change=0.2, global_max_change=0.25)
        for _ in range(4):
            optimizer.zero_grad(set_to_none=False)
            for ids in torch.randint(9, (2, 7)):
                nn.functional.cross_entropy(model(ids), ids.flip(0), reduction="sum").backward()
            if clip:
                clip(model.parameters(), 0.3)
            optimizer.step()
        assert model[0].weight.grad.is_sparse == sparse
        return model.state_dict()

    assert_matches(run(True), run(False))


@pytest.mark.parametrize("rule", RULES)
def test_resumes_to_the_same_bits(rule):
    def fresh(params):
        groups = [{"params": params[:2], "component": "layer", "chunks": 2}, {"params": params[2:]}]
        return build(rule, groups, max_change=0.2, global_max_change=0.3)

    params = parameters((4, 3), (4,), (5,))
    unbroken = fresh(params)
    take_steps(unbroken, [1, 2])
    params[0].grad[0] = torch.nan
    unbroken.step()
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    resumed, copied = fresh(copy.deepcopy(params)), copy.deepcopy(unbroken)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for optimizer in (unbroken, resumed, copied):
        take_steps(optimizer, [3, 4])
        assert_same_bits(snapshot(optimizer), snapshot(unbroken))
        assert optimizer.max_change_stats() == unbroken.max_change_stats()
    assert resumed.max_change_stats()[:2] == (5, 1)


@pytest.mark.parametrize("rule", ["momentum", "amsgrad", "adamw", "adagrad"])
@pytest.mark.parametrize(
    "packages", [(torch.optim, optim), (optim, torch.optim)], ids=["from torch", "to torch"]
)
def test_state_moves_between_ours_and_torchs(rule, packages):
    name, settings = RULES[rule]
    params = parameters((3,))
    source = getattr(packages[0], name)(params, **settings)
    take_steps(source, [1, 2])
    twins = copy.deepcopy(params)
    target = getattr(packages[1], name)(twins)
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    for optimizer in (source, target):
        take_steps(optimizer, [3])
    assert_matches(twins[0], params[0])


def test_adagrad_shares_its_sums_between_processes():
    (param,) = parameters((3,))
    optimizer = optim.Adagrad([param], initial_accumulator_value=2.0)
    optimizer.share_memory()
    take_steps(optimizer, [1])
    assert optimizer.state[param]["sum"].is_shared()
    assert_matches(optimizer.state[param]["sum"], 2 + param.grad**2)


def test_loading_torchs_state_keeps_the_limits():
    params = parameters((3,))
    optimizer = optim.Adam([{"params": params, "component": "all", "max_change": 1e-6}])
    optimizer.load_state_dict(torch.optim.Adam(params, fused=True).state_dict())
    take_steps(optimizer, [1])
    assert optimizer.max_change_stats().limited == {"all": 1}


def test_counts_grow_with_added_groups_and_outlive_inference_mode():
    first, second = parameters((3,), (2,))
    optimizer = optim.SGD([("first", first)], lr=1.0, momentum=0.5, max_change=1e-3)
    first.grad = torch.ones(3)
    with torch.inference_mode(), fusedrnn.use_backend("reference"):
        optimizer.step()
    optimizer.add_param_group({"params": [("second", second)]})
    with fusedrnn.use_backend("reference"):
        take_steps(optimizer, [1])
    assert optimizer.max_change_stats().limited == {"first": 2, "second": 1}


def test_a_compiled_training_step_can_call_it():
    (param,) = parameters((3,))
    expected = param.detach() - 0.5
    optimizer = optim.SGD([param], lr=0.25)

    @torch.compile(backend="eager")
    def train():
        (2 * param).sum().backward()
        optimizer.step()

    train()
    assert_matches(param, expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[("Adam", {key: True}) for key in ("foreach", "fused", "capturable", "differentiable")],
        *[("SGD", {"max_change": limit}) for limit in (0, -1.0, torch.nan, "1", True)],
        ("AdamW", {"global_max_change": 0.0}),
        ("SGD", {"lr": -1}),
        ("Adagrad", {"lr_decay": -1}),
        ("Adagrad", {"initial_accumulator_value": -1}),
        ("SGD", {"momentum": torch.nan}),
        ("Adam", {"betas": (0.9, 1.0)}),
        ("SGD", {"nesterov": True}),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(name, settings):
    (key,) = settings
    with pytest.raises(ValueError, match=f"(?i){key}"):
        getattr(optim, name)(parameters((2,)), **settings)
    with pytest.raises(ValueError, match=f"(?i){key}.*in the group of weight"):
        getattr(optim, name)([{"params": nn.Linear(1, 1).named_parameters(), **settings}])


@pytest.mark.parametrize(
    ("dtype", "group", "message"),
    [
        (torch.float16, {}, "parameter out.weight is torch.float16.*autocast"),
        (torch.bfloat16, {}, "parameter out.weight is torch.bfloat16"),
        (torch.complex64, {}, "out.weight must be a dense float32 or float64"),
        (torch.float32, {"component": "out", "chunks": 4}, r"out.weight of out has shape \(6, 2\).*chunks=4"),
        (torch.float32, {"component": "out", "chunks": 0}, "chunks must be a positive integer"),
        (torch.float32, {"component": "first", "max_change": 1.0}, "'first' differ in max_change"),
        (torch.float32, {"component": "first", "chunks": 3}, "'first' differ in chunks"),
        (torch.float32, {"global_max_change": 1.0}, "the same in every group"),
    ],
)
def test_a_bad_group_is_refused_and_not_kept(dtype, group, message):
    optimizer = optim.SGD([{"params": [("in", torch.ones(2))], "component": "first"}])
    param = torch.ones(6, 2, dtype=dtype, requires_grad=True)
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("out.weight", param)], **group})
    assert len(optimizer.param_groups) == 1


def test_parameters_of_one_name_are_counted_apart():
    optimizer = optim.SGD([{"params": nn.Embedding(1, 1).named_parameters()} for _ in range(2)])
    assert list(optimizer.max_change_stats().limited) == ["weight", "group1.weight"]


def test_components_pass_on_their_parameters_names():
    with pytest.raises(ValueError, match="parameter 0.weight of 0 is torch.float16"):
        optim.Adam(optim.components(nn.Sequential(nn.Linear(2, 2).half())))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda layer, _: layer.half(), ValueError, "it is torch.float16"),
        (lambda layer, state: state.update(exp_avg=torch.zeros(2)), ValueError, r"its exp_avg is .*\(2,\)"),
        (lambda layer, state: state.update(step=torch.zeros(0)), ValueError, "its step"),
        (
            lambda layer, _: setattr(layer.weight, "grad", sparse_gradient(layer.weight, [4])),
            IndexError,
            "index",
        ),
        (
            lambda layer, _: setattr(layer.weight, "grad", sparse_gradient(layer.weight, [-1])),
            IndexError,
            "index",
        ),
    ],
)
def test_what_goes_wrong_later_is_refused_before_anything_changes(spoil, error, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 4))
    optimizer = optim.Adam(model.named_parameters())
    take_steps(optimizer, [1])
    spoil(model[1], optimizer.state[model[1].weight])
    before = snapshot(optimizer)
    with pytest.raises(error, match=f"cannot update 1.weight: .*{message}"):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_native_cannot_limit():
    optimizer = optim.SGD(parameters((2,)), max_change=1.0)
    with fusedrnn.use_backend("native"), pytest.raises(RuntimeError, match="no max-change"):
        take_steps(optimizer, [1])
