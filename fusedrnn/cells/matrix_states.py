"""Mamba's scan and the gated delta rule. Neither has a kernel of its own: each is a step handed to `scan`.

To try another rule, copy one of them and change its step.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedrnn.ops.scan import flags
from fusedrnn.ops.scan.call import scan

_NORM_EPS = 1e-6  # as in flash-linear-attention
_TILE = 16  # floats in a cache line
_ARGUMENT = re.compile(r"(\w+) \[(.*?)\]")
_MAMBA_AXES = _ARGUMENT.findall("""u [B, D, T]  delta [B, D, T]  z [B, D, T]  A [D, N]  B [B, groups, N, T]
    C [B, groups of C, N, T]  D [D]  delta_bias [D]  initial_state [B, D, N]  reset [B, T]""")
_DELTA_AXES = _ARGUMENT.findall("""q [B, T, key heads, K]  k [B, T, key heads, K]  v [B, T, heads, V]
    g [B, T, heads]  beta [B, T, heads]  initial_state [B, heads, K, V]  reset [B, T]""")


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    lengths: flags.Lengths = None,
    reset: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba's scan, with the arguments and meaning of `selective_scan_fn` in mamba_ssm.

    Args:
        u, delta, z: [B, D, T], as is the result, which has the dtype of `u`.
        A: [D, N].
        B, C: [B, N, T], or [B, groups, N, T] where each group serves D / groups neighbouring channels.
        D, delta_bias: [D].
        initial_state: [B, D, N], or None for zeros. The last state is float32 at least.
        lengths, reset: as for `scan`, but `reset` is [B, T].
    """
    B, C = (x.unsqueeze(1) if x.dim() == 3 else x for x in (B, C))
    _check(_MAMBA_AXES, u, delta, z, A, B, C, D, delta_bias, initial_state, reset)
    (batch, channels, _), N, groups = u.shape, A.shape[1], math.lcm(B.shape[1], C.shape[1])
    if not groups or channels % groups:
        shapes = f"u of {list(u.shape)}, B of {list(B.shape)} and C of {list(C.shape)}"
        raise ValueError(f"the groups must divide the channels, got {shapes}")
    dtype, grouped = torch.promote_types(u.dtype, torch.float32), (groups, channels // groups)
    A = A.to(dtype).unflatten(0, grouped)
    skip, bias = (x if x is None else x.to(dtype).view(grouped) for x in (D, delta_bias))

    def step(h: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        B, C, u, delta, *z = inputs
        delta = delta if bias is None else delta + bias
        delta = F.softplus(delta) if delta_softplus else delta
        h = torch.exp(delta[..., None] * A) * h + (delta * u)[..., None] * B[..., None, :]
        y = (h * C[..., None, :]).sum(-1)
        y = y if skip is None else y + skip * u
        return h, y * F.silu(z[0]) if z else y

    inputs = [x if x.shape[1] == groups else x.repeat_interleave(groups // x.shape[1], 1) for x in (B, C)]
    inputs += [x.unflatten(1, grouped) for x in (u, delta, z) if x is not None]
    inputs = [_time_first(x).to(dtype) for x in inputs]
    first = u.new_zeros(batch, *grouped, N) if initial_state is None else initial_state.unflatten(1, grouped)
    last, y = scan(step, first.to(dtype), inputs, lengths=lengths, reset=None if reset is None else reset.T)
    y = y.flatten(2).movedim(0, 2).to(u.dtype)
    return (y, last.flatten(1, 2)) if return_last_state else y


def _time_first(x: Tensor) -> Tensor:
    """From [B, groups, C, T] to [T, B, groups, C]. A CPU transposes a few channels at a time much faster."""
    if x.is_cpu and x.stride(3) == 1 and x.shape[2] % _TILE == 0 and not torch.compiler.is_compiling():
        tiles = x.unflatten(2, (x.shape[2] // _TILE, _TILE)).mT.contiguous()
        return tiles.movedim(3, 0).flatten(3).contiguous()
    return x.movedim(3, 0) if x.stride(2) == 1 else x.movedim(3, 0).contiguous()


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    lengths: flags.Lengths = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, with the arguments and meaning of `chunk_gated_delta_rule` in the library fla.

    Args:
        q, k: [B, T, heads, K]. With fewer heads than `v`, each serves that many neighbouring ones.
        v: [B, T, heads, V], as is the result, which has the dtype of `q`.
        g, beta: [B, T, heads]. `g` is the logarithm of the decay.
        scale: multiplies the result. By default it is `K ** -0.5`.
        initial_state: [B, heads, K, V], or None for zeros. The last state is float32 at least.
        lengths, reset: as for `scan`, but `reset` is [B, T].
    """
    _check(_DELTA_AXES, q, k, v, g, beta, initial_state, reset)
    (batch, T, heads, V), (key_heads, K) = v.shape, q.shape[2:]
    if not key_heads or heads % key_heads:
        raise ValueError(f"the heads of q must divide those of v, got {list(q.shape)} and {list(v.shape)}")
    dtype = torch.promote_types(q.dtype, torch.float32)
    factor = K**-0.5 if scale is None else scale

    def step(S: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = inputs
        decay = g.exp()[..., None]
        error = v - decay * (S * k[..., None]).sum(-2)
        S = decay[..., None] * S + k[..., None] * (beta[..., None] * error)[..., None, :]
        return S, (S * q[..., None]).sum(-2) * factor

    inputs = [x.transpose(0, 1).to(dtype) for x in (q, k, v, g, beta)]
    if use_qk_l2norm_in_kernel:
        if lengths is not None:  # a NaN in the padding must not reach the norm's gradient
            padding = torch.arange(T, device=q.device)[:, None] >= flags.checked_lengths(lengths, inputs[3])
            inputs[:2] = [x.masked_fill(padding[..., None, None], 0) for x in inputs[:2]]
        inputs[:2] = [x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _NORM_EPS) for x in inputs[:2]]
    if key_heads < heads:
        inputs[:2] = [x.repeat_interleave(heads // key_heads, 2) for x in inputs[:2]]
    first = q.new_zeros(batch, heads, K, V) if initial_state is None else initial_state
    last, y = scan(step, first.to(dtype), inputs, lengths=lengths, reset=None if reset is None else reset.T)
    return y.transpose(0, 1).to(q.dtype), last if output_final_state else None


def _check(arguments: list[tuple[str, str]], *tensors: Tensor | None) -> None:
    """`arguments` names each tensor and its axes. Axes with one name must have one size."""
    first: dict[str, Any] = {}  # each axis's size, and the argument that showed it
    for (name, axes), tensor in zip(arguments, tensors, strict=True):
        if tensor is None:
            continue
        if tensor.dim() != len(axes.split(", ")):
            raise ValueError(f"{name} must be [{axes}], got {list(tensor.shape)}")
        if not tensor.is_floating_point() and name != "reset":
            raise TypeError(f"{name} must be of a real floating-point dtype, got {tensor.dtype}")
        for axis, size in zip(axes.split(", "), tensor.shape, strict=True):
            if first.setdefault(axis, (size, (name, axes, tensor)))[0] != size:
                both = (f"{n} [{a}] of {list(x.shape)}" for n, a, x in [(name, axes, tensor), first[axis][1]])
                raise ValueError(f"{' and '.join(both)} disagree in {axis}")
