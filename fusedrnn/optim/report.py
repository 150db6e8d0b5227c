"""A table of how training treats each component."""

import re

import torch
from torch import nn

from fusedrnn.nn.recurrent import Recurrent
from fusedrnn.optim.base import LimitedOptimizer, StepNorms
from fusedrnn.optim.groups import Component, components, components_of

_LAYER = re.compile(r"(_l\d+)?(_reverse)?$")
_HEADINGS = ("component", "parameters", "deviation", "clipped", "limited", "median step", "90% step")


@torch.no_grad()
def report(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> str:
    """For each component: its parameters' deviation, its clipped proportion, its share of limited steps.

    The last two columns are quantiles of the norms that its recent steps had before the limits.
    The components are those of a `fusedrnn.optim` optimizer, or else `components(model)`. Clipping
    is shown beside a layer's recurrent weights, and beside all those of a `Recurrent`. No count is reset.
    """
    stats, groups, norms = None, components(model), [StepNorms({}, None)] * 2
    if isinstance(optimizer, LimitedOptimizer):
        stats, groups = optimizer.max_change_stats(), optimizer._whole_groups()
        norms = [optimizer.step_norms(0.5), optimizer.step_norms(0.9)]
    names: dict[torch.Tensor, str] = {param: name for name, param in model.named_parameters()}
    clipped = _clipped_proportions(model)
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for component in components_of(groups):
        name = component.name
        if component.group.get("component") is None:
            chunk = f"[{component.chunk}]" if component.group.get("chunks", 1) > 1 else ""
            name = names[component.params[0]] + chunk if component.params[0] in names else name
        limited = "-"
        if stats and stats.steps and component.group["max_change"]:
            limited = f"{stats.limited[component.name] / stats.steps:.1%}"
        proportions = dict.fromkeys(clipped[param] for param in component.params if param in clipped)
        steps = [_norm_text(each.components.get(component.name)) for each in norms]
        rows.append((name, *_size_and_deviation(component), ", ".join(proportions) or "-", limited, *steps))

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows]
    if norms[0].whole is not None:
        lines.append(f"whole step: median {_norm_text(norms[0].whole)}, 90% {_norm_text(norms[1].whole)}")
    if stats:
        lines.append(f"steps {stats.steps}, limited globally {stats.global_limited}, skipped {stats.skipped}")
    return "\n".join(lines)


def _norm_text(norm: float | None) -> str:
    return "-" if norm is None else f"{norm:.3g}"


def _size_and_deviation(component: Component) -> tuple[str, str]:
    chunks = component.group.get("chunks", 1)
    parts = [torch.atleast_1d(param).tensor_split(chunks)[component.chunk] for param in component.params]
    # The variance is pooled from each tensor's moments, since joining the tensors would copy a whole table.
    moments = [
        (part.numel(), *map(float, torch.var_mean(part.float(), correction=0)))
        for part in parts
        if part.numel()
    ]
    size = sum(count for count, _, _ in moments)
    if not size:
        return "0", "-"
    centre = sum(count * mean for count, _, mean in moments) / size
    variance = sum(count * (spread + (mean - centre) ** 2) for count, spread, mean in moments) / size
    return f"{size:,}", f"{variance**0.5:.4g}"


def _clipped_proportions(model: nn.Module) -> dict[torch.Tensor, str]:
    """The text of the `clipped` column for each layer that clips, keyed by that layer's `weight_hh`."""
    texts: dict[torch.Tensor, str] = {}
    for module in model.modules():
        clip_stats = getattr(module, "clip_stats", None)
        layers: dict[str, list[str]] = {}
        for key, counts in clip_stats().items() if clip_stats else ():
            state, layer, direction = _LAYER.split(key, maxsplit=1)[:3]
            # Only an LSTM's "c" and "r" share a layer, so no other clipper needs a label.
            text = f"{state} {counts.proportion:.1%}" if state in ("c", "r") else f"{counts.proportion:.1%}"
            layers.setdefault(f"weight_hh{layer or ''}{direction or ''}", []).append(text)
        for name, param in module.named_parameters() if layers else ():
            match = re.search(r"weight_hh(_l\d+)?(_reverse)?", name)
            if isinstance(module, Recurrent):  # any of a cell's parameters may be a recurrent weight
                texts[param] = layers["weight_hh"][0]
            elif match and match[0] in layers:
                texts[param] = " ".join(layers[match[0]])
    return texts
