"""The parts of the command that belong to no recipe."""

import pytest

from fusedrnn.cli import check
from fusedrnn.cli.command import main
from fusedrnn.trainer.command import RECIPES


def test_check_gives_its_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(check, "planned_jobs", list)
    assert main(["check"]) == 1
    assert "0 passed" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_lists_the_presets(recipe, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", recipe, "--help"])
    assert ",".join(RECIPES[recipe].presets) in capsys.readouterr().out
