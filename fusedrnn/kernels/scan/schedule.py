"""Divides a step into phases, with a grid barrier between each phase and the next.

A group of programs carries a tile of batch rows through all the steps. It divides the work:

by columns  If column j of a pass only ever reads what column j of another pass wrote, a program owns a slice
            of the columns throughout. A phase is a stage's products, and then the passes that read their
            results. Only the products' operands cross between programs: one barrier for each such stage.
by rows     Otherwise a program owns columns for the products, and whole rows for the passes, where it can sum
            along a row by itself: one barrier before a stage's products, and one after them.
rows first  If only the passes before the first product need whole rows, as with the joint clip, the rest goes
            by columns, and one more barrier ends the step.

A loop with no product has a single phase, and so no barrier. Nor does a loop whose weights fit one program,
which runs the phases of its own rows one after another. A loop that is not plain goes by rows, unless it has
strips, which `strips` divides among the programs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fusedrnn.kernels.runtime.product_plan import DEEPEST_CHUNK
from fusedrnn.kernels.runtime.tiling import round_up
from fusedrnn.kernels.scan.heads import Heads, fold_heads
from fusedrnn.kernels.scan.spans import Span, loaded, products_of, span_of, stored, written_buffers
from fusedrnn.kernels.scan.strips import Strips
from fusedrnn.records.loops import Load, Loop, Pass, Product, Stage, Store

_MOST_PIECES = 8  # a product with more gates than this would need too tall a tile of weights
_MOST_CUTS = 32  # of one pass. Each piece is printed separately, unless it is a head's


class SlicedProduct(NamedTuple):
    """A product whose result is `pieces` pieces side by side. A program computes its slice of each."""

    number: int  # its place among the loop's products
    product: Product
    depth: int
    piece_width: int
    pieces: int


@dataclasses.dataclass(frozen=True, eq=False)
class Phase:
    by_rows: bool
    products: tuple[SlicedProduct, ...]
    passes: tuple[Pass, ...]  # these run in order, after the products

    @functools.cached_property
    def elements(self) -> int:
        """How many elements of a row the passes load or store."""
        return sum(span.width for span in loaded(*self.passes) + stored(*self.passes))

    @functools.cached_property
    def width(self) -> int:
        widths = [each.piece_width for each in self.products] + [work.width for work in self.passes]
        return max(widths, default=1)


class Schedule:
    """All that follows from a loop and the dtypes of its given tensors, whatever the card and the tiles."""

    def __init__(self, loop: Loop, dtypes: Sequence[torch.dtype]) -> None:
        self.digest = loop.digest
        own = {i for i, each in enumerate(loop.buffers) if each.kind in ("scratch", "operand", "replayed")}
        own |= {carry for carry, _ in loop.kept if loop.replay}
        self.given = [i for i in range(len(loop.buffers)) if i not in own]
        self.written = written_buffers(loop) | {kept for _, kept in loop.kept if not loop.replay}
        self.strips = None if loop.strips is None else Strips(loop, self.given)
        self.matrices = sorted({product.matrix for product in products_of(loop)})

        # Cutting the passes is worth it if the columns are then independent, and the code is not much longer.
        whole = _rewritten(loop, _separate_adds)
        dtype_of = dict(zip(self.given, dtypes, strict=True))
        forms = [fold_heads(x, dtype_of) for x in (whole, _cut_to_one_width(whole))] if loop.plain else []
        forms = [form for form in forms if _length(form.first) <= 2 * _length(whole)]
        independent = [form for form in forms if _columns_are_independent(form.first)]
        self.heads = max(independent, key=lambda form: len(form.others), default=(*forms, Heads(whole))[0])
        self.loop, self.by_columns = self.heads.first, bool(independent)
        opening, rest = _split_at_first_product(self.loop)
        may_divide = loop.plain and not self.by_columns and bool(products_of(rest))
        self.rows_first = may_divide and _columns_are_independent(rest)
        self.may_repeat = self.rows_first and _may_repeat(opening, rest)
        self.phases = _phases(self.loop, self.by_columns, self.rows_first)
        self.barriers = len(self.phases) - 1 + self.rows_first
        self.products = [product for phase in self.phases for product in phase.products]

        # All the scratch buffers lie side by side in one tensor, and the operands in another. Each operand
        # is padded so that it suits any product's chunks.
        self.offsets: dict[int, int] = {}
        self.row_lengths = {} if self.strips else {"scratch": 0, "operand": 0}
        for index in sorted(written_buffers(self.loop)):
            kind, width = loop.buffers[index].kind, loop.buffers[index].width
            if kind in self.row_lengths:
                self.offsets[index] = self.row_lengths[kind]
                self.row_lengths[kind] += round_up(width, DEEPEST_CHUNK if kind == "operand" else 16)

    @functools.cached_property
    def operations(self) -> int:
        """The size of the kernel. Triton's time to compile it grows with about the cube of this."""
        return _length(self.loop)

    def pieces(self, buffer: int) -> list[Span]:
        """The pieces in which one program holds all of a product's operand or result, such as the gates."""
        width, each = self.loop.buffers[buffer].width, _piece_width(self.loop, buffer)
        each = each if width <= _MOST_PIECES * each else width
        return [Span(buffer, start, each) for start in range(0, width, each)]

    @functools.cached_property
    def weight_blocks(self) -> list[tuple[Span, Span]]:
        """For each piece of an operand and each of its result, their rows and columns of the matrix."""
        blocks = (
            (depth._replace(buffer=each.matrix), width._replace(buffer=each.matrix))
            for each in products_of(self.loop)
            for depth in self.pieces(each.operand)
            for width in self.pieces(each.result)
        )
        return list(dict.fromkeys(blocks))

    def inputs(self, *passes: Pass) -> list[Span]:
        """What these passes read from the step buffers that the loop never writes."""
        spans = loaded(*passes)
        timed = (x for x in spans if self.loop.buffers[x.buffer].kind == "step")
        return [x for x in timed if x.buffer not in self.written]

    @functools.cached_property
    def adjacent(self) -> int:
        """The adjacent columns that a thread holds: as many as every float32 access can move at once."""
        passes = self.loop.passes
        spans = [span for span in loaded(*passes) + stored(*passes) if span.width > 1]
        given_widths = [self.loop.buffers[span.buffer].width for span in spans if span.buffer in self.given]
        return math.gcd(4, *given_widths, *(span.start for span in spans), *(span.width for span in spans))


