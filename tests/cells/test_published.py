"""The cells give the numbers that other people's implementations gave for the same weights, in float64.

| Cell | The numbers come from |
| --- | --- |
| Layer-norm LSTM and GRU | The plain PyTorch functions of haste-pytorch 0.5.0rc0, by LMNT |
| sLSTM | `slstm_forward`, the plain PyTorch back end of xlstm 2.0.6, by NXAI |
| Zoneout | `ZoneOutCell` in eval mode, in ESPnet 202511, by Tomoki Hayashi |
"""

import pytest
import torch
from torch import nn

from fusedrnn import cells
from tests.helpers.compare import assert_matches

CASES = {
    "layer-norm LSTM": (
        lambda: cells.LayerNormLSTMCell(2, 4),
        [0.218754397388, 0.314875641047, 0.468428882072, -0.127120082773, -0.327832632374, -0.364505575285],
    ),
    "layer-norm GRU": (
        lambda: cells.LayerNormGRUCell(2, 4),
        [-0.380146145629, 0.190174182496, -0.807739848713, -0.763578482701, -0.408353501378, -0.454040645878],
    ),
    "sLSTM": (
        lambda: cells.SLSTMCell(2, 4),
        [0.279816290126, 0.146428050064, -0.201657337173, -0.019395099229, -0.619070398554, 2.089368928936],
    ),
    "sLSTM with heads": (
        lambda: cells.SLSTMCell(2, 4, num_heads=2),
        [0.013843188283, 0.224355822183, -0.274923848489, 0.034801401922, 0.077115927285, -0.031718690484],
    ),
    "zoneout": (
        lambda: cells.Zoneout(nn.LSTMCell(2, 4), 0.25),
        [-0.08962308863, -0.095900081477, -0.237553779749, -0.074308779743, 0.488999114332, -0.016659608364],
    ),
}


def fixed_problem(cell, dtype):
    """The cell and an input of six steps, with values that depend on no random generator."""

    def scattered(shape, start):
        return torch.arange(start, start + shape.numel(), dtype=dtype).square().sin().view(shape)

    cell = cell.to(dtype).eval()
    for index, (_, parameter) in enumerate(sorted(cell.named_parameters())):
        parameter.data = scattered(parameter.shape, start=100 * (index + 1))
    return cell, scattered(torch.Size([6, 1, 2]), start=1).requires_grad_()


def summary(outputs, input):
    """The last output, and then the gradient of the outputs' sum at the first input."""
    (gradient,) = torch.autograd.grad(outputs.sum(), input)
    return torch.cat([outputs[-1, 0], gradient[0, 0]])


@pytest.mark.parametrize("name", CASES)
def test_gives_the_published_implementations_numbers(name):
    make, expected = CASES[name]
    cell, input = fixed_problem(make(), torch.float64)
    state, outputs = None, []
    for x in input:
        state = cell(x, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    got = summary(torch.stack(outputs), input)
    assert_matches(got, torch.tensor(expected, dtype=torch.float64), torch.float64)
