"""Reads a model's code for calls that give our layers a keyword which the stock layers lack.

`revert` must find these beforehand. It can leave nothing on a stock module to handle them later, since
quantization replaces the module, and a hook would stop TorchScript.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

# For each keyword, what to do instead.
_REMEDIES = {
    "lengths": "pass pack_padded_sequence(input, lengths, enforce_sorted=False), which both layers take",
    "reset": "call the layer once for each sequence",
    "grad_window": "leave it out, since it acts only on gradients",
}
Variables = dict[str, list[nn.Module]]  # the modules that each local name may stand for


def failing_calls(model: nn.Module, layer: nn.Module) -> tuple[str | None, bool]:
    """What would fail if the layer were a stock one, with the remedy; and whether every call of it would."""
    calls = [
        (method.__qualname__, keywords, certain)
        for owner in model.modules()
        if layer in owner.modules()
        for kind, method in _methods(owner)
        for keywords, certain in _calls(layer, owner, kind, method)
    ]
    for place, keywords, certain in calls:
        if keyword := next((each for each in _REMEDIES if each in keywords), None):
            problem = (
                f"{place} {'passes' if certain else 'may pass'} it {keyword}=, which a stock layer lacks"
            )
            always = all(sure and given & _REMEDIES.keys() for _, given, sure in calls)
            return f"{problem}: {_REMEDIES[keyword]}", always
    return None, False


def _is_users(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] not in ("torch", "fusedrnn")


def _methods(owner: nn.Module) -> Iterator[tuple[type, FunctionType]]:
    for kind in filter(_is_users, type(owner).__mro__):
        for value in vars(kind).values():
            if isinstance(value, FunctionType) and isinstance(method := inspect.unwrap(value), FunctionType):
                yield kind, method


def _calls(
    layer: nn.Module, owner: nn.Module, kind: Any, method: FunctionType
) -> Iterator[tuple[set[Any], bool]]:
    """The keywords of each call by which a method reaches our `forward`, and whether that is certain."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))))
    except (OSError, SyntaxError):
        # With no source, as at a prompt, the code still lists its attributes and each call's keywords.
        code = method.__code__
        if any(name in code.co_names and layer in child.modules() for name, child in owner.named_children()):
            yield from ((set(each), False) for each in code.co_consts if isinstance(each, tuple))
        return
    variables: Variables = {"self": [owner]}
    for node in nodes:
        if isinstance(node, ast.For | ast.comprehension):
            _bind_loop(node.target, node.iter, variables)
    for node in nodes:
        if not isinstance(node, ast.Call):
            continue
        if ast.unparse(node.func) == "super().forward":
            reaches = owner is layer and not _is_users(super(kind, owner).forward)
        else:  # a subclass's own `forward` keeps its keywords
            reaches = layer in _modules(node.func, variables) and not _is_users(layer.forward)
        if reaches:
            yield {keyword.arg for keyword in node.keywords}, True


def _bind_loop(target: ast.expr, items: ast.expr, variables: Variables) -> None:
    match target, items:
        case ast.Name(name), _:
            variables[name] = [child for each in _modules(items, variables) for child in each.children()]
        case ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [inner, *_]):
            _bind_loop(item, inner, variables)
        case ast.Tuple(parts), ast.Call(ast.Name("zip"), inners):
            for part, inner in zip(parts, inners, strict=False):
                _bind_loop(part, inner, variables)


def _modules(node: ast.expr, variables: Variables) -> list[nn.Module]:
    """The modules that an expression such as `self.encoder.layers[i]` may stand for."""
    match node:
        case ast.Name(name):
            return variables.get(name, [])
        case ast.Attribute(parent, "forward"):
            return _modules(parent, variables)
        case ast.Attribute(parent, key) | ast.Subscript(parent, ast.Constant(str(key) | int(key))):
            named = [each.named_modules(remove_duplicate=False) for each in _modules(parent, variables)]
            return [module for path, module in itertools.chain(*named) if path == str(key)]
        case ast.Subscript(parent):
            return [child for each in _modules(parent, variables) for child in each.children()]
    return []
