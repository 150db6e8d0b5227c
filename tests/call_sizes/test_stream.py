"""`Stream` gives what its layer gives, however the input is cut up."""

import copy
import gc
import pickle
import random
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves, tree_map

import fusedrnn
from fusedrnn import GRU, LSTM, LSTMP, RNN, Recurrent, Stream, cells
from tests.helpers.backends import backends_that_run, poisoned_memory
from tests.helpers.child import in_child
from tests.helpers.compare import assert_all_match, assert_matches

WIDTH = 5


class LearnedStart(nn.GRUCell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.start = nn.Parameter(torch.randn(hidden_size))

    def forward(self, x, h=None):
        return super().forward(x, self.start.expand(x.shape[0], -1) if h is None else h)


class OwnFirstStep(nn.Module):
    """It does not tell its width, works on the input before a product, and has no state for None."""

    def __init__(self):
        super().__init__()
        self.first, self.later = nn.Linear(WIDTH, 7), nn.GRUCell(WIDTH - 1, 7)

    def forward(self, x, h):
        return self.first(x).tanh() if h is None else self.later(x[:, 1:].sin(), h)


class Memory(nn.Module):
    """Its state is a dict with a matrix for each row, and it has no product with a weight."""

    def forward(self, x, state):
        before = x.new_zeros(x.shape[0], WIDTH, WIDTH) if state is None else state["memory"]
        memory = 0.8 * before + x[:, :, None] * x.softmax(1)[:, None]
        return (memory * x[:, None]).sum(2), {"memory": memory}


class Sorting(nn.GRUCell):
    def forward(self, x, h=None):
        return super().forward(x, h).sort().values


class Noisy(nn.GRUCell):
    def forward(self, x, h=None):
        return super().forward(x, h) + torch.randn(x.shape[0], self.hidden_size)


class NoisyStart(nn.GRUCell):
    def forward(self, x, h=None):
        if h is None:
            h = torch.randn(x.shape[0], self.hidden_size)
        return super().forward(x, h)


def with_peepholes():
    layer = LSTM(WIDTH, 19, 2, proj_size=6, peephole=True, batch_first=True, clip_threshold=0.1, bptt_steps=2)
    nn.init.normal_(layer.peephole_l1)
    return layer


ON_KERNEL = {
    "LSTM": lambda: LSTM(WIDTH, 40),
    "LSTM with peepholes": with_peepholes,
    "converted LSTM with dropouts": lambda: fusedrnn.convert(
        nn.LSTM(WIDTH, 9, 2, bias=False, dropout=0.5), weight_dropout=0.5, recurrent_dropout=0.5
    ),
    "LSTMP": lambda: LSTMP(WIDTH, 12, 4, 3, decay_time=5.0, zeroing_threshold=3.0),
    "LSTMP with a delay": lambda: LSTMP(WIDTH, 12, delay=-3, decay_time=20.0),
    "GRU": lambda: GRU(WIDTH, 17, 3),
    "GRU with a weight norm": lambda: parametrizations.weight_norm(GRU(WIDTH, 8), "weight_hh_l0"),
    "RNN": lambda: RNN(WIDTH, 8, nonlinearity="relu"),
    "layer-norm LSTM": lambda: Recurrent(cells.LayerNormLSTMCell(WIDTH, 16), batch_first=True),
    "zoneout": lambda: Recurrent(cells.Zoneout(nn.LSTMCell(WIDTH, 8), 0.3)),
    "a stack with learned first states": lambda: Recurrent.stack(LearnedStart, WIDTH, 6, 2, dropout=0.5),
    "a first step of its own": lambda: Recurrent(OwnFirstStep()),
    "a matrix state": lambda: Recurrent(Memory(), returns_output=True),
}


def whole(layer, input, state=None):
    """The layer's own results for time-major input, from the reference."""
    batch_first = getattr(layer, "batch_first", False)
    with torch.no_grad(), fusedrnn.use_backend("reference"):
        output, state = copy.deepcopy(layer).eval()(input.transpose(0, 1) if batch_first else input, state)
    return output.transpose(0, 1) if batch_first else output, state


def in_pieces(stream, layer, input, lengths):
    """A length of 0 stands for one step with no axis for time."""
    outputs, start, batch_first = [], 0, getattr(layer, "batch_first", False)
    while start < len(input):
        length = next(lengths)
        piece = input[start : start + max(1, length)]
        start += len(piece)
        if length == 0:
            outputs.append(stream(piece[0])[None])
        else:
            outputs.append(stream(piece.transpose(0, 1)).transpose(0, 1) if batch_first else stream(piece))
    return torch.cat(outputs)  # all were kept until now, so none was overwritten


def drawn(choices):
    draw = random.Random(0)
    return iter(lambda: draw.choice(choices), None)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ON_KERNEL)
