"""Runs a step's Python at every call, and notes its PyTorch calls without running them. See `record`."""
