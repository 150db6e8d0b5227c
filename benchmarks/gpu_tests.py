"""A pytest plugin that keeps only the tests that use a GPU, with the barriers and `auto` first.

python -m pytest -p benchmarks.gpu_tests
"""

WHOLE = "tests/lstm/test_barriers.py::", "tests/dispatch/"


def pytest_collection_modifyitems(items):
    whole = [item for prefix in WHOLE for item in items if item.nodeid.startswith(prefix)]
    others = [item for item in items if "triton" in item.nodeid and not item.nodeid.startswith(WHOLE)]
    items[:] = whole + others
