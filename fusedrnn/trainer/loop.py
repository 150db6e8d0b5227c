"""The training loop, for every recipe and any number of workers."""

import dataclasses
import importlib.util
import math
import signal
import time
from collections.abc import Sequence
from typing import Any

import torch

import fusedrnn
from fusedrnn.trainer import plot
from fusedrnn.trainer.errors import RunFailed
from fusedrnn.trainer.log import log, progress_bar
from fusedrnn.trainer.recipe import Corpus, Recipe
from fusedrnn.trainer.rounds import Rounds
from fusedrnn.trainer.run_folder import BEST, CHECKPOINT, FORMAT_VERSION, RunFolder, from_bytes, to_bytes
from fusedrnn.trainer.safeguards import Safeguards
from fusedrnn.trainer.watchdog import Watchdog, deferred_signals
from fusedrnn.trainer.workers import Workers

MAX_SKIPS_IN_A_ROW = 10
EXPLOSION = 5  # weights have exploded if their training loss is this many times that of the run's first step
COMPILE_SECONDS = 300.0  # added to the stall timeout for the first step, which compiles kernels
PICTURE_SECONDS = 30.0  # the least time between two drawings of progress.png, except for the final one


@dataclasses.dataclass
class Progress:
    """Where the run stands. It is the same on every worker."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    skips_in_a_row: int = 0
    validated_step: int = -1
    best_loss: float = math.inf
    loss_limit: float = math.inf  # weights whose training loss is not below this are never saved


class Trainer:
    def __init__(self, recipe: Recipe, corpus: Corpus, folder: RunFolder, workers: Workers) -> None:
        self.recipe, self.corpus, self.folder, self.workers = recipe, corpus, folder, workers
        self.settings = recipe.settings
        self.optimizer = recipe.make_optimizer()
        averaging = self.settings.sync == "average" and workers.size > 1
        self.rounds = Rounds(recipe.model) if averaging else None
        self.model = recipe.model if averaging else workers.sharing_gradients(recipe.model)
        self.progress = Progress()
        self.safeguards = Safeguards(recipe.model, self.optimizer)
        self.watchdog = Watchdog(self.settings.stall_timeout, workers.rank)

        self.signals: list[int] = []  # the signals that this worker has received
        self.stop_signal = 0  # the signal on which all workers have agreed to stop
        self.save_due = False
        self.saved_at = self.drawn_at = time.monotonic()
        self.units, self.seconds = 0.0, 0.0  # trained since the speed was last logged
        self.warm = False  # the first step compiles kernels, so the speed leaves it out

    def run(self, checkpoint: dict[str, Any] | None, max_steps: int | None = None) -> int:
        """Train from `checkpoint`, or from the start. Returns the exit status."""
        if checkpoint:
            self.restore(checkpoint)
        with deferred_signals() as self.signals, self.watchdog:
            self.watchdog.progress(COMPILE_SECONDS)
            self.log_header()
            self.workers.from_first(lambda: self.folder.start(checkpoint))
            if not checkpoint:
                self.save(self.snapshot())
            self.watchdog.progress(COMPILE_SECONDS)
            while self.progress.epoch < self.settings.epochs:
                if not self.train_epoch(max_steps):
                    return self.stop()
                self.end_epoch()
        self.log(f"finished {self.progress.epoch} epochs; best valid loss {self.progress.best_loss:.4f}")
        return 0

    def train_epoch(self, max_steps: int | None) -> bool:
        """Go through the rest of this epoch's batches. Returns False if told to stop before its end."""
        progress, batches = self.progress, self.batches()
        title, shown = f"epoch {progress.epoch + 1}/{self.settings.epochs}", self.workers.rank == 0
        with progress_bar(desc=title, initial=progress.batch, total=len(batches), shown=shown) as bar:
            while progress.batch < len(batches):
                if self.stop_signal or (max_steps is not None and progress.step >= max_steps):
                    return False
                # A snapshot is written only once the next step has shown that its weights still work.
                mid_round = self.rounds and self.rounds.steps
                snapshot = self.snapshot() if self.save_due and not mid_round else None
                done = (progress.epoch + progress.batch / len(batches)) / self.settings.epochs
                loss = self.step(batches[progress.batch], done)
                if snapshot is not None and loss < progress.loss_limit:
                    self.save(snapshot)
                if progress.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
                    raise self.diverged(f"{progress.skips_in_a_row} steps in a row were not finite")
                epoch_over = progress.batch == len(batches)
                if self.rounds and (self.rounds.steps == self.settings.sync_every or epoch_over):
                    self.merge(self.rounds)
                self.watchdog.progress()
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.update()
        return True

    def step(self, batch: Any, done: float) -> float:
        """One update. Returns the mean loss over the workers, or NaN if the step was skipped."""
        started, progress = time.perf_counter(), self.progress
        rate = self.recipe.rate(batch, done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.zero_grad()
        loss = self.recipe.loss(self.model, batch)
        loss.objective.backward()
        norm = fusedrnn.optim.clip_grad_norm_(self.model.parameters(), self.settings.clip_norm or math.inf)
        finite = loss.objective.isfinite() & norm.isfinite()
        own_total = loss.total.where(finite, math.nan).item()  # the step's one wait for the device

        results = self.gather_losses(own_total, loss.units)
        healthy = [(total, units) for total, units in results if math.isfinite(total)]
        if not self.rounds and len(healthy) < len(results):
            healthy, own_total = [], math.nan  # workers that share gradients skip together
        progress.step += 1
        progress.batch += 1
        progress.skips_in_a_row = 0 if healthy else progress.skips_in_a_row + 1

        if math.isfinite(own_total):
            self.optimizer.step()
        else:
            self.recipe.reset_carried_state()
        if self.rounds:
            self.rounds.add(own_total, loss.units)
        elif healthy:
            self.recipe.after_update(progress.step)

        if healthy:
            mean = sum(total for total, _ in healthy) / sum(units for _, units in healthy)
            if progress.loss_limit == math.inf:
                progress.loss_limit = EXPLOSION * max(mean, 1.0)
        else:
            mean = math.nan
            self.log(f"step {progress.step}: skipped, as the loss or its gradient is not finite")
        self.record("train", loss=mean, lr=rate)
        if self.warm:
            self.units += sum(units for _, units in results)
            self.seconds += time.perf_counter() - started
        self.warm = True
        return mean

    def gather_losses(self, total: float, units: int) -> list[tuple[float, float]]:
        """Returns every worker's (total, units). The same message settles whether all stop, and all save."""
        due = time.monotonic() - self.saved_at >= 60 * self.settings.checkpoint_minutes
        messages = self.workers.all_gather([total, units, max(self.signals, default=0), due])
        totals, counts, signals, dues = zip(*messages, strict=True)
        self.stop_signal, self.save_due = int(max(signals)), any(dues)
        return list(zip(totals, counts, strict=True))

    def merge(self, rounds: Rounds) -> None:
        losses = [loss for (loss,) in self.workers.all_gather([rounds.loss])]
        why = "" if rounds.merged_before else "; the first round keeps the best alone"
        kept = rounds.merge()
        for rank, loss in enumerate(losses):
            if rank not in kept:
                self.log(f"step {self.progress.step}: worker {rank} left out, with loss {loss:.4g}{why}")
        if self.workers.rank not in kept:  # this worker's momentum belongs to the weights that were dropped
            self.optimizer.state.clear()
            self.recipe.reset_carried_state()
        if kept:
            self.recipe.after_update(self.progress.step)

    def end_epoch(self) -> None:
        loss = self.validate()
        self.log(fusedrnn.report(self.recipe.model, self.optimizer))
        if note := self.recipe.end_epoch(loss, self.optimizer):
            self.log(note)
        if math.isfinite(loss) and self.exploded(loss):
            raise self.diverged("the weights have exploded")
        self.recipe.reset_carried_state()
        self.safeguards.begin_epoch()
        self.progress.epoch += 1
        self.progress.batch = 0
        if math.isfinite(loss):
            self.save(self.snapshot())
        elif self.progress.epoch == self.settings.epochs:
            raise self.diverged("the validation loss is not finite")
        self.draw(last=self.progress.epoch == self.settings.epochs)

    def stop(self) -> int:
        """Leave in mid-run, on a signal or at `--max-steps`, without moving the schedule."""
        progress = self.progress
        if self.rounds:
            self.rounds.pause()
        unscored = not self.stop_signal and progress.validated_step != progress.step
        loss = self.validate() if unscored else math.nan
        if unscored and not math.isfinite(loss):
            raise self.diverged("the validation loss is not finite")
        snapshot = self.snapshot()
        if not (self.stop_signal and progress.skips_in_a_row) and not self.exploded(loss):
            self.save(snapshot)
        elif self.stop_signal:
            self.log("the weights have exploded or are not finite, so the checkpoint stays as it was")
        else:
            raise self.diverged("the weights have exploded")
        self.draw(last=True)
        cause = signal.Signals(self.stop_signal).name if self.stop_signal else "--max-steps"
        self.log(f"stopped by {cause} after step {progress.step}; --resume goes on")
        return 128 + self.stop_signal if self.stop_signal else 0

    def validate(self) -> float:
        progress = self.progress
        own = self.recipe.evaluate(self.corpus.valid, self.watchdog.progress)
        # All workers use the first one's scores, or machines that round differently could decide differently.
        scores = self.workers.from_first(lambda: own)
        saturation = self.recipe.saturation()
        by_name = self.safeguards.shares() | ({"saturation": saturation} if saturation else {})
        self.record("valid", **scores, **by_name)
        line = ", ".join(f"{name} {value:.5g}" for name, value in scores.items())
        if self.units:
            line += f"; trained on {self.units / self.seconds:,.0f} {self.recipe.unit} a second"
        self.log(f"epoch {progress.epoch + 1}, step {progress.step}: valid {line}")
        if saturation:
            self.log("saturation: " + ", ".join(f"{name} {value:.3f}" for name, value in saturation.items()))
        self.units, self.seconds = 0.0, 0.0
        if math.isfinite(scores["loss"]):
            progress.validated_step = progress.step
        if scores["loss"] < progress.best_loss:
            progress.best_loss = scores["loss"]
            best = self.model_file(self.recipe.scored_model())
            self.workers.from_first(lambda: self.folder.write(BEST, to_bytes(best)))
        return scores["loss"]

    @torch.no_grad()
    def exploded(self, valid_loss: float) -> bool:
        """Whether the weights are past saving. This may overwrite the recipe's carried state.

        A high validation loss may only mean overfitting, so a batch of training data decides.
        """
        recipe, limit = self.recipe, self.progress.loss_limit
        if valid_loss < limit and recipe.scored_model() is recipe.model:
            return False
        loss = recipe.loss(recipe.model.eval(), self.batches()[0])
        recipe.model.train()
        return self.workers.from_first(lambda: not loss.total.item() / loss.units < limit)

    def diverged(self, cause: str) -> RunFailed:
        self.log(fusedrnn.report(self.recipe.model, self.optimizer))
        self.draw(last=True)
        # torchrun ends all workers when one exits, so they wait here until the report is written.
        self.workers.all_gather([0])
        return RunFailed(
            f"training diverged at step {self.progress.step}: {cause}. {self.folder.path / CHECKPOINT} "
            "is the last good state; try --resume with a lower --lr"
        )

    def draw(self, last: bool) -> None:
        def write() -> None:
            due = last or time.monotonic() - self.drawn_at >= PICTURE_SECONDS
            if due and self.settings.plot and importlib.util.find_spec("matplotlib"):
                title = f"{self.recipe.name}, preset {self.settings.preset}"
                self.folder.write("progress.png", plot.draw(self.folder.metrics(), title))
                self.drawn_at = time.monotonic()

        self.watchdog.progress(COMPILE_SECONDS)  # matplotlib may first have to list the fonts
        self.workers.from_first(write)
        self.watchdog.progress()

    def batches(self) -> Sequence[Any]:
        workers = self.workers
        return self.recipe.batches(self.corpus.train, self.progress.epoch, workers.rank, workers.size)

    def log_header(self) -> None:
        size = sum(weight.numel() for weight in self.model.parameters())
        place = str(self.workers.device)
        if self.workers.size > 1:
            place += f", {self.workers.size} workers with --sync {self.settings.sync}"
        self.log(f"{self.recipe.name}, preset {self.settings.preset}: {size:,} parameters on {place}")
        if self.corpus.summary:
            self.log(self.corpus.summary)
        for label, choice in self.recipe.backends(self.batches()[0]).items():
            self.log(f"back end of {label}: {choice}")
        self.log(f"writing to {self.folder.path}, from step {self.progress.step}")

    def log(self, text: str) -> None:
        if self.workers.rank == 0:
            log(text)

    def record(self, split: str, **numbers: Any) -> None:
        if self.workers.rank == 0:
            place = {"step": self.progress.step, "epoch": self.progress.epoch + 1, "split": split}
            self.folder.record(place | numbers)

    def model_file(self, model: torch.nn.Module) -> dict[str, Any]:
        """The contents of best.pt: all that `eval` and the other commands need of a run."""
        return {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe.name,
            "settings": dataclasses.asdict(self.settings),
            "facts": self.recipe.metadata,
            "step": self.progress.step,
            "model": model.state_dict(),
        }

    def snapshot(self) -> bytes:
        """The contents of a checkpoint on the first worker, and nothing on the others."""
        device = self.workers.device
        own = {"recipe": self.recipe.worker_state(), "random": {"cpu": torch.get_rng_state()}}
        if device.type != "cpu":
            own["random"][device.type] = torch.get_device_module(device).get_rng_state(device)
        if self.rounds:
            own |= {"rounds": self.rounds.state_dict(), "optimizer": self.optimizer.state_dict()}
        workers = [from_bytes(data) for data in self.workers.gather(to_bytes(own))]
        if self.workers.rank > 0:
            return b""
        state = {
            "fingerprint": self.corpus.fingerprint,
            "progress": dataclasses.asdict(self.progress),
            "optimizer": None if self.rounds else self.optimizer.state_dict(),
            "schedule": self.recipe.state_dict(),
            "workers": workers,
            "safeguards": self.safeguards.state_dict(),
            "metrics_bytes": self.folder.metrics_bytes(),
        }
        return to_bytes(self.model_file(self.recipe.model) | state)

    def save(self, snapshot: bytes) -> None:
        self.workers.from_first(lambda: self.folder.write(CHECKPOINT, snapshot))
        self.saved_at, self.save_due = time.monotonic(), False
        self.watchdog.progress()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        device, own = self.workers.device, checkpoint["workers"][self.workers.rank]
        self.progress = Progress(**checkpoint["progress"])
        self.recipe.model.load_state_dict(checkpoint["model"])
        self.recipe.load_state(checkpoint["schedule"], own["recipe"])
        self.optimizer.load_state_dict((own if self.rounds else checkpoint)["optimizer"])
        self.safeguards.load_state_dict(checkpoint["safeguards"])
        if self.rounds:
            self.rounds.load_state_dict(own["rounds"])
        torch.set_rng_state(own["random"]["cpu"])
        if device.type != "cpu" and device.type in own["random"]:
            torch.get_device_module(device).set_rng_state(own["random"][device.type], device)
