"""A cell gets None at the first step of each sequence, and may start from a state of its own."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fusedrnn
from fusedrnn.nn import first_state
from tests.call_sizes.test_ragged import small_buckets
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import falling_back

T, B, H = 5, 3, 4
LENGTHS = [5, 1, 3]
RESET = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 0, 1], [0, 0, 0], [1, 1, 1]]).bool()


class Starts(nn.Module):
    """Its slope at a state of zeros is infinite, unless it starts from zeros."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.cell, self.from_input = kind, nn.GRUCell(2, H), nn.Linear(2, H)
        self.start = nn.Parameter(torch.randn(H))

    def forward(self, x, h=None):
        if h is None and self.kind == "another step":
            return self.from_input(x).tanh()
        rate = 0.9 if h is None and self.kind == "another number" else 0.5
        if h is None and self.kind == "zeros":
            h = torch.zeros(len(x), H).to(x)
        elif h is None and self.kind == "from the input":
            h = self.from_input(x)
        elif h is None and self.kind == "filled":
            h = x.new_zeros(len(x), H).add_(self.start)
        elif h is None:
            h = self.start.tanh().expand(len(x), H)
        return rate * self.cell(x, h if self.kind == "zeros" else h / h.square().sum(1, True).sqrt())


KINDS = ["zeros", "learned", "filled", "from the input", "another step", "another number"]


def row_by_row(cell, x, hx, reverse, lengths=(T,) * B, reset=None):
    outputs, last = torch.zeros(T, B, H), []
    for row, length in enumerate(lengths):
        h = None if hx is None else hx[row, None]
        for t in reversed(range(length)) if reverse else range(length):
            edge = t + reverse
            h = cell(x[t, row, None], None if reset is not None and edge < length and reset[edge, row] else h)
            outputs[t, row] = h[0]
        last.append(h)
    return outputs, torch.cat(last)


def results(output, state, cell, x):
    return oracle.with_gradients({"output": output, "state": state}, {"x": x} | dict(cell.named_parameters()))


CALLS = {
    "plain": (False, False, {}),
    "reverse with lengths": (True, False, {"lengths": LENGTHS}),
    "reset": (False, False, {"reset": RESET}),
    "all, after hx": (True, True, {"lengths": LENGTHS, "reset": RESET}),
}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_sequence_starts_as_the_cell_does(kind, call, hooked):
    cell, x, (reverse, has_hx, options) = Starts(kind), torch.randn(T, B, 2, requires_grad=True), CALLS[call]
    hx, seen = torch.randn(B, H) if has_hx else None, []
    expected = results(*row_by_row(cell, x, hx, reverse, **options), cell, x)
    if hooked:
        cell.register_forward_hook(lambda *_: seen.append(0))
    with falling_back() if hooked else running_on("cpu"):
        got = fusedrnn.Recurrent(cell, reverse=reverse)(x, hx, **options)
    assert_matches(results(*got, cell, x), expected)
    if hooked and not has_hx and (kind == "zeros" or call == "plain"):
        assert len(seen) == T


@pytest.mark.parametrize("kind", ["learned", "from the input"])
@pytest.mark.parametrize("divided", [False, True])
def test_packed_input(divided, kind):
    cell, x = Starts(kind), torch.randn(T, B, 2, requires_grad=True)
    with running_on("cpu"), small_buckets() if divided else contextlib.nullcontext():
        output, state = fusedrnn.Recurrent(cell, reverse=True)(pack_padded_sequence(x, [5, 1, 1]))
    got = results(pad_packed_sequence(output)[0], state, cell, x)
    assert_matches(got, results(*row_by_row(cell, x, None, True, [5, 1, 1]), cell, x))


@pytest.mark.parametrize("options", [{}, {"reset": RESET}])
def test_row_with_no_steps_ends_in_the_learned_state(options):
    cell, x = Starts("learned"), torch.randn(T, B, 2, requires_grad=True)
    with running_on("cpu"):
        output, state = fusedrnn.Recurrent(cell, reverse=True)(x, lengths=[5, 0, 2], **options)
    assert_matches(state[1], cell.start.tanh())
    assert_matches(torch.autograd.grad(state[1].sum(), cell.start, retain_graph=True)[0], 1 - state[1] ** 2)
    assert all(each.isfinite().all() for each in results(output, state, cell, x).values())


