"""The subcommands of `fusedrnn` that train a model or use a trained one."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fusedrnn.trainer.errors import UserError
from fusedrnn.trainer.loop import Trainer
from fusedrnn.trainer.recipe import Recipe
from fusedrnn.trainer.recipes.ctc import CTC
from fusedrnn.trainer.recipes.frames import FrameClassification
from fusedrnn.trainer.recipes.lm import LanguageModelling
from fusedrnn.trainer.recipes.transducer import Transcription
from fusedrnn.trainer.run_folder import RunFolder, read_model, to_json
from fusedrnn.trainer.settings import add_flags, count, non_negative, settle, whole
from fusedrnn.trainer.speech.transcriber import Transcriber
from fusedrnn.trainer.workers import choose_device, joined

RECIPES: dict[str, type[Recipe]] = {
    recipe.name: recipe for recipe in (LanguageModelling, FrameClassification, Transcription, CTC)
}


def train(arguments: argparse.Namespace) -> int:
    kind = RECIPES[arguments.recipe]
    folder = RunFolder(arguments.out)
    with joined(choose_device(arguments.device)) as workers, contextlib.closing(folder):
        checkpoint = workers.from_first(lambda: folder.open(arguments.resume))
        if checkpoint and checkpoint["recipe"] != kind.name:
            raise UserError(f"{folder.path} holds a {checkpoint['recipe']} run, not {kind.name}")
        if checkpoint and (size := len(checkpoint["workers"])) != workers.size:
            raise UserError(f"{folder.path} had {size} worker(s), and cannot resume with {workers.size}")
        saved = checkpoint and checkpoint["settings"]
        settings = settle(kind.settings_type, kind.presets, vars(arguments), saved)

        corpus = kind.read_corpus(settings, workers.size)
        if checkpoint and checkpoint["fingerprint"] != corpus.fingerprint:
            raise UserError(f"{folder.path} was trained on other data, and cannot resume with this")
        if workers.from_first(lambda: corpus.fingerprint) != corpus.fingerprint:
            raise UserError(f"worker {workers.rank} has read other data than worker 0")

        torch.manual_seed(settings.seed)  # every worker starts from the same weights
        recipe = kind(settings, corpus.metadata, workers.device)
        if not checkpoint:
            recipe.initialise()
        torch.manual_seed(settings.seed + 1 + workers.rank)  # but each draws its own dropout masks
        return Trainer(recipe, corpus, folder, workers).run(checkpoint, arguments.max_steps)


def load_trained(run: Path, device: str | None, wanted: type = Recipe) -> tuple[Path, Any]:
    """The file that `run` stands for, and its recipe with the trained model loaded."""
    path, saved = read_model(run)
    kind = RECIPES.get(saved["recipe"])
    if kind is None or not issubclass(kind, wanted):
        raise UserError(f"{path} holds a {saved['recipe']} model, which this command cannot use")
    recipe = kind(kind.settings_type(**saved["settings"]), saved["facts"], choose_device(device))
    recipe.model.load_state_dict(saved["model"])
    return path, recipe


def evaluate(arguments: argparse.Namespace) -> int:
    path, recipe = load_trained(arguments.run, arguments.device)
    data = recipe.read_scored(arguments.data)
    print(f"scoring {path} on {arguments.data}")
    print(to_json(recipe.evaluate(data)))
    return 0


def generate(arguments: argparse.Namespace) -> int:
    _, recipe = load_trained(arguments.run, arguments.device, LanguageModelling)
    torch.manual_seed(arguments.seed)
    print(recipe.generate(arguments.prompt, arguments.words, arguments.temperature))
    return 0


def transcribe(arguments: argparse.Namespace) -> int:
    _, recipe = load_trained(arguments.run, arguments.device, Transcriber)
    for path in arguments.audio:
        print(recipe.transcribe(path), flush=True)
    return 0


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    """Add `train`, `eval`, `generate` and `transcribe` to the command's parser."""

    def add(group: Any, name: str, action: Callable[..., int], help: str | None) -> argparse.ArgumentParser:
        command = group.add_parser(name, help=help, description=help, allow_abbrev=False)
        command.set_defaults(action=action)
        command.add_argument("--device", help="cpu, cuda or cuda:N [a GPU, if there is one]")
        if action is not train:
            command.add_argument("run", type=Path, help="a run's folder, for its best model, or a .pt file")
        return command

    recipes = commands.add_parser("train", help="Train a model.").add_subparsers(dest="recipe", required=True)
    for name, kind in RECIPES.items():
        command = add(recipes, name, train, kind.__doc__)
        command.add_argument("--out", type=Path, default=f"runs/{name}", help="run folder [%(default)s]")
        command.add_argument("--resume", action="store_true", help="go on from its checkpoint, if it has one")
        command.add_argument("--max-steps", type=count, metavar="N", help="validate, save and stop at step N")
        add_flags(command, kind.settings_type, kind.presets)

    command = add(commands, "eval", evaluate, "Score a trained model. The last line printed is JSON.")
    command.add_argument("--data", type=Path, required=True, help="what to score it on")

    command = add(commands, "generate", generate, "Continue a text with a language model.")
    command.add_argument("prompt", help="the text to start from")
    command.add_argument("--words", type=count, default=50, help="tokens to add [%(default)s]")
    command.add_argument("--temperature", type=non_negative, default=1.0, help="0 takes the likeliest token")
    command.add_argument("--seed", type=whole, default=0, help="another seed gives another text")

    command = add(commands, "transcribe", transcribe, "Print a line of text for each recording.")
    command.add_argument("audio", nargs="+", help="WAV or FLAC files, at the run's sample rate")
