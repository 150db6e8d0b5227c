"""The modules that `write.py` exports and traces. Each returns its output and then a loss."""

import re
import zipfile

import torch
from torch import nn

import fusedrnn
from fusedrnn import functional
from tests.released import cases, cases_0_2


def text_of(path):
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.read(member).decode("latin-1") for member in archive.namelist())


def ops_named_in(folder):
    paths = [*folder.glob("exported*.pt2"), *folder.glob("traced*.pt")]
    return {op for path in paths for op in re.findall(r"ops\.fusedrnn\.(\w+)", text_of(path))}


class Exported(nn.Module):
    """Calls every op of 0.1.0 that an exported program can name on a CPU."""

    def __init__(self):
        super().__init__()
        self.model, self.joiner = cases.every_module().eval(), nn.Linear(3, 4)

    def forward(self, ids):
        logits, loss = cases.forward(self.model, ids)
        floats = logits[:, :, 0], logits[:, 0], self.joiner.weight, self.joiner.bias
        integers = cases.TARGETS, cases.LENGTHS, cases.TARGET_LENGTHS
        return logits, loss + fusedrnn.functional.rnnt_joint_loss(*floats, *integers)


class Traced(nn.Module):
    """The LSTMs and the embedding."""

    def __init__(self):
        super().__init__()
        self.table = fusedrnn.Embedding(6, 3, sparse=True)
        self.lstm = fusedrnn.LSTM(3, 3, bidirectional=True, peephole=True, clip_threshold=0.1, bptt_steps=4)
        self.lstmp = fusedrnn.LSTMP(6, 3, 2, 1, delay=-2, zeroing_threshold=0.3)
        self.cell = fusedrnn.LSTMCell(3, 3, peephole=True)

    def forward(self, ids):
        output = self.lstmp(self.lstm(self.table(ids))[0], grad_window=(1, None))[0]
        return output, output.square().sum() + self.cell(output[0], (output[1], output[2]))[0].sum()


class ExportedCells(nn.Module):
    """Calls the ops that 0.2.0 added."""

    def __init__(self):
        super().__init__()
        self.model = cases_0_2.every_module().eval()

    def forward(self, ids):
        return cases_0_2.forward(self.model, ids)


class AnyLength(nn.Module):
    """For a dynamic T: bags with offsets and weights, and a `scan` whose output is not its state."""

    def __init__(self):
        super().__init__()
        self.table, self.bag = fusedrnn.Embedding(6, 3), fusedrnn.EmbeddingBag(6, 3, mode="sum")
        self.lstm, self.gru = fusedrnn.LSTM(3, 3, bptt_steps=2), fusedrnn.GRU(3, 3)
        self.weight, self.rate = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.rand(2, 3))

    def step(self, h, inputs):
        x, gate = inputs
        h = h + self.rate * gate * (torch.tanh(x + h @ self.weight) - h)
        return h, h.square().mean(-1)

    def forward(self, ids):
        flat = ids.flatten()
        x = self.table(ids) + self.bag(flat, torch.tensor([0, 1]), (flat + 1) / 4)
        x = self.gru(self.lstm(x)[0] + x)[0]
        last, energy = functional.scan(self.step, x[0], (x, x[..., :1].sigmoid()), clip_threshold=0.5)
        return energy, energy.sum() + last.sum()


class InBfloat16(nn.Module):
    """Its recurrent ops name the back end "cpu_bfloat16"."""

    def __init__(self):
        super().__init__()
        self.table, self.gru = fusedrnn.Embedding(6, 4), fusedrnn.GRU(4, 4)
        self.lstm = fusedrnn.LSTM(4, 5, proj_size=4, peephole=True)
        self.bfloat16()

    def forward(self, ids):
        x = self.table(ids)
        output = (self.lstm(x)[0] + self.gru(x)[0]).float()
        return output, output.sum()


class ForTriton(nn.Module):
    """Calls each op that names a back end, but for the LSTM, on two steps: the interpreter is slow."""

    def __init__(self):
        super().__init__()
        self.table, self.bag = fusedrnn.Embedding(6, 3), fusedrnn.EmbeddingBag(6, 3)
        self.gru, self.decoder = fusedrnn.GRU(3, 3, clip_threshold=0.5), nn.Linear(3, 6)
        self.cell = fusedrnn.Recurrent(fusedrnn.cells.LayerNormGRUCell(3, 3))

    def forward(self, ids):
        x = self.table(ids) + self.bag(ids)
        x = self.gru(x)[0] + self.cell(x)[0]
        weight, bias = self.decoder.weight, self.decoder.bias
        integers = cases.TARGETS, torch.tensor([2, 1]), cases.TARGET_LENGTHS
        loss = functional.linear_cross_entropy(x, weight, ids, linear_bias=bias)
        loss = loss + functional.rnnt_joint_loss(x, x.flip(0), weight, bias, *integers)
        return x, loss + functional.rnnt_loss(x[:, :, None] * x[:, None], *integers)


class TracedCells(nn.Module):
    """The modules that 0.2.0 added and that can be traced. Their options keep PyTorch's own ops out."""

    def __init__(self):
        super().__init__()
        self.table = fusedrnn.Embedding(6, 3)
        self.bag = fusedrnn.EmbeddingBag(6, 3, sparse=True, scale_grad_by_freq=True)
        self.gru = fusedrnn.GRU(3, 2, bidirectional=True, clip_threshold=0.3)
        self.rnn = fusedrnn.RNN(4, 3, bptt_steps=2)

    def forward(self, ids):
        output = self.rnn(self.gru(self.table(ids) + self.bag(ids.T))[0], grad_window=(1, None))[0]
        return output, output.square().sum()
