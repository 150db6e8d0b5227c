"""`torch.compile(fullgraph=True)` and `torch.export` take a scan as one op, for any T and B."""

import builtins
import io
import math
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import fusedrnn
from fusedrnn.compiler.capture.symbolic import with_symbolic_len
from fusedrnn.functional import gated_delta_rule, scan, selective_scan
from tests.helpers.compare import assert_matches
from tests.scan import forms, oracle


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Compiled:
    """Keeps the forward and the backward graphs, and compares each call with the loop."""

    def __init__(self, function, parameters=None, **options):
        self.function, self.forward, self.backward = function, [], []
        self.parameters = function.named_parameters if parameters is None else parameters.items

        def keeper(graphs):
            def keep(graph, _):
                graphs.append([str(node.target) for node in graph.graph.nodes])
                return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

            return keep

        backend = aot_autograd(fw_compiler=keeper(self.forward), bw_compiler=keeper(self.backward))
        self.compiled = torch.compile(function, fullgraph=True, **{"backend": backend} | options)

    def check(self, *args, scans=1, **kwargs):
        given = oracle.named("argument", args) | dict(self.parameters())
        sources = {name: x for name, x in given.items() if getattr(x, "requires_grad", False)}

        def results(function):
            found = oracle.named("result", function(*args, **kwargs))
            return oracle.with_gradients({k: x for k, x in found.items() if x is not None}, sources)

        got = results(self.compiled)
        with fusedrnn.use_backend("reference"):
            assert_matches(got, results(self.function))
        if scans is not None:
            assert self.forward[-1].count("fusedrnn.scan.default") == scans
            assert self.backward[-1].count("fusedrnn.scan_backward.default") == scans


def randn(*shape):
    return torch.randn(*shape, requires_grad=True)


class Leaky(nn.Module):
    def __init__(self, input_size=4, hidden_size=6):
        super().__init__()
        self.linear, self.rate = nn.Linear(input_size + hidden_size, hidden_size), 0.3

    def forward(self, input, h=None):
        if h is None:
            h = input.new_zeros(len(input), self.linear.out_features)
        new = self.linear(torch.cat([input, h], 1))
        return self.rate * h + (new.tanh() if self.training else new.sin())


class LearnedStart(nn.GRUCell):
    def __init__(self):
        super().__init__(4, 6)
        self.start = nn.Parameter(torch.randn(6))

    def forward(self, x, h=None):
        return super().forward(x, self.start.expand(x.shape[0], -1) if h is None else h)


class NeedsState(nn.Linear):
    def forward(self, x, h):
        return torch.tanh(super().forward(x) + h)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs())


def test_new_sizes_compile_nothing():
    run = Compiled(fusedrnn.Recurrent(fusedrnn.cells.LayerNormLSTMCell(4, 6)), dynamic=True)
    for T, B in [(5, 3), (9, 3), (2, 7)]:
        run.check(randn(T, B, 4))
    assert len(run.forward) == 1


def test_changes_act_at_the_next_call():
    layer = fusedrnn.Recurrent(Leaky())
    run, x = Compiled(layer), randn(5, 3, 4)
    run.check(x)
    layer.cell.linear.weight = nn.Parameter(torch.randn(6, 10) / 3)
    run.check(x)
    assert len(run.forward) == 1
    layer.eval()
    run.check(x)
    layer.cell.rate = 0.4
    run.check(x)
    count = len(run.forward)
    for layer.cell.rate in (0.5, 0.6, 1.0, 0.0):
        run.check(x)
    assert len(run.forward) == count


def test_arithmetic_on_a_float_that_has_changed():
    def step(h, x):
        return h * math.exp(-held.rate) + x, h

    held = types.SimpleNamespace()
    run = Compiled(lambda h, x: scan(step, h, x), {})
    for held.rate in (0.2, 0.3):
        run.check(randn(3, 5), randn(4, 3, 5))


def test_step_sees_whether_its_input_requires_a_gradient():
    run = Compiled(lambda h, x: scan(lambda h, x: (h.sin() + x * (1 + x.requires_grad), h), h, x), {})
    for x in (torch.randn(4, 3, 5), randn(4, 3, 5)):
        run.check(randn(3, 5), x)


def test_table_that_all_rows_look_up():
    table = randn(4, 5)
    run = Compiled(lambda h, t: scan(lambda h, t: (h.sin() + table[t[None]][0], h), h, t), {"table": table})
    run.check(randn(3, 5), torch.tensor([2, 0, -1, 2]))


def test_closures_and_nests():
    weight, gain = randn(5, 5), randn(5)

    def model(h, x):
        halved = weight / 4

        def step(state, inputs):
            h = torch.tanh(state["h"] @ halved + inputs[0] * gain) * inputs[1]
            return {"sum": state["sum"] + h, "h": h}, (h, None, h.sum(1))

        return scan(step, {"h": h, "sum": h}, (x, x.sigmoid()), reverse=True, bptt_steps=3)

    run = Compiled(model, {"weight": weight, "gain": gain})
    for T in (4, 6, 7):
        run.check(randn(3, 5), randn(T, 3, 5))
    assert len(run.forward) == 2  # Dynamo takes a size for fixed until it has seen it change


