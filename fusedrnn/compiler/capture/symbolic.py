"""Records a step whose sizes or numbers are symbolic, as they are under `torch.export` and `torch.compile`.

The step's Python sees the symbols, so a branch on one becomes a guard of PyTorch's. The compiler lowers the
record at the example's values, and `reuse` tells whether that graph serves for all others.
"""

import builtins
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.capture import signatures
from fusedrnn.compiler.capture.calls import FunctionCall, Record
from fusedrnn.compiler.capture.signatures import Signature, Spec, integers_in, leaves, mapped, tensors_in

# An entry for each call that has `len` replaced. Those of several threads may end in any order.
_usual_lens: list[Any] = []
_len_lock = threading.Lock()


def known(condition: Any) -> bool:
    """Whether this holds for all values of the symbols. Unlike `bool`, it adds no guard."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it is slow to import

    return statically_known_true(condition)


def has_symbols(value: Any) -> bool:
    return any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in leaves(value))


def with_symbolic_len(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python's `len` turns a symbol into an int, which would fix B. So it is replaced during an export."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_exporting():
            return function(*args, **kwargs)
        with _len_lock:
            usual = _usual_lens[0] if _usual_lens else builtins.len
            _usual_lens.append(usual)
            builtins.len = lambda x: x.shape[0] if _has_symbolic_len(x) else usual(x)
        try:
            return function(*args, **kwargs)
        finally:
            with _len_lock:
                _usual_lens.pop()
                if not _usual_lens:
                    builtins.len = usual

    return call


def _has_symbolic_len(x: Any) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.dim() > 0 and type(x.size(0)) is torch.SymInt


def _at_example(value: Any) -> Any:
    return mapped(value, torch_compat.example_value)


def signature_of(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], spec_of: Callable[[Tensor], Spec]
) -> tuple[Signature, list[Tensor]]:
    """The signature at the example's values, with the symbols put back, and the call's tensors."""
    example, tensors = signatures.signature_of(
        function, _at_example(args), _at_example(kwargs), lambda tensor: _at_example(spec_of(tensor))
    )
    specs, arguments = [*map(spec_of, tensors)], signatures.template_of((args, kwargs))
    if not has_symbols((specs, arguments)):
        return example, tensors
    signature = dataclasses.replace(example, arguments=arguments, inputs=specs, example=example)
    if example.outputs and not example.reads_values and has_symbols((specs, integers_in(arguments))):
        with torch_compat.outside_program():
            fakes = [torch.empty_strided(*spec[:2], dtype=spec.dtype, device="cpu") for spec in specs]
            results = tensors_in(signatures.on_cpu(signature, fakes))
            signature.outputs = [
                output._replace(spec=Spec(tuple(x.shape), x.stride(), output.spec.dtype))
                for output, x in zip(example.outputs, results, strict=True)
            ]
    return signature, tensors


def example_of(record: Record) -> Record:
    """The record at the example's values. A symbol that would select other code is fixed at its value."""

    def of_call(call: Any) -> Any:
        if isinstance(call, FunctionCall):
            return call._replace(backward=tuple(map(of_call, call.backward)))
        if call.signature.example is not None:
            fix(call.signature.selecting())
        return call._replace(signature=call.signature.example or call.signature)

    specs, numbers = _at_example((record.specs, record.numbers))
    return record._replace(specs=specs, numbers=numbers, calls=tuple(map(of_call, record.calls)))


def fix(value: Any) -> None:
    """Add the guards that each symbol in `value` has its example's value."""
    mapped(value, lambda leaf: has_symbols(leaf) and bool(leaf == torch_compat.example_value(leaf)))
