"""Loops written by hand, with forms that the catalogue's cells do not reach, and a way to check any loop."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

import torch

from fusedrnn.kernels import scan as kernels
from fusedrnn.kernels.runtime.device import Card
from fusedrnn.kernels.scan import launch, problem
from fusedrnn.kernels.scan import plan as planner
from fusedrnn.records.loops import (
    PRIMITIVES,
    Apply,
    Buffer,
    Constant,
    Load,
    Loop,
    Pass,
    Product,
    Stage,
    Store,
)
from fusedrnn.reference import scan_loop as reference
from tests.helpers.backends import device_of, poisoned_memory
from tests.helpers.compare import assert_matches
from tests.helpers.concurrent_grid import concurrent_grid

# A cell of the catalogue for each way in which a step is divided among programs.
KINDS = {
    "independent columns": "gru",
    "a norm": "ln_lstm_haste",
    "two products": "cho_gru",
    "heads": "slstm",
    "no product": "lif",
}

# For each kind, in both directions: whether the columns are independent, the barriers, and if it has heads.
DIVISIONS = {
    "independent columns": (True, 1, False),
    "a norm": (False, 2, False),
    "two products": (True, 2, False),
    "heads": (True, 1, True),
    "no product": (True, 0, False),
}


@contextlib.contextmanager
def divided_as(kind):
    """This fails unless two kernels run, forward and backward, and both are of this kind."""
    with mock.patch.object(launch, "kernel_of", wraps=launch.kernel_of) as kernel_of:
        yield
    schedules = {call.args[0] for call in kernel_of.call_args_list}
    divisions = [(x.by_columns, x.barriers, bool(x.heads.others)) for x in schedules]
    assert divisions == [DIVISIONS[kind]] * 2


def schedule_in_float32(loop):
    given = [x for x in loop.buffers if x.kind not in ("scratch", "operand")]
    return launch.schedule_of(loop, [torch.float32] * len(given))


class Builder:
    """An expression is a `Load`, a number, or a tuple of a primitive's name and its operands."""

    def __init__(self):
        self.buffers, self.stages, self.passes, self.matrices = [], [], [], 0

    def buffer(self, kind, width):
        self.buffers.append(Buffer(kind, width))
        return len(self.buffers) - 1

    def add_pass(self, width, *stores):
        """Each store is (expression, buffer, start, mode)."""
        values = []

        def number(x):
            if isinstance(x, tuple):
                x = Apply(x[0], tuple(map(number, x[1:])))
            values.append(Constant(x) if isinstance(x, float) else x)
            return len(values) - 1

        stores = tuple(Store(number(x), *place, (int(place[-1] != "sum"),)) for x, *place in stores)
        self.passes.append(Pass((width,), tuple(values), stores))

    def end_stage(self, *products):
        """Each product is (operand, result), and gets a matrix of its own."""
        numbered = (Product(x, self.matrices + n, result) for n, (x, result) in enumerate(products))
        self.stages.append(Stage(tuple(self.passes), tuple(numbered)))
        self.passes, self.matrices = [], self.matrices + len(products)

    def loop(self):
        self.end_stage()
        return Loop(tuple(self.buffers), tuple(self.stages))


def load(buffer, start=0):
    return Load(buffer, start, (1,))


def scalar(buffer, start=0):
    return Load(buffer, start, (0,))


def gated(H, gates=3, heads=1, norm=False, wide_sum=False):
    """A cell like a GRU. With `wide_sum`, a pass over all the gates follows the product."""
    b = Builder()
    state, output, total = (
        b.buffer("carry", heads * H),
        b.buffer("step", heads * H),
        b.buffer("sequence", heads * H),
    )
    inputs, bias, mask = (
        b.buffer("step", heads * gates * H),
        b.buffer("shared", heads * H),
        b.buffer("step", 1),
    )
    operands = [b.buffer("operand", H) for _ in range(heads)]
    results = [b.buffer("step", gates * H) for _ in range(heads)]
    for k in range(heads):
        b.add_pass(H, (("mul", load(state, k * H), scalar(mask)), operands[k], 0, "set"))
    b.end_stage(*zip(operands, results, strict=True))
    if wide_sum:
        products, results = results, [b.buffer("scratch", gates * H) for _ in range(heads)]
        for product, result in zip(products, results, strict=True):
            b.add_pass(gates * H, (("tanh", load(product)), result, 0, "set"))
        b.end_stage()
    if norm:
        squares = b.buffer("scratch", heads)
        for k in range(heads):
            b.add_pass(gates * H, (("mul", load(results[k]), load(results[k])), squares, k, "sum"))
        b.end_stage()
    for k in range(heads):
        new = load(bias, k * H)
        for g in range(gates):
            gate = load(results[k], g * H)
            gate = ("div", gate, ("sqrt", ("add", scalar(squares, k), 0.5))) if norm else gate
            new = ("tanh", ("add", ("add", gate, load(inputs, (g * heads + k) * H)), ("mul", new, 0.5)))
        new = ("add", new, ("mul", load(state, k * H), -0.5))
        b.add_pass(H, (new, state, k * H, "set"), (new, output, k * H, "set"), (new, total, k * H, "add"))
    return b.loop()


