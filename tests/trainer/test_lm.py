"""The language-model recipe, through the command."""

import io
import json
import math

import pytest
import torch
import torch.nn.functional as F

import fusedrnn
from fusedrnn.cli.command import main
from fusedrnn.trainer.language.model import LanguageModel
from fusedrnn.trainer.recipes.lm import LanguageModelling, LanguageSettings
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.trainer.runs import (
    TINY,
    assert_same_run,
    checkpoint,
    files,
    metrics,
    printed,
    refusal,
    sentences,
    train,
    write_corpus,
)
from tests.trainer.twin import both_losses


def recipe_of(preset, **changes):
    settings = LanguageSettings(**LanguageModelling.presets[preset] | changes)
    return LanguageModelling(settings, {"words": ["<eos>", "<unk>", "a"]}, torch.device("cpu"))


def test_train_eval_and_generate(tmp_path, out, capsys):
    data = write_corpus(tmp_path / "data", lines=400)
    train(data, out, *TINY, "--epochs", 3, "--embedding-size", 12, "--hidden-size", 24)
    log = capsys.readouterr().out
    assert "tokens a second" in log and log.count("deviation") == 3  # the report, after each epoch
    assert set(files(out)) == {"best.pt", "checkpoint.pt", "metrics.jsonl"}
    assert checkpoint(out)["format_version"] == 2
    best = min(metrics(out, "valid"), key=lambda line: line["loss"])
    assert best["perplexity"] == pytest.approx(math.exp(best["loss"])) and best["perplexity"] < 3

    for scored in (data, data / "valid.txt"):
        scores = json.loads(
            printed(capsys, "eval", out, "--data", scored, "--device", "cpu").splitlines()[-1]
        )
        assert scores == pytest.approx({"loss": best["loss"], "perplexity": best["perplexity"]})

    assert printed(capsys, "generate", out, "w3 w4", "--words", 2, "--temperature", 0) == "w3 w4 w5 w6\n"
    texts = [printed(capsys, "generate", out, "unseen", "--seed", seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("unseen")
    assert printed(capsys, "generate", out, "").split()


@pytest.mark.parametrize("cell", ["gru", "layer-norm-lstm", "slstm"])
def test_each_cell_learns_and_resumes(tmp_path, out, capsys, cell):
    data = write_corpus(tmp_path / "data", lines=200)
    flags = [*TINY, "--cell", cell, "--clip-threshold", 1, "--bptt-steps", 3, "--resume"]
    flags += ["--embedding-size", 12, "--hidden-size", 24, "--epochs", 3]
    with running_on("cpu"):
        unbroken = train(data, tmp_path / "unbroken", *flags)
        train(data, out, *flags, "--max-steps", 5)
        assert_same_run(train(data, out, *flags), unbroken)
        assert printed(capsys, "generate", out, "w3 w4", "--words", 1, "--temperature", 0) == "w3 w4 w5\n"
    assert metrics(out, "valid")[-1]["perplexity"] < 5  # of 18 words
    (layer,) = fusedrnn.trainer.load(out).layers
    assert type(getattr(layer, "cell", layer)).__name__.lower().startswith(cell.replace("-", ""))


def test_text_without_spaces_is_pointed_to_characters(tmp_path, out, capsys):
    path = tmp_path / "text.txt"
    path.write_text("".join("春夏秋冬" * count + "\n" for count in range(1, 31)), encoding="utf-8")
    train(path, tmp_path / "words", *TINY, "--max-steps", 1)
    log = capsys.readouterr().out
    assert "vocabulary of 29 words; unknown tokens: 0.0% of train, 50.0% of valid" in log
    assert "--tokens characters" in log

    train(path, out, *TINY, "--tokens", "characters")
    log = capsys.readouterr().out
    assert "vocabulary of 6 characters; unknown tokens: 0.0% of train, 0.0% of valid" in log
    assert "warning" not in log
    assert printed(capsys, "generate", out, "春夏", "--words", 3, "--temperature", 0) == "春夏秋冬春\n"
    path.write_text("春ab\n", encoding="utf-8")
    assert "50.0% of data\nwarning" in printed(capsys, "eval", out, "--data", path)


def test_generate_on_an_ascii_terminal(data, out, monkeypatch):
    train(data, out, *TINY, "--max-steps", 1)
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    assert main(["generate", str(out), "café"]) == 0
    assert terminal.buffer.getvalue().startswith(rb"caf\xe9")


def test_no_flags_train_on_pythons_documentation(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = printed(capsys, "train", "lm", "--max-steps", 2)
    backends = ("triton", "native") if torch.cuda.is_available() else ("cpu",)  # on a GPU, the faster one
    assert any(f"back end of layer 0: {backend} " in log for backend in backends)
    assert "assert" in checkpoint(tmp_path / "runs/lm")["facts"]["words"]
    assert [(line["split"], line["step"]) for line in metrics(tmp_path / "runs/lm")] == [
        ("train", 1),
        ("train", 2),
        ("valid", 2),
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--preset small --input-dropout 0 --output-dropout 0",
        "--preset awd-wt2 --window 12",
        "--preset awd-ptb --window 12 --untied --weight-decay 0",  # decay of a sparse table is lazy
    ],
)
def test_follows_the_stock_twin(tmp_path, out, flags):
    data = write_corpus(tmp_path / "data", lines=200)
    with running_on("cpu"):
        ours, twin = both_losses(data, out, [*TINY, *flags.split()], steps=20)
    assert_matches(ours, twin, tolerance=1e-4)
    assert ours[-3:].mean() < ours[0]


def test_trains_on_the_triton_kernels(data, tmp_path, capsys):
    flags = [*TINY, *"--untied --max-change 0.1 --clip-threshold 0.01 --bptt-steps 3 --max-steps 2".split()]
    flags += "--input-dropout 0 --output-dropout 0".split()
    (data / "valid.txt").write_text(sentences(1))
    weights = {}
    for backend in ("reference", "triton"):
        with running_on(backend) as device:
            weights[backend] = checkpoint(train(data, tmp_path / backend, *flags, "--device", device))[
                "model"
            ]
        assert f"back end of layer 0: {backend}" in capsys.readouterr().out
    assert_matches(weights["triton"], weights["reference"])


@pytest.mark.parametrize("limits", ["--clip-norm none", "--clip-norm 0.1 --max-change 0.05"])
def test_sparse_and_dense_gradients_give_the_same_weights(data, tmp_path, monkeypatch, limits):
    flags = [*TINY, "--untied", *limits.split()]
    layouts, features = set(), LanguageModel.features

    def noting_layout(model, *arguments):
        model.embedding.weight.register_hook(lambda gradient: layouts.add(gradient.layout))
        return features(model, *arguments)

    monkeypatch.setattr(LanguageModel, "features", noting_layout)
    sparse = train(data, tmp_path / "sparse", *flags)
    assert layouts == {torch.sparse_coo}
    embedding = fusedrnn.Embedding
    monkeypatch.setattr(fusedrnn, "Embedding", lambda *sizes, sparse, **rest: embedding(*sizes, **rest))
    dense = train(data, tmp_path / "dense", *flags)
    assert torch.strided in layouts
    assert_matches(checkpoint(sparse)["model"], checkpoint(dense)["model"])


def test_each_limit_acts(data, tmp_path, capsys):
    def after_one_step(name, *flags):
        return checkpoint(train(data, tmp_path / name, *TINY, "--max-steps", 1, *flags))["model"]

    start, free = after_one_step("start", "--lr", 1e-30), after_one_step("free")
    recurrent = "layers.0.weight_hh_l0"

    def change(weights, *names):
        return torch.cat([(weights[name] - start[name]).flatten() for name in names]).norm().item()

    limited = after_one_step("component", "--max-change", 0.001)
    assert change(limited, "decoder.bias") == pytest.approx(0.001, rel=1e-3)
    limited = after_one_step("global", "--global-max-change", 0.01)
    assert change(limited, *set(start) - {"decoder.weight"}) == pytest.approx(0.01, rel=1e-3)
    clipped = after_one_step("clip", "--clip-threshold", 1e-7)
    assert change(clipped, recurrent) != change(free, recurrent)
    cut, whole = (after_one_step(f"cut{steps}", "--bptt-steps", steps) for steps in (1, 6))
    assert not torch.allclose(cut[recurrent], free[recurrent])
    assert_matches(whole, free)


def test_switches_to_averaged_weights(tmp_path, out, capsys):
    data = write_corpus(tmp_path / "data", worsening=True)
    flags = [*TINY, "--patience", 2, "--resume"]
    for epochs in range(1, 20):
        losses = [line["loss"] for line in metrics(train(data, out, *flags, "--epochs", epochs), "valid")]
        switched = checkpoint(out)["schedule"]["average"] is not None
        assert switched == (len(losses) > 3 and losses[-1] > min(losses[:-3]))
        if switched:
            break
    assert "averaging the weights" in capsys.readouterr().out

    step = checkpoint(out)["step"]
    later = [checkpoint(train(data, out, *flags, "--epochs", 99, "--max-steps", step + n)) for n in (1, 2, 3)]
    mean = {name: sum(saved["model"][name] for saved in later) / 3 for name in later[0]["model"]}
    torch.save(later[-1] | {"model": mean}, tmp_path / "mean.pt")
    scores = printed(capsys, "eval", tmp_path / "mean.pt", "--data", data, "--device", "cpu").splitlines()[-1]
    assert json.loads(scores)["loss"] == pytest.approx(metrics(out, "valid")[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize("untied", [False, True])
def test_awd_layers(untied):
    with torch.device("meta"):
        settings = LanguageSettings(**LanguageModelling.presets["awd-wt2"], untied=untied)
        model = LanguageModel(100, settings)
    sizes = [(layer.input_size, layer.hidden_size, layer.proj_size) for layer in model.layers]
    assert sizes == [(400, 1150, 0), (1150, 1150, 0), (1150, 1150 if untied else 400, 0)]
    assert (model.decoder.weight is model.embedding.weight) != untied


def test_awd_windows_tile_each_workers_own_text():
    recipe = recipe_of("awd-ptb", embedding_size=2, hidden_size=2, batch_size=2)
    text = torch.arange(400_003)
    first, second = (recipe.batches(text, 0, rank, 2) for rank in (0, 1))
    assert [window.shape for window in first] == [window.shape for window in second]
    read = torch.cat([torch.cat(pair, 1)[:-1] for pair in zip(first, second, strict=True)])
    assert torch.equal(read, text[:400_000].view(4, -1).T[:-1])

    lengths = torch.tensor([len(window) - 1.0 for window in first[:-1]])
    usual, halved = lengths[lengths > 52], lengths[lengths <= 52]
    assert 0.03 < len(halved) / len(lengths) < 0.07
    assert [usual.mean(), usual.std(), halved.mean()] == pytest.approx([70, 5, 35], abs=1.5)
    assert recipe.rate(first[0], 0.0) == pytest.approx(30 * lengths[0] / 70)
    assert [len(window) for window in recipe.batches(text, 1, 0, 2)] != [len(window) for window in first]


@pytest.mark.parametrize("length", [1, 150, 2001])  # the last needs two streams, and padding
def test_evaluation_predicts_every_token_once(length):
    recipe = recipe_of("small", embedding_size=2, hidden_size=3)
    text = torch.randint(3, (length,))
    expected = 0.0
    for stream, before in zip(text.split(1001), (0, text[min(1000, length - 1)]), strict=False):
        words = torch.cat([torch.tensor([before]), stream[:-1]])
        features, _ = recipe.model.eval().features(words[:, None], None)
        expected += F.cross_entropy(recipe.model.decoder(features[:, 0]), stream, reduction="sum").item()
    assert recipe.evaluate(text)["loss"] == pytest.approx(expected / length, rel=1e-5)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--lr 0", "--lr"),
        ("--lr nan", "--lr"),
        ("--batch-size 0", "--batch-size"),
        ("--epochs 1.5", "--epochs"),
        ("--max-steps -1", "--max-steps"),
        ("--max-change 0", "'none' turns it off"),
        ("--bptt-steps 0", "--bptt-steps"),
        ("--clip-threshold -1", "--clip-threshold"),
        ("--input-dropout 1", "--input-dropout"),
        ("--preset large", "awd-wt2"),
        ("--device abacus", "--device abacus"),
        ("--device cuda:99", "--device cuda:99"),
        ("--hidden-size 6", "--hidden-size"),
        ("--hidden-size 1000000000000000", "memory"),
        ("--max-vocabulary 2", "at least 3"),
        ("--cell rnn", "layer-norm-lstm"),
        ("--cell slstm --weight-dropout 0.5", "--weight-dropout 0"),
        ("--speed 11", "--speed"),
    ],
)
def test_bad_flags(data, out, capsys, flags, cause):
    assert cause in refusal(capsys, ["train", "lm", "--data", data, "--out", out, *TINY, *flags.split()])
    assert not out.exists()


def test_a_back_end_that_cannot_run_says_why(data, out, capsys, monkeypatch):
    arguments = ["train", "lm", "--data", data, "--out", out, *TINY, "--clip-threshold", 1]
    monkeypatch.setenv("FUSEDRNN_BACKEND", "native")
    assert "clip_threshold" in refusal(capsys, arguments)
    monkeypatch.setenv("FUSEDRNN_BACKEND", "fastest")
    assert "FUSEDRNN_BACKEND" in refusal(capsys, arguments)
    assert not out.exists()
