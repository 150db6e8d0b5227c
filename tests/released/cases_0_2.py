"""How to open the files that hold what 0.2.0 added, and go on from them. The rules of `cases.py` hold."""

import warnings

import torch
from torch import nn

import fusedrnn
from fusedrnn import cells
from tests.released import cases
from tests.released.cases import IDS, LENGTHS, outputs_and_gradients

RESET = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 0], [1, 0], [0, 0]]).bool()


class DoubledLSTM(nn.LSTM):
    """A user's subclass. A stored pickle names it, so it stays in this file."""

    def forward(self, input):
        output, state = super().forward(input)
        return 2 * output, state


def converted(keep_type):
    stock = {
        "table": nn.Embedding(6, 3),
        "bag": nn.EmbeddingBag(6, 3, mode="max"),
        "lstm": nn.LSTM(3, 3),
        "gru": nn.GRU(3, 3),
        "rnn": nn.RNN(3, 3),
        "cell": nn.LSTMCell(3, 3),
    }
    if keep_type:
        stock["subclass"] = DoubledLSTM(3, 3)
    return fusedrnn.convert(nn.ModuleDict(stock), keep_type=keep_type, clip_threshold=0.5)


def converted_outputs(model):
    x = model.table(IDS) + model.bag(IDS.T)
    for layer in model.values():
        if isinstance(layer, nn.RNNBase):
            x = x + layer(x)[0]
    return x, x.square().sum() + model.cell(x[-1])[0].sum()


def every_module():
    """Zoneout is in eval mode, since a compiled step's draws have no promised order."""
    stock = {"num_layers": 2, "batch_first": True, "bidirectional": True}
    clipping = {"clip_threshold": 0.03, "grad_scale": 2.0, "bptt_steps": 4}
    dropouts = {"dropout": 0.2, "weight_dropout": 0.2, "recurrent_dropout": 0.2}
    return nn.ModuleDict(
        {
            "table": fusedrnn.Embedding(6, 4, sparse=True),
            "bag": fusedrnn.EmbeddingBag(6, 4, padding_idx=0, scale_grad_by_freq=True, sparse=True),
            "gru": fusedrnn.GRU(4, 2, **stock, **clipping, **dropouts),
            "rnn": fusedrnn.RNN(4, 4, nonlinearity="relu", clip_threshold=0.1, clip_mode="value"),
            "norm_lstm": fusedrnn.Recurrent(cells.LayerNormLSTMCell(4, 4), **clipping),
            "norm_gru": fusedrnn.Recurrent(cells.LayerNormGRUCell(4, 4), reverse=True),
            "slstm": fusedrnn.Recurrent(cells.SLSTMCell(4, 4, num_heads=2), batch_first=True),
            "zoneout": fusedrnn.Recurrent(cells.Zoneout(nn.GRUCell(4, 4), 0.25)).eval(),
            "clip": fusedrnn.ClipGradient(0.3, copy=False),
            "decoder": nn.Linear(4, 6),
        }
    )


def forward(model, ids):
    """The features and the loss of a small language model that calls each of `every_module`."""
    x = model.table(ids) + model.bag(ids.T)
    x = x + model.gru(x.transpose(0, 1), lengths=LENGTHS)[0].transpose(0, 1)
    x = x + model.rnn(x, reset=RESET, grad_window=(1, None))[0]
    x = x + model.norm_lstm(x, reset=RESET)[0] + model.norm_gru(x, lengths=LENGTHS)[0]
    x = x + model.slstm(x.transpose(0, 1))[0].transpose(0, 1) + model.zoneout(x)[0]
    weight, bias = model.decoder.weight, model.decoder.bias
    arguments = {"linear_bias": bias, "reduction": "sum", "ignore_index": 3}
    return x, fusedrnn.functional.linear_cross_entropy(model.clip(x), weight, ids.flip(0), **arguments)


def clip_counts(model):
    layers = [layer for layer in model.values() if hasattr(layer, "clip_stats")]
    counts = [list(each) for layer in layers for each in layer.clip_stats().values()]
    return {"clip counts": torch.tensor(counts)}


def train_once(model):
    torch.manual_seed(1)
    return outputs_and_gradients(model, forward(model, IDS)) | clip_counts(model)


def train_converted_once(model):
    return outputs_and_gradients(model, converted_outputs(model)) | clip_counts(model)


