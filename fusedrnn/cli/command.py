"""The `fusedrnn` command: its parser, and the exit status and message for each kind of failure."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import fusedrnn
from fusedrnn import torch_compat
from fusedrnn.cli.check import check
from fusedrnn.trainer.command import add_commands
from fusedrnn.trainer.errors import RunFailed, UserError
from fusedrnn.trainer.log import log

# How PyTorch reports a failure of C++'s allocator, and sizes that do not fit in 64 bits.
_TOO_LARGE = ("std::bad_alloc", "size calculation overflowed", "Overflow when unpacking long")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def make_parser() -> argparse.ArgumentParser:
    """Each subcommand sets `action`, which takes the parsed arguments and returns the exit status."""
    parser = _Parser(prog="fusedrnn", description=fusedrnn.__doc__)
    parser.add_argument("--version", action="version", version=fusedrnn.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    add_commands(commands)
    help = "Run every kernel against the reference, and time it beside stock PyTorch."
    commands.add_parser("check", help=help, description=help).set_defaults(action=lambda _arguments: check())
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a word or a path may lie outside the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = make_parser().parse_args(argv)
        return arguments.action(arguments)
    except (UserError, RunFailed) as error:
        log(" ".join(["fusedrnn:", *str(error).splitlines()]), stderr=True)
        return 2 if isinstance(error, UserError) else 1
    except (RuntimeError, MemoryError, TypeError) as error:
        # The user can mend two of these: a named back end that cannot run, and too large a model.
        cause = str(error).partition("\n")[0]
        if torch_compat.is_out_of_memory(error) or any(wording in cause for wording in _TOO_LARGE):
            cause = f"out of memory; try a smaller model or --batch-size ({cause or 'MemoryError'})"
        elif not isinstance(error, fusedrnn.BackendError):
            raise
        log(f"fusedrnn: {cause}", stderr=True)
        return 2
    except KeyboardInterrupt:
        return 130
