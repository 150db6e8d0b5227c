"""Lowers the calls that stay in the loop to expressions, by running them on dummies and watching ATen."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.elements import COLUMN, DETACHED, Elements, Layout, mixes_rows, row_numbers, runs
from fusedrnn.compiler.elementwise import ELEMENTWISE, FILLS, ON_BOOLS
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.expressions import Expr, Matrix, Row
from fusedrnn.compiler.graph import Input
from fusedrnn.compiler.hoist import Split
from fusedrnn.compiler.record import Call, FunctionCall, Line, Record
from fusedrnn.compiler.replay import Tensors, run_call
from fusedrnn.compiler.signatures import mapped, memory_of, on_cpu, tensors_in

# These only copy elements, so they do to the labels what they do to the tensors.
_COPIES = frozenset(["cat", "stack", "clone", "flip", "roll", "repeat"])


class Binding(NamedTuple):
    """Which of the record's tensors is one of the graph's inputs, and what must be done to it first."""

    tensor: int
    form: Literal["as it is", "transposed", "repeated for each row"]


class AtenOp(NamedTuple):
    """The `data` of an "aten" expression. Its operands take the places in `args` that hold `Expr`."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        remaining = iter(operands)
        return function(*(next(remaining) if arg is Expr else arg for arg in self.args), **dict(self.kwargs))


@dataclass(eq=False)
class CustomFunction:
    """The `data` of a "function" expression, whose columns are those of all its outputs."""

    outputs: Row
    backward: Callable[[Row], Row]  # from the outputs' gradient to the operands'


