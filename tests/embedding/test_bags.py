"""`EmbeddingBag` and `embedding_bag` against PyTorch's, on every back end."""

import copy
import inspect
import io
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedrnn
from fusedrnn.dispatch.backend import launchers
from fusedrnn.functional import embedding_bag
from fusedrnn.ops.embedding import renormalize
from tests.embedding.bags import MODES, assert_like_pytorch, make, results, stock
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.helpers.samples import pytorchs_tests

every_backend = pytest.mark.parametrize("backend", OURS)
every_mode = pytest.mark.parametrize("mode", MODES)
on_the_cpu = pytest.mark.parametrize("backend", ["native", "reference", "cpu"])


@pytest.mark.slow
@every_backend
def test_pytorchs_own_samples(backend):
    ops = pytorchs_tests("common_methods_invocations").op_db
    info = next(info for info in ops if info.name == "nn.functional.embedding_bag")
    samples = list(info.sample_inputs("cpu", torch.float32))
    assert len(samples) > 30
    for sample in samples:
        assert_like_pytorch(backend, {"weight": sample.input, "input": sample.args[0], **sample.kwargs})


@pytest.mark.parametrize("backend", [*OURS, "native"])
@every_mode
def test_empty_bags_and_one_of_nothing_but_padding(backend, mode):
    assert_like_pytorch(backend, make(mode, width=131) | {"padding_idx": -6})


@every_backend
@pytest.mark.parametrize("mode", MODES[:3])
def test_sparse_gradient_scaled_by_frequency(backend, mode):
    assert_like_pytorch(backend, make(mode) | {"padding_idx": 2, "sparse": True, "scale_grad_by_freq": True})


@every_backend
def test_a_sparse_gradient_has_each_touched_row_once(backend):
    with running_on(backend) as device:
        table = fusedrnn.EmbeddingBag(9, 3, sparse=True, padding_idx=0, device=device)
        output = table(torch.tensor([[7, 0, 2], [2, 7, 7]], device=device))
        (grad,) = torch.autograd.grad(output.sum(), table.weight)
    assert grad.indices().tolist() == [[2, 7]]


@every_backend
@pytest.mark.parametrize("mode", ["weighted", "max"])
def test_one_id_used_thousands_of_times(backend, mode):
    ids = torch.where(torch.rand(4, 520) < 0.99, 3, torch.randint(8, (4, 520)))
    arguments = make(mode) | {"input": ids.int(), "offsets": None}
    if mode == "weighted":
        arguments["per_sample_weights"] = torch.randn(ids.shape)
    elif backend == "triton":  # the interpreter is slow, and a maximum takes its ids one by one
        arguments["input"] = ids[:, :40]
    assert_like_pytorch(backend, arguments)


@pytest.mark.parametrize("uses", [512, 1024])
def test_auto_sums_a_16_bit_gradient_in_float32(uses):
    """A sum of ones in bfloat16 would stop at 256."""
    weight = torch.ones(1, 2, dtype=torch.bfloat16, requires_grad=True)
    with running_on("auto"):
        embedding_bag(torch.zeros(1, uses, dtype=torch.int64), weight, mode="sum").sum().backward()
    assert weight.grad.tolist() == [[uses, uses]]


@on_the_cpu
def test_ids_but_no_bag(backend):
    with running_on(backend):
        got = results(embedding_bag, make("sum") | {"offsets": torch.zeros(0, dtype=torch.int64)})
    assert got["output"].shape == (0, 5) and not got["grad weight"].any()


@every_backend
@pytest.mark.parametrize(
    ("mode", "dtype"), [("weighted", torch.float16), ("mean", torch.bfloat16), ("max", torch.float16)]
)
def test_sixteen_bits(backend, mode, dtype):
    assert_like_pytorch(backend, make(mode, dtype=dtype) | {"padding_idx": 2})


@every_backend
def test_a_strided_table(backend):
    arguments = make("weighted", width=12)

    def on_part(function, part):
        return lambda weight, **rest: function(weight=part(weight), **rest)

    for part in (lambda table: table[:, 2:7], lambda table: table[:, ::3]):
        with running_on(backend) as device:
            got = results(on_part(embedding_bag, part), arguments, device)
        assert_matches(got, results(on_part(stock, part), arguments))


@every_backend
def test_a_maximum_treats_ties_and_nans_as_pytorch_does(backend):
    weight = torch.tensor([[1.0, math.nan, -math.inf, 0], [1, 2, -math.inf, math.nan], [0, 3, -math.inf, 5]])
    arguments = {"input": torch.tensor([[0, 1, 2], [2, 1, 0]]), "weight": weight, "mode": "max"}
    with running_on(backend) as device:
        got = results(embedding_bag, arguments, device)
    torch.testing.assert_close(got, results(stock, arguments), equal_nan=True, check_device=False)


