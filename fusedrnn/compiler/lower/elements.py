"""Follows each element of a step's tensors, to tell which piece of which row it is.

Every dummy tensor has a twin of int64 *labels*, in a memory of the same layout. A view of the tensor is then
the same view of its labels, and a write in place shows through all of them. So `chunk`, `view`, `permute`
and the rest need no rule, and work that mixes rows shows as labels from two rows in one result.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusedrnn.compiler.capture.signatures import memory_of
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.expressions import Detach, Row, broadcast, constant, elementwise, take, view, width_of
from fusedrnn.compiler.indexing import Index

MOST_PIECES = 256  # into which a step may cut one row
MOST_COLUMNS = 1 << 23  # that one sequence may have in a value with several axes
_SAMPLED_ABOVE = 1 << 18  # elements

# A label is column * COLUMN + (row + 1) * ROW + DETACHED if no gradient passes. The columns of all values
# are numbered in one sequence. An element that belongs to no row has 0 in place of row + 1.
DETACHED, ROW, COLUMN = 1, 2, 1 << 28


class Layout(NamedTuple):
    """Where the rows lie in a tensor: flattened, it is [outer, rows, inner]. With no rows, `rows` is 0."""

    outer: int
    rows: int
    inner: int

    def by_row(self, labels: Tensor) -> Tensor:
        rows = max(self.rows, 1)
        return labels.reshape(self.outer, rows, self.inner).transpose(0, 1).reshape(rows, -1)


class Value(NamedTuple):
    """A range of columns. `read(start, width, stride)` gives some, which move by `stride` from row to row."""

    first: int
    width: int
    read: Callable[[int, int, int], Row]
    tensor: int | None  # its number in the record, if it is a tensor that the step closes over


def mixes_rows() -> Unsupported:
    return Unsupported("mixes the rows of the batch")


class Elements:
    """With `by_axes`, labels that follow a shape and strides become one view, however many runs they have."""

    def __init__(self, rows: int, by_axes: bool) -> None:
        self.rows, self.by_axes = rows, by_axes
        self._values: list[Value] = []
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # by address: a dummy, kept alive, and its labels

    def twin(self, tensor: Tensor) -> Tensor:
        """The labels of a tensor, as a view that can be written to. A complex one's have an axis more."""
        tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor
        if not self.follows(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._twins[memory_of(tensor)] = tensor, torch.full((size,), DETACHED)
        _, labels = self._twins[memory_of(tensor)]
        return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def follows(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._twins

    def labels(self, tensor: Tensor) -> Tensor:
        """The labels of a tensor that an op is about to read."""
        if tensor.numel() and not self.follows(tensor):
            if tensor.dim():
                raise Unsupported("reads a tensor that cannot be followed, such as an op's second result")
            number = tensor.item()  # PyTorch has wrapped it
            if isinstance(number, complex):
                return torch.stack([self.constant(number.real), self.constant(number.imag)])
            return self.constant(number)
        differentiable = tensor.requires_grad and torch.is_grad_enabled()
        return self.twin(tensor) if differentiable else self.twin(tensor) | DETACHED

    def constant(self, number: float) -> Tensor:
        return self.label((constant(number),), Layout(1, 0, 1), ()) | DETACHED

    def label(self, row: Row, layout: Layout, shape: tuple[int, ...]) -> Tensor:
        """Labels for a new value."""

        def read(start: int, width: int, stride: int) -> Row:
            if stride:
                raise mixes_rows()
            return take(row, start, width)

        if len(row) > MOST_PIECES:
            raise Unsupported(f"cuts a row into more than {MOST_PIECES} pieces")
        return self.label_reads(read, layout, shape)

    def label_reads(
        self,
        read: Callable[[int, int, int], Row],
        layout: Layout,
        shape: tuple[int, ...],
        tensor: int | None = None,
    ) -> Tensor:
        # A gap of one column keeps a run of neighbouring columns from passing into the next value.
        first = self._values[-1].first + self._values[-1].width + 1 if self._values else 0
        self._values.append(Value(first, layout.outer * layout.inner, read, tensor))
        columns = first + torch.arange(layout.outer * layout.inner)
        labels = columns.view(layout.outer, 1, layout.inner) * COLUMN
        if layout.rows:
            labels = labels + ROW * torch.arange(1, layout.rows + 1).unsqueeze(1)
        return labels.view(shape)

    def value_at(self, column: int) -> Value:
        return self._values[bisect.bisect(self._values, column, key=lambda value: value.first) - 1]

    def layout(self, *operands: Tensor) -> Layout:
        """Where the rows lie in the result of element-wise work on labels of one shape."""
        shape, size = operands[0].shape, operands[0].numel()
        self.check_size(size)
        # `row` checks every element later, so in a large tensor the edges from its first corner will do.
        corner = (0,) * len(shape)
        sampled = size > _SAMPLED_ABOVE and any(row_numbers(labels[corner]) for labels in operands)
        if not sampled and not any(row_numbers(labels).any() for labels in operands):
            return Layout(1, 0, size)
        expected = torch.arange(1, self.rows + 1).unsqueeze(1)
        for axis, length in enumerate(shape or (1,)):
            if length % self.rows == 0:  # the batch may have been merged with the axis after or before it
                lines = (labels.movedim(axis, -1)[corner[1:] if sampled else ()] for labels in operands)
                after, along = math.prod(shape[axis + 1 :]), torch.stack([*map(row_numbers, lines)]).amax(0)
                for merged in (length // self.rows, 1):
                    found = along.reshape(-1, self.rows, merged)
                    if ((found == expected) | (found == 0)).all():
                        return Layout(size // (self.rows * merged * after), self.rows, merged * after)
        raise mixes_rows()

    def check_size(self, elements: int) -> None:
        if self.by_axes and elements > self.rows * MOST_COLUMNS:
            raise Unsupported(f"has {elements // self.rows} elements a row, and the limit is {MOST_COLUMNS}")

    def row(self, labels: Tensor, layout: Layout) -> Row:
        """The expressions for one row's elements, having checked that every row is made in the same way."""
        table = layout.by_row(labels)
        first, own_row = table[0], row_numbers(table[0])
        # From row to row, a label may move to the next row of its value, or along a tensor that has no rows.
        step = table[1] - first if len(table) > 1 else own_row * ROW
        regular = bool((table.diff(dim=0) == step).all())
        allowed = torch.where(own_row > 0, (own_row == 1) & (step == ROW), step % COLUMN == 0)
        if not (regular and allowed.all()):
            raise mixes_rows()

        if self.by_axes and (viewed := self._view(first, step)):
            return viewed
        pieces: Row = ()
        for start, width, stride in runs(first, (0, COLUMN), breaks=step):
            column, detached = int(first[start]) // COLUMN, int(first[start]) & DETACHED
            value = self.value_at(column)
            read = value.read(column - value.first, width if stride else 1, int(step[start]) // COLUMN)
            read = tuple(elementwise(Detach, [piece], False) for piece in read) if detached else read
            pieces += read if width_of(read) == width else (broadcast(read[0], width),)
        return pieces

    def _view(self, labels: Tensor, step: Tensor) -> Row | None:
        """One view of one value, if that is what these labels are, and they are not a single run."""
        index, corner = index_of(labels), int(labels[0])
        if index is None or index.strides in ((), (0,), (1,)) or bool((step != step[0]).any()):
            return None
        value, stride = self.value_at(index.start), int(step[0]) // COLUMN
        start, stop = index.start - value.first, index.stop - value.first
        if stop > value.width:
            return None
        # Reading whole blocks of the outermost axis, as for `h[:, :, 1:]`, leaves the value's own axes whole.
        size, block = max(index.axes, key=lambda axis: axis[1])
        first = start - start % block
        if not stop <= first + size * block <= (stride or value.width):
            first, size, block = start, 1, stop - start
        result = view(value.read(first, size * block, stride), index._replace(start=start - first))
        return (elementwise(Detach, [result], False) if corner & DETACHED else result,)


def index_of(labels: Tensor) -> Index | None:
    """The index that lists the columns of these labels [n], if there is one."""
    axes: list[tuple[int, int]] = []
    while len(labels) > 1:
        differences = labels.diff()
        stride, changes = int(differences[0]), (differences != differences[0]).nonzero()
        size = int(changes[0]) + 1 if len(changes) else len(labels)
        if len(labels) % size or stride % COLUMN or bool(((changes + 1) % size).any()):
            return None
        axes.insert(0, (size, stride // COLUMN))
        labels = labels[::size]
    index = Index.of(int(labels[0]) // COLUMN, axes)
    return index if index.is_sound() else None


def row_numbers(labels: Tensor) -> Tensor:
    """Each element's row plus one, or 0 where it has none."""
    return (labels & (COLUMN - 1)) >> 1


def runs(
    labels: Tensor, strides: tuple[int, ...] | None = None, breaks: Tensor | None = None
) -> Iterator[tuple[int, int, int]]:
    """Cut labels [n] into runs (start, length, stride) that have one of these strides, or any positive one.

    A run also ends wherever `breaks` [n] changes.
    """
    differences = labels.diff() if breaks is None else torch.where(breaks.diff() == 0, labels.diff(), -1)
    ends = [*(differences.diff().nonzero().view(-1) + 1).tolist(), len(differences)]
    start = count = 0
    while start < len(labels):
        stride = int(differences[start]) if start < len(differences) else -1
        allowed = stride > 0 and stride % COLUMN == 0 if strides is None else stride in strides
        length = ends[bisect.bisect(ends, start)] - start + 1 if allowed else 1
        yield start, length, stride if allowed else COLUMN
        start, count = start + length, count + 1
        if count > MOST_PIECES:
            raise Unsupported(f"cuts a row into more than {MOST_PIECES} pieces")