def adagrad(model):
    groups = fusedrnn.optim.components(model)
    return fusedrnn.optim.Adagrad(groups, lr=0.1, lr_decay=0.1, max_change=0.1)


def model_with_a_gru():
    """The model, and its `NaturalGradient`. That of 0.2.0 leaves the GRU out, with a warning."""
    model = nn.ModuleList([fusedrnn.Embedding(6, 3), fusedrnn.GRU(3, 4), fusedrnn.LSTM(4, 4)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model, fusedrnn.optim.NaturalGradient(model)


def gradients_outside_the_gru(model):
    output = model[2](model[1](model[0](IDS))[0])[0]
    found = outputs_and_gradients(model, [output.square().sum()])
    return {name: value for name, value in found.items() if not name.startswith("1.")}


def pickled_cells(folder):
    with torch.serialization.safe_globals([nn.ModuleDict, nn.Linear, nn.GRUCell]):
        return train_once(torch.load(folder / "cells.pt", weights_only=True))


def state_dicts_of_cells_and_adagrad(folder):
    saved, model = torch.load(folder / "cells-state.pt", weights_only=True), every_module()
    model.load_state_dict(saved["model"])
    optimizer = adagrad(model)
    optimizer.load_state_dict(saved["optimizer"])
    train_once(model)
    # The bias of an sLSTM's input gate has no gradient but rounding errors, which Adagrad would magnify.
    model.slstm.cell.bias.grad = None
    optimizer.step()
    return dict(model.state_dict())


def natural_gradient_state_beside_a_gru(folder):
    saved = torch.load(folder / "natural-gru-state.pt", weights_only=True)
    model, natural = model_with_a_gru()
    model.load_state_dict(saved["model"])
    natural.load_state_dict(saved["natural"])
    return gradients_outside_the_gru(model)


def _converted_and_reverted(model):
    found = train_converted_once(model)
    found["is an nn.LSTM"] = torch.tensor(float(isinstance(model.lstm, nn.LSTM)))
    assert {type(each).__module__.split(".")[0] for each in fusedrnn.revert(model).values()} <= {
        "torch",
        "tests",
    }
    return found | {"reverted": converted_outputs(model)[0]}


def pickled_conversion(folder):
    with torch.serialization.safe_globals([nn.ModuleDict]):
        return _converted_and_reverted(torch.load(folder / "converted.pt", weights_only=True))


def pickled_conversion_that_kept_types(folder):
    return _converted_and_reverted(torch.load(folder / "converted-kept.pt", weights_only=False))


def exported_cells(folder):
    module = torch.export.load(folder / "exported-cells.pt2").module()
    return outputs_and_gradients(module, module(IDS.flip(0)))


def program_with_another_length(folder):
    module = torch.export.load(folder / "exported-dynamic.pt2").module()
    return outputs_and_gradients(module, module(IDS[:5]))


def program_exported_in_bfloat16(folder):
    module = torch.export.load(folder / "exported-bfloat16.pt2").module()
    return outputs_and_gradients(module, module(IDS.flip(0)))


def every_op_exported_for_triton(folder):
    module, device = cases.load_for_triton(folder / "exported-triton-ops.pt2")
    return outputs_and_gradients(module, module(IDS[1:3].to(device)))


def traced_cells(folder):
    module = torch.jit.load(folder / "traced-cells.pt")
    return outputs_and_gradients(module, module(IDS[:5]))


SAVED = [
    *cases.SAVED,
    pickled_cells,
    state_dicts_of_cells_and_adagrad,
    natural_gradient_state_beside_a_gru,
    pickled_conversion,
    pickled_conversion_that_kept_types,
    exported_cells,
    program_with_another_length,
    program_exported_in_bfloat16,
    every_op_exported_for_triton,
    traced_cells,
]

_SMALL_LM = "--embedding-size 3 --hidden-size 4 --batch-size 4 --window 6 --lr 1"
RUNS = cases.RUNS | {
    "ctc": "--layers 1 --hidden-size 2 --stack 1 --batch-size 3 --lr 0.03",
    "lm-gru": f"{_SMALL_LM} --cell gru --weight-dropout 0.3 --clip-threshold 0.01 --tokens characters",
    "lm-layer-norm-lstm": f"{_SMALL_LM} --cell layer-norm-lstm --bptt-steps 4 --max-vocabulary 6",
    "lm-slstm": f"{_SMALL_LM} --cell slstm --momentum 0.5",
}
