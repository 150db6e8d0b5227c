"""The inputs of a step's graph. A tensor becomes one for each way in which the step reads it."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fusedrnn.compiler import expressions as ex
from fusedrnn.compiler.capture.calls import Record
from fusedrnn.compiler.expressions import Expr, Row
from fusedrnn.compiler.graph import Input
from fusedrnn.compiler.lower.elements import mixes_rows


class Binding(NamedTuple):
    """Which of the record's tensors is one of the graph's inputs, and what must be done to it first."""

    tensor: int
    form: Literal["as it is", "transposed", "repeated for each row"]


class Inputs:
    def __init__(self, record: Record, rows: int, kinds: Sequence[str]) -> None:
        """If the `kinds` of the record's first tensors are known, those are the first inputs."""
        self.record, self.rows = record, rows
        self.bindings: list[Binding] = []
        self.inputs: list[Input] = []
        self.differentiable: set[int] = set()  # the inputs that need a gradient
        # These are inputs even if the step does not read them.
        for number, kind in enumerate(kinds or ["state"] * record.states):
            has_rows = kind in ("state", "step", "sequence")
            self._index(Binding(number, "as it is"), kind, self._size(number) // (rows if has_rows else 1))

    def _size(self, number: int) -> int:
        return math.prod(self.record.specs[number].shape)

    def _index(self, binding: Binding, kind: Any, width: int) -> int:
        input = Input(kind, width)
        for index, known in enumerate(zip(self.bindings, self.inputs, strict=True)):
            if known == (binding, input):
                return index
        if kind != "constant matrix" and self.requires_grad(binding.tensor):
            self.differentiable.add(len(self.inputs))
        self.bindings.append(binding)
        self.inputs.append(input)
        return len(self.inputs) - 1

    def requires_grad(self, number: int) -> bool:
        """A state or a hoisted result is taken to require a gradient if anything does."""
        record = self.record
        if number in record.closed_over or record.states <= number < record.states + record.inputs:
            return number in record.requires_grad
        return bool(record.requires_grad) and record.specs[number].dtype.is_floating_point

    def read(self, number: int, kind: str, has_rows: bool, start: int, width: int, stride: int) -> Row:
        """Columns of a tensor. If it is not known to have rows, `stride` shows whether it is used by row."""
        shape, size = self.record.specs[number].shape, self._size(number)
        binding = Binding(number, "as it is")
        if has_rows:
            size //= self.rows
        elif stride or (self.rows == 1 and len(shape) > 1 and shape[0] == 1):
            stride = stride or size  # with a single row, [1, H] is taken for [B, H]
            if stride * self.rows != size or start + width > stride:
                raise mixes_rows()
            kind, size = "sequence" if kind == "shared" else kind, stride
        elif kind == "step":
            binding = Binding(number, "repeated for each row")
        return (ex.load(ex.Source("input", self._index(binding, kind, size)), start, width),)

    def matrix(self, number: int, transposed: bool, detached: bool) -> int:
        """A use of a matrix that passes no gradient is an input of its own."""
        binding = Binding(number, "transposed" if transposed else "as it is")
        return self._index(binding, "constant matrix" if detached else "matrix", self._size(number))

    def kind_loaded(self, expr: Expr) -> str | None:
        """If this loads an input, that input's kind."""
        if isinstance(expr, ex.Load) and expr.source.role == "input":
            return self.inputs[expr.source.number].kind
        return None
