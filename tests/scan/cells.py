"""Thirty cells from the literature, in plain PyTorch, each spelled in its own way on purpose.

problem = build("slstm", T=5, B=3, I=4, H=6)
state, outputs = scan(problem.step, problem.state, problem.inputs)
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map


class Cell(nn.Module):
    """`forward(state, x, **per_sequence)` returns `state, y`. Subclasses make their parameters in `setup`."""

    states = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.I, self.H = inputs, hidden
        self.setup(inputs, hidden)

    def setup(self, inputs, H):
        pass

    def first_state(self, B):
        state = tuple(0.5 * torch.randn(B, self.H) for _ in range(self.states))
        return state[0] if self.states == 1 else state

    def inputs(self, T, B):
        return torch.randn(T, B, self.I)

    def per_sequence(self, B):
        """The [B, ·] tensors that the step closes over."""
        return {}


def matrix(*shape, fan_in):
    return nn.Parameter(torch.randn(shape) / math.sqrt(fan_in))


def vector(*shape, around=0.0):
    return nn.Parameter(around + 0.3 * torch.randn(shape))


def layer_norm(width, **options):
    """Gains of one and biases of zero would hide a gain or a bias that was dropped."""
    norm = nn.LayerNorm(width, **options)
    norm.weight, norm.bias = vector(width, around=1), vector(width)
    return norm


def keep_mask(*shape, p=0.25):
    return torch.rand(shape) >= p


def heads_of(H):
    return next(heads for heads in (4, 3, 2, 1) if H % heads == 0 and (heads < H or heads == 1))


# One product at most, and element-wise work


class RNN(Cell):
    def setup(self, inputs, H):
        self.cell = nn.RNNCell(inputs, H)

    def forward(self, h, x):
        h = self.cell(x, h)
        return h, h


class GRU(RNN):
    def setup(self, inputs, H):
        self.cell = nn.GRUCell(inputs, H)


class CIFG(Cell):
    states = 2

    def setup(self, inputs, H):
        self.kernel, self.bias = matrix(inputs + H, 3 * H, fan_in=inputs + H), vector(3 * H)
        self.peep_f, self.peep_o = vector(H), vector(H)

    def forward(self, state, x):
        h, c = state
        g, f, o = torch.split(torch.cat([x, h], dim=1) @ self.kernel + self.bias, self.H, dim=1)
        keep = torch.sigmoid(f + 1.0 + self.peep_f * c)
        c = keep * c + (1 - keep) * torch.tanh(g)
        h = torch.sigmoid(o + self.peep_o * c) * torch.tanh(c)
        return (h, c), h


class CoRNN(Cell):
    states = 2
    dt, gamma, epsilon = 0.2, 2.7, 4.7

    def setup(self, inputs, H):
        self.i2h = nn.Linear(inputs + 2 * H, H)

    def forward(self, state, x):
        y, z = state
        z = z + self.dt * (torch.tanh(self.i2h(torch.cat((x, z, y), 1))) - self.gamma * y - self.epsilon * z)
        y = y + self.dt * z
        return (y, z), y


class IndRNN(Cell):
    def setup(self, inputs, H):
        self.kernel, self.bias, self.u = matrix(inputs, H, fan_in=inputs), vector(H), vector(H)

    def forward(self, h, x):
        h = torch.addcmul(torch.addmm(self.bias, x, self.kernel), h, self.u.unsqueeze(0)).tanh_()
        return h, h


class SRU(Cell):
    """The four gates of a unit lie side by side."""

    def setup(self, inputs, H):
        self.weight = matrix(inputs, 4 * H, fan_in=inputs)
        self.weight_c, self.bias = vector(2 * H), vector(2 * H)

    def forward(self, c, x):
        a = x.mm(self.weight).view(x.size(0), self.H, 4)
        v_f, v_r = self.weight_c.view(2, self.H)
        b_f, b_r = self.bias.view(2, self.H)
        f = (a[..., 1] + c * v_f + b_f).sigmoid()
        r = (a[..., 2] + c * v_r + b_r).sigmoid()
        c = a[..., 0] + (c - a[..., 0]) * f
        return c, a[..., 3] + (c.tanh() - a[..., 3]) * r


class QRNN(Cell):
    """With a window of two: the inputs are this frame and the one before."""

    def setup(self, inputs, H):
        self.linear = nn.Linear(2 * inputs, 3 * H)

    def inputs(self, T, B):
        x = torch.randn(T + 1, B, self.I)
        return x[1:].clone(), x[:-1].clone()

    def forward(self, c, frames):
        z, f, o = self.linear(torch.cat(frames, -1)).chunk(3, dim=-1)
        k = f.sigmoid()
        c = k * z.tanh() + (1 - k) * c
        return c, o.sigmoid() * c


class MinGRU(Cell):
    def setup(self, inputs, H):
        self.to_hidden_and_gate = nn.Linear(inputs, 2 * H, bias=False)

    def forward(self, h, x):
        n, u = self.to_hidden_and_gate(x).chunk(2, dim=-1)
        h = torch.lerp(h, torch.where(n >= 0, n + 0.5, n.sigmoid()), u.sigmoid())
        return h, h


# More inputs, for each step or each sequence


class EpisodeResets(Cell):
    states = 2

    def setup(self, inputs, H):
        self.cell = nn.LSTMCell(inputs, H)

    def inputs(self, T, B):
        return torch.randn(T, B, self.I), (torch.rand(T, B, 1) < 0.3).float()

    def forward(self, state, inputs):
        x, done = inputs
        h, c = self.cell(x, ((1.0 - done) * state[0], (1.0 - done) * state[1]))
        return (h, c), h


class RecurrentDropout(Cell):
    def setup(self, inputs, H):
        self.w, self.b = matrix(3 * H, inputs, fan_in=inputs), vector(3 * H)
        self.r, self.d = matrix(3 * H, H, fan_in=H), vector(3 * H)

    def per_sequence(self, B):
        return {"mask": keep_mask(B, self.H) / 0.75}

    def forward(self, h, x, mask):
        H = self.H
        a, q = F.linear(x, self.w, self.b), F.linear(h * mask, self.r, self.d)
        z = torch.sigmoid(a[:, :H] + q[:, :H])
        r = torch.sigmoid(a[:, H : 2 * H] + q[:, H : 2 * H])
        n = torch.tanh(a[:, 2 * H :] + r * q[:, -H:])
        h = z * h + (1 - z) * n
        return h, h


class Zoneout(EpisodeResets):
    """The masks are inputs, one bool and one float. The output is the unmixed h."""

    def inputs(self, T, B):
        return torch.randn(T, B, self.I), ~keep_mask(T, B, self.H), (~keep_mask(T, B, self.H)).float()

    def forward(self, state, inputs):
        x, keep_h, keep_c = inputs
        h, c = self.cell(x, state)
        return (torch.where(keep_h, state[0], h), keep_c * state[1] + (1 - keep_c) * c), h


class LiGRU(Cell):
    """The input is the batch-normalised product, which is made before the loop."""

    def setup(self, inputs, H):
        self.u, self.act = nn.Linear(H, 2 * H, bias=False), nn.ReLU()

    def inputs(self, T, B):
        return torch.randn(T, B, 2 * self.H)

    def per_sequence(self, B):
        return {"mask": keep_mask(B, self.H) / 0.75}

    def recurrent(self, h):
        return self.u(h)

    def forward(self, h, w, mask):
        n, z = (w + self.recurrent(h)).chunk(2, 1)
        z = torch.sigmoid(z)
        h = z * h + (1 - z) * (self.act(n) * mask)
        return h, h


class EALSTM(Cell):
    states = 2

    def setup(self, inputs, H):
        self.weight_ih, self.weight_hh = matrix(inputs, 3 * H, fan_in=inputs), matrix(H, 3 * H, fan_in=H)
        self.bias = vector(3 * H)

    def per_sequence(self, B):
        return {"input_gate": torch.rand(B, self.H)}

    def forward(self, state, x, input_gate):
        h, c = state
        gates = torch.addmm(self.bias.unsqueeze(0).expand(h.shape[0], -1), h, self.weight_hh)
        gates += torch.mm(x, self.weight_ih)
        f, o, g = gates.chunk(3, 1)
        c = torch.sigmoid(f) * c + input_gate * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), (h, c)


class CTRNN(Cell):
    """The noise is an input, and the rate is a learned scalar."""

    def setup(self, inputs, H):
        self.kernel, self.bias = matrix(inputs + H, H, fan_in=inputs + H), vector(H)
        self.alpha = nn.Parameter(torch.tensor(0.2))

    def inputs(self, T, B):
        return torch.randn(T, B, self.I), torch.randn(T, B, self.H)

    def forward(self, h, inputs):
        x, noise = inputs
        drive = torch.matmul(torch.cat([x, h], -1), self.kernel) + self.bias
        drive = drive + 0.05 * torch.sqrt(2 / self.alpha) * noise
        h = (1 - self.alpha) * h + self.alpha * F.softplus(drive)
        return h, h


# Sums along a row


class FastrnnsLayerNormLSTM(Cell):
    states = 2

    def setup(self, inputs, H):
        self.weight_ih, self.weight_hh = matrix(4 * H, inputs, fan_in=inputs), matrix(4 * H, H, fan_in=H)
        self.norm_i, self.norm_h, self.norm_c = layer_norm(4 * H), layer_norm(4 * H), layer_norm(H)

    def forward(self, state, x):
        h, c = state
        gates = self.norm_i(torch.mm(x, self.weight_ih.t())) + self.norm_h(torch.mm(h, self.weight_hh.t()))
        i, f, g, o = gates.chunk(4, 1)
        c = self.norm_c(torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g))
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), h


class HasteLayerNormLSTM(Cell):
    states = 2

    def setup(self, inputs, H):
        self.w, self.r = matrix(inputs, 4 * H, fan_in=inputs), matrix(H, 4 * H, fan_in=H)
        self.gamma, self.bias = vector(2, 4 * H, around=1), vector(4 * H)
        self.gamma_c, self.beta_c = vector(H, around=1), vector(H)

    def forward(self, state, x):
        h, c = state
        a = F.layer_norm(x @ self.w, (4 * self.H,), weight=self.gamma[0])
        q = F.layer_norm(h @ self.r, (4 * self.H,), weight=self.gamma[1])
        i, g, f, o = torch.chunk(a + q + self.bias, 4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * F.layer_norm(c, (self.H,), self.gamma_c, self.beta_c).tanh()
        return (h, c), h


class TorchaudioLayerNormLSTM(Cell):
    states = 2

    def setup(self, inputs, H):
        self.x2g, self.p2g = nn.Linear(inputs, 4 * H, bias=False), nn.Linear(H, 4 * H, bias=False)
        self.g_norm, self.c_norm = layer_norm(4 * H), layer_norm(H)

    def forward(self, state, x):
        h, c = state
        i, f, g, o = self.g_norm(self.x2g(x) + self.p2g(h)).view(-1, 4, self.H).unbind(1)
        c = self.c_norm(f.sigmoid() * c + i.sigmoid() * g.tanh())
        h = o.sigmoid() * c.tanh()
        return (h, c), h


class HasteLayerNormGRU(Cell):
    """The norm is spelled out."""

    def setup(self, inputs, H):
        self.w, self.r = matrix(inputs, 3 * H, fan_in=inputs), matrix(H, 3 * H, fan_in=H)
        self.gamma, self.b, self.d = vector(2, 3 * H, around=1), vector(3 * H), vector(3 * H)

    @staticmethod
    def norm(v):
        return (v - v.mean(-1, keepdim=True)) / torch.sqrt(v.var(-1, unbiased=False, keepdim=True) + 1e-5)

    def forward(self, h, x):
        a = (self.gamma[0] * self.norm(x @ self.w) + self.b).chunk(3, 1)
        q = (self.gamma[1] * self.norm(h @ self.r) + self.d).chunk(3, 1)
        z, r = torch.sigmoid(a[0] + q[0]), torch.sigmoid(a[1] + q[1])
        h = torch.lerp(torch.tanh(a[2] + r * q[2]), h, z)
        return h, h


class DreamerGRU(Cell):
    def setup(self, inputs, H):
        self.layers = nn.Sequential(nn.Linear(inputs + H, 3 * H), layer_norm(3 * H, eps=1e-3))

    def forward(self, h, x):
        reset, candidate, update = torch.split(self.layers(torch.cat([x, h], -1)), [self.H] * 3, -1)
        update = torch.sigmoid(update - 1)
        h = update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * h
        return h, h


class SLiGRU(LiGRU):
    def setup(self, inputs, H):
        self.u, self.act = nn.Linear(H, 2 * H, bias=False), nn.LeakyReLU(inplace=False)
        self.norm = nn.LayerNorm(2 * H, elementwise_affine=False)

    def recurrent(self, h):
        return self.norm(self.u(h))


# Heads


class SLSTM(Cell):
    """Heads by `einsum`, with the gates laid out (gate, head, unit)."""

    def setup(self, inputs, H):
        self.K = heads_of(H)
        D = H // self.K
        self.r, self.bias = matrix(self.K, D, 4, D, fan_in=D), vector(4 * H)

    def first_state(self, B):
        h, c, m = 0.5 * torch.randn(3, B, self.H)
        started = torch.arange(B).unsqueeze(1) % 2  # every other row takes the branch for n = 0
        return h, c * started, (1 + torch.rand(B, self.H)) * started, m

    def inputs(self, T, B):
        return torch.randn(T, B, 4 * self.H)

    def recurrent(self, h):
        return torch.einsum("bkd,kdge->bgke", h.view(len(h), self.K, -1), self.r).reshape(len(h), -1)

    def forward(self, state, a):
        h, c, n, m = state
        i, f, z, o = (a + self.recurrent(h) + self.bias).chunk(4, -1)
        log_f = m + F.logsigmoid(f)
        m = torch.where(n == 0, i, torch.max(i, log_f))
        i = torch.minimum(torch.exp(i - m), torch.ones_like(i))
        f = torch.minimum(torch.exp(log_f - m), torch.ones_like(f))
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return (h, c, n, m), h


class SLSTMByBmm(SLSTM):
    def recurrent(self, h):
        B, D = h.shape[0], self.H // self.K
        q = torch.bmm(h.reshape(B, self.K, D).transpose(0, 1), self.r.flatten(2))
        return q.view(self.K, B, 4, D).permute(1, 2, 0, 3).flatten(1)


# Spikes


class ArctanSpike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, alpha):
        ctx.save_for_backward(v)
        ctx.alpha = alpha
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (v,) = ctx.saved_tensors
        return ctx.alpha / 2 / (1 + (math.pi / 2 * ctx.alpha * v).pow_(2)) * gradient.clone(), None


class SigmoidSpike(torch.autograd.Function):
    @staticmethod
    def forward(v, alpha):
        return (v >= 0).to(v)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.alpha = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        s = (ctx.saved_tensors[0] * ctx.alpha).sigmoid_()
        return gradient * (1.0 - s) * s * ctx.alpha, None


class RLeaky(Cell):
    def setup(self, inputs, H):
        self.recurrent = nn.Linear(H, H)
        self.beta, self.threshold = vector(H, around=0.8), nn.Parameter(torch.tensor(1.0))

    def first_state(self, B):
        return torch.randn(B, self.H), (torch.rand(B, self.H) < 0.3).float()

    def inputs(self, T, B):
        return 0.5 + torch.randn(T, B, self.H)

    def forward(self, state, x):
        u, spike = state
        reset = ArctanSpike.apply(u - self.threshold, 2.0).clone().detach()
        u = self.beta.clamp(0, 1) * u + x + self.recurrent(spike) - reset * self.threshold
        spike = ArctanSpike.apply(u - self.threshold, 2.0)
        return (u, spike), spike


class LIF(Cell):
    tau, threshold, rest = 2.0, 1.0, -0.1

    def inputs(self, T, B):
        return 1.5 + torch.randn(T, B, self.H)

    def forward(self, v, x):
        v = v + (x - (v - self.rest)) / self.tau
        spike = SigmoidSpike.apply(v - self.threshold, 4.0)
        return spike * self.rest + (1.0 - spike) * v, spike


# A second product that depends on the first


class ChoGRU(Cell):
    def setup(self, inputs, H):
        self.w, self.r = matrix(inputs, 3 * H, fan_in=inputs), matrix(H, 3 * H, fan_in=H)
        self.bias = vector(3 * H)

    def forward(self, h, x):
        H = self.H
        a = x @ self.w + self.bias
        z, r = torch.sigmoid(a[:, : 2 * H] + h @ self.r[:, : 2 * H]).chunk(2, -1)
        h = z * h + (1 - z) * torch.tanh(a[:, 2 * H :] + (r * h) @ self.r[:, 2 * H :])
        return h, h


class MultiplicativeLSTM(Cell):
    """With weight normalisation inside the step, and gates squashed in place."""

    states = 2

    def setup(self, inputs, H):
        self.v, self.q = matrix(inputs, H, fan_in=inputs), matrix(H, H, fan_in=H)
        self.w, self.r = matrix(inputs, 4 * H, fan_in=inputs), matrix(H, 4 * H, fan_in=H)
        self.gain, self.bias = vector(4 * H, around=1), vector(4 * H)

    def forward(self, state, x):
        h, c = state
        m = (x @ self.v) * (h @ self.q)
        gates = x @ self.w
        gates.add_(m @ (F.normalize(self.r, dim=0) * self.gain)).add_(self.bias)
        g = gates[:, 3 * self.H :].tanh()
        i, f, o = gates[:, : 3 * self.H].sigmoid_().split(self.H, 1)
        c = f * c + i * g
        h = o * c.tanh()
        return (h, c), h


class LEM(Cell):
    states = 2
    dt = 0.9

    def setup(self, inputs, H):
        self.inp2hid, self.hid2hid = nn.Linear(inputs, 4 * H), nn.Linear(H, 3 * H)
        self.transform_z = nn.Linear(H, H)

    def forward(self, state, x):
        y, z = state
        a1, a2, a3, a4 = self.inp2hid(x).chunk(4, 1)
        q1, q2, q3 = self.hid2hid(y).chunk(3, 1)
        k1, k2 = self.dt * torch.sigmoid(a1 + q1), self.dt * torch.sigmoid(a2 + q2)
        z = (1.0 - k2) * z + k2 * torch.tanh(a4 + q3)
        y = (1.0 - k1) * y + k1 * torch.tanh(self.transform_z(z) + a3)
        return (y, z), y


class CfC(Cell):
    def setup(self, inputs, H):
        self.backbone = nn.Linear(inputs + H, H + 3)
        self.heads = nn.ModuleList(nn.Linear(H + 3, H) for _ in range(4))

    def inputs(self, T, B):
        return torch.randn(T, B, self.I), torch.rand(T, B, 1)

    def forward(self, h, inputs):
        x, elapsed = inputs
        w = 1.7159 * torch.tanh(0.666 * self.backbone(torch.cat([x, h], 1)))
        p, q, u, v = (head(w) for head in self.heads)
        k = torch.sigmoid(u * elapsed + v)
        h = p.tanh() * (1.0 - k) + k * q.tanh()
        return h, h


class Mogrifier(Cell):
    states = 2

    def setup(self, inputs, H):
        self.rounds = nn.ModuleList([nn.Linear(H, inputs), nn.Linear(inputs, H), nn.Linear(H, inputs)])
        self.gates = nn.Linear(inputs + H, 4 * H)

    def forward(self, state, x):
        h, c = state
        for j, linear in enumerate(self.rounds):
            if j % 2 == 0:
                x = 2 * torch.sigmoid(linear(h)) * x
            else:
                h = 2 * torch.sigmoid(linear(x)) * h
        g, o, f, i = self.gates(torch.cat([x, h], 1)).chunk(4, 1)
        f = f.sigmoid()
        c = f * c + torch.min(i.sigmoid(), 1 - f) * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h


class ProjectedRMSLSTM(Cell):
    """States of different widths, `nn.RMSNorm` and GELU."""

    def setup(self, inputs, H):
        self.P = H // 2 + 1
        self.gates, self.projection = nn.Linear(inputs + self.P, 4 * H), nn.Linear(H, self.P, bias=False)
        self.norm = nn.RMSNorm(H, eps=1e-4)
        self.norm.weight = vector(H, around=1)

    def first_state(self, B):
        return torch.randn(B, self.P), torch.randn(B, self.H)

    def forward(self, state, x):
        r, c = state
        i, f, g, o = self.gates(torch.cat([r, x], -1)).unflatten(-1, (4, self.H)).unbind(-2)
        c = c * f.sigmoid()
        c += i.sigmoid() * F.gelu(g)
        r = self.projection(o.sigmoid() * F.gelu(self.norm(c), approximate="tanh"))
        return (r, c), r


# Cells for the tests of the generated Triton kernels


class ProjectedLSTM(Cell):
    def setup(self, inputs, H):
        self.R = H // 2
        self.gates, self.projection = nn.Linear(inputs + self.R, 4 * H), nn.Linear(H, self.R, bias=False)

    def first_state(self, B):
        return torch.randn(B, self.R), torch.randn(B, self.H)

    def forward(self, state, x):
        r, c = state
        i, f, g, o = self.gates(torch.cat([r, x], 1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        r = self.projection(o.sigmoid() * c.tanh())
        return (r, c), r


class RungeKutta(Cell):
    """A step of RK4, whose size is the input, through a network of 3, H and 3 units."""

    def setup(self, inputs, H):
        self.slope = nn.Sequential(nn.Linear(3, H), nn.Tanh(), nn.Linear(H, 3))

    def first_state(self, B):
        return torch.randn(B, 3)

    def inputs(self, T, B):
        return 0.2 * torch.rand(T, B, 1)

    def forward(self, y, dt):
        a = self.slope(y)
        b = self.slope(y + dt / 2 * a)
        c = self.slope(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + self.slope(y + dt * c))
        return y, y


# Cells that need the plain loop


class ONLSTM(Cell):
    states = 2

    def setup(self, inputs, H):
        self.K = heads_of(H)
        self.ih, self.hh = nn.Linear(inputs, 2 * self.K + 4 * H), nn.Linear(H, 2 * self.K + 4 * H)

    def forward(self, state, x):
        h, c = state
        B, K = len(h), self.K
        p, q, rest = (self.ih(x) + self.hh(h)).split([K, K, 4 * self.H], 1)
        o, g, i, f = rest.reshape(B, 4 * K, -1).chunk(4, 1)
        u = 1 - torch.cumsum(F.softmax(p, -1), -1)[:, :, None]
        v = torch.cumsum(F.softmax(q, -1), -1)[:, :, None]
        w = u * v
        c = (w * f.sigmoid() + v - w) * c.view(B, K, -1) + (w * i.sigmoid() + u - w) * g.tanh()
        h = (o.sigmoid() * c.tanh()).view(B, -1)
        return (h, c.view(B, -1)), (h, 1 - v.mean(1), u.mean(1))


class DreamerStep(Cell):
    """The draw is the largest of log p plus Gumbel noise. That noise is an input, so that runs compare."""

    groups, classes, actions, width = 2, 3, 2, 5

    def setup(self, inputs, H):
        def layer(fan_in):
            return nn.Sequential(nn.Linear(fan_in, self.width), nn.RMSNorm(self.width, eps=1e-4), nn.SiLU())

        self.K, self.S = heads_of(H), self.groups * self.classes
        D = H // self.K
        self.from_h, self.from_s, self.from_a = layer(H), layer(self.S), layer(self.actions)
        self.hidden = matrix(self.K, D + 3 * self.width, D, fan_in=D + 3 * self.width)
        self.hidden_norm = nn.RMSNorm(H, eps=1e-4)
        self.gates, self.gates_bias = matrix(self.K, D, 3 * D, fan_in=D), vector(self.K, 3 * D)
        self.logits = nn.Sequential(layer(H + inputs), nn.Linear(self.width, self.S))

    def first_state(self, B):
        return torch.randn(B, self.H), torch.rand(B, self.S)

    def inputs(self, T, B):
        gumbel = -torch.empty(T, B, self.S).exponential_().log()
        return torch.randn(T, B, self.I), torch.randn(T, B, self.actions), torch.rand(T, B, 1) < 0.2, gumbel

    def forward(self, state, inputs):
        x, action, first, gumbel = inputs
        B = len(x)
        h, s, action = (v.masked_fill(first, 0) for v in (*state, action))
        action = action / action.abs().clamp(min=1).detach()
        v = torch.cat([self.from_h(h), self.from_s(s), self.from_a(action)], -1)
        blocks = torch.cat([h.view(B, self.K, -1), v[:, None].expand(-1, self.K, -1)], -1)
        w = F.silu(self.hidden_norm(torch.einsum("bki,kio->bko", blocks, self.hidden).flatten(1)))
        gates = torch.einsum("bki,kio->bko", w.view(B, self.K, -1), self.gates) + self.gates_bias
        r, n, u = (gate.flatten(1) for gate in gates.chunk(3, -1))
        z = torch.sigmoid(u - 1)
        h = z * torch.tanh(r.sigmoid() * n) + (1 - z) * h
        logits = self.logits(torch.cat([h, x], -1))
        p = 0.99 * logits.view(B, self.groups, -1).softmax(-1) + 0.01 / self.classes
        draw = (p.log() + gumbel.view_as(p)).argmax(-1, keepdim=True)
        s = torch.zeros_like(p).scatter(-1, draw, 1.0) + p - p.detach()
        return (h, s.flatten(1)), (h, logits)


COMPILED = {
    "rnn": RNN,
    "gru": GRU,
    "cifg": CIFG,
    "cornn": CoRNN,
    "indrnn": IndRNN,
    "sru": SRU,
    "qrnn": QRNN,
    "min_gru": MinGRU,
    "episode_resets": EpisodeResets,
    "recurrent_dropout": RecurrentDropout,
    "zoneout": Zoneout,
    "ligru": LiGRU,
    "ea_lstm": EALSTM,
    "ctrnn": CTRNN,
    "ln_lstm_fastrnns": FastrnnsLayerNormLSTM,
    "ln_lstm_haste": HasteLayerNormLSTM,
    "ln_lstm_torchaudio": TorchaudioLayerNormLSTM,
    "ln_gru_haste": HasteLayerNormGRU,
    "dreamer_gru": DreamerGRU,
    "sligru": SLiGRU,
    "slstm": SLSTM,
    "slstm_bmm": SLSTMByBmm,
    "rleaky": RLeaky,
    "lif": LIF,
    "cho_gru": ChoGRU,
    "multiplicative_lstm": MultiplicativeLSTM,
    "lem": LEM,
    "cfc": CfC,
    "mogrifier": Mogrifier,
    "projected_rms_lstm": ProjectedRMSLSTM,
}
LOOPED = {"on_lstm": ONLSTM, "dreamer_step": DreamerStep}
CELLS = COMPILED | LOOPED


class Problem(NamedTuple):
    """The arguments of one scan. Every floating-point tensor is a leaf that requires a gradient."""

    step: Callable
    state: Any
    inputs: Any
    closed_over: dict[str, Tensor]  # parameters, and the values of each sequence


def leaves(tree, dtype, device="cpu"):
    """Copies of a tensor, or of a tuple or dict of them, ready to be given gradients."""

    def leaf(x):
        return (
            x.detach().to(device, dtype, copy=True).requires_grad_()
            if x.is_floating_point()
            else x.to(device)
        )

    return tree_map(leaf, tree)


def build(cell, T=5, B=3, I=4, H=6, *, dtype=torch.float32, device="cpu", seed=0):  # noqa: E741
    """A `Problem` for a name in `CELLS`, or a subclass of `Cell`. Its values depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = CELLS.get(cell, cell)(I, H).to(device, dtype)
        tensors = module.first_state(B), module.inputs(T, B), module.per_sequence(B)
    state, inputs, per_sequence = leaves(tensors, dtype, device)
    step = functools.partial(module, **per_sequence) if per_sequence else module
    return Problem(step, state, inputs, dict(module.named_parameters()) | per_sequence)
