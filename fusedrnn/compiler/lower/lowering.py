"""Lowers the calls that stay in the loop to expressions, by running them on dummies and watching ATen."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.capture.calls import Call, FunctionCall, Record
from fusedrnn.compiler.capture.signatures import has_gradients, mapped, memory_of, on_cpu, tensors_in
from fusedrnn.compiler.errors import Line, Unsupported
from fusedrnn.compiler.expressions import Row
from fusedrnn.compiler.graph import CustomFunction
from fusedrnn.compiler.lower.along_axes import ALONG_AXES
from fusedrnn.compiler.lower.complex_ops import ComplexRules
from fusedrnn.compiler.lower.elements import DETACHED, Elements, Layout, mixes_rows
from fusedrnn.compiler.lower.elementwise import ELEMENTWISE, FILLS, ON_BOOLS
from fusedrnn.compiler.lower.gradient_flow import Sources, sources_of
from fusedrnn.compiler.lower.hoist import Split
from fusedrnn.compiler.lower.inputs import Inputs
from fusedrnn.compiler.lower.integers import COMPARES, IntegerWork, holds_integers
from fusedrnn.compiler.lower.planes import in_planes, parts_axis
from fusedrnn.compiler.lower.replay import Tensors, run_call
from fusedrnn.compiler.lower.rules import COPIES, RULES, Rules

_COMPILED = COPIES.union(["_to_copy", "copy"], FILLS, ELEMENTWISE, RULES, ALONG_AXES)


class Lowering(torch_compat.DispatchMode):
    """`results` has a row for each new state and each output. `kinds` is as for `Inputs`.

    With `by_axes`, a further axis becomes a stride. Without, each place along it is a piece of the row.
    """

    def __init__(
        self, record: Record, split: Split, kinds: Sequence[str] = (), by_axes: bool = False
    ) -> None:
        super().__init__()
        self.record, self.rows, self.by_axes = record, record.specs[record.states].shape[0], by_axes
        self.elements, self.tensors = Elements(self.rows, by_axes), Tensors()
        self.inputs = Inputs(in_planes(record, split.has_rows), self.rows, kinds)
        self.rules = Rules(self.elements, self.inputs)
        self.lines: dict[str, Line] = {}  # where each ATen op was first called
        self.line: Line = None
        self.numbers: dict[Any, int] = {}  # where each of the present call's is among the record's
        self.integers, self.leaves = IntegerWork(), dict[Tensor, Sources]()
        self.functions = self.rules.functions
        self._backward_passes: list[Callable[[], None]] = []  # of the custom Functions, which run last
        self.changes_in_place = any(isinstance(call, Call) and call.signature.mutated for call in split.core)

        for number in range(record.states):
            self._add_tensor(number, "state", has_rows=True)
        for number in (*range(record.states, record.states + record.inputs), *split.handed_over):
            self._add_tensor(number, "step", has_rows=number in split.has_rows)
        for number in record.closed_over:
            self._add_tensor(number, "shared", has_rows=False)
        for call in split.core:
            self._run(call)
        self.results = [self._result(number) for number in record.results]
        self.sources = tuple(sources_of(self.tensors[number], self.leaves) for number in record.results)
        for lower_backward in self._backward_passes:
            lower_backward()

    def _add_tensor(self, number: int, kind: str, has_rows: bool) -> None:
        """Give the step a dummy for a tensor that comes from outside the loop."""
        shape, dtype = self.inputs.record.specs[number].shape, self.record.specs[number].dtype
        size = math.prod(shape)
        if dtype in (torch.complex32, torch.complex128) or (dtype == torch.float64 and shape):
            raise Unsupported(f"the kernels take float32, float16, bfloat16 and complex64, not {dtype}")

        if has_rows:
            self.elements.check_size(size)
        read = functools.partial(self.inputs.read, number, kind, has_rows)
        layout = Layout(1, self.rows, size // self.rows) if has_rows else Layout(1, 0, size)
        labels = self.elements.label_reads(read, layout, shape, number if kind == "shared" else None)
        if dtype.is_complex:
            labels = labels.movedim(parts_axis(self.record, number, has_rows), -1)
        self._bind(number, labels, self.inputs.requires_grad(number), Sources([number]))
        if holds_integers(self.tensors[number]):
            self.integers.given[memory_of(self.tensors[number])] = number
            if kind == "state":  # a row that has ended returns it
                self.integers.keep(self.tensors[number])

    def _bind(self, number: int, labels: Tensor, requires_grad: bool, sources: Sources) -> None:
        """Make a new dummy with these labels. It is not a leaf, so that the step may change it in place."""
        shape, _, dtype = self.record.specs[number]
        dummy = torch.ones(shape, dtype=dtype, requires_grad=requires_grad)
        self.tensors[number], self.leaves[dummy] = dummy.clone(), sources
        self.elements.twin(self.tensors[number]).copy_(labels if requires_grad else labels | DETACHED)

    def _row(self, labels: Tensor) -> Row:
        """The row of a tensor whose first axis is the batch."""
        if labels.shape[:1] != (self.rows,):
            raise mixes_rows()
        return self.elements.row(labels, Layout(1, self.rows, labels.numel() // self.rows))

    def _result(self, number: int) -> Row:
        tensor = self.tensors[number]
        if not tensor.numel():
            raise Unsupported("it returns a tensor that is empty").at(self.line)
        if holds_integers(tensor):
            self.integers.keep(tensor)
        try:
            labels = self.elements.labels(tensor)
            return self._row(labels.movedim(-1, 1) if tensor.is_complex() and tensor.dim() else labels)
        except Unsupported as failure:
            raise Unsupported(f"a tensor that it returns {failure}").at(self.line) from None

    def _run(self, call: Call | FunctionCall) -> None:
        self.line = call.line
        try:
            if isinstance(call, FunctionCall):
                self._custom_function(call)
            else:
                self.numbers = {x: k for k, x in enumerate(call.signature.numbers, call.first_number)}
                with self:
                    run_call(call, self.tensors, on_cpu)
                self._check_sharing(call)
        except Unsupported as failure:
            name = call.signature.name if isinstance(call, Call) else "a custom Function"
            raise (failure if failure.line else Unsupported(f"{name} {failure}").at(call.line)) from None

    def _check_sharing(self, call: Call) -> None:
        """The dummies are contiguous, so `reshape` may give a view of one where the step gets a copy."""
        if not self.changes_in_place:
            return
        given = {memory_of(self.tensors[number]) for number in call.inputs}
        for number, output in zip(call.outputs, call.signature.outputs, strict=True):
            tensor = self.tensors[number]
            if tensor.numel() and (memory_of(tensor) in given) != (output.aliases is not None):
                raise Unsupported(
                    "gives a view or a copy, depending on strides, in a step that works in place"
                )

    def _custom_function(self, call: FunctionCall) -> None:
        if any(self.tensors[number].is_complex() for number in (*call.inputs, *call.outputs)):
            raise Unsupported("takes or returns a complex tensor")
        shapes = [self.record.specs[number].shape for number in call.grad_inputs]
        inputs = [self.elements.labels(self.tensors[number]) for number in call.inputs]
        # Autograd sums a gradient that is larger than its input, as if the input had been broadcast.
        operands = [self._row(labels.expand(shape)) for labels, shape in zip(inputs, shapes, strict=True)]
        outputs = [self._row(self.elements.labels(self.tensors[number])) for number in call.outputs]
        widths = [ex.width_of(row) for row in outputs]
        spans = list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))
        # The record leaves out an input to which the Function sends no gradient, so any tensor may be one.
        each_input = [sources_of(self.tensors[number], self.leaves) for number in call.inputs]
        sources = Sources().union(*(each_input or self.leaves.values()))

        def bind(numbers: Sequence[int], row: Row) -> None:
            for number, (start, width) in zip(numbers, spans, strict=True):
                layout, shape = Layout(1, self.rows, width), self.record.specs[number].shape
                labels = self.elements.label(ex.take(row, start, width), layout, shape)
                self._bind(number, labels, requires_grad=True, sources=sources)

        def lower_backward() -> None:
            grad = ex.load(ex.Source("grad_function", place), 0, sum(widths))
            bind(call.grad_outputs, (grad,))
            for each in call.backward:
                self._run(each._replace(grad_enabled=True))  # as it runs for a second derivative
            grads = (self._row(self.elements.labels(self.tensors[k])) for k in call.grad_inputs)
            self.functions[place] = self.functions[place]._replace(backward=sum(grads, ()))

        place, function = len(self.functions), CustomFunction(sum(outputs, ()), backward=())
        self._backward_passes.append(lower_backward)
        bind(call.outputs, self.rules.custom(sum(operands, ()), function))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported("draws random numbers that depend on the state")
        if name == "_conj":  # PyTorch resolves such a view later, by a copy that seems to have no gradient
            op = torch.ops.aten.conj_physical.default
        result = op(*args, **kwargs)
        written, outputs = torch_compat.written_arguments(op, args, kwargs), tensors_in(result)
        if outputs and not outputs[0].numel():
            return result
        if outputs and (not written or torch.Tag.inplace_view in op.tags):
            viewed = [x for x in tensors_in(args) if memory_of(x) == memory_of(outputs[0])]
            if viewed and viewed[0].dtype.to_real() == outputs[0].dtype.to_real():
                return result

        self.lines.setdefault(name.removesuffix("_"), self.line)
        labels = self._lower(op, args, kwargs, outputs[0] if outputs else None)
        if name in ("max", "min", "argmax", "argmin"):  # the last result is an index
            self.integers.add("full", (args[0].numel() // outputs[0].numel(),), {}, outputs[-1])
        if isinstance(labels, tuple):
            labels, indices = (each.reshape(outputs[0].shape) for each in labels)
            self.elements.twin(outputs[1]).copy_(indices | DETACHED)
        target = self.elements.twin(outputs[0])
        hidden_from_autograd = not (outputs[0].requires_grad and torch.is_grad_enabled())
        if written and hidden_from_autograd and not (target & DETACHED).all():
            raise Unsupported("changes a tensor in place where autograd does not see it")
        differentiable = has_gradients(outputs[0].dtype) and any(x.requires_grad for x in tensors_in(args))
        target.copy_(labels | (0 if differentiable and torch.is_grad_enabled() else DETACHED))
        return result

    def _lower(self, op: Any, args: Any, kwargs: dict[str, Any], output: Tensor | None) -> Any:
        """The labels of an op's first result, or of both if the second is an index."""
        name = op.overloadpacket.__name__.removesuffix("_")
        if output is not None and any(x.is_complex() for x in tensors_in((args, output))):
            return ComplexRules(self.rules).lower(op, args, kwargs, output)
        if name == "index" and not any(map(self.elements.follows, tensors_in(args[1]))):  # they were lists
            name, op, args = "clone", functools.partial(op, indices=args[1]), args[:1]
        if name == "nan_to_num" and output is not None:  # its defaults depend on the dtype
            defaults = None, 0, torch.finfo(output.dtype).max, torch.finfo(output.dtype).min
            args = [y if x is None else x for x, y in itertools.zip_longest(args, defaults)]
        if output is not None and output.dtype == torch.bool:
            name = ON_BOOLS.get(name, name)
        by_mask = name == "index_put" and [getattr(x, "dtype", None) for x in args[1]] == [torch.bool]
        if output is None or tensors_in(kwargs) or not (by_mask or name in _COMPILED):
            raise Unsupported(f"uses aten.{name}, which is not among the ops that compile")
        dtype = torch.result_type(*args[:2]) if name in COMPARES else output.dtype
        if dtype == torch.float64 and (output.dim() or name not in (*FILLS, *COPIES)):
            raise Unsupported("computes in float64")
        if _rounds(name, args, dtype):
            raise Unsupported(f"rounds a value to {dtype}")
        if name not in ALONG_AXES:
            self.integers.add(name, args, kwargs, output)
        given = mapped(args, lambda x: self.elements.labels(x) if isinstance(x, Tensor) else x)
        if self.numbers:
            # A slope and `alpha` cannot be tensors, so other ops stand in for these.
            if name == "leaky_relu":  # ATen leaves out a slope that equals its default
                return self.rules.prelu(given[0], self._operand(*self.numbers))
            given = [*map(self._operand, given)]
            if kwargs.get("alpha") in self.numbers:
                x, y = (each if isinstance(each, Tensor) else self.elements.constant(each) for each in given)
                sign = 1 if name == "add" else -1
                return self.rules.map("addcmul", x, y, self._operand(kwargs["alpha"]), value=sign)
        if name in FILLS:
            value = FILLS[name](*given)
            if isinstance(value, Tensor):
                return value
            return self.elements.constant(output.new_tensor(value).item())  # as the dtype holds it
        if name in COPIES:
            return op(*given, **kwargs)
        if name in ("_to_copy", "copy"):
            source = 0 if name == "_to_copy" else 1
            return self._cast(given[source], args[source].dtype, output.dtype)
        if by_mask:
            return self.rules.assign_by_mask(*given, **kwargs)
        if output.dtype in (torch.uint8, torch.int8, torch.int16):
            raise Unsupported(f"computes in {output.dtype}, which wraps around")
        if name in ELEMENTWISE:
            return self.rules.map(name, *given, **kwargs)
        if name in ALONG_AXES and not args[0].is_floating_point():
            raise Unsupported(f"uses aten.{name} on {args[0].dtype}, and that compiles only for floats")
        labels = (RULES.get(name) or ALONG_AXES[name])(self.rules, *given, **kwargs)
        return labels if isinstance(labels, tuple) else labels.reshape(output.shape)

    def _operand(self, value: Any) -> Any:
        """For one of the record's numbers, the label of its place in the tensor that holds them."""
        if isinstance(value, Real) and value in self.numbers:
            return self.elements.labels(self.tensors[self.record.closed_over[-1]])[self.numbers[value]]
        return value

    def _cast(self, labels: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
        """The kernels compute in float32, so a cast to one of the step's own float dtypes does nothing."""
        own = [spec.dtype for spec in self.record.specs[: self.record.states + self.record.inputs]]
        if target == torch.bool:
            return self.rules.map("ne", labels, 0)
        if source in (target, torch.bool) or (target.is_floating_point and target in (torch.float32, *own)):
            return labels
        raise Unsupported(f"casts to {target}")


def _rounds(name: str, args: Any, dtype: torch.dtype) -> bool:
    """Whether an op may force a value into integers or bools, which the kernels hold as floats."""
    if dtype.is_floating_point:
        return False
    if name in COMPARES:  # an operand that is a number, or 0-d, wraps around to fit the other's dtype
        return dtype != torch.bool and not all(_fits(x, dtype) for x in args[:2])
    if name == "sum":
        return dtype == torch.bool or args[0].is_floating_point()
    if name not in ("fill", "masked_fill", "index_put", "constant_pad_nd"):
        return False
    value = args[1] if name == "fill" else args[2] if len(args) > 2 else 0
    if isinstance(value, Tensor):
        return value.dtype != dtype
    return value not in (0, 1) and not (type(value) is int and dtype in (torch.int32, torch.int64))


def _fits(value: Tensor | int, dtype: torch.dtype) -> bool:
    """A tensor's values are unknown here, and are taken to fit in 32 bits."""
    if isinstance(value, Tensor):
        return dtype.itemsize >= 4 or torch.promote_types(value.dtype, dtype) == dtype
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max
