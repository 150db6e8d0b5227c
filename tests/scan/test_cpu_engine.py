"""On a CPU the generated loops skip padding, run windows and directions together, and reuse memory."""

import functools
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn.cpu import scan as cpu
from fusedrnn.records.loops import Buffer, Carry, Constant, Direction, Load, Loop, Pass, Stage, Store
from tests.helpers.backends import running_on
from tests.lstm.cases import assert_like_reference
from tests.scan import cells
from tests.scan.checks import assert_compiles_and_matches


@pytest.fixture
def launches():
    with mock.patch.object(cpu, "run_loops", wraps=cpu.run_loops) as run_loops:
        yield run_loops.call_args_list


def test_no_work_is_done_for_a_row_that_has_ended():
    """This loop ignores its masks, so whatever it computed for the padding would show."""
    buffers = Buffer("step", 1), Buffer("step", 3), Buffer("sequence", 3), Buffer("carry", 3)
    stores = Store(0, 1, 0, "set", (1,)), Store(0, 2, 0, "add", (1,)), Store(0, 3, 0, "set", (1,))
    loop = Loop(buffers, (Stage((Pass((3,), (Constant(1.0), Load(0, 0, (0,))), stores),), ()),))
    lengths = torch.tensor([1, 4, 0])
    active = (torch.arange(4)[:, None] < lengths).float().unsqueeze(2)
    output, visits, carry = (
        torch.full((4, 3, 3), 7.0),
        torch.zeros(3, 3),
        Carry(torch.full((3, 3), 5.0), torch.empty(3, 3)),
    )
    cpu.run_loops(loop, [Direction([active, output, visits, carry], [], False)], 4, 3, 0, None, False)
    assert visits[:, 0].tolist() == [1, 4, 0] and carry.final[:, 0].tolist() == [1, 1, 5]
    assert torch.equal(output, active.expand(4, 3, 3))


@pytest.mark.parametrize("name", ["gru", "ln_lstm_haste", "lif"])
@pytest.mark.parametrize(
    "options", [{}, {"lengths": [11, 0, 4], "reverse": True}, {"lengths": [7, 11, 4], "grad_window": (2, 10)}]
)
def test_windows_run_side_by_side(name, options, launches):
    make = functools.partial(cells.build, name, T=11, B=3, H=8)  # narrower rows might not reach the engine
    assert_compiles_and_matches("cpu", make, bptt_steps=3, clip_threshold=2.0, **options)
    *_, masks, windows, _ = launches[-1].args
    assert masks is not None and (windows.length, windows.number) == (3, 4)


def test_windows_are_joined_once_there_are_enough_rows(launches):
    assert_like_reference("cpu", fusedrnn.GRU(3, 5, bptt_steps=2), torch.randn(13, 30, 3))
    assert launches[-1].args[-2] == (0, 6, 3)


@pytest.mark.parametrize(("threads", "B"), [(2, 9), (3, 13)])
def test_each_range_of_rows_works_in_its_own_copy_of_the_scratch_memory(threads, B, monkeypatch):
    from fusedrnn.cpu.scan import launch

    made = []

    def unwritten(size):
        made.append(torch.full((size,), torch.nan))
        return made[-1]

    monkeypatch.setattr(launch, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(launch, "_launch", launch._launch.__wrapped__)  # a cached launch has its threads set
    monkeypatch.setattr(launch, "floats", unwritten)
    before, make = torch.get_num_threads(), functools.partial(cells.build, "ln_lstm_haste", T=11, B=B, H=8)
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(launch.engine, "start", wraps=launch.engine.start) as start:
            assert_compiles_and_matches("cpu", make, lengths=[11 - b % 5 for b in range(B)])
    finally:
        torch.set_num_threads(before)
    assert len(made) == 2  # forward and backward
    for scratch, call in zip(made, start.call_args_list, strict=True):
        size = launch.EngineArgs(*call.args[0]).own_bytes // scratch.itemsize
        assert scratch[: threads * size].view(threads, size).isfinite().any(1).all()


@pytest.mark.parametrize("kind", [fusedrnn.LSTM, fusedrnn.GRU])
def test_two_directions_share_a_launch(kind, launches):
    assert_like_reference("cpu", kind(3, 5, bidirectional=True), torch.randn(4, 2, 3), lengths=[2, 4])
    assert [len(launch.args[1]) for launch in launches] == [2, 2]


@pytest.mark.parametrize("options", [{}, {"proj_size": 4, "peephole": True, "clip_threshold": 1.0}])
def test_an_lstms_gates_and_their_gradients_take_the_memory_of_its_inputs_product(options, launches):
    with running_on("cpu"):
        fusedrnn.LSTM(3, 8, **options)(torch.randn(4, 2, 3))[0].sum().backward()
    tensors = [x for launch in launches for x in launch.args[1][0].tensors if isinstance(x, torch.Tensor)]
    gates = [x.data_ptr() for x in tensors if x.shape == (4, 2, 32)]
    assert len(gates) == 4 and len(set(gates)) == 1
