"""Compiled cells on a CPU: one `engine` for all of them, which calls the `row_work` emitted for each."""

from fusedrnn.cpu.runtime.matmul import matmul
from fusedrnn.cpu.scan.launch import run_loop

__all__ = ["matmul", "run_loop"]
