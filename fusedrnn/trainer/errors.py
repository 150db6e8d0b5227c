"""Failures that the command reports in words, without a traceback."""


class UserError(Exception):
    """A mistake in the user's flags or files: one line on standard error, and exit status 2."""
