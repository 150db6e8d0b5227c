"""A scan inside the graph of `torch.compile(fullgraph=True)`.

Dynamo cannot follow our compiler, and our compiler cannot give Dynamo its guards. So Dynamo traces the user's
step alone, as the body of a higher-order op. That guards all that the step reads from Python, and makes an
argument of each tensor that it closes over. The scan then runs on that body, where Dynamo does not look.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedrnn import torch_compat
from fusedrnn.compiler.capture import symbolic
from fusedrnn.compiler.capture.signatures import has_gradients
from fusedrnn.dispatch import backend
from fusedrnn.ops.limits import autocast_dtype
from fusedrnn.ops.scan.nests import Form, flatten
from fusedrnn.ops.scan.step import widened
from fusedrnn.torch_compat import Function

Traced = tuple[Any, Any]  # a step's arguments and its results, as nests of tensors that only stand for them


def under_fullgraph(replacement: Callable[..., Any]) -> Callable[[Function], Function]:
    """Where Dynamo may break its graph it does, since a step that it cannot trace then still runs fused."""

    def decorate(function: Function) -> Function:
        outside = torch_compat.outside_dynamo(symbolic.with_symbolic_len(function))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and torch_compat.dynamo_hook() is None:
                return function(*args, **kwargs)
            whole = torch.compiler.is_dynamo_compiling() and torch_compat.needs_full_graph()
            return (replacement if whole else outside)(*args, **kwargs)

        return call  # type: ignore[return-value]

    return decorate


class _Nothing(NamedTuple):
    """Stands for None, which Dynamo does not pass to a function that it leaves unseen."""


def unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo makes one node of a call. It reads the back end itself, so as to guard it.

    Only tensors come back from such a node. So the result's form travels as the key of a dict, and so does
    an exception, which Dynamo would report as an unsupported result.
    """

    def restored(leaf: Any) -> Any:
        return None if type(leaf) is _Nothing else float(leaf) if isinstance(leaf, torch.SymFloat) else leaf

    def run(backend_name: str, arguments: Any) -> dict[Any, list[Tensor]]:
        arguments = torch_compat.map_nest(restored, arguments, is_leaf=lambda x: type(x) is _Nothing)
        try:
            with backend.use_backend(backend_name), torch_compat.marked_if_compiling():
                tensors, form = flatten("the result", function(*arguments))
        except Exception as error:
            if not torch_compat.dynamo_is_asking():
                raise
            return {repr(error): []}
        return {form: tensors}

    def call(*arguments: Any) -> Any:
        types: list[type] = []
        arguments = torch_compat.map_nest(
            lambda x: _Nothing() if x is None else x, arguments, is_leaf=lambda x: types.append(type(x))
        )
        ((form, tensors),) = torch_compat.unseen_by_dynamo(run)(backend.requested(), arguments).items()
        if isinstance(form, str):
            raise RuntimeError(form)
        return _with_types(form, types).holding(tensors)

    return call


def _with_types(form: Form, types: list[type]) -> Form:
    """Dynamo can return a named tuple only if it saw where the class came from, as it did for arguments."""
    kind = [*(each for each in types if each is form.type), form.type][0]
    return Form(kind, form.size, tuple(_with_types(part, types) for part in form.parts), *form[3:])


def with_scale_read(options: dict[str, Any]) -> dict[str, Any]:
    """A callable `grad_scale` cannot be passed to an `unseen` function."""
    scale = options.get("grad_scale")
    return (
        options | {"grad_scale": scale() if torch.is_grad_enabled() else None} if callable(scale) else options
    )


def examples(nest: Any, leading: int = 0) -> Any:
    """Tensors to trace a step on, without an input's leading axis. A state may come to need a gradient."""

    def example(x: Tensor) -> Tensor:
        like = x.new_empty(x.shape[leading:]).detach()
        like = like if autocast_dtype(x.device) is None else widened(like)
        may_need_gradient = x.requires_grad if leading else has_gradients(x.dtype)
        like.requires_grad_(torch.is_grad_enabled() and may_need_gradient)
        return like.clone()  # a step could not change a leaf in place

    return torch_compat.map_tensors(example, nest)


unseen_examples = unseen(examples)


def trace(step: Callable[..., Any], *arguments: Any) -> Traced:
    """Have Dynamo trace a step on `examples`."""

    def body() -> Any:
        # The step gets tensors of the body's own, or torch 2.11 would put its `x.T` and `x.real` outside.
        own = torch_compat.map_tensors(lambda x: x.contiguous(), arguments)
        return torch_compat.map_tensors(torch.clone, step(*own))  # a copy is always an output of the body

    results = torch_compat.call_as_subgraph(_instead_of_running, body)
    _mark_fake_results()
    return arguments, results


def _instead_of_running(body: torch.fx.GraphModule) -> Callable[..., Any]:
    def results(*given: Any) -> tuple[Tensor, ...]:
        return _marked([torch.empty(0) for _ in body.graph.output_node().args[0]], body, given)  # type: ignore[union-attr]

    return results


def _mark_fake_results() -> None:
    """Dynamo does not run the op. It makes fake results, and passes those to whatever follows."""
    _marked(*torch_compat.last_subgraph())


torch_compat.constant_under_dynamo(_mark_fake_results)


def _marked(results: Sequence[Tensor], body: Any, given: Sequence[Any]) -> tuple[Tensor, ...]:
    for place, result in enumerate(results):
        vars(result)["traced"] = body.forward, given, place
    return tuple(results)


def as_step(traced: Traced) -> Callable[..., Any]:
    """A function that does to any arguments what the step did to the examples."""
    arguments, form = flatten("the arguments", traced[0])
    results, result_form = flatten("the result", traced[1])
    body, given, _ = results[0].traced

    def step(*args: Any) -> Any:
        actual = dict(zip(map(id, arguments), form.tensors_of("the arguments", args), strict=True))
        outputs = body(*[actual.get(id(x), x) for x in given])
        return result_form.holding([outputs[x.traced[2]] for x in results])

    return step
