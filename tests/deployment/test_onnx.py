"""Models that were exported at one length and batch size match in ONNX Runtime at others.

An export takes seconds, so each holds several layers.
"""

import functools
import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence

import fusedrnn
from fusedrnn.trainer.language.model import LanguageModel, LanguageModelSettings
from fusedrnn.trainer.speech.transducer_model import Encoder, TransducerModelSettings
from tests.helpers.compare import assert_matches
from tests.scan import forms
from tests.scan.oracle import tensors_of

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def leaves(nest):
    return [nest] if isinstance(nest, torch.Tensor) else [leaf for part in nest for leaf in leaves(part)]


class Model(nn.Module):
    """Calls `function(*layers, *inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for name, weight in self.named_parameters():
            if "peephole" in name:  # they start at zero, where losing them would change no output
                nn.init.normal_(weight, std=0.5)
        self.eval()

    def forward(self, *inputs):
        return leaves(self.function(*self.layers, *inputs))


def check(model, inputs_of, *, dynamo=True, sizes=((11, 4), (1, 1))):
    """Export at T = 7 and B = 5, compare at `sizes`, and return the types of the graph's nodes."""
    example = inputs_of(7, 5)
    axes = [
        [axis for axis in range(x.dim()) if x.shape[axis] != other.shape[axis]]
        for x, other in zip(example, inputs_of(8, 6), strict=True)
    ]
    names = [f"input{k}" for k in range(len(example))]
    if dynamo:
        shapes = (tuple(dict.fromkeys(each, Dim.DYNAMIC) for each in axes),)
        program = torch.onnx.export(model, example, input_names=names, dynamic_shapes=shapes, verbose=False)
        data = program.model_proto.SerializeToString()
    else:
        file, shapes = io.BytesIO(), dict(zip(names, axes, strict=True))
        torch.onnx.export(model, example, file, input_names=names, dynamic_axes=shapes, dynamo=False)
        data = file.getvalue()
    onnx.checker.check_model(data)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(data, options)
    for T, B in sizes:
        inputs = inputs_of(T, B)
        got = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
        with torch.no_grad(), fusedrnn.use_backend("reference"):
            expected = model(*inputs)
        assert_matches(dict(enumerate(map(torch.tensor, got))), dict(enumerate(expected)))
    return [node.op_type for node in onnx.load_from_string(data).graph.node]


