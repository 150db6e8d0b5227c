"""How to open the kinds of file that every release has stored, and go on from them.

Each release ran these same functions to give the values in `expected.json.gz`. So they use public
names only, and a change to what they compute makes the stored values useless.
"""

import json
import random
import shutil
import struct
import wave

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

import fusedrnn
from fusedrnn.cli.command import main

IDS = torch.tensor([[1, 4], [4, 2], [0, 5], [3, 3], [5, 1], [2, 0]])  # [T, B]
LENGTHS, TARGETS, TARGET_LENGTHS = torch.tensor([6, 4]), torch.tensor([[1], [0]]), torch.tensor([1, 1])


def every_module():
    """A `ModuleDict`, so that its pickle names no class of the tests."""
    stock = {"num_layers": 2, "batch_first": True, "dropout": 0.2, "bidirectional": True, "proj_size": 2}
    clipping = {"clip_threshold": 0.02, "clip_mode": "split", "grad_scale": 2.0, "bptt_steps": 4}
    zeroing = {"zeroing_threshold": 0.01, "zeroing_interval": 3}
    dropouts = {"weight_dropout": 0.2, "recurrent_dropout": 0.2}
    converted = {"table": nn.Embedding(6, 3), "lstm": nn.LSTM(3, 3), "cell": nn.LSTMCell(3, 3)}
    return nn.ModuleDict(
        {
            "table": fusedrnn.Embedding(6, 3, padding_idx=0, row_dropout=0.2),
            "lstm": fusedrnn.LSTM(3, 3, **stock, peephole=True, **clipping, **dropouts),
            "lstmp": fusedrnn.LSTMP(4, 3, 2, 1, delay=-2, decay_time=10.0, clip_threshold=0.1, **zeroing),
            "cell": fusedrnn.LSTMCell(3, 3, peephole=True),
            "converted": fusedrnn.convert(nn.ModuleDict(converted)),
            "clip": fusedrnn.ClipGradient(0.2, "value"),
            "limited": fusedrnn.MaxChange(nn.Linear(3, 3), 0.1, lr=0.5),
            "loss": fusedrnn.RNNTLoss(blank=2, clamp=0.4, reduction="sum"),
        }
    )


def forward(model, ids):
    """The logits and the loss of a small transducer that calls each of `every_module`."""
    x = model.table(ids) + model.converted.lstm(model.converted.table(ids))[0]
    x = model.lstm(x.transpose(0, 1), lengths=LENGTHS)[0].transpose(0, 1)
    x = model.lstmp(x)[0] + 4 * x[..., 1:]
    predicted = torch.stack([cell(x[0], (x[1], x[2]))[0] for cell in (model.cell, model.converted.cell)], 1)
    logits = model.limited(model.clip(x.transpose(0, 1)[:, :, None] + predicted[:, None]))
    return logits, model.loss(logits, TARGETS, LENGTHS, TARGET_LENGTHS)


def optimizers(model):
    groups, limits = fusedrnn.optim.components, {"max_change": 0.05, "global_max_change": 0.1}
    return {
        "SGD": fusedrnn.optim.SGD(groups(model, per_gate=True), lr=0.5, momentum=0.9, **limits),
        "Adam": fusedrnn.optim.Adam(groups(model), lr=0.02, amsgrad=True, **limits),
        "AdamW": fusedrnn.optim.AdamW(groups(model), lr=0.02, weight_decay=0.1, **limits),
        "Adagrad": fusedrnn.optim.Adagrad(groups(model), lr=0.05, **limits),
    }


def small_model():
    layers = fusedrnn.Embedding(6, 3, sparse=True), fusedrnn.LSTM(3, 4, proj_size=3, peephole=True)
    return nn.ModuleList([*layers, fusedrnn.LSTMP(3, 4, 2, clip_mode="split"), nn.Linear(2, 6)])


def step(model, optimizer):
    """One step of `small_model`. Returns its weights and the optimizer's counts."""
    optimizer.zero_grad()
    logits = model[3](model[2](model[1](model[0](IDS[:4]))[0])[0])
    nn.functional.cross_entropy(logits.flatten(0, 1), IDS[2:].flatten()).backward()
    optimizer.step()
    stats = optimizer.max_change_stats()
    counts = [stats.steps, stats.skipped, stats.global_limited, *stats.limited.values()]
    return dict(model.state_dict()) | {"counts": torch.tensor(counts)}


def outputs_and_gradients(module, outputs):
    module.zero_grad()
    outputs[-1].backward()
    gradients = {name: weight.grad.to_dense() for name, weight in module.named_parameters()}
    return {f"output {index}": output for index, output in enumerate(outputs)} | gradients


def train_once(model):
    torch.manual_seed(1)
    found = outputs_and_gradients(model, forward(model, IDS))
    counts = [list(each) for name in ("lstm", "lstmp") for each in model[name].clip_stats().values()]
    return found | {"clip counts": torch.tensor(counts)}


def pickled_model(folder):
    with torch.serialization.safe_globals([nn.ModuleDict, nn.Linear]):
        return train_once(torch.load(folder / "model.pt", weights_only=True))


