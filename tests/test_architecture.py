"""The rules of the package's layout, which docs/contributing.md states."""

import ast
import graphlib
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn import torch_compat
from fusedrnn.ops import options
from tests.helpers.child import in_child

PACKAGE = Path(fusedrnn.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
LEVELS = [
    {"cli"},
    {"trainer"},
    {"optim"},
    {"nn", "cells"},
    {"ops"},
    {"dispatch", "compiler"},
    {"kernels", "cpu"},
    {"reference"},
    {"records"},
]


def imported_by(path):
    """The package's modules that a file imports as it loads."""
    for node in ast.parse(SOURCES[path]).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fusedrnn"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


def test_imports_point_down():
    level = {folder: index for index, folders in enumerate(LEVELS) for folder in folders}
    upward = [
        f"{path} imports {'.'.join(parts)}"
        for path in SOURCES
        for parts in imported_by(path)
        if path.parts[0] in level and parts[0] in level
        if parts[0] != path.parts[0] and level[parts[0]] <= level[path.parts[0]]
    ]
    assert upward == []


def test_imports_form_no_cycle():
    def module_of(parts):
        """The file that an imported name comes from."""
        for stop in (len(parts), len(parts) - 1):
            for path in (Path(*parts[:stop]) / "__init__.py", Path(*parts[:stop], "_").parent):
                if path in SOURCES or (path.name and (path := path.with_suffix(".py")) in SOURCES):
                    return path

    graph = {path: {module_of(parts) for parts in imported_by(path)} - {path} for path in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)


def test_the_runtimes_import_no_cell():
    runtimes = [path for path in SOURCES if "runtime" in path.parts]
    assert (
        runtimes
        and [path for path in runtimes for parts in imported_by(path) if "lstm" in "".join(parts)] == []
    )


def test_only_one_file_uses_private_names_of_pytorch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|^from torch\S* import .*\b_[a-z]|\._flat_weights", re.M)
    assert [str(path) for path, text in SOURCES.items() if private.search(text)] == ["torch_compat.py"]


def train_without(prefixes):
    """Train as if PyTorch had lost each private name that has one of these in its path."""
    resolve_name = pkgutil.resolve_name

    def lost(path):
        if any(prefix in path for prefix in prefixes):
            raise AttributeError(path)
        return resolve_name(path)

    with mock.patch.object(pkgutil, "resolve_name", lost):
        importlib.reload(torch_compat)
    torch.manual_seed(0)
    module = fusedrnn.LSTM(3, 5, clip_threshold=0.1)
    try:
        module(torch.randn(4, 2, 3))[0].sum().backward()
    except RuntimeError as error:
        return str(error)
    fusedrnn.optim.clip_grad_value_(module.parameters(), 0.5)
    return [module.weight_hh_l0.grad.tolist(), module.clip_stats(reset=True), module.clip_stats()]


def with_and_without_private_names():
    for_speed = [
        "_AutoDispatchBelow",
        "keep_graph",
        "is_legacy",
        "_disable_dynamo",
        "_foreach",
        "cudnn",
        "_flat",
        "_dispatch_stack",
        "_hooks",
    ]
    return [train_without(prefixes) for prefixes in ([], for_speed, ["torch"])]


def test_losing_a_private_name_costs_speed_or_gives_a_message():
    usual, slower, without_any = in_child(with_and_without_private_names)
    assert slower == usual
    assert re.search(r"fusedrnn needs torch\._C\.\w+, which torch .* lacks", without_any)


@pytest.mark.parametrize(
    "kind", [fusedrnn.LSTM, fusedrnn.GRU, fusedrnn.RNN, fusedrnn.LSTMCell, fusedrnn.Embedding]
)
def test_every_keyword_of_a_module_is_in_the_table_of_options(kind):
    parameters = inspect.signature(kind.__init__).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    assert keywords == {name: options.DEFAULTS[name] for name in kind._option_names}


def test_a_new_option_rules_out_pytorchs_op_and_shows_in_repr(monkeypatch):
    module, input = fusedrnn.LSTM(3, 5), torch.randn(4, 2, 3)
    monkeypatch.setitem(options.OPTIONS, "novelty", options.Option(0))
    module._option_names, module.novelty = (*module._option_names, "novelty"), 1
    assert repr(module) == "LSTM(3, 5, novelty=1)"
    with fusedrnn.use_backend("native"), pytest.raises(fusedrnn.BackendError, match="has no novelty"):
        module(input)
