"""Triton kernels for any cell, generated from its `fusedrnn.records.loops.Loop`.

`schedule` divides a step among the programs, `plan` picks the tiles, `source` prints the kernel, and
`launch` runs it. The barrier, the products and the launch modes are those of `kernels.runtime`.
"""

from fusedrnn.kernels.runtime.matmul import matmul
from fusedrnn.kernels.scan.launch import problem_of, run_loop

__all__ = ["matmul", "problem_of", "run_loop"]
