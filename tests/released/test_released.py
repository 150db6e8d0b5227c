"""What a user saved under a release still opens, and goes on to the values that the release gave.

A failure here means that users' files would break. Mend the package, and leave the stored files alone.
"""

import gzip
import json
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import fusedrnn
from fusedrnn.cli.command import main
from tests.helpers.compare import assert_matches
from tests.released import cases, cases_0_2, programs

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

HERE = Path(__file__).parent
RELEASES = {"0.1.0": cases, "0.2.0": cases_0_2}
# Every name that the manual of a release has shown.
IN_THE_MANUAL = {
    "fusedrnn": "LSTM LSTMCell LSTMP ClipGradient Embedding MaxChange RNNTLoss convert revert explain report "
    "use_backend distributed functional optim GRU RNN Recurrent EmbeddingBag BackendError saturation cells "
    "trainer",
    "fusedrnn.cells": "LayerNormLSTMCell LayerNormGRUCell SLSTMCell Zoneout",
    "fusedrnn.distributed": "average_models data_parallel",
    "fusedrnn.functional": "clip_gradient embedding lstm max_change rnnt_joint_loss rnnt_loss "
    "embedding_bag linear_cross_entropy scan",
    "fusedrnn.optim": "SGD Adam AdamW Adagrad NaturalGradient clip_grad_norm_ clip_grad_value_ components",
    "fusedrnn.ops.clip": "ClipGradientFunction",
    "fusedrnn.ops.cross_entropy": "LinearCrossEntropyFunction",
    "fusedrnn.ops.embedding": "EmbeddingFunction",
    "fusedrnn.ops.embedding_bag_passes": "EmbeddingBagFunction",
    "fusedrnn.ops.lstm": "LSTMFunction",
    "fusedrnn.ops.max_change": "MaxChangeFunction",
    "fusedrnn.ops.rnnt": "RNNTLossFunction RNNTJointLossFunction",
    "fusedrnn.ops.scan": "ScanFunction",
    "fusedrnn.trainer": "load",
    "fusedrnn.trainer.command": "RECIPES",
    "fusedrnn.trainer.recipe": "Recipe",
    "fusedrnn.trainer.speech": "SpeechCorpus audio_features import_extra open_corpus",
}


def expected(version, name):
    values = json.loads(gzip.decompress((HERE / version / "expected.json.gz").read_bytes()))[name]
    return {key: torch.tensor(value) for key, value in values.items()}


@pytest.mark.parametrize(
    ("version", "go_on"), [(version, go_on) for version, stored in RELEASES.items() for go_on in stored.SAVED]
)
def test_a_saved_file_goes_on(version, go_on):
    # Whether a product's operands are rounded to bfloat16 depends on the processor.
    dtype = torch.bfloat16 if go_on is cases_0_2.program_exported_in_bfloat16 else torch.float32
    assert_matches(go_on(HERE / version), expected(version, go_on.__name__), dtype)


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, stored in RELEASES.items() for name in stored.RUNS]
)
def test_a_run_scores_as_it_did_and_resumes(version, name, tmp_path, monkeypatch, capsys):
    recipe = cases.recipe_of(name)
    if recipe != "lm":
        for package in ("jiwer", "kaldi_native_fbank", "soundfile"):
            pytest.importorskip(package)
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path / "cache"))
    assert_matches(cases.resumed_run(HERE / version, name, tmp_path), expected(version, name))

    run, data = HERE / version / f"run-{name}", cases.write_data(recipe, tmp_path)[-1]
    logged = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert main(["eval", str(run), "--data", data, "--device", "cpu"]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores["loss"] == pytest.approx(min(x["loss"] for x in logged if x["split"] == "valid"), rel=1e-5)
    best = torch.load(run / "best.pt", weights_only=True)["model"]
    assert_matches(dict(fusedrnn.trainer.load(run).state_dict()), dict(best))


@pytest.mark.parametrize("version", RELEASES)
def test_each_op_that_a_saved_program_names_keeps_its_schema(version):
    """It may gain arguments at the end, with defaults, which a saved call leaves out."""
    lines = (HERE / version / "schemas.txt").read_text().splitlines()
    stored = {re.match(r"fusedrnn::(\w+)", line)[1]: line for line in lines}
    named = programs.ops_named_in(HERE / version)
    assert set(named) == set(stored)
    for op, line in stored.items():
        arguments, results = map(re.escape, line.split(") -> "))
        today = str(getattr(torch.ops.fusedrnn, op).default._schema)
        assert re.fullmatch(rf"{arguments}(, \S+ \w+=[^,]+)*\) -> {results}", today)


@pytest.mark.parametrize("version", RELEASES)
def test_an_optimizers_groups_gain_no_key(version):
    """`torch.distributed.checkpoint` refuses a file that lacks a key which today's state has."""
    optimizers = cases.optimizers(cases.small_model())
    for name, saved in torch.load(HERE / version / "optimizer-states.pt", weights_only=True).items():
        pairs = zip(
            optimizers[name].state_dict()["param_groups"], saved["optimizer"]["param_groups"], strict=True
        )
        assert all(today.keys() <= stored.keys() for today, stored in pairs)


@pytest.mark.parametrize("module", IN_THE_MANUAL)
def test_the_manuals_names_stay_where_they_are(module):
    found = pkgutil.resolve_name(f"{module}:")
    assert [name for name in IN_THE_MANUAL[module].split() if not hasattr(found, name)] == []