@pytest.mark.parametrize("backend", [*OURS, "native"])
@every_mode
def test_ids_past_the_last_offset_are_in_no_bag(backend, mode):
    arguments = make(mode) | {"offsets": torch.tensor([0, 4, 9]), "include_last_offset": True}

    def without_them(input, per_sample_weights=None, **rest):
        weights = None if per_sample_weights is None else per_sample_weights[:9]
        return stock(input=input[:9], per_sample_weights=weights, **rest)

    with running_on(backend) as device:
        got = results(embedding_bag, arguments, device)
    assert_matches(got, results(without_them, arguments))


@pytest.mark.parametrize("backend", [*OURS, "native"])
@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("offsets", [[], [0, 0]], ids=["no bags", "empty bags"])
def test_no_ids(backend, mode, offsets):
    empty = {"input": torch.zeros(0, dtype=torch.int64), "offsets": torch.tensor(offsets, dtype=torch.int64)}
    with running_on(backend) as device:
        got = results(embedding_bag, make(mode) | empty, device)
    assert (
        got["output"].shape == (len(offsets), 5) and not got["output"].any() and not got["grad weight"].any()
    )


def test_jagged_input():
    arguments = make("weighted")
    ids, weights = (
        torch.nested.nested_tensor_from_jagged(arguments[name], arguments["offsets"])
        for name in ("input", "per_sample_weights")
    )
    with running_on("cpu"):
        got = embedding_bag(ids, arguments["weight"], mode="sum", per_sample_weights=weights)
    assert_matches(got, stock(**arguments, include_last_offset=True))


@every_mode
def test_the_cpu_result_does_not_depend_on_the_threads(mode):
    ids = (300 ** torch.rand(100, 24)).long() - 1
    arguments = make(mode) | {"input": ids, "offsets": None, "weight": torch.randn(300, 40)}
    if mode == "weighted":
        arguments["per_sample_weights"] = torch.randn(ids.shape)
    previous, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with running_on("cpu"):
                found.append(results(embedding_bag, arguments))
    finally:
        torch.set_num_threads(previous)
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert_matches(found[0], results(stock, arguments, dtype=torch.float64))


@on_the_cpu
@pytest.mark.parametrize("bad", [-1, 8])
@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_an_id_out_of_range(backend, bad, max_norm):
    arguments = make("sum")
    arguments["input"][3], before = bad, arguments["weight"].clone()
    with fusedrnn.use_backend(backend), pytest.raises(IndexError, match="out of range"):
        embedding_bag(**arguments, max_norm=max_norm)
    assert torch.equal(arguments["weight"], before)


@pytest.mark.parametrize("bad", [-1, 8])
def test_on_a_gpu_the_ids_are_asserted_before_max_norm_writes(bad):
    """The table is on `meta`, which is no CPU either. The ids stay here, so the assertion raises at once."""
    with pytest.raises(RuntimeError, match="out of range in a table of 8 rows"):
        renormalize(torch.empty(8, 2, device="meta"), torch.tensor([0, bad]), 1.0, 2.0)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_long_bags_mean_does_not_underflow_in_float16(backend, create_graph):
    """Each of the 128 shares is below the smallest float16, and their sum is not."""
    with running_on(backend) as device:
        weight = torch.zeros(2, 1, dtype=torch.float16, device=device, requires_grad=True)
        output = embedding_bag(torch.zeros(1, 128, dtype=torch.int64, device=device), weight)
    (grad,) = torch.autograd.grad(output, weight, torch.full_like(output, 2**-19), create_graph=create_graph)
    assert grad.tolist() == [[2**-19], [0]]


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_the_triton_kernel_reads_nothing_for_a_bad_id(mode):
    with running_on("triton") as device:
        weight = torch.arange(1.0, 5, device=device)[:, None][1:3]
        ids, bounds = (torch.tensor(x, device=device) for x in ([-1, 0, 2], [0, 3]))
        output, bags, sizes, winners = (
            weight.new_empty(1, 1),
            ids * 0 - 1,
            ids.new_empty(1),
            ids.new_empty(1, 1),
        )
        launchers("triton", "embedding_bag").reduce_bags(
            weight, ids, bounds, None, mode, -1, output, bags, sizes, winners
        )
    assert (output.item(), bags.tolist()) == (2.0, [-1, 0, -1])