def pickled_model_with_natural_gradient(folder):
    model, natural = torch.load(folder / "model-natural.pt", weights_only=False)
    found = train_once(model)
    found["calls"] = torch.tensor([each["calls"] for each in natural.state_dict().values()])
    natural.remove()
    return found | {f"{name}, removed": value for name, value in train_once(model).items()}


def state_dict(folder):
    model = every_module()
    model.load_state_dict(torch.load(folder / "state-dict.pt", weights_only=True))
    return train_once(model)


def optimizer_states(folder):
    found = {}
    for name, saved in torch.load(folder / "optimizer-states.pt", weights_only=True).items():
        model = small_model()
        model.load_state_dict(saved["model"])
        optimizer = optimizers(model)[name]
        optimizer.load_state_dict(saved["optimizer"])
        found |= {f"{name}: {key}": value for key, value in step(model, optimizer).items()}
    return found


def pickled_optimizers(folder):
    pairs = torch.load(folder / "optimizers.pt", weights_only=False)
    return {f"{name}: {key}": value for name, pair in pairs.items() for key, value in step(*pair).items()}


def natural_gradient_state(folder):
    saved, model = torch.load(folder / "natural-state.pt", weights_only=True), small_model()
    model.load_state_dict(saved["model"])
    fusedrnn.optim.NaturalGradient(model).load_state_dict(saved["natural"])
    optimizer = fusedrnn.optim.SGD(model.parameters(), lr=0.5)
    step(model, optimizer)
    return step(model, optimizer)  # this step uses the estimates that the one before refreshed


def exported_program(folder):
    module = torch.export.load(folder / "exported.pt2").module()
    return outputs_and_gradients(module, module(IDS.flip(0)))


def load_for_triton(path):
    """The program's module and its device. Without a GPU, it runs in Triton's interpreter."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return move_to_device_pass(torch.export.load(path), device).module(), device


def program_exported_for_triton(folder):
    module, device = load_for_triton(folder / "exported-triton.pt2")
    output, _ = module(torch.linspace(-1, 1, 12, device=device).view(2, 2, 3))
    return outputs_and_gradients(module, [output, output.square().sum()])


def traced_program(folder):
    module = torch.jit.load(folder / "traced.pt")
    return outputs_and_gradients(module, module(IDS.flip(0)))


SAVED = [
    pickled_model,
    pickled_model_with_natural_gradient,
    state_dict,
    optimizer_states,
    pickled_optimizers,
    natural_gradient_state,
    exported_program,
    program_exported_for_triton,
    traced_program,
]

# The flags of each stored run. A run's name starts with its recipe.
RUNS = {
    "lm": "--embedding-size 4 --hidden-size 6 --batch-size 4 --window 6 --lr 2 --untied --vary-window "
    "--momentum 0.5 --max-change 0.2 --word-dropout 0.1 --weight-dropout 0.3",
    "frames": "--layers 1 --hidden-size 4 --proj-size 2 --batch-size 3 --chunk-width 5 --left-context 2 "
    "--label-delay 1 --lr 0.03",
    "transducer": "--layers 1 --hidden-size 2 --predictor-size 3 --joiner-size 4 --stack 1 --batch-size 3 "
    "--lr 0.03",
}
STORED_STEPS = 5


def recipe_of(run):
    return run.split("-")[0]


def write_data(recipe, folder):
    """Returns the flags that name the data. Only integers make it, since a run checks its data's hash."""
    draws = random.Random(0)
    if recipe == "lm":
        text = " ".join(f"w{(index + int(2 * draws.random())) % 7}" for index in range(100))
        (folder / "train.txt").write_text(text)
        (folder / "valid.txt").write_text(text[:59])
        return ["--data", str(folder)]
    lines = ["audio,text"]
    for index, (word, period) in enumerate([("lo", 27), ("mi", 8), ("hi", 3)] * 3):
        times = range(600 + 50 * index)
        samples = [time % period * 9000 // period + int(300 * draws.random()) for time in times]
        with wave.open(str(folder / f"{index}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(struct.pack(f"{len(samples)}h", *samples))
        lines.append(f"{index}.wav,{word}")
    (folder / "all.csv").write_text("\n".join(lines))
    return ["--train", str(folder / "all.csv"), "--valid", str(folder / "all.csv")]


def train(recipe, scratch, steps, *flags):
    """Train in `scratch`/run, on data that is written beside it."""
    place = ["--out", str(scratch / "run"), *write_data(recipe, scratch), "--device", "cpu"]
    assert main(["train", recipe, *place, "--no-plot", "--max-steps", str(steps), *flags]) == 0


def resumed_run(folder, name, scratch):
    """The weights, and every loss logged, after three further steps."""
    run = shutil.copytree(folder / f"run-{name}", scratch / "run")
    train(recipe_of(name), scratch, STORED_STEPS + 3, "--resume")
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    weights = torch.load(run / "checkpoint.pt", weights_only=True)["model"]
    return dict(weights) | {"losses": torch.tensor(losses)}
