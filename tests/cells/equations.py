"""Each ready-made cell's step, written again from its paper. This shares no code with the package.

A step takes the cell's parameters by name, the state as a tuple, and one input [B, I].
"""

import torch


def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


def normalised(x, eps):
    centred = x - x.mean(1, keepdim=True)
    return centred / torch.sqrt((centred**2).mean(1, keepdim=True) + eps)


def gates(x, count):
    return x.reshape(len(x), count, -1).unbind(1)


def layer_norm_lstm(p, state, x, eps=1e-5):
    h, c = state
    total = p["gain_ih"] * normalised(x @ p["weight_ih"].T, eps) + p["bias"]
    i, f, g, o = gates(total + p["gain_hh"] * normalised(h @ p["weight_hh"].T, eps), 4)
    c = sigmoid(f) * c + sigmoid(i) * torch.tanh(g)
    return sigmoid(o) * torch.tanh(p["gain_cell"] * normalised(c, eps) + p["bias_cell"]), c


def layer_norm_gru(p, state, x, eps=1e-5):
    (h,) = state
    a = gates(p["gain_ih"] * normalised(x @ p["weight_ih"].T, eps) + p["bias_ih"], 3)
    q = gates(p["gain_hh"] * normalised(h @ p["weight_hh"].T, eps) + p["bias_hh"], 3)
    r, z = sigmoid(a[0] + q[0]), sigmoid(a[1] + q[1])
    return (z * h + (1 - z) * torch.tanh(a[2] + r * q[2]),)


def _slstm_gates(p, h, x):
    recurrent = torch.cat([torch.block_diag(*p["weight_hh"][:, gate]) for gate in range(4)])
    return gates(x @ p["weight_ih"].T + h @ recurrent.T + p["bias"], 4)


def slstm(p, state, x):
    h, c, n, m = state
    i, f, z, o = _slstm_gates(p, h, x)
    kept = m + torch.log(sigmoid(f))
    m = torch.where((n == 0) | (i > kept), i, kept)
    alpha, beta = torch.exp(i - m), torch.exp(torch.where(kept > m, 0, kept - m))
    c, n = beta * c + alpha * torch.tanh(z), beta * n + alpha
    return sigmoid(o) * c / n, c, n, m


def slstm_without_stabiliser(p, state, x):
    """Its h is the sLSTM's, for as long as float64 can hold the exponentials. It leaves m alone."""
    h, c, n, m = state
    i, f, z, o = _slstm_gates(p, h, x)
    c, n = sigmoid(f) * c + torch.exp(i) * torch.tanh(z), sigmoid(f) * n + torch.exp(i)
    return sigmoid(o) * c / n, c, n, m


def expected_zoneout(step, probability):
    def mixed(p, state, x):
        new = step({name.removeprefix("cell."): value for name, value in p.items()}, state, x)
        return tuple(torch.lerp(b, a, probability) for a, b in zip(state, new, strict=True))

    return mixed
