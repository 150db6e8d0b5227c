"""A step may assign an attribute before it reads it. The attribute then holds the last step's value."""

import contextlib
import copy
import gc
import sys
import threading
import types

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fusedrnn
from tests.call_sizes.test_ragged import small_buckets
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import falling_back, scan

T, B, H = 5, 3, 4


class Neuron(nn.Module):
    """It keeps its state in a buffer, and other values in plain attributes that it does not have at first."""

    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(H))
        self.register_buffer("mem", torch.zeros(0))

    def forward(self, x, mem=None):
        self.mem = torch.zeros_like(x) if mem == None else mem  # noqa: E711
        self.rate = self.decay.sigmoid()
        self.gate = torch.sigmoid(self.mem - x)
        self.mem = self.rate * self.mem + self.gate * x
        self.fired = (self.mem > 0, None)
        return self.mem

    def step(self, mem, x):
        return self(x, mem), self.mem.sin()


def results(run, neuron, device="cpu", **options):
    torch.manual_seed(0)
    neuron = copy.deepcopy(neuron).to(device)
    first, x = (torch.randn(shape).to(device).requires_grad_() for shape in ((B, H), (T, B, H)))
    last, output = run(neuron.step, first, x, **options)
    assert neuron.fired[1] is None and dict(neuron.named_buffers())["mem"] is neuron.mem
    found = {"last": last, "output": output, "fired": neuron.fired[0].float()}
    found |= {name: getattr(neuron, name) for name in ("mem", "rate", "gate")}
    return oracle.with_gradients(found, {"first": first, "x": x, "decay": neuron.decay})


OPTIONS = [
    {},
    {"reverse": True, "lengths": [5, 2, 1]},
    {"clip_threshold": 0.1, "bptt_steps": 2},
    {"grad_window": (2, None), "reset": torch.arange(T * B).view(T, B) % 4 == 0},
]


@pytest.mark.parametrize(
    ("backend", "options"), [*(("cpu", each) for each in OPTIONS), ("triton", {})], ids=str
)
def test_attributes_have_the_loops_values_and_gradients(backend, options):
    neuron = Neuron()
    with running_on(backend) as device:
        got = results(scan, neuron, device, **options)
    assert_matches(got, results(oracle.loop, neuron, **options))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_each_row_keeps_the_value_of_its_own_last_step(backend):
    neuron, x, lengths = Neuron(), torch.randn(T, B, H), [2, 5, 1]
    with running_on(backend):
        scan(neuron.step, torch.zeros(B, H), x, lengths=lengths)
    got = torch.cat([neuron.mem, neuron.gate], 1)
    for row, length in enumerate(lengths):
        oracle.plain_loop(neuron.step, torch.zeros(1, H), x[:length, row, None])
        assert_matches(got[row], torch.cat([neuron.mem, neuron.gate], 1)[0])


@pytest.mark.parametrize("options", [{"reverse": False}, *OPTIONS[1:]], ids=str)
def test_loop_and_kernels_agree_on_rows_that_have_ended(options):
    neuron, found = Neuron(), []
    for backend in ("cpu", "reference"):
        with running_on(backend):
            found.append(results(scan, neuron, **options | {"lengths": [4, 0, 3]}))
    assert_matches(*found)


@pytest.mark.parametrize("packed", [False, True])
def test_short_call_of_a_cell_leaves_nothing_of_the_padding(packed):
    neuron, x, lengths = Neuron(), torch.randn(3, B, H), [3, 2, 1]
    layer, rows = fusedrnn.Recurrent(neuron), [x[:n, row] for row, n in enumerate(lengths)]
    _, last = layer(pack_sequence(rows)) if packed else layer(x, lengths=lengths)
    assert torch.equal(neuron.mem, last)
    gate = neuron.gate
    for row, sequence in enumerate(rows):
        layer(sequence[:, None])
        assert_matches(gate[row], neuron.gate[0])


def test_packed_input_is_not_divided():
    neuron, packed = Neuron(), pack_sequence([torch.randn(n, H) for n in (9, 1, 1, 1)])
    with small_buckets(), running_on("cpu"):
        _, last = fusedrnn.Recurrent(neuron)(packed)
    assert torch.equal(neuron.mem, last) and neuron.gate.shape == (4, H)


def test_long_inference_keeps_only_the_last_step(monkeypatch):
    def step(h, x):
        holder.gate = linear(x).sigmoid() * h
        return holder.gate + x, h

    monkeypatch.setitem(fusedrnn.ops.scan.pieces._PIECE_FLOATS, "cpu", 1)
    holder, linear, x = types.SimpleNamespace(), nn.Linear(H, H), torch.randn(40, B, H)
    with torch.no_grad():
        with running_on("cpu"):
            scan(step, x[0], x)
        got = holder.gate
        oracle.plain_loop(step, x[0], x)
    assert_matches(got, holder.gate)
    assert got.untyped_storage().nbytes() == got.nbytes


class Holder:
    """It keeps its attributes in a dict of its own."""

    def __init__(self, value):
        vars(self).update(memory={"kept": value})

    def __getattr__(self, name):
        if name in self.memory:
            return self.memory[name]
        raise AttributeError(name)

    def __setattr__(self, name, value):
        self.memory[name] = value


