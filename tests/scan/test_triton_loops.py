"""The generated kernels against the loop's interpreter, on loops that were not compiled from a cell."""

import pytest
import torch

import fusedrnn
from fusedrnn.kernels import scan as kernels
from fusedrnn.kernels.scan import problem, source_files
from fusedrnn.kernels.scan.primitives import SOURCE
from fusedrnn.records.loops import PRIMITIVES
from fusedrnn.reference import scan_loop as reference
from tests.helpers.backends import device_of, running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.cells import Problem
from tests.scan.triton_loops import (
    Builder,
    arguments,
    assert_like_interpreter,
    assert_primitives_like_pytorch,
    forced_local,
    forced_plan,
    gated,
    interleaved,
    load,
    random_loop,
    scalar,
    schedule_in_float32,
    stabilized,
)


def test_triton_primitives_match_pytorch_at_ordinary_and_special_values():
    assert SOURCE.keys() == PRIMITIVES.keys()
    assert_primitives_like_pytorch()


def test_triton_subtracts_a_product_from_itself_exactly():
    assert_like_interpreter(stabilized(40))


@pytest.mark.parametrize("seed", range(12))
def test_triton_runs_a_random_loop(seed):
    mode = ("resident", "streaming", "resident", "streaming", "stepwise", "resident")[seed // 2]
    with interleaved(mode, sm_count=2 if mode == "streaming" else 8, seed=seed, narrow=seed % 3 == 0):
        assert_like_interpreter(random_loop(seed), reverse=seed % 5 < 2)


@pytest.mark.parametrize("seed", range(12))
def test_triton_runs_a_random_loop_in_one_program(seed):
    with forced_local(one_row=seed % 4 < 2):
        assert_like_interpreter(random_loop(seed), reverse=seed % 3 == 0)


@pytest.mark.parametrize("T", [1, 8, 19])
@pytest.mark.parametrize("reverse", [False, True])
def test_triton_loads_inputs_several_steps_ahead(T, reverse):
    b = Builder()
    state, inputs, output = b.buffer("carry", 3), b.buffer("step", 4), b.buffer("step", 3)
    value = "add", ("mul", load(state), scalar(inputs, 3)), load(inputs)
    b.add_pass(3, (value, state, 0, "set"), (value, output, 0, "set"))
    with forced_plan("resident"):
        assert_like_interpreter(b.loop(), T=T, reverse=reverse)


@pytest.mark.parametrize(("mode", "norm"), [("resident", False), ("resident", True), ("streaming", False)])
def test_triton_groups_take_several_batch_tiles(mode, norm):
    with interleaved(mode, sm_count=4):
        assert_like_interpreter(gated(20, gates=1, norm=norm), B=33)


@pytest.mark.parametrize(
    ("options", "barriers", "heads"),
    [
        ({"gates": 5}, 1, 1),
        ({"wide_sum": True}, 1, 1),  # its pass over all the gates is cut to line up
        ({"gates": 9}, 2, 1),
        ({"heads": 3}, 1, 3),
        ({"heads": 2, "norm": True}, 2, 2),
    ],
)
def test_triton_finds_independent_columns_and_heads(options, barriers, heads):
    loop = gated(5, **options)
    schedule = schedule_in_float32(loop)
    assert (schedule.barriers, 1 + len(schedule.heads.others)) == (barriers, heads)
    assert_like_interpreter(loop)


@pytest.mark.parametrize(("op", "start", "heads"), [("tanh", 4, 2), ("sin", 4, 1), ("tanh", 5, 1)])
def test_triton_takes_only_equal_parts_for_heads(op, start, heads):
    b = Builder()
    state, inputs = b.buffer("carry", 8), b.buffer("step", 9)
    for each_op, at, other in (("tanh", 0, 0), (op, 4, start)):
        value = "add", load(state, at), ("mul", load(inputs, at), load(inputs, other))
        b.add_pass(4, ((each_op, value), state, at, "set"))
    loop = b.loop()
    assert 1 + len(schedule_in_float32(loop).heads.others) == heads
    assert_like_interpreter(loop)


@pytest.mark.parametrize(("starts", "heads"), [((0, 4, 12, 8), 2), ((0, 2, 12, 8), 1), ((0, 4, 10, 8), 1)])
def test_triton_moves_each_span_of_a_head_unless_they_overlap(starts, heads):
    b = Builder()
    inputs, total = b.buffer("step", 8), b.buffer("sequence", 16)
    for at, own in ((0, starts[:2]), (4, starts[2:])):
        state = b.buffer("carry", 4)
        value = "tanh", ("add", load(state), load(inputs, at))
        b.add_pass(4, (value, state, 0, "set"), (value, total, own[0], "add"))
        b.add_pass(4, (load(state), total, own[1], "add"))
    loop = b.loop()
    assert 1 + len(schedule_in_float32(loop).heads.others) == heads
    assert_like_interpreter(loop)


def test_triton_takes_no_parts_for_heads_whose_inputs_differ_in_dtype():
    def step(state, inputs):
        state = tuple(torch.tanh(h + x) for h, x in zip(state, inputs, strict=True))
        return state, state

    with running_on("triton") as device, torch.autocast(device, torch.float16):
        state = tuple(torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
        inputs = torch.randn(2, 3, 8, device=device), torch.randn(2, 3, 8, device=device).half()
        oracle.assert_matches_loop(fusedrnn.functional.scan, Problem(step, state, inputs, {}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("norm", [False, True])
def test_triton_runs_in_16_bits(norm, dtype):
    assert_like_interpreter(gated(7, norm=norm), dtype=dtype)


def test_triton_keeps_an_infinity_through_three_products():
    b = Builder()
    inputs, operand, result = b.buffer("step", 2), b.buffer("operand", 2), b.buffer("step", 3)
    b.add_pass(2, (load(inputs), operand, 0, "set"))
    b.end_stage((operand, result))
    device = device_of("triton")
    x = torch.tensor([[[torch.inf, 1.0], [torch.nan, 1.0], [3.4028e38, 0.0]]], device=device)
    matrix, got = torch.tensor([[0.5, -0.1, 0.3], [1.0, 2.0, 3.0]], device=device), x.new_zeros(1, 3, 3)
    with forced_plan("streaming", sm_count=1, any_dtype=False):
        kernels.run_loop(b.loop(), [x, None, got], [matrix], 1, 3, False, torch.float32)
    torch.testing.assert_close(got, x @ matrix, equal_nan=True, rtol=2e-3, atol=0)


def test_triton_writes_to_tensors_that_start_anywhere():
    loop = gated(4)
    tensors, matrices = arguments(loop, 2, 3, device=device_of("triton"))
    odd = [x if x is None else torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) for x in tensors]
    kernels.run_loop(loop, odd, matrices, 2, 3, False, torch.float32)
    reference.run_loop(loop, tensors, matrices, 2, 3, False, torch.float32)
    assert_matches(dict(enumerate(odd)), dict(enumerate(tensors)))


@pytest.fixture
def new_kernel():
    """A function that runs a loop whose constant is its argument, as a new process would."""

    def run(constant):
        b = Builder()
        state = b.buffer("carry", 2)
        b.add_pass(2, (("mul", load(state), constant), state, 0, "set"))
        source_files.kernel_from.cache_clear()
        problem.kernel_of.cache_clear()
        assert_like_interpreter(b.loop(), T=1)

    return run


def test_triton_source_files_are_named_by_content_and_repaired(new_kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path))
    new_kernel(2.0)
    (first,) = tmp_path.rglob("*.*")
    text = first.read_text()
    first.write_text(text.replace("2.0", "3.0"))
    new_kernel(2.0)
    new_kernel(-0.5)
    assert first.read_text() == text and len(list(tmp_path.rglob("*.*"))) == 2


def test_triton_needs_no_cache_folder(new_kernel, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDRNN_CACHE", str(tmp_path / "file"))
    new_kernel(4.0)
