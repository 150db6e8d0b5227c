"""Parameters that are cut among two workers. Each check runs on both, and asserts there."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedrnn
from tests.distributed.test_functions import in_group
from tests.helpers.compare import assert_all_match
from tests.trainer.processes import finished


def check_max_change(mesh, kind, **settings):
    """The three chunks of a weight do not line up with its two shards, which differ in size."""
    whole = fusedrnn.GRU(3, 5)
    sharded, input, stats = fully_shard(copy.deepcopy(whole), mesh=mesh), torch.randn(4, 2, 3), []
    for model in (whole, sharded):
        first, *rest = model.parameters()
        groups = [{"params": [first], "chunks": 3}, {"params": rest}]
        optimizer = kind(groups, lr=0.1, max_change=0.1, global_max_change=0.15, **settings)
        for scale in (1.0, torch.nan, 1.0):
            optimizer.zero_grad()
            (scale * model(input)[0].sum()).backward()
            optimizer.step()
        stats.append(optimizer.max_change_stats())
    assert_all_match([param.full_tensor() for param in sharded.parameters()], list(whole.parameters()))
    assert stats[0] == stats[1] and stats[0][:3] == (3, 1, 2)


def check_zero(named):
    """Both workers own a part. In the third step only one has a NaN, and in the last only one a gradient."""
    models, input, stats = [fusedrnn.GRU(3, 5)], torch.randn(4, 2, 3), []
    models.append(copy.deepcopy(models[0]))
    for model in models:
        groups = fusedrnn.optim.components(model) if named else list(model.parameters())
        settings = {"lr": 0.1, "momentum": 0.9, "max_change": 0.1, "global_max_change": 0.09}
        if model is models[0]:
            optimizer = local = fusedrnn.optim.SGD(groups, **settings)
        else:
            optimizer = ZeroRedundancyOptimizer(groups, fusedrnn.optim.SGD, **settings)
            local = optimizer.optim
            assert 0 < len(local.param_groups[0]["params"]) < 4
        for step in range(4):
            model.zero_grad()
            (model.weight_hh_l0 if step == 3 else model(input)[0]).sum().backward()
            if step == 2:
                model.bias_ih_l0.grad[0] = torch.nan
            optimizer.step()
        stats.append((local.max_change_stats(), fusedrnn.report(model, local)))
    assert_all_match(*(list(model.parameters()) for model in models))
    assert stats[0] == stats[1] and stats[0][0][:3] == (4, 1, 3)


def check_join():
    model = fusedrnn.distributed.data_parallel(
        nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 1))
    )
    with pytest.raises(RuntimeError, match="cannot exchange sparse tables"):
        model.join()


def check_table(mesh, style):
    stock, ids = nn.Embedding(10, 4), torch.randint(10, (90,))
    table = parallelize_module(fusedrnn.convert(copy.deepcopy(stock)), mesh, style)
    stock = parallelize_module(stock, mesh, style)
    results = []
    for module in (table, stock):
        output = module(ids)
        output.square().sum().backward()
        results.append([output, module.weight.grad.full_tensor()])
    assert_all_match(*results)


def check_all(rank):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_max_change(mesh, fusedrnn.optim.SGD, momentum=0.9)
    check_max_change(mesh, fusedrnn.optim.Adam)
    check_zero(named=True)
    check_zero(named=False)
    check_join()
    check_table(mesh, ColwiseParallel())
    check_table(mesh, RowwiseParallel(input_layouts=torch.distributed.tensor.Replicate()))


def test_max_change_and_tables(tmp_path):
    finished(tmp_path, 2, in_group, check_all)
