"""Settings as dataclass fields. Each field is also a flag, with its help and the values that it takes."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusedrnn.trainer.errors import UserError

Parser = Callable[[str], Any]


def _number(kind: Parser, wanted: str, accepts: Callable[[float], bool]) -> Parser:
    def parse(text: str) -> Any:
        try:
            if accepts(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


count = _number(int, "a whole number above zero", lambda value: 0 < value < 2**63)
whole = _number(int, "a whole number, zero or more", lambda value: 0 <= value < 2**63)
positive = _number(float, "a number above zero", lambda value: 0 < value < math.inf)
non_negative = _number(float, "a number, zero or more", lambda value: 0 <= value < math.inf)
fraction = _number(float, "a number from 0 up to but not including 1", lambda value: 0 <= value < 1)
factor = _number(float, "a number above 0 and at most 1", lambda value: 0 < value <= 1)


def or_none(parse: Parser) -> Parser:
    def parse_or_none(text: str) -> Any:
        try:
            return None if text.lower() == "none" else parse(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{error} ('none' turns it off)") from None

    return parse_or_none


limit = or_none(positive)


def absolute_path(text: str) -> str:
    """A run may be resumed from another working directory."""
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got ''")
    return str(Path(text).absolute())


def flag(default: Any, parse: Parser | tuple[str, ...], help: str, *, adjustable: bool = False) -> Any:
    """A field that is also a flag. `parse` is `bool`, a tuple of choices, or a function of the text.

    Only an `adjustable` setting may be given a new value with `--resume`.
    """
    options: dict[str, Any]
    if parse is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif isinstance(parse, tuple):
        options = {"choices": parse}
    else:
        options = {"type": parse, "metavar": "PATH" if parse is absolute_path else "X"}
    metadata = {"options": options, "help": help, "adjustable": adjustable}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the loop reads. A recipe subclasses this, and its presets override the defaults."""

    preset: str = flag("small", str, "a named set of defaults, which other flags override")
    epochs: int = flag(10, count, "passes over the training data", adjustable=True)
    batch_size: int = flag(32, count, "sequences in a step, on each worker")
    lr: float = flag(1.0, positive, "learning rate", adjustable=True)
    clip_norm: float | None = flag(None, limit, "limit on the gradient's norm", adjustable=True)
    seed: int = flag(0, whole, "seed of the initial weights, the batches and the dropout masks")
    sync: str = flag("gradients", ("gradients", "average"), "what workers exchange, under torchrun")
    sync_every: int = flag(50, count, "steps between merges, with --sync average")
    checkpoint_minutes: float = flag(10.0, positive, "time between checkpoints", adjustable=True)
    stall_timeout: float | None = flag(600.0, limit, "seconds of no progress that end a run", adjustable=True)
    plot: bool = flag(True, bool, "keep progress.png, if matplotlib is installed", adjustable=True)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings], presets: dict[str, dict]) -> None:
    """Flags that are not given stay out of the namespace, so that a preset or a checkpoint can fill them."""
    defaults = kind(**presets[kind.preset])
    for field in dataclasses.fields(kind):
        options = {"choices": list(presets)} if field.name == "preset" else field.metadata["options"]
        help = f"{field.metadata['help']} [{getattr(defaults, field.name)}]"
        parser.add_argument(flag_name(field.name), default=argparse.SUPPRESS, help=help, **options)


def settle(
    kind: type[Settings], presets: dict[str, dict], flags: dict[str, Any], saved: dict[str, Any] | None
) -> Settings:
    """The flags that were given, over the preset or over the `saved` settings of a run being resumed."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    given = {name: value for name, value in flags.items() if name in fields}
    if saved is None:
        return kind(**presets[given.get("preset", kind.preset)] | given)
    saved = dataclasses.asdict(kind(**saved))  # a setting that is newer than the run has its default
    for name, value in given.items():
        if value != saved[name] and not fields[name].metadata["adjustable"]:
            started = f"the run was started with {flag_name(name)} {saved[name]}"
            raise UserError(f"{started}, and cannot resume with {value}")
    return kind(**saved | given)
