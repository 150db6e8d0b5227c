"""The `race` fixture, which times our op beside its peers; the order on a GPU; and the table of ratios."""

import functools
import os
import statistics
import time
from pathlib import Path

import pytest
import torch

import fusedrnn
from benchmarks import machine, results_file
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.workers import gpu_is_usable
from fusedrnn.cli import check_cases

RACE_SECONDS = 0.5 if ON_GPU else 8.0  # for all sides together, unless that gives too few rounds
LEAST_ROUNDS, MOST_ROUNDS = 5, 2000
FIRST = [  # what a run on a GPU measures before all else: stock layers beside cuDNN, then steps beside loops
    *(f"test_training[float16-{shape}]" for shape in ("encoder", "kaldi", "awd")),
    "test_stock_layer[float16-GRU-speech]",
    "test_layer_norm_lstm[speech-float32]",
    "test_ode",
    *(f"test_peepholes_and_clip[float16-{shape}]" for shape in ("speech", "kaldi", "ptb")),
]

_rows = {}


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, metavar="FOLDER", help="add the rows to a results file there")
    parser.addoption("--warm-up", action="store_true", help="run our side once, to compile it, untimed")


def pytest_configure(config):
    config.addinivalue_line("markers", "first: on a GPU, one of the most valuable rows")
    config.addinivalue_line("markers", "auto: on a GPU, it runs through auto and is not forced on to Triton")
    config.addinivalue_line("filterwarnings", "ignore:LSTM with projections")
    config.addinivalue_line("filterwarnings", "error:fusedrnn")  # a fallback would run under our name
    if os.environ.get("TRITON_INTERPRET") and not config.option.collectonly and _backend() == "triton":
        raise pytest.UsageError("TRITON_INTERPRET is set, and the interpreter is never timed")


@pytest.hookimpl(tryfirst=True)  # `-m` reads the marks after this
def pytest_collection_modifyitems(config, items):
    """A run on a GPU may be cut short, so the most valuable rows come first."""

    def place(item):
        if item.name in FIRST:
            return 0, FIRST.index(item.name)
        if item.get_closest_marker("auto"):  # it compiles the most, so a warm-up begins with it
            return 1 if config.option.warm_up else 4, item.path.name != "test_lstm.py"
        recurrent = item.path.name in ("test_lstm.py", "test_cells.py")
        return (2, "float16" not in item.name, item.path.name != "test_lstm.py") if recurrent else (3, 0)

    if ON_GPU:
        items.sort(key=place)
        for item in items:
            if item.name in FIRST:
                item.add_marker("first")


def _backend():
    """The back end that runs our side, unless a benchmark names another."""
    asked = os.environ.get("FUSEDRNN_BACKEND") or "auto"
    return asked if asked != "auto" else "triton" if ON_GPU else "cpu"


@pytest.fixture
def device(request):
    """On a GPU our kernels are forced, because where `auto` takes cuDNN a row would not time them."""
    torch.manual_seed(0)
    if ON_GPU and not request.node.get_closest_marker("auto"):
        with fusedrnn.use_backend(_backend()):
            yield DEVICE
    else:
        yield DEVICE


@pytest.fixture(params=["float16", "tf32"] if ON_GPU else ["float32"])
def precision(request):
    """TF32 is what float32 gets from an LSTM on a GPU under PyTorch's defaults, which stay as they are."""
    return request.param


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def _milliseconds(times):
    """The median, and the distance between the quartiles."""
    low, median, high = statistics.quantiles(times, n=4)
    return {"ms": float(f"{median * 1e3:.4g}"), "spread_ms": float(f"{(high - low) * 1e3:.2g}")}


def _one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _timed_once(peers):
    """The peers, and a dict that gains the measures of each as it is called."""
    found = {}

    def timed(name):
        started = time.perf_counter()
        result = peers[name]()
        found[name] = {"ms": round((time.perf_counter() - started) * 1e3), "spread_ms": None, "peak_mb": None}
        return result

    return {name: functools.partial(timed, name) for name in peers}, found


def _working_peers(ours, peers, agree):
    """The peers that run and agree with us, and the reason for each of the rest.

    If one disagrees and none agrees, our result may be the wrong one, so this raises.
    """
    got, working, failed, disagreement = ours(), {}, {}, None
    for name, peer in peers.items():
        try:
            expected = peer()
        except Exception as error:
            failed[name] = _one_line(error)
            continue
        try:
            if agree:
                agree(got, expected)
            working[name] = peer
        except AssertionError as error:
            failed[name], disagreement = _one_line(error), error
    if disagreement and not working:
        raise disagreement
    return working, failed


def _measure(ours, peers, benchmark=None):
    """Time the sides in turn, so that a machine whose speed drifts slows them alike."""
    sides = [ours, *peers.values()]
    peaks, times = [machine.peak_megabytes(step, DEVICE) for step in sides], [[] for _ in sides]
    one_round = sum(machine.seconds(step, DEVICE) for step in sides)
    rounds = min(max(int(RACE_SECONDS / one_round), LEAST_ROUNDS), MOST_ROUNDS)

    def run_ours():
        times[0].append(machine.seconds(ours, DEVICE))

    others = list(zip(sides[1:], times[1:], strict=True))

    def run_peers():
        others.reverse()  # a side is slower after one that leaves its threads spinning, as JAX does
        for peer, found in others:
            found.append(machine.seconds(peer, DEVICE))

    if benchmark:  # pytest-benchmark keeps our time too, but the row reads all sides from one clock
        benchmark.pedantic(run_ours, setup=run_peers, rounds=rounds)
    else:
        for _ in range(rounds):
            run_peers()
            run_ours()
    own, *theirs = (_milliseconds(each) | {"peak_mb": peak} for each, peak in zip(times, peaks, strict=True))
    return {"rounds": rounds, **own, "peers": dict(zip(peers, theirs, strict=True))}


@pytest.fixture
def race(device, request, tmp_path):
    """`race(work, ours, peers)` times callables, and records a row named `work`.

    `peers` is a dict by name. One that raises is left out, as is one whose result fails
    `agree(our_result, its_result)`. `graphed` names a peer to time in a CUDA graph as well.
    With `once`, which is for a CPU, the peers take so long that only the call that is checked is timed.
    `flops` is the arithmetic of one call, and any further keywords become fields of the row.
    """
    config = request.config
    benchmark = request.getfixturevalue("benchmark") if config.pluginmanager.hasplugin("benchmark") else None
    # On a GPU a warning means a slower launch mode, or that `auto` fell back. The row is kept, and says so.
    caught = request.getfixturevalue("recwarn") if ON_GPU else []
    # This file outlives a capture only if it spoilt or ended its process. Later workers then try none.
    capturing = (config.getoption("claims", None) or tmp_path) / "capturing"

    def run(
        work, ours, peers, *, agree=None, graphed=None, once=False, precision="float32", flops=None, **fields
    ):
        if config.option.warm_up:
            return ours()
        peers, single_calls = _timed_once(peers) if once else (peers, {})
        peers, failed = _working_peers(ours, peers, agree)
        if benchmark and benchmark.disabled:
            return benchmark(ours)
        row = {"work": work, "file": request.path.stem, "precision": precision, "backend": _backend()}
        row |= {"headline": False} | fields
        if flops:
            row["peak_gigaflops"] = machine.peak_gigaflops(device, precision)

        def record(measured, failed):
            warned = sorted({str(x.message) for x in caught if "fusedrnn" in str(x.message)})
            whole = row | measured | {"failed_peers": failed, "warnings": warned}
            if flops:
                whole["gigaflops"] = round(flops / whole["ms"] / 1e6, 1)
            _rows[work, precision] = whole
            if benchmark:
                benchmark.extra_info.update(whole)
            if config.option.results:
                results_file.add_row(config.option.results, device, whole)

        measured = _measure(ours, {} if once else peers, benchmark)
        measured["peers"] |= {name: single_calls[name] for name in peers if once}
        if graphed not in peers:
            return record(measured, failed)

        # A capture can end the process, so the row is first written without this peer.
        name = f"{graphed} in a CUDA graph"
        record(measured, failed | {name: "a capture in this run crashed, hung or spoilt its process"})
        if capturing.exists():
            return None
        capturing.touch()
        try:
            replay = check_cases.in_graph(peers[graphed])
            agree(ours(), replay())
            record(_measure(ours, peers | {name: replay}), failed)
        except Exception as error:
            record(measured, failed | {name: _one_line(error)})
        if gpu_is_usable():
            capturing.unlink()

    return run


def pytest_terminal_summary(terminalreporter):
    if _rows:
        terminalreporter.section("peer's time over ours")
    for row in _rows.values():
        terminalreporter.line(results_file.describe(row))
