"""The one host path of every recurrence. docs/contributing.md follows a call through it."""

from fusedrnn.ops.scan.op import ScanFunction

__all__ = ["ScanFunction"]
