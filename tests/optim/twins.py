"""The design's rules written with torch's own optimizers, in float64, and gradients to feed them."""

import math

import torch

from fusedrnn import optim

RULES = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.05}),
    "nesterov": ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    "adam": ("Adam", {"lr": 0.1, "weight_decay": 0.05, "eps": 1e-3}),
    "amsgrad": ("Adam", {"lr": 0.1, "betas": (0.0, 0.5), "amsgrad": True, "maximize": True}),
    "adamw": ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    "adagrad": (
        "Adagrad",
        {"lr": 0.5, "lr_decay": 0.5, "weight_decay": 0.05, "initial_accumulator_value": 0.3},
    ),
}


def build(rule, params, **limits):
    name, settings = RULES[rule]
    return getattr(optim, name)(params, **settings, **limits)


def parameters(*shapes, device="cpu"):
    return [torch.nn.Parameter(torch.randn(shape).to(device)) for shape in shapes]


def sparse_gradient(param, rows):
    rows = torch.tensor(rows, dtype=torch.int64)
    values = torch.randn(len(rows), *param.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, param.shape, check_invariants=False).to(param.device)


def snapshot(optimizer):
    """Copies of every parameter and all its state, by name."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return {
        f"{name} {index}": tensor.detach().clone()
        for index, param in enumerate(params)
        for name, tensor in {"param": param, **optimizer.state.get(param, {})}.items()
    }


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Twin:
    """Takes torch's dense step, undoes it on untouched rows, and then scales it."""

    def __init__(self, rule, params):
        name, settings = RULES[rule]
        self.originals = params
        self.params = [param.detach().cpu().double().requires_grad_() for param in params]
        self.optimizer = getattr(torch.optim, name)(self.params, **settings)

    @torch.no_grad()
    def step(self, components=(), overall=math.inf):
        """`components` lists (limit, [(parameter's index, its rows)]). Returns which were limited."""
        before = snapshot(self.optimizer)
        for param, original in zip(self.params, self.originals, strict=True):
            param.grad = None if original.grad is None else original.grad.to_dense().cpu().double()
        self.optimizer.step()
        for index, (param, original) in enumerate(zip(self.params, self.originals, strict=True)):
            if original.grad is not None and original.grad.is_sparse:
                untouched = ~torch.isin(torch.arange(len(param)), original.grad._indices()[0].cpu())
                for name, tensor in {"param": param, **self.optimizer.state[param]}.items():
                    if name != "step":
                        old = before.get(f"{name} {index}", torch.zeros_like(param))
                        tensor[untouched] = old[untouched]

        changes = [param - before[f"param {index}"] for index, param in enumerate(self.params)]
        limited = [_shrink([changes[i][rows] for i, rows in members], limit) for limit, members in components]
        limited.append(_shrink(changes, overall))
        for index, param in enumerate(self.params):
            param.copy_(before[f"param {index}"] + changes[index])
        return limited


def _shrink(parts, limit):
    norm = math.hypot(*(part.norm() for part in parts))
    for part in parts if norm > limit else ():
        part *= limit / norm
    return norm > limit