@pytest.mark.parametrize(("kind", "hooked"), [("another step", False), ("filled", True), ("zeros", True)])
def test_row_with_no_steps_raises_if_its_state_is_unknown(kind, hooked):
    layer, x, seen = fusedrnn.Recurrent(Starts(kind)), torch.randn(T, B, 2), []
    if hooked:
        layer.cell.register_forward_hook(lambda *_: seen.append(0))
    if kind == "zeros":
        with falling_back():
            assert not layer(x, lengths=[5, 0, 2])[1][1].any() and len(seen) == T
    else:
        with pytest.raises(ValueError, match="pass hx: a row of length 0"):
            layer(x, lengths=[5, 0, 2])


@pytest.mark.parametrize("options", [{"grad_window": (0, 4)}, {"bptt_steps": 2}])
def test_learned_state_gets_its_gradient_through_the_padding(options):
    def run(cell):
        layer = fusedrnn.Recurrent(cell, reverse=True, bptt_steps=options.get("bptt_steps"))
        return results(*layer(x, lengths=[5, 2, 3], grad_window=options.get("grad_window")), cell, x)

    cell, x, seen = Starts("learned"), torch.randn(T, B, 2, requires_grad=True), []
    with running_on("cpu"):
        got = run(cell)
    cell.register_forward_hook(lambda *_: seen.append(0))
    with falling_back():
        assert_matches(got, run(cell))
    assert got["gradient of start"].any()


class Signed(nn.Module):
    """Only a sequence's first input is positive, and each branch gives NaN for the other's inputs."""

    def __init__(self):
        super().__init__()
        self.first, self.later = nn.Parameter(torch.rand(H)), nn.Parameter(torch.rand(H))

    def forward(self, x, h=None):
        return (x * self.first).sqrt() if h is None else h.sin() * (-x * self.later).sqrt()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_branch_that_a_row_does_not_take_sends_no_nan_back(call, hooked):
    cell, x, (reverse, has_hx, options), seen = Signed(), -0.1 - torch.rand(T, B, H), CALLS[call], []
    hx, reset = torch.randn(B, H) if has_hx else None, options.get("reset", RESET & False)
    for row, length in enumerate(options.get("lengths", [T] * B)):
        for t in range(length):
            is_first = t == (length - 1) * reverse and not has_hx
            x[t, row] *= -1 if is_first or (t + reverse < length and reset[t + reverse, row]) else 1
    expected = results(*row_by_row(cell, x.requires_grad_(), hx, reverse, **options), cell, x)
    assert all(each.isfinite().all() for each in expected.values())
    if hooked:
        cell.register_forward_hook(lambda *_: seen.append(0))
    with falling_back() if hooked else running_on("cpu"):
        got = fusedrnn.Recurrent(cell, reverse=reverse)(x, hx, **options)
    assert_matches(results(*got, cell, x), expected)
    assert len(seen) <= 2 * T


@pytest.mark.parametrize("unused", ["first", "later"])
def test_branch_that_no_row_takes_gets_no_gradient(unused):
    cell, x = Signed(), torch.rand(T, B, H) * (-1 if unused == "first" else 1)
    with running_on("cpu"):
        output, _ = fusedrnn.Recurrent(cell)(x, torch.ones(B, H), reset=torch.full((T, B), unused == "later"))
    output.sum().backward()
    assert [name for name, each in cell.named_parameters() if each.grad is None] == [unused]


def test_zeros_that_two_tensors_of_the_state_share():
    class Shares(nn.Module):
        def forward(self, x, state=None):
            h, c = (x.new_zeros(x.shape),) * 2 if state is None else state
            h += x
            return h.tanh(), c.sin()

    cell, x = Shares(), torch.randn(T, B, H)
    with running_on("cpu"):
        _, got = fusedrnn.Recurrent(cell)(x)
    assert_matches(got[1], oracle.plain_loop(lambda state, x: (cell(x, state), x), None, x)[0][1])


class Wraps(nn.LSTMCell):
    def forward(self, x, state=None):
        x = x.sin()
        return super().forward(x, self.start(self, x) if state is None else state)


