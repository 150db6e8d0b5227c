"""The derivative of an element-wise op, traced from autograd as it runs on single numbers.

So ties and other corners come out as they do in a loop, whatever the version of PyTorch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.capture.signatures import mapped, tensors_in
from fusedrnn.compiler.errors import Unsupported
from fusedrnn.compiler.expressions import AtenOp, Expr, Row
from fusedrnn.compiler.lower.elementwise import ELEMENTWISE, FILLS, ON_BOOLS

_MASK_OPERAND = {"where": 0, "masked_fill": 1}  # PyTorch insists that these be bool
_UNCHANGED = frozenset(["detach", "alias", "clone", "_to_copy", "expand", "view", "lift_fresh", "sum"])


class _Tracer(torch_compat.DispatchMode):
    """Builds the expression of each 0-d tensor that ATen computes."""

    def __init__(self, tensors: Sequence[Tensor], exprs: Sequence[Expr]) -> None:
        super().__init__()
        # A tensor goes by its memory, which its views share. The dict keeps it alive.
        self.known = {x.data_ptr(): (x, expr) for x, expr in zip(tensors, exprs, strict=True)}

    def expr(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.data_ptr() in self.known:
            return self.known[value.data_ptr()][1]
        return ex.constant(value.item())  # PyTorch has wrapped a number

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.removesuffix("_")
        kwargs = kwargs or {}
        given = mapped(args, self.expr)
        result = op(*args, **kwargs)
        outputs = tensors_in(result)
        name = ON_BOOLS.get(name, name) if outputs and outputs[0].dtype == torch.bool else name
        if name in _UNCHANGED or name in FILLS:
            expr = given[0] if name in _UNCHANGED else FILLS[name](*given)
        elif name in ELEMENTWISE:
            expr = ELEMENTWISE[name](*given, **kwargs)
        else:
            raise Unsupported(f"a derivative uses aten.{name}, which is not among the ops that compile")
        self.known[outputs[0].data_ptr()] = outputs[0], expr if isinstance(expr, Expr) else ex.constant(expr)
        return result


def derivative(op: AtenOp, operands: Row, grad: Expr, wanted: list[bool]) -> list[Expr | None]:
    """The gradient of each operand that is wanted, given that of the op's result."""
    tensors = [
        torch.tensor(True) if k == _MASK_OPERAND.get(op.name) else torch.tensor(0.5, requires_grad=want)
        for k, want in enumerate(wanted)
    ]
    upstream, leaves = torch.tensor(1.0), [x for x in tensors if x.requires_grad]
    tracer = _Tracer([*tensors, upstream], [*operands, grad])
    with tracer:
        result = tensors_in(op.call(getattr(torch.ops.aten, op.name), tensors))[0]
        if not result.requires_grad:
            return [None] * len(tensors)
        found = iter(torch.autograd.grad(result * upstream, leaves, allow_unused=True))
    return [tracer.expr(next(found)) if x.requires_grad else None for x in tensors]
