"""`torch.compile`, `torch.export` and `opcheck`, for the LSTM, the GRU and the RNN."""

import copy
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn.ops.scan import op as scan
from tests.helpers.backends import device_of, running_on
from tests.helpers.compare import assert_matches
from tests.lstm.cases import arguments_for, random_state, results, states_of, with_peepholes

EVERYTHING = {
    "num_layers": 2,
    "bidirectional": True,
    "proj_size": 4,
    "dropout": 0.2,
    "peephole": True,
    "clip_threshold": 0.4,
    "bptt_steps": 3,
    "weight_dropout": 0.2,
    "recurrent_dropout": 0.2,
    "grad_scale": lambda: 2.0,
}
MODULES = {
    "plain": lambda: fusedrnn.LSTM(3, 6),
    "everything": lambda: fusedrnn.LSTM(3, 6, **EVERYTHING),
    "gru with everything": lambda: fusedrnn.GRU(3, 6, **arguments_for("GRU", **EVERYTHING)),
    "plain rnn": lambda: fusedrnn.RNN(3, 6),
    "kaldi": lambda: fusedrnn.LSTMP(
        3, 6, 4, 2, delay=-2, decay_time=9, clip_threshold=0.4, zeroing_threshold=0.3
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):  # else the graph breaks at a GRU or an RNN
        yield


def call_options(name, T, B):
    options = {} if "plain" in name else {"lengths": torch.randint(0, T + 1, (B,)), "grad_window": (1, None)}
    return options | ({"reset": torch.rand(T, B) < 0.2} if "everything" in name else {})


def assert_same_run(module, call, twin, T, B, **options):
    input, hx, found = torch.randn(T, B, 3), random_state(twin, B), []
    for owner, function in ((module, call), (twin, twin)):
        torch.manual_seed(1)
        found.append(results(owner, input, hx, call=function, **options))
    assert_matches(*found)


@pytest.mark.parametrize(
    ("name", "backend", "compiler"),
    [
        *((name, "cpu", "aot_eager") for name in MODULES),
        ("plain", "triton", "aot_eager"),
        ("plain rnn", "triton", "aot_eager"),
        ("everything", "auto", "inductor"),
        ("gru with everything", "auto", "inductor"),
    ],
)
@torch._inductor.config.patch(fallback_random=True)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_shape(name, backend, compiler):
    module = with_peepholes(MODULES[name]()).to(device_of(backend))
    twin, traced = copy.deepcopy(module), []

    def note_and_compile(graph, inputs):
        traced.append(graph.code)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    compiled = torch.compile(module, backend=note_and_compile, fullgraph=True, dynamic=True)
    with running_on(backend):
        for T, B in ((7, 5), (12, 2), (9, 11)):
            assert_same_run(module, compiled, twin, T, B, **call_options(name, T, B))
    assert traced[-1].count("torch.ops.fusedrnn.scan") == getattr(module, "num_layers", 1)
    assert module.clip_stats() == twin.clip_stats()


@pytest.mark.parametrize("lengths", [[4, 2, 2], [1, 4, 3]])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_packed_input_compiles(kind, lengths):
    module = getattr(fusedrnn, kind)(3, 6, bidirectional=True)
    in_order = lengths == sorted(lengths, reverse=True)
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.randn(4, 3, 3), lengths, enforce_sorted=in_order)
    outputs = [
        f(packed)[0].data for f in (torch.compile(module, backend="aot_eager", fullgraph=True), module)
    ]
    assert_matches(*(torch.autograd.grad(x.square().sum(), module.weight_hh_l0)[0] for x in outputs))


@pytest.mark.parametrize("kind", ["GRU", "RNN"])
@torch._dynamo.config.patch(allow_rnn=False)
def test_by_default_the_graph_breaks_as_it_does_at_stock(kind):
    def graphs_and_gradient(layer):
        def note(graph, inputs):
            graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
            return graph

        torch.compiler.reset()
        graphs, input = [], torch.ones(20, 2, 3, requires_grad=True)
        loss = torch.compile(lambda x: layer(x.sin())[0].cos().sum(), backend=note)(input)
        return graphs, torch.autograd.grad(loss, input)[0]

    stock = getattr(torch.nn, kind)(3, 6)
    expected_graphs, expected = graphs_and_gradient(stock)
    with running_on("cpu"):
        graphs, got = graphs_and_gradient(fusedrnn.convert(stock))
    assert graphs == expected_graphs
    assert_matches(got, expected)


def test_a_cell_and_a_clipper_compile():
    cell, clip = with_peepholes(fusedrnn.LSTMCell(3, 6, peephole=True)), fusedrnn.ClipGradient(0.1)
    input = torch.randn(2, 3, requires_grad=True)

    def loss(input):
        return clip(cell(input, cell(input))[0]).sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_matches(*(torch.autograd.grad(f(input), input)[0] for f in (compiled, loss)))


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("grad_mode", [True, False])
def test_an_exported_program_has_the_right_gradients(name, grad_mode):
    module = with_peepholes(MODULES[name]()).eval()
    example, free = (torch.randn(7, 5, 3), random_state(module, 5)), torch.export.Dim.DYNAMIC
    one_state = len(states_of(example[1])) == 1
    dynamic = ({0: free, 1: free}, {1: free}) if one_state else ({0: free}, (None, None))
    with torch.set_grad_enabled(grad_mode):
        program = torch.export.export(copy.deepcopy(module), example, dynamic_shapes=dynamic)
    exported = program.module()
    for T, B in ((4, 5), (11, 3 if one_state else 5)):
        assert_same_run(exported, exported, module, T, B)


def test_an_exported_clipper_still_clips():
    input = torch.randn(2, 4, requires_grad=True)
    torch.export.export(fusedrnn.ClipGradient(1.0), (input.detach(),)).module()(input).sum().backward()
    assert_matches(input.grad, torch.full((2, 4), 0.5))
    torch.library.opcheck(torch.ops.fusedrnn.clip_gradient, (input, 1.0, False))


@pytest.mark.parametrize(("name", "backend"), [*((name, "cpu") for name in MODULES), ("plain", "triton")])
def test_opcheck(name, backend):
    module = MODULES[name]()
    forward_op, backward_op = scan.scan_op, scan.scan_backward_op
    with (
        mock.patch.object(scan, "is_plain", return_value=False),  # eager training would go round the ops
        mock.patch.object(scan, "scan_op", wraps=forward_op) as forward,
        mock.patch.object(scan, "scan_backward_op", wraps=backward_op) as backward,
        running_on(backend) as device,
    ):
        output, _ = module.to(device)(torch.randn(4, 2, 3, device=device), **call_options(name, 4, 2))
        output.sum().backward()
    for op, spy, trainable in ((forward_op, forward, True), (backward_op, backward, False)):
        args = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x, on=trainable: x.detach().requires_grad_(on and x.requires_grad),
            spy.call_args.args,
        )
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