def _length(loop: Loop) -> int:
    return sum(len(work.values) + len(work.stores) for work in loop.passes)


def _split_at_first_product(loop: Loop) -> tuple[list[Pass], Loop]:
    """The passes that come before any product, and the loop without them."""
    first = next((number for number, stage in enumerate(loop.stages) if stage.products), 0)
    opening = [work for stage in loop.stages[: first + 1] for work in stage.passes]
    return opening, Loop(loop.buffers, (Stage((), loop.stages[first].products), *loop.stages[first + 1 :]))


def _may_repeat(opening: Sequence[Pass], rest: Loop) -> bool:
    """Whether every program can run the opening passes and then go on, while slower ones are still in them.

    They all store the same values, and only the first adds to the sums over time.
    """
    results = [Span(each.result, 0, rest.buffers[each.result].width) for each in products_of(rest)]
    later = [span for span in stored(*rest.passes) + results if rest.buffers[span.buffer].kind != "carry"]
    if any(rest.buffers[span.buffer].kind != "sequence" for span in stored(*opening, mode="add")):
        return False
    return not any(span.overlaps(later) for span in loaded(*opening) + stored(*opening))


def _phases(loop: Loop, by_columns: bool, rows_first: bool) -> list[Phase]:
    phases, count = [Phase(not by_columns, (), ())], 0
    in_epilogues = by_columns or rows_first  # the passes that follow a product
    for stage in loop.stages:
        if stage.passes and phases[-1].products and not in_epilogues:
            phases.append(Phase(True, (), ()))
        phases[-1] = dataclasses.replace(phases[-1], passes=phases[-1].passes + stage.passes)
        if stage.products:
            products = []
            for number, product in enumerate(stage.products, count):
                depth, width = loop.buffers[product.operand].width, loop.buffers[product.result].width
                piece_width = _piece_width(loop, product.result) if in_epilogues else width
                products.append(SlicedProduct(number, product, depth, piece_width, width // piece_width))
            phases.append(Phase(False, tuple(products), ()))
            count += len(products)
    return phases


def _piece_width(loop: Loop, buffer: int) -> int:
    """The widest equal pieces of a buffer such that no pass uses a part of one."""
    passes = loop.passes
    spans = [span for span in loaded(*passes) + stored(*passes) if span.buffer == buffer]
    return math.gcd(loop.buffers[buffer].width, *(n for span in spans for n in (span.start, span.width)))


def _columns_are_independent(loop: Loop) -> bool:
    """Whether all that the loop writes is always used in the same pieces, column for column."""
    passes, written = loop.passes, written_buffers(loop)
    spans = {span for span in loaded(*passes) + stored(*passes) if span.buffer in written}
    if any(span.width == 1 for span in spans):  # a sum, or a value that other columns may read
        return False
    if any(span.overlaps(spans - {span}) for span in spans):
        return False
    multiplied: set[int] = set()
    for stage in loop.stages:
        if any(span.buffer in multiplied for span in stored(*stage.passes)):
            return False  # a slower program could still be reading this operand
        for product in stage.products:
            width = _piece_width(loop, product.result)
            if width == 1 or loop.buffers[product.result].width > _MOST_PIECES * width:
                return False
            if any(span.width != width for span in spans if span.buffer == product.result):
                return False
            multiplied.add(product.operand)
    return True


def _rewritten(loop: Loop, rewrite: Callable[[Pass], Iterator[Pass]]) -> Loop:
    """The loop with each pass replaced by those that `rewrite` makes of it."""

    def rewritten(stages: Sequence[Stage]) -> tuple[Stage, ...]:
        return tuple(
            Stage(tuple(new for old in x.passes for new in rewrite(old)), x.products) for x in stages
        )

    return dataclasses.replace(loop, stages=rewritten(loop.stages), replay=rewritten(loop.replay))


def _separate_adds(work: Pass) -> Iterator[Pass]:
    """A kernel loads all that a pass adds to at once, so stores that overlap must go to separate passes."""
    stores: list[Store] = []
    for store in work.stores:
        if span_of(store, work).overlaps(span_of(earlier, work) for earlier in stores):
            yield dataclasses.replace(work, stores=tuple(stores))
            stores = []
        stores.append(store)
    if stores:
        yield dataclasses.replace(work, stores=tuple(stores))


def _cut_to_one_width(loop: Loop) -> Loop:
    """Cut a pass over all the gates or heads into one for each, so that it lines up with the others."""
    passes = loop.passes
    width = math.gcd(*(work.width for work in passes))
    if stored(*passes, mode="sum") or any(work.width > _MOST_CUTS * width for work in passes):
        return loop

    def cut(work: Pass) -> Iterator[Pass]:
        for shift in range(0, work.width, width):
            values = (
                dataclasses.replace(value, start=value.start + shift)
                if isinstance(value, Load) and not value.broadcast
                else value
                for value in work.values
            )
            stores = (dataclasses.replace(store, start=store.start + shift) for store in work.stores)
            yield Pass((width,), tuple(values), tuple(stores))

    return _rewritten(loop, cut)
