"""Registration of ops under `torch.ops.fusedrnn`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Forward = TypeVar("Forward", bound=Callable[..., Any])

_library = torch.library.Library("fusedrnn", "FRAGMENT")


def register(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    mutates: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """Define an op with the schema of `run`'s annotations, and return it.

    This is `torch.library.custom_op` without its cost for each call and its import of Dynamo.
    An op that an `autograd.Function` wraps needs that Function's `setup_context` and `backward`
    too, because `torch.export` keeps the op and drops the Function.
    """
    _library.define(name + torch.library.infer_schema(run, mutates_args=mutates))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedrnn::{name}", fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(
            f"fusedrnn::{name}", backward, setup_context=setup_context, lib=_library
        )
    return getattr(torch.ops.fusedrnn, name).default


def without_autograd(op: Callable[..., Any], *args: Any) -> Any:
    """`op(*args)` where no graph is wanted, which spares it the Python layer that would record one."""
    if torch.compiler.is_compiling():
        return op(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def with_signature(forward: Forward) -> Forward:
    """For a Function's `forward`, whose signature `apply` would otherwise work out at every call."""
    forward.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return forward