def test_a_stream_equals_its_layer_in_one_launch_a_call(name, rows):
    layer, input = ON_KERNEL[name](), torch.randn(30, rows, WIDTH)
    expected = whole(layer, input)
    with poisoned_memory():
        stream = Stream(layer, rows)
        first = stream(input[0])
    with poisoned_memory(), mock.patch.object(nn.Module, "__call__", side_effect=AssertionError):
        rest = in_pieces(stream, layer, input[1:], drawn([0, 0, 1, 2, 5]))
    assert_all_match((torch.cat([first[None], rest]), stream.state), expected)
    assert layer.training and not rest.requires_grad


@pytest.mark.parametrize("name", ["LSTM", "GRU", "layer-norm LSTM"])
def test_a_stream_is_compiled_when_it_is_made(name):
    stream = Stream(ON_KERNEL[name]())
    with mock.patch("fusedrnn.ops.rnn.short.keep", side_effect=AssertionError), backends_that_run() as ran:
        stream(torch.randn(1, WIDTH))
    assert ran == ["cpu"]


def with_resets(layer, steps, lengths, segments):
    """Compare each row's sequences, which begin at its resets, with the layer's results for them alone."""
    input, stream, draw = torch.randn(steps, 3, WIDTH), Stream(layer, 3), random.Random(1)
    cuts, starts, outputs = sorted(draw.sample(range(1, steps), segments - 1)), [[0], [0], [0]], []
    for start, stop in zip([0, *cuts], [*cuts, steps], strict=True):
        outputs.append(in_pieces(stream, layer, input[start:stop], lengths))
        given, rows = draw.choice(
            [(None, [0, 1, 2]), (1, [1]), ((0, 2), [0, 2]), (torch.arange(3) > 0, [1, 2])]
        )
        stream.reset(given)
        for row in rows if stop < steps else ():
            starts[row].append(stop)
    for row, output in enumerate(torch.cat(outputs).unbind(1)):
        for start, stop in zip(starts[row], [*starts[row][1:], steps], strict=True):
            with torch.no_grad():
                alone = input[start:stop, row : row + 1]
                expected = layer.eval()(
                    alone.transpose(0, 1) if getattr(layer, "batch_first", False) else alone
                )
            assert_matches(output[start:stop], expected[0].flatten(0, 1))


@pytest.mark.parametrize("name", ["LSTM", "layer-norm LSTM"])
def test_ten_thousand_steps_in_any_mix_of_pieces_and_resets(name):
    layer = ON_KERNEL[name]()
    if name == "layer-norm LSTM":
        layer.cell.bias.data.sub_(1)  # a cell that forgets does not magnify the last bits
    with_resets(layer, 10_000, drawn([0, 0, 0, 1, 1, 2, 7, 64]), segments=12)


@pytest.mark.parametrize(
    "name", ["LSTMP with a delay", "a stack with learned first states", "a first step of its own"]
)
def test_a_reset_gives_the_layers_own_first_state(name):
    with_resets(ON_KERNEL[name](), 40, drawn([0, 1, 3]), segments=8)


def test_memory_stays_flat():
    stream, input = Stream(LSTM(WIDTH, 40)), torch.randn(200, 1, WIDTH)

    def after(calls):
        for call in calls:
            stream(input[: call % 200] if call % 200 and call % 7 == 0 else input[0])
            if call % 50 == 0:
                stream.reset()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = after(range(20))
        assert after(range(10_000)) - before < 10_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["LSTM", "a stack with learned first states", "a first step of its own"])
def test_later_changes_to_the_layer_or_to_a_state_do_not_reach_it(name):
    layer, input = ON_KERNEL[name](), torch.randn(6, 2, WIDTH)
    (expected, last), (_, middle) = whole(layer, input), whole(layer, input[:3])
    fresh, started = Stream(layer, 2), Stream(layer, 2, middle)
    for tensor in (*layer.parameters(), *tree_leaves((middle, started.state))):
        tensor.data.fill_(torch.nan)
    assert_matches(started(input[3:]), expected[3:])
    fresh(input[:3])
    kept = fresh.state
    fresh.reset()
    assert_matches(fresh(input), expected)
    fresh.state = kept
    assert_all_match((fresh(input[3:]), fresh.state), (expected[3:], last))
    fresh.state = None
    assert_matches(fresh(input[0]), expected[0])