def stabilized(width):
    """It takes a product from its own maximum, as the sLSTM does. That gives 0, unless the two are fused."""
    b = Builder()
    inputs, output = b.buffer("step", 2 * width), b.buffer("step", width)
    product = "mul", load(inputs), load(inputs, width)
    b.add_pass(width, (("floor", ("sub", product, ("maximum", product, -100.0))), output, 0, "set"))
    return b.loop()


def random_loop(seed):
    """A loop whose pieces line up for an even seed and fall anywhere for an odd one."""
    draw, b = random.Random(seed), Builder()
    unit, aligned = draw.choice([3, 16, 20]), seed % 2 == 0

    def new_width():
        return unit * draw.randint(1, 3) if aligned else draw.choice([1, 2, 7, 33])

    def place(buffer, width):
        return draw.randrange(0, b.buffers[buffer].width - width + 1, unit if aligned else 1)

    def expression(width, depth=2):
        if depth:
            op = draw.choice(["add", "sub", "mul", "maximum"])
            return "tanh", (op, expression(width, depth - 1), expression(width, depth - 1))
        buffer = draw.choice(readable[-4:] if draw.random() < 0.6 else readable)
        if b.buffers[buffer].width >= width and (aligned or draw.random() < 0.8):
            return load(buffer, place(buffer, width))
        return scalar(numbers, draw.randrange(2)) if aligned else scalar(buffer, place(buffer, 1))

    def fill(buffer):
        start, stop = 0, b.buffers[buffer].width
        while start < stop:
            width = min(new_width(), stop - start)
            adds = [
                (expression(width, 1), total, place(total, width), "add") for _ in range(draw.randint(0, 2))
            ]
            if width == 1 and draw.random() < 0.7:
                b.add_pass(9, (expression(9), buffer, start, "sum"))
            else:
                b.add_pass(width, (expression(width), buffer, start, "set"), *adds)
            start += width
        return buffer

    numbers, total = b.buffer(draw.choice(["shared", "step", "sequence"]), 2), b.buffer("sequence", 60)
    carries = [b.buffer("carry", new_width()) for _ in range(draw.randint(1, 2))]
    readable = [b.buffer(kind, new_width()) for kind in ("shared", "sequence", "step")] + carries
    for _ in range(draw.randint(1, 2)):
        written = [fill(b.buffer(draw.choice(["step", "scratch"]), new_width()))]
        results = [b.buffer(draw.choice(["step", "scratch"]), new_width()) for _ in range(draw.randint(0, 2))]
        operand = fill(b.buffer("operand", new_width())) if results else None
        b.end_stage(*((operand, result) for result in results))
        readable += written + results
    for carry in carries:
        fill(carry)
    return b.loop()


def arguments(loop, T, B, dtype=torch.float32, device="cpu"):
    """Random tensors and matrices for a loop. The matrices take turns at three kinds of strides."""
    leading = {"shared": (), "sequence": (B,), "step": (T, B), "carry": (2, B)}
    tensors = [
        torch.randn(*leading[x.kind], x.width).to(device, dtype if x.kind == "step" else torch.float32)
        if x.kind in leading
        else None
        for x in loop.buffers
    ]
    matrices = []
    for product in (product for stage in loop.stages for product in stage.products):
        K, N = loop.buffers[product.operand].width, loop.buffers[product.result].width
        wider = (torch.randn(N, K + 1) / K**0.5).to(device, dtype)[:, 1:].T
        matrices.append([wider.T.contiguous().T, wider.contiguous(), wider][product.matrix % 3])
    return tensors, matrices


def assert_like_interpreter(loop, T=3, B=3, reverse=False, dtype=torch.float32):
    tensors, matrices = arguments(loop, T, B, dtype, device_of("triton"))
    expected = [None if tensor is None else tensor.clone() for tensor in tensors]
    reference.run_loop(loop, expected, matrices, T, B, reverse, dtype)
    with poisoned_memory():
        kernels.run_loop(loop, tensors, matrices, T, B, reverse, dtype)
    assert_matches(dict(enumerate(tensors)), dict(enumerate(expected)), dtype)


