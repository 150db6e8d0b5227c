import pytest

from tests.trainer.runs import write_corpus


@pytest.fixture
def data(tmp_path):
    return write_corpus(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
