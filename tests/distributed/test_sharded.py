"""Parameters that are cut among two workers. Each check runs on both, and asserts there."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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
    check_table(mesh, ColwiseParallel())
    check_table(mesh, RowwiseParallel(input_layouts=torch.distributed.tensor.Replicate()))


def test_max_change_and_tables(tmp_path):
    finished(tmp_path, 2, in_group, check_all)