@on_the_cpu
@pytest.mark.parametrize("offsets", [[1, 4], [0, 5, 4], [0, 18], [0, 30, 4], [0, -1]], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_bad_offsets(backend, offsets, last):
    with (
        fusedrnn.use_backend(backend),
        pytest.raises(RuntimeError, match="offsets must start at 0, never fall"),
    ):
        embedding_bag(**make("mean") | {"offsets": torch.tensor(offsets)}, include_last_offset=last)


@pytest.mark.parametrize(
    "change",
    [
        {"mode": "min"},
        {"mode": "max", "sparse": True},
        {"mode": "max", "scale_grad_by_freq": True},
        {"mode": "mean", "per_sample_weights": torch.ones(17)},
        {"per_sample_weights": torch.ones(16)},
        {"per_sample_weights": torch.ones(17).double()},
        {"offsets": None},
        {"offsets": torch.zeros(1, 1, dtype=torch.int64)},
        {"offsets": torch.zeros(0, dtype=torch.int64), "include_last_offset": True},
        {"input": torch.zeros(2, 2, dtype=torch.int64)},
        {"input": torch.zeros(2, 2, 2, dtype=torch.int64)},
        {"input": torch.zeros(17)},
        {"weight": torch.zeros(8)},
        {"padding_idx": 8},
    ],
    ids=lambda change: ",".join(change),
)
def test_bad_arguments_raise_pytorchs_types(change):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        F.embedding_bag(**make("sum") | change)
    with fusedrnn.use_backend("cpu"), pytest.raises(expected.type):
        embedding_bag(**make("sum") | change)


def test_has_pytorchs_arguments():
    def arguments(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    assert list(arguments(embedding_bag).items()) == list(arguments(F.embedding_bag).items())


def test_convert_pickle_and_revert():
    twin = nn.EmbeddingBag(8, 5, mode="sum", max_norm=1.0, padding_idx=2, include_last_offset=True)
    module, file = fusedrnn.convert(copy.deepcopy(twin)), io.BytesIO()
    torch.save(module, file)
    module = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(module) is fusedrnn.EmbeddingBag and repr(module) == repr(twin)
    arguments = make("weighted")
    inputs = [arguments[name] for name in ("input", "offsets", "per_sample_weights")]
    with running_on("cpu"):
        for each in (module, twin):  # the second call renormalises the table that the first has used
            (each(*inputs) * each(*inputs)).sum().backward()
    assert_matches(module.weight.grad, twin.weight.grad)
    assert type(fusedrnn.revert(module)) is nn.EmbeddingBag


@every_mode
def test_second_derivatives_and_transforms(mode):
    arguments = make(mode) | {"padding_idx": 2}
    leaves = [x.requires_grad_() for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]

    def loss(weight):
        return embedding_bag(**arguments | {"weight": weight}).sin().sum()

    def derivatives():
        first = torch.autograd.grad(loss(leaves[0]), leaves, create_graph=True)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), leaves)
        return dict(enumerate([*first, *second]))

    with running_on("cpu", also=["reference"]):
        got, transformed = derivatives(), torch.vmap(torch.func.grad(loss))(leaves[0][None])
    with running_on("reference"):
        assert_matches(got, derivatives())
    assert_matches(transformed[0], got[0])


@pytest.mark.parametrize("way", ["compile", "export", "trace"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_graphs(way, sparse):
    module, arguments = fusedrnn.EmbeddingBag(8, 5, sparse=sparse), make("mean")
    inputs = arguments["input"], arguments["offsets"]
    with running_on("cpu"):
        if way == "compile":
            graph = torch.compile(module, fullgraph=True, backend="aot_eager")
        else:
            graph = (
                torch.export.export(module, inputs).module()
                if way == "export"
                else torch.jit.trace(module, inputs)
            )
        got, expected = (
            torch.autograd.grad(each(*inputs).square().sum(), list(each.parameters()))[0]
            for each in (graph, module)
        )
    assert got.is_sparse == sparse
    assert_matches(got.to_dense(), expected.to_dense())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_does_not_depend_on_the_grad_mode():
    module = fusedrnn.EmbeddingBag(2, 1, mode="sum", sparse=True, scale_grad_by_freq=True)
    ids = torch.tensor([[0, 0, 1]])
    with torch.no_grad():
        made_without_grad = torch.jit.trace(module, ids)
    for traced in (made_without_grad, torch.jit.trace(module, ids)):
        (grad,) = torch.autograd.grad(traced(ids).sum(), list(traced.parameters()))
        assert grad._values().tolist() == [[1], [1]]


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_export_with_any_number_of_bags(include_last_offset):
    module = fusedrnn.EmbeddingBag(8, 5, include_last_offset=include_last_offset)
    ids, shapes = torch.arange(8), (None, {0: torch.export.Dim.DYNAMIC})
    program = torch.export.export(module, (ids, torch.tensor([0, 2, 5])), dynamic_shapes=shapes)
    offsets = torch.tensor([0, 1, 1, 4, 8])
    assert_matches(program.module()(ids, offsets), module(ids, offsets))
