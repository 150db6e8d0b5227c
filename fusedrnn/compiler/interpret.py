"""Runs a graph's step in PyTorch's own ops, so that autograd can take derivatives of any order."""

from typing import Any

import torch
from torch import Tensor

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.capture.signatures import tensors_in
from fusedrnn.compiler.expressions import Expr, Row, Source
from fusedrnn.compiler.graph import Step
from fusedrnn.compiler.indexing import Index
from fusedrnn.reference.clip import without_derivative

# All values are floats here, and PyTorch insists that these ops' conditions be bool.
_ELEMENTWISE: dict[str, Any] = {
    "where": lambda condition, chosen, otherwise: torch.where(condition != 0, chosen, otherwise),
    "masked_fill": lambda input, mask, value: torch.where(mask != 0, value, input),
}


class Interpreter:
    """The values of one step. Each is float32 [B, width], or [1, width] if it is the same in all rows."""

    def __init__(self, step: Step, buffers: dict[Source, Tensor], rows: int) -> None:
        """`buffers` has the inputs as [B, width] or [1, width]."""
        self.step, self.buffers, self.rows = step, buffers, rows
        self.known: dict[Expr, Tensor] = {}

    def row(self, row: Row) -> Tensor:
        for expr in ex.in_order(row):
            if expr not in self.known:
                self.known[expr] = self._value(expr).float()
        return self._joined(row)

    def _joined(self, row: Row) -> Tensor:
        return torch.cat([self.known[piece].expand(self.rows, -1) for piece in row], 1)

    def _value(self, expr: Expr) -> Tensor:
        operands = [self.known[operand] for operand in expr.operands]
        device = self.buffers[Source("input")].device
        match expr:
            case ex.Load(source=Source(role=ex.POSITIONS)):
                return torch.arange(expr.start, expr.start + expr.width, device=device).unsqueeze(0)
            case ex.View():
                return self._joined(expr.operands).index_select(1, expr.index.columns(device))
            case ex.Reduce():
                return _reduced(self._joined(expr.operands), expr)
            case ex.Load():
                return self.buffers[expr.source].narrow(1, expr.start, expr.width)
            case ex.Constant():
                return torch.full((1, 1), expr.value, dtype=torch.float64).to(self.buffers[Source("input")])
            case ex.Broadcast():
                return operands[0].expand(-1, expr.width)
            case ex.Sum():
                return operands[0].sum(1, keepdim=True)
            case ex.Slice():
                return operands[0].narrow(1, expr.start, expr.width)
            case ex.Detach():
                return operands[0] if expr.cancels else operands[0].detach()
            case ex.Product():
                matrix = expr.matrix.view_of(self.buffers[Source("input", expr.matrix.input)])
                return self._joined(expr.operands) @ matrix
            case ex.Function():
                outputs = self.row(self.step.functions[expr.number].outputs).detach()
                return _Custom.apply(self.copy(), expr, outputs, *operands)
            case ex.Apply():
                return _ELEMENTWISE.get(expr.op, getattr(torch, expr.op))(*operands)
        assert isinstance(expr, ex.Aten)
        function = _ELEMENTWISE.get(expr.op.name, getattr(torch.ops.aten, expr.op.name))
        return tensors_in(expr.op.call(function, operands))[0]

    def copy(self) -> "Interpreter":
        copy = Interpreter(self.step, dict(self.buffers), self.rows)
        copy.known = dict(self.known)
        return copy


def _reduced(terms: Tensor, expr: ex.Reduce) -> Tensor:
    start, shape, strides = expr.index
    terms, axes = terms.view(len(terms), *shape), [1 + k for k, stride in enumerate(strides) if not stride]
    if axes:
        terms = terms.sum(axes) if expr.op == "sum" else terms.amax(axes)
    columns = Index.of(start, (axis for axis in expr.index.axes if axis[1])).columns(terms.device)
    return terms.new_zeros(len(terms), expr.width).index_add(1, columns, terms.reshape(len(terms), -1))


class _Custom(torch.autograd.Function):
    """Gives a custom function's outputs the gradient that its own backward computes."""

    @staticmethod
    def forward(
        ctx: Any, values: Interpreter, expr: ex.Function, outputs: Tensor, *operands: Tensor
    ) -> Tensor:
        result = outputs.clone()
        ctx.values, ctx.expr = values, expr
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, expr = ctx.values.copy(), ctx.expr
        function = values.step.functions[expr.number]
        (values.known[expr],) = ctx.saved_tensors
        values.buffers[Source("grad_function", expr.number)] = grad
        found = values.row(function.backward)
        found = without_derivative(found, *ctx.saved_tensors) if function.clips else found
        return None, None, None, *found.split([operand.width for operand in expr.operands], 1)
