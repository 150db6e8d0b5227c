"""What the generated kernels do on an H100, as read from their compiled code."""

import re
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import fusedrnn
from fusedrnn.kernels import scan as kernels
from fusedrnn.kernels.runtime import launch
from fusedrnn.kernels.scan import pass_source
from tests.helpers.child import in_child
from tests.helpers.dry_gpu import DryGpu
from tests.helpers.offsets import narrow_products
from tests.scan import cells, oracle
from tests.scan.triton_loops import arguments, stabilized

# The cell, H, B and the dtype. The first two keep their weights in registers, and the last in shared memory.
SMALL = {
    "GRU": ("gru", 64, 32, "float32"),
    "ODE": (cells.RungeKutta, 64, 32, "float32"),
    "larger GRU": ("gru", 128, 1000, "float16"),
}
OLD_PROGRAM = Path(__file__).parents[1] / "released/0.2.0/exported-triton-ops.pt2"


def _summary(kernel, tiles, launched):
    ptx, ttir = kernel.asm["ptx"], kernel.asm["ttir"]
    *_, around_steps, steps = ttir.split("scf.for")
    return {
        "programs": launched.programs,
        "cooperative": launched.cooperative,
        "spills": launched.binary.stack_bytes,
        "tensor cores": bool(launched.binary.matrix_unit),
        "barriers": ptx.count("ld.global.gpu.acquire"),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "dots": ttir.count("tt.dot "),
        "rounds operands": any(product.TF32 for product in tiles.PRODUCTS),
        "loads in a step": steps.partition("scf.yield")[0].count("tt.load "),
        "loads between steps": around_steps.count("tt.load "),
        "narrow offsets": narrow_products(ttir),
    }


def _scans(gpu, work):
    """A summary of each scan that `work` launches, and whether it launches our own large product."""
    gpu.launches.clear()
    with mock.patch.object(launch, "_compiled", {}), fusedrnn.use_backend("triton"):
        work()
        compiled = [(x, key[2]) for key, x in launch._compiled.items() if x.name == "scan_kernel"]
    launched = [each for each in gpu.launches if each.binary.name == "scan_kernel"]
    own_matmul = any(each.binary.name == "matmul_kernel" for each in gpu.launches)
    return [
        _summary(*code, each) | {"own matmul": own_matmul}
        for code, each in zip(compiled, launched, strict=True)
    ]


def _training(gpu, cell, H, B, dtype, **options):
    problem = cells.build(cell, T=2, B=B, H=H, dtype=getattr(torch, dtype))
    return _scans(gpu, lambda: oracle.run(fusedrnn.functional.scan, problem, **options))


@torch.no_grad()
def _precisions(gpu):
    """By the layer, and then by whether TF32 is allowed to cuDNN and to `torch.matmul`."""
    layers = {"step": fusedrnn.Recurrent(nn.RNNCell(8, 256)), "RNN": fusedrnn.RNN(8, 256)}
    old = torch.export.load(OLD_PROGRAM).module()
    found = {}
    for cudnn, matmul in ((True, False), (False, True)):
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = cudnn, matmul
        for name, layer in layers.items():
            (found[f"{name}, {'cudnn' if cudnn else 'matmul'}"],) = _scans(
                gpu, lambda x=layer: x(torch.zeros(2, 16, 8))
            )
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    # The first scan of this program is its GRU. Only that one is run, on zeros.
    node = next(x for x in old.graph.nodes if x.target == torch.ops.fusedrnn.scan.default)
    args = torch.fx.node.map_arg(
        node.args, lambda x: torch.zeros(x.meta["val"].shape, dtype=x.meta["val"].dtype)
    )
    (found["old GRU"],) = _scans(gpu, lambda: node.target(*args))
    return found


def compile_for_h100():
    warnings.filterwarnings("error", ".*fusedrnn")  # a plan that does not fit must not fall back unseen
    with DryGpu("h100") as gpu:
        found = {name: _training(gpu, *case) for name, case in SMALL.items()}
        found["projected"] = _training(gpu, cells.ProjectedLSTM, 512, 32, "float16", clip_threshold=1.0)
        found["no product"] = _training(gpu, "lif", 100, 2, "float32")
        loop, narrow = stabilized(8), ("(t.to(tl.int32) * B.to(tl.int32) + rows)",) * 2
        with mock.patch.dict(pass_source._ROWS, step=narrow):
            work = lambda: kernels.run_loop(loop, *arguments(loop, 1, 1), 1, 1, False, torch.float32)  # noqa: E731
            found["broken on purpose"] = _scans(gpu, work)
        return found, _precisions(gpu)


def assert_needs_no_exchange(scan):
    assert not (scan["barriers"] or scan["atomics"] or scan["cooperative"] or scan["spills"])
    assert scan["loads in a step"] == 0, "a step reads an operand, a state or a weight from global memory"


def assert_follows_its_setting(found):
    for accurate, fast in (("step, cudnn", "step, matmul"), ("RNN, matmul", "RNN, cudnn")):
        assert found[fast]["rounds operands"] and not found[accurate]["rounds operands"]
        assert found[accurate]["tensor cores"] and found[accurate]["dots"] == 3 * found[fast]["dots"] > 0
    # The large products are PyTorch's own, and so follow its setting, unless they must follow another.
    assert not (found["step, cudnn"]["own matmul"] or found["step, matmul"]["own matmul"])
    assert found["RNN, cudnn"]["own matmul"] and found["RNN, matmul"]["own matmul"]
    assert not (found["old GRU"]["rounds operands"] or found["old GRU"]["own matmul"])


def test_kernels_compile_for_triton_as_they_were_planned(subtests):
    found, precisions = in_child(compile_for_h100)
    with subtests.test("precision"):
        assert_follows_its_setting(precisions)
    for name, (_, _, B, _) in SMALL.items():
        with subtests.test(name):
            forward, backward = found[name]
            for scan in forward, backward:
                assert_needs_no_exchange(scan)
                assert scan["programs"] >= min(B, 100) and scan["tensor cores"] == (name == "larger GRU")
    with subtests.test("a projection and a clip"):
        assert [scan["barriers"] for scan in found["projected"]] == [2, 2]
    with subtests.test("no product"):
        for scan in found["no product"]:
            assert_needs_no_exchange(scan)
            assert scan["loads between steps"] >= 8
    with subtests.test("offsets"):
        assert found.pop("broken on purpose")[0]["narrow offsets"]
        scans = [*precisions.values(), *(scan for each in found.values() for scan in each)]
        assert [line for scan in scans for line in scan["narrow offsets"]] == []
