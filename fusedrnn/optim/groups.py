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
_BIAS = re.compile(r"(^|_)bias(_|$)")
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$")
_PARTS = {"weight_hr": "projection", "bias_hr": "projection", "peephole": "peephole"}


class Component(NamedTuple):
    name: str
    group: Group  # the first of its groups, which all have the same limit and chunks
    params: list[Tensor]
    chunk: int  # which of the group's `chunks` parts of each tensor


class ModelGroup(Group):
    """A group from `components`, which remembers the order in which a stock optimizer saves the parameters.

    The order is not a key, since `torch.distributed.checkpoint` refuses a file that lacks one of the keys.
    """

    model_names: list[str]  # of all the model's parameters


def components(model: nn.Module, per_gate: bool = False, *, decay_biases: bool = True) -> list[Group]:
    """Parameter groups for `fusedrnn.optim`, one for each of the model's components, as in Kaldi.

    A module's weight and bias are one component. Each layer and direction of an LSTM has up to
    three: `gates`, `peephole` and `projection`. A GRU or an RNN has only `gates`. `per_gate` cuts the
    first two gate by gate. Any other parameter is a component alone, and a tied one belongs to the
    first module that has it. With `decay_biases=False`, a component's biases are a second group of it,
    which has no weight decay.
    """
    groups: dict[tuple[str, bool], ModelGroup] = {}
    model_names: list[str] = []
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
        exempt = not decay_biases and _BIAS.search(attribute) is not None
        group = groups.setdefault((component, exempt), ModelGroup(params=[], names=[], component=component))
        group.model_names = model_names
        model_names.append(name)
        group["params"].append(param)
        group["names"].append(name)
        if chunks > 1:
            group["chunks"] = chunks
        if exempt:
            group["weight_decay"] = 0.0
    return list(groups.values())


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _gate_count(module: nn.Module) -> int:
    """4 for an LSTM, 3 for a GRU, 1 for an RNN, and 0 for a module that is not recurrent."""
    weight = getattr(module, "weight_ih_l0", getattr(module, "weight_ih", None))
    hidden_size = getattr(module, "hidden_size", None)
    return len(weight) // hidden_size if isinstance(weight, Tensor) and hidden_size else 0


def names_of(group: Group) -> list[str]:
    """The names that the optimizer was given for a group's parameters. Empty unless each has one."""
    # `components` uses a key of its own, since torch's "param_names" obliges every later group to have names.
    names = group.get("param_names") or group.get("names") or []
    return names if len(names) == len(group["params"]) else []


def parameter_name(group: Group, group_index: int, index: int) -> str:
    """A parameter's name, or else its place."""
    return names[index] if (names := names_of(group)) else f"group{group_index}.param{index}"


def check_agreement(groups: list[Group]) -> None:
    """Raise if groups differ in a setting of something that they share: a component, or the whole step."""
    firsts: dict[str, Group] = {}
    for group in groups:
        if group["global_max_change"] != groups[0]["global_max_change"]:
            raise ValueError("global_max_change bounds the whole step, so it must be the same in every group")
        if (name := group.get("component")) is None or (first := firsts.setdefault(name, group)) is group:
            continue
        for key in ("max_change", "chunks"):
            if (one := first.get(key, 1)) != (other := group.get(key, 1)):
                raise ValueError(f"the groups of component {name!r} differ in {key}: {one} and {other}")


def components_of(groups: list[Group]) -> Iterator[Component]:
    """The components that parameter groups define, in order, under distinct names."""
    taken = set()
    members: dict[str | None, list[Tensor]] = {}
    for group in groups:
        members.setdefault(group.get("component"), []).extend(group["params"])
    for group_index, group in enumerate(groups):
        params, chunks = group["params"], group.get("chunks", 1)
        if group.get("component") is None:
            unchunked = [(parameter_name(group, group_index, i), [param]) for i, param in enumerate(params)]
        elif group["component"] in members:
            unchunked = [(group["component"], members.pop(group["component"]))]
        else:  # an earlier group has brought this one's parameters
            continue
        for (base_name, tensors), chunk in itertools.product(unchunked, range(chunks)):
            name = f"{base_name}[{chunk}]" if chunks > 1 else base_name
            while name in taken:  # the `named_parameters()` of two modules can both have a "weight"
                name = f"group{group_index}.{name}"
            taken.add(name)
            yield Component(name, group, tensors, chunk)