def test_a_cell_that_cannot_take_none_is_reset_to_zeros():
    class Leaky(nn.Module):
        def forward(self, x, h):
            return h.mul(0.5) + x

    stream, ones = Stream(Recurrent(Leaky()), 2), torch.ones(2, 1)
    with pytest.raises(TypeError, match="pass hx"):
        stream(ones)
    stream.state = 4 * ones
    assert stream(ones).tolist() == [[3], [3]]
    stream.reset([1])
    assert stream(ones).tolist() == [[2.5], [1]]
    stream.reset()
    assert [stream(ones).tolist() for _ in range(2)] == [[[1], [1]], [[1.5], [1.5]]]


def hooked():
    layer = GRU(WIDTH, 8)
    layer.register_forward_hook(lambda _, given, result: (2 * result[0], result[1]))
    return layer


class Doubling(nn.LSTM):
    def forward(self, input, hx=None):
        return super().forward(2 * input, hx)


THROUGH_LAYER = {
    "float64": lambda: LSTM(WIDTH, 8, batch_first=True).double(),
    "a hook": hooked,
    "a subclass": lambda: fusedrnn.convert(Doubling(WIDTH, 8)),
    "a step that does not compile": lambda: Recurrent(Sorting(WIDTH, 8)),
}
if torch.cuda.is_available():
    THROUGH_LAYER["a GPU"] = lambda: GRU(WIDTH, 8).cuda()


@pytest.mark.parametrize("name", THROUGH_LAYER)
def test_what_has_no_kernel_runs_through_the_copied_layer(name):
    layer = THROUGH_LAYER[name]()
    input = torch.randn(9, 2, WIDTH).to(next(layer.parameters()))
    expected = whole(layer, input)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stream = Stream(layer, 2)
        nn.init.zeros_(next(layer.parameters()))
        for _ in range(2):
            assert_all_match((in_pieces(stream, layer, input, drawn([0, 2])), stream.state), expected)
            stream.reset()
    assert ["sort" in str(x.message) for x in caught] == [True] * (name == "a step that does not compile")


class StartsFromOnes(nn.GRU):
    def forward(self, input, hx=None):
        rows = input.shape[not self.batch_first]
        return super().forward(input, torch.ones(1, rows, self.hidden_size) if hx is None else hx)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_reset_gives_a_subclass_its_own_first_state(batch_first):
    with_resets(fusedrnn.convert(StartsFromOnes(WIDTH, 8, batch_first=batch_first)), 40, drawn([0, 3]), 8)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["LSTM", "a first step of its own"])
def test_a_copy_goes_on_by_itself(name, duplicate):
    layer, input = ON_KERNEL[name](), torch.randn(6, 2, WIDTH)
    expected, stream = whole(layer, input)[0], Stream(layer, 2)
    assert_matches(duplicate(stream)(input), expected)
    stream(input[:3])
    for each in (duplicate(stream), stream):
        with mock.patch.object(nn.Module, "__call__", side_effect=AssertionError):
            assert_matches(each(input[3:]), expected[3:])
        each.reset()
        assert_matches(each(input[0]), expected[0])


class KeepsItsState(nn.GRUCell):
    def forward(self, x, h=None):
        self.last = super().forward(x, h)
        return {"output": self.last}, self.last


def test_a_trained_cell_with_a_buffer_and_a_nest_for_its_output():
    layer, input = Recurrent(KeepsItsState(WIDTH, 8), returns_output=True), torch.randn(2, 1, WIDTH)
    layer.cell.register_buffer("last", torch.zeros(1, 8))
    expected = layer(input)[0]
    with pytest.warns(RuntimeWarning, match="its output is a nest"):
        assert_matches(Stream(layer)(input), expected)


def test_a_pruned_layer():
    layer, input = prune.random_unstructured(GRU(WIDTH, 8), "weight_hh_l0", 0.5), torch.randn(4, 1, WIDTH)
    assert_matches(Stream(layer)(input), layer(input)[0])


@pytest.mark.parametrize("kind", [Noisy, NoisyStart])
def test_noise_is_drawn_anew_at_each_call(kind):
    stream, outputs = Stream(Recurrent(kind(WIDTH, 8))), []
    for _ in range(2):
        stream.reset()
        outputs.append(stream(torch.ones(1, WIDTH)))
    assert not torch.equal(*outputs)


