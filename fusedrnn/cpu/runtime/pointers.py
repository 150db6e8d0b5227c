"""Raw pointers, which are how a kernel sees tensors. It indexes them flat, with no bounds check."""

from typing import Any, TypeAlias

from numba import types
from numba.extending import intrinsic

# Annotations for a kernel's pointer arguments. The caller passes a tensor, or None for a null pointer.
# For `Floats` it may also pass an integer, to get an uninitialised scratch buffer of that many floats.
Floats: TypeAlias = Any
Doubles: TypeAlias = Any
Longs: TypeAlias = Any
Bools: TypeAlias = Any


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """C's `pointer + offset`."""
    return pointer(pointer, types.int64), lambda c, b, s, args: b.gep(args[0], [args[1]])


@intrinsic
def given(_: Any, pointer: Any) -> Any:
    """Whether the pointer is not null: that is, whether the caller passed a tensor rather than None."""
    return types.boolean(pointer), lambda c, b, s, args: b.icmp_unsigned("!=", args[0], args[0].type(None))


def _pointer_to(element: Any) -> Any:
    """An intrinsic that turns an address into a pointer."""
    kind = types.CPointer(element)

    def emit(context: Any, b: Any, _: Any, args: Any) -> Any:
        return b.inttoptr(args[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.int64), emit))


floats_at, doubles_at, longs_at = map(_pointer_to, (types.float32, types.float64, types.int64))
