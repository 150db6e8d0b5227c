"""A digest of the files that CPU kernels are compiled from. `import fusedrnn` takes it, without Numba."""

import hashlib
from pathlib import Path


def digest() -> str:
    """Kernels call into any file of `fusedrnn.cpu`, and take constants from the top of the package."""
    cpu_folder = Path(__file__).parent
    paths = sorted([*cpu_folder.rglob("*.py"), *cpu_folder.parent.glob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


AT_IMPORT = digest()
