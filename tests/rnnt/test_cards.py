"""The kernels compile for real cards."""

import dataclasses
from functools import partial

import pytest
import torch

import fusedrnn
from fusedrnn.nn.rnnt import RNNTLoss
from fusedrnn.ops.rnnt import rnnt_joint_loss
from tests.helpers.child import in_child
from tests.helpers.dry_gpu import CARDS, DryGpu
from tests.rnnt.cases import make

# Between them the cards cover each dtype and option, and rows narrower and wider than a tile.
CASES = {
    "t4": (torch.float16, 29, "relu", {"clamp": 1}),
    "a100": (torch.float32, 4097, "tanh", {}),
    "rtx4090": (torch.float32, 1024, "leaky_relu", {}),
    "h100": (torch.bfloat16, 500, "tanh", {"fused_log_softmax": False}),
}


def compile_for(card):
    dtype, vocabulary, activation, options = CASES[card]
    losses = {"joint": partial(rnnt_joint_loss, activation=activation), "plain": RNNTLoss(**options)}
    counts = []
    with DryGpu(card, disassemble=lambda name: False) as gpu, fusedrnn.use_backend("triton"):
        for frames, labels in [((4, 2, 3), (2, 3, 0)), ((16,), (15,))]:
            for kind, loss in losses.items():
                floats, integers = make(kind, frames, labels, vocabulary, hidden=256, dtype=dtype)
                loss(*[x.requires_grad_() for x in floats], *integers).backward()
            counts.append(len({id(launch.binary) for launch in gpu.launches}))
    assert counts[0] == counts[1], "a new B, T or U compiled a kernel"
    return [dataclasses.asdict(launch.binary) for launch in gpu.launches]


@pytest.mark.parametrize("card", CARDS)
def test_compiles_without_spilling(card):
    binaries = in_child(compile_for, card)
    names = {f"rnnt_{name}_kernel" for name in ("score", "gradient", "paths", "join", "join_backward")}
    assert {binary["name"] for binary in binaries} == names
    assert [binary for binary in binaries if binary["stack_bytes"]] == []