STEPS = {
    "function": lambda h, x: (0.9 * h + x - Spike.apply(h - 1), Spike.apply(x + h)),
    "clip": lambda h, x: (fusedrnn.functional.clip_gradient(h.tanh() + x, 0.1), h),
    "attribute": lambda h, x: (torch.tanh(h.T.T + x.real), h * x.mT.mT),
    "in_place": lambda h, x: (h.add_(x).tanh_(), x.sin()),
    "complex": lambda h, x: ((torch.complex(h, x) * (0.5 + 0.25j)).real, h),
}


@pytest.mark.parametrize("name", STEPS)
def test_unusual_step(name):
    Compiled(lambda h, x: scan(STEPS[name], h, x), {}).check(torch.randn(3, 5), randn(4, 3, 5))


@pytest.mark.parametrize("kind", [forms.nests, forms.latch, forms.no_input, forms.scalar_and_vector])
def test_kinds_of_state_and_input(kind):
    step, state, inputs, parameters = forms.build(kind)
    Compiled(lambda state, inputs: scan(step, state, inputs, length=5), parameters).check(state, inputs)


def test_back_end_is_guarded_and_bad_input_names_its_cause():
    run = Compiled(fusedrnn.Recurrent(Leaky()))
    run.check(randn(2, 3, 4))
    with fusedrnn.use_backend("reference"):
        run.check(randn(2, 3, 4), scans=0)
    with pytest.raises(RuntimeError, match="hx must be"):
        run.compiled(randn(2, 3, 4), randn(2, 6))


def test_step_that_does_not_compile_is_unrolled():
    run = Compiled(lambda h, x: scan(lambda h, x: (h.cumsum(1).tanh() + x, h), h, x), {})
    with pytest.warns(RuntimeWarning, match="cumsum"):
        for T in (2, 3, 4):
            run.check(randn(3, 5), randn(T, 3, 5), scans=0)


def test_side_effect_raises_and_runs_without_fullgraph():
    seen = []

    def model(h, x):
        return scan(lambda h, x: (h + x, seen.append(h)), h, x)[0]

    with pytest.raises(Exception, match="(?i)side effect|mutating"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(torch.ones(3, 5), torch.ones(4, 3, 5))
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="side effect"):
        torch.compile(model, backend="aot_eager")(torch.ones(3, 5), torch.ones(4, 3, 5))
    assert [float(h[0, 0]) for h in seen] == [1, 2, 3, 4]


@pytest.mark.parametrize("make", [LearnedStart, lambda: NeedsState(4, 6)], ids=["learned", "needs_state"])
def test_options(make):
    layer = fusedrnn.Recurrent(make(), batch_first=True, clip_threshold=0.1, grad_scale=lambda: 2.0)
    keywords = {"lengths": torch.tensor([5, 2, 4]), "reset": torch.rand(3, 5) < 0.4, "grad_window": (1, None)}
    if isinstance(layer.cell, NeedsState) and torch.__version__ < "2.12":  # its Dynamo cannot catch the error
        with pytest.raises(RuntimeError, match="NoneType"):
            Compiled(layer).check(randn(3, 5, 4), randn(3, 6), **keywords)
        del keywords["reset"]
    Compiled(layer).check(randn(3, 5, 4), randn(3, 6), **keywords)
    assert layer.clip_stats()["state"].processed == 2 * 8  # once compiled, and once in the loop


def test_packed_input():
    layer = fusedrnn.Recurrent(Leaky())
    packed = pack_sequence([torch.randn(n, 4) for n in (3, 5, 2)], enforce_sorted=False)
    output, last = Compiled(layer).compiled(packed)
    assert type(output) is PackedSequence
    torch.testing.assert_close((output, last), layer(packed))


def test_stack():
    run = Compiled(fusedrnn.Recurrent.stack(Leaky, 4, 6, 2, bidirectional=True))
    run.check(randn(5, 3, 4), scans=4)


def test_selective_scan():
    def model(u, delta, A, B):
        return selective_scan(u, delta, -A.exp(), B, B, delta_softplus=True)

    run = Compiled(model, {}, dynamic=True)
    for batch, T in [(3, 5), (2, 7)]:
        run.check(randn(batch, 6, T), randn(batch, 6, T), randn(6, 4), randn(batch, 4, T))
    assert len(run.forward) == 1


def test_gated_delta_rule():
    def model(q, v, g):
        return gated_delta_rule(q, q, v, -g.exp(), g.sigmoid(), use_qk_l2norm_in_kernel=True)

    run = Compiled(model, {})
    for T in (5, 7, 8):
        run.check(randn(3, T, 2, 4), randn(3, T, 2, 6), randn(3, T, 2))
    assert len(run.forward) == 2


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_other_compilers(backend):
    Compiled(fusedrnn.Recurrent(Leaky()), backend=backend).check(randn(5, 3, 4), scans=None)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, 2))

    def forward(self, x, h=None):
        h = torch.zeros_like(x) if h is None else h
        mixed = torch.einsum("bnd,nde->bne", h.view(len(h), 2, 2), self.weight)
        return torch.tanh(mixed.reshape(mixed.shape[0], -1) + x / x.size(0))


