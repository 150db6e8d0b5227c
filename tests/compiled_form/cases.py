"""What the compiled kernels are run on. Each case raises if its results differ from the reference's."""

import contextlib
import functools
import io
import json
import random
import tempfile
from pathlib import Path
from unittest import mock

import torch

import fusedrnn
from fusedrnn.cli.command import main
from fusedrnn.kernels.runtime.tiling import OPERAND_LEFT
from fusedrnn.records.loops import STRETCH
from tests.helpers import compare
from tests.helpers.backends import running_on, triton_launches
from tests.lstm.cases import assert_like_reference, random_state, with_peepholes
from tests.lstm.plans import forced_plan
from tests.rnnt import cases as rnnt
from tests.scan import cells, matrix_cells, oracle, triton_loops

TF32_TOLERANCE = compare.TOLERANCE[torch.float16]  # the two have the same number of digits
CLIP = {"peephole": True, "clip_threshold": 1.5}


def lstm(precision, plan=None, *, T=3, B=3, H=64, inputs=5, ragged=False, **options):
    """`plan` is the arguments of `forced_plan`. Without it, the planner chooses as it would on the card."""
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    module = with_peepholes(fusedrnn.LSTM(inputs, H, **options))
    call = {"lengths": torch.randint(0, T + 1, (B,)), "reset": torch.rand(T, B) < 0.2} if ragged else {}
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    with (
        mock.patch.dict(compare.TOLERANCE, {torch.float32: TF32_TOLERANCE} if precision == "tf32" else {}),
        contextlib.nullcontext() if plan is None else forced_plan(*plan, any_dtype=False),
    ):
        assert_like_reference(
            "triton", module, torch.randn(T, B, inputs), random_state(module, B), dtype=dtype, **call
        )


def cell(name, precision, mode=None, *, H=40, B=3, sm_count=4, **options):
    """A compiled cell, forward and backward. Without `mode`, the planner chooses as it would on the card."""
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    options["lengths"] = [3 - row % 3 for row in range(B)]
    expected = oracle.run(oracle.loop, cells.build(name, 3, B, H=H, dtype=torch.float64), **options)
    with (
        running_on("triton"),
        triton_loops.forced_plan(mode, sm_count, any_dtype=False) if mode else contextlib.nullcontext(),
    ):
        got = oracle.run(fusedrnn.functional.scan, cells.build(name, 3, B, H=H, dtype=dtype), **options)
    compare.assert_matches(got, expected, torch.float16 if precision == "tf32" else dtype)


def cell_of_kind(kind, *args, **options):
    with triton_loops.divided_as(kind):
        cell(triton_loops.KINDS[kind], *args, **options)


def cell_with_operand_left():
    """The planner takes this form of product only at sizes that are too large to run here."""
    with triton_loops.forced_form(OPERAND_LEFT):
        cell("gru", "float16", B=70, H=64)


def local_cell(name, precision, one_row, **options):
    with triton_loops.forced_local(one_row):
        cell(name, precision, H=12, B=5, **options)


def projected_cell(mode, repeats):
    with triton_loops.forced_plan(mode, sm_count=4, any_dtype=False, repeats=repeats):
        cell(cells.ProjectedLSTM, "float32", H=36, clip_threshold=1.0)


def step_with_axes(name, plan=None, *, T=STRETCH + 2, I=12, H=40, **options):  # noqa: E741
    """`plan` makes a patch. Without it, the planner chooses as it would on the card."""
    torch.backends.cuda.matmul.allow_tf32 = False
    make = functools.partial(cells.build, matrix_cells.STEPS[name], T, 2, I, H)
    options["lengths"] = [T, T - 1]
    expected = oracle.run(oracle.loop, make(dtype=torch.float64), **options)
    with running_on("triton"), plan() if plan else contextlib.nullcontext():
        got = oracle.run(fusedrnn.functional.scan, make(), **options)
    compare.assert_matches(got, expected)


def rotation(mode):
    """1,000 steps under PyTorch's defaults. In TF32 the last state would be off by several percent."""
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    matrix, state = torch.linalg.qr(torch.randn(64, 64)).Q, torch.randn(2, 64)

    def step(h, x):
        h = h @ matrix + x
        return h, h

    with (
        running_on("triton"),
        triton_loops.forced_plan(mode, 4, any_dtype=False) if mode else contextlib.nullcontext(),
    ):
        got, _ = fusedrnn.functional.scan(step, state, torch.zeros(1000, 2, 64))
    expected = state.double() @ torch.linalg.matrix_power(matrix.double(), 1000)
    print(f"  off by {(got - expected).abs().max() / expected.abs().max():.1e}")
    compare.assert_matches(got, expected, tolerance=1e-4)


def random_loop(seed, mode):
    plan = triton_loops.forced_plan(mode, sm_count=4, any_dtype=False, narrow=seed % 4 == 3)
    with triton_loops.forced_local(one_row=seed % 4 < 2) if mode == "local" else plan:
        triton_loops.assert_like_interpreter(triton_loops.random_loop(seed), dtype=torch.float16)


def transducer(kind):
    """With 40 labels, a diagonal of the lattice crosses from one warp to the next."""
    floats, integers = rnnt.make(kind, frames=(40, 3), labels=(40, 2))
    loss = rnnt.LOSSES[kind]
    compare.assert_matches(rnnt.results(loss, floats, integers, "triton"), rnnt.exact(loss, floats, integers))


