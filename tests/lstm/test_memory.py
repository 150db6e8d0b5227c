"""What a call keeps for its backward pass."""

import pytest
import torch

import fusedrnn
from fusedrnn.ops.scan import op
from tests.helpers.backends import running_on

pytestmark = pytest.mark.parametrize("backend", ["cpu", "triton"])
T, B, H = 8, 4, 32


def kept_floats(module, backend, **options):
    """For each step, row and cell of a layer, beyond the parameters and the call's own input."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with running_on(backend) as device, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        input = torch.randn(T, B, 3, device=device)
        module.to(device)(input, **options)
    for tensor in (input, *module.parameters()):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storages.values()) / 4 / (T * B * H * getattr(module, "num_layers", 1))


@pytest.mark.parametrize(
    "arguments", [{}, {"proj_size": 8}, {"num_layers": 2, "peephole": True, "clip_threshold": 1}]
)
def test_at_most_seven_floats(backend, arguments):
    assert 5 < kept_floats(fusedrnn.LSTM(3, H, **arguments), backend) <= 7


@pytest.mark.parametrize(
    "make",
    [
        lambda: fusedrnn.LSTM(3, H, proj_size=8),
        lambda: fusedrnn.GRU(3, H),
        lambda: fusedrnn.Recurrent(fusedrnn.cells.LayerNormLSTMCell(3, H)),
    ],
)
def test_steps_outside_the_window_keep_nothing(backend, make):
    module = make()
    assert kept_floats(module, backend, grad_window=(T // 2, None)) <= 0.55 * kept_floats(module, backend)


def test_no_grad_keeps_nothing(backend, monkeypatch):
    forward, results = op._forward, []
    monkeypatch.setattr(op, "_forward", lambda *args: results.append(forward(*args)) or results[-1])
    with torch.no_grad():
        assert kept_floats(fusedrnn.LSTM(3, H, bidirectional=True), backend) == 0
    assert [len(each) for each in results] == [3], "more than the state, the cell and the output"


def test_only_the_last_backward_pass_may_spend_what_was_kept(backend):
    with running_on(backend) as device:
        module = fusedrnn.LSTM(3, H, proj_size=8, peephole=True, device=device)
        loss = module(torch.randn(T, B, 3, device=device))[0].square().sum()
        passes = [
            torch.autograd.grad(loss, list(module.parameters()), retain_graph=again)
            for again in (True, True, False)
        ]
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(*passes, strict=True))
