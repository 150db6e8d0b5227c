"""The LSTM kernels compile well for real cards, at real sizes, on a machine with none."""

import contextlib
import cProfile
import dataclasses
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn.kernels.lstm.plan import Problem
from tests.helpers.child import in_child
from tests.helpers.dry_gpu import CARDS, DryGpu
from tests.helpers.launch_count import TorchLaunches
from tests.lstm.scan_code import compiled_scans

KALDI = {"input_size": 40, "hidden_size": 1024, "proj_size": 256}
LAYERS = {  # name: (rows, module, its arguments)
    "awd": (80, fusedrnn.LSTM, {"input_size": 400, "hidden_size": 1150}),
    "kaldi": (100, fusedrnn.LSTM, KALDI | {"peephole": True, "clip_threshold": 30}),
    "kaldi-2015": (100, fusedrnn.LSTMP, KALDI | {"nonrec_proj_size": 256, "clip_mode": "split", "delay": -3}),
    "encoder": (32, fusedrnn.LSTM, {"input_size": 80, "hidden_size": 250, "bidirectional": True}),
    "clipped": (
        8,
        fusedrnn.LSTM,
        {
            "input_size": 80,
            "hidden_size": 250,
            "peephole": True,
            "clip_threshold": 1,
            "recurrent_dropout": 0.1,
        },
    ),
    "stream": (
        1,
        fusedrnn.LSTM,
        {"input_size": 80, "hidden_size": 128, "clip_threshold": 1, "clip_mode": "value"},
    ),
    "huge": (256, fusedrnn.LSTM, {"input_size": 16, "hidden_size": 4096}),
}
CASES = [
    *((name, "float16") for name in LAYERS if name != "kaldi-2015"),
    ("kaldi-2015", "bfloat16"),
    *((name, "tf32") for name in ("awd", "kaldi", "encoder")),
    ("clipped", "float32"),
]
# The shapes that the benchmarks aim at, on an H100: the launch mode, and a step's barriers in each scan.
AIMS = {
    "awd float16": ("resident", [1, 2]),
    "awd tf32": ("streaming", [1, 2]),
    "kaldi float16": ("resident", [2, 2]),
    "encoder float16": ("resident", [1, 1]),
}
FEW_LAUNCHES = ("awd", "kaldi", "encoder", "stream")


def _launches(gpu, name, precision, T=2, rows=None, ragged=True, torch_launches=None):
    usual_rows, kind, arguments = LAYERS[name]
    dtype = getattr(torch, precision, torch.float32)
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    module = kind(**arguments, dtype=dtype, device="meta").to_empty(device="cpu")
    input = torch.zeros(T, rows or usual_rows, module.input_size, dtype=dtype, requires_grad=True)
    options = {"lengths": [T] * input.shape[1]} if name == "encoder" and ragged else {}
    gpu.launches.clear()
    # The products outside the loop would really run, on the CPU, and nothing reads them.
    with (
        fusedrnn.use_backend("triton"),
        mock.patch.object(torch, "bmm", lambda left, right: left.new_zeros(*left.shape[:2], right.shape[2])),
    ):
        with torch_launches or contextlib.nullcontext():
            output = module(input, **options)[0]
            torch.autograd.grad(output, [input, *module.parameters()], output.new_empty(output.shape))
    return list(gpu.launches)


def _all_launches(gpu, name):
    """The names of the kernels of a forward and backward pass in float16, ours and PyTorch's."""
    theirs = TorchLaunches()
    ours = _launches(gpu, name, "float16", ragged=False, torch_launches=theirs)
    return [launch.binary.name for launch in ours] + theirs.names


def _host_calls(gpu, T):
    """Calls of the package's own Python functions in a forward and backward pass."""
    with cProfile.Profile() as profile:
        _launches(gpu, "clipped", "float16", T)
    package = str(Path(fusedrnn.__file__).parent)
    return sum(
        x.callcount for x in profile.getstats() if getattr(x.code, "co_filename", "").startswith(package)
    )


def multiplies(kernel_name):
    return kernel_name not in ("set_up_kernel", "pack_right_kernel")


def compile_everything(card):
    warnings.filterwarnings("error", ".*fusedrnn")  # a plan that does not fit must not fall back unseen
    with DryGpu(card, disassemble=multiplies) as gpu:
        found, code = {}, {}
        for case in CASES:
            with compiled_scans() as code[" ".join(case)]:
                found[" ".join(case)] = [dataclasses.asdict(x) for x in _launches(gpu, *case)]
        with mock.patch.object(gpu, "load_binary", wraps=gpu.load_binary) as load_binary:
            counts = [
                len(_launches(gpu, "clipped", "float16", T, rows)) for T, rows in [(1, 1), (16, 16), (50, 7)]
            ]
            _launches(gpu, "encoder", "tf32", 7, 31)
        return {
            "launches": found,
            "code": code,
            "counts": counts,
            "new binaries": load_binary.call_count,
            "all launches": {name: _all_launches(gpu, name) for name in FEW_LAUNCHES if card == "h100"},
            "host calls": [_host_calls(gpu, T) for T in (2, 50)],
        }


