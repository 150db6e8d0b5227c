"""The generated kernels compile well for real cards, at real sizes, on a machine with none."""

import dataclasses
import re
import warnings
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn.kernels import scan as kernels
from fusedrnn.kernels.runtime import launch
from fusedrnn.kernels.scan import plan as planner
from tests.helpers.child import in_child
from tests.helpers.dry_gpu import CARDS, DryGpu
from tests.helpers.launch_count import TorchLaunches
from tests.helpers.offsets import narrow_products
from tests.scan import cells, oracle
from tests.scan.triton_loops import DIVISIONS, KINDS, arguments, divided_as, gated, stabilized

# For each kind of cell: H, B and the precision.
CASES = {
    "independent columns": (250, 32, "float16"),
    "a norm": (256, 32, "float16"),
    "two products": (256, 8, "tf32"),
    "heads": (1024, 16, "bfloat16"),
    "no product": (1000, 32, "float32"),
}
# Each kernel takes seconds to compile, so a card with no tensor cores gets only one kind.
KINDS_FOR = {"h100": list(CASES), "t4": ["independent columns"]}


def _launches(gpu, kind, T=2, B=None):
    """Our launches in a forward and a backward pass, apart from the products outside the loop."""
    H, usual_rows, precision = CASES[kind]
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    problem = cells.build(
        KINDS[kind], T, B or usual_rows, 80, H, dtype=getattr(torch, precision, torch.float32)
    )
    gpu.launches.clear()
    with (
        fusedrnn.use_backend("triton"),
        divided_as(kind),
        mock.patch.object(
            kernels, "matmul", lambda left, right, *_, **__: left.new_zeros(len(left), right.shape[1])
        ),
    ):
        oracle.run(fusedrnn.functional.scan, problem)
    return [dataclasses.asdict(each) for each in gpu.launches]


def _code(kernel, tiles):
    ptx = kernel.asm["ptx"]
    return {
        "mode": tiles.MODE,
        "barriers": ptx.count("ld.global.gpu.acquire"),
        "float atomics": len(re.findall(r"\b(?:atom|red)\.\S*f(?:16|32)", ptx)),
        "narrow offsets": narrow_products(kernel.asm["ttir"]),
        "fused": "fma.rn.f32" in ptx,
        "may fuse": re.findall(r"\b(?:add|sub|mul)\.f32", ptx),  # ptxas leaves alone those with .rn
        "flushes": re.findall(r"\b(?:add|sub|mul|fma|cvt)\.\S*ftz\S*", ptx),
    }


def _code_of_loop(loop):
    with mock.patch.object(launch, "_compiled", {}):
        kernels.run_loop(loop, *arguments(loop, 1, 1), 1, 1, False, torch.float32)
        ((key, kernel),) = launch._compiled.items()
    return _code(kernel, key[2])


def compile_cells(card):
    warnings.filterwarnings("error", ".*fusedrnn")  # a plan that does not fit must not fall back unseen
    found = {}
    with DryGpu(card) as gpu:
        for kind in KINDS_FOR[card]:
            with mock.patch.object(launch, "_compiled", {}):
                launches = _launches(gpu, kind)
                code = [_code(x, key[2]) for key, x in launch._compiled.items() if x.name == "scan_kernel"]
            counts = []
            with mock.patch.object(gpu, "load_binary", wraps=gpu.load_binary) as load_binary:
                _launches(gpu, kind, 1, B=CASES[kind][1] - 1)  # a new B may have the step recorded again
                for T in (3, 16):
                    with TorchLaunches() as theirs:
                        counts.append([len(_launches(gpu, kind, T, B=CASES[kind][1] - 1)), len(theirs.names)])
            found[kind] = {
                "launches": launches,
                "code": code,
                "counts": counts,
                "new": load_binary.call_count,
            }
        return found, _code_of_loop(stabilized(8)), _shrinking(gpu) if card == "h100" else None


def _shrinking(gpu):
    """If the best plan has too few warps: the spills of each compiled kernel, and of the launched one."""
    ranked, loop = planner.ranked, gated(2048, gates=4)

    def one_warp_first(*args):
        streaming = [plan for plan in ranked(*args) if not plan.tiles.RESIDENT]
        large = next(plan for plan in streaming if plan.tiles.BLOCK_B == plan.tiles.BLOCK_H == 32)
        return [large._replace(warps=1), *streaming]

    spills, load_binary = [], gpu.load_binary

    def record(name, *args):
        loaded = load_binary(name, *args)
        spills.extend([loaded[0].stack_bytes] if name == "scan_kernel" else [])
        return loaded

    with mock.patch.object(planner, "ranked", one_warp_first), mock.patch.object(gpu, "load_binary", record):
        kernels.run_loop(loop, *arguments(loop, 1, 32, torch.float16), 1, 32, False, torch.float16)
    return spills, gpu.launches[-1].binary.stack_bytes


def assert_sound(kind, found, card):
    _, barriers, _ = DIVISIONS[kind]
    scans = [each for each in found["launches"] if each["binary"]["name"] == "scan_kernel"]
    tensor_cores = bool(barriers) and card.arch >= 80
    assert len(scans) == 2 and len(found["launches"]) == (4 if barriers else 2)
    for each, code in zip(scans, found["code"], strict=True):
        binary = each["binary"]
        assert binary["stack_bytes"] == 0, "it spills"
        assert binary["shared_bytes"] <= card.shared_bytes
        assert bool(binary["matrix_unit"]) == tensor_cores
        assert each["cooperative"] == bool(barriers)
        assert not barriers or each["programs"] <= card.sm_count
        assert code["barriers"] == barriers and not code["float atomics"]
        assert not code["narrow offsets"]
        assert not code["may fuse"] and not code["flushes"]
        assert code["fused"] or tensor_cores or not barriers, "a matrix product lost its fused multiply-adds"
        assert code["mode"] == ("resident" if tensor_cores or not barriers else "streaming")
    assert found["counts"][0] == found["counts"][1], "the number of launches depends on T"
    assert found["new"] == 0, "a new T or B compiled a kernel"


def assert_one_round_trip(binary):
    """Between the barrier and the next, a program loads the operand and nothing else, all at once."""
    _, step = re.split(r"LDG\.E\.64\.STRONG\.GPU STS", binary["traffic"].partition("RED")[2])
    first, *between, rest = re.split(r"LDG\.E\.128\.STRONG\.GPU", step)
    assert between and not any("STS" in gap for gap in between), "a load waits for the one before it"
    assert "LDG" not in "".join([first, *between, rest]), "the state or a bias is not in registers"


@pytest.mark.parametrize("card", KINDS_FOR)
def test_kernels_compile_for_triton_cells(card, subtests):
    found, exact, shrinking = in_child(compile_cells, card)
    assert not (exact["fused"] or exact["may fuse"] or exact["flushes"]), exact
    for kind in KINDS_FOR[card]:
        with subtests.test(kind):
            assert_sound(kind, found[kind], CARDS[card])
    if card == "h100":
        for each in found["independent columns"]["launches"]:
            if each["cooperative"]:
                assert_one_round_trip(each["binary"])
        assert found["heads"]["launches"][1]["programs"] >= 4 * 8, "the heads run one after another"
        spills, launched = shrinking
        assert spills[0] > 0 and spills[-1] == launched == 0, "a kernel that spills was not replaced"
