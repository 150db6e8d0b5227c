"""Write the files that pin a release, in a new folder named for its version.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/write.py VERSION

Run it on the oldest torch that the release supports, with the speech extra and without a GPU.
The files of 0.1.0 are from commit e577808, and those of 0.2.0 from 0c5da3b, both on torch 2.11.
They are never written again.
"""

import gzip
import io
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import fusedrnn

# Only now does this checkout go on the path, so that the package is the release's and the cases are ours.
sys.path.insert(0, str(Path(__file__).absolute().parents[2]))
from tests.released import cases, cases_0_2, programs


def with_peepholes(model):
    """Peepholes start at zero, where losing them would change no output."""
    for name, weight in model.named_parameters():
        if "peephole" in name:
            nn.init.normal_(weight, std=0.5)
    return model


def save_program(save, program, path):
    """Save it compressed, and without a trace's debug records, which name the files of this machine."""
    save(program, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def export(module, example, path, **options):
    program = torch.export.export(module, (example,), **options)
    for part in program.graph_module.modules():
        for node in part.graph.nodes if hasattr(part, "graph") else ():
            node.meta.pop("stack_trace", None)  # it names the files of this machine
    save_program(torch.export.save, program, path)


def write_models(folder):
    model = with_peepholes(cases.every_module())
    cases.train_once(model)  # so that the pickles hold counts, and whatever else a call leaves behind
    model.zero_grad()
    torch.save(model, folder / "model.pt")
    torch.save(model.state_dict(), folder / "state-dict.pt")
    natural = fusedrnn.optim.NaturalGradient(model, max_change_per_sample=0.01, lr=0.5)
    cases.train_once(model)
    model.zero_grad()
    torch.save((model, natural), folder / "model-natural.pt")


def write_cells(folder):
    model = cases_0_2.every_module()
    optimizer = cases_0_2.adagrad(model)
    for _ in range(2):
        cases_0_2.train_once(model)
        optimizer.step()
    model.zero_grad()
    with torch.no_grad():  # inference takes other paths, which may leave something else behind
        cases_0_2.forward(model, cases.IDS)
        model.rnn(torch.zeros(1, 2, 4))
    torch.save(model, folder / "cells.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "cells-state.pt")

    model, natural = cases_0_2.model_with_a_gru()
    cases_0_2.gradients_outside_the_gru(model)
    torch.save(
        {"model": model.state_dict(), "natural": natural.state_dict()}, folder / "natural-gru-state.pt"
    )

    for keep_type, name in (False, "converted.pt"), (True, "converted-kept.pt"):
        model = cases_0_2.converted(keep_type)
        cases_0_2.train_converted_once(model)
        model.zero_grad()
        with torch.no_grad():
            cases_0_2.converted_outputs(model)
        torch.save(model, folder / name)


def write_optimizers(folder):
    pairs, states = {}, {}
    for name in ("SGD", "Adam", "AdamW", "Adagrad"):
        model = with_peepholes(cases.small_model())
        optimizer = cases.optimizers(model)[name]
        for _ in range(3):
            cases.step(model, optimizer)
        optimizer.zero_grad()
        pairs[name] = model, optimizer
        states[name] = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(pairs, folder / "optimizers.pt")
    torch.save(states, folder / "optimizer-states.pt")

    natural = fusedrnn.optim.NaturalGradient(model)
    for _ in range(3):
        cases.step(model, optimizer)
    torch.save({"model": model.state_dict(), "natural": natural.state_dict()}, folder / "natural-state.pt")


def write_programs(folder):
    export(with_peepholes(programs.Exported()), cases.IDS, folder / "exported.pt2")
    export(programs.ExportedCells(), cases.IDS, folder / "exported-cells.pt2")
    any_length = ({0: torch.export.Dim("T")},)
    export(programs.AnyLength(), cases.IDS, folder / "exported-dynamic.pt2", dynamic_shapes=any_length)
    export(with_peepholes(programs.InBfloat16()), cases.IDS, folder / "exported-bfloat16.pt2")
    # On a GPU, `auto` puts the op `lstm_check` ahead of each layer. The patch has it take the CPU for one.
    with mock.patch("fusedrnn.dispatch.gpu.DEVICE_TYPE", "cpu"):
        lstm = with_peepholes(fusedrnn.LSTM(3, 4, peephole=True, clip_threshold=0.1))
        export(lstm, torch.zeros(2, 2, 3), folder / "exported-triton.pt2")
    with fusedrnn.use_backend("triton"):
        export(programs.ForTriton(), cases.IDS[:2], folder / "exported-triton-ops.pt2")
    for module, name in (programs.Traced(), "traced.pt"), (programs.TracedCells(), "traced-cells.pt"):
        # The check traces again under `no_grad`, where 0.2.0 gives a sparse bag to PyTorch's own op.
        traced = torch.jit.trace(with_peepholes(module), cases.IDS, check_trace=False)
        save_program(torch.jit.save, traced, folder / name)


def write_schemas(folder):
    """Only a saved program holds us to an op's schema, and none names a backward op."""
    named = programs.ops_named_in(folder)
    schemas = [str(getattr(torch.ops.fusedrnn, op).default._schema) for op in sorted(named)]
    (folder / "schemas.txt").write_text("\n".join(schemas) + "\n")


def write_run(folder, name):
    # The trainer stores its data's absolute path. The patch leaves that path relative.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(Path, "absolute", lambda path: path):
        os.chdir(scratch)
        cases.train(cases.recipe_of(name), Path(), cases.STORED_STEPS, *cases_0_2.RUNS[name].split())
        (folder / f"run-{name}").mkdir()
        for file in ("checkpoint.pt", "best.pt", "metrics.jsonl"):
            (folder / f"run-{name}" / file).write_bytes(Path("run", file).read_bytes())
        os.chdir(folder)


def main(version):
    os.environ["TRITON_INTERPRET"] = "1"
    folder = Path(__file__).absolute().with_name(version)
    folder.mkdir()
    torch.manual_seed(0)
    write_models(folder)
    write_cells(folder)
    write_optimizers(folder)
    write_programs(folder)
    write_schemas(folder)

    expected = {go_on.__name__: go_on(folder) for go_on in cases_0_2.SAVED}
    for name in cases_0_2.RUNS:
        write_run(folder, name)
        with tempfile.TemporaryDirectory() as scratch:
            expected[name] = cases.resumed_run(folder, name, Path(scratch))
    exact = json.dumps(expected, default=torch.Tensor.tolist)
    short = json.loads(exact, parse_float=lambda text: float(f"{float(text):.9g}"))  # all of a float32
    (folder / "expected.json.gz").write_bytes(gzip.compress(json.dumps(short).encode(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
