"""The ATen ops that compile and are not element-wise: sums along a row, norms, and matrix products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler import clip, masks
from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.capture.signatures import tensors_in
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.expressions import AtenOp, Expr, Matrix, Row
from fusedrnn.compiler.graph import CustomFunction, Tally, whole
from fusedrnn.compiler.indexing import Index, dense_strides
from fusedrnn.compiler.lower.elements import (
    COLUMN,
    DETACHED,
    MOST_PIECES,
    Elements,
    Layout,
    mixes_rows,
    row_numbers,
    runs,
)
from fusedrnn.compiler.lower.inputs import Inputs

# These only copy elements, so they do to the labels what they do to the tensors.
COPIES = frozenset(["cat", "stack", "clone", "flip", "roll", "repeat"])

_MOST_VECTORS = 32  # of a row, that get a product each in a step that is lowered by axes
MOST_TERMS = 1 << 25  # of a product of two matrices, in the whole batch. Lowering takes 30 bytes for each


class Rules:
    """Each method takes an op's own arguments, with labels for its tensors, and labels its result."""

    def __init__(self, elements: Elements, inputs: Inputs) -> None:
        self.elements, self.inputs, self.rows = elements, inputs, elements.rows
        self.functions: list[CustomFunction] = []

    def custom(self, operands: Row, function: CustomFunction) -> Row:
        """The outputs of a function that has a gradient of its own. It is the last of `functions`."""
        applied = ex.Function(operands, ex.width_of(function.outputs), len(self.functions))
        self.functions.append(function)
        # One slice for each piece of the outputs, since a slice must stand for a single expression.
        return tuple(ex.Slice((applied,), piece.width, start) for start, piece in ex.placed(function.outputs))

    def clip(
        self, labels: Tensor, by_element: bool, threshold: float | None, clipper: int | None, zeroes: bool
    ) -> Tensor:
        """Limits the gradient along the last axis. One of our layers names a clipper, and no threshold.

        Its counts then go to that clipper, and its thresholds are the call's.
        """
        limit = clip.CLIP_THRESHOLD if threshold is None else ex.constant(threshold)

        def one_clip(row: Row) -> Row:
            grad = whole(ex.Source("grad_function", len(self.functions)), row)
            limited, tally = clip.clipped((grad,), limit, by_element, 1 - masks.INTERIOR if zeroes else None)
            tallies = (Tally(clipper, tally),) if tally and clipper is not None else ()
            return self.custom(row, CustomFunction(row, limited, True, tallies))

        layout = self.elements.layout(labels)
        row = self.elements.row(labels, layout)
        size = ex.width_of(row) if by_element else labels.shape[-1]
        if not layout.rows or (not by_element and (labels.dim() < 2 or layout.inner % size)):
            raise mixes_rows()
        parts = (one_clip(ex.take(row, start, size)) for start in range(0, ex.width_of(row), size))
        return self.elements.label(sum(parts, ()), layout, labels.shape)

    def map(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        """An element-wise ATen op, with labels in place of its tensors."""
        op = AtenOp(name, tuple(Expr if isinstance(x, Tensor) else x for x in args), tuple(kwargs.items()))
        operands = torch.broadcast_tensors(*tensors_in(args))
        layout = self.elements.layout(*operands)
        rows = [self.elements.row(labels, layout) for labels in operands]
        row = ex.combine(lambda *pieces: ex.elementwise(ex.Aten, pieces, op), *rows)
        return self.elements.label(row, layout, operands[0].shape)

    def sum(self, labels: Tensor, axes: Any = None, keepdim: bool = True, dtype: Any = None) -> Tensor:
        """The result keeps the summed axes, with size 1."""
        if self.elements.by_axes:
            return self.reduce("sum", labels, axes)
        axes = sorted(axis % max(labels.dim(), 1) for axis in axes or range(labels.dim()))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(labels.shape))
        count = labels.numel() // math.prod(shape)
        labels = labels.movedim(axes, list(range(-len(axes), 0)))
        layout = self.elements.layout(labels)
        if layout.inner % count:
            raise mixes_rows()
        row, layout = self.elements.row(labels, layout), layout._replace(inner=layout.inner // count)
        if layout.outer * layout.inner > MOST_PIECES:
            raise Unsupported(f"takes more than {MOST_PIECES} sums along one row")
        groups = (ex.take(row, start, count) for start in range(0, ex.width_of(row), count))
        return self.elements.label(tuple(_added([*map(ex.total, group)]) for group in groups), layout, shape)

    def reduce(self, op: str, labels: Tensor, axes: Any) -> Tensor:
        """A sum or a maximum along any axes but the batch. The result keeps them, with size 1."""
        if not self.elements.by_axes:
            raise Unsupported("takes a maximum, which needs a step to be lowered by axes")
        axes = {axis % max(labels.dim(), 1) for axis in axes or range(labels.dim())}
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(labels.shape))
        layout, steps = self.elements.layout(labels), dense_strides(labels.shape)
        sizes, kept, inner = list(labels.shape), list(shape), math.prod(shape)
        if layout.rows > 1:
            batch = next(axis for axis, step in enumerate(steps) if step <= layout.inner)
            if batch in axes:
                raise mixes_rows()
            sizes[batch] = kept[batch] = sizes[batch] // self.rows
            inner = layout.inner // steps[batch] * math.prod(shape[batch + 1 :])
        strides = (0 if axis in axes else step for axis, step in enumerate(dense_strides(kept)))
        index, width = Index.of(0, zip(sizes, strides, strict=True)), math.prod(kept)
        result = ex.reduce(op, self.elements.row(labels, layout), index, width)
        return self.elements.label((result,), Layout(width // inner, layout.rows, inner), shape)

    def mean(self, labels: Tensor, axes: Any = None, keepdim: bool = True, dtype: Any = None) -> Tensor:
        sums = self.sum(labels, axes)
        return self._divided(sums, labels.numel() // sums.numel())

    def _divided(self, sums: Tensor, count: float) -> Tensor:
        """For a power of two, a product gives the same bits and is several times as fast."""
        is_power_of_two = math.frexp(count)[0] == 0.5
        return self.map("mul", sums, 1 / count) if is_power_of_two else self.map("div", sums, count)

    def variance(
        self, labels: Tensor, axes: Any = None, correction: Any = None, keepdim: bool = True
    ) -> Tensor:
        # The deviations sum to zero, so the mean's gradient would be zero. Leaving it out saves a stage.
        mean = self.mean(labels, axes)
        layout = self.elements.layout(mean)
        constants = (ex.elementwise(ex.Detach, [piece], True) for piece in self.elements.row(mean, layout))
        deviations = self.map("sub", labels, self.elements.label(tuple(constants), layout, mean.shape))
        sums = self.sum(self.map("mul", deviations, deviations), axes)
        count = labels.numel() // sums.numel() - (1 if correction is None else correction)
        return self._divided(sums, max(0, count))

    def root(self, labels: Tensor) -> Tensor:
        """A square root whose gradient at zero is zero, as that of PyTorch's `std` and `norm` is."""
        zero = self.map("eq", labels | DETACHED, 0)
        return self.map("masked_fill", self.map("sqrt", self.map("masked_fill", labels, zero, 1)), zero, 0)

    def norm(
        self, labels: Tensor, order: float = 2, axes: Any = None, keepdim: bool = True, dtype: Any = None
    ) -> Tensor:
        if order not in (1, 2, math.inf):
            raise Unsupported(f"takes a norm of order {order}, and only 1, 2 and inf compile")
        if order == math.inf:
            return self.reduce("max", self.map("abs", labels), axes)
        if order == 1:
            return self.sum(self.map("abs", labels), axes)
        return self.root(self.sum(self.map("mul", labels, labels), axes))

    def layer_norm(self, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
        axes = range(-len(shape), 0)
        scale = self.map("rsqrt", self.map("add", self.variance(x, axes, correction=0), eps))
        return self.affine(self.map("mul", self.map("sub", x, self.mean(x, axes)), scale), weight, bias)

    def group_norm(
        self, x: Tensor, weight: Any, bias: Any, rows: int, channels: int, size: int, groups: int, eps: float
    ) -> Tensor:
        normalized = self.layer_norm(x.reshape(rows, groups, -1), [-1], None, None, eps)
        weight, bias = (None if each is None else each.unsqueeze(1) for each in (weight, bias))
        return self.affine(normalized.view(rows, channels, size), weight, bias)

    def affine(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        x = x if weight is None else self.map("mul", x, weight)
        return x if bias is None else self.map("add", x, bias)

    def add_product(
        self, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        result = self.matmul(left, right)
        result = result if alpha == 1 else self.map("mul", result, alpha)
        return self.map("add", result, bias, alpha=beta) if beta else result

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """[G, M, K] @ [G, K, N], or fewer axes."""
        if right.dim() == 1:
            return self.matmul(left, right.unsqueeze(1)).squeeze(1)
        if left.dim() == 2:
            return self.matmul(left[None], right[None])[0]
        try:
            return self._by_weights(left, right)
        except Unsupported:
            if not self.elements.by_axes:
                raise
        return self._sum_of_products(left, right)

    def _sum_of_products(self, left: Tensor, right: Tensor) -> Tensor:
        """A product of a sequence's own values. Its terms lie in the order of the larger operand."""
        count, sizes = left.numel() * right.shape[2], (*left.shape[1:], right.shape[2])
        if count > MOST_TERMS and min(sizes) > 1:  # with a vector, PyTorch too holds a tensor of this size
            raise Unsupported(f"multiplies matrices with {count} terms in all, and the limit is {MOST_TERMS}")
        larger = max(left, right, key=Tensor.numel)
        in_order = 1 in larger.shape[1:] or bool(larger[0, 0, 1] <= larger[0, 1, 0])
        order = (0, 1, 2, 3) if in_order else (0, 2, 1, 3) if larger is left else (0, 1, 3, 2)
        terms = self.map("mul", left.unsqueeze(3).permute(order), right.unsqueeze(1).permute(order))
        return self.reduce("sum", terms, [order.index(2)]).squeeze(order.index(2))

    def _by_weights(self, left: Tensor, right: Tensor) -> Tensor:
        """Each of a row's vectors, one for each head, is a product."""
        if row_numbers(right).any():
            if row_numbers(left).any():
                raise Unsupported("multiplies two matrices that both depend on the step, or mixes its rows")
            return self._by_weights(right.mT, left.mT).mT
        (G, M, K), N = left.shape, right.shape[2]
        layout = self.elements.layout(left)
        if not layout.rows and M == self.rows:  # the operand is a [B, K] that the step closes over
            layout = Layout(G, M, K)
        if not layout.rows or layout.inner % K:
            raise mixes_rows()
        if self.elements.by_axes and (N == 1 or G * M > _MOST_VECTORS * self.rows):
            raise Unsupported("is better as a sum of products")
        operands, vectors = self.elements.row(left, layout), layout._replace(inner=layout.inner // K)
        row: Row = ()
        for index, matrices in enumerate(vectors.by_row(torch.arange(G).repeat_interleave(M)).T):
            if not all(torch.equal(right[other], right[matrices[0]]) for other in matrices.unique()[1:]):
                raise Unsupported("gives each row a matrix of its own")
            row += self._product(ex.take(operands, index * K, K), right[matrices[0]])
        return self.elements.label(row, vectors._replace(inner=vectors.inner * N), (G, M, N))

    def pad(self, labels: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
        padded = torch.constant_pad_nd(labels, padding, -1)
        return torch.where(padded < 0, self.elements.constant(value), padded)

    def assign_by_mask(
        self, x: Tensor, indices: Sequence[Tensor], value: Tensor, add: bool = False
    ) -> Tensor:
        """`x[mask] = value`, where the mask has the leading axes of `x`."""
        if add or value.dim():
            raise Unsupported("assigns more than a single number through a mask")
        return self.map("masked_fill", x, indices[0][(..., *[None] * (x.dim() - indices[0].dim()))], value)

    def glu(self, labels: Tensor, axis: int = -1) -> Tensor:
        value, gate = labels.chunk(2, axis)
        return self.map("mul", value, self.map("sigmoid", gate))

    def binary_cross_entropy(self, x: Tensor, target: Tensor, *options: Any) -> Tensor:
        """Of logits. The options are two weights and the reduction."""
        if tensors_in(options) or options[2:] != (0,):
            raise Unsupported('compiles only with no weights and with reduction="none"')
        linear_term = self.map("mul", self.map("rsub", target, 1), x)
        return self.map("sub", linear_term, self.map("log_sigmoid_forward", x))

    def prelu(self, x: Tensor, slope: Tensor) -> Tensor:
        return self.map("where", self.map("gt", x | DETACHED, 0), x, self.map("mul", x, slope))

    def _product(self, operand: Row, labels: Tensor) -> Row:
        """`operand @ labels`, as products with strided views of one tensor.

        A piece of the operand that is an input gets its own product, which can then leave the loop.
        """
        value = self.elements.value_at(int(labels[0, 0]) // COLUMN)
        if value.tensor is None:
            raise Unsupported("multiplies by a matrix that is not the same at all steps")
        labels = labels - value.first * COLUMN
        shape, strides, _ = self.inputs.record.specs[value.tensor]
        transposed = len(shape) == 2 and strides == (1, shape[0]) and min(shape) > 1
        if transposed:  # the tensor is a `W.T`, and passing `W` spares a copy
            row_of, column_of = labels // COLUMN // shape[1], labels // COLUMN % shape[1]
            labels = labels % COLUMN + (column_of * shape[0] + row_of) * COLUMN

        undetached = [piece.operands[0] if isinstance(piece, ex.Detach) else piece for piece in operand]
        owners = [k if self.inputs.kind_loaded(piece) == "step" else -1 for k, piece in enumerate(undetached)]
        parts = torch.tensor(owners).repeat_interleave(torch.tensor([piece.width for piece in operand]))
        row = []
        for left, width, width_stride in runs(labels[0]):
            terms = []
            for top, depth, depth_stride in runs(labels[:, left], breaks=parts):
                block, corner = labels[top : top + depth, left : left + width], int(labels[top, left])
                steps = torch.arange(depth).unsqueeze(1) * depth_stride + torch.arange(width) * width_stride
                inside = 0 <= corner <= block[-1, -1] < value.width * COLUMN
                if not inside or not torch.equal(block, corner + steps):
                    raise Unsupported("multiplies by a matrix that is not a strided view of one tensor")
                input = self.inputs.matrix(value.tensor, transposed, detached=bool(corner & DETACHED))
                matrix = Matrix(
                    input, corner // COLUMN, depth, width, depth_stride // COLUMN, width_stride // COLUMN
                )
                terms.append(ex.product(ex.take(operand, top, depth), matrix))
            row.append(_added(terms))
        return tuple(row)


def _added(terms: Sequence[Expr]) -> Expr:
    add = AtenOp("add", (Expr, Expr), ())
    return functools.reduce(lambda x, y: ex.elementwise(ex.Aten, (x, y), add), terms)


RULES: dict[str, Callable[..., Tensor]] = {
    "sum": Rules.sum,
    "mean": Rules.mean,
    "var": Rules.variance,
    "std": lambda self, *args, **kwargs: self.root(self.variance(*args, **kwargs)),
    "linalg_vector_norm": Rules.norm,
    "native_layer_norm": Rules.layer_norm,
    "native_group_norm": Rules.group_norm,
    **dict.fromkeys(["mm", "bmm", "mv"], Rules.matmul),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], Rules.add_product),
    "constant_pad_nd": Rules.pad,
    "glu": Rules.glu,
    "binary_cross_entropy_with_logits": Rules.binary_cross_entropy,
    "placed_clip": Rules.clip,
    "_prelu_kernel": Rules.prelu,
}