def assert_sound(launch, card, precision):
    binary, scan = launch["binary"], launch["binary"]["name"].startswith("lstm_")
    assert binary["shared_bytes"] <= card.shared_bytes
    assert launch["cooperative"] == scan
    assert not scan or launch["programs"] <= card.sm_count
    if precision != "float32":
        assert binary["stack_bytes"] == 0, f"{binary['name']} spills"
    if multiplies(binary["name"]):
        assert bool(binary["matrix_unit"]) == (card.arch >= 80 and precision != "float32")


def assert_fast(scans, mode, barriers):
    assert [scan["mode"] for scan in scans] == [mode, mode]
    assert [scan["barriers a step"] for scan in scans] == barriers
    for scan in scans:
        assert not scan["idle warps"]
        if mode == "streaming":
            assert scan["copy bytes"] == [16], "weights and state should come by wide, asynchronous copies"
        else:  # in 16 bits
            assert scan["weights held"] >= scan["weights"], "weights are read again inside the loops"
            assert scan["wide bytes"] >= 2 * scan["weights"], "weights come by narrow loads"
            assert scan["wide exchanged bytes"] >= 2 * scan["state"], "the state comes by narrow loads"


def assert_one_round_trip(binary):
    """A step of a resident scan with one grid barrier waits for memory once, apart from that barrier."""
    arrival, poll, exchanged = (
        r"REDG?\.E\.ADD\.64\S*",
        r"LDG\.E\.64\.STRONG\.GPU",
        r"LDG\.E\.128\.STRONG\.GPU",
    )
    during_barrier, step = re.split(poll, re.split(arrival, binary["traffic"])[1])
    assert during_barrier.count("LDG") >= 4, "the step's gates should load while the program waits"
    first, *between, rest = re.split(exchanged, step)
    assert between and not any("STS" in gap for gap in between), "a load waits for the one before it"
    assert "LDG" not in "".join([first, *between, rest]), "the state or a bias is not in registers"
    assert binary["traffic"].count("BAR") <= 25


@pytest.mark.parametrize("card", CARDS)
def test_kernels_compile_for(card, subtests):
    found = in_child(compile_everything, card)
    for case, launches in found["launches"].items():
        with subtests.test(case):
            scans = [x["binary"]["name"] for x in launches if x["cooperative"]]
            assert scans == ["lstm_forward_kernel", "lstm_backward_kernel"]
            for launch in launches:
                assert_sound(launch, CARDS[card], case.split()[1])
            assert not any(scan["narrow offsets"] for scan in found["code"][case])
    for case, aim in AIMS.items() if card == "h100" else ():
        with subtests.test(f"{case} is built for speed"):
            assert_fast(found["code"][case], *aim)
    for launch in found["launches"]["encoder float16"] if card != "t4" else ():
        if launch["cooperative"]:
            with subtests.test(f"the encoder's {launch['binary']['name']} has a short step"):
                assert_one_round_trip(launch["binary"])
    for name, launches in found["all launches"].items():
        assert len(launches) <= 20, f"{name} launches {launches}"
    assert len(set(found["counts"])) == 1, "the number of launches depends on T"
    assert found["host calls"][0] == found["host calls"][1] < 300, "the host does too much for a call"
    assert found["new binaries"] == 0, "a new T or B compiled a kernel"


def compile_broken_kernel():
    from fusedrnn.kernels.lstm import plan as lstm_plan

    plans = lstm_plan.plans

    def one_warp(*args):
        return [plan._replace(warps=1) for plan in plans(*args) if not plan.tiles.RESIDENT]

    with DryGpu("h100") as gpu, mock.patch.object(lstm_plan, "plans", one_warp), torch.no_grad():
        with fusedrnn.use_backend("triton"):
            fusedrnn.LSTM(1, 1150, dtype=torch.float16)(torch.zeros(1, 80, 1, dtype=torch.float16))
        return dataclasses.asdict(gpu.launches[-1])


def test_this_proof_fails_on_a_tile_too_large_for_its_warps():
    with pytest.raises(AssertionError, match="spills"):
        assert_sound(in_child(compile_broken_kernel), CARDS["h100"], "float16")


def test_the_disk_cache_keys_on_what_the_tiles_derive():
    tiles = Problem(True, 1, 8, 250, 250, False, 2, False).plans(None)[0].tiles
    before = str(tiles)
    with mock.patch.object(type(tiles), "CELL_PHASE", 7):
        assert str(tiles) != before
