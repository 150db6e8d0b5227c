"""The generated Triton kernels of steps with more axes: their values, barriers and compilation."""

import contextlib
import re
import warnings
from collections import defaultdict
from unittest import mock

import pytest
import torch
from triton.runtime import interpreter

import fusedrnn
from fusedrnn.kernels import scan as kernels
from fusedrnn.kernels.runtime import launch
from fusedrnn.records.loops import STRETCH, Buffer, Load, Loop, Pass, Stage, Store
from tests.helpers.backends import device_of, running_on
from tests.helpers.child import in_child
from tests.helpers.compare import assert_matches
from tests.helpers.dry_gpu import CARDS, DryGpu
from tests.helpers.offsets import narrow_products
from tests.scan import cells, oracle
from tests.scan.checks import assert_compiles_and_matches, scan
from tests.scan.matrix_cells import STEPS
from tests.scan.test_axes import CORNERS, sized
from tests.scan.test_cells import EVERY_OPTION
from tests.scan.triton_loops import assert_like_interpreter, forced_strips, interleaved

# The programs' own threads meet 0 / 0 in a tile's padding.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

WITH_STRIPS = [name for name in STEPS if name != "attention"]
# I and H, as models have them.
REAL_SIZES = {"mamba": (16, 1536), "gated_delta_rule": (128, 128), "crf": (1, 32), "attention": (50, 256)}


@contextlib.contextmanager
def strips_that_never_meet(elements, rows=1):
    """In the interpreter, this fails if a program touches an address that another of its launch writes.

    The programs may then run in any order.
    """
    builder, users, written = interpreter.interpreter_builder, defaultdict(set), set()

    def noting(name, mask_place):
        access = getattr(builder, name)

        def noted(*args, **kwargs):
            for address in args[0].data[args[mask_place].data.astype(bool)].tolist():
                users[address].add(builder.grid_idx)
                written.update([address] if name.endswith("store") else [])
            return access(*args, **kwargs)

        return mock.patch.object(builder, name, noted)

    def checked(*args):
        users.clear()
        written.clear()
        launch.launch(*args)
        assert written or torch.cuda.is_available()
        assert all(len(users[address]) == 1 for address in written), "two programs meet"

    with (
        forced_strips(elements, rows),
        noting("create_masked_load", 1),
        noting("create_masked_store", 2),
        mock.patch.object(kernels.launch, "launch", checked),
    ):
        yield


@pytest.mark.parametrize("name", WITH_STRIPS)
def test_triton_step_matches_its_loop_over_two_stretches(name):
    T, reverse = STRETCH + 2, name in ("mamba", "mlstm", "crf")
    options = {"lengths": [T, STRETCH, 0], "reset": torch.arange(3 * T).view(T, 3) % 20 == 7}
    assert_compiles_and_matches("triton", sized(name, T=T, I=3, H=5), **options, reverse=reverse)


@pytest.mark.parametrize("name", STEPS)
def test_triton_step_matches_its_loop_with_every_option(name):
    assert_compiles_and_matches("triton", sized(name, I=3, H=5), **EVERY_OPTION, reverse=len(name) > 5)


@pytest.mark.parametrize("name", WITH_STRIPS)
def test_triton_strips_never_meet(name):
    """The last strip is partly empty. An even T leaves each carry in the half from which it started."""
    with strips_that_never_meet(16, rows=2):
        assert_compiles_and_matches("triton", sized(name, T=2, B=2, I=3, H=7))


@pytest.mark.parametrize("name", ["linear_attention", "mlstm", "best_path"])
def test_triton_state_that_is_larger_than_a_tile_goes_through_memory(name):
    with strips_that_never_meet(2):
        assert_compiles_and_matches("triton", sized(name, T=3, B=1, I=3, H=3 if name == "best_path" else 2))


def test_triton_carry_in_memory_starts_a_stretch_from_either_half():
    with forced_strips(2):
        make = sized("linear_attention", T=STRETCH + 1, B=1, I=3, H=2)
        assert_compiles_and_matches("triton", make, reverse=True)


