"""Steps whose state is a matrix, or that take a maximum or a softmax. `cells.build` takes these classes.

Each has 2 heads if it has any. I is the length of a key or of a memory, and H that of a value or the state.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.scan.cells import Cell, matrix, vector

HEADS = 2


class Mamba(Cell):
    def setup(self, N, D):
        self.log_A, self.skip = vector(D, N), vector(D)

    def first_state(self, B):
        return torch.randn(B, self.H, self.I)

    def inputs(self, T, B):
        return *torch.randn(2, T, B, self.H), *torch.randn(2, T, B, self.I)

    def forward(self, h, inputs):
        u, delta, B, C = inputs
        delta = F.softplus(delta)
        h = torch.exp(delta[..., None] * -self.log_A.exp()) * h + (delta * u)[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1) + self.skip * u


class Mamba2(Cell):
    def setup(self, N, P):
        self.a = vector(HEADS, around=-1)

    def first_state(self, B):
        return torch.randn(B, HEADS, self.H, self.I)

    def inputs(self, T, B):
        return torch.randn(T, B, HEADS, self.H), torch.rand(T, B, HEADS), *torch.randn(2, T, B, self.I)

    def forward(self, S, inputs):
        x, delta, B, C = inputs
        S = (delta * self.a).exp()[..., None, None] * S + torch.einsum("bh,bhp,bn->bhpn", delta, x, B)
        return S, torch.einsum("bhpn,bn->bhp", S, C)


class LinearAttention(Cell):
    """With no heads, and one decay for each step."""

    def first_state(self, B):
        return torch.randn(B, self.I, self.H)

    def inputs(self, T, B):
        return *torch.randn(2, T, B, self.I), torch.randn(T, B, self.H), torch.rand(T, B, 1)

    def forward(self, S, inputs):
        q, k, v, decay = inputs
        S = torch.baddbmm(decay.unsqueeze(2) * S, k.unsqueeze(2), v.unsqueeze(1))
        return S, (S.transpose(1, 2) @ q.unsqueeze(2)).squeeze(2)


class GatedDeltaRule(Cell):
    def first_state(self, B):
        return torch.randn(B, HEADS, self.I, self.H)

    def inputs(self, T, B):
        q, k = F.normalize(torch.randn(2, T, B, HEADS, self.I), dim=-1)
        return q, k, torch.randn(T, B, HEADS, self.H), -torch.rand(T, B, HEADS), torch.rand(T, B, HEADS)

    def forward(self, S, inputs):
        q, k, v, g, beta = inputs
        S = g.exp()[..., None, None] * S
        error = v - torch.einsum("bhkv,bhk->bhv", S, k)
        S = S + k[..., None] * (beta[..., None] * error)[..., None, :]
        return S, torch.einsum("bhk,bhkv->bhv", q, S)


class RWKV7(Cell):
    def first_state(self, B):
        return torch.randn(B, HEADS, self.H, self.I)

    def inputs(self, T, B):
        return *F.normalize(torch.randn(5, T, B, HEADS, self.I), dim=-1), torch.randn(T, B, HEADS, self.H)

    def forward(self, S, inputs):
        r, w, k, a, b, v = inputs
        decay = torch.exp(-torch.exp(w))
        S = S * decay[:, :, None] + S @ a[..., None] @ (b[:, :, None] / 2) + v[..., None] @ k[:, :, None]
        return S, (S @ r[..., None]).squeeze(-1)


class MLSTM(Cell):
    def first_state(self, B):
        return torch.randn(B, HEADS, self.I, self.H), torch.randn(B, HEADS, self.I), torch.randn(B, HEADS)

    def inputs(self, T, B):
        q, k = torch.randn(2, T, B, HEADS, self.I)
        return q, k, torch.randn(T, B, HEADS, self.H), *torch.randn(2, T, B, HEADS)

    def forward(self, state, inputs):
        (C, n, m), (q, k, v, i, f) = state, inputs
        f = F.logsigmoid(f)
        new_m = torch.maximum(f + m, i)
        forget, write = torch.exp(f + m - new_m)[..., None], torch.exp(i - new_m)[..., None]
        C = forget[..., None] * C + (write * k)[..., None] * v[:, :, None]
        n = forget * n + write * k
        scale = torch.maximum((n * q).sum(-1).abs(), torch.exp(-new_m))
        return (C, n, new_m), (q[:, :, None] @ C)[:, :, 0] / scale[..., None]


class CRF(Cell):
    def setup(self, inputs, H):
        self.transitions = vector(H, H)

    def inputs(self, T, B):
        return torch.randn(T, B, self.H)

    def forward(self, alpha, emissions):
        alpha = torch.logsumexp(alpha.unsqueeze(2) + self.transitions, dim=1) + emissions
        return alpha, alpha


class BestPath(CRF):
    def forward(self, score, emissions):
        best, pointers = (score.unsqueeze(2) + self.transitions).max(dim=1)
        return best + emissions, pointers


class Attention(Cell):
    def setup(self, S, H):
        self.query, self.v, self.cell = matrix(H, H, fan_in=H), vector(H), nn.GRUCell(3 + H, H)

    def inputs(self, T, B):
        return torch.randn(T, B, 3)

    def per_sequence(self, B):
        keys, values = torch.randn(2, B, self.I, self.H)
        return {
            "keys": keys,
            "values": values,
            "padding": torch.arange(self.I) > torch.randint(self.I, (B, 1)),
        }

    def forward(self, h, x, keys, values, padding):
        scores = torch.tanh(keys + (h @ self.query).unsqueeze(1)) @ self.v
        weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
        h = self.cell(torch.cat([x, torch.bmm(weights.unsqueeze(1), values).squeeze(1)], 1), h)
        return h, (h, weights)


STEPS = {
    "mamba": Mamba,
    "mamba2": Mamba2,
    "linear_attention": LinearAttention,
    "gated_delta_rule": GatedDeltaRule,
    "rwkv7": RWKV7,
    "mlstm": MLSTM,
    "crf": CRF,
    "best_path": BestPath,
    "attention": Attention,
}
