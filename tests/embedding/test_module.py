"""`Embedding` as a drop-in, in eager mode and under PyTorch's transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedrnn
from fusedrnn import optim
from fusedrnn.nn.embedding import Embedding
from fusedrnn.ops.embedding import embedding
from tests.helpers.backends import OURS, device_of, running_on
from tests.helpers.compare import assert_matches

IDS = torch.tensor([[3, 0, 5], [3, 3, 1]])


def table_gradient(module, ids=IDS):
    (weight,) = module.parameters()
    return torch.autograd.grad(module(ids).sin().sum(), weight)[0]


def test_starts_as_stock_does():
    ours = Embedding(6, 4, 2, row_dropout=0.25)
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), nn.Embedding(6, 4, 2).state_dict(), rtol=0, atol=0)
    assert isinstance(ours, nn.Embedding)
    assert repr(ours) == "Embedding(6, 4, padding_idx=2, row_dropout=0.25)"


def test_from_pretrained():
    vectors = torch.randn(6, 4)
    table = Embedding.from_pretrained(vectors, padding_idx=1, row_dropout=0.5).eval()
    assert type(table) is Embedding and table.row_dropout == 0.5 and not table.weight.requires_grad
    assert torch.equal(table(IDS), vectors[IDS])


def test_the_meta_device():
    table = Embedding(6, 4, device="meta", row_dropout=0.5)
    assert table_gradient(table, IDS.to("meta")).shape == (6, 4)


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("chance", [0.5, 1.0])
def test_row_dropout_is_a_mask_on_the_table(backend, chance):
    with running_on(backend) as device:
        table, ids = Embedding(6, 4, sparse=True, row_dropout=chance, device=device), IDS.to(device)
        torch.manual_seed(1)
        got = table_gradient(table, ids).to_dense()
    torch.manual_seed(1)
    mask = F.dropout(torch.ones(6, 1, device=device), chance)
    (expected,) = torch.autograd.grad((table.weight * mask)[ids].sin().sum(), table.weight)
    assert_matches(got, expected)


def test_a_tied_table_has_a_dense_gradient():
    def run(table):
        torch.manual_seed(0)
        model = nn.Sequential(table(6, 4, sparse=table is Embedding), nn.Linear(4, 6))
        model[1].weight = model[0].weight
        model(IDS).square().sum().backward()
        assert not model[0].weight.grad.is_sparse
        optim.Adam(optim.components(model), max_change=1e-3).step()
        return model.state_dict()

    assert_matches(run(Embedding), run(nn.Embedding))


@pytest.mark.parametrize("backend", ["auto", *OURS])
@pytest.mark.parametrize("max_norm", [None, 0.01])
@pytest.mark.parametrize("bad", [6, -1, 2**40])
def test_an_id_out_of_range_changes_nothing(backend, max_norm, bad):
    if device_of(backend) == "cuda":
        pytest.skip("a device-side assertion would end the process's use of the card")
    table = Embedding(6, 4, max_norm=max_norm)
    before = table.weight.clone()
    with fusedrnn.use_backend(backend), pytest.raises(IndexError, match="out of range"):
        table(torch.tensor([1, bad]))
    assert torch.equal(table.weight, before)


@pytest.mark.parametrize(
    "arguments",
    [
        (IDS.float(), torch.ones(6, 2)),
        (IDS, torch.ones(6)),
        (IDS, torch.ones(6, 2), 6),
        (IDS, torch.ones(6, 2), -7),
    ],
)
def test_raises_what_stock_raises(arguments):
    with pytest.raises((AssertionError, RuntimeError)) as stock:
        F.embedding(*arguments)
    with pytest.raises(stock.type):
        embedding(*arguments)


@pytest.mark.parametrize("chance", [-0.1, 1.5, None])
def test_row_dropout_must_be_a_probability(chance):
    with pytest.raises(ValueError, match="row_dropout"):
        Embedding(6, 4, row_dropout=chance)


def test_native_is_dense_only():
    with fusedrnn.use_backend("native"):
        assert table_gradient(Embedding(6, 4)).any()
        with pytest.raises(RuntimeError, match="repeats rows"):
            Embedding(6, 4, sparse=True)(IDS)


@pytest.mark.parametrize("backend", ["auto", *OURS])
@pytest.mark.parametrize("sparse", [False, True])
def test_second_derivatives(backend, sparse):
    table = Embedding(6, 4, padding_idx=0, scale_grad_by_freq=True, sparse=sparse, device=device_of(backend))
    ids = IDS.to(table.weight.device)
    scale = torch.tensor(0.7, device=ids.device, requires_grad=True)
    with fusedrnn.use_backend(backend):
        loss = (scale * table(ids)).square().sum() / 2
    (grad,) = torch.autograd.grad(loss, table.weight, create_graph=True)
    got = torch.autograd.grad(grad.to_dense().sum(), (scale, table.weight))
    # The mean over a word's uses makes `grad` scale^2 x weight, on the rows in use.
    used = torch.tensor([0.0, 1, 0, 1, 0, 1], device=ids.device)[:, None].expand(6, 4)
    assert_matches(got[0], 2 * scale * (used * table.weight).sum())
    assert_matches(got[1].to_dense(), scale**2 * used / torch.tensor([1, 1, 1, 3, 1, 1.0]).to(used)[:, None])


@pytest.mark.parametrize("backend", ["auto", "cpu"])
@pytest.mark.parametrize("options", [{}, {"sparse": True, "padding_idx": 0, "scale_grad_by_freq": True}])
def test_torch_func(backend, options):
    table = Embedding(6, 4, **options)
    expected = torch.stack([table_gradient(table, ids).to_dense() for ids in IDS])

    def loss(weight, ids):
        return torch.func.functional_call(table, {"weight": weight}, ids).sin().sum()

    weight = table.weight.detach()
    with fusedrnn.use_backend(backend):
        assert_matches(torch.vmap(torch.func.grad(loss), (None, 0))(weight, IDS), expected)
        _, tangent = torch.func.jvp(lambda weight: loss(weight, IDS), (weight,), (torch.ones(6, 4),))
    assert_matches(tangent, weight[IDS].cos().sum())


@pytest.mark.parametrize("sparse", [False, True])
def test_one_compiled_graph_serves_every_shape(sparse):
    table = Embedding(
        6, 4, 0, None if sparse else 1.5, scale_grad_by_freq=True, sparse=sparse, row_dropout=0.3
    )
    torch.compiler.reset()
    compiled = torch.compile(table, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (3, 2)), ("fail_on_recompile", (9, 11))):
        ids, grads = torch.randint(6, shape), []
        for module in (compiled, table):
            torch.manual_seed(1)
            with torch.compiler.set_stance(stance):
                grads.append(table_gradient(module, ids))
        assert grads[0].is_sparse == sparse
        assert_matches(*(grad.to_dense() for grad in grads))


@pytest.mark.parametrize("sparse", [False, True])
def test_an_exported_program_has_the_same_gradient(sparse):
    table = Embedding(6, 4, padding_idx=0, scale_grad_by_freq=True, sparse=sparse)
    program = torch.export.export(table, (IDS,), dynamic_shapes=({0: torch.export.Dim("T")},))
    ids = torch.randint(6, (40, 3))
    assert_matches(table_gradient(program.module(), ids).to_dense(), table_gradient(table, ids).to_dense())


def test_opcheck():
    ops, weight = torch.ops.fusedrnn, torch.randn(6, 4, requires_grad=True)
    torch.library.opcheck(ops.embedding.default, (IDS, weight, 0, True, False, "cpu"))
    for sparse in (False, True):
        arguments = (torch.randn(6, 4), IDS.flatten(), 7, 0, True, sparse, "cpu")
        torch.library.opcheck(ops.embedding_backward.default, arguments)


def test_a_few_ids_of_a_16_bit_table_are_summed_in_float32():
    table = fusedrnn.Embedding(2, 1, dtype=torch.bfloat16)
    upstream = torch.tensor([256] + [1] * 32, dtype=torch.bfloat16)  # in bfloat16, 256 + 1 is 256
    table(torch.zeros(33, dtype=torch.int64)).backward(upstream[:, None])
    assert table.weight.grad.tolist() == [[288], [0]]
