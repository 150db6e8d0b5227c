"""The trainer behind `fusedrnn train`. It uses the rest of the package through public names alone."""

from pathlib import Path

import torch


def load(run: str | Path) -> torch.nn.Module:
    """The best model of a run's folder, or the model of a .pt file, in eval mode on the CPU."""
    from fusedrnn.trainer.command import load_trained  # here, so that `import fusedrnn` loads no recipe

    with torch.random.fork_rng(devices=[]):  # building a model draws its initial weights
        return load_trained(Path(run), "cpu")[1].model.eval()
