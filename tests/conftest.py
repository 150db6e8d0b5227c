import gc
import os

import pytest
import torch

from fusedrnn.records.cache_folder import cache_folder

# Triton reads this as each kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FUSEDRNN_BACKEND", None)
os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # the same code, compiled sooner
# Tests that get a cache folder of their own still share the CPU kernels.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder()))

# Parallel workers already fill the cores, and OpenMP threads that spin would starve one another.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

torch.backends.cudnn.allow_tf32 = False  # tests of values need all of float32

# The quick tier leaves out these, and every test with "triton" in its name.
SLOW = (
    "drop_in/test_compile.py",
    "drop_in/test_import.py",
    "dispatch/test_autotune.py",
    "dispatch/test_self_check.py",
    "deployment/",
    "distributed/",
    "lstm/test_barriers.py",
    "lstm/test_compilation.py",
    "lstm/test_cpu_runtime.py",
    "speech/",
    "test_bare_machine.py",
    "test_benchmark_record.py",
    "test_cards.py",
    "test_cpu_cache.py",
    "test_docs.py",
    "trainer/",
)

pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _faster_interpreter():
    from tests.helpers.interpreter import faster_interpreter  # Triton must load after the settings above

    with faster_interpreter():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "triton" in item.name or any(part in item.nodeid for part in SLOW):
            item.add_marker(pytest.mark.slow)
    # The longest tests go first, so that no parallel worker is left waiting for them at the end.
    items.sort(key=lambda item: not item.name.startswith("test_kernels_compile_for"))


def pytest_collection_finish():
    # Triton's interpreter sets off the garbage collector often, which need not walk all that was imported.
    gc.freeze()
