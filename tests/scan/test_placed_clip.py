"""A step that calls `clip_gradient` compiles, and has the gradients of its loop."""

import pytest
import torch

import fusedrnn
from fusedrnn.functional import clip_gradient
from tests.helpers.backends import running_on
from tests.scan import oracle
from tests.scan.cells import Problem
from tests.scan.checks import problem_of, scan


def clipping(clip, device="cpu"):
    """The state has two rows for each sequence. One clip is on work that could run before the loop."""

    def step(h, x):
        h = torch.tanh(clip(h @ weight) + (clip(x.sin()) @ weight).unsqueeze(1))
        return h, clip(h[:, 0] * 3)

    weight, state, inputs = (
        torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 5), (3, 2, 5), (4, 3, 5)]
    )
    return Problem(step, state, inputs, {"weight": weight})


@pytest.mark.parametrize(
    ("backend", "mode", "options"),
    [
        ("cpu", "norm", {}),
        ("cpu", "value", {}),
        ("cpu", "norm", {"lengths": [4, 1, 2], "clip_threshold": 0.2}),
        ("triton", "norm", {}),
    ],
)
def test_gradients(backend, mode, options):
    with running_on(backend) as device:
        oracle.assert_matches_loop(scan, clipping(lambda x: clip_gradient(x, 0.3, mode), device), **options)


def test_change_of_the_loss_scale_acts_at_the_next_call():
    problem = clipping(fusedrnn.ClipGradient(0.1, grad_scale=lambda: scale, copy=False))
    for scale in (1.0, 4.0):  # noqa: B007
        with running_on("cpu"):
            oracle.assert_matches_loop(scan, problem)


@pytest.mark.parametrize("run", [oracle.loop, scan])
def test_second_derivative_raises(run):
    problem = clipping(fusedrnn.ClipGradient(0.3))
    with fusedrnn.use_backend("cpu"):
        gradient = oracle.run(run, problem, create_graph=True)["gradient of weight"]
        with pytest.raises(RuntimeError, match="no second derivative"):
            gradient.sum().backward()


@pytest.mark.parametrize("mode", ["norm", "value"])
def test_clip_of_what_the_rows_share_runs_as_a_loop(mode):
    def step(h, x):
        return torch.tanh(h * clip_gradient(gain + 0 * torch.rand(5), 0.1, mode) + x), h

    gain = torch.randn(5, requires_grad=True)
    problem = problem_of(step, {"gain": gain})
    with pytest.warns(RuntimeWarning, match="mixes the rows"):
        oracle.assert_matches_loop(scan, problem)
