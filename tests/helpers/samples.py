"""The sample inputs of PyTorch's own test suite."""

import importlib
from unittest import mock

import pytest


def pytorchs_tests(name):
    pytest.importorskip("expecttest")
    with mock.patch("torch.backends.disable_global_flags"):  # the import would freeze them for other tests
        return importlib.import_module(f"torch.testing._internal.{name}")
