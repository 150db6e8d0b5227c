"""How `benchmarks.record` runs its parts, shown on fake benchmarks. No test here asserts a time."""

import math
import os
import subprocess
import sys
import textwrap

import pytest

from benchmarks import record, results_file, workers
from benchmarks.workers import FAILED, PASSED, SKIPPED

PRELUDE = """
import fcntl, os, pathlib, signal, sys, time, types
import pytest

HERE = pathlib.Path(__file__).parent

def note(word):
    with open(HERE / "events", "a") as events:
        events.write(word + "\\n")
"""


@pytest.fixture
def write(tmp_path):
    """Writes a Python file that starts with `PRELUDE`, and returns its path."""
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n  first\n  auto\n")
    (tmp_path / "events").touch()

    def write(name, code):
        (tmp_path / name).write_text(PRELUDE + textwrap.dedent(code))
        return str(tmp_path / name)

    return write


def events(folder):
    return (folder / "events").read_text().split()


def statuses(outcomes):
    return {test.rpartition("::test_")[2]: outcome.status for test, outcome in outcomes.items()}


def test_an_error_a_crash_a_hang_and_a_spoilt_gpu_each_cost_one_test(write, tmp_path):
    write("test_broken.py", "import no_such_package")
    code = """
        def test_error(): raise ValueError("wrong")
        def test_crash(): os.kill(os.getpid(), signal.SIGKILL)
        def test_skip(): pytest.skip()
        def test_hang(): time.sleep(3600)
        def test_spoil():
            def rand(*args, **kwargs): raise RuntimeError("an illegal memory access")
            cuda = types.SimpleNamespace(is_initialized=lambda: True)
            sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, rand=rand)
            rand()
        def test_last(): assert "torch" not in sys.modules
    """
    write("test_fake.py", code)
    outcomes = workers.run([tmp_path], math.inf, test_seconds=3)
    failed = dict.fromkeys(["test_broken.py", "error", "crash", "hang", "spoil"], FAILED)
    assert statuses(outcomes) == failed | {"skip": SKIPPED, "last": PASSED}
    assert outcomes["test_fake.py::test_error"].reason == "ValueError: wrong"
    assert "no_such_package" in outcomes["test_broken.py"].reason


def test_a_worker_that_cannot_start_is_not_started_again(write, tmp_path):
    write("conftest.py", "note('started'); os._exit(7)")
    assert workers.run([tmp_path], math.inf) == {"pytest": (FAILED, "no test ran (exit status 7)")}
    assert events(tmp_path) == ["started"]


def test_several_workers_run_each_test_once(write, tmp_path):
    write("test_fake.py", "@pytest.mark.parametrize('name', 'abcdefgh')\ndef test_each(name): note(name)")
    outcomes = workers.run([tmp_path], math.inf, count=2)
    assert sorted(events(tmp_path)) == list("abcdefgh") and set(statuses(outcomes).values()) == {PASSED}