def test_the_callers_modes_and_unusual_inputs_change_nothing():
    layer, input = GRU(WIDTH, 8), torch.randn(6, 2, WIDTH)
    with torch.inference_mode(), torch.autocast("cpu"):
        stream = Stream(layer, 2)
        outputs = [stream(input[0])]
    stream.state = stream.state
    negated = torch.complex(input[2], -input[2]).conj().imag
    outputs += map(stream, (input[1].T.contiguous().T, negated, input[3].clone().requires_grad_()))
    outputs += map(torch.compile(lambda x: stream(x + 0), backend="eager"), input[4:])
    assert_matches(torch.stack(outputs), whole(layer, input)[0])


def test_a_named_back_end_holds():
    with fusedrnn.use_backend("reference"), backends_that_run() as ran:
        Stream(GRU(WIDTH, 8))(torch.randn(1, WIDTH))
    assert set(ran) == {"reference"}


def on_threads():
    """Each stream has a thread, and the first one's weights are packed again when its team changes size."""
    torch.set_num_threads(3)
    layer, inputs = LSTM(WIDTH, 100), torch.randn(4, 60, 2, WIDTH)
    streams = [Stream(layer, 2) for _ in inputs]
    with ThreadPoolExecutor(len(streams)) as pool:
        found = list(pool.map(lambda stream, input: [*map(stream, input[:40])], streams, inputs))
    for threads, frame in zip([1, 2, 4, 3] * 5, inputs[0, 40:], strict=True):
        torch.set_num_threads(threads)
        found[0].append(streams[0](frame))
    for outputs, input in zip(found, inputs, strict=True):
        assert_matches(torch.stack(outputs), whole(layer, input[: len(outputs)])[0])
    return [len(outputs) for outputs in found]


def test_separate_streams_run_on_separate_threads():
    assert in_child(on_threads, env={"OMP_WAIT_POLICY": "passive"}) == [60, 40, 40, 40]


@pytest.mark.parametrize("name", ["LSTM", "a first step of its own"])
def test_bad_input_raises_and_leaves_the_state_as_it_was(name):
    layer, good = ON_KERNEL[name](), torch.randn(2, WIDTH)
    stream = Stream(layer, 2)
    with pytest.raises((ValueError, RuntimeError)):
        stream(torch.randn(2, WIDTH + 1))
    stream(good), stream(good)
    state = stream.state
    for shape in [
        (),
        (WIDTH,),
        (1, WIDTH),
        (2, 1),
        (WIDTH, 2),
        (0, 2, WIDTH),
        (2, 3, WIDTH),
        (1, 1, 2, WIDTH),
    ]:
        with pytest.raises(ValueError, match=r"takes a step of \[2, 5\], or a piece of \[T, 2, 5\]"):
            stream(torch.zeros(shape))
    for bad in (good.double(), good.half(), good.int(), good.to("meta")):
        with pytest.raises(ValueError, match=r"takes torch\.float32 on cpu, got"):
            stream(bad)
    with pytest.raises(TypeError, match="must be a tensor, got ndarray"):
        stream(good.numpy())
    for bad in (tree_map(lambda x: x[..., :1], state), tree_map(torch.Tensor.double, state), [state, state]):
        with pytest.raises(ValueError, match=r"the state.* must"):
            stream.state = bad
    with pytest.raises(NotImplementedError, match="meta"):
        stream.state = (state[0] + 1, state[1].to("meta")) if name == "LSTM" else state.to("meta")
    with pytest.raises(IndexError):
        stream.reset([0, 2])
    torch.testing.assert_close(stream.state, state, rtol=0, atol=0)
    assert_matches(stream(good), whole(layer, good.expand(3, -1, -1))[0][-1])


@pytest.mark.parametrize(
    ("make", "error", "reason"),
    [
        (lambda: Stream(LSTM(3, 4, bidirectional=True)), ValueError, "bidirectional.*last frame"),
        (lambda: Stream(Recurrent.stack(nn.GRUCell, 3, 4, bidirectional=True)), ValueError, "bidirectional"),
        (lambda: Stream(Recurrent.stack(nn.GRUCell, 3, 4, reverse=True)), ValueError, "reverse.*last frame"),
        (lambda: Stream(Recurrent(nn.GRUCell(3, 4), reverse=True)), ValueError, "reverse"),
        (lambda: Stream(LSTMP(3, 4, delay=1)), ValueError, "reverse"),
        (lambda: Stream(nn.LSTM(3, 4)), TypeError, "fusedrnn.convert"),
        (lambda: Stream(GRU(3, 4), 0), ValueError, "batch_size must be a positive integer"),
        (lambda: Stream(GRU(3, 4), 2, torch.zeros(1, 3, 4)), ValueError, r"must be \[1, 2, 4\]"),
    ],
)
def test_what_cannot_stream_is_refused_with_the_reason(make, error, reason):
    with pytest.raises(error, match=reason):
        make()