def ragged(T, B):
    """The input, with NaN as padding; lengths, with a full row and an empty one; resets; and a state."""
    lengths = torch.tensor([T, 0, T // 2, T - 1, 1, 1])[:B]
    input = torch.randn(T, B, 3).masked_fill((torch.arange(T)[:, None] >= lengths)[..., None], torch.nan)
    return input, lengths, torch.rand(T, B) < 0.3, torch.randn(4, B, 4)


def test_layers_that_onnx_has_become_its_nodes():
    def run(lstm, gru, relu, tanh, lstmp, cell, x, lengths, h):
        return (
            lstm(x, (h, h.cos()), lengths=lengths),
            gru(x.transpose(0, 1), h[:2], lengths=lengths),
            relu(x, h[:2], lengths=lengths),
            tanh(x.nan_to_num()),
            lstmp(x, (h[:1], h[1:2]), lengths=lengths),
            cell(x[0].nan_to_num(), (h[0], h[1])),
        )

    model = Model(
        run,
        fusedrnn.LSTM(3, 4, 2, bidirectional=True, peephole=True, dropout=0.5, clip_threshold=1.0),
        fusedrnn.GRU(3, 4, bidirectional=True, batch_first=True, recurrent_dropout=0.5),
        fusedrnn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
        fusedrnn.RNN(3, 4, bias=False),
        fusedrnn.LSTMP(3, 4, delay=1),
        fusedrnn.LSTMCell(3, 4, peephole=True),
    )
    nodes = check(model, lambda T, B: (*ragged(T, B)[:2], torch.randn(4, B, 4)))
    assert [nodes.count(kind) for kind in ("LSTM", "GRU", "RNN", "Scan")] == [4, 1, 2, 0]


def test_projections_resets_and_decay_become_scans():
    def run(lstm, gru, lstmp, x, lengths, reset, h):
        return (
            lstm(x, (h[:2, :, :2], h[2:]), lengths=lengths, reset=reset),
            gru(x, lengths=lengths, reset=reset),
            lstmp(x, (h[:2, :, :2], h[2:]), lengths=lengths),
        )

    model = Model(
        run,
        fusedrnn.LSTM(3, 4, bidirectional=True, proj_size=2, peephole=True),
        fusedrnn.GRU(3, 4),
        fusedrnn.LSTMP(3, 4, 2, 1, delay=-2, decay_time=10),
    )
    assert check(model, ragged).count("Scan") == 4


def test_cells_and_steps_become_scans():
    def run(recurrent, linear, x, lengths, reset, h):
        def step(state, input):
            new = torch.tanh(linear(input) + state * h[1]) * torch.tensor(0.5)
            return new, (new, state.sum(1))

        scanned = fusedrnn.functional.scan(step, h[0], x, lengths=lengths, reverse=True)
        return recurrent(x, lengths=lengths, reset=reset), scanned

    cell = fusedrnn.cells.Zoneout(fusedrnn.cells.LayerNormLSTMCell(3, 4), 0.1)
    model = Model(run, fusedrnn.Recurrent(cell, clip_threshold=1.0), nn.Linear(3, 4))
    assert check(model, ragged).count("Scan") == 2


def test_cell_that_starts_from_a_state_of_its_own():
    class Learned(nn.RNNCell):
        def forward(self, x, h=None):
            return super().forward(x, self.bias_hh.expand(x.shape[0], -1) if h is None else h)

    def run(recurrent, x, lengths, reset, _):
        return recurrent(x, lengths=lengths, reset=reset)

    assert check(Model(run, fusedrnn.Recurrent(Learned(3, 4), reverse=True)), ragged).count("Scan") == 1


def test_cell_that_takes_the_len_of_its_input():
    class OneGate(nn.Linear):
        def forward(self, input, h=None):
            if h is None:
                h = input.new_zeros(len(input), 4)
            gate, candidate = super().forward(torch.cat([input, h], 1)).view(len(h), 2, 4).unbind(1)
            return h + gate.sigmoid() * (candidate.tanh() - h)

    model, usual = Model(lambda layer, x: layer(x), fusedrnn.Recurrent(OneGate(7, 8))), len
    assert check(model, lambda T, B: (torch.randn(T, B, 3),)).count("Scan") == 1
    assert len is usual


@pytest.mark.parametrize("dynamo", [True, False])
def test_tables_and_limits(dynamo):
    def run(table, clip, mean, peak, total, ids, offsets):
        flat = ids.flatten()
        return clip(table(ids)), mean(ids), peak(flat, offsets), total(flat, offsets, flat / 3)

    model = Model(
        run,
        fusedrnn.MaxChange(fusedrnn.Embedding(6, 3, sparse=True, row_dropout=0.5), 1.0, 0.1),
        fusedrnn.ClipGradient(1.0),
        fusedrnn.EmbeddingBag(6, 3, padding_idx=1),
        fusedrnn.EmbeddingBag(6, 3, mode="max", padding_idx=-1),
        fusedrnn.EmbeddingBag(6, 3, mode="sum", include_last_offset=True),
    )
    # The first bag is empty, and the last offset leaves some ids out.
    check(model, lambda T, B: (torch.randint(6, (T, B)), torch.arange(-1, B).clamp(min=0) * T), dynamo=dynamo)


def test_a_negative_id_counts_from_the_end_of_the_table():
    weight, ids = torch.randn(5, 2), torch.tensor([[-1, 0], [-2, -5], [-4, 3], [-1, -1]])
    tables = [fusedrnn.Embedding.from_pretrained(weight, padding_idx=-1)] + [
        fusedrnn.EmbeddingBag.from_pretrained(weight, mode=mode, padding_idx=padding_idx)
        for mode, padding_idx in [("sum", None), ("mean", 1), ("max", -1)]
    ]
    model = Model(lambda *arguments: [table(arguments[-1]) for table in arguments[:-1]], *tables)
    program = torch.onnx.export(model, (ids % 5,), input_names=["ids"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    got = session.run(None, {"ids": ids.numpy()})
    assert_matches(dict(enumerate(map(torch.tensor, got))), dict(enumerate(model(ids % 5))))


def test_each_kind_of_state_and_input():
    def run(w, h, x, lengths):
        def new(sources, *shape):
            """Some of the inputs' numbers, so that T and B stay dynamic."""
            source = next(sources)
            return source[(..., *[slice(size) for size in shape[-1:] if type(size) is int])]

        results = []
        for kind, sources in {
            forms.refractory_count: iter([h, h, x]),
            forms.latch: iter([h, h, x]),
            forms.shared_numbers: iter([h, x[:, 0, 0], x, x[:, 0, 1]]),
            forms.scalar_and_vector: iter([h[0], h[0, 0], x[:, 0, 0]]),
        }.items():
            options = {"lengths": lengths, "reverse": True} if kind in forms.BATCHED else {}
            problem = kind(functools.partial(new, sources), w.weight, *x.shape[:2])
            results += tensors_of(fusedrnn.functional.scan(*problem, length=x.shape[0], **options))
        return results

    def inputs_of(T, B):
        return torch.randn(B, 4), torch.randn(T, B, 4), torch.linspace(T, 1, B).long()

    assert check(Model(run, nn.Linear(4, 4, bias=False)), inputs_of).count("Scan") == 4


def test_the_default_language_model():
    def run(model, words, targets, h, c):
        output, state = model.features(words, [(h, c)])
        return model.decoder(output), state, model(words, targets, None)[1]

    def inputs_of(T, B):
        return (
            torch.randint(50, (T, B)),
            torch.randint(50, (T, B)),
            torch.randn(1, B, 64),
            torch.randn(1, B, 512),
        )

    check(Model(run, LanguageModel(50, LanguageModelSettings())), inputs_of)


def test_the_default_transducers_encoder():
    encoder = Encoder(
        TransducerModelSettings(), {"mean": torch.randn(8), "deviation": torch.rand(8) + 1}, 250
    )
    nodes = check(
        Model(Encoder.__call__, encoder),
        lambda T, B: (torch.randn(T, B, 8), torch.linspace(T, 1, B).long()),
        sizes=[(32, 3), (1, 1)],
    )
    assert nodes.count("LSTM") == 3


def test_the_torchscript_exporter_takes_plain_layers():
    model = Model(lambda lstm, gru, x: gru(lstm(x)[0]), fusedrnn.LSTM(3, 4), fusedrnn.GRU(4, 2))
    assert {"LSTM", "GRU"} <= set(check(model, lambda T, B: (torch.randn(T, B, 3),), dynamo=False))


class Counting(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, input, state):
        self.calls += 1
        return input * self.calls


class WithoutRows(nn.Module):
    def forward(self, input, state=None):
        return input, torch.tensor(0) if state is None else state[1] + 1


def call(layer, x):
    return layer(x)


REFUSED = {
    "packed input": lambda: Model(
        lambda m, x: m(PackedSequence(x[0], torch.tensor([2])))[1], fusedrnn.LSTM(3, 4)
    ),
    "training mode": lambda: Model(call, fusedrnn.LSTM(3, 4, weight_dropout=0.5)).train(),
    "max_norm": lambda: Model(lambda m, x: m((x > 0).long()), fusedrnn.Embedding(2, 3, max_norm=1.0)),
    "the step cannot be a Scan node": lambda: Model(call, fusedrnn.Recurrent(Counting(0))),
    "writes to a tensor": lambda: Model(call, fusedrnn.Recurrent(Counting(nn.Buffer(torch.zeros(1))))),
    "its state is not": lambda: Model(call, fusedrnn.Recurrent(WithoutRows())),
    "express peephole": lambda: Model(call, fusedrnn.LSTM(3, 4, peephole=True)),
    "express a cell's loop": lambda: Model(call, fusedrnn.Recurrent(nn.GRUCell(3, 4))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_exported_raises_with_the_cause(cause, tmp_path):
    with pytest.raises(RuntimeError, match=f"fusedrnn cannot export this call to ONNX: .*{cause}"):
        model, path = REFUSED[cause](), tmp_path / "model.onnx"
        torch.onnx.export(model, (torch.randn(7, 2, 3),), path, dynamo="express" not in cause, verbose=False)
