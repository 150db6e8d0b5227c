"""The `race` fixture, which times our op beside its peers, and the table of ratios."""

import os
import statistics
import time

import pytest
import torch

_rows = []


@pytest.fixture
def device():
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.exit("TRITON_INTERPRET is set, and the interpreter is never timed", returncode=2)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def race(benchmark, device, request):
    """`race(ours, peers)` times callables in alternation, and returns each peer's time over ours.

    pytest-benchmark records our time. The peers, a dict by name, run between its rounds, so that
    a machine whose speed drifts slows both sides alike.
    """

    def finished(function):
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def run(ours, peers, *, rounds=15, **facts):
        seconds = {name: [] for name in peers}

        def run_peers():
            for name, peer in peers.items():
                start = time.perf_counter()
                finished(peer)
                seconds[name].append(time.perf_counter() - start)

        benchmark.pedantic(finished, (ours,), setup=run_peers, rounds=rounds, warmup_rounds=2)
        if benchmark.disabled:
            return {}
        our_time = benchmark.stats.stats.median
        ratios = {name: statistics.median(times[-rounds:]) / our_time for name, times in seconds.items()}
        benchmark.extra_info.update(facts, ratios=ratios)
        _rows.append((request.node.name, our_time, ratios, facts))
        return ratios

    return run


def pytest_terminal_summary(terminalreporter):
    if _rows:
        terminalreporter.section("peer's time over ours")
    for name, our_time, ratios, facts in _rows:
        against = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in ratios.items())
        terminalreporter.line(f"{name}: {our_time * 1e3:.2f} ms; {against}; {facts}")
