"""An earlier commit's package, for the scripts that measure this checkout beside it."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def package_at(commit):
    """Yields a temporary folder that holds that commit's `fusedrnn`."""
    archive = subprocess.check_output(["git", "archive", "--end-of-options", commit, "fusedrnn"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder
