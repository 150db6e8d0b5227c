"""A side effect happens once a step, on real values. A step that has none compiles, however it is written."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import io
import itertools
import logging
import math
import operator
import queue
import signal
import sys
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_sequence

import fusedrnn
from tests.call_sizes.test_ragged import small_buckets
from tests.helpers.backends import running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import falling_back, problem_of, scan

T = 4
STEPS = 0


def in_a_long_dict():
    visits = dict.fromkeys(range(300), 0)

    def effect():
        visits[7] += 1

    return effect, lambda: visits[7]


def in_a_long_array(write):
    counts = np.zeros(1000)
    return lambda: write(counts), lambda: counts[0]


def through_a_view(counts):
    view = counts[:2]
    view += 1


def through_an_attribute(counts):
    counts[:2].flat = counts[0] + 1


def through_a_record(counts):
    counts.view([("first", float)])[0]["first"] += 1


def in_a_tensor(write):
    counts = torch.zeros(2)
    return lambda: write(counts), lambda: counts[0]


def in_a_flag(tensor):
    def effect():
        tensor.requires_grad = True

    return effect, lambda: T * tensor.requires_grad


def behind_a_string():
    holder = types.SimpleNamespace(a1=types.SimpleNamespace(n=0))

    def effect():
        inner = getattr(holder, "a" + str(1))
        setattr(inner, "N".lower(), 1 + vars(inner)["n"])

    return effect, lambda: holder.a1.n


def in_a_global():
    start = STEPS

    def effect():
        global STEPS
        STEPS += 1

    return effect, lambda: STEPS - start


def in_a_list(write):
    items = []
    return lambda: write(items), items.__len__


def add_in_place(items):
    items += [0]


def while_unwinding(items):
    try:
        items.extend(())
    finally:
        items.append(0)


def while_catching_everything(items):
    with contextlib.suppress(BaseException):
        items.extend(())
    items.append(0)


class Exits:
    def __init__(self, items):
        self.items = items

    def __enter__(self):
        pass

    def __exit__(self, *_):
        self.items.append(0)


def on_leaving(items):
    with Exits(items):
        items.extend(())


def under_a_lock(items, lock=threading.Lock()):  # noqa: B008
    with lock:
        items.append(0)


def in_a_file(write):
    file = io.StringIO()
    return lambda: write(file), lambda: file.getvalue().count("\n")


def in_a_log():
    file, logger = io.StringIO(), logging.Logger("steps")
    logger.addHandler(logging.StreamHandler(file))
    return lambda: logger.info("step"), lambda: file.getvalue().count("\n")


def in_a_queue(kind):
    items = kind()
    return lambda: items.put(0), items.qsize


def in_a_mock():
    spy = mock.Mock()
    return spy, lambda: spy.call_count


def in_a_default_dict():
    table = collections.defaultdict(int)
    return lambda: table[len(table)], table.__len__


def in_a_default_dict_through_operator():
    table = collections.defaultdict(int)
    return lambda: operator.getitem(table, len(table)), table.__len__


def in_a_default_dict_through_itemgetter():
    table = collections.defaultdict(int)
    return lambda: operator.itemgetter(len(table))(table), table.__len__


def behind_an_iterable():
    class Loader:
        def __iter__(self):
            return numbers

    def effect():
        for _ in loader:
            break

    numbers, loader = itertools.count(), Loader()
    return effect, numbers.__next__


def in_an_extension():
    items = []

    def counted(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(counted, (x,), x)
        return items.append(0)

    return functools.partial(counted, torch.zeros(1)), items.__len__


# Each makes a function with a side effect, and one that says how often that has happened.
EFFECTS = {
    "long_dict": in_a_long_dict,
    "array_out": lambda: in_a_long_array(lambda counts: np.add(counts, 1, out=counts)),
    "array_view": lambda: in_a_long_array(through_a_view),
    "array_method": lambda: in_a_long_array(lambda counts: counts.fill(counts[0] + 1)),
    "array_attribute": lambda: in_a_long_array(through_an_attribute),
    "array_record": lambda: in_a_long_array(through_a_record),
    "tensor_as_array": lambda: in_a_tensor(lambda counts: through_a_view(counts.numpy())),
    "tensor_set": lambda: in_a_tensor(lambda counts: torch.empty(2).set_(counts).add_(1)),
    "requires_grad": lambda: in_a_flag(torch.zeros(1)),
    "sort_key": lambda: in_a_list(lambda items: [0].sort(key=items.append)),
    "group_key": lambda: in_a_list(lambda items: list(itertools.groupby([0], items.append))),
    "cached_method": lambda: in_a_list(lambda items: functools.lru_cache(0)(items.append)(0)),
    "no_name": behind_a_string,
    "global": in_a_global,
    "added_in_place": lambda: in_a_list(add_in_place),
    "operator": lambda: in_a_list(lambda items: operator.iadd(items, [0])),
    "partial": lambda: in_a_list(lambda items: functools.partial(list.append, items)(0)),
    "map": lambda: in_a_list(lambda items: list(map(items.append, [0]))),
    "stars": lambda: in_a_list(lambda items: list.append(*(items, 0), **{})),
    "inside_a_new_list": lambda: in_a_list(lambda items: [[items]][0][0].append(0)),
    "finally": lambda: in_a_list(while_unwinding),
    "caught": lambda: in_a_list(while_catching_everything),
    "exit": lambda: in_a_list(on_leaving),
    "lock": lambda: in_a_list(under_a_lock),
    "print": lambda: in_a_file(lambda file: print("step", file=file)),
    "write": lambda: in_a_file(lambda file: file.write("\n")),
    "log": in_a_log,
    "queue": lambda: in_a_queue(queue.Queue),
    "queue_in_c": lambda: in_a_queue(queue.SimpleQueue),
    "mock": in_a_mock,
    "default_dict": in_a_default_dict,
    "default_dict_through_operator": in_a_default_dict_through_operator,
    "default_dict_through_itemgetter": in_a_default_dict_through_itemgetter,
    "iterable": behind_an_iterable,
    "extension": in_an_extension,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_side_effect_happens_once_a_step(name):
    def step(h, x):
        effect()
        return h + x, h

    effect, count = EFFECTS[name]()
    with falling_back():
        scan(*problem_of(step)[:3])
    assert count() == T


@dataclasses.dataclass
class Gates:
    values: list = dataclasses.field(default_factory=list)


Pair = collections.namedtuple("Pair", "h x")
TABLE, SETTINGS = np.linspace(0.1, 1, 1000), collections.defaultdict(float, rate=0.5)


def own_containers(h, x):
    parts, named = [[] for _ in range(2)], {"h": [h]}
    first = second = []
    for k, value in enumerate(map(torch.sin, (h, x))):
        parts[k] += [value]
        named["h"].append(value)
    first.append(named.pop("h")[0])
    return parts[0][0] * parts[1][0] + second[0]


def own_objects(h, x):
    gates, spare = Gates(), types.SimpleNamespace()
    gates.values.append(Pair(h, x)._replace(h=nn.Tanh()(h)))
    spare.total = sum(copy.copy(gates.values)[0])
    return spare.total


def own_variable(h, x):
    def add(value, **options):
        nonlocal total
        total = total + value * options.pop("gain", 1)

    total = h
    add(x, gain=2)
    return total


def own_generator(h, x):
    @contextlib.contextmanager
    def doubled():
        try:
            yield 2 * x
        finally:
            pass

    with doubled() as y:
        return next(iter(value + h for value in [y]))


@functools.cache
def scale(width):
    return torch.full((width,), 0.5)


HARMLESS = {
    **{each.__name__: each for each in (own_containers, own_objects, own_variable, own_generator)},
    "numbers": lambda h, x: h / math.sqrt(len(f"{h.shape}".split())) + x * float(np.sqrt(np.prod(x.shape))),
    "reads": lambda h, x: h * float(TABLE[5:].mean()) + x * SETTINGS["rate"] * SETTINGS.get("gain", 2),
    "cache": lambda h, x: h * scale(h.shape[1]) + x,
    "reduce": lambda h, x: functools.reduce(operator.add, itertools.chain([h], sorted([x], key=len))),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_step_that_changes_only_what_it_made_compiles(name):
    with running_on("cpu"):
        oracle.assert_matches_loop(scan, problem_of(lambda h, x: (HARMLESS[name](h, x).tanh(), h)))


def test_step_may_change_the_list_that_holds_its_state():
    def step(state, x):
        state[0] = torch.tanh(state[0] + x)
        return state, state[0]

    problem = problem_of(step)
    with running_on("cpu"):
        got = scan(step, [problem.state], problem.inputs)
    assert_matches(got[1], oracle.plain_loop(step, [problem.state], problem.inputs)[1])


def test_cache_gets_no_tensor_without_values():
    noise = functools.cache(lambda: torch.rand(3, 5))
    with falling_back():
        _, outputs = scan(*problem_of(lambda h, x: (h + x, noise()))[:3])
    assert torch.equal(outputs, noise().expand(T, 3, 5))


def test_generator_that_each_step_seeds_gives_each_the_same_draw():
    def step(h, x):
        return h + x, torch.rand(3, 5, generator=torch.Generator().manual_seed(1))

    with falling_back():
        oracle.assert_matches_loop(scan, problem_of(step))


def test_tensor_that_is_replaced_by_one_of_another_dtype():
    def step(h, x):
        is_first, holder.mark = holder.mark.dtype == torch.int64, torch.zeros(1)
        return h + is_first, h

    holder = types.SimpleNamespace(mark=torch.zeros(1).long())
    with falling_back():
        assert scan(step, torch.zeros(3, 5), torch.zeros(T, 3, 5))[0].eq(1).all()


class KeepsAWeight(nn.Linear):
    def forward(self, x):
        self.scaled = 2 * self.weight
        return x @ self.scaled


def keeps_a_weight(linear):
    linear.__class__, linear.scaled = KeepsAWeight, torch.zeros(5, 5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "derive",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda linear: prune.random_unstructured(linear, "weight", 0.5),
        keeps_a_weight,
    ],
)
def test_weight_that_every_step_derives_alike_compiles(derive):
    linear = nn.Linear(5, 5)
    derive(linear)
    problem = problem_of(lambda h, x: (torch.tanh(linear(h) + x), h), dict(linear.named_parameters()))
    with running_on("cpu"), parametrize.cached():
        _graph_that_holds_the_old_weight = scan(*problem[:3])
        got = oracle.run(scan, problem)
    assert_matches(got, oracle.run(oracle.loop, problem))


@pytest.mark.parametrize("swaps", [False, True])
def test_tensor_that_is_read_after_it_is_replaced(swaps):
    def step(h, x):
        holder.gain, holder.old = holder.old if swaps else torch.full((5,), 0.5), holder.gain
        return h * holder.old + x, h

    results, problem = [], problem_of(step)
    for run in (oracle.loop, scan):
        holder = types.SimpleNamespace(gain=torch.ones(5), old=torch.zeros(5))
        with falling_back() if run is scan else contextlib.nullcontext():
            results.append(oracle.run(run, problem))
    assert_matches(*results)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("hx", [None, torch.zeros(3, 5)])
@pytest.mark.parametrize("call", [{}, {"lengths": [4, 1, 2]}, {"grad_window": (1, 2)}], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_hook_that_is_added_later_sees_each_step_once(reverse, call, hx):
    layer, x, seen = fusedrnn.Recurrent(nn.GRUCell(2, 5), reverse=reverse), torch.randn(T, 3, 2), []
    with running_on("cpu"):
        expected = layer(x, hx, **call)[0]
    with nn.modules.module.register_module_forward_hook(
        lambda m, _, y: seen.append(y) if m is layer.cell else None
    ):
        assert "reference" in fusedrnn.explain(layer, x, hx, **call) and not seen
        assert_matches(layer(x, hx, **call)[0], expected)
    assert_matches(torch.stack(seen[::-1] if reverse else seen)[:, 0], expected[:, 0])


def test_hook_that_is_written_in_c():
    cell, seen = nn.GRUCell(2, 5), {}
    cell.register_forward_pre_hook(seen.__setitem__)
    with falling_back():
        output, _ = fusedrnn.Recurrent(cell)(torch.randn(T, 3, 2))
    assert torch.equal(seen[cell][1], output[-2])


def test_packed_input_is_not_divided_for_a_cell_with_a_hook():
    cell, rows = nn.GRUCell(2, 5), []
    cell.register_forward_hook(lambda module, args, h: rows.append(len(h)))
    with small_buckets(), falling_back():
        fusedrnn.Recurrent(cell)(pack_sequence([torch.randn(n, 2) for n in (9, 1, 1, 1)]))
    assert rows == [4] * 9


def test_side_effect_of_a_custom_backward():
    class Noted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, v: v.tanh())
        backward = staticmethod(lambda ctx, gradient: seen.append(gradient) or gradient)

    seen = []
    with falling_back():
        state, _ = scan(*problem_of(lambda h, x: (Noted.apply(h + x), h))[:3])
    assert not seen
    state.sum().backward()
    assert len(seen) == T


def test_step_that_is_stopped_leaves_the_grad_mode_as_it_was():
    def step(h, x):
        torch.set_grad_enabled(False)
        seen.append(0)
        torch.set_grad_enabled(True)
        return h + x, h

    seen = []
    with falling_back():
        oracle.assert_matches_loop(scan, problem_of(step))


def test_what_another_thread_writes_is_kept_and_does_not_stop_the_compiler():
    def step(h, x):
        return torch.tanh(h + x) * (model.heard >= 0 and heard >= 0), h

    def listen():
        nonlocal heard
        while not stop.wait(0.0001):
            model.heard, heard = model.heard + 1, heard + 1
            written.append(1)

    model, heard, written, stop = types.SimpleNamespace(heard=0), 0, [], threading.Event()
    thread, interval = threading.Thread(target=listen), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        with running_on("cpu"):
            for _ in range(30):
                scan(*problem_of(step)[:3])
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert model.heard == heard == len(written) > 0


@pytest.mark.parametrize("interruption", ["signal", "finalizer"])
def test_code_that_interrupts_a_step_runs_to_its_end(interruption):
    def step(h, x):
        interrupt()
        return h + x, h

    # A function of this module's name is trusted, so it can stand for what happens at a random time.
    scope, seen = {"__name__": "fusedrnn.stand_in", "gc": gc, "signal": signal}, []
    code = "signal.raise_signal(signal.SIGINT)" if interruption == "signal" else "gc.collect()"
    interrupt, problem = eval(f"lambda: {code}", scope), problem_of(step)
    with contextlib.ExitStack() as stack, running_on("cpu"):
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: seen.append(0)))
        if interruption == "finalizer":
            stack.callback(gc.enable)
            gc.disable()
            garbage = Gates()
            garbage.values.append(garbage)
            weakref.finalize(garbage, seen.append, 0)
            del garbage
        scan(*problem[:3])
    assert seen == [0]


def test_debugger_keeps_its_trace_function():
    def debugger(*_):
        pass

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        with falling_back():
            scan(*problem_of(lambda h, x: (print(end="") or h + x, h))[:3])
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)
