"""A digest of the files that CPU kernels are compiled from. `import fusedrnn` takes it, without Numba."""

import hashlib
from pathlib import Path


def digest() -> str | None:
    """None if the package came without its sources, as in a frozen program.

    Kernels call into any file of `fusedrnn.cpu`. They take constants from `records`, and one
    from the transducer's reference.
    """
    cpu_folder = Path(__file__).parent
    package = cpu_folder.parent
    found = *cpu_folder.rglob("*.py"), *package.glob("records/*.py"), package / "reference" / "rnnt.py"
    paths = sorted(filter(Path.is_file, found))  # an editor's lock file is a link to nothing
    if cpu_folder / "sources.py" not in paths:
        return None
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


AT_IMPORT = digest()
