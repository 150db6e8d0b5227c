"""The CPU kernels on groups of threads, with each processor's tile, and beside the user's own program."""

import copy
import ctypes
import ctypes.util
import multiprocessing
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import fusedrnn
from fusedrnn.cpu.runtime import tiles
from tests.helpers.child import in_child
from tests.helpers.compare import assert_matches
from tests.lstm.cases import assert_like_reference, random_case, results

# Threads that outnumber the free cores must sleep between launches, not spin.
PASSIVE = {"OMP_WAIT_POLICY": "passive"}


def random_cases_on_threads(sizes, seeds):
    from fusedrnn.cpu.runtime import matmul
    from fusedrnn.cpu.scan import launch

    for launcher in (launch, matmul):
        mock.patch.object(launcher, "_WORK_PER_THREAD", 1).start()  # so that small cases use every thread
    for seed in range(seeds):
        torch.set_num_threads(sizes[seed % len(sizes)])
        module, input, hx, options = random_case(seed, sizes=(5, 40, 70, 150), rows=(1, 3, 7, 30))
        assert_like_reference("cpu", module, input, hx, **options)
    return seeds


def test_thread_groups_of_several_sizes():
    assert in_child(random_cases_on_threads, [2, 3, 4, 6], 80, env=PASSIVE) == 80


def random_cases_with_tile(name):
    """With bfloat16 too, whose instruction is spelt out where the processor lacks it."""
    tiles.TILE = tiles.TILES[name]._replace(bfloat16=True)
    from fusedrnn.cpu.runtime.product import PANEL
    from tests.lstm import test_bfloat16
    from tests.scan import test_narrow_rows

    random_cases_on_threads([1, 2], 24)
    test_bfloat16.test_products_round_their_operands_and_nothing_else((131, 75, 70))
    test_bfloat16.test_a_step_rounds_the_state_and_the_weights("LSTM", 45, 9)
    test_narrow_rows.test_filters(test_narrow_rows.biquad, (2,), "masks")
    return PANEL


@pytest.mark.parametrize(
    "name", [name for name in ("avx512", "avx2", "neon") if tiles.TILES[name].lanes != tiles.TILE.lanes]
)
def test_the_tile_of_another_processor(name):
    """LLVM splits or joins the vectors to suit this one, so the values can be checked anywhere."""
    tile = tiles.TILES[name]
    assert in_child(random_cases_with_tile, name, env=PASSIVE) == tile.lanes * tile.vectors


def test_tile_follows_the_processors_features():
    found = [tiles.tile_for("x86_64", x) for x in ("+avx,+avx512f", "+avx,+avx2,-avx512f", "+sse2,-avx", "")]
    assert found == [tiles.TILES[name] for name in ("avx512", "avx2", "sse", "sse")]
    assert tiles.tile_for("x86_64", "+avx512bf16,+avx512f").bfloat16
    assert tiles.tile_for("aarch64", "+neon") == tiles.tile_for("arm64", "") == tiles.TILES["neon"]


def layer_and_input():
    torch.manual_seed(0)
    return fusedrnn.LSTM(8, 128, peephole=True), torch.randn(6, 4, 8)


def run_layer(module, input):
    with fusedrnn.use_backend("cpu"):
        return {name: x.detach() for name, x in results(copy.deepcopy(module), input).items()}


def beside_a_users_program():
    torch.set_num_threads(3)
    module, input = layer_and_input()
    expected = run_layer(module, input)
    untouched = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: run_layer(module, input), range(8)))
    if sys.platform == "linux":  # a forked worker, after the parent has used its threads
        loader = torch.utils.data.DataLoader(
            range(2),
            num_workers=1,
            collate_fn=lambda _: run_layer(module, input),
            multiprocessing_context="fork",
        )
        found += list(loader)
    for got in found:
        assert_matches(got, expected)
    return untouched


def test_threads_workers_and_process_settings():
    assert in_child(beside_a_users_program, env=PASSIVE) == [3, None]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_saved_tensors_that_a_hook_gives_back_with_other_strides(kind):
    module, input = getattr(fusedrnn, kind)(3, 5), torch.randn(6, 4, 3)
    expected = run_layer(module, input)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
    ):
        assert_matches(run_layer(module, input), expected)


def test_a_running_kernel_keeps_its_code_when_another_thread_replaces_it():
    """From Python 3.12 on, two threads may both compute a `cached_property`, and the later result stays."""
    from fusedrnn.cpu.runtime.kernel import CFunction, Kernel
    from fusedrnn.cpu.runtime.matmul import _matmul

    kernel, library, alive = Kernel(_matmul._body), torch.empty(0), []
    watched = weakref.ref(library)

    def call(_):
        del kernel.compiled
        alive.append(watched() is not None)

    kernel.compiled = CFunction(0, call, library)
    del library
    kernel.start([0] * len(kernel._format), threads=1)
    assert alive == [True]