STARTS = {
    "left to PyTorch": lambda cell, x: None,
    "unbound": lambda cell, x: tuple(x.new_zeros(2, len(x), H)),
    "like a parameter": lambda cell, x: (next(cell.parameters()).new_zeros(len(x), H),) * 2,
    "as of old": lambda cell, x: (torch.autograd.Variable(x.data.new(len(x), H).zero_()),) * 2,
    "repeated": lambda cell, x: (
        cell.bias_hh[:H].repeat(len(x), 1),
        torch.full_like(x[:, :1], -1).expand(-1, H),
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_state_that_none_stands_for_spares_the_second_branch(start):
    cell, x = fusedrnn.cells.Zoneout(Wraps(2, H), 0.0).eval(), torch.randn(T, B, 2)
    cell.cell.start = STARTS[start]
    cell = cell if start == "left to PyTorch" else cell.cell
    with running_on("cpu"), mock.patch("fusedrnn.nn.first_state._Branches", side_effect=AssertionError):
        _, got = fusedrnn.Recurrent(cell)(x)
    assert_matches(got[1], oracle.plain_loop(lambda state, x: (cell(x, state), x), None, x)[0][1])


def test_short_call():
    cell, x = Starts("learned"), torch.randn(2, B, 2)
    assert_matches(fusedrnn.Recurrent(cell)(x)[1], cell(x[1], cell(x[0])))


def test_change_to_the_start_acts_at_the_next_call():
    layer, x = fusedrnn.Recurrent(Starts("zeros")), torch.randn(T, B, 2)
    for layer.cell.kind in KINDS:
        with running_on("cpu"):
            assert_matches(layer(x)[0], row_by_row(layer.cell, x, None, False)[0])


def test_hook_that_gives_a_stock_cell_its_start():
    def fill_in(_, arguments):
        x, h = arguments
        return x, start.expand(len(x), H) if h is None else h

    cell, x, start = nn.GRUCell(2, H), torch.randn(T, B, 2), torch.randn(1, H)
    cell.register_forward_pre_hook(fill_in)
    with running_on("cpu"):
        got = fusedrnn.Recurrent(cell)(x, reset=RESET)[0]
    assert_matches(got, row_by_row(cell, x, None, False, reset=RESET)[0])


@pytest.mark.parametrize("hooked", [False, True])
def test_cell_that_cannot_take_none_restarts_from_zeros(hooked):
    class Adds(nn.Module):
        def forward(self, x, h):
            return (h + x).tanh()

    cell, x, hx, seen = Adds(), torch.randn(T, B, H), torch.randn(B, H), []
    _, expected = oracle.loop(lambda h, x: (cell(x, h),) * 2, hx, x, reset=RESET)
    if hooked:
        cell.register_forward_pre_hook(lambda *_: seen.append(0))
    with falling_back() if hooked else running_on("cpu"):
        assert_matches(fusedrnn.Recurrent(cell)(x, hx, reset=RESET)[0], expected)
    assert len(seen) == T * hooked


@pytest.mark.parametrize("kind", ["learned", "another step"])
def test_exported_program(kind):
    layer, x = fusedrnn.Recurrent(Starts(kind)), torch.randn(7, B, 2)
    with fusedrnn.use_backend("cpu"):
        program = torch.export.export(
            layer, (x,), dynamic_shapes=({0: torch.export.Dim("T", min=2)},)
        ).module()
    x = torch.randn(T, B, 2, requires_grad=True)
    expected = results(*row_by_row(layer.cell, x, None, False), layer.cell, x)
    assert_matches(results(*program(x), program.cell, x), expected)


def test_change_to_what_the_cell_does_only_with_a_state_acts_at_the_next_call():
    class Decays(nn.GRUCell):
        def forward(self, x, h=None):
            return super().forward(x, x.new_zeros(len(x), H) if h is None else h + 1 if self.training else h)

    layer, x = fusedrnn.Recurrent(Decays(2, H)), torch.randn(T, B, 2)
    for training in (False, True):
        with running_on("cpu"):
            assert_matches(layer.train(training)(x)[0], row_by_row(layer.cell, x, None, False)[0])


def test_empty_batch():
    assert fusedrnn.Recurrent(Starts("another step"))(torch.randn(T, 0, 2))[0].shape == (T, 0, H)


def test_cell_with_a_side_effect_gets_none_wherever_all_rows_start():
    layer, seen = fusedrnn.Recurrent(Starts("zeros")), []
    layer.cell.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[1] is None))
    with falling_back():
        layer(torch.randn(T, B, 2), reset=RESET)
    assert seen == [True, False, False, False, True]