def test_triton_strips_that_add_to_the_same_columns_have_copies():
    """The first strip adds to a weight's whole gradient in one pass, and each to its own part in another."""
    inputs, total, buffers = 0, 1, (Buffer("step", 4), Buffer("sequence", 4))
    passes = (
        Pass(shape, (Load(inputs, 0, strides),), (Store(0, total, 0, "add", strides),))
        for shape, strides in (((4,), (1,)), ((1, 4), (0, 1)))
    )
    with strips_that_never_meet(4):
        assert_like_interpreter(Loop(buffers, (Stage(tuple(passes), ()),), strips=(4,)))


@pytest.mark.parametrize("name", ["max", "logsumexp"])
def test_triton_maximum_over_chunks_passes_infinities_and_nan_on(name):
    inf, nan, device = torch.inf, torch.nan, device_of("triton")
    state = torch.tensor([[[1, 2, 2], [-inf, -inf, -inf], [1, inf, 0], [nan, 1, 3]]] * 2, device=device)
    inputs = torch.zeros(1, 2, 1, device=device)
    problem = cells.Problem(lambda h, x: (h, CORNERS[name](h)), state.requires_grad_(), inputs, {})
    with running_on("triton"), forced_strips(2, rows=2):
        got = oracle.run(scan, problem)
    torch.testing.assert_close(got, oracle.run(oracle.loop, problem), equal_nan=True)


@pytest.mark.parametrize("name", ["mamba2", "attention"])
def test_triton_step_in_half_precision(name):
    make = sized(name, T=2, I=3, H=5)
    expected = oracle.run(oracle.loop, make(dtype=torch.float64))
    with running_on("triton") as device:
        got = oracle.run(scan, make(dtype=torch.float16, device=device))
    assert_matches(got, expected, torch.float16)


@pytest.mark.parametrize("mode", ["resident", "streaming", "stepwise"])
def test_triton_attention_in_each_launch_mode(mode):
    with interleaved(mode, sm_count=2 if mode == "streaming" else 8, narrow=mode == "streaming"):
        assert_compiles_and_matches("triton", sized("attention", T=2, B=2, I=3, H=18), lengths=[2, 1])


def compile_steps():
    warnings.filterwarnings("error", ".*fusedrnn")  # a plan that does not fit must not fall back unseen
    found = {}

    def run(name, T):
        I, H = REAL_SIZES[name]  # noqa: E741
        gpu.launches.clear()
        oracle.run(scan, sized(name, T=T, B=8, I=I, H=H)())
        return [each for each in gpu.launches if each.binary.name == "scan_kernel"]

    with (
        DryGpu("h100") as gpu,
        fusedrnn.use_backend("triton"),
        mock.patch.object(kernels, "matmul", lambda a, b, *_, **__: a.new_zeros(len(a), b.shape[1])),
    ):
        for name in REAL_SIZES:
            with mock.patch.object(launch, "_compiled", {}):
                launches = run(name, 2)
                code = [x.asm for x in launch._compiled.values() if x.name == "scan_kernel"]
            with mock.patch.object(gpu, "load_binary", wraps=gpu.load_binary) as load_binary:
                longer = run(name, 2 * STRETCH + 1)
            found[name] = {
                "launches": [len(launches), len(longer)],
                "compiled for a new T": load_binary.call_count,
                "spills": [each.binary.stack_bytes for each in launches],
                "fits": all(each.binary.shared_bytes <= CARDS["h100"].shared_bytes for each in launches),
                "grid barriers": any("ld.global.gpu.acquire" in each["ptx"] for each in code),
                "float atomics": any(re.search(r"\b(atom|red)\.\S*f(16|32)", each["ptx"]) for each in code),
                "narrow offsets": [narrow_products(each["ttir"]) for each in code],
            }
    return found


def test_kernels_compile_for_triton_steps_with_axes(subtests):
    for name, found in in_child(compile_steps).items():
        with subtests.test(name):
            assert found == {
                "launches": [2, 2],
                "compiled for a new T": 0,
                "spills": [0, 0],
                "fits": True,
                "grid barriers": name == "attention",
                "float atomics": False,
                "narrow offsets": [[], []],
            }
