"""Triton kernels for any cell, generated from its `fusedrnn.records.loops.Loop`.

`schedule` divides a step among the programs, `plan` picks the tiles, `source` prints the kernel, and
`launch` runs it. The barrier, the products and the launch modes are those of `kernels.runtime`.
"""

import functools

from fusedrnn.kernels.runtime.matmul import torch_matmul as matmul
from fusedrnn.kernels.scan import launch

# A step uses TF32 only where its own loop would.
run_loop = functools.partial(launch.run, "matmul")
problem_of = functools.partial(launch.problem_of, "matmul")

__all__ = ["matmul", "problem_of", "run_loop"]
