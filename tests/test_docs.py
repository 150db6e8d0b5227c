"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex
import socket

import pytest
import torch

from fusedrnn.cli.command import make_parser
from tests.helpers.child import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    pattern = re.compile(f"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(name, code) for name, path in PAGES.items() for code in pattern.findall(path.read_text("utf-8"))]


@pytest.fixture
def as_only_worker(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    for name, value in {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "RANK": "0",
        "WORLD_SIZE": "1",
    }.items():
        monkeypatch.setenv(name, value)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("example", blocks("python"), ids=lambda example: example[0])
def test_python_example(example, tmp_path, monkeypatch, as_only_worker):
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r"^import (snntorch|norse)", example[1], re.MULTILINE):
        pytest.importorskip(name)
    exec(compile(example[1], example[0], "exec"), {"__name__": "__main__"})


def test_commands_parse():
    lines = "\n".join(code for _, code in blocks("sh")).replace("\\\n", " ")
    commands = re.findall(r"\bfusedrnn ((?:train|eval|generate|transcribe|check)\b.*)", lines)
    assert len(commands) > 5
    for command in commands:
        assert make_parser().parse_args(shlex.split(command, comments=True)).action


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[name].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_the_exploding_cell_trains_only_with_clipping(capsys):
    train = runpy.run_path(ROOT / "examples" / "exploding_cell.py")["train"]
    assert train(1.0)[-1] < 0.3
    assert not train(None)[-1] < 0.7
    assert re.search(r"clipped \d+\.\d%", capsys.readouterr().out)
