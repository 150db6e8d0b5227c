"""Prints a loop's passes, and keeps track of which values a program already has in registers.

The printed code may use `rows` and `present`, which are [rows, 1], and `step`, `t` and `B`.
It calls the loop's buffer 3 `b3_ptr`.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from fusedrnn.kernels.runtime.tiling import cdiv
from fusedrnn.kernels.scan.primitives import SOURCE
from fusedrnn.kernels.scan.schedule import Schedule
from fusedrnn.kernels.scan.spans import Span, loaded, span_of, stored
from fusedrnn.kernels.scan.tiles import LOCAL, Tiles
from fusedrnn.records.loops import STRETCH, Apply, Load, Pass

# For each kind of buffer, the index of a row where it is read, and where it is written. Steps use an
# operand's two slots in turn, because a slow program may still be reading the previous step's.
_ROWS = {
    "shared": ("0", ""),
    "sequence": ("rows", "rows"),
    "scratch": ("rows", "rows"),
    "step": ("(t * B + rows)", "(t * B + rows)"),
    "carry": ("(step % 2 * B + rows)", "((step + 1) % 2 * B + rows)"),
    "operand": ("", "(rows * 2 + step % 2)"),
    "kept": ("(stretch * B + rows)",) * 2,
    "replayed": (f"(t % {STRETCH} * B + rows)",) * 2,
}


class PassPrinter:
    def __init__(self, schedule: Schedule, tiles: Tiles) -> None:
        self.schedule, self.tiles = schedule, tiles
        self.known: dict[Span, str] = {}  # the variable that holds a span, in the buffer's dtype
        self.carried: dict[Span, str] = {}  # the variable that the next step will read from a carry
        self.totals: dict[Span, str] = {}  # the variable to add to in place of memory
        self.starts: dict[Span, str] = {}  # the variable with a span's start, if that depends on the head
        self.repeating = False  # whether all the group's programs run these lines on the same rows
        self._lines: list[tuple[str, Span | None]] = []  # each with the scratch memory that it writes
        self._indent = ""
        self._numbers = itertools.count()
        self._ever_loaded: set[Span] = set()
        # What the program has read and written since its warps last waited for one another.
        self._reads: set[Span] = set()
        self._writes: set[Span] = set()

    def text(self) -> str:
        """All the lines, apart from stores to scratch memory whose readers all had the value already."""
        needed = (line for line, span in self._lines if span is None or span.overlaps(self._ever_loaded))
        return "".join(f"{line}\n" for line in needed)

    def line(self, text: str, writes_scratch: Span | None = None) -> None:
        self._lines.append((self._indent + text, writes_scratch))

    def assign(self, expression: str, prefix: str = "v") -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """An indented block. Triton forgets its variables at its end."""
        self.line(f"{header}:")
        outer_indent, outer_known = self._indent, dict(self.known)
        self._indent += "    "
        yield
        self._indent = outer_indent
        self.known = {span: name for span, name in outer_known.items() if self.known.get(span) == name}

    def barrier(self, text: str = "tl.debug_barrier()") -> None:
        """Print a line after which all the program's warps see what each has written."""
        self.line(text)
        self._reads, self._writes = set(), set()

    def kind(self, span: Span) -> str:
        return self.schedule.loop.buffers[span.buffer].kind

    def _address(self, span: Span, row: str, columns: str | None) -> tuple[str, str]:
        """The pointers and the mask of a load or a store. With no `columns`, it has a single column."""
        buffer = self.schedule.loop.buffers[span.buffer]
        length = self.schedule.row_lengths.get(buffer.kind, buffer.width)
        # The start comes last, so that a buffer's pieces share the rest, and there is less to compile.
        rows, start = f"b{span.buffer}_ptr + {row} * {length}", self.starts.get(span, span.start)
        if buffer.kind == "shared":
            columns = columns or "tl.zeros((1, 1), tl.int32)"
            return f"{rows} + {columns} + {start}", f"({columns} < {span.width})"
        if columns is None:
            return f"{rows} + {start}", "present"
        return f"{rows} + {columns} + {start}", f"present & ({columns} < {span.width})"

    def load_source(self, span: Span, columns: str, row: str | None = None, condition: str = "") -> str:
        """The expression that loads a span. It is not converted here, since that would wait for the load."""
        self._ever_loaded.add(span)
        self._reads.add(span)
        row = row or _ROWS[self.kind(span)][0]
        pointers, mask = self._address(span, row, columns if span.width > 1 else None)
        mask = f"{mask} & {condition}" if condition else mask
        # Another program may have written it, so read past this SM's own cache.
        cache = ', cache_modifier=".cg"' if span.buffer in self.schedule.written else ""
        return f"tl.load({pointers}, {mask}, 0.0{cache})"

    def load(self, span: Span, columns: str) -> str:
        if span not in self.known:
            self.known[span] = self.assign(self.load_source(span, columns))
        return self.known[span]

    def store(self, span: Span, columns: str | None, value: str) -> None:
        kind = self.kind(span)
        if kind == "operand":
            value = f"as_operand({value}, {self.tiles.PRODUCTS[0].TF32})" if self.tiles.PRODUCTS else value
        elif kind == "step":  # a later pass must see the same rounding as one that loads it
            value = self.assign(f"{value}.to(b{span.buffer}_ptr.dtype.element_ty)")
        pointers, mask = self._address(span, _ROWS[kind][1], columns)
        if kind == "sequence" and self.repeating:
            mask += " & (tl.program_id(0) == 0)"
        private = kind == "scratch" or (kind == "operand" and self.tiles.MODE == LOCAL)
        self.line(f"tl.store({pointers}, {value}, {mask})", span if private else None)
        if kind == "carry":
            self.carried[span] = value
        else:
            self._writes.add(span)
            self.known = {other: name for other, name in self.known.items() if not span.overlaps([other])}
            self.known[span] = value

    def wait_for_warps(self, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        """Any warp may hold any element of a tile, so two uses of the same memory need a barrier between."""
        writes = [span for span in writes if self.kind(span) != "carry"]  # its halves are apart
        follows_write = any(span.overlaps(self._writes) for span in [*reads, *writes])
        if follows_write or any(span.overlaps(self._reads) for span in writes):
            self.barrier()

    def load_early(self, passes: Sequence[Pass], columns: dict[int, str], sizes: dict[int, int]) -> None:
        """Start the passes' loads together, so that they share one trip to memory.

        For each width that is loaded whole, `columns` names its columns, and `sizes` counts its elements.
        """
        room, writes = self.tiles.EARLY_ELEMENTS, [x for x in stored(*passes) if self.kind(x) != "carry"]
        spans = [span for span in loaded(*passes) if not span.overlaps([*writes, *self._writes])]
        adds = [span for span in stored(*passes, mode="add") if not span.overlaps(set(writes) - {span})]
        for span in spans + adds:
            if span.width in sizes and span not in self.known and sizes[span.width] <= room:
                room -= sizes[span.width]
                self.load(span, columns[span.width])

    def print_pass(self, work: Pass, columns: str) -> None:
        """A pass on one tile: a slice of its columns, or all of them."""
        self.wait_for_warps(self._from_memory(work), [])
        for span, value in self._element_wise(work, columns).items():
            self._store_sum(span, f"tl.where({columns} < {work.width}, {value}, 0.0)")

    def print_wide_pass(self, work: Pass) -> None:
        """A pass on whole rows that are too wide for one tile."""
        rows, chunk = self.tiles.PASS_ROWS, self.tiles.PASS_COLUMNS
        self.wait_for_warps(self._from_memory(work), stored(work))
        sums = {x: self.assign(f"tl.zeros(({rows}, {chunk}), tl.float32)") for x in stored(work, mode="sum")}
        with self.block(f"for chunk in tl.range({cdiv(work.width, chunk)}, num_stages=1, disable_licm=True)"):
            columns = self.assign(f"columns_of(chunk, {chunk}, TILES)", "columns")
            for span, value in self._element_wise(work, columns).items():
                self.line(f"{sums[span]} += tl.where({columns} < {work.width}, {value}, 0.0)")
        for span, name in sums.items():
            self._store_sum(span, name)

    def _from_memory(self, work: Pass) -> list[Span]:
        spans = loaded(work) + [span for span in stored(work, mode="add") if span not in self.totals]
        return [span for span in spans if span not in self.known]

    def _store_sum(self, span: Span, terms: str) -> None:
        self.store(span, None, self.assign(f"tl.sum({terms}, 1, keep_dims=True)"))

    def print_values(self, work: Pass, variable_of: Callable[[Load], str], rank: int = 2) -> list[str]:
        """Returns the variable of each of the pass's values. Tiles have `rank` dimensions."""
        names: list[str] = []
        for value in work.values:
            if isinstance(value, Load):
                expression = f"{variable_of(value)}.to(tl.float32)"
            elif isinstance(value, Apply):
                expression = SOURCE[value.op].format(*(names[operand] for operand in value.operands))
            else:
                expression = _constant(value.value, rank)
            names.append(self.assign(expression))
        return names

    def _element_wise(self, work: Pass, columns: str) -> dict[Span, str]:
        """Print the values and the stores of a pass, apart from its sums. Returns the values to sum."""
        for span in self._from_memory(work):
            self.load(span, columns)
        names = self.print_values(work, lambda load: self.known[span_of(load, work)])
        self.wait_for_warps([], [span for span in stored(work) if span not in self.totals])
        to_sum = {}
        for store in work.stores:
            span, name = span_of(store, work), names[store.value]
            if store.mode == "sum":
                to_sum[span] = name
            elif span in self.totals:
                self.line(f"{self.totals[span]} += {name}")
            else:
                name = self.assign(f"{self.known[span]} + {name}") if store.mode == "add" else name
                self.store(span, columns, name)
        return to_sum


def _constant(value: float, rank: int) -> str:
    if not math.isfinite(value):
        raise ValueError(f"a loop's constants must be finite, got {value}")
    magnitude = f"tl.full({(1,) * rank}, {abs(float(value))!r}, tl.float32)"
    return SOURCE["neg"].format(magnitude) if math.copysign(1, value) < 0 else magnitude
