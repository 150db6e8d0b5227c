"""A sparse table's lookup, backward and optimizer step, against PyTorch's modules and optimizers."""

import pytest
import torch
from torch import nn

import fusedrnn

IDS, WIDTH = 5600, 128


def skewed_batches(num_rows, device, shape=(IDS,)):
    """Zipf's law, with the frequent words scattered over the table. Each round gets new ids."""
    ranks = (num_rows ** torch.rand(32, *shape, dtype=torch.float64)).long() - 1
    return torch.randperm(num_rows)[ranks].to(device)


def trainer(table, optimizer, batches, upstream):
    steps = 0

    def step():
        nonlocal steps
        optimizer.zero_grad()
        table(batches[steps % len(batches)]).backward(upstream)
        optimizer.step()
        steps += 1

    return step


@pytest.mark.parametrize("num_rows", [1_000_000, 100_000])
def test_sparse_adam_step(race, device, num_rows):
    batches, upstream = skewed_batches(num_rows, device), torch.randn(IDS, WIDTH, device=device)
    stock = nn.Embedding(num_rows, WIDTH, sparse=True, device=device)
    table = fusedrnn.Embedding(num_rows, WIDTH, sparse=True, device=device)
    table.load_state_dict(stock.state_dict())
    # SparseAdam adds eps before its bias correction, so the two agree only where eps is negligible.
    ours = trainer(table, fusedrnn.optim.Adam(table.parameters(), eps=1e-20), batches, upstream)
    peer = trainer(stock, torch.optim.SparseAdam(stock.parameters(), eps=1e-20), batches, upstream)
    for _ in range(2):
        ours()
        peer()
    rows = batches[:3].unique()
    torch.testing.assert_close(table.weight[rows], stock.weight[rows], rtol=0, atol=2e-5)
    work = f"{num_rows:,} × {WIDTH} table, {IDS:,} ids, lookup to Adam step"
    race(
        work,
        ours,
        {"nn.Embedding and SparseAdam": peer},
        headline=num_rows == 1_000_000,
    )


def test_bags_with_adagrad(race, device):
    batches, upstream = skewed_batches(1_000_000, device, (1024, 24)), torch.randn(1024, WIDTH, device=device)
    stock = nn.EmbeddingBag(1_000_000, WIDTH, sparse=True, device=device)
    table = fusedrnn.EmbeddingBag(1_000_000, WIDTH, sparse=True, device=device)
    table.load_state_dict(stock.state_dict())
    # From a sum of zero the first step is the gradient's sign, which rounding can flip.
    settings = {"lr": 0.1, "initial_accumulator_value": 0.1}
    ours = trainer(table, fusedrnn.optim.Adagrad(table.parameters(), **settings), batches, upstream)
    peer = trainer(stock, torch.optim.Adagrad(stock.parameters(), **settings), batches, upstream)
    for _ in range(2):
        ours()
        peer()
    rows = batches[:3].unique()
    torch.testing.assert_close(table.weight[rows], stock.weight[rows], rtol=0, atol=2e-5)
    work = f"1,000,000 × {WIDTH} table, 1,024 bags of 24 ids, lookup to Adagrad step"
    race(work, ours, {"nn.EmbeddingBag and Adagrad": peer})


def test_dense_gradient(race, device):
    stock = nn.Embedding(33278, 400, device=device)
    table = fusedrnn.Embedding.from_pretrained(stock.weight.detach(), freeze=False)
    ids, upstream = skewed_batches(33278, device)[0], torch.randn(IDS, 400, device=device)

    def gradient(module):
        return torch.autograd.grad(module(ids), module.weight, upstream)

    torch.testing.assert_close(gradient(table), gradient(stock), rtol=1e-4, atol=1e-3)
    work = f"33,278 × 400 table, {IDS:,} ids, dense gradient"
    race(work, lambda: gradient(table), {"nn.Embedding": lambda: gradient(stock)})
