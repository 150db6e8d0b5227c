"""Steps with a second axis, beside their loops, a kernel in C, and the libraries that are installed."""

import ctypes
import importlib
import importlib.util
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from benchmarks.machine import ON_GPU
from benchmarks.test_lstm import agree
from fusedrnn.functional import gated_delta_rule, scan, selective_scan
from tests.scan import cells, matrix_cells

LOOP = "a PyTorch loop"
GRAPHED = LOOP if ON_GPU else None
batches = pytest.mark.parametrize("B", [1, 8])
passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def work(function, leaves, backward):
    """A side of a race, which returns `function()` and, with `backward`, the first three gradients."""
    upstream = None

    def step():
        nonlocal upstream
        with torch.set_grad_enabled(backward):
            output = function()
        if not backward:
            return (output,)
        upstream = torch.full_like(output, 0.1) if upstream is None else upstream
        return output.detach(), *torch.autograd.grad(output, leaves, upstream)[:3]

    return step


def title(name, B, backward):
    return f"{name}, B {B}, {'with backward' if backward else 'forward'}"


def as_loop(function):
    return fusedrnn.use_backend("reference")(function)


def installed(package, module, name):
    return getattr(importlib.import_module(module), name) if importlib.util.find_spec(package) else None


@pytest.fixture(scope="module")
def strips_c(tmp_path_factory):
    if ON_GPU or not shutil.which("gcc"):
        pytest.skip("the kernel in C needs gcc, and is a peer on a CPU")
    library = tmp_path_factory.mktemp("strips") / "strips.so"
    flags = "-O3 -march=native -mprefer-vector-width=512 -ffp-contract=fast -shared -fPIC".split()
    subprocess.run(["gcc", *flags, Path(__file__).with_name("strips.c"), "-o", library], check=True)
    return ctypes.CDLL(library)


def mamba_inputs(B, T, D, device, N=16):
    """u, delta, A, B and C, in the shapes that `selective_scan` takes. In memory, time is outermost."""
    u, delta, into, out = torch.randn(T, B, D), torch.rand(T, B, D) / 5, *torch.randn(2, T, B, N)
    tensors = (
        u.movedim(0, 2),
        delta.movedim(0, 2),
        -4 * torch.rand(D, N),
        into.movedim(0, 2),
        out.movedim(0, 2),
    )
    return [x.to(device).requires_grad_() for x in tensors]


