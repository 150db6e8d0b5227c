"""An earlier commit's files, for the scripts that measure this checkout beside it."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def files_at(commit, *paths):
    """Yields a temporary folder that holds these paths of that commit."""
    archive = subprocess.check_output(["git", "archive", "--end-of-options", commit, *paths], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder
