"""The step's values, on every back end."""

import math

import pytest
import torch
import triton.language as tl

import fusedrnn
from fusedrnn import optim
from fusedrnn.dispatch.backend import launchers
from fusedrnn.kernels.runtime.device import INTERPRETED
from tests.helpers.backends import OURS, device_of, running_on, triton_launches
from tests.helpers.compare import assert_matches
from tests.helpers.kaldi import kaldi_case
from tests.helpers.samples import pytorchs_tests
from tests.optim.twins import RULES, Twin, assert_same_bits, build, parameters, snapshot, sparse_gradient

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy, on the NaNs that we feed
every_backend = pytest.mark.parametrize("backend", OURS)


def assert_follows(optimizer, twin):
    expected = snapshot(twin.optimizer)
    assert_matches({name: snapshot(optimizer)[name] for name in expected}, expected)


@every_backend
@pytest.mark.parametrize("rule", RULES)
def test_follows_torch_on_dense_gradients_and_is_lazy_on_sparse_ones(backend, rule):
    with running_on(backend) as device:
        odd, scalar, empty, sometimes, table = params = parameters(
            (7, 3), (), (0, 2), (4,), (9, 4), device=device
        )
        optimizer, twin = build(rule, params), Twin(rule, params)
        for step, rows in enumerate([[1, 4, 1, 8], [], [0, 4]]):
            for param in (odd, scalar, empty):
                param.grad = torch.randn_like(param)
            sometimes.grad = torch.randn_like(sometimes) if step else None
            table.grad = sparse_gradient(table, rows)
            optimizer.step()
            twin.step()
            assert_follows(optimizer, twin)


@every_backend
@pytest.mark.parametrize("rule", ["sgd", "momentum", "amsgrad", "adamw", "adagrad"])
def test_limits_components_chunks_and_the_whole(backend, rule):
    with running_on(backend) as device:
        weight, bias, table, free, alone, idle = params = parameters(
            (4, 4), (4,), (6, 3), (5,), (3,), (2,), device=device
        )
        groups = [
            {"params": [weight, bias, table], "component": "gates", "chunks": 2},
            {"params": [free], "max_change": None},
            {"params": [alone, idle], "max_change": 0.12},
        ]
        optimizer, twin = build(rule, groups, max_change=0.25, global_max_change=0.35), Twin(rule, params)
        components = [
            (0.25, [(0, slice(0, 2)), (1, slice(0, 2)), (2, slice(0, 3))]),
            (0.25, [(0, slice(2, 4)), (1, slice(2, 4)), (2, slice(3, 6))]),
            (math.inf, [(3, ...)]),
            (0.12, [(4, ...)]),
            (0.12, [(5, ...)]),
        ]
        limited = []
        for scale, rows in [(0.01, [0, 5]), (3.0, [2, 3, 3]), (1.0, [4])]:
            for param in (weight, bias, free, alone):
                param.grad = scale * torch.randn_like(param)
            table.grad = scale * sparse_gradient(table, rows)
            optimizer.step()
            limited.append(twin.step(components, 0.35))
            assert_follows(optimizer, twin)
    *counts, overall = torch.tensor(limited).sum(0).tolist()
    names = ["gates[0]", "gates[1]", "group1.param0", "group2.param0", "group2.param1"]
    assert optimizer.max_change_stats() == (3, 0, overall, dict(zip(names, counts, strict=True)))
    assert overall and all(counts[:2])


@pytest.mark.slow
@every_backend
def test_adagrad_on_pytorchs_own_samples(backend):
    infos = pytorchs_tests("common_optimizers").optim_db
    samples = next(info for info in infos if info.optim_cls is torch.optim.Adagrad).optim_inputs_func("cpu")
    assert len(samples) > 5
    for sample in samples:
        with running_on(backend) as device:
            ours = parameters((5, 3), (6, 2), device=device)
            theirs = [param.detach().cpu().double() for param in ours]
            optimizers = optim.Adagrad(ours, **sample.kwargs), torch.optim.Adagrad(theirs, **sample.kwargs)
            for _ in range(3):
                ours[0].grad, ours[1].grad = torch.randn_like(ours[0]), sparse_gradient(ours[1], [4, 1, 4])
                if sample.kwargs.get("weight_decay"):  # which torch refuses for a sparse gradient
                    ours[1].grad = ours[1].grad.to_dense()
                for param, twin in zip(ours, theirs, strict=True):
                    twin.grad = param.grad.cpu().double()
                for optimizer in optimizers:
                    optimizer.step()
        assert_matches(*map(snapshot, optimizers))


