"""The picture of a run, and the shares of clipped rows and limited steps that it shows."""

import sys
from unittest import mock

import pytest

from fusedrnn.cli.command import main
from fusedrnn.trainer import plot
from tests.trainer.runs import TINY, checkpoint, command, files, metrics, train

GUARDED = [*TINY, "--clip-threshold", 0.001, "--max-change", 0.1, "--global-max-change", 9]


def drawn(lines):
    """What `plot.draw` puts in its figure: the points of each curve, by panel and label."""
    figures = pytest.importorskip("matplotlib.figure")
    with mock.patch.object(figures.Figure, "savefig", autospec=True) as save:
        plot.draw(lines, "title")
    return {
        axes.get_ylabel(): {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in save.call_args.args[0].axes
    }


def test_a_run_keeps_a_picture_of_its_metrics(data, out):
    pytest.importorskip("matplotlib")
    train(data, out, *GUARDED, "--plot")
    assert files(out)["progress.png"].startswith(b"\x89PNG")
    valid, panels = metrics(out, "valid"), drawn(metrics(out))
    assert panels["loss"]["train"] == [[line["step"], line["loss"]] for line in metrics(out, "train")]
    for kind, label in {"clipped": "clipped rows", "limited": "limited steps"}.items():
        assert panels[label] == {name: [[x["step"], x[kind][name]] for x in valid] for name in valid[0][kind]}


def test_saturation_has_a_panel():
    lines = [{"step": 3, "split": "valid", "loss": 1.0, "saturation": {"layers.0": 0.4}}]
    assert drawn(lines)["saturation"] == {"layers.0": [[3, 0.4]]}


def test_gaps_and_empty_metrics_are_drawn():
    assert drawn([]) == {"loss": {"train": [], "valid": []}}
    steps = [{"step": step, "split": "train", "loss": None if step == 7 else 2.0} for step in range(1000)]
    losses = [loss for _, loss in drawn(steps)["loss"]["train"]]
    assert len(losses) == 200 and losses.count(2.0) == 199


def test_shares_are_of_each_epoch_and_outlast_a_stop(data, tmp_path, out):
    first, second = metrics(train(data, tmp_path / "whole", *GUARDED), "valid")
    counts = checkpoint(tmp_path / "whole")["optimizer"]["max_change"]["counts"]
    shares = [first["limited"][name] + second["limited"][name] for name in first["limited"]]
    assert sum(shares) * first["step"] == pytest.approx(sum(counts)) and sum(counts)
    assert 0 < max(second["clipped"].values()) <= 1
    train(data, out, *GUARDED, "--max-steps", first["step"] + 3)
    assert metrics(train(data, out, *GUARDED, "--resume"), "valid")[-1] == second


def test_without_matplotlib_there_is_no_picture(data, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "progress.png" not in files(train(data, out, *TINY, "--plot", "--max-steps", 1))


def test_damaged_metrics_are_named(data, out, capsys):
    pytest.importorskip("matplotlib")
    train(data, out, *TINY, "--max-steps", 1)
    (out / "metrics.jsonl").write_text("notes\n")
    assert main(command(data, out, *TINY, "--plot", "--resume", "--max-steps", 2)) == 2
    assert "metrics.jsonl has a line that is not JSON" in capsys.readouterr().err
    assert checkpoint(out)["step"] == 2
