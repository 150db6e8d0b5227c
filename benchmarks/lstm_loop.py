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


def clipped_loop(input, hx, threshold, weight_ih, weight_hh, bias, peephole, weight_hr=None, bias_hr=None):
    """The input's product is made once for all steps, and each step uses fused multiply-adds."""
    (w_i, w_f, w_o), recurrent = peephole, weight_hh.T
    state, cell = hx or (input.new_zeros(input.shape[1], len(x)) for x in (recurrent, w_i))
    outputs = []
    for gates in F.linear(input, weight_ih, bias).unbind():
        i, f, g, o = torch.addmm(gates, state, recurrent).chunk(4, 1)
        cell = torch.addcmul(f.addcmul(w_f, cell).sigmoid() * cell, i.addcmul(w_i, cell).sigmoid(), g.tanh())
        output = o.addcmul(w_o, cell).sigmoid() * cell.tanh()
        if weight_hr is not None:
            output = F.linear(output, weight_hr, bias_hr)
        outputs.append(output)
        state = output if output.shape[1] == len(recurrent) else output[:, : len(recurrent)]
        state, cell = _JointClip.apply(state, cell, threshold)
    return torch.stack(outputs), (state, cell)
