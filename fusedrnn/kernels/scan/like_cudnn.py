"""The launchers for our own layers, which use TF32 when cuDNN would. Other cells follow `torch.matmul`."""

import functools

from fusedrnn.kernels.runtime.matmul import matmul
from fusedrnn.kernels.scan import launch

run_loop = functools.partial(launch.run, "cudnn")
problem_of = functools.partial(launch.problem_of, "cudnn")

__all__ = ["matmul", "problem_of", "run_loop"]
