"""What the loss does not reach gets None, and sends no NaN back."""

import itertools

import pytest
import torch

import fusedrnn
from tests.helpers.backends import OURS, running_on
from tests.helpers.compare import assert_matches
from tests.scan import oracle
from tests.scan.checks import scan


def gradients(loss, leaves):
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), allow_unused=True), strict=True))


def rotating(run, T, used, device="cpu", **options):
    """Three states that each pass to the next through a weight of their own, and two outputs."""
    torch.manual_seed(0)
    leaves = {name: torch.randn(2, 4) for name in "abc"} | {name: torch.randn(4, 4) for name in "uvw"}
    leaves |= {"x": torch.randn(T, 2, 4), "gain": torch.randn(4)}
    leaves = {name: x.to(device).requires_grad_() for name, x in leaves.items()}

    def step(state, x):
        a, b, c = state
        new = (c @ leaves["u"] + x).tanh(), (a @ leaves["v"]).tanh(), (b @ leaves["w"]).tanh()
        return new, (new[1], x * a * leaves["gain"])

    state, outputs = run(step, tuple(leaves[name] for name in "abc"), leaves["x"], **options)
    return gradients([*state, *outputs][used].square().sum(), leaves)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("T", "used"), list(itertools.product([1, 2, 4], range(5))))
def test_what_is_reached_depends_on_the_result_and_the_length(backend, T, used):
    def loop(step, state, inputs):
        outputs = []
        for x in inputs:
            state, y = step(state, x)
            outputs.append(y)
        return state, [torch.stack(each) for each in zip(*outputs, strict=True)]

    expected = rotating(loop, T, used)
    assert T > 1 or any(x is None for x in expected.values())
    with running_on(backend):
        assert_matches(rotating(scan, T, used), expected)


@pytest.mark.parametrize("options", [{"bptt_steps": 2}, {"grad_window": (3, None)}, {"grad_window": (0, 4)}])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("used", [0, 3])
def test_cuts_and_windows_stop_what_is_reached(options, reverse, used):
    with running_on("reference"):
        expected = rotating(scan, 5, used, reverse=reverse, **options)
    with running_on("cpu"):
        assert_matches(rotating(scan, 5, used, reverse=reverse, **options), expected)
    assert used or [expected[name] for name in "abc"] == [None] * 3


@pytest.mark.parametrize("options", [{"bptt_steps": 4}, {"grad_window": (0, 4)}])
@pytest.mark.parametrize("used", [0, 3])
def test_a_short_row_in_reverse_meets_no_cut_on_its_way_to_the_first_state(options, used):
    options = options | {"reverse": True, "lengths": [5, 3]}
    with running_on("reference"):
        expected = rotating(scan, 5, used, **options)
    assert any(expected[name][1].any() for name in "abc")
    with running_on("cpu"):
        assert_matches(rotating(scan, 5, used, **options), expected)


@pytest.mark.parametrize("backend", OURS)
def test_the_first_state_of_a_short_row_that_runs_back_inside_the_window(backend):
    torch.manual_seed(0)
    module, input = fusedrnn.GRU(3, 4, bidirectional=True), torch.randn(5, 2, 3)
    hx = torch.randn(2, 2, 4, requires_grad=True)
    with running_on("reference"):
        (alone,) = torch.autograd.grad(module(input[:3, 1:], hx[:, 1:])[0][1:].sum(), hx)
    expected = torch.stack([torch.zeros(2, 4), alone[1]])
    with running_on(backend) as device:
        output, _ = module.to(device)(input.to(device), hx.to(device), lengths=[5, 3], grad_window=(1, 4))
        assert_matches(gradients(output.sum(), {"hx": hx}), {"hx": expected})


