"""`data_parallel` and `average_models`. Each check runs on three workers, and asserts there."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedrnn
from fusedrnn.distributed import average_models, data_parallel
from tests.helpers.compare import assert_matches
from tests.helpers.kaldi import kaldi_case
from tests.trainer.processes import finished


def in_group(check, *arguments):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    check(dist.get_rank(), *arguments)
    dist.barrier()
    dist.destroy_process_group()


def on_three_workers(tmp_path, check, *arguments):
    finished(tmp_path, 3, in_group, check, *arguments)


class Tables(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.ours = fusedrnn.Embedding(9, 4, sparse=True)
        self.stock = nn.EmbeddingBag(9, 4, sparse=True)
        self.bag = fusedrnn.EmbeddingBag(9, 4, mode="sum", sparse=True)
        self.head = nn.Identity() if kind == "tables only" else nn.Linear(4, 9)
        if kind == "tied":
            self.head.weight = self.ours.weight

    def forward(self, ids, use_stock):
        total = (
            self.ours(ids).sum(0)
            + self.bag(ids, ids.new_zeros(1))[0]
            + (self.stock(ids[None])[0] if use_stock else 1)
        )
        return {"loss": self.head(total).sin().sum()}


def gradients(model):
    return {
        name: weight.grad if weight.grad is None else weight.grad.to_dense()
        for name, weight in model.named_parameters()
    }


def check_gradients(rank, kind):
    model = Tables(kind)
    wrapper = data_parallel(model)
    alone = copy.deepcopy(model)
    torch.manual_seed(0)
    assert_matches(model.state_dict(), Tables(kind).state_dict())  # the first worker's

    for batches in ([[1, 1, 5], [], [5, 8, 0, 2]], [[], [], []], [[3], [3], [4]]):
        model.zero_grad()
        alone.zero_grad()
        calls = [(torch.tensor(ids, dtype=torch.int64), len(ids) > 1) for ids in batches]
        for call in calls:
            (alone(*call)["loss"] / 3).backward()
        wrapper(*calls[rank])["loss"].backward()
        assert_matches(gradients(model), gradients(alone))
        if kind != "tied":
            assert model.ours.weight.grad.coalesce().indices()[0].tolist() == sorted(set(sum(batches, [])))
            assert model.ours.weight.grad._nnz() == len(set(sum(batches, [])))

    # Three more on top of the last gradient, the first of them under no_sync.
    for synced in (False, True, True):
        for call in calls:
            (alone(*call)["loss"] / 3).backward()
        mode = contextlib.nullcontext() if synced else wrapper.no_sync()
        with mode, mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
            wrapper(*calls[rank])["loss"].backward()
        assert gather.called == synced
    assert_matches(gradients(model), gradients(alone))


@pytest.mark.parametrize("kind", ["mixed", "tables only", "tied"])
def test_gradients_are_the_mean_over_workers(tmp_path, kind):
    on_three_workers(tmp_path, check_gradients, kind)


def check_traffic(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    table = nn.Embedding(100_000, 2, sparse=True)
    wrapper = data_parallel(table, process_group=group)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        wrapper(torch.tensor([rank, rank, 7])).sum().backward()
    assert [call.args[1].shape for call in gather.call_args_list] == [(1,), (2,), (2, 2)]
    assert table.weight.grad.indices().tolist() == [[1, 2, 7]]
    assert table.weight.grad.values().tolist() == [[1, 1]] * 3


def test_only_touched_rows_travel_within_a_group(tmp_path):
    on_three_workers(tmp_path, check_traffic)


def check_frozen_parts(rank):
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.BatchNorm1d(2).requires_grad_(False))
    for tensor in model.state_dict().values():
        tensor.fill_(rank + 1)
    data_parallel(model)
    assert all(tensor.eq(1).all() for tensor in model.state_dict().values())


def test_a_model_that_trains_only_tables_starts_from_the_first_workers(tmp_path):
    on_three_workers(tmp_path, check_frozen_parts)


def check_merges(rank):
    def merged(losses, weights=(1.0, 2.0, 6.0), **options):
        model = nn.BatchNorm1d(2)
        for tensor in (model.weight.data, model.running_mean):
            tensor.fill_(weights[rank])
        model.num_batches_tracked.fill_(rank)
        kept = average_models(model, losses[rank], **options)
        assert model.running_mean.equal(model.weight)
        return kept, model.weight[0].item(), model.num_batches_tracked.item()

    assert merged([3.0, 2.0, torch.tensor(2.5)]) == ([0, 1, 2], 3.0, 1)
    assert merged([3.01, 2.0, 2.5]) == ([1, 2], 4.0, 1)
    assert merged([9.0, 2.0, 2.5], tolerance=math.inf) == ([0, 1, 2], 3.0, 1)
    assert merged([3.0, 2.0, 2.0], tolerance=0) == ([1], 2.0, 1)
    assert merged([math.nan, None, math.inf]) == ([], (1.0, 2.0, 6.0)[rank], rank)
    for sick in range(3):
        healthy = [other for other in range(3) if other != sick]
        weights = [math.nan if other == sick else 5.0 for other in range(3)]
        for loss in (math.nan, None, math.inf, -math.inf, 1e9, 0.0):  # at 0.0 only its weights betray it
            losses = [loss if other == sick else 2.0 for other in range(3)]
            assert merged(losses, weights) == (healthy, 5.0, healthy[0])
    group = dist.new_group([1, 2])
    if rank:
        assert merged([0.0, 9.0, 2.0], group=group) == ([1], 6.0, 2)


def test_only_healthy_models_are_averaged(tmp_path):
    on_three_workers(tmp_path, check_merges)


@pytest.mark.parametrize("tolerance", [-1.0, math.nan])
def test_a_bad_tolerance_is_refused(tolerance):
    with pytest.raises(ValueError, match="tolerance"):
        average_models(nn.Linear(1, 1), 0.0, tolerance=tolerance)


def check_kaldi(rank):
    vectors = kaldi_case("average_shrink")

    def tensors(values):
        return {name: torch.tensor(value) for name, value in values.items()}

    model = nn.ParameterDict(tensors(vectors["models"][rank]))
    assert average_models(model, 2.0) == [0, 1, 2]
    assert_matches(dict(model), tensors(vectors["expected"]["average"]))
    shrunk = {name: weight * vectors["shrink"] for name, weight in model.items()}
    assert_matches(shrunk, tensors(vectors["expected"]["shrunk"]))


def test_the_average_is_kaldis(tmp_path):
    on_three_workers(tmp_path, check_kaldi)
