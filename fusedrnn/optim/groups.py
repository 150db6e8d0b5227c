"""Components: the sets of parameters whose step is limited as one."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

Group = dict[str, Any]

# A wrapper such as pruning or weight_norm adds an ending of its own to a parameter's name.
_RECURRENT = re.compile(
    r"(weight_ih|weight_hh|weight_hr|bias_hr|bias_ih|bias_hh|bias|peephole)(_l\d+)?(_reverse)?"
)
_AFFINE = re.compile(r"(weight|bias)(_orig|_raw|_g|_v)?")
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$")
_PARTS = {"weight_hr": "projection", "bias_hr": "projection", "peephole": "peephole"}


class Component(NamedTuple):
    name: str
    group: Group
    params: list[Tensor]
    chunk: int  # which of the group's `chunks` parts of each tensor


def components(model: nn.Module, per_gate: bool = False) -> list[Group]:
    """Parameter groups for `fusedrnn.optim`, one for each of the model's components, as in Kaldi.

    A module's weight and bias are one component. Each layer and direction of an LSTM has up to
    three: `gates`, `peephole` and `projection`. A GRU or an RNN has only `gates`. `per_gate` cuts the
    first two gate by gate. Any other parameter is a component alone, and a tied one belongs to the
    first module that has it.
    """
    groups: dict[str, Group] = {}
    for name, param in model.named_parameters():
        path, _, attribute = _PARAMETRIZED.sub(r"\1", name).rpartition(".")
        module = model.get_submodule(path)
        component, chunks = name, 1
        if (match := _RECURRENT.match(attribute)) and (gates := _gate_count(module)):
            kind, layer, direction = match.groups("")
            part = _PARTS.get(kind, "gates")
            component = join(path, part + layer + direction)
            chunks = {"gates": gates, "peephole": 3, "projection": 1}[part] if per_gate else 1
            if chunks > 1 and kind == "weight_hh" and param.dim() > 2:
                raise ValueError(f"per_gate cannot cut {name}, whose first axis is not the gates")
        elif _AFFINE.fullmatch(attribute):
            component = path or type(model).__name__
        group = groups.setdefault(component, {"params": [], "names": [], "component": component})
        group["params"].append(param)
        group["names"].append(name)
        if chunks > 1:
            group["chunks"] = chunks
    return list(groups.values())


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _gate_count(module: nn.Module) -> int:
    """4 for an LSTM, 3 for a GRU, 1 for an RNN, and 0 for a module that is not recurrent."""
    weight = getattr(module, "weight_ih_l0", getattr(module, "weight_ih", None))
    hidden_size = getattr(module, "hidden_size", None)
    return len(weight) // hidden_size if isinstance(weight, Tensor) and hidden_size else 0


def parameter_name(group: Group, group_index: int, index: int) -> str:
    """The name that the optimizer was given for a parameter, or else its place."""
    # `components` uses a key of its own, since torch's "param_names" obliges every later group to have names.
    names = group.get("param_names") or group.get("names") or ()
    return names[index] if len(names) == len(group["params"]) else f"group{group_index}.param{index}"


def components_of(groups: list[Group]) -> Iterator[Component]:
    """The components that parameter groups define, in order, under distinct names."""
    taken = set()
    for group_index, group in enumerate(groups):
        params, chunks = group["params"], group.get("chunks", 1)
        if group.get("component") is None:
            unchunked = [(parameter_name(group, group_index, i), [param]) for i, param in enumerate(params)]
        else:
            unchunked = [(group["component"], params)]
        for (base_name, tensors), chunk in itertools.product(unchunked, range(chunks)):
            name = f"{base_name}[{chunk}]" if chunks > 1 else base_name
            while name in taken:  # the `named_parameters()` of two modules can both have a "weight"
                name = f"group{group_index}.{name}"
            taken.add(name)
            yield Component(name, group, tensors, chunk)