@every_backend
def test_tensors_of_several_blocks_and_of_any_layout(backend):
    with running_on(backend) as device:
        long, wide, narrow = parameters((16385,), (5, 4100), (4000, 5), device=device)
        unaligned = torch.randn(9, device=device)[1:].requires_grad_()
        transposed = torch.randn(3, 4, device=device).T.requires_grad_()
        image = torch.randn(2, 3, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
        params = [long, wide, narrow, unaligned, transposed, image.requires_grad_()]
        optimizer, twin = build("adam", params, max_change=1.0), Twin("adam", params)
        for param in params:
            param.grad = torch.randn(param.shape, device=device)
        unaligned.grad = torch.randn(1, device=device).expand(8)
        wide.grad, narrow.grad = sparse_gradient(wide, [0, 1, 3, 4]), sparse_gradient(narrow, range(9, 3400))
        optimizer.step()
    twin.step([(1.0, [(index, ...)]) for index in range(len(params))])
    assert_follows(optimizer, twin)


@every_backend
def test_sparse_gradients_of_single_elements_count_by_row(backend):
    with running_on(backend) as device:
        matrix, vector = params = parameters((4, 3), (5,), device=device)
        optimizer, twin = build("adamw", params), Twin("adamw", params)
        matrix.grad = torch.tensor([[0, 0, 0], [1.0, 0, 2], [0, 0, 0], [0, 3, 0]], device=device).to_sparse()
        vector.grad = sparse_gradient(vector, [3, 1, 3])
        optimizer.step()
    twin.step()
    assert_follows(optimizer, twin)


@every_backend
@pytest.mark.parametrize(
    ("rule", "limit", "poison", "victim"),
    [
        ("sgd", "max_change", math.inf, 0),
        ("momentum", "global_max_change", math.nan, 1),
        ("amsgrad", "max_change", math.nan, 1),
        ("adam", "global_max_change", -math.inf, 0),
        ("adam", "max_change", 1e30, 0),  # finite, but its square is not
        ("adagrad", "max_change", 1e30, 1),
    ],
)
def test_a_step_that_is_not_finite_leaves_no_trace(backend, rule, limit, poison, victim):
    def run(poisoned_steps):
        torch.manual_seed(1)
        dense, table = params = parameters((3,), (4, 4), device=device)
        optimizer = build(rule, params, **{limit: 0.1})
        for _ in range(2):
            grads = [torch.randn_like(dense), sparse_gradient(table, [0, 2])]
            for spoil in [True] * poisoned_steps + [False]:
                dense.grad, table.grad = (grad.clone() for grad in grads)
                if spoil:
                    (dense.grad, table.grad._values())[victim][1] = poison
                optimizer.step()
        return snapshot(optimizer), optimizer.max_change_stats()

    with running_on(backend) as device:
        (got, stats), (expected, clean_stats) = run(1), run(0)
    assert_same_bits(got, expected)
    assert stats == clean_stats._replace(steps=4, skipped=2)


@every_backend
def test_a_huge_finite_step_is_limited_and_an_infinite_weight_is_harmless(backend):
    with running_on(backend) as device:
        param = torch.tensor([0.0, 0.0, -math.inf], device=device, requires_grad=True)
        param.grad = torch.tensor([3e30, 4e30, 0.0], device=device)
        optim.SGD([param], lr=1.0, max_change=0.5).step()
    torch.testing.assert_close(param.cpu(), torch.tensor([-0.3, -0.4, -math.inf]))


@every_backend
def test_without_a_limit_a_nan_is_written_as_in_torch(backend):
    with running_on(backend) as device:
        (param,) = parameters((2,), device=device)
        param.grad = torch.tensor([math.nan, 1.0], device=device)
        optim.SGD([param]).step()
    assert param.isnan().tolist() == [True, False]


@every_backend
def test_autograd_notices_the_write(backend):
    with running_on(backend) as device:
        (param,) = parameters((2,), device=device)
        loss = (param * param).sum()
        param.grad = torch.ones_like(param)
        optim.SGD([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_backend
def test_offsets_past_32_bits(backend):
    rows, width = 2**24 + 2, 128
    table = torch.empty(rows, width, device=device_of(backend))  # pages are claimed only when touched
    table[-2:] = 1.0
    table.requires_grad_().grad = sparse_gradient(table, [rows - 1])
    with running_on(backend):
        optim.SGD([table], lr=1.0, max_change=100.0).step()
    assert_matches(table[-2:], 1 - torch.cat([torch.zeros(1, width), table.grad._values().cpu()]))


def test_launches_do_not_grow_with_the_tensors():
    def launches(count):
        params = parameters(*[(4,)] * count, device=device_of("triton"))
        optimizer = optim.SGD(
            [{"params": [param], "lr": 1 + i} for i, param in enumerate(params)], max_change=1
        )
        for param in params:
            param.grad = torch.ones_like(param)
        with fusedrnn.use_backend("triton"), triton_launches() as names:
            optimizer.step()
        return names

    assert launches(1) == launches(6) and len(launches(1)) == 5


def test_more_segments_than_one_load_of_the_table_holds(monkeypatch):
    kernels = launchers("triton", "optimizer_step")
    if INTERPRETED:  # where hundreds of programs would take too long
        monkeypatch.setattr(kernels, "LIST", tl.constexpr(2))
    count = 2 * kernels.LIST.value + 1
    with running_on("triton") as device:
        params = parameters(*[(3,)] * count, device=device)
        optimizer, twin = build("adam", params, max_change=0.1, global_max_change=0.2), Twin("adam", params)
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    twin.step([(0.1, [(index, ...)]) for index in range(count)], 0.2)
    assert_follows(optimizer, twin)


def test_the_cpu_result_does_not_depend_on_the_threads():
    def run(threads):
        torch.manual_seed(0)
        params = parameters((70001,), (3,), (40000,))
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = build("adam", params, max_change=1.0, global_max_change=1.2)
        previous = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            with running_on("cpu"):
                optimizer.step()
        finally:
            torch.set_num_threads(previous)
        return snapshot(optimizer)

    assert_same_bits(run(2), run(1))


def test_mixed_dtypes_share_the_global_limit():
    params = [torch.zeros(1, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64)]
    for param, value in zip(params, (3.0, 4.0), strict=True):
        param.grad = torch.full_like(param, value)
    optimizer = optim.SGD(params, lr=1.0, global_max_change=1.0)
    optimizer.step()
    assert [param.item() for param in params] == pytest.approx([-0.6, -0.8])
    with fusedrnn.use_backend("cpu"), pytest.raises(RuntimeError, match="several devices or dtypes"):
        optimizer.step()


@every_backend
@pytest.mark.parametrize("name", ["fast", "l2", "momentum", "split"])
def test_matches_kaldi(backend, name):
    case = kaldi_case(f"max_change_{name}")
    settings, batch_size = case["optimizer"], len(case["batches"][0]["input"][0])
    with running_on(backend) as device:
        params = {key: torch.tensor(value, device=device) for key, value in case["params"].items()}
        groups = {}
        for component in case["components"]:  # those that cut the same tensors are one group's chunks
            keys = tuple(member[0] for member in component["members"])
            groups[keys] = {
                "params": [params[key] for key in keys],
                "component": component["name"],
                "chunks": groups[keys]["chunks"] + 1 if keys in groups else 1,
                "lr": settings["lr"] * component["lr_factor"] * (1 - settings["momentum"]),
                "weight_decay": 2 * batch_size * settings["l2_factor"] * component["l2"],
                "max_change": component["max_change"] or None,
            }
        optimizer = optim.SGD(
            groups.values(), momentum=settings["momentum"], global_max_change=settings["max_param_change"]
        )
        limited = overall = 0
        for step in case["expected"]["steps"]:
            for key, param in params.items():
                param.grad = torch.tensor(step["grad"][key], device=device)
            optimizer.step()
            assert_matches(params, {key: torch.tensor(value) for key, value in step["params"].items()})
            limited, overall = limited + step["components_limited"], overall + (step["global_factor"] < 1)
            stats = optimizer.max_change_stats()
            assert (sum(stats.limited.values()), stats.global_limited) == (limited, overall)
