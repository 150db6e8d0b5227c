"""From results files to the docs' tables. Every number here is made up."""

import pytest
import torch

from benchmarks import machine, report, results_file

pytest.importorskip("matplotlib")


def row(work, ms, peers, **rest):
    peers = {name: {"ms": time, "peak_mb": 20.0} for name, time in peers.items()}
    usual = {
        "file": "test_lstm",
        "precision": "float32",
        "backend": "cpu",
        "headline": False,
        "peak_mb": 10.0,
    }
    return usual | {"work": work, "ms": ms, "peers": peers} | rest


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/benchmarks.md").write_text("Above\n<!-- results -->\nstale\n<!-- /results -->\nBelow\n")
    (tmp_path / "README.md").write_text("Above\n<!-- headline -->\n<!-- /headline -->\nBelow\n")
    return tmp_path


def record(root, monkeypatch, setup, rows, failed=()):
    monkeypatch.setattr(machine, "hardware", lambda device: ("Some CPU (R)", setup))
    results_file.save(root / "results", torch.device("cpu"), rows=rows, failed=list(failed))


def test_the_tables_show_wins_losses_and_hardware(root, monkeypatch):
    won = row("won", 2.0, {"stock": 5.0}, headline=True, gigaflops=50.0, peak_gigaflops=200)
    record(root, monkeypatch, "AVX512", [won, row("lost", 4.0, {"loop": 8.0, "stock": 3.0})], ["test_broken"])
    record(root, monkeypatch, "held to AVX2", [won | {"ms": 4.0}])
    assert [path.name for path in (root / "results").iterdir()] == ["some-cpu-r.json"]
    report.write(root / "results", root)

    page, readme = ((root / name).read_text(encoding="utf-8") for name in ("docs/benchmarks.md", "README.md"))
    assert all(text.startswith("Above\n") and text.endswith("Below\n") for text in (page, readme))
    assert "stale" not in page and "`test_broken`" in page and "## Some CPU (R) (held to AVX2)" in page
    assert "| won | cpu | 2 | 10 | 25% | stock | 5 | 20 | 2.50× |" in page
    assert "| lost | cpu | stock | 0.75× |" in page.partition("Where a peer is faster")[2]
    assert (
        "| won | stock | **2.5×** |\n| lost | stock | **0.8×** |" in readme
        and "Some CPU (R) (AVX512)" in readme
    )
    assert "a peer is faster in 1." in readme and "held to" not in readme
    assert (root / "docs" / report.CHART).read_bytes().startswith(b"\x89PNG")


def test_the_chart_has_a_sorted_panel_for_each_family():
    rows = [row(name, ms, {"stock": 4.0}) for name, ms in (("slow", 4.0), ("fast", 1.0))]
    figure = report.chart({"run": {"rows": [*rows, row("cell", 1.0, {"loop": 2.0}, file="test_cells")]}})
    shown = {axes.get_title(): [x.get_text() for x in axes.get_yticklabels()] for axes in figure.axes}
    assert list(shown.items()) == [("Cells", ["cell"]), ("LSTM", ["fast", "slow"])]


def test_every_file_of_benchmarks_has_a_family():
    files = {path.stem for path in (report.ROOT / "benchmarks").glob("test_*.py")}
    assert files == {name for names in report.FAMILIES.values() for name in names}


def test_a_run_of_the_sweep_alone_is_shown(root, monkeypatch):
    record(root, monkeypatch, "AVX512", [row("won", 2.0, {"stock": 5.0})])
    record(root, monkeypatch, "held to AVX2", [])
    sweep = {"cases": 40, "worst_case": "a tiny RNN", "worst": 0.971, "median": 1.5}
    results_file.save(root / "results", torch.device("cpu"), sweep=sweep)
    report.write(root / "results", root)
    held = (root / "docs/benchmarks.md").read_text(encoding="utf-8").partition("(held to AVX2)")[2]
    assert "median is 1.50× stock, and the worst 0.97× (a tiny RNN)" in held


def test_what_a_gpu_run_lacks_is_shown(root, monkeypatch):
    alone = row("alone", 3.0, {}, headline=True, failed_peers={"torchaudio": "ImportError"})
    record(root, monkeypatch, "CUDA", [row("won", 2.0, {"stock": 5.0}, warnings=["a slower path"]), alone])
    parts = {"check": "passed", "tests": "did not finish", "test_counts": {"passed": 7, "out of time": 2}}
    results_file.save(root / "results", torch.device("cpu"), out_of_time=["test_late"], **parts)
    report.write(root / "results", root)

    page = (root / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert "| alone | cpu | 3 | 10 |  | torchaudio |  |  | not timed |" in page
    assert "`fusedrnn check` passed." in page and "The GPU tests did not finish." in page
    assert "7 passed, 2 out of time" in page and "`test_late`" in page and "In won: a slower path" in page


def test_nothing_is_written_without_results_or_markers(root, monkeypatch):
    with pytest.raises(SystemExit, match="holds no results"):
        report.write(root / "results", root)
    record(root, monkeypatch, "AVX2", [row("won", 2.0, {"stock": 5.0})])
    (root / "README.md").write_text("No markers")
    with pytest.raises(SystemExit, match="README.md needs the markers"):
        report.write(root / "results", root)
    assert "stale" in (root / "docs/benchmarks.md").read_text()
