"""The `cpu` back end: Numba kernels, behind launchers with the same names as in `fusedrnn.kernels`."""

from fusedrnn.cpu import sources as sources  # its digest must be as old as the modules that are loaded