def mamba_by_hand(library, inputs, backward):
    """The kernel takes one sequence at a time. Its inputs are laid out for it beforehand."""
    u, delta, A, B, C = (x.detach().mT.contiguous() for x in inputs)
    (batch, T, D), upstream = u.shape, torch.full(u.shape[1:], 0.1)

    def call(function, *tensors):
        function(T, D, *(x if x is None else ctypes.c_void_p(x.data_ptr()) for x in tensors))

    def step():
        y, kept = torch.empty_like(u), torch.empty(T // 16, *A.shape) if backward else None
        grads = [torch.empty_like(x) for x in (u, delta, A.expand(batch, -1, -1), B, C) if backward]
        for b in range(batch):
            call(library.mamba_forward, u[b], delta[b], A, B[b], C[b], y[b], kept)
            if backward:
                call(
                    library.mamba_backward,
                    u[b],
                    delta[b],
                    A,
                    B[b],
                    C[b],
                    upstream,
                    kept,
                    *(x[b] for x in grads),
                )
        return (y.mT, grads[0].mT, grads[1].mT, grads[2].sum(0).T) if backward else (y.mT,)

    return step


@batches
@passes
def test_mamba_scan_on_one_thread(race, strips_c, one_thread, B, backward):
    inputs = mamba_inputs(B, 1024, 1536, "cpu")
    race(
        title("Mamba's scan on one thread, T 1024, 1536 × 16", B, backward),
        work(lambda: selective_scan(*inputs), inputs, backward),
        {"a kernel written by hand in C": mamba_by_hand(strips_c, inputs, backward)},
        agree=agree,
    )


@batches
@passes
def test_mamba_scan(race, device, B, backward):
    inputs = mamba_inputs(B, 1024, 1536, device)
    ours = work(lambda: selective_scan(*inputs), inputs, backward)

    def on_one_thread():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return ours()
        finally:
            torch.set_num_threads(threads)

    peers = {LOOP: as_loop(ours)} if ON_GPU else {"itself on one thread": on_one_thread}
    if ON_GPU and (
        theirs := installed("mamba_ssm", "mamba_ssm.ops.selective_scan_interface", "selective_scan_fn")
    ):
        own = [x.detach().contiguous().requires_grad_() for x in inputs]
        peers["mamba_ssm"] = work(lambda: theirs(*own), own, backward)
    race(title("Mamba's scan, T 1024, 1536 × 16", B, backward), ours, peers, agree=agree, graphed=GRAPHED)


def test_mamba_beside_its_loop(race, device):
    """The step on the README's first screen."""
    inputs = mamba_inputs(1, 256, 1536, device)
    A, inputs = inputs.pop(2), [x.detach().movedim(2, 0).requires_grad_() for x in inputs]

    def mamba(h, inputs):
        u, delta, b, c = inputs
        h = torch.exp(delta[:, :, None] * A) * h + (delta * u)[:, :, None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    def loop():
        h, outputs = first, []
        for each in zip(*inputs, strict=True):
            h, y = mamba(h, each)
            outputs.append(y)
        return torch.stack(outputs)

    first, leaves = A.new_zeros(1, *A.shape), [A, *inputs]
    ours, peers = work(lambda: scan(mamba, first, inputs)[1], leaves, True), {LOOP: work(loop, leaves, True)}
    name = title("Mamba's step, T 256, 1536 × 16", 1, True)
    race(name, ours, peers, agree=agree, graphed=GRAPHED, headline=True)


@batches
@passes
def test_mamba_model(race, device, B, backward):
    transformers = pytest.importorskip("transformers")
    compiled_scans = runpy.run_path(Path(__file__).parents[1] / "examples/in_transformers.py")[
        "compiled_scans"
    ]
    config = transformers.MambaConfig(hidden_size=768, num_hidden_layers=2, vocab_size=100)
    model, tokens = transformers.MambaModel(config).to(device), torch.randint(100, (B, 256), device=device)
    theirs = work(lambda: model(tokens, use_cache=False).last_hidden_state, [*model.parameters()], backward)
    race(
        title("transformers' MambaModel, 2 layers of 768, T 256", B, backward),
        compiled_scans()(theirs),
        {"itself without fusedrnn": theirs},
        agree=agree,
        once=backward and not ON_GPU,  # there the peer takes seconds at B 1, and minutes at B 8
        headline=B == 1 and backward,
    )


@batches
@passes
def test_gated_delta_rule(race, device, B, backward):
    q, k, v = F.normalize(torch.randn(3, B, 256, 16, 128), dim=-1)
    g, beta = -torch.rand(B, 256, 16) / 10, torch.rand(B, 256, 16)
    inputs = [x.to(device, copy=True).requires_grad_() for x in (q, k, v, g, beta)]
    ours = work(lambda: gated_delta_rule(*inputs)[0], inputs, backward)
    peers = {LOOP: as_loop(ours)} if ON_GPU else {}
    if chunks := installed(
        "transformers", "transformers.models.qwen3_next.modeling_qwen3_next", "torch_chunk_gated_delta_rule"
    ):
        peers["transformers' chunks"] = work(lambda: chunks(*inputs)[0], inputs, backward)
    if ON_GPU and (fused := installed("fla", "fla.ops.gated_delta_rule", "chunk_gated_delta_rule")):
        peers["flash-linear-attention, in bfloat16"] = work(
            lambda: fused(*(x.bfloat16() for x in inputs[:3]), *inputs[3:])[0].float(), inputs, backward
        )
    name = title("Gated delta rule, T 256, 16 heads of 128 × 128", B, backward)
    race(name, ours, peers or {LOOP: as_loop(ours)}, agree=agree, graphed=GRAPHED)


def beside_its_loop(race, name, problem, result):
    """`result(state, outputs)` is what the loss reads."""
    leaves = [x for x in (problem.inputs, *problem.closed_over.values()) if x.requires_grad]

    def loop():
        state, outputs = problem.state, []
        for input in problem.inputs:
            state, output = problem.step(state, input)
            outputs.append(output)
        return result(state, outputs)

    ours = work(lambda: result(*scan(problem.step, problem.state, problem.inputs)), leaves, True)
    race(name, ours, {LOOP: work(loop, leaves, True)}, agree=agree, graphed=GRAPHED)


@batches
def test_crf(race, device, B):
    problem = cells.build(matrix_cells.CRF, T=200, B=B, H=32, device=device)
    beside_its_loop(
        race, title("A CRF's normaliser, T 200, 32 tags", B, True), problem, lambda last, _: last.logsumexp(1)
    )


@batches
def test_attention(race, device, B):
    def states(_, outputs):
        return outputs[0] if isinstance(outputs, tuple) else torch.stack([h for h, _ in outputs])

    problem = cells.build(matrix_cells.Attention, T=50, B=B, I=50, H=256, device=device)
    beside_its_loop(race, title("A decoder that attends, T 50, S 50, H 256", B, True), problem, states)
