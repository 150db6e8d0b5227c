"""Spares Triton's interpreter work that changes no result. Checked on Triton 3.6 and 3.8."""

import contextlib
import dataclasses
import functools
from unittest import mock

import triton
from triton.language import core
from triton.runtime import interpreter


@contextlib.contextmanager
def faster_interpreter():
    with contextlib.ExitStack() as stack:
        if triton.knobs.runtime.interpret:  # the compiler shares the classes that are patched here
            for patch in (_language_patched_once(), _no_overflow_sums(), *_types_worked_out_once()):
                stack.enter_context(patch)
        yield


def _language_patched_once():
    """The interpreter patches `triton.language` at each launch, and again at each call of a device function.

    The second time matters only to Triton's own functions, which reach the language by another name. It is
    never undone, so once for each module is enough.
    """
    call, modules = interpreter.InterpretedFunction.__call__, set()

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ in modules:
            return function.rewrite()(*args, **kwargs)
        modules.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    return mock.patch.object(interpreter.InterpretedFunction, "__call__", call_device_function)


def _no_overflow_sums():
    """The interpreter repeats integer arithmetic in 64 bits, for an assertion that only debug mode makes."""
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    return mock.patch.object(builder, "options", options)


def _types_worked_out_once():
    """Every operation builds and checks its result's type anew, which takes longer than its arithmetic.

    Triton's own code still does that the first time that it meets a type. Later objects copy the fields.
    """
    init_block, init_tensor = core.block_type.__init__, core.tensor.__init__
    find_numpy_dtype = interpreter._get_np_dtype
    tensor_fields, numpy_dtypes = {}, {}

    @functools.lru_cache(maxsize=None, typed=True)
    def block_fields(element_name, *sizes):
        return {}

    def block(self, element_ty, shape):
        fields = block_fields(element_ty.name, *shape)
        if not fields:
            init_block(self, element_ty, shape)
            fields.update(vars(self))
        vars(self).update(fields)

    def tensor(self, handle, type):
        if type.name not in tensor_fields:
            init_tensor(self, handle, type)
            tensor_fields[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensor_fields[type.name], handle=handle)

    def numpy_dtype(type):
        if type.name not in numpy_dtypes:
            numpy_dtypes[type.name] = find_numpy_dtype(type)
        return numpy_dtypes[type.name]

    return (
        mock.patch.object(core.block_type, "__init__", block),
        mock.patch.object(core.tensor, "__init__", tensor),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_dtype),
    )
