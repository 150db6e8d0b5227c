"""The kernels of bags, the gradient clip and the cross-entropy compile for each card, at real sizes."""

import pytest
import torch

import fusedrnn
from fusedrnn.functional import clip_gradient, embedding_bag, linear_cross_entropy
from tests.helpers.child import in_child
from tests.helpers.dry_gpu import CARDS, DryGpu

# Between them the cards cover each dtype and mode.
CASES = {
    "t4": (torch.float16, "mean", 64),
    "a100": (torch.float32, "max", 128),
    "rtx4090": (torch.bfloat16, "sum", 17),
    "h100": (torch.float32, "sum", 400),
}


def compile_for(card):
    dtype, mode, width = CASES[card]
    table, binaries = torch.zeros(33278, width, dtype=dtype, requires_grad=True), []
    with DryGpu(card, disassemble=lambda name: False) as gpu, fusedrnn.use_backend("triton"):
        for shape in ((32, 24), (7, 30)):
            ids = torch.randint(len(table), shape)
            weights = torch.ones(shape, dtype=dtype, requires_grad=True) if mode == "sum" else None
            rows = embedding_bag(ids, table, mode=mode, per_sample_weights=weights)
            clip_gradient(clip_gradient(rows, 1.0), 1.0, "value").sum().backward()
            linear_cross_entropy(torch.zeros(3, width, dtype=dtype), table, ids[:3, 0]).backward()
            binaries.append(len({id(launch.binary) for launch in gpu.launches}))
    return binaries, [(launch.binary.name, launch.binary.stack_bytes) for launch in gpu.launches]


@pytest.mark.parametrize("card", CARDS)
def test_compiles_once_without_spilling(card):
    binaries, spills = in_child(compile_for, card)
    names = "bag_reduce embedding_partials embedding_sums clip_rows clip_elements".split()
    names += ["rnnt_score", "rnnt_gradient"] + ["bag_sample_weights"] * (CASES[card][1] == "sum")
    assert set(map(tuple, spills)) == {(f"{name}_kernel", 0) for name in names}
    assert binaries[0] == binaries[1]