def threads_of_a_kernel():
    """Whether kernels use the runtime that the dynamic linker gives PyTorch."""
    from fusedrnn.cpu.runtime.threads import openmp

    in_process = ctypes.cast(ctypes.CDLL(None).omp_get_num_threads, ctypes.c_void_p).value
    torch.set_num_threads(2)
    module, input = layer_and_input()
    assert_like_reference("cpu", module, input)
    return openmp().addresses[1] == in_process


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives PyTorch a preloaded runtime")
def test_a_preloaded_openmp_runtime_is_the_one_that_runs(tmp_path):
    """A copy of PyTorch's runtime under another name stands in for Intel's or LLVM's."""
    loaded = next(x for x in Path("/proc/self/maps").read_text().split() if "libgomp" in x)
    other = tmp_path / "libother.so"
    other.write_bytes(Path(loaded).read_bytes().replace(b"libgomp", b"libgemp"))
    assert in_child(threads_of_a_kernel, env=PASSIVE | {"LD_PRELOAD": str(other)})


def threads_created():
    """Kernels that want two, three and five of the eight threads take turns with an op that uses them all."""
    from fusedrnn.cpu.clip import _ELEMENTS_PER_THREAD, clipped

    torch.set_num_threads(8)
    large, seen = torch.ones(8, 1 << 16), set()
    clipped(large, 1.0, False)
    before = set(os.listdir("/proc/self/task"))
    for threads in [2, 3, 5] * 10:
        rows = torch.ones(threads - 1, _ELEMENTS_PER_THREAD)
        assert clipped(rows, 0.5, True).eq(0.5).all()
        large.neg_()
        seen.update(os.listdir("/proc/self/task"))
    return len(before), len(seen - before)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the threads in /proc")
def test_kernels_that_want_few_threads_leave_the_pool_as_it_is():
    before, created = in_child(threads_created, env=PASSIVE)
    assert before >= 8 and created == 0


def threads_created_for_a_stream():
    """The stream's launch is prepared on this thread, and runs on one that PyTorch has not yet seen."""
    torch.set_num_threads(2)
    stream, frame = fusedrnn.Stream(fusedrnn.LSTM(8, 256)), torch.ones(1, 8)
    stream(frame)

    def run():
        before = len(os.listdir("/proc/self/task"))
        stream(frame)
        return len(os.listdir("/proc/self/task")) - before

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the threads in /proc")
def test_pytorchs_thread_count_holds_on_a_new_thread():
    assert in_child(threads_created_for_a_stream, env=PASSIVE | {"OMP_NUM_THREADS": "8"}) == 1


def kernels_as_on(platform, libomp):
    """LLVM's runtime answers to the names by which we look for PyTorch's on that platform."""
    from fusedrnn.cpu.runtime import threads

    llvm, load = ctypes.CDLL(libomp), ctypes.CDLL
    if platform == "win32":
        libraries = {"libiomp5md.dll": llvm, "kernel32.dll": mock.Mock(SwitchToThread=load(None).sched_yield)}
    else:
        libraries = {fusedrnn.torch_compat.extension_path(): llvm, None: load(None)}
    with (
        mock.patch.object(threads, "sys", mock.Mock(platform=platform)),
        mock.patch.object(ctypes, "CDLL", libraries.get),
        mock.patch.object(threads, "_gnu_parallel", side_effect=AssertionError),
    ):
        runtime = threads.openmp()
    assert runtime.addresses[0] == ctypes.cast(llvm.omp_get_thread_num, ctypes.c_void_p).value

    torch.set_num_threads(3)
    torch.get_num_threads()
    visits = []
    visit = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(
        lambda x: visits.append([llvm.omp_get_thread_num(), x.decode()])
    )
    runtime.parallel(ctypes.cast(visit, ctypes.c_void_p).value, b"argument")
    random_cases_on_threads([2, 3], 6)
    return sorted(visits)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_threads_of_macos_and_windows_on_llvms_runtime(platform):
    libomp = os.environ.get("FUSEDRNN_TEST_LIBOMP") or ctypes.util.find_library("omp")
    if sys.platform != "linux" or not libomp:
        pytest.skip("it needs Linux, with LLVM's libomp installed or named by FUSEDRNN_TEST_LIBOMP")
    visits = in_child(kernels_as_on, platform, libomp, env=PASSIVE | {"LD_PRELOAD": libomp})
    assert visits == [[thread, "argument"] for thread in range(3)]


def test_a_runtime_that_is_missing_leaves_one_thread():
    from fusedrnn.cpu.runtime import threads

    with mock.patch.object(threads, "sys", mock.Mock(platform="win32")):
        with mock.patch.object(ctypes, "CDLL", side_effect=OSError):
            assert threads.openmp.__wrapped__() is None
