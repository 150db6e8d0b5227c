"""The work that `fusedrnn check` runs. Together the cases launch every kernel."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fusedrnn

Step = Callable[[], list[Tensor]]  # does a case's work once, and returns the tensors to compare
_STOCK_OPTIONS = {"bidirectional", "proj_size"}  # those in the cases that PyTorch's layers take too


class Setting(NamedTuple):
    """How to build a case. Values are drawn on the CPU, so that a seed gives the same in any setting."""

    device: str
    dtype: torch.dtype
    tiny: bool  # shrink every size, for Triton's slow interpreter
    stock: bool = False  # build stock PyTorch's version of the work, to time ours against

    def size(self, usual: int) -> int:
        return max(2, round(usual**0.4)) if self.tiny else usual

    def normal(self, *shape: int, deviation: float = 1.0) -> Tensor:
        return (deviation * torch.randn(shape)).to(self.device, self.dtype).requires_grad_()


class Case(NamedTuple):
    build: Callable[[Setting], Step]
    peer: str  # what the stock version is, for the table's note
    gpu_precisions: tuple[str, ...] = ("float32",)


def _with_gradients(forward: Callable[[], Tensor], leaves: list[Tensor], upstream: Tensor | None) -> Step:
    def step() -> list[Tensor]:
        output = forward()
        return [output, *torch.autograd.grad(output, leaves, upstream)]

    return step


def _layer(
    setting: Setting, kind: str, shape: tuple[int, int, int], ragged: bool = False, **options: Any
) -> Step:
    """`kind` is "LSTM", "GRU", "RNN", or "Recurrent" for an `nn.LSTMCell` compiled as any user's cell is."""
    steps, rows, cells = map(setting.size, shape)
    if "proj_size" in options:
        options["proj_size"] = setting.size(options["proj_size"])
    layer: nn.Module
    if setting.stock:
        shared = {name: value for name, value in options.items() if name in _STOCK_OPTIONS}
        layer = getattr(nn, kind.replace("Recurrent", "LSTM"))(80, cells, **shared)
    elif kind == "Recurrent":
        layer = fusedrnn.Recurrent(nn.LSTMCell(80, cells))
    else:
        layer = getattr(fusedrnn, kind)(80, cells, **options)
    for name, parameter in layer.named_parameters():
        if name.startswith("peephole"):
            nn.init.uniform_(parameter, -0.5, 0.5)
    layer.to(setting.device, setting.dtype)
    call = {"lengths": torch.linspace(steps, steps // 2, rows).long()} if ragged and not setting.stock else {}
    width = (2 if options.get("bidirectional") else 1) * options.get("proj_size", cells)
    input, upstream = setting.normal(steps, rows, 80), setting.normal(steps, rows, width)
    return _with_gradients(lambda: layer(input, **call)[0], [input, *layer.parameters()], upstream)


class RungeKuttaCell(nn.Module):
    """A step of RK4 for an ODE in three variables, whose slope is a small network. The input is its size."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.slope = nn.Sequential(nn.Linear(3, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 3))

    def forward(self, dt: Tensor, y: Tensor) -> Tensor:
        a = self.slope(y)
        b = self.slope(y + dt / 2 * a)
        c = self.slope(y + dt / 2 * b)
        return y + dt / 6 * (a + 2 * b + 2 * c + self.slope(y + dt * c))


def _own_step(setting: Setting, ode: bool) -> Step:
    """A small ODE or a layer-norm LSTM. The stock version is its loop, which a GPU runs in a CUDA graph."""
    steps, rows, cells = setting.size(20), setting.size(8), setting.size(64 if ode else 256)
    cell = RungeKuttaCell(cells) if ode else fusedrnn.cells.LayerNormLSTMCell(80, cells)
    if not isinstance(cell, RungeKuttaCell):  # a fresh cell is chaotic, and would magnify any rounding
        nn.init.constant_(cell.gain_hh, 0.3)
    layer = fusedrnn.Recurrent(cell).to(setting.device, setting.dtype)
    input = setting.normal(steps, rows, 1, deviation=0.1) if ode else setting.normal(steps, rows, 80)
    state = setting.normal(rows, 3) if ode else None
    step = _with_gradients(
        lambda: loop_over(cell, input, state) if setting.stock else layer(input, state)[0],
        [input, *cell.parameters()],
        setting.normal(steps, rows, 3 if ode else cells),
    )
    return in_graph(step) if setting.stock and setting.device == "cuda" else step


def loop_over(cell: nn.Module, input: Tensor, state: Any) -> Tensor:
    outputs = []
    for x in input.unbind():
        state = cell(x, state)
        outputs.append(state if isinstance(state, Tensor) else state[0])
    return torch.stack(outputs)


def in_graph(step: Step) -> Step:
    """A callable that replays `step` from a CUDA graph, and returns what it returned."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # this restores the current stream, which a failed capture does not
        for _ in range(3):
            step()
        with torch.cuda.graph(graph, stream=side):
            results = step()
    torch.cuda.current_stream().wait_stream(side)

    def replay(_step: Step = step) -> list[Tensor]:  # the graph reads tensors that only `step` keeps alive
        graph.replay()
        return results

    return replay


def _skewed_ids(setting: Setting, num_rows: int) -> Tensor:
    return ((num_rows ** torch.rand(setting.size(5600))).long() - 1).to(setting.device)


def _embedding(setting: Setting) -> Step:
    weight = setting.normal(setting.size(10_000), setting.size(200))
    ids = _skewed_ids(setting, len(weight))
    lookup = F.embedding if setting.stock else fusedrnn.functional.embedding
    return _with_gradients(lambda: lookup(ids, weight), [weight], setting.normal(len(ids), weight.shape[1]))


def _sparse_step(setting: Setting, ours: str, stock: str) -> Step:
    weight = setting.normal(setting.size(50_000), setting.size(128), deviation=1e-3)
    ids = _skewed_ids(setting, len(weight))
    lookup = F.embedding if setting.stock else fusedrnn.functional.embedding
    kind = getattr(torch.optim, stock) if setting.stock else getattr(fusedrnn.optim, ours)
    optimizer = kind([weight], eps=1e-2)
    upstream = setting.normal(len(ids), weight.shape[1])

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        lookup(ids, weight, sparse=True).backward(upstream)
        optimizer.step()
        return [weight]

    return step


def _bags(setting: Setting, mode: str) -> Step:
    """A sum has a weight for each id."""
    weight = setting.normal(setting.size(10_000), setting.size(128))
    ids = _skewed_ids(setting, len(weight))
    offsets = torch.arange(0, len(ids), setting.size(24), device=setting.device)
    factors = setting.normal(len(ids)) if mode == "sum" else None
    lookup = F.embedding_bag if setting.stock else fusedrnn.functional.embedding_bag
    return _with_gradients(
        lambda: lookup(ids, weight, offsets, mode=mode, per_sample_weights=factors),
        [weight] if factors is None else [weight, factors],
        setting.normal(len(offsets), weight.shape[1]),
    )


def _gradient_clip(setting: Setting, mode: str) -> Step:
    input = setting.normal(setting.size(4000), setting.size(512))
    limit = input.shape[1] ** 0.5 if mode == "norm" else 1.0

    def hook(grad: Tensor) -> Tensor:
        return grad.renorm(2, 0, limit) if mode == "norm" else grad.clamp(-limit, limit)

    def forward() -> Tensor:
        if not setting.stock:
            return fusedrnn.functional.clip_gradient(input, limit, mode)
        output = input.view_as(input)
        output.register_hook(hook)
        return output

    return _with_gradients(forward, [input], setting.normal(*input.shape))


def _max_change(setting: Setting) -> Step:
    weights = [setting.normal(setting.size(rows), setting.size(1000)) for rows in (1000, 3)]
    upstream = [setting.normal(*weight.shape) for weight in weights]

    def step() -> list[Tensor]:
        if setting.stock:
            norm = nn.utils.get_total_norm(upstream)
            return [grad.detach() * (7.5 / norm.detach()).clamp(max=1) for grad in upstream]
        limited = fusedrnn.functional.max_change(weights, 0.75, 0.1)
        return list(torch.autograd.grad(limited, weights, upstream))

    return step


def _decoder(setting: Setting) -> Step:
    rows, width, classes = (setting.size(size) for size in (300, 64, 20_000))
    input, bias = setting.normal(rows, width), setting.normal(classes)
    weight = setting.normal(classes, width, deviation=0.1)
    target = torch.randint(classes, (rows,)).to(setting.device)

    def forward() -> Tensor:
        if setting.stock:
            return F.cross_entropy(F.linear(input, weight, bias), target)
        return fusedrnn.functional.linear_cross_entropy(input, weight, target, linear_bias=bias)

    return _with_gradients(forward, [input, weight, bias], None)


def _limited_step(setting: Setting) -> Step:
    # The weights start small, so that an error in the step is not lost among them.
    weights = [
        setting.normal(setting.size(rows), setting.size(1000), deviation=1e-4) for rows in (2000, 1000, 3)
    ]
    for weight in weights:
        weight.grad = setting.normal(*weight.shape).detach()
    limits: dict[str, Any] = {} if setting.stock else {"max_change": 0.75, "global_max_change": 1.0}
    sgd = torch.optim.SGD if setting.stock else fusedrnn.optim.SGD
    optimizer = sgd(weights, lr=0.1, momentum=0.9, **limits)

    def step() -> list[Tensor]:
        if setting.stock:
            nn.utils.clip_grad_norm_(weights, 10.0)
        optimizer.step()
        return weights

    return step


def _transducer(setting: Setting, joint: bool) -> Step:
    rows, frames, labels, classes, width = (setting.size(size) for size in (4, 100, 20, 200, 128))
    targets = torch.randint(classes - 1, (rows, labels))
    lengths = torch.linspace(frames, frames // 2, rows), torch.linspace(labels, labels // 2, rows)
    integers: Any = [x.to(setting.device, torch.int32) for x in (targets, *lengths)]
    loss = importlib.import_module("torchaudio").functional if setting.stock else fusedrnn.functional
    if not joint:
        logits = setting.normal(rows, frames, labels + 1, classes)
        return _with_gradients(lambda: loss.rnnt_loss(logits, *integers), [logits], None)
    encoder, predictor = setting.normal(rows, frames, width), setting.normal(rows, labels + 1, width)
    weight, bias = setting.normal(classes, width, deviation=0.1), setting.normal(classes)

    def forward() -> Tensor:
        if setting.stock:
            joined = torch.tanh(encoder[:, :, None] + predictor[:, None])
            return loss.rnnt_loss(F.linear(joined, weight, bias), *integers)
        return loss.rnnt_joint_loss(encoder, predictor, weight, bias, *integers)

    return _with_gradients(forward, [encoder, predictor, weight, bias], None)


def _layer_case(kind: str, shape: tuple[int, int, int], precisions: str, **options: Any) -> Case:
    peer = ("plain nn." if options.keys() - _STOCK_OPTIONS else "nn.") + kind.replace("Recurrent", "LSTM")
    return Case(lambda setting: _layer(setting, kind, shape, **options), peer, tuple(precisions.split()))


CASES = {  # the most valuable first
    "LSTM": _layer_case("LSTM", (50, 16, 250), "float16 bfloat16 tf32 float32"),
    "GRU": _layer_case("GRU", (50, 8, 250), "float16 bfloat16 tf32"),
    "layer-norm LSTM": Case(functools.partial(_own_step, ode=False), "its loop"),
    "small ODE": Case(functools.partial(_own_step, ode=True), "its loop"),
    "LSTM, wide": _layer_case("LSTM", (10, 80, 1150), "float16"),
    "LSTM, two ways, lengths": _layer_case("LSTM", (50, 8, 250), "float16", bidirectional=True, ragged=True),
    "LSTM, projected, joint clip": _layer_case(
        "LSTM", (20, 32, 512), "float16 tf32", proj_size=128, peephole=True, clip_threshold=3.0
    ),
    "LSTM, split clip, truncated": _layer_case(
        "LSTM", (50, 8, 250), "float16", clip_threshold=3.0, clip_mode="split", bptt_steps=4
    ),
    "RNN, two ways, clip": _layer_case(
        "RNN", (50, 8, 250), "float16 tf32", bidirectional=True, clip_threshold=3.0
    ),
    "Recurrent, LSTM cell": _layer_case("Recurrent", (50, 8, 250), "float32"),
    "embedding": Case(_embedding, "nn.Embedding"),
    "embedding bag, weighted": Case(functools.partial(_bags, mode="sum"), "nn.EmbeddingBag"),
    "embedding bag, max": Case(functools.partial(_bags, mode="max"), "nn.EmbeddingBag"),
    "sparse Adam step": Case(functools.partial(_sparse_step, ours="Adam", stock="SparseAdam"), "SparseAdam"),
    "sparse Adagrad step": Case(functools.partial(_sparse_step, ours="Adagrad", stock="Adagrad"), "Adagrad"),
    "gradient clip by norm": Case(functools.partial(_gradient_clip, mode="norm"), "a hook"),
    "gradient clip by value": Case(functools.partial(_gradient_clip, mode="value"), "a hook"),
    "max-change in the graph": Case(_max_change, "a norm and a product"),
    "decoder and cross-entropy": Case(_decoder, "cross_entropy", ("float16", "float32")),
    "momentum step, max-change": Case(_limited_step, "clipped SGD"),
    "transducer loss": Case(functools.partial(_transducer, joint=False), "torchaudio"),
    "joiner and loss": Case(functools.partial(_transducer, joint=True), "torchaudio", ("float16", "float32")),
}
