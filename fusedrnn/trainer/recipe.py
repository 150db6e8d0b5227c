"""What the loop asks of a recipe."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fusedrnn.trainer.settings import Settings


class Corpus(NamedTuple):
    train: Any
    valid: Any
    metadata: dict[str, Any]  # what the model needs from the data, such as a vocabulary; saved with the model
    fingerprint: str  # a digest of the data, which does not depend on where its files are
    summary: str = ""  # for the log


class Loss(NamedTuple):
    objective: Tensor  # what backward starts from: a mean or a sum, with any penalties
    total: Tensor  # the loss to report, summed over the batch
    units: int  # tokens or frames in that sum


class Recipe(ABC):
    """A model, its data and its schedule. The constructor builds `model`, and reads no data."""

    name: ClassVar[str]
    unit: ClassVar[str]  # what `Loss.units` counts, in the plural
    settings_type: ClassVar[type[Settings]]
    presets: ClassVar[dict[str, dict[str, Any]]]

    model: nn.Module

    def __init__(self, settings: Any, metadata: dict[str, Any], device: torch.device) -> None:
        self.settings = settings
        self.metadata = metadata
        self.device = device

    @classmethod
    @abstractmethod
    def read_corpus(cls, settings: Any, workers: int) -> Corpus:
        """Read and check the training and validation data."""

    @abstractmethod
    def read_scored(self, path: Path) -> Any:
        """Read the data of `fusedrnn eval`, in the form of `Corpus.valid`."""

    def initialise(self) -> None:  # noqa: B027
        """Set the weights that a new run starts from, if not PyTorch's. Not called on resuming."""

    @abstractmethod
    def make_optimizer(self) -> torch.optim.Optimizer:
        """Called once, and only for training."""

    @abstractmethod
    def batches(self, train: Any, epoch: int, rank: int, workers: int) -> Sequence[Any]:
        """One worker's batches, or what `loss` needs to load them. Every worker must get as many.

        They may depend on the arguments and the settings alone, since a resumed run asks again.
        """

    @abstractmethod
    def backends(self, batch: Any) -> dict[str, Any]:
        """Each layer's choice from `fusedrnn.explain` for this batch, under its label in the log."""

    @abstractmethod
    def rate(self, batch: Any, done: float) -> float:
        """This step's learning rate. `done` is the fraction of the whole run that is complete."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Loss:
        """The batch's loss. `model` may be `self.model` inside DDP, so one call of it must do all the work
        that uses a parameter.
        """

    @abstractmethod
    def eval_batches(self, data: Any) -> Iterator[dict[str, float]]:
        """Run `scored_model()` on each batch of `data`, and yield the numbers that `scores` needs summed."""

    @abstractmethod
    def scores(self, sums: dict[str, float]) -> dict[str, float]:
        """`loss`, which picks the best model, and the recipe's other scores."""

    def scored_model(self) -> nn.Module:
        """The model to validate, and to keep in best.pt."""
        return self.model

    def evaluate(self, data: Any, after_batch: Callable[[], None] = lambda: None) -> dict[str, float]:
        sums: Any = Counter()
        self.scored_model().eval()
        with torch.no_grad():
            for tally in self.eval_batches(data):
                sums.update(tally)
                after_batch()
        self.model.train()
        return self.scores(sums)

    def saturation(self) -> dict[str, float]:
        """The saturation of each layer, if the recipe follows it. It is logged with each validation."""
        return {}

    def after_update(self, step: int) -> None:  # noqa: B027
        """Called when all workers hold the same new weights: after a step, or after a merge."""

    def end_epoch(self, valid_loss: float, optimizer: torch.optim.Optimizer) -> str | None:
        """Advance the schedule, alike on every worker. May return a line for the log."""
        return None

    def reset_carried_state(self) -> None:  # noqa: B027
        """Drop what is carried from batch to batch: an epoch has ended, or this worker has diverged."""

    def state_dict(self) -> dict[str, Any]:
        """The state to resume from that all workers share, such as the schedule and any averaged weights."""
        return {}

    def worker_state(self) -> dict[str, Any]:
        """The state to resume from that is this worker's own, such as the LSTM's state."""
        return {}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any]) -> None:  # noqa: B027
        """Take back `state_dict()` and `worker_state()`. Their tensors arrive on the CPU."""
