"""A cell of your own, written in plain PyTorch and run by `Recurrent` as one fused loop.

The cell is a set of damped oscillators that drive one another, after the coRNN of Rusch and Mishra (2021).
It learns to tell the frequency of a noisy sine wave.
"""

import torch
import torch.nn.functional as F
from torch import nn

import fusedrnn


class OscillatorCell(nn.Module):
    """The state is a position and a velocity for each unit. The first of the two is the layer's output."""

    def __init__(self, input_size, hidden_size, time_step=0.5):
        super().__init__()
        self.hidden_size, self.time_step = hidden_size, time_step
        self.drive = nn.Linear(input_size, hidden_size)
        self.coupling = nn.Linear(hidden_size, hidden_size, bias=False)
        self.stiffness = nn.Parameter(torch.linspace(0.5, 3, hidden_size))
        self.damping = nn.Parameter(torch.full((hidden_size,), 0.5))

    def forward(self, input, state=None):
        if state is None:
            state = (input.new_zeros(len(input), self.hidden_size),) * 2
        position, velocity = state
        force = torch.tanh(self.drive(input) + self.coupling(position))
        acceleration = force - self.stiffness * position - self.damping * velocity
        velocity = velocity + self.time_step * acceleration
        return position + self.time_step * velocity, velocity


def noisy_waves(steps=100, rows=32):
    """Waves [T, B, 1], and for each the index of its frequency, among four."""
    labels = torch.randint(4, (rows,))
    frequency, phase = 0.2 * (labels + 1), 2 * torch.pi * torch.rand(rows)
    waves = torch.sin(frequency * torch.arange(steps)[:, None] + phase) + 0.5 * torch.randn(steps, rows)
    return waves[:, :, None], labels


def train(updates=100):
    """Returns the accuracy on each batch, from before the model learnt from it."""
    torch.manual_seed(0)
    layer, readout = fusedrnn.Recurrent(OscillatorCell(1, 32)), nn.Linear(32, 4)
    print(fusedrnn.explain(layer, noisy_waves()[0]))  # if the cell does not compile, this names the line
    optimizer = torch.optim.Adam([*layer.parameters(), *readout.parameters()], lr=1e-2)
    accuracies = []
    for update in range(updates + 1):
        waves, labels = noisy_waves()
        positions, _ = layer(waves)
        logits = readout(positions.square().mean(dim=0))  # how strongly each oscillator rings
        optimizer.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        accuracies.append((logits.argmax(dim=1) == labels).float().mean().item())
        if update % 20 == 0:
            print(f"update {update:3}  accuracy {accuracies[-1]:.0%}")
    return accuracies


if __name__ == "__main__":
    train()
