"""Failures that the command reports in words, without a traceback."""


class UserError(Exception):
    """A mistake in the user's flags or files: one line on standard error, and exit status 2."""


class RunFailed(Exception):
    """Training cannot go on, though nothing was wrong with the request: one line, and exit status 1."""
