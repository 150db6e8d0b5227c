"""Finds each parameter's state in a checkpoint whose parameter groups may not be the optimizer's."""

from typing import Any

from torch import Tensor

from fusedrnn.optim.groups import Group, names_of, parameter_name

# The keys that say what a group holds. Every other key is a setting.
_LAYOUT_KEYS = ("params", "names", "param_names", "component", "chunks")


def matched(saved: dict[str, Any], groups: list[Group], model_names: list[str]) -> dict[str, Any]:
    """An optimizer's state dict, in the layout of `groups`. Raises unless every parameter has a sure match.

    `model_names` is the order of `model.parameters()` if `components` made the groups, and otherwise empty.
    """
    saved_groups = saved["param_groups"]
    saved_names, names = [*map(names_of, saved_groups)], [*map(names_of, groups)]
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if saved_names == [[]] and saved_sizes == [len(model_names)]:
        saved_names = [model_names]

    distinct = {name for each in names for name in each}
    same_names = distinct == {name for each in saved_names for name in each}
    if same_names and len(distinct) == sum(sizes) == sum(saved_sizes) and saved_names != names:
        saved = {"state": saved["state"], "param_groups": _regrouped(saved_groups, saved_names, groups)}
    elif saved_sizes != sizes:
        raise ValueError(
            f"cannot match the checkpoint's groups of {saved_sizes} parameters to this optimizer's {sizes}: "
            "both must have the same names, as from components(model) or model.named_parameters(), or the "
            "checkpoint must be one group of all model.parameters(), and the optimizer over components(model)"
        )
    _check_shapes(saved, groups)
    return saved


def _regrouped(saved_groups: list[Group], saved_names: list[list[str]], groups: list[Group]) -> list[Group]:
    """For each of `groups`, the checkpoint's keys of its parameters, and their saved settings."""
    places = {
        name: (source, key)
        for source, (group, names) in enumerate(zip(saved_groups, saved_names, strict=True))
        for name, key in zip(names, group["params"], strict=True)
    }
    sources = [{places[name][0] for name in names_of(group)} for group in groups]
    regrouped = []
    for group, own_sources in zip(groups, sources, strict=True):
        merged = [saved_groups[source] for source in sorted(own_sources)]
        if differing := _differing_settings(merged):
            raise ValueError(
                f"{', '.join(names_of(group))} are one group here, but in the checkpoint they differ in "
                f"{' and '.join(sorted(differing))}: divide the groups as the checkpoint does"
            )
        # If one saved group has become several, then whatever tells those apart was set on purpose.
        siblings = [other for other, theirs in zip(groups, sources, strict=True) if theirs & own_sources]
        kept = {*_LAYOUT_KEYS, *_differing_settings(siblings)}
        loaded = {key: value for each in merged[:1] for key, value in each.items() if key not in kept}
        regrouped.append(group | loaded | {"params": [places[name][1] for name in names_of(group)]})
    return regrouped


def _differing_settings(groups: list[Group]) -> set[str]:
    keys = {key for group in groups for key in group}.difference(_LAYOUT_KEYS)
    return {key for key in keys if any(group.get(key) != groups[0].get(key) for group in groups[1:])}


def _check_shapes(saved: dict[str, Any], groups: list[Group]) -> None:
    for group_index, (group, saved_group) in enumerate(zip(groups, saved["param_groups"], strict=True)):
        for index, (param, key) in enumerate(zip(group["params"], saved_group["params"], strict=True)):
            for name, value in saved["state"].get(key, {}).items():
                if name != "step" and isinstance(value, Tensor) and value.shape != param.shape:
                    raise ValueError(
                        f"{parameter_name(group, group_index, index)} has shape {tuple(param.shape)}, but "
                        f"the {name} in its place in the checkpoint has shape {tuple(value.shape)}"
                    )