class Lowering(torch_compat.DispatchMode):
    """`results` has a row for each new state and each output. The states are the first of the `inputs`."""

    def __init__(self, record: Record, split: Split) -> None:
        super().__init__()
        self.record, self.rows = record, record.specs[record.states].shape[0]
        self.elements, self.tensors = Elements(self.rows), Tensors()
        self.inputs: dict[tuple[Binding, Input], int] = {}
        self.differentiable: set[int] = set()  # the inputs that need a gradient
        self.lines: dict[str, Line] = {}  # where each ATen op was first called
        self.line: Line = None

        for number in range(record.states):
            self._add_tensor(number, "state", has_rows=True)
        for number in (*range(record.states, record.states + record.inputs), *split.handed_over):
            self._add_tensor(number, "step", has_rows=number in split.has_rows)
        for number in record.closed_over:
            self._add_tensor(number, "shared", has_rows=False)
        for call in split.core:
            self._run(call)
        self.results = [self._result(number) for number in record.results]

    def _input(self, binding: Binding, kind: Any, width: int) -> int:
        index = self.inputs.setdefault((binding, Input(kind, width)), len(self.inputs))
        if self._requires_grad(binding.tensor):
            self.differentiable.add(index)
        return index

    def _requires_grad(self, number: int) -> bool:
        record = self.record
        if number in record.closed_over or record.states <= number < record.states + record.inputs:
            return number in record.requires_grad
        return bool(record.requires_grad) and record.specs[number].dtype.is_floating_point

    def _add_tensor(self, number: int, kind: str, has_rows: bool) -> None:
        """Give the step a dummy for a tensor that comes from outside the loop."""
        shape, _, dtype = self.record.specs[number]
        size, plain = math.prod(shape), Binding(number, "as it is")
        if dtype.is_complex or (dtype == torch.float64 and shape):
            raise Unsupported(f"the kernels take float32, float16 and bfloat16, not {dtype}")

        def read(start: int, width: int, stride: int) -> Row:
            if has_rows:
                index = self._input(plain, kind, size // self.rows)
            elif stride or (self.rows == 1 and len(shape) > 1 and shape[0] == 1):
                stride = stride or size  # with a single row, [1, H] is taken for [B, H]
                if stride * self.rows != size or start + width > stride:
                    raise mixes_rows()
                index = self._input(plain, "sequence" if kind == "shared" else kind, stride)
            else:
                index = self._input(
                    plain if kind == "shared" else Binding(number, "repeated for each row"), kind, size
                )
            return (ex.load(("input", index), start, width),)

        if kind == "state":
            self._input(plain, kind, size // self.rows)
        layout = Layout(1, self.rows, size // self.rows) if has_rows else Layout(1, 0, size)
        labels = self.elements.label_reads(read, layout, shape, number if kind == "shared" else None)
        self._bind(number, labels, self._requires_grad(number))

    def _bind(self, number: int, labels: Tensor, requires_grad: bool) -> None:
        """Make a new dummy with these labels. It is not a leaf, so that the step may change it in place."""
        dummy = torch.ones(labels.shape, dtype=self.record.specs[number].dtype, requires_grad=requires_grad)
        self.tensors[number] = dummy.clone()
        self.elements.twin(self.tensors[number]).copy_(labels if requires_grad else labels | DETACHED)

    def _row(self, labels: Tensor) -> Row:
        """The row of a tensor whose first axis is the batch."""
        if labels.shape[:1] != (self.rows,):
            raise mixes_rows()
        return self.elements.row(labels, Layout(1, self.rows, labels.numel() // self.rows))

    def _result(self, number: int) -> Row:
        tensor = self.tensors[number]
        if not tensor.numel() or not (tensor.is_floating_point() or tensor.dtype == torch.bool):
            raise Unsupported("it returns a tensor that is empty or holds integers").at(self.line)
        try:
            return self._row(self.elements.labels(tensor))
        except Unsupported as failure:
            raise Unsupported(f"a tensor that it returns {failure}").at(self.line) from None

    def _run(self, call: Call | FunctionCall) -> None:
        self.line = call.line
        try:
            if isinstance(call, FunctionCall):
                self._custom_function(call)
            else:
                with self:
                    run_call(call, self.tensors, on_cpu)
        except Unsupported as failure:
            name = call.signature.name if isinstance(call, Call) else "a custom Function"
            raise (failure if failure.line else Unsupported(f"{name} {failure}").at(call.line)) from None

    def _custom_function(self, call: FunctionCall) -> None:
        shapes = [self.record.specs[number].shape for number in call.grad_inputs]
        inputs = [self.elements.labels(self.tensors[number]) for number in call.inputs]
        # Autograd sums a gradient that is larger than its input, as if the input had been broadcast.
        operands = [self._row(labels.expand(shape)) for labels, shape in zip(inputs, shapes, strict=True)]
        outputs = [self._row(self.elements.labels(self.tensors[number])) for number in call.outputs]
        widths = [ex.width_of(row) for row in outputs]
        spans = list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))

        def bind(numbers: Sequence[int], row: Row, requires_grad: bool) -> None:
            for number, (start, width) in zip(numbers, spans, strict=True):
                layout, shape = Layout(1, self.rows, width), self.record.specs[number].shape
                self._bind(
                    number, self.elements.label(ex.take(row, start, width), layout, shape), requires_grad
                )

        def backward(grad: Row) -> Row:
            bind(call.grad_outputs, grad, requires_grad=False)
            for each in call.backward:
                self._run(each)
            return sum((self._row(self.elements.labels(self.tensors[k])) for k in call.grad_inputs), ())

        function = ex.make(
            "function", sum(operands, ()), sum(widths), CustomFunction(sum(outputs, ()), backward)
        )
        # One slice for each piece of the outputs, since a slice must stand for a single expression.
        slices = (
            ex.make("slice", (function,), x.width, start) for start, x in ex.placed(function.data.outputs)
        )
        bind(call.outputs, tuple(slices), requires_grad=True)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("draws random numbers that depend on the state")
        result = op(*args, **kwargs)
        written, outputs = torch_compat.written_arguments(op, args, kwargs), tensors_in(result)
        if outputs and not outputs[0].numel():
            return result
        if outputs and (not written or torch.Tag.inplace_view in op.tags):
            viewed = [x for x in tensors_in(args) if memory_of(x) == memory_of(outputs[0])]
            if viewed and viewed[0].dtype == outputs[0].dtype:
                return result

        self.lines.setdefault(name.removesuffix("_"), self.line)
        labels = self._lower(op, args, kwargs, outputs[0] if outputs else None)
        target = self.elements.twin(outputs[0])
        hidden_from_autograd = not (outputs[0].requires_grad and torch.is_grad_enabled())
        if written and hidden_from_autograd and not (target & DETACHED).all():
            raise Unsupported("changes a tensor in place where autograd does not see it")
        differentiable = outputs[0].is_floating_point() and any(x.requires_grad for x in tensors_in(args))
        target.copy_(labels | (0 if differentiable and torch.is_grad_enabled() else DETACHED))
        return result

    def _lower(self, op: Any, args: Any, kwargs: dict[str, Any], output: Tensor | None) -> Tensor:
        """The labels of an op's first result. No other result of the ops that compile reaches a step."""
        name = op.overloadpacket.__name__.removesuffix("_")
        unknown = Unsupported(f"uses aten.{name}, which is not among the ops that compile")
        if output is None or tensors_in(kwargs):
            raise unknown
        if output.dtype == torch.float64 and output.dim():
            raise Unsupported("computes in float64")
        given = mapped(args, lambda x: self.elements.labels(x) if isinstance(x, Tensor) else x)
        if name in FILLS:
            value = FILLS[name](*given)
            return (
                value
                if isinstance(value, Tensor)
                else self.elements.constant(output.new_tensor(value).item())
            )
        if name in _COPIES:
            return op(*given, **kwargs)
        if name in ("_to_copy", "copy"):
            return self._cast(
                given[-1] if name == "_to_copy" else given[1], tensors_in(args)[-1].dtype, output.dtype
            )
        name = ON_BOOLS.get(name, name) if output.dtype == torch.bool else name
        if name in ELEMENTWISE:
            return self.map(name, *given, **kwargs)
        if name in _RULES:
            return _RULES[name](self, *given, **kwargs).reshape(output.shape)
        raise unknown

    def _cast(self, labels: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
        """The kernels compute in float32, so a cast to one of the step's own float dtypes does nothing."""
        own = [spec.dtype for spec in self.record.specs[: self.record.states + self.record.inputs]]
        if target == torch.bool:
            return self.map("ne", labels, 0)
        if (
            source in (target, torch.bool)
            or target == torch.float32
            or (target.is_floating_point and target in own)
        ):
            return labels
        raise Unsupported(f"casts to {target}")

    def map(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        """An element-wise ATen op, with labels in place of its tensors."""
        op = AtenOp(name, tuple(Expr if isinstance(x, Tensor) else x for x in args), tuple(kwargs.items()))
        operands = torch.broadcast_tensors(*tensors_in(args))
        layout = self.elements.layout(*operands)
        rows = [self.elements.row(labels, layout) for labels in operands]
        row = ex.combine(functools.partial(ex.apply, "aten", data=op), *rows)
        return self.elements.label(row, layout, operands[0].shape)

    def sum(self, labels: Tensor, axes: Any = None, keepdim: bool = True, dtype: Any = None) -> Tensor:
        """The result keeps the summed axes, with size 1."""
        axes = sorted(axis % max(labels.dim(), 1) for axis in axes or range(labels.dim()))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(labels.shape))
        count = labels.numel() // math.prod(shape)
        labels = labels.movedim(axes, list(range(-len(axes), 0)))
        layout = self.elements.layout(labels)
        if layout.inner % count:
            raise mixes_rows()
        row, layout = self.elements.row(labels, layout), layout._replace(inner=layout.inner // count)
        if layout.outer * layout.inner > 256:
            raise Unsupported("takes more than 256 sums along one row")
        groups = (ex.take(row, start, count) for start in range(0, ex.width_of(row), count))
        return self.elements.label(tuple(_added([*map(ex.total, group)]) for group in groups), layout, shape)

    def mean(self, labels: Tensor, axes: Any = None, keepdim: bool = True, dtype: Any = None) -> Tensor:
        sums = self.sum(labels, axes)
        return self.map("div", sums, labels.numel() // sums.numel())

    def variance(
        self, labels: Tensor, axes: Any = None, correction: Any = None, keepdim: bool = True
    ) -> Tensor:
        # The deviations sum to zero, so the mean's gradient would be zero. Leaving it out saves a stage.
        deviations = self.map("sub", labels, self.mean(labels, axes) | DETACHED)
        sums = self.sum(self.map("mul", deviations, deviations), axes)
        return self.map(
            "div", sums, max(0, labels.numel() // sums.numel() - (1 if correction is None else correction))
        )

    def root(self, labels: Tensor) -> Tensor:
        """A square root whose gradient at zero is zero, as that of PyTorch's `std` and `norm` is."""
        zero = self.map("eq", labels | DETACHED, 0)
        return self.map("masked_fill", self.map("sqrt", self.map("masked_fill", labels, zero, 1)), zero, 0)

    def norm(self, labels: Tensor, order: float = 2, axes: Any = None, keepdim: bool = True) -> Tensor:
        if order not in (1, 2):
            raise Unsupported(f"takes a norm of order {order}, and only 1 and 2 compile")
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
        """[G, M, K] @ [G, K, N], or fewer axes. Each of a row's vectors, one for each head, is a product."""
        if right.dim() == 1:
            return self.matmul(left, right.unsqueeze(1)).squeeze(1)
        if left.dim() == 2:
            return self.matmul(left[None], right[None])[0]
        if row_numbers(right).any():
            if row_numbers(left).any():
                raise Unsupported("multiplies two matrices that both depend on the step, or mixes its rows")
            return self.matmul(right.mT, left.mT).mT
        (G, M, K), N = left.shape, right.shape[2]
        layout = self.elements.layout(left)
        if not layout.rows and M == self.rows:  # the operand is a [B, K] that the step closes over
            layout = Layout(G, M, K)
        if not layout.rows or layout.inner % K:
            raise mixes_rows()
        operands, vectors = self.elements.row(left, layout), layout._replace(inner=layout.inner // K)
        row: Row = ()
        for index, matrices in enumerate(vectors.by_row(torch.arange(G).repeat_interleave(M)).T):
            if not all(torch.equal(right[other], right[matrices[0]]) for other in matrices.unique()[1:]):
                raise Unsupported("gives each row a matrix of its own")
            row += self._product(ex.take(operands, index * K, K), right[matrices[0]])
        return self.elements.label(row, vectors._replace(inner=vectors.inner * N), (G, M, N))

    def _product(self, operand: Row, labels: Tensor) -> Row:
        """`operand @ labels`, as products with strided views of one tensor.

        A piece of the operand that is an input gets its own product, which can then leave the loop.
        """
        value = self.elements.value_at(int(labels[0, 0]) // COLUMN)
        if value.tensor is None:
            raise Unsupported("multiplies by a matrix that is not the same at all steps")
        binding, labels = Binding(value.tensor, "as it is"), labels - value.first * COLUMN
        shape, strides, _ = self.record.specs[value.tensor]
        if len(shape) == 2 and strides == (1, shape[0]) and min(shape) > 1:  # this spares `W.T` a copy
            binding, places = Binding(value.tensor, "transposed"), labels // COLUMN
            labels = labels % COLUMN + (places % shape[1] * shape[0] + places // shape[1]) * COLUMN
        index, kinds = self._input(binding, "matrix", value.width), [each.kind for _, each in self.inputs]

        def is_input(piece: Expr) -> bool:
            piece = piece.operands[0] if piece.op == "detach" else piece
            return piece.op == "load" and piece.data[0][0] == "input" and kinds[piece.data[0][1]] == "step"

        parts = torch.cat([torch.full((x.width,), k if is_input(x) else -1) for k, x in enumerate(operand)])
        row = []
        for left, width, width_stride in runs(labels[0]):
            terms = []
            for top, depth, depth_stride in runs(labels[:, left], breaks=parts):
                block, corner = labels[top : top + depth, left : left + width], int(labels[top, left])
                regular = (
                    corner
                    + torch.arange(depth).unsqueeze(1) * depth_stride
                    + torch.arange(width) * width_stride
                )
                if not torch.equal(block, regular) or not 0 <= corner <= block[-1, -1] < value.width * COLUMN:
                    raise Unsupported("multiplies by a matrix that is not a strided view of one tensor")
                sizes = corner // COLUMN, depth, width, depth_stride // COLUMN, width_stride // COLUMN
                # A detached use of the tensor is an input of its own, which needs no gradient.
                input = self._detached_matrix(binding, value.width) if corner & DETACHED else index
                terms.append(ex.product(ex.take(operand, top, depth), Matrix(input, *sizes)))
            row.append(_added(terms))
        return tuple(row)

    def _detached_matrix(self, binding: Binding, width: int) -> int:
        return self.inputs.setdefault((binding, Input("constant matrix", width)), len(self.inputs))

    def pad(self, labels: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
        padded = torch.constant_pad_nd(labels, padding, -1)
        return torch.where(padded < 0, self.elements.constant(value), padded)

    def glu(self, labels: Tensor, axis: int = -1) -> Tensor:
        value, gate = labels.chunk(2, axis)
        return self.map("mul", value, self.map("sigmoid", gate))

    def prelu(self, x: Tensor, slope: Tensor) -> Tensor:
        return self.map("where", self.map("gt", x | DETACHED, 0), x, self.map("mul", x, slope))


def _added(terms: Sequence[Expr]) -> Expr:
    add = AtenOp("add", (Expr, Expr), ())
    return functools.reduce(lambda x, y: ex.apply("aten", x, y, data=add), terms)


# The ops that are not element-wise. Each takes the op's own arguments, with labels for its tensors.
_RULES: dict[str, Callable[..., Tensor]] = {
    "sum": Lowering.sum,
    "mean": Lowering.mean,
    "var": Lowering.variance,
    "std": lambda self, *args, **kwargs: self.root(self.variance(*args, **kwargs)),
    "linalg_vector_norm": Lowering.norm,
    "native_layer_norm": Lowering.layer_norm,
    "native_group_norm": Lowering.group_norm,
    **dict.fromkeys(["mm", "bmm", "mv"], Lowering.matmul),
    **dict.fromkeys(["addmm", "baddbmm", "addmv"], Lowering.add_product),
    "constant_pad_nd": Lowering.pad,
    "glu": Lowering.glu,
    "_prelu_kernel": Lowering.prelu,
}
