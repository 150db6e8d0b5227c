"""A cell with large recurrent weights: its gradient explodes without clipping, and it trains with it.

The task is to repeat the previous input. Both runs share their weights, data and plain SGD.
"""

import torch

import fusedrnn


def train(clip_threshold, steps=500):
    torch.manual_seed(0)
    lstm = fusedrnn.LSTM(4, 64, clip_threshold=clip_threshold)
    torch.nn.init.normal_(lstm.weight_hh_l0, std=1.5)  # twenty times the usual size
    readout = torch.nn.Linear(64, 4)
    groups = [{"params": lstm.parameters(), "lr": 1e-2}, {"params": readout.parameters(), "lr": 3e-5}]
    optimizer = torch.optim.SGD(groups)
    losses = []
    for step in range(steps + 1):
        input = torch.randn(100, 8, 4)
        errors = (readout(lstm(input)[0][1:]) - input[:-1]).square()
        optimizer.zero_grad()
        errors.sum().backward()  # a sum, so that a threshold means the same at any length
        optimizer.step()
        losses.append(errors.mean().item())
        if step % (steps // 5) == 0:
            size = lstm.weight_hh_l0.grad.double().norm()
            clipped = "".join(f"  clipped {c.proportion:.1%}" for c in lstm.clip_stats(reset=True).values())
            print(f"  step {step:3}  loss {losses[-1]:.3f}  gradient norm {size:.1e}{clipped}")
    return losses


if __name__ == "__main__":
    for threshold in (None, 1.0):
        print(f"clip_threshold={threshold}")
        train(threshold)