class Defaults(nn.Module):
    """Each method can be `forward`, and begins by testing for None."""

    def __init__(self):
        super().__init__()
        self.start, self.gain = nn.Parameter(torch.randn(H)), 2.0

    def zeros(self, x, h=None):
        """A docstring is no statement."""
        if h is None:
            h = x.new_zeros(len(x), H)
        return (h + x * self.start).tanh()

    def learned(self, x, state=None, *, rate=0.5):
        if state is None:
            start = self.start.sin()
            state = tuple(start.expand(len(x), H) * k for k in (1, 2))
        return (state[0] * x).tanh(), state[1] * rate + x

    def with_else(self, x, h=None):
        if h is None:
            h = torch.zeros_like(x)
        else:
            h = h + 1
        return (h + x).tanh()

    def sets_an_argument(self, x, h=None, rate=0.5):
        if h is None:
            rate = 0.9
            h = torch.zeros_like(x)
        return (h + rate * x).tanh()

    def returns_early(self, x, h=None):
        if h is None:
            if self.gain:
                return x * self.gain
            h = torch.zeros_like(x)
        return (h + x).tanh()

    def from_the_input(self, x, h=None):
        if h is None:
            h = x
        return (h + x).tanh()

    def broadcasts(self, x, h=None):
        if h is None:
            h = self.start
        return (h + x).tanh()

    def shares(self, x, state=None):
        if state is None:
            state = (torch.zeros_like(x),) * 2
        return state[0].add_(x) / 2, state[1] / 3

    def makes_a_list(self, x, state=None):
        if state is None:
            state = (torch.zeros_like(x),) * 2
        return [(state[0] + x).tanh(), state[0] + state[1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in vars(Defaults) if not name.startswith("_")])
def test_cell_that_begins_with_its_default_is_recorded_once(name):
    cell, x = Defaults(), torch.randn(T, B, H, requires_grad=True)
    cell.forward = getattr(cell, name)
    with (
        running_on("cpu"),
        mock.patch.object(first_state, "first_state", wraps=first_state.first_state) as twice,
    ):
        _, got = fusedrnn.Recurrent(cell)(x)
    assert twice.called == (name not in ("zeros", "learned"))
    expected, _ = oracle.plain_loop(lambda state, x: (cell(x, state), x), None, x)
    assert type(got) is type(expected)
    sources = {"x": x, "start": cell.start}
    assert_matches(*(oracle.with_gradients(oracle.named("state", each), sources) for each in (got, expected)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_backward_after_vmap_with_a_window():
    def run(x):
        return layer(x, hx, reset=RESET, grad_window=(1, 3))

    layer, x = fusedrnn.Recurrent(Starts("learned")), torch.randn(T, B, 2, requires_grad=True)
    hx = torch.randn(B, H, requires_grad=True)
    got = [each[0] for each in torch.vmap(run)(x[None])]
    assert_matches(results(*got, layer.cell, x), results(*run(x), layer.cell, x))


@pytest.mark.parametrize("why", ["side effect", "it cannot be traced"])
def test_cell_in_a_loop_gets_none_after_hx(why):
    class Tests(nn.Module):
        def forward(self, x, h):
            if why == "side effect":
                seen.append(0)
            return (
                x + (h if h is not None else torch.linalg.inv(torch.eye(H) + x[..., None] * 0)[:, 0])
            ).sin()

    cell, x, hx, seen = Tests(), torch.randn(T, B, H), torch.randn(B, H), []
    with falling_back():
        got = fusedrnn.Recurrent(cell)(x, hx, reset=RESET)[0]
    assert_matches(got, row_by_row(cell, x, hx, False, reset=RESET)[0])