class Prepares(nn.GRUCell):
    """All its work on the input leaves the loop."""

    def __init__(self):
        super().__init__(6, 6)
        self.convolution, self.norm = nn.Conv1d(1, 2, 2), nn.LayerNorm(8)

    def forward(self, x, h=None):
        x = self.norm(torch.cat([x, x.new_ones(len(x), 1), x[:, 1:].sin()], 1))
        return super().forward(self.convolution(x[:, None, ::2]).flatten(1), h)


def exported(layer, B=3):
    program = torch.export.export(
        layer, (torch.randn(5, B, 4),), dynamic_shapes=({0: Dim("T"), 1: Dim("B")},)
    )
    assert "fusedrnn.scan" in str(program.graph)
    return program


EXPORTED = {
    "len": lambda: fusedrnn.Recurrent(Leaky()),
    "learned": lambda: fusedrnn.Recurrent(LearnedStart()),
    "hoisted": lambda: fusedrnn.Recurrent(Prepares()),
    "heads": lambda: fusedrnn.Recurrent(Heads()),
    "stack": lambda: fusedrnn.Recurrent.stack(fusedrnn.cells.LayerNormLSTMCell, 4, 6, 2),
}


@pytest.mark.parametrize(
    ("name", "B"), [("len", 6), ("learned", 3), ("heads", 2), ("hoisted", 3), ("stack", 4)]
)
def test_export_with_a_dynamic_batch(name, B):
    layer, file = EXPORTED[name](), io.BytesIO()
    torch.export.save(
        exported(layer, B).run_decompositions({}) if name == "hoisted" else exported(layer, B), file
    )
    file.seek(0)
    loaded = torch.export.load(file).module()
    for T, B in [(2, 7), (9, 2), (3, 1)]:
        x = randn(T, B, 4)
        results = (oracle.named("result", each(x)) for each in (loaded, layer))
        assert_matches(*(oracle.with_gradients(each, {"x": x}) for each in results))


def test_inductors_package(tmp_path):
    layer = EXPORTED["len"]().eval()
    with torch.no_grad():
        path = torch._inductor.aoti_compile_and_package(exported(layer), package_path=str(tmp_path / "a.pt2"))
        x = torch.randn(7, 5, 4)
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), layer(x))


def test_exported_dropout_draws_for_each_row():
    class Dropped(nn.Module):
        def forward(self, x, h=None):
            return x if h is None else F.dropout(x + 0 * h, 0.5) * (torch.rand_like(h) < 2)

    output, _ = exported(fusedrnn.Recurrent(Dropped())).module()(torch.ones(6, 40, 4))
    assert output[1:].unique().tolist() == [0, 2] and len(output.transpose(0, 1).unique(dim=0)) > 30


@pytest.mark.parametrize("update", [lambda h: h.sin() if len(h) > 4 else h, lambda h: h.roll(2, 0)])
def test_export_of_a_step_that_holds_for_some_batches_only(update):
    class Cell(nn.Module):
        def forward(self, x, h=None):
            return x + update(torch.zeros_like(x) if h is None else h)

    with pytest.raises(Exception, match=r"Constraints violated \(B\)"):
        exported(fusedrnn.Recurrent(Cell()), B=2)


class Permuted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.tensor([1, 0, 3, 3]))

    def forward(self, x, h=None):
        return x if h is None else x + h[:, self.order].tanh()


def test_export_unrolls_a_cell_whose_trace_was_stopped():
    layer, x = fusedrnn.Recurrent(Permuted()), torch.randn(5, 3, 4)
    with pytest.warns(RuntimeWarning, match="no values for a tensor of indices"):
        program = torch.export.export(layer, (x, x[0].clone())).module()
    with fusedrnn.use_backend("reference"):
        torch.testing.assert_close(program(-x, x[1]), layer(-x, x[1]))


def test_len_is_put_back_whichever_thread_ends_first(monkeypatch):
    def hold(name):
        entered[name].set()
        assert released[name].wait(30)

    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    monkeypatch.setattr(builtins, "len", usual := len)  # a failure must not reach other tests
    entered, released = ({name: threading.Event() for name in "ab"} for _ in range(2))
    threads = {name: threading.Thread(target=with_symbolic_len(hold), args=[name]) for name in "ab"}
    for name, thread in threads.items():
        thread.start()
        assert entered[name].wait(30)
    for name, thread in threads.items():
        with pytest.raises(TypeError, match="0-d"):
            with_symbolic_len(with_symbolic_len(len))(torch.ones(()))
        assert builtins.len is not usual
        released[name].set()
        thread.join()
    assert builtins.len is usual