def train_lm(kind):
    """A few steps of the command itself, so the embedding's and the optimizer's kernels run too."""
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False  # the defaults
    words, losses = random.Random(0).choices("one two three four five six seven".split(), k=400), {}
    with tempfile.TemporaryDirectory() as folder, triton_launches() as launches:
        Path(folder, "train.txt").write_text(" ".join(words))
        Path(folder, "valid.txt").write_text(" ".join(words[:12]))
        for backend in ("reference", "triton"):
            run = Path(folder, backend)
            flags = "--embedding-size 16 --hidden-size 32 --batch-size 4 --window 4 --max-steps 5"
            flags += f" --cell {kind}" + " --weight-dropout 0" * (kind not in ("lstm", "gru"))
            with running_on(backend), contextlib.redirect_stdout(io.StringIO()):
                assert (
                    main(["train", "lm", "--data", folder, "--out", str(run), "--no-plot", *flags.split()])
                    == 0
                )
            lines = (run / "metrics.jsonl").read_text().splitlines()
            losses[backend] = torch.tensor([json.loads(line)["loss"] for line in lines])
    print(
        *(f"  {backend}: {[round(x, 5) for x in each.tolist()]}" for backend, each in losses.items()),
        sep="\n",
    )
    scans = {"lstm_forward_kernel", "lstm_backward_kernel"} if kind == "lstm" else {"scan_kernel"}
    assert {*scans, "step_apply_kernel"} <= set(launches)
    compare.assert_matches(losses["triton"], losses["reference"], tolerance=1e-3)


case = functools.partial
CASES = {f"train lm, {kind}": case(train_lm, kind) for kind in ("lstm", "gru", "layer-norm-lstm", "slstm")}
CASES |= {f"transducer {kind}": case(transducer, kind) for kind in rnnt.LOSSES}
for precision in ("float16", "tf32"):
    for mode in ("resident", "streaming", "stepwise"):
        CASES[f"{mode} {precision}"] = case(lstm, precision, (mode, 4), H=60, proj_size=28, **CLIP)
    CASES[f"operand left {precision}"] = case(lstm, precision, ("resident", 4, 8, (128, 16)), T=2, B=70, H=30)
CASES |= {
    "streaming float32": case(lstm, "float32", ("streaming", 1, 2), H=60, **CLIP),
    "streaming split clip": case(lstm, "float16", ("streaming", 1, 1), H=41, clip_mode="split", **CLIP),
    "streaming eight warps": case(lstm, "float16", ("streaming", 1, 8, (64, 32)), T=2, B=40, H=256),
    "chosen projected": case(lstm, "float16", T=2, B=20, H=256, proj_size=128, **CLIP),
    "chosen encoder": case(lstm, "float16", T=2, B=4, H=250, bidirectional=True, ragged=True),
    "chosen split clip": case(
        lstm, "bfloat16", H=40, clip_mode="split", recurrent_dropout=0.2, bptt_steps=2, **CLIP
    ),
    "chosen deep product": case(lstm, "tf32", T=36, B=16, H=8, inputs=300),
}
for kind, name in triton_loops.KINDS.items():
    precision = "float32" if name == "lif" else "tf32"  # rounding its inputs could flip a spike
    CASES[f"scan chosen, {kind}"] = case(cell_of_kind, kind, precision, H=96 if name == "slstm" else 40)
    CASES[f"scan resident, {kind}"] = case(cell_of_kind, kind, "float32", "resident", H=36, sm_count=16)
    CASES[f"scan streaming, {kind}"] = case(
        cell_of_kind, kind, "float32", "streaming", H=36, sm_count=4 if name == "slstm" else 2
    )
    CASES[f"scan stepwise, {kind}"] = case(cell_of_kind, kind, precision, "stepwise", H=18, reverse=True)
CASES |= {
    "scan operand left": cell_with_operand_left,
    "scan with a clip": case(cell, "gru", "bfloat16", "resident", B=17, clip_threshold=1.0),
    "scan local, one row": case(local_cell, cells.RungeKutta, "float32", True, clip_threshold=1.0),
    "scan local, three products": case(local_cell, "ln_lstm_haste", "float32", False, reverse=True),
    "scan local, 16 bits": case(local_cell, "gru", "float16", False, clip_threshold=1.0),
    "scan projected, resident": case(projected_cell, "resident", repeats=True),
    "scan projected, streaming": case(projected_cell, "streaming", repeats=True),
    "scan projected, three barriers": case(projected_cell, "resident", repeats=False),
    "scan rotation, chosen": case(rotation, None),
    "scan rotation, three products": case(rotation, "resident"),
    **{f"scan local, random loop {seed}": case(random_loop, seed, "local") for seed in range(4)},
    "scan primitives": triton_loops.assert_primitives_like_pytorch,
    **{
        f"scan random loop {seed}": case(random_loop, seed, "resident" if seed < 2 else "streaming")
        for seed in range(4)
    },
}
for name in ("mamba", "gated_delta_rule", "mlstm", "crf"):
    CASES[f"scan axes, {name}, chosen"] = case(step_with_axes, name, reverse=name == "mamba")
    CASES[f"scan axes, {name}, in chunks"] = case(
        step_with_axes, name, case(triton_loops.forced_strips, 64), T=3, I=70, H=3 if name != "crf" else 12
    )
CASES |= {
    "scan axes, attention, chosen": case(step_with_axes, "attention", T=3),
    "scan axes, attention, in chunks": case(
        step_with_axes,
        "attention",
        case(triton_loops.forced_plan, "streaming", 2, False, True),
        T=2,
        I=3,
        H=20,
    ),
    "scan axes, mamba, with a clip": case(step_with_axes, "mamba", T=3, clip_threshold=1.0),
}
