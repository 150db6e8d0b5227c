"""The kernels of a sparse training step compile for each card, at real sizes."""

import pytest
import torch

import fusedrnn
from fusedrnn import optim
from fusedrnn.dispatch.backend import launchers
from fusedrnn.nn.embedding import Embedding
from tests.helpers.child import in_child
from tests.helpers.dry_gpu import CARDS, DryGpu


def compile_for(card):
    with DryGpu(card, disassemble=lambda name: False) as gpu, fusedrnn.use_backend("triton"):
        table = Embedding(33278, 400, sparse=True)
        half = Embedding(1000, 128, dtype=torch.bfloat16)
        half(torch.randint(1000, (5600,))).sum().backward()
        dense = torch.nn.Linear(1150, 4600)
        dense(torch.ones(1150)).sum().backward()
        binaries = []
        for count in (5600, 333):
            table.zero_grad()
            table(torch.randint(33278, (count,))).sum().backward()
            for limits in ({}, {"max_change": 0.75}):
                optim.Adam([table.weight, *dense.parameters()][: 2 + count % 2], **limits).step()
            binaries.append(len({id(launch.binary) for launch in gpu.launches}))
    kernels = launchers("triton", "optimizer_step")
    code = [
        compiled.asm["ptx"]
        for kernel in (kernels.step_measure_kernel, kernels.step_apply_kernel)
        for compiled in kernel.device_caches[0][0].values()
    ]
    return {
        "spills": {launch.binary.name: launch.binary.stack_bytes for launch in gpu.launches},
        "registers": max(launch.binary.registers for launch in gpu.launches),
        "binaries": binaries,
        "wide loads": [text.count("ld.global.v4.b32") for text in code],
    }


@pytest.mark.parametrize("card", CARDS)
def test_compiles_once_with_wide_loads_and_no_spills(card):
    result = in_child(compile_for, card)
    assert len(result["spills"]) == 7 and not any(result["spills"].values())
    assert result["registers"] <= 128
    assert result["binaries"][0] == result["binaries"][1]
    assert len(result["wide loads"]) == 3 and min(result["wide loads"]) >= 5
