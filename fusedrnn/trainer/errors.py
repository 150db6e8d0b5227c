"""Failures that the command reports in words, without a traceback."""


class UserError(Exception):
    """A mistake in the user's flags or files: one line on standard error, and exit status 2."""

    def __init__(self, text: str, origin: str = "") -> None:
        """`origin` is the place of the mistake, such as "train.csv, line 7"."""
        super().__init__(" ".join((f"{origin}: {text}" if origin else text).splitlines()))


class RunFailed(Exception):
    """Training cannot go on, though nothing was wrong with the request: one line, and exit status 1."""
