"""The loop that `scan` stands for, with every option. It shares no code with the package."""

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils._pytree import tree_map as map_leaves

from tests.helpers.compare import assert_matches


class Clip(torch.autograd.Function):
    """The identity on a state's tensors, which limits their gradients in the given rows."""

    @staticmethod
    def forward(ctx, threshold, mode, rows, tally, *state):
        ctx.options = threshold, mode, rows, tally
        return tuple(s.clone() for s in state)

    @staticmethod
    def backward(ctx, *gradients):
        threshold, mode, rows, tally = ctx.options
        if mode == "value":
            limited = [g.clamp(-threshold, threshold) for g in gradients]
        else:
            norm = torch.cat([g.reshape(len(g), -1) for g in gradients], 1).norm(dim=1)
            limited = [g * _by_row((threshold / norm).clamp(max=1), g) for g in gradients]
            tally.append(int((rows & (norm >= threshold)).sum()))
        return None, None, None, None, *(_where(rows, a, b) for a, b in zip(limited, gradients, strict=True))


def tree_map(function, *trees):
    return map_leaves(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def tensors_of(tree):
    return [x for x in tree_leaves(tree) if x is not None]


def _by_row(values, like):
    return values.view(-1, *[1] * (like.dim() - 1))


def _where(rows, chosen, other):
    def where(a, b):
        return torch.where(_by_row(rows, a), a, b) if a.dim() else a  # all rows share a 0-d input

    return tree_map(where, chosen, other)


def _detached(tree):
    return tree_map(torch.Tensor.detach, tree)


def plain_loop(step, state, inputs):
    """With no options, and one tensor each for the inputs and the outputs."""
    outputs = []
    for x in inputs:
        state, y = step(state, x)
        outputs.append(y)
    return state, torch.stack(outputs)


def loop(
    step,
    state,
    inputs,
    *,
    length=None,
    reverse=False,
    lengths=None,
    reset=None,
    grad_window=None,
    bptt_steps=None,
    clip_threshold=None,
    clip_mode="joint",
    grad_scale=None,
    clipped=None,
):
    """`scan`. In backward, the list `clipped` gains each step's number of clipped rows."""
    first = (tensors_of(state) or [x[0] for x in tensors_of(inputs)])[0]
    T, B, device = length or len(tensors_of(inputs)[0]), len(first), first.device
    lengths = torch.as_tensor([T] * B if lengths is None else lengths, device=device)
    start, stop = grad_window or (None, None)
    window = range(T)[start:stop]
    outputs = [None] * T
    for t in reversed(range(T)) if reverse else range(T):
        live = t < lengths
        # Resets and cuts lie between two steps, and go by the later one's index in both directions.
        edge = t + 1 if reverse else t
        inside = edge < lengths
        read = state
        if bptt_steps and edge > 0 and edge % bptt_steps == 0:
            read = _where(inside, _detached(read), read)
        if reset is not None and edge < T:
            read = _where(inside & reset[edge].to(device), tree_map(torch.zeros_like, read), read)
        x = tree_map(lambda x, t=t: x[t], inputs)
        # A finished row computes on ones, at which the cells here are finite, and its results are dropped.
        read, x = _where(live, (read, x), tree_map(torch.ones_like, (read, x)))
        written, y = step(read, x)
        if t not in window:
            written, y = _detached((written, y))
        elif clip_threshold is not None:
            tensors, form = tree_flatten(written)
            limit, tally = clip_threshold * (grad_scale or 1), [] if clipped is None else clipped
            floats = [x for x in tensors if x is not None and x.is_floating_point()]
            limited = list(Clip.apply(limit, clip_mode, live, tally, *floats) if floats else ())
            tensors = [limited.pop(0) if any(x is y for y in floats) else x for x in tensors]
            written = tree_unflatten(tensors, form)
        state = _where(~live, state, written)
        outputs[t] = _where(live, y, tree_map(torch.zeros_like, y))
    return state, tree_map(lambda *ys: torch.stack(ys), *outputs)


def named(prefix, tree):
    return {f"{prefix}[{index}]": tensor for index, tensor in enumerate(tensors_of(tree))}


def with_gradients(results, sources, create_graph=False):
    """Both are dicts of tensors. Adds the gradients of a fixed random loss; zeros for an unused source."""
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16 are the same in every dtype.
    weights = [torch.randint(-24, 25, x.shape, generator=generator).to(x) / 16 for x in results.values()]
    pairs = [(x, weight) for x, weight in zip(results.values(), weights, strict=True) if x.requires_grad]
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    gradients = [torch.zeros_like(x) for x in sources.values()]
    if pairs:
        outputs, weights = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(
            outputs, list(sources.values()), weights, materialize_grads=True, create_graph=create_graph
        )
    return results | {f"gradient of {name}": g for name, g in zip(sources, gradients, strict=True)}


def run(scan, problem, create_graph=False, **options):
    """The last state, the outputs and every gradient, by name. `scan` is the package's, or `loop`."""
    state, outputs = scan(problem.step, problem.state, problem.inputs, **options)
    sources = named("first state", problem.state) | named("inputs", problem.inputs) | problem.closed_over
    return with_gradients(named("last state", state) | named("outputs", outputs), sources, create_graph)


def assert_matches_loop(scan, problem, **options):
    """Compare with the loop on the very same step and tensors, as they are now."""
    assert_matches(run(scan, problem, **options), run(loop, problem, **options))