def assert_primitives_like_pytorch():
    """Each primitive on every pair of some values, to a few units in the last place."""
    sizes = [0, 1e-40, 1e-30, 1e-8, 1e-3, 0.3, 0.45, 0.5, 0.9, 1, 1.5, 2, 2.4, 2.5, 3, 6, 20, 1e3]
    sizes += [2**23 + 1, 1e30]
    values = torch.tensor([sign * x for x in map(float, [*sizes, math.inf]) for sign in (1, -1)] + [math.nan])
    pairs, b = torch.cartesian_prod(values, values), Builder()
    count, inputs = len(pairs), b.buffer("step", 2 * len(pairs))
    x, y = load(inputs), load(inputs, count)
    stores = [((op, *(x, y, 7.0)[:n]), b.buffer("step", count), 0, "set") for op, n in PRIMITIVES.items()]
    b.add_pass(count, *stores)
    loop = b.loop()

    def results(backend, device):
        outputs = [torch.zeros(1, 1, count, device=device) for _ in PRIMITIVES]
        backend.run_loop(
            loop, [pairs.T.reshape(1, 1, -1).to(device), *outputs], [], 1, 1, False, torch.float32
        )
        return [output.cpu() for output in outputs]

    for op, got, expected in zip(
        PRIMITIVES, results(kernels, device_of("triton")), results(reference, "cpu"), strict=True
    ):
        # A card's exp has an error that grows with its argument, which is at most 20 here.
        torch.testing.assert_close(
            got, expected, rtol=2e-6, atol=1e-37, equal_nan=True, msg=f"{op}: {{}}".format
        )
        if op in ("neg", "round", "floor"):
            assert (got.signbit() == expected.signbit())[expected == 0].all(), f"{op}: the sign of zero"


@contextlib.contextmanager
def interleaved(mode, sm_count=8, seed=0, **options):
    """Run generated scans in this launch mode, with their programs interleaved at random; or on the card."""
    with (
        forced_plan(mode, sm_count, **options),
        contextlib.nullcontext() if torch.cuda.is_available() else concurrent_grid(seed),
    ):
        yield


def forced_plan(mode, sm_count=8, any_dtype=True, narrow=False, repeats=False):
    """A patch under which generated scans run in this launch mode, with the smallest slices.

    On a card so small, programs share slices and groups share batch tiles. With `any_dtype`, float32 gets the
    tiles of float16, so that a resident plan can be tested to the accuracy of float32. With `narrow`, a pass
    over whole rows takes 16 columns at a time. With `repeats`, every program does the first phase if it may.
    """

    def plans(call, _card, _first=None):
        card, shape = (
            Card(90, sm_count, 200_000),
            call.shape._replace(item_bytes=2) if any_dtype else call.shape,
        )
        if mode == "stepwise":
            plan = planner.stepwise(shape, card)
        else:
            ranked = planner.ranked(shape, card)
            fitting = [plan for plan in ranked if plan.tiles.MODE == mode or not shape.schedule.products]
            plan = min(
                fitting,
                key=lambda x: (
                    x.tiles.MODE != mode,
                    x.tiles.REPEATS != repeats,
                    x.tiles.BLOCK_H,
                    x.tiles.BLOCK_B,
                    x.group_size == 1,
                    -x.groups,
                ),
            )
        return (plan._replace(tiles=dataclasses.replace(plan.tiles, PASS_COLUMNS=16)) if narrow else plan,)

    return mock.patch.object(problem, "plans", plans)


def forced_strips(elements, rows=1, warps=4):
    """A patch under which a strip's tile has this many elements of a row. Two groups share the rows."""

    def plans(call, *_):
        return (planner.strip_plan(call.shape, rows, elements, warps)._replace(groups=2),)

    return mock.patch.object(problem, "plans", plans)


def forced_form(form):
    """A patch under which generated scans run on the card's best plan whose products have this form."""

    def plans(call, card, _first=None):
        ranked = planner.ranked(call.shape, card)
        return (next(plan for plan in ranked if {x.FORM for x in plan.tiles.PRODUCTS} == {form}),)

    return mock.patch.object(problem, "plans", plans)


def forced_local(one_row, sm_count=1):
    """A patch under which a program holds all the weights: in registers, or else for the tensor cores.

    There are two programs, so each takes several tiles of rows.
    """

    def plans(call, *_):
        ranked = planner.ranked(call.shape, Card(90, sm_count, 200_000))
        if call.shape.schedule.by_columns and not call.shape.schedule.products:
            return (ranked[0],)
        local = [plan for plan in ranked if plan.tiles.MODE == "local"]
        plan = min(local, key=lambda x: (x.tiles.BLOCK_B * x.tiles.BLOCK_H == 1) != one_row)
        assert not plan.tiles.PRODUCTS or (plan.tiles.PRODUCTS[0].FORM == "one row") == one_row
        return (plan._replace(groups=2),)

    return mock.patch.object(problem, "plans", plans)
