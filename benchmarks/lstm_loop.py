"""What a careful user would write for peepholes and the joint clip, without fused kernels."""

import torch
import torch.nn.functional as F


class _JointClip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, state, cell, threshold):
        ctx.threshold = threshold
        return state.view_as(state), cell.view_as(cell)

    @staticmethod
    def backward(ctx, grad_state, grad_cell):
        norm = torch.hypot(grad_state.norm(dim=1, keepdim=True), grad_cell.norm(dim=1, keepdim=True))
        factor = (ctx.threshold / norm).clamp_(max=1)
        return grad_state * factor, grad_cell * factor, None


def clipped_loop(layer, input):
    """The input's product is made once for all steps, and each step uses fused multiply-adds."""
    w_i, w_f, w_o = layer.peephole_l0
    recurrent = layer.weight_hh_l0.T
    state, cell = input.new_zeros(input.shape[1], len(recurrent)), input.new_zeros(input.shape[1], len(w_i))
    outputs = []
    for gates in F.linear(input, layer.weight_ih_l0, layer.bias_ih_l0 + layer.bias_hh_l0).unbind():
        i, f, g, o = torch.addmm(gates, state, recurrent).chunk(4, 1)
        cell = torch.addcmul(f.addcmul(w_f, cell).sigmoid() * cell, i.addcmul(w_i, cell).sigmoid(), g.tanh())
        state = o.addcmul(w_o, cell).sigmoid() * cell.tanh()
        if layer.proj_size:
            state = F.linear(state, layer.weight_hr_l0)
        outputs.append(state)
        state, cell = _JointClip.apply(state, cell, layer.clip_threshold)
    return torch.stack(outputs), (state, cell)
