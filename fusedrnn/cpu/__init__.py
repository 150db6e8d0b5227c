"""The launchers of `fusedrnn.kernels` again, compiled for the CPU by Numba."""