class Doubling:
    def __init__(self, value):
        self._value = value

    @property
    def kept(self):
        return self._value

    @kept.setter
    def kept(self, value):
        self._value = 2 * value


def a_module(value):
    module = nn.Module()
    module.register_buffer("kept", value)
    return module


HOLDERS = [lambda value: types.SimpleNamespace(kept=value), a_module]


def by_names(holder, h):
    setattr(holder, "kept", h.sin())  # noqa: B010
    return getattr(holder, "kept") * hasattr(holder, "kept")  # noqa: B009


def by_dots(holder, h):
    holder.kept = h.sin()
    holder.kept += 1
    return holder.kept


def compare(make, old, work, context):
    found, x = [], torch.randn(T, B, H)
    for run in (scan, oracle.plain_loop):
        holder = make(copy.copy(old))
        with context if run is scan else contextlib.nullcontext():
            last, _ = run(lambda h, x, holder=holder: (work(holder, h) + x, h), torch.ones(B, H), x)
        found.append({"last": last, "kept": holder.kept})
    assert_matches(*found)


@pytest.mark.parametrize("work", [by_names, by_dots])
@pytest.mark.parametrize("make", HOLDERS)
def test_ways_to_assign(make, work):
    compare(make, None, work, running_on("cpu"))


@pytest.mark.parametrize("make", [Holder, Doubling])
def test_class_that_has_a_setter_of_its_own(make):
    compare(make, None, by_dots, falling_back())


def is_empty(holder):
    match holder:
        case object(kept=None):
            return True
    return False


READS_FIRST = {
    "match": (None, is_empty),
    "value": (torch.ones(B, H), lambda holder: holder.kept),
    "none": (None, lambda holder: holder.kept is None),
    "shape": (torch.ones(0), lambda holder: len(holder.kept)),
    "getattr": (None, lambda holder: getattr(holder, "kept", None) is None),
    "vars": (None, lambda holder: None in vars(holder).values() or None in holder._buffers.values()),
}


@pytest.mark.parametrize("make", HOLDERS)
@pytest.mark.parametrize("name", READS_FIRST)
def test_attribute_that_is_read_first_is_hidden_state(name, make):
    def work(holder, h):
        before = read(holder)
        holder.kept = h.sin()
        return h + before

    old, read = READS_FIRST[name]
    if name == "vars" and make is not a_module:
        read = lambda holder: vars(holder)["kept"] is None  # noqa: E731
    compare(make, old, work, falling_back())


def test_step_that_goes_through_all_attributes():
    def work(holder, h):
        holder.kept = h.sin()
        return h * len(holder.__dict__)

    compare(lambda _: types.SimpleNamespace(), None, work, falling_back())


def test_old_value_that_is_moved_to_another_attribute():
    def work(holder, h):
        holder.kept, holder.next = holder.next, h
        return h

    compare(lambda old: types.SimpleNamespace(next=old), torch.zeros(B, H), work, falling_back())


def test_tensor_that_a_stock_module_reads():
    def work(linear, h):
        linear.kept = linear.bias = h.sin()
        return linear(h)

    def make(bias):
        torch.manual_seed(0)
        linear = nn.Linear(H, H)
        del linear.bias
        linear.bias = bias
        return linear

    for bias in (None, torch.ones(B, H)):
        compare(make, bias, work, falling_back())


def test_attribute_that_only_the_first_step_assigns():
    class Cell(nn.Module):
        def forward(self, x, h=None):
            if h is None:
                self.first, h = x + 1, torch.zeros_like(x)
            return h + x

    cell, x = Cell(), torch.randn(T, B, H)
    with falling_back():
        fusedrnn.Recurrent(cell)(x)
    assert torch.equal(cell.first, x[0] + 1)


def test_nothing_is_assigned_unless_the_scan_runs():
    neuron, x = Neuron(), torch.randn(T, B, H)
    before = neuron.mem
    assert "compiled" in fusedrnn.explain(fusedrnn.Recurrent(neuron), x)
    with fusedrnn.use_backend("cpu"), pytest.raises(fusedrnn.BackendError):
        scan(lambda h, x: (neuron(x, h).sort()[0], h), x[0], x)
    assert neuron.mem is before and not hasattr(neuron, "gate")


def test_step_that_raises_leaves_what_the_loop_would():
    def step(h, x):
        holder.kept = h + x
        raise KeyError("its own")

    holder, x = types.SimpleNamespace(), torch.randn(T, B, H)
    with pytest.raises(KeyError, match="its own"):
        scan(step, x[1], x)
    assert torch.equal(holder.kept, x[1] + x[0])


def test_another_thread_sees_only_real_tensors():
    def look():
        while not stop.wait(0.0001):
            seen.add(type(neuron.mem))

    neuron, seen, stop, x = Neuron(), set(), threading.Event(), torch.randn(T, B, H)
    thread, interval = threading.Thread(target=look), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        with running_on("cpu"):
            for _ in range(20):
                scan(neuron.step, x[0], x)
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert seen == {torch.Tensor}


def test_no_reference_to_the_owner_is_gained_or_lost():
    neuron, x = Neuron(), torch.randn(T, B, H)
    before = sys.getrefcount(neuron)
    with running_on("cpu"):
        scan(neuron.step, x[0], x)
    gc.collect()
    assert sys.getrefcount(neuron) == before
