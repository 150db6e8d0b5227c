"""What the compiled cells race against: the loop that one would write by hand, and `jax.lax.scan`.

Each computes the input's product once for all steps, and takes its weights from one of our modules.
"""

import numpy as np
import torch
import torch.nn.functional as F


def layer_norm_lstm_loop(cell, input):
    def norm(x, gain, bias=None):
        return F.layer_norm(x, gain.shape, gain, bias, cell.eps)

    h = c = input.new_zeros(input.shape[1], cell.hidden_size)
    outputs = []
    for from_input in F.linear(input, cell.weight_ih).unbind():
        gates = norm(from_input, cell.gain_ih, cell.bias) + norm(F.linear(h, cell.weight_hh), cell.gain_hh)
        i, f, g, o = gates.chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * norm(c, cell.gain_cell, cell.bias_cell).tanh()
        outputs.append(h)
    return torch.stack(outputs)


def slstm_loop(cell, input):
    B, K, D = input.shape[1], cell.num_heads, cell.head_size
    recurrent = cell.weight_hh.flatten(1, 2).mT
    # With the heads first, [K, B, ...], a step needs no transposes.
    from_inputs = F.linear(input, cell.weight_ih, cell.bias).view(-1, B, 4, K, D).permute(0, 3, 1, 2, 4)
    h = c = n = m = input.new_zeros(K, B, D)
    outputs = []
    for t, from_input in enumerate(from_inputs.flatten(3).unbind()):
        log_i, f, z, o = torch.baddbmm(from_input, h, recurrent).chunk(4, -1)
        log_f = F.logsigmoid(f) + m
        m = torch.maximum(log_i, log_f) if t else log_i
        i, f = (log_i - m).exp(), (log_f - m).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        h = o.sigmoid() * c / n
        outputs.append(h)
    return torch.stack(outputs).transpose(1, 2).flatten(2)


def jax_training(step_of, states, module, input, upstream):
    """A jitted forward and backward pass, with the results of `test_lstm.training`. JAX is imported here."""
    import jax

    def forward(input, *weights):
        weight_ih, step = step_of(jax, *weights)
        zeros = jax.numpy.zeros((input.shape[1], weights[1].shape[1]))
        return jax.lax.scan(step, (zeros,) * states, input @ weight_ih.T)[1]

    @jax.jit
    def both(*leaves):
        output, backward = jax.vjp(forward, *leaves)
        return output, *backward(jax.numpy.full_like(output, upstream))

    leaves = [jax.numpy.asarray(x.detach().cpu().numpy()) for x in (input, *module.parameters())]
    return lambda: [torch.from_numpy(np.array(x)) for x in jax.block_until_ready(both(*leaves))[:4]]


def jax_lstm(jax, weight_ih, weight_hh, bias_ih, bias_hh):
    def step(state, from_input):
        h, c = state
        i, f, g, o = jax.numpy.split(from_input + h @ weight_hh.T + bias_ih + bias_hh, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jax.nn.tanh(g)
        h = jax.nn.sigmoid(o) * jax.nn.tanh(c)
        return (h, c), h

    return weight_ih, step


def jax_layer_norm_lstm(jax, weight_ih, weight_hh, gain_ih, gain_hh, bias, gain_cell, bias_cell):
    def norm(x):
        return jax.nn.standardize(x, epsilon=1e-5)

    def step(state, from_input):
        h, c = state
        gates = norm(from_input) * gain_ih + bias + norm(h @ weight_hh.T) * gain_hh
        i, f, g, o = jax.numpy.split(gates, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jax.nn.tanh(g)
        h = jax.nn.sigmoid(o) * jax.nn.tanh(norm(c) * gain_cell + bias_cell)
        return (h, c), h

    return weight_ih, step
