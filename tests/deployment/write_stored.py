"""Writes an exported program whose compiled cells are in today's graph format.

Run `python -m tests.deployment.write_stored` on the oldest torch, for each new format. Keep the old files.
"""

import json
from pathlib import Path

import torch
from torch import nn

import fusedrnn
from fusedrnn.records.calls import layer_from

FOLDER = Path(__file__).with_name("stored")


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = fusedrnn.Recurrent(fusedrnn.cells.LayerNormLSTMCell(3, 4), clip_threshold=0.5)
        self.gru = fusedrnn.GRU(4, 3, bidirectional=True)

    def forward(self, input, lengths):
        return self.gru(self.cell(input, lengths=lengths)[0], lengths=lengths)[0]


def formats_in(program):
    calls = program.graph.find_nodes(op="call_function", target=torch.ops.fusedrnn.scan.default)
    return [json.loads(node.args[3])["format"] for node in calls if not layer_from(node.args[3])]


if __name__ == "__main__":
    torch.manual_seed(0)
    example, shapes = (torch.randn(5, 2, 3), torch.tensor([5, 3])), ({0: torch.export.Dim("T")}, None)
    program = torch.export.export(Cells(), example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the files of this machine
    path = FOLDER / f"graph-format-{formats_in(program)[0]}.pt2"
    assert not path.exists(), f"{path} is never rewritten"
    torch.export.save(program, path)
