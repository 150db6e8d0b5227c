"""`fusedrnn train lm`."""

import dataclasses
import io
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import fusedrnn
from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.language import text
from fusedrnn.trainer.language.model import LanguageModel, LanguageModelSettings, LayerStates, map_states
from fusedrnn.trainer.log import log
from fusedrnn.trainer.recipe import Corpus, Loss, Recipe
from fusedrnn.trainer.settings import absolute_path, count, flag, fraction, limit, non_negative, or_none


@dataclasses.dataclass(frozen=True)
class LanguageSettings(LanguageModelSettings):
    data: str | None = flag(
        None, absolute_path, "a file, or a folder with train.txt and valid.txt", adjustable=True
    )
    tokens: str = flag("words", ("words", "characters"), "what the model reads and predicts")
    max_vocabulary: int | None = flag(None, or_none(count), "keep only so many of the commonest tokens")
    window: int = flag(35, count, "tokens of each sequence in a step")
    vary_window: bool = flag(False, bool, "draw each window's length, and scale the rate by it")
    momentum: float = flag(0.0, fraction, "momentum of SGD")
    weight_decay: float = flag(0.0, non_negative, "weight decay of SGD")
    max_change: float | None = flag(None, limit, "limit on the norm of a component's step")
    global_max_change: float | None = flag(None, limit, "limit on the norm of the whole step")
    patience: int = flag(5, count, "average the weights once an epoch is worse than one this long before")


_AWD = {
    "embedding_size": 400,
    "hidden_size": 1150,
    "layers": 3,
    "projection": False,
    "lr": 30.0,
    "clip_norm": 0.25,
    "weight_decay": 1.2e-6,
    "weight_dropout": 0.5,
    "word_dropout": 0.1,
    "output_dropout": 0.4,
    "window": 70,
    "vary_window": True,
    "activation_penalty": 2.0,
    "change_penalty": 1.0,
}


