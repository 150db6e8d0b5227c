"""The CPU kernels' cache on disk can save time, and can do nothing else."""

import logging
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import numba
import pytest
import torch

import fusedrnn
from fusedrnn.cpu import sources
from fusedrnn.cpu.runtime import code_cache
from tests.helpers.child import in_child, result_of, start_child


@pytest.fixture
def compile(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path))
    return mock.Mock(return_value=b"machine code" * 10)


DAMAGE = {
    "emptied": lambda stored: b"",
    "cut": lambda stored: stored[:-1],
    "altered": lambda stored: stored.replace(b"code", b"cods", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again(compile, tmp_path, damage):
    assert code_cache.cached("kernel", compile) == code_cache.cached("kernel", compile)
    assert compile.call_count == 1
    (path,) = tmp_path.rglob("kernel")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [code_cache.cached("kernel", compile) for _ in range(2)] == [compile.return_value] * 2
    assert compile.call_count == 2


def test_another_kernels_file_is_not_taken(compile, tmp_path):
    code_cache.cached("kernel", compile)
    (path,) = tmp_path.rglob("kernel")
    shutil.copy(path, path.with_name("other"))
    assert code_cache.cached("other", lambda: b"its own") == b"its own"


def test_a_folder_that_cannot_be_written(compile, monkeypatch):
    monkeypatch.setenv("FUSEDRNN_CACHE", os.devnull)
    assert code_cache.cached("kernel", compile) == compile.return_value


@pytest.mark.parametrize("setting", ["PROCESSOR", "FEATURES", "TILE"])
def test_code_for_another_processor_is_kept_apart(compile, monkeypatch, setting):
    code_cache.cached("kernel", compile)
    monkeypatch.setattr(code_cache, setting, "another")
    assert code_cache.cached("kernel", lambda: b"its own") == b"its own"


@pytest.mark.parametrize(
    ("setting", "shared"),
    [
        ("BOUNDSCHECK", False),
        ("LOOP_VECTORIZE", False),
        ("SLP_VECTORIZE", False),
        ("DEBUGINFO_DEFAULT", False),
        ("OPT", False),
        ("NUMBA_NUM_THREADS", True),
    ],
)
def test_code_is_kept_apart_by_numbas_settings(compile, monkeypatch, setting, shared):
    code_cache.cached("kernel", compile)
    monkeypatch.setattr(numba.config, setting, "another")
    code_cache.cached("kernel", compile)
    assert compile.call_count == (1 if shared else 2)


def folders_before_and_after_a_setting_is_made():
    before = code_cache._folder().name
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    return before, code_cache._folder().name


def test_a_setting_that_is_made_after_numba_was_imported():
    before, after = in_child(folders_before_and_after_a_setting_is_made)
    assert before == code_cache._folder().name != after


def test_the_key_follows_every_source_of_a_kernel(tmp_path, monkeypatch):
    package = shutil.copytree(
        Path(fusedrnn.__file__).parent, tmp_path / "fusedrnn", ignore=lambda *_: ["__pycache__"]
    )
    monkeypatch.setattr(sources, "__file__", str(package / "cpu" / "sources.py"))
    for source in [
        *(package / "cpu").rglob("*.py"),
        package / "records" / "optimizer_table.py",
        package / "reference" / "rnnt.py",
    ]:
        before = sources.digest()
        source.write_text(source.read_text() + "\n")
        assert sources.digest() != before, source


def test_a_package_without_its_sources_stores_nothing(compile, monkeypatch, tmp_path):
    monkeypatch.setattr(
        sources, "__file__", str(tmp_path / "program.zip" / "fusedrnn" / "cpu" / "sources.py")
    )
    monkeypatch.setattr(sources, "AT_IMPORT", sources.digest())
    code_cache.cached("kernel", compile)
    assert code_cache.cached("kernel", lambda: b"of a later version") == b"of a later version"


def test_an_editors_lock_file_is_no_source(monkeypatch, tmp_path):
    (tmp_path / "cpu").mkdir()
    (path := tmp_path / "cpu" / "sources.py").touch()
    monkeypatch.setattr(sources, "__file__", str(path))
    before = sources.digest()
    path.with_name(".#sources.py").symlink_to("nothing")
    assert sources.digest() == before is not None


def test_a_file_system_with_no_locks(compile, monkeypatch):
    monkeypatch.setattr(code_cache.filelock, "FileLock", mock.Mock(side_effect=NotImplementedError))
    assert code_cache.cached("kernel", compile) == code_cache.cached("kernel", compile)
    assert compile.call_count == 1


def test_an_upgrade_under_a_running_program_neither_reads_nor_writes(compile, monkeypatch, tmp_path):
    code_cache.cached("kernel", compile)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(sources, "digest", lambda: "newer")
    assert code_cache.cached("kernel", lambda: b"of mixed versions") == b"of mixed versions"
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


def test_one_line_says_why_a_first_call_waits(compile, caplog):
    code_cache._announce.cache_clear()
    with caplog.at_level(logging.WARNING, "fusedrnn"):
        code_cache.cached("first", compile), code_cache.cached("second", compile)
        code_cache._announce.cache_clear()
        code_cache.cached("first", compile)
    assert ["compiling its CPU kernels" in message for message in caplog.messages] == [True]


def embedding_gradient():
    table = fusedrnn.Embedding(9, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            table(torch.arange(90) % 9).sum().backward()
    assert table.weight.grad.eq(20).all()
    return [str(each.message) for each in caught]


def test_two_processes_that_start_cold_compile_each_kernel_once(tmp_path):
    children = [start_child(compilations, env={"NUMBA_CACHE_DIR": str(tmp_path)}) for _ in range(2)]
    found = [name for child in children for name in result_of(child)]
    assert "microkernels" in found and len(found) == len(set(found)) > 1


def compilations():
    names, cached = [], code_cache.cached
    with mock.patch.object(
        code_cache, "cached", lambda name, compile: cached(name, lambda: names.append(name) or compile())
    ):
        assert embedding_gradient() == []
    return names


def test_numba_turned_off_gives_one_warning():
    (warning,) = in_child(embedding_gradient, env={"NUMBA_DISABLE_JIT": "1"})
    assert "slower path" in warning and "NUMBA_DISABLE_JIT" in warning