@pytest.fixture
def run_on_gpu(write, tmp_path, monkeypatch):
    """Runs every part, on fakes. Each fake process holds a lock, which one that is timed needs to itself."""
    lock = """
        lock = open(HERE / "lock", "w")
        fcntl.flock(lock, fcntl.LOCK_SH)
        def alone(): fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    conftest = """
        def pytest_addoption(parser):
            parser.addoption("--results")
            parser.addoption("--warm-up", action="store_true")

        @pytest.fixture
        def race(request):
            name = request.node.name.removeprefix("test_")
            if request.config.option.warm_up:
                note(f"warm-{name}")
                pytest.skip()
            alone()
            note(name)
    """
    check = """
        if os.path.samestat(os.fstat(1), os.stat(os.devnull)):  # as a warm-up, it runs until it is stopped
            time.sleep(3600)
        alone()
        note("check")
        print("a table")
    """
    train = """
        assert os.environ["FUSEDRNN_BACKEND"] == "triton"
        assert pathlib.Path(sys.argv[-1]).name == sys.argv[sys.argv.index("--cell") + 1]
        os.mkdir(sys.argv[-1])
        pathlib.Path(sys.argv[-1], "metrics.jsonl").write_text('{"loss": 2.5}\\n')
    """
    write("conftest.py", lock + conftest)
    monkeypatch.setattr(record, "CHECK", [write("check.py", lock + check)])
    monkeypatch.setattr(record, "TRAIN", [write("train.py", train)])
    monkeypatch.setattr(record, "TESTS", [write("test_gpu.py", "def test_gpu(): note('tests')")])

    def run(other):
        code = f"""
            @pytest.mark.auto
            def test_chosen(race): pass
            def test_other(race): {other}
            def test_last(race): pass
            @pytest.mark.first
            def test_aim(race): pass
        """
        monkeypatch.setattr(record, "BENCHMARKS", [write("test_fake.py", code)])
        saved = {}
        record.Recording(tmp_path, saved.update, tmp_path, started=workers.now(), cores=2).on_gpu()
        return saved

    return run


def test_the_parts_come_in_order_and_are_timed_alone(run_on_gpu, tmp_path):
    saved = run_on_gpu(other="pass")
    found = events(tmp_path)
    assert [x for x in found if "warm" not in x] == ["aim", "other", "last", "chosen", "check", "tests"]
    assert all(found.index(f"warm-{name}") < found.index(name) for name in ("aim", "other", "chosen"))
    assert (saved["check"], saved["train"], saved["tests"]) == (PASSED, PASSED, PASSED)
    assert saved["check_output"] == ["a table"]
    assert saved["train_losses"] == {cell: [2.5] for cell in ("lstm", "gru", "layer-norm-lstm", "slstm")}
    assert not saved["failed"] and not saved["out_of_time"]


def test_everything_stops_at_the_deadline(run_on_gpu, tmp_path, monkeypatch):
    assert max(record.ENDS.values()) + 2 * workers.GRACE_SECONDS < 8 * 60
    # The clock jumps to the deadline when the second row begins to hang.
    monkeypatch.setattr(workers, "now", lambda: max(record.ENDS.values()) * ("hang" in events(tmp_path)))
    saved = run_on_gpu(other="(HERE / 'pid').write_text(str(os.getpid())); note('hang'); time.sleep(3600)")
    assert [x for x in events(tmp_path) if "warm" not in x] == ["aim", "other", "hang"]
    late = ["test_fake.py::test_other", "test_fake.py::test_last", "the auto benchmarks"]
    assert saved["out_of_time"] == late and not saved["failed"]
    assert saved["check"] == saved["train"] == saved["tests"] == "did not finish"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_rows_outlive_failing_peers_and_a_crash(write, tmp_path):
    code = """
        from benchmarks import conftest, machine
        from fusedrnn.cli import check_cases

        conftest.RACE_SECONDS, machine.peak_megabytes = 0, lambda *_: 0.0  # the profiler loads slowly
        def one(): return 1
        def broken(*_): raise RuntimeError("no luck")
        def agree(ours, theirs): assert ours == theirs

        def test_peers(race): race("peers", one, {"good": one, "bad": broken, "odd": int}, agree=agree)
        def test_alone(race): race("alone", one, {"bad": broken}, agree=agree)
        def test_once(race): race("once", one, {"good": iter([1]).__next__, "bad": broken}, once=True)
        def test_wrong(race): race("wrong", int, {"good": one}, agree=agree)

        CAPTURES = {"raises": broken, "works": lambda step: step, "crashes": lambda step: os._exit(9)}
        @pytest.mark.parametrize("name", [*CAPTURES, "after"])
        def test_graph(race, name):
            check_cases.in_graph = CAPTURES.get(name, CAPTURES["crashes"])
            race(name, one, {"good": one}, agree=agree, graphed="good")
    """
    chosen = [write("test_fake.py", code), "-p", "benchmarks.conftest"]
    script = f"from benchmarks import record; record.BENCHMARKS = {chosen}; raise SystemExit(record.main())"
    command = [sys.executable, "-c", script, "--results", tmp_path / "results"]
    assert subprocess.run(command, cwd=workers.ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).returncode

    (run,) = results_file.load(tmp_path / "results").values()
    graph = "good in a CUDA graph"
    assert {row["work"]: ([*row["peers"]], [*row["failed_peers"]]) for row in run["rows"]} == {
        "peers": (["good"], ["bad", "odd"]),
        "alone": ([], ["bad"]),
        "once": (["good"], ["bad"]),
        "raises": (["good"], [graph]),
        "works": (["good", graph], []),
        "crashes": (["good"], [graph]),
        "after": (["good"], [graph]),
    }
    assert [*run["failed"]] == ["test_fake.py::test_wrong", "test_fake.py::test_graph[crashes]"]
