"""Each element-wise op has PyTorch's value and derivative: at kinks, at ties, and far from zero."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.backends import running_on
from tests.scan import oracle
from tests.scan.checks import KERNELS, scan

POINTS = torch.tensor([-100, -21, -3, -2.5, -1, -0.5, -1e-4, 0, 1e-4, 0.5, 1, 1.5, 3, 6, 21, 100])
BINARY = "add sub mul div pow maximum minimum logaddexp lt le gt ge eq ne logical_and logical_or logical_xor"
BINARY += " remainder fmod atan2 xlogy"
UNARY = "neg abs sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf erfc"
UNARY += " sin cos tan atan sinh cosh floor ceil round trunc sign sgn logical_not"
ACTIVATIONS = "relu relu6 leaky_relu hardtanh hardsigmoid hardswish softplus softsign logsigmoid silu gelu"
ACTIVATIONS += " mish elu selu celu tanhshrink"


def unary(function):
    return lambda a, b: function(a)


# The ops of a group are compiled together.
GROUPS = {
    "unary": {name: unary(getattr(torch, name)) for name in UNARY.split()},
    "activations": {name: unary(getattr(F, name)) for name in ACTIVATIONS.split()},
    "binary": {name: getattr(torch, name) for name in BINARY.split()},
    "powers": {f"a ** {n}": unary(lambda a, n=n: a**n) for n in (-2, -1.5, -0.5, 0, 0.3, 0.5, 1, 1.5, 3, 5)},
    "with_arguments": {
        "2 ** a": lambda a, b: 2**a,
        "rsub": lambda a, b: torch.rsub(a, b, alpha=2),
        "addcmul": lambda a, b: torch.addcmul(a, a, b, value=0.5),
        "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=0.5),
        "lerp": lambda a, b: torch.lerp(a, 2 * b, b),
        "clamp": lambda a, b: a.clamp(-1, 1.5),
        "clamp between tensors": lambda a, b: a.clamp(-b, b),
        "clamp_min": lambda a, b: a.clamp_min(b),
        "clamp_max": lambda a, b: a.clamp_max(0.5),
        "masked_fill": lambda a, b: a.masked_fill((a > b) & ~(b == 0) | (a < -3), 2.0),
        "where": lambda a, b: torch.where((a > 0) ^ (b > 0), a, 0.5),
        "isnan": lambda a, b: (a / b).detach().isnan(),
        "isinf": lambda a, b: (a / b).detach().isinf(),
        "heaviside": lambda a, b: torch.heaviside(a.detach(), b.detach()),
        "a % 0.3": lambda a, b: a % 0.3,
        "a huge quotient": lambda a, b: (a.detach() * 1e15) % (b.detach() * 1e-15),
        "a // b": lambda a, b: a.detach() // b.detach(),
        "div floor": lambda a, b: torch.div(a, 0.1, rounding_mode="floor"),
        "div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "atan2 of negative zeros": lambda a, b: torch.atan2(-a, -b),
        "nan_to_num": lambda a, b: (a / b).nan_to_num(),
        "nan_to_num of numbers": lambda a, b: (a / b).nan_to_num_(1, neginf=-2),
        "cross-entropy": lambda a, b: F.binary_cross_entropy_with_logits(a, b / 100, reduction="none"),
        "threshold": lambda a, b: F.threshold(a, 0.5, -2.0),
        "softplus": lambda a, b: F.softplus(a, 2, 1),
        "gelu": lambda a, b: F.gelu(a, approximate="tanh"),
        "celu": lambda a, b: F.celu(a, 0.5),
        "elu_": lambda a, b: F.elu_(a * 1, 0.5),
        "leaky_relu_": lambda a, b: F.leaky_relu_(a * 1, 0.2),
        "hardtanh_": lambda a, b: F.hardtanh_(a * 1, -0.5, 3),
    },
}


def values_and_derivatives(scan, ops, device="cpu"):
    """Each op gets a state of its own, so that it stays in the loop and no NaN of another reaches it."""

    def step(state, x):
        pairs = zip(ops.values(), state, strict=True)
        return tuple(torch.stack([op(s[:, 0], s[:, 1]).float(), x], 1) for op, s in pairs), x

    grid = torch.stack(torch.meshgrid(POINTS, POINTS, indexing="ij"), 1).to(device)
    state = tuple(grid.clone().requires_grad_() for _ in ops)
    last, _ = scan(step, state, torch.zeros(1, *grid[:, 0].shape, device=device))
    tied = sum(new[:, 0].sum() + old[:, :0].sum() for new, old in zip(last, state, strict=True))
    results = zip(ops, last, torch.autograd.grad(tied, state), strict=True)
    return {name: torch.cat([value[:, :1], gradient], 1).detach().cpu() for name, value, gradient in results}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("group", GROUPS)
def test_values_and_derivatives_are_pytorchs(group, backend):
    with running_on(backend) as device:
        got = values_and_derivatives(scan, GROUPS[group], device)
    wrong = []
    for name, expected in values_and_derivatives(oracle.loop, GROUPS[group]).items():
        close = torch.isclose(got[name], expected, rtol=1e-4, atol=2e-6, equal_nan=True)
        for i, kind, j in (~close).nonzero()[:1]:
            what = ("value", "derivative by a", "derivative by b")[kind]
            found = f"{got[name][i, kind, j]:g}, expected {expected[i, kind, j]:g}"
            wrong.append(f"{name}: {what} at a = {POINTS[i]:g}, b = {POINTS[j]:g} is {found}")
    assert not wrong, "\n".join(wrong)