@pytest.mark.parametrize("backend", OURS)
def test_a_projection_that_the_cell_does_not_reach(backend):
    with running_on(backend) as device:
        module = fusedrnn.LSTM(3, 5, proj_size=2, bidirectional=True, device=device)
        _, (_, cell) = module(torch.randn(1, 2, 3, device=device))
        found = gradients(cell.sum(), dict(module.named_parameters()))
    assert [name for name, x in found.items() if x is None] == ["weight_hr_l0", "weight_hr_l0_reverse"]


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *itertools.product(OURS, [{}]),
        *itertools.product(["cpu", "reference"], [{"clip_threshold": 1e6}, {"reverse": True}]),
        ("cpu", {"lengths": [5, 3]}),
    ],
)
def test_a_last_state_that_is_nan_and_unused(backend, options):
    """Only the last step's root is NaN. It meets a vector and a matrix on its way to the state."""
    lengths, order = options.get("lengths", [5, 5]), -1 if options.get("reverse") else 1

    def run(device, each_row):
        torch.manual_seed(0)
        leaves = {"x": torch.rand(5, 2, 4), "gain": torch.rand(4), "weight": torch.rand(4, 4) / 4}
        for row, length in enumerate(lengths):
            leaves["x"][(length - 1) * (order == 1), row] = -50
        leaves = {name: x.to(device).requires_grad_() for name, x in leaves.items()}

        def step(state, x):
            h = state[0] + x + 0.1 * state[1]
            return (h, (h.sqrt() * leaves["gain"]) @ leaves["weight"] * h.log()), h

        ones = torch.ones(2, 4, device=device)
        if not each_row:
            return gradients(scan(step, (ones, ones), leaves["x"], **options)[1].sum(), leaves)
        rows = [leaves["x"][:n, k : k + 1].unbind()[::order] for k, n in enumerate(lengths)]
        return gradients(sum(oracle.plain_loop(step, (ones[:1], ones[:1]), x)[1].sum() for x in rows), leaves)

    expected = run("cpu", each_row=True)
    assert all(x.isfinite().all() for x in expected.values())
    with running_on(backend) as device:
        assert_matches(run(device, each_row=False), expected)


class Delays(torch.nn.Module):
    """The work on the input runs before the loop. It feeds a state that only the next step reads."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(4))

    def forward(self, x, state):
        return (state[0] + state[1]).tanh(), (x * self.gain).sqrt().cumsum(1)


@pytest.mark.parametrize(
    ("idle", "options"), [([5], {}), ([0], {"reverse": True}), ([2, 5], {"bptt_steps": 3})], ids=str
)
def test_hoisted_work_that_feeds_only_an_unused_state(idle, options):
    layer, x = fusedrnn.Recurrent(Delays(), **options), torch.rand(6, 2, 4)
    x[idle] = 0  # the root's slope is infinite here
    leaves, hx = {"x": x.requires_grad_(), "gain": layer.cell.gain}, (torch.ones(2, 4),) * 2
    with running_on("reference"):
        expected = gradients(layer(x, hx)[0].sum(), leaves)
    assert all(x.isfinite().all() for x in expected.values())
    with running_on("cpu"):
        assert_matches(gradients(layer(x, hx)[0].sum(), leaves), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_exported_program_has_no_gradient_outside_the_window(dynamic):
    class Model(Delays):
        def forward(self, x):
            def step(h, x):
                return (h + (x * self.gain).sqrt().cumsum(1)).sin(), h

            return scan(step, x[0], x, grad_window=(2, 4))[1]

    model, x = Model(), torch.rand(6, 2, 4)
    shapes = ({0: torch.export.Dim("T", min=5)},) if dynamic else None
    with fusedrnn.use_backend("cpu"):
        program = torch.export.export(model, (torch.rand(6 + dynamic, 2, 4),), dynamic_shapes=shapes).module()
    x[[1, 4]] = 0
    with running_on("reference"):
        expected = oracle.with_gradients({"y": model(x)}, {"gain": model.gain})
    assert all(x.isfinite().all() for x in expected.values())
    assert_matches(oracle.with_gradients({"y": program(x)}, {"gain": program.gain}), expected)


@pytest.mark.parametrize("options", [{}, {"bptt_steps": 2}, {"lengths": [1, 0]}])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("T", [1, 4])
def test_a_state_that_only_passes_through_counts_in_the_joint_clip(T, learns, options):
    def run(backend):
        torch.manual_seed(0)
        weight, constant = torch.randn(3, 3, requires_grad=True), torch.randn(2, 3, requires_grad=learns)

        def step(state, x):
            return ((state[0] @ weight + x).tanh(), state[1]), 2 * state[1]

        first, x = (torch.randn(2, 3), constant), torch.randn(T, 2, 3)
        with running_on(backend):
            state, output = scan(step, first, x, clip_threshold=0.1, **options)
            return gradients(sum(each.sum() for each in (*state, output)), {"weight": weight})

    assert_matches(run("cpu"), run("reference"))