class LanguageModelling(Recipe):
    """Train a language model, by default on the documentation that ships with Python."""

    name = "lm"
    unit = "tokens"
    settings_type = LanguageSettings
    presets = {
        "small": {"lr": 10.0, "clip_norm": 0.25, "epochs": 8},
        "awd-wt2": _AWD | {"batch_size": 80, "input_dropout": 0.65, "layer_dropout": 0.2, "epochs": 750},
        "awd-ptb": _AWD | {"batch_size": 20, "input_dropout": 0.4, "layer_dropout": 0.25, "epochs": 500},
    }
    settings: LanguageSettings
    model: LanguageModel

    def __init__(self, settings: LanguageSettings, metadata: dict[str, Any], device: torch.device) -> None:
        super().__init__(settings, metadata, device)
        self.model = LanguageModel(len(metadata["words"]), settings).to(device)
        self.carried: LayerStates | None = None
        self.valid_losses: list[float] = []
        self.average: Any = None

    @classmethod
    def read_corpus(cls, settings: LanguageSettings, workers: int) -> Corpus:
        if settings.max_vocabulary in (1, 2):
            raise UserError("--max-vocabulary must be at least 3, since it counts <eos> and <unk>")
        path, streams = Path(settings.data) if settings.data else None, settings.batch_size * workers
        return text.read_corpus(path, streams, settings.tokens, settings.max_vocabulary)

    def read_scored(self, path: Path) -> Tensor:
        words, tokens = self.metadata["words"], self.settings.tokens
        file = path / "valid.txt" if os.path.isdir(path) else path
        ids = text.read_file(file, text.lookup_in(words), tokens)
        log(text.coverage(words, tokens, data=ids))
        return ids

    def initialise(self) -> None:
        nn.init.uniform_(self.model.embedding.weight, -0.1, 0.1)
        nn.init.uniform_(self.model.decoder.weight, -0.1, 0.1)
        nn.init.zeros_(self.model.decoder.bias)

    def make_optimizer(self) -> torch.optim.Optimizer:
        options = ("lr", "momentum", "weight_decay", "max_change", "global_max_change")
        groups = fusedrnn.optim.components(self.model)
        return fusedrnn.optim.SGD(groups, **{name: getattr(self.settings, name) for name in options})

    def batches(self, train: Tensor, epoch: int, rank: int, workers: int) -> list[Tensor]:
        """Windows of [T + 1, B] ids. The text is cut into equal streams, B for each worker."""
        settings = self.settings
        length = len(train) // (workers * settings.batch_size)
        streams = train[: workers * settings.batch_size * length].view(workers, -1, length)[rank].T
        draws = random.Random(f"{settings.seed} {epoch}")
        windows, start = [], 0
        while start < length - 1:
            steps = settings.window
            if settings.vary_window:
                centre = steps / 2 if draws.random() < 0.05 else steps
                steps = max(5, round(draws.gauss(centre, 5)))
            windows.append(streams[start : start + steps + 1])
            start += steps
        return windows

    def backends(self, batch: Tensor) -> dict[str, Any]:
        choices = {}
        layer: Any
        for index, layer in enumerate(self.model.layers):
            width = getattr(layer, "cell", layer).input_size
            inputs = torch.zeros(len(batch) - 1, batch.shape[1], width, device=self.device)
            (choices[f"layer {index}"],) = fusedrnn.explain(layer, inputs).choices
        return choices

    def rate(self, batch: Tensor, done: float) -> float:
        if not self.settings.vary_window:
            return self.settings.lr
        # The loss is a mean, so at one rate the words of a short window would count for more.
        return self.settings.lr * ((len(batch) - 1) / self.settings.window)

    def loss(self, model: nn.Module, batch: Tensor) -> Loss:
        batch = batch.to(self.device).contiguous()
        objective, total, self.carried = model(batch[:-1], batch[1:], self.carried)
        return Loss(objective, total, batch[1:].numel())

    def reset_carried_state(self) -> None:
        self.carried = None

    def after_update(self, step: int) -> None:
        if self.average:
            self.average.update_parameters(self.model)

    def end_epoch(self, valid_loss: float, optimizer: torch.optim.Optimizer) -> str | None:
        earlier = self.valid_losses[: -self.settings.patience]
        self.valid_losses.append(valid_loss if math.isfinite(valid_loss) else math.inf)
        if self.average or not valid_loss > min(earlier, default=math.inf):
            return None
        self.average = AveragedModel(self.model)
        return "validation has stopped improving: averaging the weights from here on"

    def scored_model(self) -> LanguageModel:
        return self.average.module if self.average else self.model

    def eval_batches(self, data: Tensor) -> Iterator[dict[str, float]]:
        """Every token is predicted once, in streams long enough that their cold starts hardly count."""
        model, state = self.scored_model(), None
        streams = min(max(len(data) // 1000, 1), 20)
        padding = -len(data) % streams
        data = data.to(self.device)
        words = nn.functional.pad(data, (1, padding), value=text.EOS)[:-1].view(streams, -1).T
        targets = nn.functional.pad(data, (0, padding), value=-1).view(streams, -1).T
        for inputs, wanted in zip(words.split(70), targets.split(70), strict=True):
            features, state = model.features(inputs, state)
            real = wanted >= 0
            yield {"loss": model.summed_loss(features[real], wanted[real]).item(), "tokens": int(real.sum())}

    def scores(self, sums: dict[str, float]) -> dict[str, float]:
        loss = sums["loss"] / sums["tokens"]
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}

    @torch.no_grad()
    def generate(self, prompt: str, length: int, temperature: float) -> str:
        words, tokens, state = self.metadata["words"], self.settings.tokens, None
        ids = text.encode(io.StringIO(prompt, newline=None), text.lookup_in(words), tokens, "the prompt")
        if not prompt.endswith("\n"):
            ids = ids[:-1]  # `encode` ends every line with <eos>, but this line is to be continued
        ids = torch.cat([torch.tensor([text.EOS]), ids]).to(self.device)
        self.model.eval()
        for _ in range(length):
            features, state = self.model.features(ids[:, None], state)
            logits = self.model.decoder(features[-1, 0])
            noise = -torch.empty_like(logits).exponential_().log()  # for the Gumbel-max trick
            ids = (logits + temperature * noise).argmax(0, keepdim=True)
            space = " " if tokens == "words" and prompt and not prompt[-1].isspace() else ""
            prompt += "\n" if ids.item() == text.EOS else space + words[int(ids)]
        return prompt

    def state_dict(self) -> dict[str, Any]:
        return {"valid_losses": self.valid_losses, "average": self.average and self.average.state_dict()}

    def worker_state(self) -> dict[str, Any]:
        return {"carried": self.carried}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        self.valid_losses = shared["valid_losses"]
        if shared["average"]:
            self.average = AveragedModel(self.model)
            self.average.load_state_dict(shared["average"])
        if own["carried"]:
            self.carried = map_states(lambda state: state.to(self.device), own["carried"])
