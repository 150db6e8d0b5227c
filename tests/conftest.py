import os

import pytest
import torch

# Triton reads this as each kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FUSEDRNN_BACKEND", None)
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # the same code, compiled sooner

# Parallel workers already fill the cores, and OpenMP threads that spin would starve one another.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

torch.backends.cudnn.allow_tf32 = False  # tests of values need all of float32
pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
