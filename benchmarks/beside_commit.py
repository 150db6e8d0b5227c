"""Our side of an earlier commit's benchmarks, on this checkout's package and on that commit's, in turn.

python -m benchmarks.beside_commit COMMIT [PYTEST'S ARGUMENTS, such as -k lstm]
"""

import multiprocessing
import os
import statistics
import sys
import time

from benchmarks.commits import ROOT, files_at

SECONDS, LEAST_ROUNDS = 3.0, 5
_PAUSE = 0.02  # seconds in which the other process's threads stop spinning


class Serving:
    """A pytest plugin that has each benchmark time its own side on request, in place of its race."""

    def __init__(self, pipe):
        self.pipe = pipe

    def race(self, work, ours, *_, **__):
        from benchmarks.machine import DEVICE, peak_megabytes, seconds

        ours()
        self.pipe.send((work, peak_megabytes(ours, DEVICE), seconds(ours, DEVICE)))
        for calls in iter(self.pipe.recv, None):
            time.sleep(_PAUSE)
            self.pipe.send(min(seconds(ours, DEVICE) for _ in range(calls)))

    def pytest_pyfunc_call(self, pyfuncitem):
        if "race" not in pyfuncitem.funcargs:
            return True
        pyfuncitem.funcargs["race"] = self.race


def serve(package_parent, benchmarks_parent, arguments, pipe):
    sys.path.insert(0, package_parent)
    import pytest

    import fusedrnn

    assert fusedrnn.__file__.startswith(package_parent)
    for name in [name for name in sys.modules if name.startswith("benchmarks")]:
        del sys.modules[name]
    os.chdir(benchmarks_parent)
    pytest.main(
        ["benchmarks", "-p", "no:terminal", "-p", "no:benchmark", "-o", "addopts=", *arguments],
        [Serving(pipe)],
    )
    pipe.send(None)


def main(commit, *arguments):
    with files_at(commit, "fusedrnn", "benchmarks", "tests", "pyproject.toml") as other:
        context, pipes = multiprocessing.get_context("spawn"), []
        for package_parent in (str(ROOT), other):
            near, far = context.Pipe()
            context.Process(target=serve, args=(package_parent, other, arguments, far), daemon=True).start()
            far.close()  # so that reading fails, and does not wait, if the process dies
            pipes.append(near)

        def seconds(pipe, calls):
            pipe.send(calls)
            return pipe.recv()

        while all(rows := [pipe.recv() for pipe in pipes]):
            (work, our_peak, once), (same_work, their_peak, _) = rows
            assert work == same_work
            calls = max(1, min(20, int(0.05 / once)))
            count = max(LEAST_ROUNDS, int(SECONDS / 2 / (calls * once + _PAUSE)))
            rounds = [[seconds(pipe, calls) for pipe in pipes] for _ in range(count)]
            ratio = statistics.median(ours / theirs for ours, theirs in rounds)
            ms = 1e3 * statistics.median(ours for ours, _ in rounds)
            print(
                f"{ratio:.2f} of the time ({ms:.3g} ms), {our_peak} MB against {their_peak}: {work}",
                flush=True,
            )
            for pipe in pipes:
                pipe.send(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
