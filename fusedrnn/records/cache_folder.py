"""Where fusedrnn keeps what it has worked out on this machine."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$FUSEDRNN_CACHE`, or else `fusedrnn` in the user's cache folder. It may not exist yet."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FUSEDRNN_CACHE") or Path(caches, "fusedrnn"))
