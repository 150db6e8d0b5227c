"""How often clipping and max-change have acted in this epoch."""

from typing import Any

import torch
from torch import nn

Counts = dict[str, dict[str, tuple[int, int]]]  # [kind][name] is (times that it acted, chances to act)


class Safeguards:
    """Reads the running counts of the model and the optimizer, and resets neither."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._start = self._totals()

    def shares(self) -> dict[str, dict[str, float]]:
        """The fraction of `clipped` rows for each clipper, and of `limited` steps for each component."""
        shares = {
            kind: {name: acted / chances for name, (acted, chances) in counts.items() if chances}
            for kind, counts in self.state_dict().items()
        }
        return {kind: values for kind, values in shares.items() if values}

    def state_dict(self) -> Counts:
        return self._totals_less(self._start)

    def load_state_dict(self, state: Counts) -> None:
        self._start = self._totals_less(state)

    def _totals_less(self, other: Counts) -> Counts:
        totals = self._totals()
        for kind, counts in totals.items():
            for name, (acted, chances) in other[kind].items():
                counts[name] = counts[name][0] - acted, counts[name][1] - chances
        return totals

    def _totals(self) -> Counts:
        totals: Counts = {"clipped": {}, "limited": {}}
        module: Any
        for path, module in self.model.named_modules():
            for name, counts in module.clip_stats().items() if hasattr(module, "clip_stats") else ():
                totals["clipped"][f"{path}.{name}"] = counts.clipped, counts.processed
        optimizer: Any = self.optimizer
        if optimizer.defaults.get("max_change"):
            stats = optimizer.max_change_stats()
            totals["limited"] = {name: (steps, stats.steps) for name, steps in stats.limited.items()}
        if optimizer.defaults.get("global_max_change"):
            stats = optimizer.max_change_stats()
            totals["limited"]["whole step"] = stats.global_limited, stats.steps
        return totals
