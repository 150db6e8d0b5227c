"""Triton kernels and their launchers. No autograd, no modules."""
