"""Registration of ops under `torch.ops.fusedrnn`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from fusedrnn import torch_compat
from fusedrnn.ops.plain_tensors import is_plain

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fusedrnn", "FRAGMENT")


def register(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    schema: str | None = None,
    waits_for_device: bool = False,
) -> Callable[..., Any]:
    """Define an op, by default with the schema of `run`'s annotations, and return it.

    This is `torch.library.custom_op` without its cost for each call and its import of Dynamo.
    An op that an `autograd.Function` wraps needs that Function's `setup_context` and `backward`
    too, because `torch.export` keeps the op and drops the Function.
    An op that `waits_for_device` is tagged, so that `torch.compile` leaves it out of CUDA graphs.
    """
    tags = (torch.Tag.cudagraph_unsafe,) if waits_for_device else ()
    _library.define(name + (schema or torch.library.infer_schema(run, mutates_args=())), tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedrnn::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"fusedrnn::{name}", backward, setup_context=setup_context, lib=_library
        )
    return getattr(torch.ops.fusedrnn, name).default


def register_forward(
    function: Any, name: str, run: Callable[..., Any], fake: Callable[..., Any], **options: Any
) -> Callable[..., Any]:
    """Define an op with the gradient of an `autograd.Function`, and make it that Function's `forward`.

    The result applies the Function, or in a graph calls the op: Dynamo refuses a Function with a sparse
    gradient, export would drop it, and a trace cannot save it.
    """
    op = register(
        name, run, fake, setup_context=function.setup_context, backward=function.backward, **options
    )
    function.forward = staticmethod(with_signature(lambda *arguments: without_autograd(op, *arguments)))

    def call(*arguments: Any) -> Any:
        return (op if torch.compiler.is_compiling() or torch.jit.is_tracing() else function.apply)(*arguments)

    return call


def storing_program() -> bool:
    """Whether the call is being exported or traced, and so may be trained later, even if `no_grad` is on."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def register_composite(schema: str, run: Callable[..., Any]) -> None:
    """Define an op that only calls others, and so needs no gradient or fake of its own."""
    _library.impl(_library.define(schema), run, "CompositeImplicitAutograd")


def without_autograd(op: Callable[..., Any], *args: Any) -> Any:
    """`op(*args)` where no graph is wanted, which spares the call the layer that would record one."""
    if torch.compiler.is_compiling():
        return op(*args)
    with torch_compat.below_autograd():
        return op(*args)


def run_directly(
    op: Callable[..., Any], code: Callable[..., Any], tensors: Sequence[Any], *arguments: Any
) -> Any:
    """Where nothing needs to see the op, call its code directly, which spares the dispatcher's time."""
    if not is_plain(tensors):
        return without_autograd(op, *arguments)
    with torch_compat.below_autograd():
        return code(*arguments)


def with_signature(forward: Function) -> Function:
    """For a Function's `forward`, whose signature `apply` would otherwise work out at every call."""
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return forward
